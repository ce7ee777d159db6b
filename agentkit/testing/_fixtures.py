"""Pytest fixtures. Opt in with `pytest_plugins = ["agentkit.testing"]`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any
from uuid import uuid4

import pytest
from langchain_core.language_models import BaseChatModel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.pregel import Pregel

from agentkit import Conversation, create_agent
from agentkit._upstream import Graph
from agentkit.testing import FakeDashScope, HookRecorder, ScriptedModel
from agentkit.testing._scripted_model import Reply


@pytest.fixture
def scripted_model() -> type[ScriptedModel]:
    """`scripted_model(replies)` makes a `ScriptedModel`."""
    return ScriptedModel


@pytest.fixture
def make_agent() -> Callable[..., Graph]:
    """`make_agent(replies_or_model, **options)` makes an agent with a checkpointer in memory."""

    def make(replies: Sequence[Reply] | BaseChatModel, **options: Any) -> Graph:
        model = replies if isinstance(replies, BaseChatModel) else ScriptedModel(replies)
        return create_agent(model, **{"checkpointer": InMemorySaver(), **options})

    return make


@pytest.fixture
def make_conversation(make_agent: Callable[..., Graph]) -> Callable[..., Conversation]:
    """`make_conversation(agent)` starts a thread. It also takes the arguments of `make_agent`."""

    def make(agent: Any, *, context: Any = None, **options: Any) -> Conversation:
        if options or not isinstance(agent, Pregel):
            agent = make_agent(agent, **options)
        return Conversation(agent, uuid4().hex, context=context)

    return make


@pytest.fixture
def hook_recorder() -> HookRecorder:
    """A new `HookRecorder`."""
    return HookRecorder()


@pytest.fixture
def fake_dashscope() -> Iterator[Callable[..., FakeDashScope]]:
    """`fake_dashscope(replies)` starts a `FakeDashScope` that stops with the test."""
    with ExitStack() as servers:
        yield lambda *args, **options: servers.enter_context(FakeDashScope(*args, **options))
