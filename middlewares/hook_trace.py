"""See the order in which hooks run."""

import operator
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import AgentState, ModelRequest, Runtime, ToolCallRequest

from .._calls.gate import WrapsToolCalls
from .._messages import ToolResult, with_update
from .._model_calls import ModelSteps, WrapsModelCalls, with_state
from .._options import checked_name
from .._steps import Steps
from .._upstream import OUTPUT_ONLY, latest

# LangChain applies the updates of nested wrappers inside out. To keep the order of entry, the
# outermost tracer of a task collects the visits of the inner ones and writes them all.
_collecting: ContextVar[tuple[object, list[Any]] | None] = ContextVar("visits", default=None)


class HookTraceState(AgentState[Any]):
    hook_count: NotRequired[Annotated[int, OUTPUT_ONLY, operator.add]]
    last_hook: NotRequired[Annotated[str, OUTPUT_ONLY, latest]]
    hook_trace: NotRequired[Annotated[list[dict[str, Any]], OUTPUT_ONLY, operator.add]]


class HookTraceMiddleware(WrapsModelCalls, WrapsToolCalls):
    """Records each of the six hooks in `hook_count`, `last_hook` and `hook_trace`.

    It is for learning and debugging: its node hooks add two graph steps to every model turn.

    Args:
        name: Tells this tracer's visits from another's.

    Example:
        ```python
        agent = create_agent(model, middleware=[HookTraceMiddleware("A"), HookTraceMiddleware("B")])
        agent.invoke({"messages": "你好"})["hook_trace"][0]
        # {"middleware": "A", "hook": "before_agent", "messages": 1}
        ```
    """

    state_schema = HookTraceState

    def __init__(self, name: str) -> None:
        self._name = checked_name(name, "HookTraceMiddleware")

    @property
    def name(self) -> str:
        return self._name

    # LangGraph calls these in async runs too, so they need no twins.
    def before_agent(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any]:
        return _update([self._visit("before_agent", state)])

    def before_model(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any]:
        return _update([self._visit("before_model", state)])

    def after_model(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any]:
        return _update([self._visit("after_model", state)])

    def after_agent(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any]:
        return _update([self._visit("after_agent", state)])

    def _around_model(self, request: ModelRequest[Any]) -> ModelSteps:
        return self._around("wrap_model_call", request, with_state)

    def _around_tool(self, request: ToolCallRequest) -> Steps[ToolResult]:
        return self._around("wrap_tool_call", request, with_update)

    def _around(self, hook: str, request: Any, add_update: Callable[..., Any]) -> Steps[Any]:
        task, outer = request.runtime.execution_info, _collecting.get()
        visits = [self._visit(hook, request.state)]
        if outer and outer[0] == task:
            outer[1].extend(visits)
            return (yield request)
        token = _collecting.set((task, visits))
        try:
            return add_update((yield request), _update(visits))
        finally:
            _collecting.reset(token)

    def _visit(self, hook: str, state: Mapping[str, Any]) -> dict[str, Any]:
        return {"middleware": self.name, "hook": hook, "messages": len(state["messages"])}


def _update(visits: list[dict[str, Any]]) -> dict[str, Any]:
    last = "{middleware}.{hook}".format(**visits[-1])
    return {"hook_count": len(visits), "last_hook": last, "hook_trace": visits}
