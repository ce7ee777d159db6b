"""Send what reviews have to announce: at least once, as each is struck off after it is sent."""

from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from agentkit._errors import StaleAnswerError, logger
from agentkit._inbox.reviews import Listed, Reviews
from agentkit._ledger import sql
from agentkit._ledger.record import Question, now, timestamp
from agentkit._steps import Steps, blocking, users_function
from agentkit.hitl._types import InboxEvent


def send_notifications(reviews: Reviews, notify: Any, remind_every: timedelta | None) -> Steps[Any]:
    def is_due(question: Question) -> bool:
        return question.notify_at is not None and question.notify_at <= timestamp()

    def remind(question: Question) -> None:
        is_quiet = question.is_open and not (question.events or question.is_overdue)
        if is_due(question) and remind_every and is_quiet:
            question.announce("reminder")

    def strike_off(sent: list[dict[str, str]], question: Question) -> None:
        question.events = [event for event in question.events if event not in sent]
        reminder = timestamp(now() + remind_every) if remind_every and question.is_open else None
        question.notify_at = timestamp() if question.events else reminder  # to the queue's end

    def send(listed: Listed) -> Steps[None]:
        listed, sent = (yield blocking(reviews.change, listed, remind)), []
        call = listed.as_review() if listed.question.kind == "review" else listed.as_unknown_call()
        for event in listed.question.events:
            try:
                yield users_function(notify, InboxEvent(**event, call=call))
            except Exception as error:  # whose text may hold a webhook's token
                kind = type(error).__name__
                logger.warning("notify raised %s; the next sweep tries again.", kind)
                break
            sent.append(event)
        yield blocking(reviews.change, listed, partial(strike_off, sent))

    for record in (yield blocking(reviews.records, sql.TO_NOTIFY)):
        with suppress(StaleAnswerError):  # its thread has just been deleted
            for question in filter(is_due, record.questions):
                yield from send(Listed(record, question))
