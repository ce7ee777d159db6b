"""LangChain's `create_agent`, with agentkit's checks."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, NotRequired, TypeAlias, cast

import langchain.agents
from langchain.agents import middleware as built_ins
from langchain.agents.middleware import AgentState, InputAgentState, OutputAgentState
from langchain.agents.middleware.types import ContextT, ResponseT, StateT_co
from langchain.agents.structured_output import ResponseFormat
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import SystemMessage
from langchain_core.tools import BaseTool
from langgraph.cache.base import BaseCache
from langgraph.channels import EphemeralValue
from langgraph.graph.state import CompiledStateGraph
from langgraph.store.base import BaseStore
from langgraph.types import Checkpointer

from agentkit import _marks as marks
from agentkit._calls.gate import WrapsToolCalls, guarded_tool_nodes, inherits_hook
from agentkit._checks._build_time import build_checked
from agentkit._messages import latest_calls
from agentkit._model_calls import WrapsModelCalls, joined
from agentkit._upstream import PRIVATE, has_hook, is_a_decision, tool_node
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ClientToolMiddleware
from agentkit.middlewares.client_tool import reserve_backend_names

_Tools: TypeAlias = Sequence[BaseTool | Callable[..., Any] | dict[str, Any]] | None


def create_agent(
    model: str | BaseChatModel,
    tools: _Tools = None,
    *,
    system_prompt: str | SystemMessage | None = None,
    middleware: Sequence[built_ins.AgentMiddleware[StateT_co, ContextT]] = (),
    response_format: ResponseFormat[ResponseT] | type[ResponseT] | dict[str, Any] | None = None,
    state_schema: type[AgentState[ResponseT]] | None = None,
    context_schema: type[ContextT] | None = None,
    checkpointer: Checkpointer | None = None,
    store: BaseStore | None = None,
    interrupt_before: list[str] | None = None,
    interrupt_after: list[str] | None = None,
    debug: bool = False,
    name: str | None = None,
    cache: BaseCache[Any] | None = None,
    transformers: Sequence[Any] | None = None,
    strict: bool = True,
    **options: Any,
) -> CompiledStateGraph[
    AgentState[ResponseT], ContextT, InputAgentState, OutputAgentState[ResponseT]
]:
    """Build an agent. Takes the arguments of `langchain.agents.create_agent`, returns its graph.

    Mistakes that LangChain passes over in silence, such as a state key that no schema declares,
    raise `AgentConfigError` instead. The middleware, nodes, stream and checkpoints are LangChain's.

    Args:
        model: A chat model, or a `"provider:model"` name.
        tools: Tools, plain functions, or dicts for a provider's own tools.
        system_prompt: Put before the messages in every model call.
        middleware: The first is the outermost.
        response_format: A schema or strategy for `state["structured_response"]`.
        state_schema: A subclass of `AgentState`, such as `CompactState`.
        context_schema: The type of the runtime context.
        checkpointer: Stores each thread. A pause, and so a `Conversation`, needs one.
        store: Stores data that threads share.
        interrupt_before: Names of graph nodes to stop before.
        interrupt_after: Names of graph nodes to stop after.
        debug: Print each graph step.
        name: The graph's name, as a sub-agent and in traces.
        cache: LangGraph's cache of node results.
        transformers: Factories of LangGraph's stream transformers.
        strict: `False` turns agentkit's checks off.
        **options: Passed on, for arguments that a later LangChain adds.

    Example:
        ```python
        agent = create_agent(
            chat_tongyi("qwen-max"),
            tools=[send_email],
            middleware=[AuditMiddleware(), ApprovalMiddleware("send_email")],
            checkpointer=InMemorySaver(),
        )
        ```
    """
    middleware, tools = list(middleware), tools and list(tools)
    given = {name: value for name, value in locals().items() if name not in ("strict", "options")}

    def build(stack: Sequence[Any]) -> Any:
        given["middleware"] = [*joined([*_guards_for(middleware, tools), *stack])]
        given["middleware"] += _reply_guards_for(middleware, tools, response_format)
        return langchain.agents.create_agent(**given, **options)

    agent = build_checked(build, middleware, state_schema) if strict else build(middleware)
    reserve_backend_names(agent)
    if node := tool_node(agent):
        guarded_tool_nodes.add(node)
    return cast("CompiledStateGraph[Any, Any, Any, Any]", agent)


class CallGuard(WrapsModelCalls, WrapsToolCalls):
    """Holds a call to its record after a deploy has removed the layer that asked about it."""


class _ReplyState(AgentState[Any]):
    agentkit_reply_owed: NotRequired[Annotated[bool, PRIVATE, EphemeralValue(bool, guard=False)]]


class ReplyGuard(built_ins.AgentMiddleware[Any, Any, Any]):
    """Sends the run back to the model, if that has yet to reply, before any `after_agent` hook."""

    state_schema = _ReplyState

    @built_ins.hook_config(can_jump_to=["model"])
    def after_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        # An `after_model` hook, such as LangChain's batched approval, may have refused a call too.
        results = (result for _, result in latest_calls(state["messages"]) if result)
        has_failed = any(each.status == "error" or is_a_decision(each) for each in results)
        if has_failed and state.get("structured_response") is not None:
            return {"jump_to": "model", "structured_response": None}
        return {"jump_to": "model"} if state.get(marks.REPLY_OWED) else None


def _reply_guards_for(middleware: Sequence[Any], tools: _Tools, answer: object) -> list[ReplyGuard]:
    """None unless a call can end the run where its gate cannot send it on to the model."""
    is_direct = any(getattr(tool, "return_direct", False) for tool in _tools_of(middleware, tools))
    hooks = ["after_agent", "after_model"] if answer else ["after_agent"] if is_direct else []
    return [ReplyGuard()] if any(has_hook(m, hook) for m in middleware for hook in hooks) else []


def _tools_of(middleware: Sequence[Any], tools: _Tools) -> list[Any]:
    return [*(tools or ()), *(tool for each in middleware for tool in getattr(each, "tools", ()))]


def _guards_for(middleware: Sequence[Any], tools: _Tools) -> list[CallGuard]:
    """None if the outermost tool wrapper does the same, or if no tool can run."""
    first = next((each for each in middleware if has_hook(each, "wrap_tool_call")), None)
    if first is None and all(isinstance(tool, dict) for tool in _tools_of(middleware, tools)):
        return []
    is_a_guard = isinstance(first, AuditMiddleware | ApprovalMiddleware | ClientToolMiddleware)
    if first and is_a_guard and inherits_hook(first, WrapsToolCalls, "wrap_tool_call"):
        return []
    return [CallGuard()]
