"""Carry out an inbox's steps for a server, with either kind of checkpointer."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, TypeVar

from fastapi.concurrency import run_in_threadpool

from agentkit._steps import Steps, arun, run
from agentkit.hitl import Desk, start_task
from agentkit.server._calling import works_async

T = TypeVar("T")


class InboxWork:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._is_async: bool | None = None
        self.running: set[asyncio.Task[Any]] = set()

    async def do(self, steps: Callable[[Desk], Steps[T]]) -> T:
        """In a task of its own, so that a cancelled request does not cut off an approved tool."""
        task = start_task(self._carry_out(steps))
        self.running.add(task)
        task.add_done_callback(self.running.discard)
        return await asyncio.shield(task)

    async def _carry_out(self, steps: Callable[[Desk], Steps[T]]) -> T:
        desk = self._desk
        if self._is_async is None:
            saver: Any = desk.agent.checkpointer
            self._is_async = await works_async(saver)
        if self._is_async:
            return await arun(steps(desk))
        functions = {n: _awaited_here(getattr(desk, n)) for n in ("roles", "context", "notify")}
        return await run_in_threadpool(run, steps(replace(desk, **functions)))


def _awaited_here(function: Callable[[Any], Any] | None) -> Any:
    """For a worker thread to call. An async function may use a pool that is this loop's."""
    loop = asyncio.get_running_loop()

    async def awaited(result: Awaitable[Any]) -> Any:
        return await result

    def blocking(argument: Any) -> Any:
        assert function is not None
        if not inspect.isawaitable(result := function(argument)):
            return result
        return asyncio.run_coroutine_threadsafe(awaited(result), loop).result()

    return function and blocking
