"""Run a thread's graph, sync or async: behind its lock, and with every call held to its record."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextlib import aclosing, closing
from dataclasses import dataclass
from typing import Any, Self, cast
from uuid import UUID

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables.config import merge_configs
from langchain_core.tools import BaseTool
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.errors import GraphBubbleUp
from langgraph.runtime import ExecutionInfo

from agentkit import _upstream as upstream
from agentkit._calls.call import ASIDE_KEY, Call, Origin, Run
from agentkit._calls.execution import ToolWatcher
from agentkit._calls.gate import enclosing_gate, guarded_tool_nodes
from agentkit._errors import history_lost
from agentkit._ledger.store import ThreadStore
from agentkit._steps import (
    Steps,
    T,
    Wait,
    arun,
    async_twin,
    either,
    on_a_thread,
    relay,
    run,
    stepwise,
)
from agentkit._upstream import Graph, StoredTask, TaskResult
from agentkit.hitl._types import Turn
from agentkit.hitl._view import ThreadView

# In the metadata of each checkpoint: how often the thread had been locked.
LOCKS_KEY = "agentkit_locks"
# A conversation that a tool opens inherits this one's callbacks, and so feeds its stream.
_OWNER_KEY = "__agentkit_owner"
_POLL_SECONDS = 0.02  # a sub-agent's calls may be on another event loop

_tasks: set[asyncio.Task[Any]] = set()  # the event loop holds tasks only weakly


class LockedSaver(BaseCheckpointSaver[Any]):
    """The agent's checkpointer, which a run that has lost its thread's lock cannot write to."""

    def __init__(self, wrapped: Any, store: ThreadStore) -> None:
        self.wrapped, self.serde, self._store = wrapped, wrapped.serde, store
        # What has been read through it.
        self.paused: dict[str, StoredTask] = {}
        self.sends: dict[str, list[Any]] = {}
        self.latest: dict[str, Any] = {}
        self._updates: dict[str, Any] = {}

        self.schemas: dict[str, Any] = {}
        """Those of the questions that have been written through it, by id."""
        self.written: Any = None
        """The last checkpoint that was put: its config, its metadata, and itself."""
        self.spare: dict[str, Any] = {}
        """For the run that directly follows a view. Each serves once, as a run changes it."""
        for name in ("list", "alist", "get_transcript", "aget_transcript", "get_next_version"):
            setattr(self, name, getattr(wrapped, name, None))

    def with_allowlist(self, extra_allowlist: Any) -> Self:
        wrapped = self.wrapped.with_allowlist(extra_allowlist)
        return upstream.overlaid(self, wrapped=wrapped, serde=wrapped.serde)

    @stepwise
    def get_tuple(self, config: Any) -> Steps[Any]:
        return self._read(either(self.wrapped.get_tuple, self.wrapped.aget_tuple, config), config)

    @stepwise
    def get_delta_channel_history(self, *, config: Any, channels: Any) -> Steps[Any]:
        ways = self.wrapped.get_delta_channel_history, self.wrapped.aget_delta_channel_history
        return self._read(either(*ways, config=config, channels=channels), config, channels)

    aget_tuple = async_twin(get_tuple)  # type: ignore[arg-type]
    aget_delta_channel_history = async_twin(get_delta_channel_history)  # type: ignore[arg-type]

    def put(self, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        self._store.confirm_lock()
        metadata = self._stamped(metadata)
        stored = self.wrapped.put(config, checkpoint, metadata, new_versions)
        return self._wrote(stored, metadata, checkpoint)

    async def aput(self, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        await arun(self._store.confirming_lock())
        metadata = self._stamped(metadata)
        stored = await self.wrapped.aput(config, checkpoint, metadata, new_versions)
        return self._wrote(stored, metadata, checkpoint)

    def put_writes(self, config: Any, writes: Any, task_id: str, task_path: str = "") -> None:
        self._store.confirm_lock()
        self.schemas |= upstream.schemas_in(writes)
        self.wrapped.put_writes(config, writes, task_id, task_path)

    async def aput_writes(self, config: Any, writes: Any, task_id: str, task_path: str = "") -> Any:
        await arun(self._store.confirming_lock())
        self.schemas |= upstream.schemas_in(writes)
        await self.wrapped.aput_writes(config, writes, task_id, task_path)

    def _wrote(self, config: Any, metadata: Any, checkpoint: Any) -> Any:
        self.written = config, metadata, checkpoint
        return config

    def _stamped(self, metadata: Any) -> Any:
        return {**metadata, LOCKS_KEY: self._store.row.locks}

    def _read(self, read: Wait, config: Any, channels: Any = None) -> Steps[Any]:
        if _key(config, channels) in self.spare:  # even `None`, for a new thread
            return self.spare.pop(_key(config, channels))
        found = yield read
        if isinstance(found, CheckpointTuple):
            # A plain run's answer would be used again.
            found = upstream.without_unnamed_answer(found)
            self.paused |= upstream.paused_tasks(found)
            self.sends[found.checkpoint["id"]] = upstream.sends_in(found)
            self._updates[_key(found.config, None)] = upstream.updates_since_snapshot(found)
        for key in channels or ():
            expected = self._updates.get(_key(config, None), {}).get(key, 0)
            if "seed" not in found[key] and len(found[key]["writes"]) < expected:
                raise history_lost(key)
        self.latest[_key(config, channels)] = found
        return found


def _key(config: Any, channels: Any) -> str:
    where = config["configurable"]
    place = (where.get(key) or None for key in ("thread_id", "checkpoint_ns", "checkpoint_id"))
    return repr((*place, channels))


class _Guard(ToolWatcher):
    """For an agent that LangChain's own `create_agent` made, where no gate may be left.

    It hears of each task through LangChain's callbacks, which reach sub-agents too.
    """

    ignore_chain = False

    def __init__(self, run: Run, view: ThreadView) -> None:
        super().__init__()
        self._run, self._view = run, view
        self._calls: dict[str, tuple[Call, BaseTool | None]] = {}

    def on_chain_start(self, serialized: Any, inputs: Any, **kwargs: Any) -> None:
        task, proposed = upstream.task_of_event(kwargs.get("metadata")), upstream.lone_call(inputs)
        if not (task and proposed and kwargs.get("name") == upstream.TOOLS_NODE):
            return
        if self._run.closing:
            self._run.control.request_drain()
        origin, state = self._view.open_calls.get(task.task_id, (None, None))
        if (state and is_guarded(state.graph)) or not (origin or task.task_id in self._run.paused):
            return
        origin = origin or Origin(self._key_of(task.task_id), proposed)
        call = Call(task, origin, self._run, self._run.store)
        if self._is_governed(task) and any(
            q.asked.get("is_governed") for q in call.record.questions
        ):
            return  # so that the audit further out sees how it ends
        tool = upstream.backend_tools(state and state.graph).get(proposed["name"])
        call.channels = state.graph.channels if state else {}
        call.is_direct = getattr(tool, "return_direct", False)
        run(call.stay_paused())
        if not (state and _can_be_left_to_middleware(call, tool)):
            if call.is_over or (state and call.record.attempt):
                raise TaskResult(task, call.for_the_model(call.ending()))
            is_watched = upstream.fires_callbacks(tool) if tool else "client_tools" in call.channels
            if state and call.asker_is_gone and not is_watched:
                run(call.reopen("the agent no longer has both its tool and its approval"))
        self._calls[task.task_id] = call, tool

    def _is_governed(self, task: ExecutionInfo) -> bool:
        """Whether it is inside a tool whose gate holds it to its record."""
        above = enclosing_gate()
        return bool(above and above.call.task.task_id != task.task_id)

    def _key_of(self, task_id: str) -> str:
        """A sub-agent's messages cannot be seen from here, but its question leads to its record."""
        shown = map(self._run.store.find_question, self._run.paused[task_id].interrupts)
        own = (record.key for record, question in shown if question.asked.get("task_id") == task_id)
        return next(own, task_id)

    def find(self, metadata: dict[str, Any] | None) -> tuple[Call, BaseTool | None] | None:
        task = upstream.task_of_event(metadata)
        is_ungated = task and not (task.task_id in self._run.gated_tasks or self._is_governed(task))
        return self._calls.get(task.task_id) if task and is_ungated else None


def is_guarded(graph: Graph) -> bool:
    return upstream.tool_node(graph) in guarded_tool_nodes


def _can_be_left_to_middleware(call: Call, tool: BaseTool | None) -> bool:
    """Whether the pack is sure to honour the call's record. It then sees the ending too."""
    if call.closing and not ("audit" in call.channels or call.has_result):
        return False
    if call.is_refused and call.approval and upstream.LANGCHAIN_APPROVAL_KEY in call.channels:
        return False  # LangChain's layer would ask about a call that is over
    return not call.asker_is_gone and (tool is None or upstream.fires_callbacks(tool))


class _Siblings(upstream.ChainListener):
    """At an error, LangGraph cancels an async step's other calls. A sync step lets them end."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._answered: dict[UUID, UUID | None] = {}
        """The running tasks that carry out an answer, each with the run of its graph."""

    async def on_chain_start(self, serialized: Any, inputs: Any, **kwargs: Any) -> None:
        task, call = upstream.task_of_event(kwargs.get("metadata")), upstream.lone_call(inputs)
        paused, delivering = self._run.paused, self._run.delivery_ids
        if task and call and (task.task_id in paused or call["id"] in delivering):
            self._answered[kwargs["run_id"]] = kwargs.get("parent_run_id")

    async def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self._answered.pop(run_id, None)

    async def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._answered.pop(run_id, None)
        if isinstance(error, Exception) and not isinstance(error, GraphBubbleUp):
            while kwargs.get("parent_run_id") in tuple(self._answered.values()):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)


@dataclass
class RunGraph:
    """A step that asks the driver to invoke or stream a graph."""

    agent: Graph
    run: Run
    view: ThreadView
    input: Any
    options: dict[str, Any]
    as_progress: Callable[[Any], Any] | None
    output: Any = None
    """Of a stream: the state that it last showed."""

    def start(self, method: str, **more: Any) -> Any:
        view, handlers = self.view, list[Any]()
        is_all_guarded = all(is_guarded(state.graph) for _, state in view.open_calls.values())
        if not is_all_guarded or not all(pause.is_own_call for pause in view.pauses):
            handlers.append(_Guard(self.run, view))
        if method.startswith("a") and view.open_calls:
            handlers.append(_Siblings(self.run))
        # Ours go first, so that no tracer is left with a span that never ends.
        config = merge_configs({"callbacks": handlers}, self.agent.config)
        graph = self.agent.copy({"config": config}) if handlers else self.agent
        self.options["config"]["metadata"] = {_OWNER_KEY: id(self)}
        return getattr(graph, method)(self.input, **self.options, **more)

    def parts(self, method: str) -> Any:
        modes = ["messages", "values", *(["custom"] if self.as_progress else [])]
        return self.start(method, stream_mode=modes, subgraphs=True)

    def shown(self, namespace: tuple[str, ...], mode: str, part: Any) -> list[Any]:
        if mode == "values":
            self.output = self.output if namespace else part
            return []
        if mode == "custom" and self.as_progress:
            return [self.as_progress(part)]
        return [part[0]] if self._is_for_the_user(namespace, part) else []

    def _is_for_the_user(self, namespace: tuple[str, ...], part: Any) -> bool:
        """Leave out sub-agents, and the models that tools and hooks call for themselves."""
        message, metadata = part
        node = metadata.get("langgraph_node", "")
        if upstream.is_inside_a_tool(namespace) or metadata.get(_OWNER_KEY) != id(self):
            return False
        if not isinstance(message, AIMessage):
            return isinstance(message, ToolMessage)
        # A hook's own words come with the node's metadata, and a model's with the model's.
        from_a_hooks_model = "ls_model_type" in metadata and upstream.is_hook_node(node)
        return not (from_a_hooks_model or node == upstream.TOOLS_NODE or metadata.get(ASIDE_KEY))


def call(thread: Any, steps: Steps[T]) -> T:
    """Carry out the steps of a turn, and always let go of the thread afterwards."""
    try:
        return run(steps, lambda step: step.start("invoke"))
    finally:
        thread.release()


def stream(thread: Any, steps: Steps[T]) -> Generator[BaseMessage | T, None, None]:
    def carry_out(step: Any) -> Steps[Any]:
        if not isinstance(step, RunGraph):
            return step.blocking()
        with closing(step.parts("stream")) as parts:
            yield from (item for part in parts for item in step.shown(*part))
        return step.output

    try:
        turn = yield from relay(steps, carry_out)
    finally:
        thread.release()
    yield turn


async def acall(thread: Any, steps: Steps[T], emit: Callable[[Any], object] | None = None) -> T:
    async def run_graph(step: RunGraph) -> Any:
        if emit is None:
            return await step.start("ainvoke")
        async with aclosing(step.parts("astream")) as parts:
            async for part in parts:
                for item in step.shown(*part):
                    emit(item)
        return step.output

    async def work() -> T:
        try:
            return await arun(steps, run_graph)
        finally:
            await asyncio.shield(on_a_thread(thread.release))

    # Servers cancel a request at every await. In a task of its own the run is cancelled once,
    # and can finish writing before the thread is released.
    task = start_task(work())
    try:
        return await asyncio.shield(task)
    finally:
        await _stop(task)


def holding(thread: Any, steps: Steps[T]) -> Steps[T]:
    """`call` or `acall`, as a step."""
    return cast("T", (yield either(call, acall, thread, steps)))


async def astream(thread: Any, steps: Steps[Turn]) -> AsyncGenerator[BaseMessage | Turn, None]:
    messages: asyncio.Queue[Any] = asyncio.Queue()
    task = start_task(acall(thread, steps, messages.put_nowait))
    task.add_done_callback(messages.put_nowait)
    try:
        while (message := await messages.get()) is not task:
            yield message
        yield task.result()
    finally:
        await _stop(task)


def start_task(work: Coroutine[Any, Any, T], held_in: set[Any] = _tasks) -> asyncio.Task[T]:
    held_in.add(task := asyncio.create_task(work))
    task.add_done_callback(held_in.discard)
    return task


async def _stop(task: asyncio.Task[Any]) -> None:
    if task.cancel():
        await asyncio.wait([task])
