"""The record of one call: its questions and their decisions, its attempt, and its delivery.

It is stored as plain data. Times are ISO 8601 text in UTC, which sorts as the times do.
"""

import hashlib
import json
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NotRequired, Self, TypedDict
from uuid import uuid4

from langgraph.types import Interrupt

from agentkit._messages import message_in
from agentkit._text import plain
from agentkit._upstream import decisions_in

# In an answer that LangGraph stores: the question that it belongs to.
DECISION_KEY = "agentkit_decision"

_ahead = timedelta()


def now() -> datetime:
    """The time that deadlines, reminders and retries go by."""
    return datetime.now(UTC) + _ahead


def move_clock(by: timedelta = timedelta()) -> timedelta:
    """For tests. Returns how far ahead the clock then is."""
    global _ahead
    _ahead += by
    return _ahead


def timestamp(time: datetime | None = None, timespec: str = "microseconds") -> str:
    return (time or now()).astimezone(UTC).isoformat(timespec=timespec)


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


class Attempt(TypedDict):
    """How far an approved tool got."""

    status: Literal["started", "finished", "failed", "paused", "unknown"]
    args: dict[str, Any]
    result: NotRequired[Any]
    error: NotRequired[str]
    safe_to_repeat: NotRequired[bool]
    turn: NotRequired[str | None]


@dataclass(kw_only=True)
class Question:
    """One thing that a call has asked of a user, of staff or of a page, and what came of it."""

    id: str
    kind: str
    """`approval`, `review` (by staff), `unknown` (an outcome), `client_tool` or `interrupt`."""
    asked: dict[str, Any]
    """The interrupt's value, if it is about a call."""
    schema: Any = None
    """The JSON Schema of its answer."""
    interrupt_id: str | None = None
    """LangGraph's id for it, if that is not `id`."""
    is_positional: bool = False
    """Whether its answer is among those that LangGraph replays to `interrupt()`."""
    status: str = "open"
    asked_at: str = field(default_factory=timestamp)
    closed_at: str | None = None
    answer: Any = None
    """Of a page or an interrupt. People's decisions are `votes`."""
    votes: list[dict[str, Any]] = field(default_factory=list)
    edit: dict[str, Any] | None = None
    """The arguments that the last editor wrote."""
    edited: dict[str, Any] | None = None
    """The `given` and `shown` arguments that the edit came to, so that its defaults stay put."""
    is_remembered: bool = False

    # The rest is for staff.
    seats: list[str] = field(default_factory=list)
    revision: str | None = None
    """The id that staff answer, once an edit has changed it."""
    earlier_args: list[list[Any]] = field(default_factory=list)
    """The shown and the given arguments before each edit."""
    delivery_id: str | None = None
    """Set if the thread does not wait for it: the id of the call that will bring its ending."""
    is_delivered: bool = False
    is_passed_on: bool = False
    """Whether another review of the call has followed it."""
    due_at: str | None = None
    """When a sweep must run its thread, once it is closed."""
    events: list[dict[str, str]] = field(default_factory=list)
    """The notifications still to be sent."""
    notify_at: str | None = None
    notify_failures: int = 0

    @classmethod
    def shown_by(cls, interrupt: Interrupt) -> Self:
        """A checkpoint holds enough of an open question to put it on record."""
        question = cls(id=interrupt.id, kind="interrupt", asked={}, interrupt_id=interrupt.id)
        match value := interrupt.value:
            case {"client_tool_call": {"id": _, "name": str(), "args": dict()}}:
                question.kind, question.asked = "client_tool", value
                question.id = value.get("question_id", interrupt.id)  # format 2
            case {"type": "tool_approval", "name": str(), "args": dict()}:
                question.kind, question.asked = "approval", dict(value)
                if seats := value.get("reviewers"):
                    question.address_to_staff(list(seats), value.get("votes", ()))
        question.schema = interrupt.response_schema
        question.is_positional = question.kind != "client_tool" and not question.asker
        return question

    @classmethod
    def decided_in(cls, answer: dict[str, Any]) -> Self:
        """From an answer that carries its question under `DECISION_KEY`."""
        details, time = answer[DECISION_KEY], answer[DECISION_KEY]["time"]
        asked = details["question"]
        question = cls(id=asked.get("id") or digest(time)[:32], kind="approval", asked=asked)
        question.accept(answer, datetime.fromisoformat(time))
        question.asked_at, question.edited = time, details.get("edited")
        question.is_remembered, question.is_positional = False, not question.asker
        if details.get("votes"):  # an earlier review, which is listed under a record of its own
            question.votes, question.seats = details["votes"], asked["reviewers"]
        return question

    @property
    def subject(self) -> str:
        """What tells apart two questions of one task that LangGraph has given the same id."""
        if "args" not in self.asked:
            return self.kind.replace("_", " ")
        about = [self.asker, self.asked["name"], plain(self.asked["args"])]
        return json.dumps(about, sort_keys=True)

    @property
    def other_id(self) -> str:
        """The one that it takes if an earlier question has had its own."""
        return hashlib.sha256(f"{self.id}{self.subject}".encode()).hexdigest()[:32]

    @property
    def asker(self) -> str | None:
        """The name of the `ApprovalMiddleware` that asked. LangChain's own leaves none."""
        return self.asked.get("middleware")

    @property
    def allowed_decisions(self) -> tuple[str, ...]:
        return tuple(self.asked.get("allowed_decisions") or decisions_in(self.schema))

    @property
    def expires_at(self) -> datetime | None:
        deadline = self.asked.get("expires_at")
        return datetime.fromisoformat(deadline) if deadline else None

    @property
    def is_open(self) -> bool:
        return self.status == "open"

    @property
    def is_for_langgraph(self) -> bool:
        """Whether it has an answer that LangGraph must be given, to hand to `interrupt()`."""
        has_answer = self.votes or self.status == "answered"
        return bool(has_answer and self.is_positional and self.interrupt_id and not self.asker)

    @property
    def is_overdue(self) -> bool:
        return self.is_open and self.expires_at is not None and now() >= self.expires_at

    @property
    def is_for_staff(self) -> bool:
        return self.kind in ("review", "unknown")

    @property
    def is_refusal(self) -> bool:
        """Whether its ending stands in the tool's place."""
        return self.status not in ("open", "approved", "answered")

    @property
    def approvals(self) -> list[dict[str, Any]]:
        """The votes that count: an edit is one, and voids those before it."""
        edits = [n for n, vote in enumerate(self.votes) if vote["decision"] == "edit"]
        since = self.votes[max(edits, default=0) :]
        return [vote for vote in since if vote["decision"] in ("approve", "edit")]

    @property
    def waiting_for(self) -> list[str]:
        return empty_seats(self.seats, self.approvals) if self.is_open else []

    @property
    def current_id(self) -> str:
        return self.revision or self.id

    @property
    def args(self) -> dict[str, Any]:
        """As they stand, after any edit."""
        if self.edited:
            return dict(self.edited["shown"])
        return dict(self.asked["args"] if self.edit is None else self.edit)

    @property
    def given_args(self) -> dict[str, Any] | None:
        """What `args` were validated from, if they have been."""
        if self.edited:
            return dict(self.edited["given"])
        return self.asked.get("given_args") if self.edit is None else None

    def as_replayed(self) -> Any:
        """The answer for LangGraph to hand out. A decision carries its question along."""
        if self.kind != "approval":
            return self.answer
        vote, asked = self.votes[-1], {key: self.asked[key] for key in ("name", "args")}
        edit = {"edited_action": asked | {"args": self.edit}} if self.edit is not None else {}
        details = {"time": vote["time"], "question": asked | {"id": self.id}}
        decision = {"type": vote["decision"], "by": vote["by"], **vote["says"], **edit}
        return decision | {DECISION_KEY: details}

    def vote(self, answer: Mapping[str, Any], time: datetime | None = None, **more: Any) -> None:
        """Add a person's decision, given in LangChain's form. The caller closes the question."""
        says = {key: answer[key] for key in ("message", "status") if key in answer}
        if answer["type"] == "edit":
            self.earlier_args.append([self.args, self.given_args])
            self.edit, self.edited = answer["edited_action"]["args"], None
        vote = {"by": answer.get("by"), "decision": answer["type"], "says": says, **more}
        self.votes.append(vote | {"time": timestamp(time, "milliseconds")})

    def accept(self, answer: Any, time: datetime | None = None, **more: Any) -> None:
        """Close it with an answer that has been checked."""
        if self.kind in ("client_tool", "interrupt"):
            self.answer, status = answer, "answered"
        else:
            self.vote(answer, time, **more)
            self.is_remembered = bool(answer.get("remember"))
            endings = {"reject": "rejected", "respond": "responded", "resolve": "resolved"}
            status = endings.get(answer["type"], "approved")
        self.close(status)

    def address_to_staff(self, seats: list[str], carried: list[dict[str, Any]]) -> None:
        """Approvals of the same arguments carry over from an earlier review."""
        self.kind, self.seats, self.asked["reviewers"] = "review", seats, seats
        self.votes = [vote | {"carried": True} for vote in carried]

    def detach(self) -> Self:
        self.delivery_id = delivery_id(self.id)
        return self

    def open(self) -> Self:
        self.status, self.closed_at, self.due_at, self.is_remembered = "open", None, None, False
        if self.is_for_staff:
            self.announce("opened" if self.kind == "review" else "unknown")
        return self

    def close(self, status: str) -> None:
        self.status, self.closed_at = status, timestamp()
        if self.is_for_staff:
            self.due_at = self.closed_at
        if self.kind == "review":
            self.announce("closed")

    def expire(self) -> None:
        if self.is_overdue:
            self.close("expired")

    def reopen(self) -> None:
        """Take back the answer that closed it, as the call could not run."""
        if not self.seats:
            self.votes, self.edit, self.edited = [], None, None
        elif self.votes[-1]["decision"] == "approve":
            self.votes.pop()
        else:
            self.votes[-1]["roles"] = []  # the edit stays on record, but fills no seat
        self.delivery_id = self.delivery_id and delivery_id(self.delivery_id)
        self.open()

    def announce(self, kind: str) -> None:
        self.events.append({"id": uuid4().hex, "kind": kind})
        self.notify_at = timestamp()


def delivery_id(question_id: str) -> str:
    return f"call_{digest(question_id)[:24]}"


@dataclass(kw_only=True)
class CallRecord:
    """One row of the ledger. It is changed only if its version is still the one that was read."""

    thread_id: str
    key: str
    """Never changes. An answer to an interrupt that is not ours lies under the question's id."""
    place: str | None = None
    """Names the reply that proposed the call, and its place there. Older formats have none."""
    version: int = 0
    """Zero until it is stored."""
    agent: str = ""
    user: str | None = None
    tenant: str | None = None
    """Read from its row, and not stored with the rest."""
    name: str = ""
    proposed_args: dict[str, Any] | None = None
    tool_call_id: str | None = None
    reply_id: str | None = None
    turn: str | None = None
    """The id of the user's message that led to it."""
    checkpoint_id: str | None = None
    """Where the thread stood when a run last changed it."""
    questions: list[Question] = field(default_factory=list)
    masked: list[str] = field(default_factory=list)
    """The names that its agent's audit masks. An inbox cannot see a sub-agent's middleware."""
    attempt: Attempt | None = None
    is_done: bool = False
    """Whether the thread has gone on from it."""

    @property
    def idempotency_key(self) -> str:
        return digest(self.thread_id, self.key)[:32]

    @property
    def open_question(self) -> Question | None:
        return next((each for each in self.questions if each.is_open), None)

    @property
    def awaited(self) -> Question | None:
        """The open question, if the thread is paused for it."""
        return next((q for q in self.questions if q.is_open and not q.delivery_id), None)

    @property
    def detached(self) -> Question | None:
        """The last question that the thread does not wait for."""
        return next((each for each in reversed(self.questions) if each.delivery_id), None)

    @property
    def undelivered(self) -> Question | None:
        return self.detached if self.detached and not self.detached.is_delivered else None

    @property
    def for_staff(self) -> Question | None:
        return next((each for each in reversed(self.questions) if each.is_for_staff), None)

    @property
    def unknown(self) -> Question | None:
        return next((each for each in self.questions if each.kind == "unknown"), None)

    @property
    def is_live(self) -> bool:
        return not self.is_done or self.undelivered is not None

    @property
    def is_started(self) -> bool:
        """Whether its tool is running, or was cut off and nobody has been told."""
        return bool(self.attempt and self.attempt["status"] == "started" and not self.unknown)

    @property
    def may_yet_run(self) -> bool:
        is_refused = any(each.is_refusal or each.kind == "client_tool" for each in self.questions)
        return any(each.asker for each in self.questions) and not (self.attempt or is_refused)

    @property
    def due_at(self) -> str | None:
        """When a sweep must look at its thread."""
        if question := self.open_question:
            return timestamp(question.expires_at) if question.expires_at else None
        if self.is_started:  # a plain run leaves no other trace of its death
            return timestamp()
        return self.for_staff.due_at if self.for_staff and self.is_live else None

    def question(self, question_id: str) -> Question | None:
        return next((each for each in self.questions if each.id == question_id), None)

    def ask(self, question: Question) -> None:
        if self.question(question.id) is None:  # or a run beside this one has just asked
            for earlier in self.questions if question.kind == "review" else ():
                earlier.is_passed_on = True
            self.questions.append(question.open())

    def cancel(self) -> None:
        """Withdraw what is open, and an approval that has not been used."""
        ours = [each for each in self.questions if each.asker or each.kind == "client_tool"]
        if (question := self.open_question) and question.kind != "unknown":
            question.close("expired" if question.is_overdue else "withdrawn")
        elif ours and ours[-1].status == "approved" and not self.attempt:
            ours[-1].close("withdrawn")

    def give_up(self) -> None:
        """Ask staff what came of an attempt that has no ending."""
        if self.attempt and self.attempt["status"] not in ("finished", "failed"):
            key, asked = self.idempotency_key, {"name": self.name, "args": self.attempt["args"]}
            seats = self.for_staff.seats if self.for_staff else []
            self.ask(Question(id=key, kind="unknown", asked=asked, seats=seats).detach())

    def finish(self) -> None:
        """The thread has gone on, so the call can no longer be answered or started."""
        if self.open_question:
            self.cancel()
        if self.detached and not self.detached.is_open:
            self.detached.is_delivered = True
        self.is_done = True
        self.give_up()

    def abandon(self) -> None:
        """The thread no longer has the call, so there is nobody to tell."""
        self.cancel()
        self.finish()

    def last_word(self) -> "CallRecord | None":
        """What outlasts its thread until a sweep has told staff that their review is closed."""
        if not ((review := self.for_staff) and review.events and review.kind == "review"):
            return None
        if review.status in ("approved", "rejected") and review.events[0]["kind"] == "opened":
            return None  # staff have decided it though nothing has been sent
        bare = Question(id=review.id, kind="review", asked={"name": self.name, "args": {}})
        bare.seats, bare.asked_at = review.seats, review.asked_at
        bare.close(review.status)
        bare.events = review.events[-1:]
        notice = CallRecord(thread_id=self.thread_id, key=uuid4().hex, name=self.name)
        return replace(notice, place="deleted", questions=[bare], is_done=True)

    def outcome_of(self, review: Question) -> str | None:
        if review.is_open or review.is_passed_on:
            return "passed_on" if review.is_passed_on else None
        if unknown := self.unknown:
            found = unknown.votes[-1]["says"]["status"] if unknown.is_delivered else "unknown"
            return "not_run" if found == "error" else str(found)
        if not self.attempt or (review.due_at and not self.is_done):
            return "not_run" if self.is_done else None
        if self.attempt["status"] == "finished":
            message = message_in(self.attempt["result"], ...)
            return "error" if message and message.status == "error" else "ok"
        return "error" if self.attempt["status"] == "failed" else None


def empty_seats(seats: Sequence[str], approvals: Iterable[Mapping[str, Any]]) -> list[str]:
    """The seats left when those who have approved sit so as to fill the most."""
    sitting: dict[int, Collection[str]] = {}

    def sit(roles: Collection[str], tried: set[int]) -> bool:
        for seat, role in enumerate(seats):
            if role in roles and seat not in tried:
                tried.add(seat)
                if seat not in sitting or sit(sitting[seat], tried):
                    sitting[seat] = roles
                    return True
        return False

    for vote in approvals:
        sit(vote.get("roles", ()), set())
    return [role for seat, role in enumerate(seats) if seat not in sitting]


def person(name: str | None) -> str:
    """Letter case, width and invisible characters must not make one person two."""
    visible = "".join(c for c in name or "" if unicodedata.category(c) != "Cf")
    return unicodedata.normalize("NFKC", visible).casefold().strip()
