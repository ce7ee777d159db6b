"""`Inbox`: list what is with staff, take their decisions, and see each thread on from there."""

import unicodedata
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from agentkit import _errors as errors
from agentkit._calls.answers import read_answer
from agentkit._calls.arguments import InvalidArguments
from agentkit._errors import InvalidAnswerError, NotAllowedError, StaleAnswerError, logger
from agentkit._inbox.reviews import Listed, Page, Reviews, check_right, fill_a_seat
from agentkit._inbox.sweep import Sweeper
from agentkit._ledger import Ledger
from agentkit._ledger.record import CallRecord, Question, now, timestamp
from agentkit._options import require, require_page
from agentkit._steps import Steps, accepts, async_twin, blocking, stepwise, users_function
from agentkit._text import checked_json, say, shorten
from agentkit._upstream import Graph, storage_of
from agentkit.hitl._conversation import checked_name, ledger_of
from agentkit.hitl._running import holding
from agentkit.hitl._thread import Thread
from agentkit.hitl._types import Answer, InboxEvent, PendingCalls, Review, UnknownCall
from agentkit.hitl._view import DeployedRule, ThreadView

MAX_NAME = 200


class Inbox:
    """The reviews and unknown outcomes of all of one agent's threads. Make one in each process.

    Call `sweep()` every few seconds. Methods that start with `a` are async twins. Each function
    that you pass may be async. For a thread with a tenant, `roles` and `context` are also given
    `tenant=`.

    Args:
        agent: The agent that the threads run. Agents that share a ledger need different `name`s.
        ledger: The ledger that their `Conversation`s were given, if any.
        roles: `roles(name)` returns the roles that a person holds now.
        context: `context(user)` returns the runtime context for a run on that user's thread.
        notify: `notify(event)` is given each `InboxEvent` by `sweep()`, at least once.
        remind_every: How often `notify` is reminded of what is still open. `None` is never.
        wait_for_user: How long a detached review's outcome waits for a question that the user
            has open. Then that question is cancelled.

    Example:
        ```python
        inbox = Inbox(agent, roles={"li": ["staff"]}.get)
        for call in inbox.pending(by="li"):
            inbox.decide(call.approve(by="li"))
        inbox.sweep()
        ```
    """

    def __init__(
        self,
        agent: Graph,
        *,
        ledger: Ledger | None = None,
        roles: Callable[[str], Iterable[str] | Awaitable[Iterable[str] | None] | None],
        context: Callable[[Any], Any] | None = None,
        notify: Callable[[InboxEvent], Any] | None = None,
        remind_every: timedelta | None = timedelta(hours=4),
        wait_for_user: timedelta = timedelta(minutes=5),
    ) -> None:
        ledger, saver = ledger_of(agent, ledger), agent.checkpointer
        if not (ledger or storage_of(saver)):
            raise errors.AgentConfigError(
                f"No ledger can be found beside {type(saver).__name__}. Pass "
                'ledger=Ledger("sqlite:///ledger.db") to the Inbox and to each Conversation.'
            )
        for option, given in {"roles": roles, "context": context, "notify": notify}.items():
            is_left_out = given is None and option != "roles"
            also = () if option == "notify" else ("tenant",)
            is_function = callable(given) and (accepts(given, 1) or accepts(given, 1, *also))
            require(is_left_out or is_function, f"Inbox's {option}", "a function of one argument")
        is_period = isinstance(remind_every, timedelta) and remind_every > timedelta()
        require(is_period or remind_every is None, "Inbox's remind_every", "a timedelta or None")
        require(isinstance(wait_for_user, timedelta), "Inbox's wait_for_user", "a timedelta")
        self._agent, self._reviews = agent, Reviews(agent, ledger)
        self._roles, self._context, self._wait_for_user = roles, context, wait_for_user
        self._thread = self._reviews.thread
        self._sweep = Sweeper(self._reviews, self._go_on, notify, remind_every).sweep

    @stepwise
    def pending(
        self,
        by: str | None = None,
        *,
        tenant: str | None = None,
        after: Review | None = None,
        limit: int = 100,
    ) -> Steps[list[Review]]:
        """The open reviews, oldest first.

        Args:
            by: Only those in which this person can fill a seat, by their roles in its tenant.
            tenant: Only this tenant's.
            after: The last one of the previous page.
            limit: The size of a page, up to 1,000.
        """
        page = _page(after, Review, "asked_at", limit, tenant)
        by = None if by is None else _reviewer(by)
        found = yield self._reviews.pending(page, by, self._roles_of)
        return PendingCalls(map(Listed.as_review, found))  # type: ignore[return-value]

    @stepwise
    def decide(self, answer: Answer) -> Steps[Review]:
        """Store one person's decision, and return the review as it then stands.

        The decision that closes a review runs its thread. If that is busy or fails, `sweep()` does.

        Args:
            answer: Made by a pending review, as in `call.approve(by="li")`.

        Raises:
            NotAllowedError: This person may not decide it.
            StaleAnswerError: It has been closed or edited, or this person has approved it already.
            InvalidAnswerError: The answer does not fit, or the agent cannot carry it out.
        """
        return (yield from self._vote(answer)).as_review()

    @stepwise
    def sweep(self) -> Steps[None]:
        """Close what has expired, deliver what is owed, recover dead runs, and notify.

        Many workers may do so at once. Each works on 8 threads at a time, and waits 30 seconds for
        one. A thread that fails is logged, and tried again later.
        """
        yield from self._sweep()

    @stepwise
    def unknown(
        self, *, tenant: str | None = None, after: UnknownCall | None = None, limit: int = 100
    ) -> Steps[list[UnknownCall]]:
        """The approved calls whose outcome is unknown, oldest first.

        Args:
            tenant: Only this tenant's.
            after: The last one of the previous page.
            limit: The size of a page, up to 1,000.
        """
        page = _page(after, UnknownCall, "found_at", limit, tenant)
        found = yield blocking(self._reviews.open, "unknown", page)
        return [each.as_unknown_call() for each in found]

    @stepwise
    def resolve(self, id: str, *, happened: bool, by: str, result: Any = None) -> Steps[None]:
        """Record what the outside system says of an unknown outcome, and tell the model.

        Args:
            id: That of the `UnknownCall`.
            happened: Whether the call took effect.
            by: Someone who could have filled one of its seats.
            result: Text or JSON for the model, such as a receipt.
        """
        yield from self._resolve(id, happened, by, result)

    @stepwise
    def history(
        self,
        by: str | None = None,
        name: str | None = None,
        since: datetime | None = None,
        *,
        tenant: str | None = None,
        after: Review | None = None,
        limit: int = 100,
    ) -> Steps[list[Review]]:
        """The closed reviews with their decisions and outcomes, newest first.

        Args:
            by: Only those in which this person decided.
            name: Only those of this tool.
            since: Only those closed at this time or later. With no zone, it is local time.
            tenant: Only this tenant's.
            after: The last one of the previous page.
            limit: The size of a page, up to 1,000.
        """
        page = _page(after, Review, "closed_at", limit, tenant)
        require(by is None or _is_a_name(by), "history's by", "a reviewer's name")
        require(name is None or _is_a_name(name), "history's name", "a tool's name")
        require(isinstance(since, datetime | None), "history's since", "a datetime")
        page = page._replace(is_wanted=lambda listed: listed.question.kind == "review")
        found = yield blocking(self._reviews.closed, page, by, name, since)
        return [each.as_review() for each in found]

    apending = async_twin(pending)
    adecide = async_twin(decide)
    asweep = async_twin(sweep)
    aunknown = async_twin(unknown)
    aresolve = async_twin(resolve)
    ahistory = async_twin(history)

    # The steps that the server shares

    def _vote(self, answer: Answer, language: str | None = None) -> Steps[Listed]:
        if not isinstance(answer, Answer) or answer.kind != "approval":
            raise InvalidAnswerError("decide() takes one answer, such as call.approve(by='li').")
        listed = yield from self._find_open("review", answer.id)
        record, thread = listed.record, self._thread(listed.record.thread_id)
        given = yield blocking(read_answer, listed.question, answer.value, thread.store)
        roles, today = (yield from self._roles_of(given.get("by"), record.tenant)), None
        if given["type"] in ("approve", "edit"):  # a refusal depends on nothing else
            context = yield from self._context_of(record.user, record.tenant)
            thread.store.records[record.key] = record
            view = yield from thread.view(with_records=False)
            yield from self._refuse_if_left(view, record, answer.id, language)
            today = DeployedRule(listed.question, view, context)

        def vote(review: Question) -> None:
            check_right(_still_open(review, answer.id), record.user, given["by"], roles)
            if today:
                fill_a_seat(review, given, roles, today)
            else:
                review.accept(given, roles=sorted(roles))

        try:
            listed = yield blocking(self._reviews.change, listed, vote)
        except InvalidArguments as problem:
            text = say("error.invalid_edit", language, name=record.name, problem=problem)
            raise InvalidAnswerError(text, fields=problem.fields) from None
        if not listed.question.is_open:
            record = (yield from self._act_on(record)) or listed.record
            listed = Listed(record, record.question(listed.question.id) or listed.question)
        return listed

    def _refuse_if_left(
        self, view: ThreadView, record: CallRecord, name: str, language: str | None
    ) -> Steps[None]:
        if view.is_older_than(record):
            yield from self._find_open("review", name)  # or its thread has just been deleted
            raise InvalidAnswerError(say("error.restored", language, name=record.name))
        if view.has_left(record):
            yield from self._act_on(record, runs=False)  # which closes the review
            raise StaleAnswerError(f"The thread has gone on from the call to {record.name!r}.")

    def _resolve(self, id: str, happened: bool, by: str, result: Any) -> Steps[None]:
        if not isinstance(happened, bool):
            raise InvalidAnswerError("resolve() takes happened=True or happened=False.")
        try:
            text = None if result in (None, "") else checked_json(result)
        except ValueError as problem:
            raise InvalidAnswerError(f"The result {problem}.") from None
        listed = yield from self._find_open("unknown", id)
        roles = yield from self._roles_of(by, listed.record.tenant)
        found = "did take effect" if happened else "did not take effect"
        message = f"Staff have checked: this call {found}." + (f"\n{text}" if text else "")
        answer = {"type": "resolve", "by": by, "status": "ok" if happened else "error"}

        def vote(unknown: Question) -> None:
            check_right(_still_open(unknown, id), listed.record.user, by, roles)
            unknown.accept(answer | {"message": message})

        yield blocking(self._reviews.change, listed, vote)
        yield from self._act_on(listed.record)

    def _act_on(self, record: CallRecord, *, runs: bool = True) -> Steps[CallRecord | None]:
        """The decision is stored, so whatever stops this leaves it to the next sweep."""

        def steps() -> Steps[None]:
            view = yield from thread.hold()
            if runs:
                yield from thread.mark()
                yield from self._go_on(thread, view)

        thread = self._thread(record.thread_id)
        try:
            yield from holding(thread, steps())
        except errors.ThreadBusyError:
            pass
        except InvalidAnswerError:
            raise
        except Exception:
            logger.exception("Thread %r failed after its decision.", record.thread_id)
        return thread.store.records.get(record.key)

    def _go_on(self, thread: Thread, view: ThreadView) -> Steps[None]:
        """A passing obstacle uses up none of the thread's tries."""
        try:
            yield from self._continue(thread, view)
        except errors.AgentKitError as error:
            if error.retry_in is None:
                raise
            logger.warning("Thread %r waits. %s", thread.id, error)
            row = thread.store.row
            row.due_at, row.tries = timestamp(now() + timedelta(seconds=error.retry_in)), 1

    def _continue(self, thread: Thread, view: ThreadView) -> Steps[None]:
        """Continue the thread's run, and deliver what staff have decided."""
        store, patience = thread.store, self._wait_for_user

        def owed() -> list[tuple[CallRecord, Question]]:
            found = ((record, record.undelivered) for record in store.records.values())
            decided = [(record, q) for record, q in found if q and not q.is_open]
            return sorted(decided, key=lambda each: str(each[1].closed_at))

        def patience_ends(*times: str | None) -> datetime:
            return datetime.fromisoformat(max(filter(None, times))) + patience

        if store.is_erased:
            return
        if store.has_context and not self._context and (view.can_proceed or owed()):
            error = errors.AgentConfigError(
                "Its runs have had a context, and this one would have none, so it did not start. "
                "Pass context= to the Inbox; its next sweep then goes on."
            )
            error.retry_in = 0
            raise error
        thread.context = yield from self._context_of(store.user, store.tenant)
        thread.has_more_to_do = True
        try:
            view = yield from thread.proceed(view)
        except Exception:
            view = yield from thread.view()
            is_patient = all(now() < patience_ends(q.closed_at) for _, q in owed())
            if is_patient or view.owes_an_ending or view.with_staff:
                raise
            logger.exception("Thread %r keeps failing, so its run is ended.", thread.id)
        postponed = []
        for record, question in owed():
            # No review is withdrawn for another's sake, and its end will wake this one.
            waits_for_others = view.with_staff or question.delivery_id in view.delivery_ids
            # The user gets as long for a question on which another review's call hangs.
            asked = [pause.question.asked_at for pause in view.unanswered if view.delivery_ids]
            until = patience_ends(question.closed_at, *asked)
            if not view.is_idle and (waits_for_others or now() < until):
                due_at = None if waits_for_others else timestamp(until)
                postponed.append((record.key, question, due_at))
                continue
            view = yield from thread.close(view)
            if record.user not in (None, store.user):  # threads were once shared
                thread.context = yield from self._context_of(record.user, store.tenant)
            view = yield from thread.deliver(view, record, closing=False)
        for key, question, due_at in postponed:
            latest = Listed(store.records[key], question)
            yield blocking(self._reviews.change, latest, partial(_put_off, due_at))
        store.row.due_at, store.row.tries = None, 0

    def _roles_of(self, by: object, tenant: str | None) -> Steps[set[str]]:
        roles = yield users_function(_in_tenant(self._roles, "roles", tenant), _reviewer(by))
        is_list = isinstance(roles, Iterable) and not isinstance(roles, str)
        held = list(roles) if is_list else [] if roles is None else [roles]
        if not all(isinstance(role, str) for role in held):
            raise errors.AgentConfigError("What roles() returns must be role names.")
        return {str.__str__(role) for role in held}

    def _context_of(self, user: str | None, tenant: str | None) -> Steps[Any]:
        function = _in_tenant(self._context, "context", tenant)
        return (yield users_function(function, user)) if function else None

    def _find_open(self, kind: str, name: str) -> Steps[Listed]:
        listed: Listed = yield blocking(self._reviews.find, kind, name)
        _still_open(listed and listed.question, name)
        _in_tenant(self._context, "context", listed.record.tenant)  # or its run could not start
        return listed


def _in_tenant(function: Any, option: str, tenant: str | None) -> Any:
    """One that cannot do without a tenant is given `None` for a thread that has none."""
    if function is None or (tenant is None and accepts(function, 1)):
        return function
    if accepts(function, 1, "tenant"):
        return partial(function, tenant=tenant)
    error = errors.AgentConfigError(
        f"Inbox's {option} takes no tenant=, so nothing was done for tenant {tenant!r}. Write it "
        f"as `def {option}(name, tenant=None)`."
    )
    error.retry_in = 0  # what is owed stays owed
    raise error


def _reviewer(by: Any) -> Any:
    if not _is_a_name(by):
        raise NotAllowedError(f"Name the reviewer in up to {MAX_NAME} characters: by='li'.")
    return by


def _put_off(until: str | None, question: Question) -> None:
    question.due_at = until


def _still_open(question: Question | None, name: str) -> Question:
    if question is None or question.current_id != name:
        raise StaleAnswerError(
            f"Nothing is open under {shorten(repr(name), 80)}: it has been edited or deleted, "
            "or was never in this inbox. List what is open again."
        )
    if not question.is_open or question.is_overdue:
        tool, status = question.asked["name"], "expired" if question.is_open else question.status
        raise StaleAnswerError(f"The call to {tool!r} is no longer open: it was {status}.")
    return question


def _is_a_name(name: object) -> bool:
    if not isinstance(name, str) or not name.strip() or len(name) > MAX_NAME:
        return False
    return not {"Cc", "Cs"} & set(map(unicodedata.category, name))  # controls and surrogates


def _page(after: Any, kind: type, ordered_by: str, limit: int, tenant: str | None) -> Page:
    require_page(after, kind, limit)
    time = after and getattr(after, ordered_by)
    return Page((time, after.id) if time else None, limit, checked_name(tenant, "tenant"))
