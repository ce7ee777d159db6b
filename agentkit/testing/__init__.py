"""Fake models for tests and demos."""

from agentkit.testing._fake_dashscope import FakeDashScope
from agentkit.testing._scripted_model import ScriptedModel, tool_call

__all__ = ["FakeDashScope", "ScriptedModel", "tool_call"]
