"""The sweep: close what has expired, run each thread that is owed a run, and notify."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from agentkit._errors import AgentConfigError, StaleAnswerError, ThreadBusyError, logger
from agentkit._inbox.notifications import send_notifications
from agentkit._inbox.reviews import Listed, Reviews
from agentkit._ledger import sql
from agentkit._ledger.record import Question, now, timestamp
from agentkit._ledger.store import ThreadStore
from agentkit._steps import Steps, Wait, apart, arun, blocking, either, in_the_background, run
from agentkit._upstream import NO_THREAD
from agentkit.hitl._running import holding, start_task
from agentkit.hitl._thread import Thread
from agentkit.hitl._types import InboxEvent
from agentkit.hitl._view import ThreadView

SECONDS_FOR_EACH_THREAD = 30.0
_AT_ONCE = 8
_STILL_RUNNING = "Thread %r is still running after %g s. The rest go on."
_KEEPS_FAILING = (
    "Thread %r keeps failing. After this try it waits for a message, a decision or recover()."
)
# After the first try, which is at once.
_SECONDS_BEFORE_EACH_RETRY = (10, 60, 300, 1_800, 7_200)


@dataclass
class Sweeper:
    """It picks the threads and counts their tries. `go_on` runs one, as after a decision."""

    reviews: Reviews
    go_on: Callable[[Thread, ThreadView], Steps[None]]
    notify: Callable[[InboxEvent], object] | None
    remind_every: timedelta | None

    def sweep(self, is_stopping: Callable[[], bool] = bool, seconds: float = 0) -> Steps[None]:
        """It waits `seconds` for each thread, or else the usual time."""

        def serve(thread: Thread) -> Steps[None]:
            try:
                if not is_stopping():  # a tool started now might be cut off
                    yield from holding(thread, self._try(thread))
            except ThreadBusyError:
                pass  # a plain run is at work on it
            except Exception:
                logger.exception("The sweep failed on thread %r.", thread.id)

        yield blocking(self._expire)
        if due := (yield blocking(self.reviews.read, sql.DUE_THREADS)):
            yield from self._check_saver()
            jobs = {id: serve(self.reviews.thread(id)) for (id,) in due}
            yield _side_by_side(jobs, seconds or SECONDS_FOR_EACH_THREAD)
        if self.notify and not is_stopping():
            yield apart(partial(send_notifications, self.reviews, self.notify, self.remind_every))
        yield blocking(self.reviews.drop_deleted, is_silent=not self.notify)

    def _expire(self) -> None:
        """A review closes on time even if its thread is busy, or keeps failing."""
        for record in self.reviews.records(sql.OVERDUE):
            with suppress(StaleAnswerError):  # its thread has just been deleted
                if record.for_staff:
                    self.reviews.change(Listed(record, record.for_staff), Question.expire)

    def _check_saver(self) -> Steps[None]:
        """Or this caller's mistake would be logged as each thread's, and use up its tries."""
        saver = self.reviews.saver
        try:
            yield either(saver.get_tuple, saver.aget_tuple, NO_THREAD)
        except (NotImplementedError, asyncio.InvalidStateError) as error:
            raise AgentConfigError(
                f"{type(saver).__name__} cannot be used from here. Call sweep() with a sync "
                "checkpointer, and await asweep() with an async one."
            ) from error

    def _try(self, thread: Thread) -> Steps[None]:
        store = thread.store
        try:
            if not (yield blocking(store.try_lock)):
                return  # its worker lives
        except Exception:
            if store.is_held:  # a record cannot be read
                _count_a_try(store)
            raise
        row, times = store.row, [record.due_at for record in store.records.values()]
        if not any(at and at <= timestamp() for at in (row.due_at, *(() if row.tries else times))):
            return  # another sweep has just been here
        yield blocking(thread.refuse_beside_a_plain_run)
        # The next try is put off before this one, which may kill its worker.
        is_last = _count_a_try(store)
        thread.has_more_to_do = True
        yield blocking(store.save_row)
        view = yield from thread.take_over()
        if is_last and store.matching(lambda record: record.is_started) and not view.with_staff:
            view = yield from thread.close(view)  # so that the call is listed as unknown
        yield from self.go_on(thread, view)


def _count_a_try(store: ThreadStore) -> bool:
    """Put off the thread's next one. Returns whether this is its last."""
    row, waits = store.row, _SECONDS_BEFORE_EACH_RETRY
    if is_last := row.tries >= len(waits):
        logger.error(_KEEPS_FAILING, store.thread_id)
    row.due_at = None if is_last else timestamp(now() + timedelta(seconds=waits[row.tries]))
    row.tries += 1
    return is_last


def _side_by_side(jobs: Mapping[str, Steps[None]], seconds: float) -> Wait:
    """So that one which hangs holds up no other. After `seconds` it is left to go on by itself."""
    queue = iter(jobs.items())

    async def work(start: Callable[[Steps[None]], asyncio.Future[None]]) -> None:
        for id, job in queue:
            started = start(job)
            try:
                await asyncio.wait([started], timeout=seconds)
            except asyncio.CancelledError:
                started.cancel()
                await asyncio.wait([started])
                raise
            if started.done():
                started.result()
            else:
                logger.warning(_STILL_RUNNING, id, seconds)

    async def work_on_all(start: Callable[[Steps[None]], asyncio.Future[None]]) -> None:
        await asyncio.gather(*(work(start) for _ in range(_AT_ONCE)))

    def on_a_thread(job: Steps[None]) -> asyncio.Future[None]:
        return asyncio.wrap_future(in_the_background(partial(run, job)))

    def on_a_new_loop() -> None:
        """The loop only keeps the time; the jobs stay sync. A notebook's thread has a loop."""
        in_the_background(lambda: asyncio.run(work_on_all(on_a_thread))).result()

    return Wait(on_a_new_loop, partial(work_on_all, lambda job: start_task(arun(job))))
