"""One agent's questions for staff, across threads. No lock is needed, so none waits for a run."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Set
from copy import deepcopy
from dataclasses import replace
from datetime import datetime
from functools import cache, partial
from typing import Any, NamedTuple
from uuid import uuid4

from agentkit._calls.arguments import InvalidArguments
from agentkit._calls.call import masked_by
from agentkit._errors import HookMistakeError, NotAllowedError, StaleAnswerError, logger
from agentkit._ledger import Ledger, sql
from agentkit._ledger.record import CallRecord, Question, empty_seats, person, timestamp
from agentkit._ledger.store import ThreadStore, database_of, load_record
from agentkit._steps import Steps, Wait, apart, run
from agentkit._upstream import Graph, without_the_call
from agentkit.hitl._endings import layers_of
from agentkit.hitl._thread import Thread
from agentkit.hitl._types import Review, UnknownCall
from agentkit.hitl._view import DeployedRule, approval_of
from agentkit.middlewares.audit import Mask

NOTICES_AT_A_TIME = 1_000
_OF_A_VOTE = ("by", "decision", "time")
Cursor = tuple[datetime, str]
"""A place in a list: the time that it is ordered by, and the id."""


class Listed(NamedTuple):
    """A review or an unknown outcome, with its call's record."""

    record: CallRecord
    question: Question

    def as_review(self) -> Review:
        record, question = self.record, deepcopy(self.question)
        call = approval_of(question)
        # The default one repeats arguments that an edit may have replaced.
        text = without_the_call(call.description, call.name)
        return Review(
            **vars(replace(call, id=question.current_id, args=question.args, description=text)),
            review_id=question.id,
            thread_id=record.thread_id,
            user=record.user,
            tenant=record.tenant,
            asked_at=datetime.fromisoformat(question.asked_at),
            proposed_args=call.args,
            decisions=decisions_of(question, question.approvals if question.is_open else None),
            waiting_for=tuple(question.waiting_for),
            status=question.status,
            closed_at=datetime.fromisoformat(question.closed_at) if question.closed_at else None,
            outcome=record.outcome_of(question),
        )

    def as_unknown_call(self) -> UnknownCall:
        return UnknownCall(
            id=self.question.id,
            thread_id=self.record.thread_id,
            user=self.record.user,
            tenant=self.record.tenant,
            name=self.record.name,
            args=deepcopy(self.question.args),
            idempotency_key=self.record.idempotency_key,
            reviewers=tuple(self.question.seats),
            asked_at=datetime.fromisoformat(self.record.questions[0].asked_at),
            found_at=datetime.fromisoformat(self.question.asked_at),
        )

    def for_an_event(self, masked: list[str]) -> Review | UnknownCall:
        """Less what the audit masks today, and what it did when the call was made."""
        question, mask = self.question, Mask(names := [*masked, *self.record.masked])
        if question.kind == "unknown":
            return replace(self.as_unknown_call(), args=mask.data(deepcopy(question.args)))
        every_form = [question.args, question.given_args, question.earlier_args]

        def hidden(fields: dict[str, Any]) -> dict[str, Any]:
            texts = fields.keys() & {"description", "message"} if names else ()
            args = {key: mask.data(value) for key, value in fields.items() if key.endswith("args")}
            return fields | args | {key: mask.text(fields[key] or "", every_form) for key in texts}

        fields = hidden(vars(self.as_review()))
        return replace(Review(**fields), decisions=list(map(hidden, fields["decisions"])))


def decisions_of(question: Question, votes: Any = None) -> list[dict[str, Any]]:
    """Of its last `votes`, or of all."""
    found, earlier, voided = [], list(question.earlier_args), dict[str, Any]()
    for vote in reversed(question.votes if votes is None else votes):
        found.append({key: vote[key] for key in _OF_A_VOTE} | vote.get("says", {}) | voided)
        if vote["decision"] == "edit" and earlier:
            voided = {"voided_args": earlier.pop()[0]}
    return found[::-1]


class Page(NamedTuple):
    after: Cursor | None
    limit: int
    tenant: str | None
    """`None` is all of them, and `""` the threads that have none."""
    is_wanted: Callable[[Listed], object] = bool


class Reviews:
    """Its methods may block."""

    def __init__(self, agent: Graph, ledger: Ledger | None) -> None:
        self._ledger, self._agent = ledger, agent.get_name()
        self.saver: Any = agent.checkpointer
        self.thread = partial(Thread, agent, ledger=ledger)
        self.masked = masked_by(layers_of(agent))
        self._spoilt: set[str] = set()
        """The threads that have been logged, which each sweep and each list would log again."""

    def store(self, thread_id: str) -> ThreadStore:
        return ThreadStore(self._ledger, self.saver, thread_id, self._agent)

    def find(self, kind: str, name: object) -> Listed | None:
        """By its id, or by the one that an edit has given it."""
        is_an_id = isinstance(name, str) and name.isascii() and name.isalnum()
        for record in self.records(sql.FIND, id=name) if is_an_id else ():
            for each in record.questions if record.agent == self._agent else ():
                if each.kind == kind and name in (each.id, each.current_id):
                    return Listed(record, each)
        return None

    def open(self, kind: str, page: Page) -> list[Listed]:
        """Oldest first."""
        return self._list(sql.PAGE_OF_OPEN, sql.OPEN_FILTERS, page, "", kind=kind)

    def pending(self, page: Page, by: str | None, roles_of: Callable[..., Steps[set[str]]]) -> Wait:
        """The reviews that can still be decided. With `by`, those that this person can approve."""
        roles_in = cache(lambda tenant: run(roles_of(by, tenant)))

        def is_wanted(listed: Listed) -> bool:
            record, review = listed
            if review.is_overdue:
                return False
            return by is None or can_approve(review, record.user, by, roles_in(record.tenant))

        return apart(partial(self.open, "review", page._replace(is_wanted=is_wanted)))

    def closed(self, page: Page, by: str | None, name: str | None, since: Any) -> list[Listed]:
        """Reviews and unknown outcomes, newest first."""
        given = {"by": person(by), "name": name, "since": timestamp(since) if since else ""}
        return self._list(sql.PAGE_OF_CLOSED, sql.CLOSED_FILTERS, page, "9999", **given)

    def change(self, listed: Listed, change: Callable[[Question], object]) -> Listed:
        def its(record: CallRecord) -> Question:
            if (question := record.question(listed.question.id)) is None:
                raise StaleAnswerError(f"The call to {record.name!r} was deleted with its thread.")
            return question

        store = self.store(listed.record.thread_id)
        record = store.change(listed.record, lambda record: change(its(record)))
        return Listed(record, its(record))

    def drop_deleted(self, *, is_silent: bool) -> None:
        """The last notices of deleted threads, once they are sent or if nobody will send them."""
        given = {"agent": self._agent, "is_silent": is_silent}
        database_of(self._ledger, self.saver).write(sql.DROP_DELETED, given)

    def to_notify(self) -> Iterator[CallRecord]:
        """Oldest first, and past any number that cannot be read or sent."""
        after = dict.fromkeys(("notify_at", "thread_id", "key"), "")
        read = partial(self.read, sql.TO_NOTIFY, now=timestamp(), limit=NOTICES_AT_A_TIME)
        while rows := read(**after):
            yield from (record for _, record in self._readable(rows))
            after = rows[-1]._asdict()

    def records(self, statement: str, **values: Any) -> list[CallRecord]:
        return [record for _, record in self._readable(self.read(statement, **values))]

    def read(self, statement: str, **values: Any) -> Any:
        database = database_of(self._ledger, self.saver)
        if self._agent not in database.upgraded_agents:
            for thread_id in database.threads_with_old_reviews(self._agent):
                try:
                    self.store(thread_id).read()  # which upgrades it
                except Exception:
                    logger.exception("Thread %r could not be upgraded.", thread_id)
            database.upgraded_agents.add(self._agent)
        return database.read(statement, agent=self._agent, **{"now": timestamp()} | values)

    def _list(self, text: str, filters: Any, wanted: Page, edge: str, **given: Any) -> list[Listed]:
        """With no cursor, it starts from the time `edge`."""
        (cursor, limit, given["tenant"], is_wanted), page = wanted, list[Listed]()
        used = {key: "TRUE" if given[key] is None else each for key, each in filters.items()}
        time, revision = (timestamp(cursor[0]), cursor[1]) if cursor else (edge, "")
        read = partial(self.read, text.format(**used), limit=max(limit, 100), **given)
        while len(page) < limit and (rows := read(time=time, revision=revision)):
            for row, record in self._readable(rows):
                question = record.question(row.id)
                # An entry of the history counts only if the record agrees.
                if question and row.time == (question.closed_at or question.asked_at):
                    page += filter(is_wanted, [Listed(record, question)])
            time, revision = rows[-1].time, rows[-1].revision
        return page[:limit]

    def _readable(self, rows: Iterable[Any]) -> Iterator[tuple[Any, CallRecord]]:
        """One spoilt row must not hide the rest."""
        for row in rows:
            try:
                yield row, load_record(row, self.saver)
            except Exception:
                if row.thread_id not in self._spoilt:
                    self._spoilt.add(row.thread_id)
                    logger.exception("A review on thread %r cannot be read.", row.thread_id)


# Who may decide a review, and what one person's approval does to it.


def can_approve(review: Question, user: str | None, by: str, roles: Collection[str]) -> bool:
    if person(by) == person(user) or _has_approved(review, by):
        return False
    with_them = [*review.approvals, {"roles": roles}]
    return len(empty_seats(review.seats, with_them)) < len(review.waiting_for)


def check_right(question: Question, user: str | None, by: str, roles: Collection[str]) -> None:
    name, is_its_user = question.asked["name"], person(by) == person(user)
    if not question.seats:  # the unknown outcome of a call that no staff reviewed
        if not roles and not is_its_user:
            raise NotAllowedError(f"{by!r} holds no role, so cannot say what came of {name!r}.")
    elif is_its_user:
        raise NotAllowedError(f"{by!r} asked for this call to {name!r}, so cannot decide it.")
    elif not any(role in roles for role in question.seats):
        wanted = " or ".join(map(repr, dict.fromkeys(question.seats)))
        raise NotAllowedError(f"Deciding {name!r} takes the role {wanted}; {by!r} lacks it.")


def fill_a_seat(review: Question, answer: Any, roles: Set[str], today: DeployedRule) -> None:
    """With an approval or an edit. The last one closes the review."""
    by, is_edit = answer["by"], answer["type"] == "edit"
    if not is_edit and _has_approved(review, by):
        raise StaleAnswerError(f"{by!r} has approved this call already. Another person must.")
    if not is_edit and not can_approve(review, None, by, roles):
        raise NotAllowedError(f"The seats for {by!r} are taken. Left: {review.waiting_for}.")
    # An edit may shed a seat only under the rule that asked for it, and not under a looser one.
    kept = Counter(review.seats if is_edit and _has_loosened(review, today) else ())
    review.vote(answer, roles=sorted(roles))
    today.check(review)
    if is_edit:
        review.revision, review.votes[-1]["says"] = uuid4().hex, {"args": review.args}
        seats = today.seats(review)
        review.seats = [*seats, *(kept - Counter(seats)).elements()] or review.seats
    if not review.waiting_for:
        # The rule that it was asked under is met. Today's may ask for more.
        if empty_seats(seats := today.seats(review, if_asked=True), review.approvals):
            review.seats = seats
            review.announce("opened")
        else:
            review.close("approved")
    elif is_edit:
        review.announce("opened")


def _has_loosened(review: Question, today: DeployedRule) -> bool:
    try:
        return not Counter(review.seats) <= Counter(today.seats(review))
    except (InvalidArguments, HookMistakeError):  # which the edit may be there to mend
        return True


def _has_approved(review: Question, by: str) -> bool:
    return any(person(by) == person(vote["by"]) for vote in review.approvals)
