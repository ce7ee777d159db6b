"""Carry out an inbox's decisions and sweeps, and let them end before the app does."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from typing import Any

from agentkit._errors import logger
from agentkit._inbox.inbox import Inbox
from agentkit._steps import Steps, T
from agentkit.hitl._running import start_task
from agentkit.server._http import drive, is_shutting_down, uvicorn_server, wait_or_cancel

_POLL_SECONDS = 0.1
_SECONDS_ALONE = 2
_SECONDS_TO_FOLLOW = 3_600  # a shutdown waits only for the threads that a sweep still follows


class Worker:
    """FastAPI runs no lifespan for a router that is added in one, or that is in a mounted app.

    So the sweeps can also start as the router is built, or at a request.
    """

    def __init__(self, inbox: Inbox, every: float | None, shutdown_wait: float) -> None:
        self._inbox, self._every, self._shutdown_wait = inbox, every, shutdown_wait

        self._running: set[asyncio.Task[Any]] = set()
        self._life: asyncio.Task[None] | None = None
        self._is_over: Callable[[], bool] = lambda: False

    async def do(self, steps: Steps[T]) -> T:
        """In a task of its own, so that a cancelled request does not cut off an approved tool."""
        saver = self._inbox._agent.checkpointer
        return await asyncio.shield(start_task(drive(saver, steps), self._running))

    @asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        over = asyncio.Event()
        life = self.start()
        self._is_over = over.is_set
        try:
            yield
        finally:
            over.set()
            await asyncio.wait([life])

    def start_if_in_a_lifespan(self) -> None:
        with suppress(RuntimeError):  # no loop is running
            if self._every and (builder := asyncio.current_task()):
                self.start()
                if not uvicorn_server():
                    self._is_over = builder.done

    def start(self) -> asyncio.Task[None]:
        loop = asyncio.get_running_loop()
        if not self._life or self._life.done() or self._life.get_loop() is not loop:
            self._is_over = lambda: False
            # An empty context, or every sweep would run with that of the request that started this.
            self._life = loop.create_task(self._live(), context=Context())
        return self._life

    async def _live(self) -> None:
        life, server = asyncio.current_task(), uvicorn_server()

        def is_stopping() -> bool:
            return self._life is not life or self._is_over() or is_shutting_down(server)

        # Uvicorn waits for these before it ends the lifespan that holds the checkpointer open.
        awaited: set[Any] = getattr(getattr(server, "server_state", None), "tasks", set())
        sweep: asyncio.Task[None] | None = None
        began = idle_since = time.monotonic()
        while not is_stopping():
            # One that takes longer is waiting for a slow thread, and the next goes past that.
            is_at_work = sweep and not sweep.done() and time.monotonic() < began + _SECONDS_ALONE
            if is_at_work or not getattr(server, "started", True):
                idle_since = time.monotonic()
            elif self._every and time.monotonic() - idle_since >= self._every:
                sweep = start_task(self._sweep(is_stopping), awaited)
                began = idle_since = time.monotonic()
            await asyncio.sleep(min(_POLL_SECONDS, self._every or _POLL_SECONDS))
        if self._life is life and not await wait_or_cancel(self._running, self._shutdown_wait):
            text = "The inbox was still at work after shutdown_wait, %g s. A sweep will recover it."
            logger.warning(text, self._shutdown_wait)

    async def _sweep(self, is_stopping: Callable[[], bool]) -> None:
        try:
            await self.do(self._inbox._sweep(is_stopping, _SECONDS_TO_FOLLOW))
        except Exception:
            logger.exception("The inbox's sweep failed. The next is in %g s.", self._every)
