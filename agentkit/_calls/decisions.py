"""What a person decided on one question, and what that means for the call."""

import json
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from langchain_core.messages import ToolCall, ToolMessage

from agentkit._calls.arguments import Arguments, Parameters
from agentkit._text import checked_json
from agentkit._upstream import as_a_decision

# In a stored answer: the question that it belongs to.
DECISION_KEY = "agentkit_decision"
_REFUSED = {"reject": "rejected", "respond": "responded"}


@dataclass(eq=False)
class Decision:
    answer: dict[str, Any]
    """In LangChain's form, with `by`."""
    time: str | None = None
    question: dict[str, Any] | None = None
    """Its `middleware`, `name`, `args` and `given_args`. An answer by position has none."""
    edited: dict[str, Any] | None = None
    """The `given` and `shown` arguments that an edit came to, so that its defaults stay put."""
    votes: list[dict[str, Any]] | None = None
    """If staff decided: what each of them said, with the roles that they held."""

    @classmethod
    def stored_in(cls, answer: Any) -> Self | None:
        match answer:
            case {"agentkit_decision": dict(rest)}:
                return cls({k: v for k, v in answer.items() if k != DECISION_KEY}, **rest)
            case {"type": "approve" | "edit", "by": _}:
                return cls(dict(answer))
        return None

    def stored(self) -> dict[str, Any]:
        rest = {"time": self.time, "question": self.question, "edited": self.edited}
        return {**self.answer, DECISION_KEY: rest | {"votes": self.votes}}

    @property
    def kind(self) -> str:
        return str(self.answer["type"])

    @property
    def asker(self) -> str | None:
        """The name of the `ApprovalMiddleware` that asked. LangChain's own leaves none."""
        return self.question.get("middleware") if self.question else None

    @property
    def refused_as(self) -> str | None:
        """The call's status, if this stands in the tool's place."""
        ending = self.answer.get("status") if self.votes is not None else None
        return ending or _REFUSED.get(self.kind)

    @property
    def shown(self) -> dict[str, Any] | None:
        """The arguments that it approves, once they are known."""
        if self.edited:
            return dict(self.edited["shown"])
        return self.question["args"] if self.question and self.kind == "approve" else None

    def for_the_record(self) -> list[dict[str, Any]]:
        if self.votes is not None:
            own = (vote for vote in self.votes if not vote.get("carried"))
            return [{key: vote[key] for key in ("by", "decision", "time")} for vote in own]
        how = {"remembered": True} if self.answer.get("remembered") else {}
        return [{"by": self.answer.get("by"), "decision": self.kind, "time": self.time, **how}]

    def arguments(self, parameters: Parameters) -> Arguments:
        """What it lets run, or `InvalidArguments` if today's tool cannot take that."""
        question = self.question or {}
        edit = self.answer["edited_action"]["args"] if self.kind == "edit" else None
        if self.edited:
            return parameters.restore(self.edited["given"], self.edited["shown"])
        if "given_args" not in question:  # it showed arguments that were still to be validated
            arguments = parameters.check(question["args"] if edit is None else edit)
        elif edit is None:
            return parameters.restore(question["given_args"], question["args"])
        else:
            arguments = parameters.edit(question["given_args"], question["args"], edit)
        self.edited = {"given": arguments.given, "shown": arguments.shown}
        return arguments

    def message(self, call: ToolCall) -> ToolMessage:
        """What the model reads in the place of the tool's result."""
        name, said = call["name"], self.answer.get("message")
        if self.kind == "reject":
            why = f" with reason: {said}" if said else ". It did not run. Do not try it again."
            who = "User" if self.votes is None else "Staff"
            said = f"{who} rejected the tool call for `{name}`{why}"
        status = "success" if self.refused_as in ("responded", "ok") else "error"
        message = ToolMessage(said, name=name, tool_call_id=call["id"] or "", status=status)
        return as_a_decision(message, self.kind)


def as_asked(question: dict[str, Any]) -> dict[str, Any]:
    """The parts of an interrupt's value that its decision keeps."""
    return {k: question[k] for k in ("middleware", "name", "args", "given_args") if k in question}


def read_decision(answer: Any, name: str, allowed: Sequence[str]) -> dict[str, Any]:
    """The parts of an answer that a decision has, or a `ValueError`."""
    if not isinstance(answer, dict) or answer.get("type") not in allowed:
        raise ValueError(f"the allowed decisions are {', '.join(allowed)}")
    if not isinstance(answer.get("by"), str | None):
        raise ValueError("`by` must be text")
    if not isinstance(answer.get("message", None if answer["type"] == "respond" else ""), str):
        raise ValueError("the message must be text")
    parts = {
        key: answer[key] for key in ("type", "by", "message", "edited_action") if key in answer
    }
    try:
        text = checked_json(parts)
    except ValueError as problem:
        raise ValueError(f"the decision {problem}") from None
    match parts:
        case {"type": "edit", "edited_action": {"name": named, "args": dict()}} if named == name:
            pass
        case {"type": "edit"}:
            raise ValueError("an edit takes a dict of arguments for the same tool")
    return dict(json.loads(text))


MAX_SEATS = 20


def empty_seats(seats: Sequence[str], votes: Iterable[Mapping[str, Any]]) -> list[str]:
    """The seats left when those whose approval stands sit so as to fill the most."""
    sitting: dict[int, Collection[str]] = {}

    def sit(roles: Collection[str], tried: set[int]) -> bool:
        for seat, role in enumerate(seats):
            if role in roles and seat not in tried:
                tried.add(seat)
                if seat not in sitting or sit(sitting[seat], tried):
                    sitting[seat] = roles
                    return True
        return False

    for vote in standing(votes):
        sit(vote["roles"], set())
    return [role for seat, role in enumerate(seats) if seat not in sitting]


def standing(votes: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The approvals that count: an edit is one, and voids those before it."""
    counted: list[dict[str, Any]] = []
    for vote in votes:
        if vote["decision"] == "edit":
            counted.clear()
        if vote["decision"] in ("approve", "edit"):
            counted.append(dict(vote))
    return counted


def is_same_person(one: str | None, other: str | None) -> bool:
    """Letter case, width and invisible characters must not make one person two."""
    return _folded(one or "") == _folded(other or "")


def _folded(name: str) -> str:
    visible = "".join(c for c in name if unicodedata.category(c) != "Cf")
    return unicodedata.normalize("NFKC", visible).casefold().strip()
