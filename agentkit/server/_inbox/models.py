"""What the inbox's API takes and returns. OpenAPI is made from these."""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Literal, Self

from fastapi import HTTPException
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from pydantic import BaseModel, ConfigDict, Field, model_validator

from agentkit._calls.answers import arguments_schema
from agentkit._inbox.reviews import Cursor, Listed, can_approve, decisions_of
from agentkit._ledger.record import CallRecord, person
from agentkit._messages import media_in, message_in, users_messages
from agentkit._text import LANGUAGES, say, shorten
from agentkit.hitl import Answer
from agentkit.hitl._view import ThreadView
from agentkit.middlewares.audit import Mask
from agentkit.server._exposure import Exposure, stored_messages

_MAX_CHARACTERS = 2_000  # of each message that a reviewer is shown
_STOCK_DESCRIPTIONS = {say("approval.stock", language) for language in LANGUAGES}


class _Model(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class InboxCaller(_Model):
    name: str
    roles: list[str]
    tenant: str | None = None

    def may_see(self, listed: Listed) -> bool:
        # An edit that sheds a seat does not hide the review from those who were asked.
        seats = [*listed.question.seats, *listed.question.asked.get("reviewers", ())]
        return listed.record.tenant == self.tenant and (not seats or self._sits_in(seats, listed))

    def can_reject(self, listed: Listed) -> bool:
        review = listed.question
        return review.is_open and not review.is_overdue and self._sits_in(review.seats, listed)

    def can_decide(self, listed: Listed) -> bool:
        return self.can_reject(listed) and can_approve(listed.question, None, self.name, self.roles)

    def is_waiting(self, listed: Listed) -> bool:
        """For others, having approved it."""
        has_voted = any(person(vote["by"]) == person(self.name) for vote in listed.question.votes)
        return has_voted and self.can_reject(listed) and not self.can_decide(listed)

    def asked_for(self, listed: Listed) -> bool:
        return person(self.name) == person(listed.record.user)

    def _sits_in(self, seats: list[str], listed: Listed) -> bool:
        return not self.asked_for(listed) and any(role in self.roles for role in seats)


class InboxVote(_Model):
    by: str
    decision: str
    time: datetime
    message: str | None = None
    args: dict[str, Any] | None = None
    """What an edit changed them to."""
    voided_args: dict[str, Any] | None = None
    """If an edit has since voided this approval: what it was for."""


class InboxFinding(_Model):
    by: str
    time: datetime
    happened: bool
    result: str
    """The receipt, or empty."""


class _Listed(_Model):
    id: str
    thread_id: str
    user: str | None
    """Who asked for it."""
    name: str
    """The tool's name."""
    args: dict[str, Any]
    reviewers: list[str]
    """The role of each seat."""
    asked_at: datetime
    finding: InboxFinding | None
    """How the call's unknown outcome was settled."""
    cursor: str
    """Pass the last item's as `after` for the next page."""


class InboxReview(_Listed):
    id: str
    """Names these arguments. An edit changes it."""
    review_id: str
    """Never changes."""
    description: str
    """Its rule's, or empty."""
    proposed_args: dict[str, Any]
    allowed_decisions: list[str]
    waiting_for: list[str]
    decisions: list[InboxVote]
    """All of them, voided ones too."""
    version: int
    """Of two readings, the later never has the lower one."""
    can_decide: bool
    """Whether the caller can fill a seat now."""
    can_reject: bool
    status: str
    """`open`, `approved`, `rejected`, `responded`, `expired` or `withdrawn`. In the history, also
    `resolved`: an unknown outcome."""
    outcome: str | None
    """`ok`, `error`, `unknown`, `not_run` or `passed_on`; null until the call has ended."""
    is_running: bool
    error: str | None
    """The tool's own words, if it failed."""
    expires_at: datetime | None
    closed_at: datetime | None
    args_schema: dict[str, Any] | None
    """The JSON Schema of `args`."""

    @classmethod
    def of(cls, listed: Listed, caller: InboxCaller, **more: Any) -> Self:
        (record, question), review = listed, listed.as_review()
        if record.attempt:  # its end is known before a slow or failing model has told the user
            more["outcome"] = replace(record, is_done=True).outcome_of(question)
        if question.kind == "unknown":  # its one vote is the finding
            more["asked_at"] = record.questions[0].asked_at
        more["decisions"] = decisions_of(question) if question.kind == "review" else []
        if review.description in _STOCK_DESCRIPTIONS:  # it tells a reviewer nothing
            more["description"] = ""
        if question.is_overdue:  # it takes no decision, though no sweep has closed it yet
            more |= {"status": "expired", "waiting_for": []}
        return cls(
            **vars(review) | more,
            can_decide=caller.can_decide(listed),
            can_reject=caller.can_reject(listed),
            version=record.version,
            is_running=record.is_started,
            error=_error_of(record) if more.get("outcome") == "error" else None,
            finding=_finding_of(record),
            args_schema=arguments_schema(question),
            cursor=_cursor(review.closed_at or review.asked_at, review.id),
        )


class InboxMessage(_Model):
    role: Literal["user", "assistant"]
    text: str


class InboxReviewInFull(InboxReview):
    messages: list[InboxMessage] | None
    """The last ones before the call, oldest first; null if the thread could not be read."""


class InboxUnknownCall(_Listed):
    idempotency_key: str
    """To look for in the outside system."""
    found_at: datetime

    @classmethod
    def of(cls, listed: Listed) -> Self:
        call, finding = listed.as_unknown_call(), _finding_of(listed.record)
        return cls(**vars(call), finding=finding, cursor=_cursor(call.found_at, call.id))


class InboxDecision(_Model, extra="forbid", strict=True):
    id: str = Field(max_length=100)
    """The `id` of the review as the reviewer saw it."""
    type: Literal["approve", "edit", "reject", "respond"]
    args: dict[str, Any] | None = None
    """With `edit`: all the arguments."""
    message: str | None = None
    """With `reject` or `respond`: what the model reads."""

    @model_validator(mode="after")
    def _drops_nothing(self) -> Self:
        if (self.args is not None) != (self.type == "edit"):
            raise ValueError('`args` and "type": "edit" go together')
        if self.message is not None and self.type in ("approve", "edit"):
            raise ValueError("only a rejection or a response takes a `message`")
        if self.type == "respond" and not (self.message or "").strip():
            raise ValueError("a response needs a `message`, which the model reads as the result")
        return self

    def answer(self, tool: str, by: str) -> Answer:
        value = self.model_dump(include={"type", "message"}, exclude_none=True) | {"by": by}
        if self.args is not None:
            value["edited_action"] = {"name": tool, "args": self.args}
        return Answer(self.id, "approval", value)


class InboxResolution(_Model, extra="forbid", strict=True):
    happened: bool
    """Whether the call took effect."""
    result: Any = None
    """Text or JSON for the model, such as a receipt."""


class InboxFieldError(_Model):
    path: list[str | int]
    message: str
    rule: str | None
    """The JSON Schema keyword that the value broke."""


class InboxProblem(_Model):
    detail: str
    fields: list[InboxFieldError] = []
    """The arguments of an edit that were refused."""


def _finding_of(record: CallRecord) -> InboxFinding | None:
    if not (record.unknown and record.unknown.votes):
        return None
    (found,) = decisions_of(record.unknown)
    receipt = found["message"].partition("\n")[2]  # the first line is ours, for the model
    return InboxFinding(**found, happened=found["status"] == "ok", result=receipt)


def _error_of(record: CallRecord) -> str:
    attempt: Any = record.attempt
    message = message_in(attempt.get("result"), ...)
    return Mask(record.masked).text(message.text if message else attempt["error"], attempt["args"])


def _cursor(time: datetime, id: str) -> str:
    return f"{time.astimezone(UTC):%Y%m%dT%H%M%S.%fZ}-{id}"


def place_of(cursor: str | None) -> Cursor | None:
    if cursor is None:
        return None
    if parts := re.fullmatch(r"(2[0-9T.]+Z)-([0-9A-Za-z]+)", cursor):
        with suppress(ValueError):
            return datetime.fromisoformat(parts[1]), parts[2]
    raise HTTPException(422, "`after` must be the `cursor` of the previous page's last item.")


def messages_before(record: CallRecord, view: ThreadView) -> list[InboxMessage]:
    """No tool's result, and nothing said since: a role covers the call, not the whole thread."""
    return [
        InboxMessage(role="assistant" if is_ai else "user", text=shorten(text, _MAX_CHARACTERS))
        for message in _up_to_the_call(record, stored_messages(view))
        if ((is_ai := isinstance(message, AIMessage)) or users_messages([message]))
        and (text := _text_of(message)).strip()
    ]


def _text_of(message: BaseMessage) -> str:
    return "".join(f"[{kind}] " for kind in media_in(message)) + Exposure().text_of(message)


def _up_to_the_call(record: CallRecord, messages: list[BaseMessage]) -> list[BaseMessage]:
    start = next((i for i, m in enumerate(messages) if m.id == record.turn), None)
    if start is None:  # rewound, or summarized away
        return []
    for end, message in enumerate(messages[start + 1 :], start + 2):
        if isinstance(message, HumanMessage):
            break
        calls = message.tool_calls if isinstance(message, AIMessage) else []
        if any(call["id"] == record.tool_call_id for call in calls):
            return messages[:end]
    return messages[: start + 1]  # the call was a sub-agent's, whose messages are not here
