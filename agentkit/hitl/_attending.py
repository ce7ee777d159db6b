"""Do all that one thread is owed: go on with its run, and deliver what staff have decided."""

import logging
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from agentkit._clock import now
from agentkit._steps import Steps, Wait
from agentkit.hitl._books import Books
from agentkit.hitl._case import Case
from agentkit.hitl._thread import Thread
from agentkit.hitl._view import ThreadView

logger = logging.getLogger("agentkit")

# After the first try, which is at once.
_SECONDS_BEFORE_EACH_RETRY = (10, 60, 300, 1_800, 7_200)


def count_a_try(books: Books) -> bool:
    """Put off the next try before this one, which may kill its worker. It may block.

    Returns whether to give up on a call that is safe to repeat, so that it is listed as unknown.
    """
    tries, waits = books.records.store.tries(), _SECONDS_BEFORE_EACH_RETRY
    books.mark(tries + 1, now() + timedelta(seconds=waits[tries]) if tries < len(waits) else None)
    if tries >= len(waits):
        logger.error(
            "Thread %r keeps failing. After this try it waits for a message, a decision or "
            "recover().",
            books.records.thread_id,
        )
        return any(
            each["status"] == "started" and each.get("safe_to_repeat")
            for each in books.records.unfinished_attempts().values()
        )
    return False


def attend(
    thread: Thread,
    view: ThreadView,
    patience: timedelta,
    context_of: Callable[[str | None], Steps[Any]],
) -> Steps[None]:
    """`patience` is how long a delivery waits for a run that is paused, or that keeps failing."""

    def limit(case: Case) -> datetime:
        return (case.closed_at or now()) + patience

    def owed() -> Wait:
        return Wait(lambda: sorted(thread.books.balance(view), key=limit))

    thread.stays_marked = True
    postponed: list[tuple[Case, datetime | None]] = []
    yield owed()  # first, so that an unknown outcome is listed even if the run fails
    try:
        view = yield from thread.proceed(view)
    except Exception:
        view = yield from thread.view()
        cases = yield owed()
        if view.deliveries or view.staff_questions or all(now() < limit(c) for c in cases):
            raise
        logger.exception("Thread %r keeps failing, so its run is ended.", thread.id)
    for case in (yield owed()):
        # No review is withdrawn for another's sake, and its end will wake this one.
        waits_for_others = view.staff_questions or case.call_id in view.deliveries
        # The user gets as long for a question on which another review's call hangs.
        asked = (yield Wait(partial(thread.books.times_asked, view))) if view.deliveries else []
        until = max([limit(case), *(time + patience for time in asked)])
        if view.top.snapshot.tasks and (waits_for_others or now() < until):
            postponed.append((case, None if waits_for_others else until))
        else:
            view = yield from thread.close(view)
            if case.user != thread.records.user:  # several people may share a thread
                thread.records.user, thread.context = case.user, (yield from context_of(case.user))
            view = yield from thread.deliver(view, case)
    for case, due_at in postponed:
        yield Wait(partial(thread.books.postpone, case, due_at))
    yield Wait(thread.books.unmark)
