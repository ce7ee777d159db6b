"""Carry out the steps of a turn, and always let go of the thread afterwards."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextlib import aclosing, closing
from typing import Any, TypeVar

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from agentkit._calls.run import ASIDE_KEY
from agentkit._steps import Steps, arun, on_a_thread, relay, run
from agentkit._upstream import TOOLS_NODE, is_hook_node, is_inside_a_tool
from agentkit.hitl._guard import RunGraph
from agentkit.hitl._thread import Thread
from agentkit.hitl._types import Turn

T = TypeVar("T")

# A conversation that a tool opens inherits this one's callbacks, and so feeds its stream.
_OWNER_KEY = "__agentkit_owner"
_tasks: set[asyncio.Task[Any]] = set()  # the event loop holds tasks only weakly


def call(thread: Thread, steps: Steps[T]) -> T:
    try:
        return run(
            steps,
            lambda step: step.graph(is_async=False).invoke(step.input, **_options(thread, step)),
        )
    finally:
        thread.release()


def stream(thread: Thread, steps: Steps[T]) -> Generator[BaseMessage | T, None, None]:
    def carry_out(step: Any) -> Steps[Any]:
        if not isinstance(step, RunGraph):
            return step.blocking()
        parts: Any = step.graph(is_async=False).stream(step.input, **_streaming(thread, step))
        with closing(parts):
            yield from (part[1][0] for part in parts if _is_for_the_user(thread, *part))
        return None

    try:
        turn = yield from relay(steps, carry_out)
    finally:
        thread.release()
    yield turn


async def acall(
    thread: Thread, steps: Steps[T], emit: Callable[[BaseMessage], object] | None = None
) -> T:
    async def run_graph(step: RunGraph) -> None:
        if emit is None:
            await step.graph(is_async=True).ainvoke(step.input, **_options(thread, step))
            return
        parts: Any = step.graph(is_async=True).astream(step.input, **_streaming(thread, step))
        async with aclosing(parts):
            async for part in parts:
                if _is_for_the_user(thread, *part):
                    emit(part[1][0])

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


async def astream(thread: Thread, steps: Steps[Turn]) -> AsyncGenerator[BaseMessage | Turn, None]:
    messages: asyncio.Queue[BaseMessage | None] = asyncio.Queue()
    task = start_task(acall(thread, steps, messages.put_nowait))
    task.add_done_callback(lambda _: messages.put_nowait(None))
    try:
        while (message := await messages.get()) is not None:
            yield message
        yield task.result()
    finally:
        await _stop(task)


def start_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


async def _stop(task: asyncio.Task[Any]) -> None:
    if task.cancel():
        await asyncio.wait([task])


def _options(thread: Thread, step: RunGraph) -> dict[str, Any]:
    return {
        **step.options,
        "config": {**step.options["config"], "metadata": {_OWNER_KEY: id(thread)}},
    }


def _streaming(thread: Thread, step: RunGraph) -> dict[str, Any]:
    return {**_options(thread, step), "stream_mode": "messages", "subgraphs": True}


def _is_for_the_user(
    thread: Thread, namespace: tuple[str, ...], part: tuple[BaseMessage, dict[str, Any]]
) -> bool:
    """Leave out sub-agents, and the models that tools and hooks call for themselves."""
    message, metadata = part
    node = metadata.get("langgraph_node", "")
    if is_inside_a_tool(namespace) or metadata.get(_OWNER_KEY) != id(thread):
        return False
    if not isinstance(message, AIMessage):
        return isinstance(message, ToolMessage)
    # A hook's own words come with the node's metadata, and a model's with the model's.
    from_a_hooks_model = "ls_model_type" in metadata and is_hook_node(node)
    return not (from_a_hooks_model or node == TOOLS_NODE or metadata.get(ASIDE_KEY))
