"""Fake models, assertions and pytest fixtures for agents and middleware.

For the fixtures, put `pytest_plugins = ["agentkit.testing"]` in your top conftest.py.
PYTEST_DONT_REWRITE, so that importing this before that line draws no warning.
"""

from agentkit.testing._assertions import (
    HookRecorder,
    assert_hook_order,
    assert_state,
    assert_state_merges,
    assert_tool_calls,
)
from agentkit.testing._check_middleware import check_middleware
from agentkit.testing._clock import Clock
from agentkit.testing._fake_dashscope import FakeDashScope
from agentkit.testing._scripted_model import FixedReply as FixedReply
from agentkit.testing._scripted_model import ScriptedModel, tool_call

pytest_plugins = ["agentkit.testing._fixtures"]

__all__ = [
    "Clock",
    "FakeDashScope",
    "HookRecorder",
    "ScriptedModel",
    "assert_hook_order",
    "assert_state",
    "assert_state_merges",
    "assert_tool_calls",
    "check_middleware",
    "tool_call",
]
