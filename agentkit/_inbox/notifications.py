"""Send what reviews announce. Each event is struck off after it is sent, so none is lost."""

from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from agentkit._errors import StaleAnswerError, logger
from agentkit._inbox.reviews import Listed, Reviews
from agentkit._ledger.record import Question, now, timestamp
from agentkit._steps import in_the_background, users_function
from agentkit.hitl._types import InboxEvent

SECONDS_FOR_EACH = 10.0
_SECONDS_AFTER_EACH_FAILURE = (0, 10, 60, 300, 1_800)
_FAILURES_IN_A_ROW = 3  # then the service is taken to be down until the next sweep


def send_notifications(
    reviews: Reviews, notify: Callable[..., Any], remind_every: timedelta | None
) -> None:
    """It may block."""

    def take(question: Question) -> None:
        if not _is_due(question):
            raise StaleAnswerError
        question.notify_at = timestamp()
        if remind_every and question.is_open and not (question.events or question.is_overdue):
            question.announce("reminder")

    def strike_off(sent: list[dict[str, str]], has_failed: bool, question: Question) -> None:
        question.events = [event for event in question.events if event not in sent]
        waits = _SECONDS_AFTER_EACH_FAILURE
        wait = timedelta(seconds=waits[min(question.notify_failures, len(waits) - 1)] * has_failed)
        question.notify_failures = question.notify_failures + 1 if has_failed else 0
        reminder = timestamp(now() + remind_every) if remind_every and question.is_open else None
        question.notify_at = timestamp(now() + wait) if question.events else reminder

    def send(listed: Listed) -> bool:
        sent: list[dict[str, str]] = []
        call, events = listed.for_an_event(reviews.masked), listed.question.events
        for event in events:
            try:
                work = users_function(notify, InboxEvent(**event, call=call)).blocking
                in_the_background(work, may_be_left=True).result(SECONDS_FOR_EACH)
            except Exception as error:  # whose text may hold a webhook's token
                text = "notify raised %s for thread %r; a later sweep tries again."
                logger.warning(text, type(error).__name__, call.thread_id)
                break
            sent.append(event)
        reviews.change(listed, partial(strike_off, sent, sent != events))
        return sent == events

    failures: Counter[str | None] = Counter()  # each tenant may have a webhook of its own
    for record in reviews.to_notify():
        for question in filter(_is_due, record.questions):
            if failures[record.tenant] == _FAILURES_IN_A_ROW:
                break
            # One sender for each, under a lock that dies with it.
            lock = reviews.store("").lock_named("notifications", question.id, record.key)
            try:
                # Another sender may have just been here. A change goes by the record's version.
                if lock.try_lock():
                    listed = reviews.change(Listed(record, question), take)
                    failures[record.tenant] = 0 if send(listed) else failures[record.tenant] + 1
            except StaleAnswerError:
                pass  # it has, or the thread has just been deleted
            finally:
                lock.release()


def _is_due(question: Question) -> bool:
    return question.notify_at is not None and question.notify_at <= timestamp()
