"""Send what cases have to announce: at least once, as each is struck off only after it is sent."""

import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from agentkit._clock import now
from agentkit._errors import StaleAnswerError
from agentkit._steps import Steps, Wait, users_function
from agentkit.hitl._case import Case
from agentkit.hitl._cases import Cases
from agentkit.hitl._reviews import InboxEvent

logger = logging.getLogger("agentkit")

_CASES_A_SWEEP = 1_000


def send_notifications(
    cases: Cases, notify: Callable[[InboxEvent], Any], remind_every: timedelta | None
) -> Steps[None]:
    def remind(case: Case) -> None:
        is_due = case.notify_at is not None and case.notify_at <= now()
        if is_due and remind_every and case.is_open and not (case.events or case.is_overdue):
            case.announce("reminder")

    def strike_off(sent: list[dict[str, str]], case: Case) -> None:
        case.events = [event for event in case.events if event not in sent]
        reminder = now() + remind_every if remind_every and case.is_open else None
        case.notify_at = now() if case.events else reminder  # a failure goes to the queue's end

    def send(case: Case) -> Steps[None]:
        case = yield Wait(partial(cases.change, case, remind))
        call, sent = case.shown() if case.kind == "review" else case.shown_as_unknown(), []
        for event in case.events:
            try:
                yield users_function(
                    notify, InboxEvent(id=event["id"], kind=event["kind"], call=call)
                )
            except Exception as error:  # whose text may hold a webhook's token
                logger.warning(
                    "notify raised %s; the next sweep tries again.", type(error).__name__
                )
                break
            sent.append(event)
        yield Wait(partial(cases.change, case, partial(strike_off, sent)))

    for case in (
        yield Wait(lambda: cases.readable(cases.index.to_announce(now(), _CASES_A_SWEEP)))
    ):
        with suppress(StaleAnswerError):  # its thread has just been deleted
            yield from send(case)
