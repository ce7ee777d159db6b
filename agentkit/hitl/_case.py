"""A matter for staff: a call under review, or one whose outcome is unknown."""

from copy import deepcopy
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Literal, Self
from uuid import uuid4

from langgraph.checkpoint.serde.base import SerializerProtocol

from agentkit._calls.call import CANCELLED_UNRUN, EXPIRED, idempotency_key
from agentkit._calls.decisions import Decision, as_asked, empty_seats, standing
from agentkit._clock import now, timestamp
from agentkit._ledger import QuestionRow
from agentkit._upstream import without_the_call
from agentkit.hitl._reviews import Review, UnknownCall

_COLUMNS = [name for name in QuestionRow._fields if name not in ("encoding", "value")]
_ENDINGS = {
    "expired": {"status": "expired", "message": EXPIRED},
    "withdrawn": {"status": "cancelled", "message": CANCELLED_UNRUN},
}


@dataclass(kw_only=True)
class Case:
    """The fields that a `QuestionRow` lacks make up its value, which is encrypted if state is."""

    thread_id: str
    id: str
    card: str
    """The id that staff answer. An edit changes it."""
    kind: Literal["review", "unknown"]
    agent: str
    user: str | None
    name: str
    status: str = "open"
    is_live: bool = True
    """Until nothing more can come of it."""
    version: int = 0
    asked_at: datetime = field(default_factory=now)
    expires_at: datetime | None = None
    closed_at: datetime | None = None
    due_at: datetime | None = None
    """When its thread must next be run."""
    notify_at: datetime | None = None

    question: dict[str, Any]
    attempt_key: str
    seats: list[str]
    args: dict[str, Any]
    given_args: dict[str, Any] | None = None
    """What `args` were validated from, if they have been."""
    earlier_args: list[list[Any]] = field(default_factory=list)
    """Its `args` and `given_args` before each edit."""
    args_schema: dict[str, Any] | None = None
    votes: list[dict[str, Any]] = field(default_factory=list)
    events: list[dict[str, str]] = field(default_factory=list)
    """The notifications still to be sent."""
    step: str | None = None
    """The checkpoint at which the thread waits for it. A detached case has none."""
    proposed: dict[str, Any] | None = None
    earlier_decisions: list[dict[str, Any]] = field(default_factory=list)
    turn: str | None = None
    """The id of the user's message that led to it."""
    call_id: str | None = None
    """Of the call that brings a detached case's ending to the model."""
    is_passed_on: bool = False
    """Whether its call has gone on to another review."""
    outcome: str | None = None

    @classmethod
    def read(cls, row: QuestionRow, serde: SerializerProtocol) -> Self:
        stored = serde.loads_typed((row.encoding, row.value))
        known = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        return cls(**known, **{column: getattr(row, column) for column in _COLUMNS})

    def row(self, serde: SerializerProtocol) -> QuestionRow:
        value = dict(vars(self))
        columns = [value.pop(column) for column in _COLUMNS]
        return QuestionRow._make([*columns, *serde.dumps_typed(value)])

    @property
    def is_open(self) -> bool:
        return self.status == "open"

    @property
    def is_overdue(self) -> bool:
        return self.is_open and self.expires_at is not None and now() >= self.expires_at

    @property
    def is_detached(self) -> bool:
        return self.step is None

    @property
    def is_owed(self) -> bool:
        """Whether its ending has yet to reach the thread."""
        return self.is_live and not self.is_open and self.outcome is None

    def is_about(self, question: dict[str, Any]) -> bool:
        """A default may be new each time, so it is enough that the model wrote the same."""
        written = question.get("given_args", question["args"])
        return self.name == question["name"] and any(
            question["args"] == args or written == given
            for args, given in [*self.earlier_args, [self.args, self.given_args]]
        )

    def announce(self, kind: str) -> None:
        self.events.append({"id": uuid4().hex, "kind": kind})
        self.notify_at = now()

    def open(self) -> Self:
        self.status, self.closed_at, self.due_at, self.call_id = "open", None, self.expires_at, None
        self.announce("opened" if self.kind == "review" else "unknown")
        return self

    def close(self, status: str) -> None:
        self.status, self.closed_at, self.due_at = status, now(), now()
        if self.kind == "review":
            self.announce("closed")

    def close_unanswered(self) -> None:
        if self.is_open:
            self.close("expired" if self.is_overdue else "withdrawn")

    def reopen(self) -> None:
        """Take back the approval that closed it, as the call could not run."""
        if self.votes and self.votes[-1]["decision"] == "approve":
            self.votes.pop()
        elif self.votes:
            self.votes[-1]["roles"] = []  # the edit stays on record, but fills no seat
        self.open()

    def decision(self) -> Decision:
        """How it ended, in the form that the call's middleware takes."""
        last = self.votes[-1] if self.votes else {}
        answer = {"type": "approve", "by": last.get("by")}
        edited = None
        if self.status in _ENDINGS:
            answer |= _ENDINGS[self.status]
        elif self.status != "approved":
            answer |= {"type": last["decision"], **last["says"]}
        elif any(vote["decision"] == "edit" and not vote.get("carried") for vote in self.votes):
            answer |= {"type": "edit", "edited_action": {"name": self.name, "args": self.args}}
            edited = (
                None if self.given_args is None else {"given": self.given_args, "shown": self.args}
            )
        question = as_asked(self.question) | {"id": self.id, "reviewers": self.seats}
        return Decision(answer, timestamp(self.closed_at), question, edited, self.votes)

    def shown(self) -> Review:
        question, votes = self.question, standing(self.votes) if self.is_open else self.votes
        description = question.get("description", "")
        return Review(
            id=self.card,
            review_id=self.id,
            kind="approval",
            name=self.name,
            args=deepcopy(self.args),
            tool_call_id=question.get("tool_call_id"),
            # The default one repeats arguments that an edit may have replaced.
            description=without_the_call(description, self.name),
            allowed_decisions=tuple(question["allowed_decisions"]),
            expires_at=self.expires_at,
            reviewers=tuple(self.seats),
            thread_id=self.thread_id,
            user=self.user,
            asked_at=self.asked_at,
            proposed_args=deepcopy(question["args"]),
            decisions=[_shown_vote(vote) for vote in deepcopy(votes)],
            waiting_for=tuple(empty_seats(self.seats, self.votes)) if self.is_open else (),
            status=self.status,
            closed_at=self.closed_at,
            outcome=self.outcome,
        )

    def shown_as_unknown(self) -> UnknownCall:
        return UnknownCall(
            id=self.card,
            thread_id=self.thread_id,
            user=self.user,
            name=self.name,
            args=deepcopy(self.args),
            idempotency_key=idempotency_key(self.thread_id, self.attempt_key),
            reviewers=tuple(self.seats),
            found_at=self.asked_at,
        )


def _shown_vote(vote: dict[str, Any]) -> dict[str, Any]:
    return {**{key: vote[key] for key in ("by", "decision", "time")}, **vote.get("says", {})}
