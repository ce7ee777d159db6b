"""What a `Conversation` and an `Inbox` hand out and take back."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, TypeAlias

from agentkit._table import Table
from agentkit._text import to_json
from agentkit._upstream import without_the_call

Kind: TypeAlias = Literal["approval", "client_tool", "interrupt"]


@dataclass(frozen=True)
class Answer:
    """An answer for `Conversation.resume`. The methods of `PendingCall` make them.

    Attributes:
        id: The question that it answers.
        kind: The kind of question that it fits.
        value: What LangGraph resumes with.
    """

    id: str
    kind: Kind
    value: Any


@dataclass(frozen=True, kw_only=True)
class PendingCall:
    """A question that a paused thread is waiting on.

    Making an answer changes nothing; `Conversation.resume` checks it and acts on it.

    Attributes:
        id: Names this one question, for ever.
        kind: `"approval"`, `"client_tool"`, or `"interrupt"` for any other `interrupt()`.
        name: The tool's name; for an interrupt, that of the graph node.
        args: The tool's arguments.
        tool_call_id: The provider's id for the call, which need not be unique.
        description: For an approval, what to show the reviewer.
        allowed_decisions: For an approval, the decisions that it takes.
        expires_at: For an approval, its deadline if it has one.
        value: For an interrupt, the value that it was raised with.
        reviewers: If staff must decide it, through `Inbox`: the role of each seat.
        can_remember: Whether it takes `approve(remember=True)`.
    """

    id: str
    kind: Kind
    name: str
    args: dict[str, Any] = field(default_factory=dict)
    tool_call_id: str | None = None
    description: str = ""
    allowed_decisions: tuple[str, ...] = ()
    expires_at: datetime | None = None
    value: Any = None
    reviewers: tuple[str, ...] = ()
    can_remember: bool = False

    def approve(self, *, by: str | None = None, remember: bool = False) -> Answer:
        """Run the call as proposed.

        Args:
            by: Names the reviewer in the audit.
            remember: Do not ask about this tool again on this thread, if its rule allows that.
        """
        return self._decide("approve", by, **({"remember": True} if remember else {}))

    def edit(self, args: Mapping[str, Any], *, by: str | None = None) -> Answer:
        """Run the call with `args` in place of all the proposed arguments. `by` is the editor."""
        given = dict(args) if isinstance(args, Mapping) else args
        return self._decide("edit", by, edited_action={"name": self.name, "args": given})

    def reject(self, message: str | None = None, *, by: str | None = None) -> Answer:
        """Do not run the call. The model reads `message` as the reason. `by` is the reviewer."""
        return self._decide("reject", by, **({} if message is None else {"message": message}))

    def respond(self, message: str, *, by: str | None = None) -> Answer:
        """Do not run the call. The model reads `message` as its result. `by` is the reviewer."""
        return self._decide("respond", by, message=message)

    def result(self, value: Any) -> Answer:
        """Answer a client tool with any JSON value."""
        return Answer(self.id, "client_tool", {"result": value})

    def error(self, message: str) -> Answer:
        """Say that a client tool failed. The model reads `message`."""
        return Answer(self.id, "client_tool", {"error": message})

    def answer(self, value: Any) -> Answer:
        """Answer an interrupt: its `interrupt()` call returns `value`."""
        return Answer(self.id, "interrupt", value)

    def _decide(self, decision: str, by: str | None, **details: Any) -> Answer:
        return Answer(self.id, "approval", {"type": decision, "by": by, **details})

    def _repr_html_(self) -> str:
        return _calls_as_html([self])


class PendingCalls(list[PendingCall]):
    """A list that a notebook shows as a table."""

    def _repr_html_(self) -> str | None:
        return _calls_as_html(self) if self else None


def own_description(call: PendingCall) -> str:
    """The default description goes on to repeat the name and the arguments."""
    return without_the_call(call.description, call.name)


def _calls_as_html(calls: Iterable[PendingCall]) -> str:
    def row(call: PendingCall) -> tuple[str, ...]:
        if call.kind == "interrupt":
            return (call.kind, call.name, to_json(call.value), "", "answer")
        deadline = f"Expires {call.expires_at:%Y-%m-%d %H:%M:%S %Z}" if call.expires_at else ""
        note = "\n".join(filter(None, (own_description(call), deadline)))
        answers = ", ".join(call.allowed_decisions) or "result, error"
        return (call.kind, call.name, to_json(call.args), note, answers)

    return Table(("Pending", "Name", "Arguments", "Note", "Answers"), map(row, calls))._repr_html_()


@dataclass(frozen=True, kw_only=True)
class Turn:
    """Where a thread stands once it has stopped running.

    Attributes:
        text: The model's latest words since the user last spoke, or `""`.
        pending: The open questions, in the model's call order. Empty once the run is over.
        state: The graph's output keys, such as `messages` and `audit`.
    """

    text: str
    pending: list[PendingCall]
    state: dict[str, Any] = field(repr=False)

    def _repr_html_(self) -> str:
        said = Table(("Reply",), [(self.text,)])._repr_html_()
        if not self.pending:
            return said
        return (said if self.text else "") + _calls_as_html(self.pending)


@dataclass(frozen=True, kw_only=True)
class ThreadSummary:
    """One of `list_threads`.

    Attributes:
        id: The `thread_id` of its `Conversation`.
        user: Whose it is.
        tenant: The tenant that it belongs to.
        updated_at: When it was last run or changed.
        waiting: Whether a question, a review or an unknown outcome is open, or a decision is owed.
    """

    id: str
    user: str | None
    tenant: str | None
    updated_at: datetime
    waiting: bool


@dataclass(frozen=True, kw_only=True)
class Review(PendingCall):
    """A call that staff decide. Its answers go to `Inbox.decide`.

    `id`, `kind`, `name`, `args`, `tool_call_id`, `description`, `allowed_decisions`, `expires_at`,
    `reviewers`, `can_remember` and `value` are as in `PendingCall`.

    Attributes:
        review_id: Names it in links and in the audit. An edit changes `id`, but not this.
        thread_id: The thread that it is on.
        user: Who asked for it.
        tenant: That of its thread.
        asked_at: When it was opened.
        proposed_args: The arguments before any edit.
        decisions: Each `{"by", "decision", "time"}`, with any `message` or edited `args`. An open
            review lists those that still count, and a closed one all. An approval that an edit
            has voided has `voided_args`: what it was for.
        waiting_for: The roles of the seats that are still empty.
        status: `open`, `approved`, `rejected`, `responded`, `expired` or `withdrawn`.
        closed_at: When it was closed.
        outcome: `ok`, `error`, `unknown` or `not_run`; `passed_on` if the call then needed another
            review, which has the outcome. `None` until its thread has gone on.
    """

    review_id: str
    thread_id: str
    user: str | None
    tenant: str | None = None
    asked_at: datetime
    proposed_args: dict[str, Any]
    decisions: list[dict[str, Any]]
    waiting_for: tuple[str, ...]
    status: str
    closed_at: datetime | None
    outcome: str | None


@dataclass(frozen=True, kw_only=True)
class UnknownCall:
    """An approved call that may or may not have taken effect.

    Attributes:
        id: For `Inbox.resolve`.
        thread_id: The thread that it is on.
        user: Who asked for it.
        tenant: That of its thread.
        name: The tool's name.
        args: The arguments that it ran with.
        idempotency_key: The key that the tool had, to look for in the outside system.
        reviewers: The seats of its review, if it had one.
        asked_at: When the call first asked for approval; if it never did, `found_at`.
        found_at: When its outcome was found to be unknown.
    """

    id: str
    thread_id: str
    user: str | None
    tenant: str | None = None
    name: str
    args: dict[str, Any]
    idempotency_key: str
    reviewers: tuple[str, ...]
    asked_at: datetime | None = None
    found_at: datetime


@dataclass(frozen=True, kw_only=True)
class InboxEvent:
    """What `Inbox` gives to `notify`.

    Attributes:
        id: The same each time that this event is sent.
        kind: `opened` (again after an edit), `reminder`, `closed` or `unknown`.
        call: The review or the unknown call, as it stands now.
    """

    id: str
    kind: str
    call: Review | UnknownCall
