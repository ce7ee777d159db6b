"""Build one middleware from plain functions."""

import asyncio
import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, TypeAlias, cast, get_args

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, hook_config
from langchain.agents.middleware.types import JumpTo, ToolCallRequest
from langchain_core.tools import BaseTool
from langgraph.runtime import Runtime

from agentkit._errors import AgentConfigError, HookMistakeError
from agentkit._options import Placements, checked_name, read_placements
from agentkit._steps import Steps, accepts, arun, blocking, relay, run
from agentkit._upstream import NODE_HOOKS, WRAP_HOOKS, declared_jumps

NodeHook: TypeAlias = Callable[[Any, Runtime[Any]], Any]


def create_middleware(
    name: str,
    *,
    state_schema: type[AgentState[Any]] | None = None,
    tools: Sequence[BaseTool | Callable[..., Any]] = (),
    before_agent: NodeHook | None = None,
    before_model: NodeHook | None = None,
    after_model: NodeHook | None = None,
    after_agent: NodeHook | None = None,
    wrap_model_call: Callable[[ModelRequest[Any]], Generator[Any, Any, Any]] | None = None,
    wrap_tool_call: Callable[[ToolCallRequest], Generator[Any, Any, Any]] | None = None,
    can_jump_to: Sequence[JumpTo] | Mapping[str, Sequence[JumpTo]] = (),
    placement: Placements = (),
) -> AgentMiddleware[Any, Any, Any]:
    """Build a middleware whose hooks are each written once, for `invoke` and `ainvoke` alike.

    A node hook is a function of `(state, runtime)`; async runs call it on a thread. A wrap hook is
    a generator of `(request)`: `response = yield request` calls the model or the tool, and raises
    what that raises. Yield again to retry, or return before yielding to short-circuit. If it
    returns nothing, the last response stands. Its own code runs on the event loop, so hand it
    blocking work as a function: `yield lambda: time.sleep(1)`.

    Args:
        name: Unique within an agent.
        state_schema: Declares the state keys that the hooks write.
        tools: Tools that come with the middleware.
        before_agent: A node hook, run as a run starts. Each returns a state update or `None`.
        before_model: A node hook, run before each model turn.
        after_model: A node hook, run after each model turn.
        after_agent: A node hook, run as a run ends.
        wrap_model_call: A wrap hook around each model turn.
        wrap_tool_call: A wrap hook around each tool call.
        can_jump_to: Where the node hooks may `jump_to`: one list for all, or a list by hook name.
        placement: Where it must stand in the list: a `Placement`, or a list of them.

    Example:
        ```python
        def retry_once(request):
            try:
                return (yield request)
            except TimeoutError:
                return (yield request)

        retry = create_middleware("retry", wrap_model_call=retry_once)
        ```
    """
    checked_name(name, "create_middleware")
    given = (before_agent, before_model, after_model, after_agent)
    nodes = {hook: fn for hook, fn in zip(NODE_HOOKS, given, strict=True) if fn is not None}
    jumps = _jumps_by_hook(name, can_jump_to, list(nodes))
    members: dict[str, Any] = {"tools": list(tools), "__module__": __name__}
    members["placement"] = read_placements(placement, name)
    if state_schema is not None:
        members["state_schema"] = state_schema
    for hook, function in nodes.items():
        members |= _node_methods(name, hook, function, jumps.get(hook))
    for hook, generator in zip(WRAP_HOOKS, (wrap_model_call, wrap_tool_call), strict=True):
        if generator is not None:
            members |= _wrap_methods(name, hook, generator)
    return cast("AgentMiddleware[Any, Any, Any]", type(name, (AgentMiddleware,), members)())


def _jumps_by_hook(name: str, given: Any, hooks: list[str]) -> dict[str, list[JumpTo]]:
    jumps = given if isinstance(given, Mapping) else dict.fromkeys(hooks, given)
    if given and not (jumps and jumps.keys() <= set(hooks)):
        raise AgentConfigError(f"{name}: can_jump_to is for its node hooks, which are {hooks}.")
    for targets in jumps.values():
        if not set(targets) <= set(known := get_args(JumpTo)):
            raise AgentConfigError(f"{name}: can_jump_to takes a list of {known}, not {targets!r}.")
    return {hook: list(targets) for hook, targets in jumps.items() if targets}


def _node_methods(name: str, hook: str, function: NodeHook, jumps: Any) -> dict[str, Any]:
    is_lazy = inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function)
    if is_lazy or not accepts(function, 2):
        raise AgentConfigError(
            f"{name}.{hook} must be a plain function, def {hook}(state, runtime), with no `async` "
            "or `yield`. It serves async runs too."
        )

    @hook_config(can_jump_to=jumps or declared_jumps(function))
    def method(self: object, state: Any, runtime: Runtime[Any]) -> Any:
        return function(state, runtime)

    async def twin(self: object, state: Any, runtime: Runtime[Any]) -> Any:
        return await asyncio.to_thread(function, state, runtime)

    return {hook: method, f"a{hook}": twin}


def _wrap_methods(name: str, hook: str, generator: Callable[[Any], Steps[Any]]) -> dict[str, Any]:
    is_async = inspect.iscoroutinefunction(generator) or inspect.isasyncgenfunction(generator)
    how = f"Write def {hook}(request), and `response = yield request` to call the next handler."
    if is_async or not accepts(generator, 1):
        raise AgentConfigError(f"{name}.{hook} must be a generator, with no `async`. {how}")

    def steps(request: Any) -> Steps[Any]:
        running = generator(request)
        if inspect.isgenerator(running):
            running = yield from _relay(running, f"{name}.{hook}")
        if running is None:
            raise HookMistakeError(f"{name}.{hook} ended with no response. {how}")
        return running

    def method(self: object, request: Any, handler: Any) -> Any:
        return run(steps(request), handler)

    async def twin(self: object, request: Any, handler: Any) -> Any:
        return await arun(steps(request), handler)

    return {hook: method, f"a{hook}": twin}


class _BadYield(BaseException):
    """Not an `Exception`, so that the hook's `except Exception` lets it by."""


def _relay(hook: Steps[Any], culprit: str) -> Steps[Any]:
    """Pass on what a user's generator yields, and give back its result or its last response."""
    response = None

    def carry_out(step: Any) -> Steps[Any]:
        nonlocal response
        if isinstance(step, ModelRequest | ToolCallRequest):
            response = None
            response = yield step
            return response
        if not callable(step):
            raise _BadYield(f"yielded {type(step).__name__}. Yield the request.")
        if inspect.iscoroutine(outcome := (yield blocking(step))):
            outcome.close()
            raise _BadYield(
                "yielded an async function, which invoke could not run. Yield a plain one, or "
                "subclass AgentMiddleware to use `await`."
            )
        return outcome

    try:
        result = yield from relay(hook, carry_out)
    except _BadYield as mistake:
        raise HookMistakeError(f"{culprit} {mistake}") from None
    return response if result is None else result
