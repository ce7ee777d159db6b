"""What both routers must know of where they run: the kind of checkpointer, and the shutdown."""

import asyncio
import signal
from collections.abc import Collection
from typing import Any


class AsyncCheck:
    """Whether a checkpointer works async. It is tried once, since only a call can tell."""

    def __init__(self, saver: Any) -> None:
        self._saver = saver
        self._answer: bool | None = None

    async def __call__(self) -> bool:
        if self._answer is None:
            config = {"configurable": {"thread_id": "agentkit", "checkpoint_ns": ""}}
            try:
                await self._saver.aget_tuple(config)
                self._answer = True
            except NotImplementedError:
                self._answer = False
        return self._answer


def uvicorn_server() -> Any:
    """ASGI does not say when shutdown begins. Uvicorn's signal handler is its server's method."""
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return server if hasattr(server, "should_exit") else None


def is_shutting_down(server: Any) -> bool:
    """At its limit of requests, Uvicorn only closes its listeners."""
    has_closed = any(not listener.is_serving() for listener in getattr(server, "servers", ()))
    return has_closed or bool(server and server.should_exit)


async def wait_or_cancel(tasks: Collection[asyncio.Task[Any]], seconds: float) -> bool:
    """Give the tasks that long to end, and cancel the rest. Returns whether all ended in time."""
    late = (await asyncio.wait(tasks, timeout=seconds))[1] if tasks else set()
    for task in late:
        task.cancel()
    if late:
        await asyncio.wait(late, timeout=1)  # to let go of their threads
    return not late
