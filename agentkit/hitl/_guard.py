"""Hold every call to its decision, whatever middleware is deployed.

It hears of each task through LangChain's callbacks, which reach workflows and sub-agents too.
"""

import asyncio
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from langchain_core.runnables.config import merge_configs
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp

from agentkit._calls.call import Call
from agentkit._calls.gate import ToolWatcher
from agentkit._state import has_approval, is_gated_first
from agentkit._upstream import (
    TOOLS_NODE,
    ChainListener,
    Graph,
    TaskResult,
    backend_tools,
    fires_callbacks,
    lone_call,
    may_stop_tasks,
    pause,
    task_of_event,
)
from agentkit.hitl._graph_run import GraphRun

_POLL_SECONDS = 0.02  # a sub-agent's calls may be on another event loop


@dataclass(frozen=True)
class RunGraph:
    """A step that asks the driver to invoke or stream a graph."""

    agent: Graph
    run: GraphRun
    input: Any
    options: dict[str, Any]

    def graph(self, *, is_async: bool) -> Graph:
        if not self.run.goes_on:
            return self.agent
        guard = _TaskGuard(self.run)
        handlers = [guard, _ToolGuard(guard), *([_Siblings(guard)] if is_async else [])]
        saver: Any = self.agent.checkpointer
        # Ours go first, so that no tracer is left with a span that never ends.
        config = merge_configs({"callbacks": handlers}, self.agent.config)
        return self.agent.copy({"checkpointer": self.run.checkpointer(saver), "config": config})


class _TaskGuard(ChainListener):
    """Stands at the start of the tools node, before any middleware."""

    raise_error = True

    def __init__(self, run: GraphRun) -> None:
        self._run = run
        self.calls: dict[str, tuple[Call, BaseTool | None]] = {}
        self.answered: dict[UUID, UUID | None] = {}
        """The running tasks that carry out an answer, each with the run of its graph."""

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        task, proposed = task_of_event(kwargs.get("metadata")), lone_call(inputs)
        if not (task and proposed and kwargs.get("name") == TOOLS_NODE):
            return
        if self._run.closing:
            self._run.stop_after_step()
        elif not self._run.is_left_over(task, proposed):
            return
        call, graph = Call(task, proposed, self._run), self._run.graph_of(task)
        history, tool = call.history, backend_tools(graph).get(proposed["name"])
        history.is_watched = False
        if history.is_waiting and not call.is_over:
            pause(history.questions)
        if not _can_be_left_to(graph, call, tool):
            if call.is_over or (graph and history.attempt):
                raise TaskResult(task, call.ending())
            if history.asker_is_gone and graph and not _can_be_watched(graph, tool):
                call.reopen("the agent no longer has both its tool and its approval")
        self.calls[task.task_id] = call, tool
        if history.questions or history.decisions:
            self.answered[run_id] = kwargs.get("parent_run_id")

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self.answered.pop(run_id, None)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self.answered.pop(run_id, None)


def _can_be_left_to(graph: Graph | None, call: Call, tool: BaseTool | None) -> bool:
    """Whether the middleware is sure to honour the call's history. It then sees the ending too."""
    if graph is None:
        return False
    if is_gated_first(graph):
        return True
    if call.is_refused and (call.approval or call.history.is_expired) and has_approval(graph, None):
        return False  # LangChain's layer would ask about a call that is over
    return not call.history.asker_is_gone and (tool is None or fires_callbacks(tool))


def _can_be_watched(graph: Graph, tool: BaseTool | None) -> bool:
    return fires_callbacks(tool) if tool else "client_tools" in graph.channels


class _ToolGuard(ToolWatcher):
    """Stands at the start of a tool that none of the pack's middleware stands around."""

    def __init__(self, guard: _TaskGuard) -> None:
        super().__init__()
        self._calls = guard.calls

    @property
    def ignore_agent(self) -> bool:
        return all(call.history.is_watched for call, _ in tuple(self._calls.values()))

    def find(self, metadata: dict[str, Any] | None) -> tuple[Call, BaseTool | None] | None:
        task = task_of_event(metadata)
        found = self._calls.get(task.task_id) if task else None
        return None if found and found[0].history.is_watched else found


class _Siblings(ChainListener):
    """At an error, LangGraph cancels an async step's other calls. A sync step lets them end."""

    def __init__(self, guard: _TaskGuard) -> None:
        self._answered = guard.answered

    async def on_chain_error(self, error: BaseException, **kwargs: Any) -> None:
        if isinstance(error, Exception) and not isinstance(error, GraphBubbleUp):
            while kwargs.get("parent_run_id") in tuple(self._answered.values()):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)


may_stop_tasks(_TaskGuard)
may_stop_tasks(_ToolGuard)
