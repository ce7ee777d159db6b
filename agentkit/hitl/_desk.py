"""What each `Inbox` method does, written once for sync and async callers."""

import asyncio
import logging
import unicodedata
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property, partial
from typing import Any, cast

from agentkit._calls.arguments import InvalidArguments
from agentkit._calls.decisions import read_decision
from agentkit._clock import now
from agentkit._errors import (
    AgentConfigError,
    InvalidAnswerError,
    NotAllowedError,
    StaleAnswerError,
    ThreadBusyError,
)
from agentkit._ledger import Ledger, index_in, store_in
from agentkit._options import is_count, require
from agentkit._steps import Steps, Wait, either, users_function
from agentkit._text import checked_json, shorten
from agentkit._upstream import Graph
from agentkit.hitl._attending import attend, count_a_try
from agentkit.hitl._case import Case
from agentkit.hitl._cases import Cases
from agentkit.hitl._drivers import acall, call
from agentkit.hitl._notifying import send_notifications
from agentkit.hitl._reader import thread_config
from agentkit.hitl._reviews import InboxEvent, Review, UnknownCall
from agentkit.hitl._thread import Thread
from agentkit.hitl._today import DeployedRule
from agentkit.hitl._types import Answer, PendingCalls
from agentkit.hitl._view import ThreadView
from agentkit.hitl._voting import approve, can_approve, resolve, turn_down

logger = logging.getLogger("agentkit")

MAX_PAGE = 1_000
MAX_NAME = 200


@dataclass(frozen=True)
class Desk:
    agent: Graph
    ledger: Ledger
    roles: Callable[[str], Any]
    context: Callable[[Any], Any] | None
    notify: Callable[[InboxEvent], Any] | None
    remind_every: timedelta | None
    wait_for_user: timedelta

    @cached_property
    def cases(self) -> Cases:
        saver: Any = self.agent.checkpointer
        return Cases(index_in(self.ledger, self.agent.get_name()), saver.serde)

    def pending(self, by: str | None, after: Review | None, limit: int) -> Steps[list[Review]]:
        _check_page(after, Review, limit)
        roles = None if by is None else (yield from self.roles_of(by))

        def is_wanted(case: Case) -> bool:
            return not case.is_overdue and (roles is None or can_approve(case, str(by), roles))

        if roles is not None and not roles:
            return []
        start = after and (after.asked_at, after.id)
        cases = yield Wait(partial(self.open_cases, "review", start, limit, is_wanted))
        return PendingCalls(case.shown() for case in cases)  # type: ignore[return-value]

    def unknown(self, after: UnknownCall | None, limit: int) -> Steps[list[UnknownCall]]:
        _check_page(after, UnknownCall, limit)
        start = after and (after.found_at, after.id)
        cases = yield Wait(partial(self.open_cases, "unknown", start, limit, lambda _: True))
        return [case.shown_as_unknown() for case in cases]

    def history(
        self,
        by: str | None,
        name: str | None,
        since: datetime | None,
        after: Review | None,
        limit: int,
    ) -> Steps[list[Review]]:
        _check_page(after, Review, limit)
        require(by is None or _is_a_name(by), "history's by", "a reviewer's name")
        require(name is None or _is_a_name(name), "history's name", "a tool's name")
        require(isinstance(since, datetime | None), "history's since", "a datetime")
        start = (after.closed_at, after.id) if after and after.closed_at else None

        def read() -> list[Review]:
            rows = self.cases.index.closed(by, name, since, start, limit)
            return [self.cases.read(row).shown() for row in rows]

        return cast("list[Review]", (yield Wait(read)))

    def decide(self, answer: Answer) -> Steps[Review]:
        if not isinstance(answer, Answer) or answer.kind != "approval":
            raise InvalidAnswerError(
                "decide() takes one answer, as in decide(call.approve(by='li'))."
            )
        case = yield from self._open_case(answer.id, "review")
        try:
            given = read_decision(answer.value, case.name, case.question["allowed_decisions"])
        except ValueError as problem:
            raise InvalidAnswerError(f"Invalid answer for {case.name!r}: {problem}.") from None
        roles = yield from self.roles_of(given.get("by"))
        vote = partial(turn_down, answer=given, roles=roles)  # which depends on nothing else
        if given["type"] in ("approve", "edit"):
            thread = self.thread(case.thread_id, case.user)
            context = yield from self._context_of(case.user)
            today = DeployedRule(case, (yield from thread.view()), context)
            vote = partial(approve, answer=given, roles=roles, today=today)
        try:
            case = yield from self._change(case, vote)
        except InvalidArguments as problem:
            raise InvalidAnswerError(
                f"Invalid answer for {case.name!r}: {problem}. Its review is still open.",
                fields=problem.fields,
            ) from None
        if not case.is_open:
            yield from self._act_on(case)
            case = (yield Wait(partial(self.cases.get, case.thread_id, case.id))) or case
        return case.shown()

    def resolve(self, card: str, happened: bool, by: str, result: Any) -> Steps[None]:
        if not isinstance(happened, bool):
            raise InvalidAnswerError("resolve() takes happened=True or happened=False.")
        try:
            text = None if result in (None, "") else checked_json(result)
        except ValueError as problem:
            raise InvalidAnswerError(f"The result {problem}.") from None
        case, roles = (yield from self._open_case(card, "unknown")), (yield from self.roles_of(by))
        vote = partial(resolve, by=by, roles=roles, happened=happened, result=text)
        yield from self._act_on((yield from self._change(case, vote)))

    def sweep(self, is_stopping: Callable[[], bool] = lambda: False) -> Steps[None]:
        yield Wait(self._expire)
        if due := (yield Wait(partial(self.cases.index.due_threads, now()))):
            yield from self._check_saver()
        for thread_id, user in due.items():
            if is_stopping():  # a tool started now might be cut off
                return
            try:
                thread = self.thread(thread_id, user)
                yield _using(thread, self._sweep_thread(thread))
            except Exception:
                logger.exception("The sweep failed on thread %r.", thread_id)
        if self.notify:
            # One sender at a time, under a lock that dies with it.
            lock = store_in(self.ledger, f"agentkit notifications/{self.agent.get_name()}").lock
            try:
                if (yield Wait(lock.try_acquire)):
                    yield from send_notifications(self.cases, self.notify, self.remind_every)
            finally:
                yield Wait(lock.release)

    def roles_of(self, by: object) -> Steps[Collection[str]]:
        if not _is_a_name(by):
            raise NotAllowedError(
                f"Name the reviewer in up to {MAX_NAME} characters, as in by='li'."
            )
        roles = yield users_function(self.roles, by)
        is_list = isinstance(roles, Iterable) and not isinstance(roles, str)
        held = list(roles) if is_list else [] if roles is None else [roles]
        require(all(isinstance(role, str) for role in held), "What roles() returns", "role names")
        return {str.__str__(role) for role in held}

    def _expire(self) -> None:
        """A review closes on time even if its thread is busy, or keeps failing."""
        for case in self.cases.readable(self.cases.index.overdue(now())):
            with suppress(StaleAnswerError):  # its thread has just been deleted
                self.cases.change(case, Case.close_unanswered)

    def _check_saver(self) -> Steps[None]:
        """Or this caller's mistake would be logged as each thread's, and use up its tries."""
        saver: Any = self.agent.checkpointer
        try:
            config = thread_config("agentkit", checkpoint_ns="")
            yield either(saver.get_tuple, saver.aget_tuple, config)
        except (NotImplementedError, asyncio.InvalidStateError) as error:
            raise AgentConfigError(
                f"{type(saver).__name__} cannot be used from here. Call sweep() with a sync "
                "checkpointer, and await asweep() with an async one."
            ) from error

    def _sweep_thread(self, thread: Thread) -> Steps[None]:
        if not (yield Wait(thread.records.store.lock.try_acquire)):
            return  # its worker lives
        if (yield Wait(partial(self.cases.index.due_threads, now(), thread.id))):
            gives_up = yield Wait(partial(count_a_try, thread.books))
            view = yield from thread.take_stock()
            if gives_up and not any(question.is_for_staff for question in view.waiting):
                view = yield from thread.close(view)
            yield from self._attend(thread, view)

    def _attend(self, thread: Thread, view: ThreadView) -> Steps[None]:
        thread.context = yield from self._context_of(thread.records.user)
        yield from attend(thread, view, self.wait_for_user, self._context_of)

    def _act_on(self, case: Case) -> Steps[None]:
        """The decision is stored, so whatever stops this leaves it to the next sweep."""

        def steps(thread: Thread) -> Steps[None]:
            view = yield from thread.hold()
            yield from thread.mark()
            yield from self._attend(thread, view)

        try:
            thread = self.thread(case.thread_id, case.user)
            yield _using(thread, steps(thread))
        except ThreadBusyError:
            pass
        except InvalidAnswerError:
            raise
        except Exception:
            logger.exception("Thread %r failed after its decision.", case.thread_id)

    def thread(self, thread_id: str, user: str | None) -> Thread:
        return Thread(self.agent, thread_id, self.ledger, None, user)

    def _context_of(self, user: str | None) -> Steps[Any]:
        return (yield users_function(self.context, user)) if self.context else None

    def _open_case(self, card: str, kind: str) -> Steps[Case]:
        case: Case | None = yield Wait(partial(self.cases.by_card, card))
        return _still_open(case if case and case.kind == kind else None, card)

    def _change(self, case: Case, vote: Callable[[Case], None]) -> Steps[Case]:
        change = partial(
            self.cases.change, case, lambda latest: vote(_still_open(latest, case.card))
        )
        return cast("Case", (yield Wait(change)))

    def open_cases(
        self, kind: str, after: Any, limit: int, is_wanted: Callable[[Case], bool]
    ) -> list[Case]:
        page: list[Case] = []
        while len(page) < limit and (rows := self.cases.index.open(kind, after, max(limit, 100))):
            page += filter(is_wanted, map(self.cases.read, rows))
            after = rows[-1].asked_at, rows[-1].card
        return page[:limit]


def _using(thread: Thread, steps: Steps[None]) -> Wait:
    return either(call, acall, thread, steps)


def _still_open(case: Case | None, card: str) -> Case:
    if case is None or case.card != card:
        raise StaleAnswerError(
            f"Nothing is open under {shorten(repr(card), 80)}: it has been edited or deleted, "
            "or was never in this inbox. List what is open again."
        )
    if not case.is_open or case.is_overdue:
        status = "expired" if case.is_open else case.status
        raise StaleAnswerError(f"The call to {case.name!r} is no longer open: it was {status}.")
    return case


def _is_a_name(name: object) -> bool:
    if not isinstance(name, str) or not name.strip() or len(name) > MAX_NAME:
        return False
    return not {"Cc", "Cs"} & set(map(unicodedata.category, name))  # controls and surrogates


def _check_page(after: object, kind: type, limit: int) -> None:
    require(after is None or isinstance(after, kind), "after", "the last of the previous page")
    require(is_count(limit, least=1) and limit <= MAX_PAGE, "limit", f"from 1 to {MAX_PAGE:,}")
