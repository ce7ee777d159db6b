"""What both routers must know of where they run: the kind of checkpointer, and the shutdown."""

import asyncio
import signal
from collections.abc import Collection
from typing import Any
from weakref import WeakKeyDictionary

from agentkit._upstream import NO_THREAD

_is_async: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


async def works_async(saver: Any) -> bool:
    """Each checkpointer is tried once, since only a call can tell."""
    if saver not in _is_async:
        try:
            await saver.aget_tuple(NO_THREAD)
            _is_async[saver] = True
        except NotImplementedError:
            _is_async[saver] = False
    return _is_async[saver]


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
