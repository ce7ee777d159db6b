"""What a page may see of a thread's messages and state, and what it may send."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from agentkit import _marks as marks
from agentkit._calls.call import CANCELLED_OPEN, CUT_SHORT
from agentkit._messages import reasoning_in, signed_status, without_edit_notice
from agentkit._text import plain, say, shorten
from agentkit._upstream import is_a_decision, quotes_a_model_failure
from agentkit.hitl._view import ThreadView

_MAX_RESULT_CHARACTERS = 65_536
# Of a hidden tool's call, result or audit entry. Any other key may quote its arguments.
_SAYS_THAT_IT_RAN = {"name", "id", "tool_call_id", "kind", "type", "status", "time", "decision"}
# What staff write is for the model. These do not say who refused, as the user may have done
# so after staff approved.
_INSTEAD_OF_NOTES = {
    "reject": "result.not_approved",
    "respond": "result.responded",
    "resolve": "result.resolved",
}
# By status, for the results that the pack has written for the model.
_ENDINGS = {
    "in_review": "result.in_review",
    "unknown": "result.unknown",
    "denied": "result.denied",
    "refused": "result.refused",
    "ok": "result.unavailable",
    "expired": "result.expired",
    "cancelled": "result.cancelled",
}


def stored_messages(view: ThreadView, summarized: Sequence[BaseMessage] = ()) -> list[BaseMessage]:
    # A workflow holds its agent's latest messages only once the agent has finished.
    levels = list(view.top.walk())[::-1]
    messages = [*summarized, *(message for level in levels for message in level.messages)]
    return list({message.id or id(message): message for message in messages}.values())


@dataclass(frozen=True)
class Exposure:
    state_keys: Collection[str] = ()
    errors: bool = False
    reasoning: bool = False
    hidden_tools: Collection[str] = ()
    accepted_media: Collection[str] = ()
    allows_rewind: bool = False
    progress: bool = False
    language: str | None = None

    def text_of(self, message: BaseMessage) -> str:
        """A message's text, without what is meant for the model, or an exception."""
        if key := _instead_of_note(message.response_metadata.get(marks.OUTCOME)):
            return say(key, self.language)
        if is_a_rejection(message):
            return f"{say('result.not_approved', self.language)} {reason_in(message)}".rstrip()
        if marks.OWN_WORDS in message.response_metadata and (key := _ending_of(message)):
            return say(key, self.language)
        text = without_edit_notice(message)
        if self.errors:
            return text
        if isinstance(message, ToolMessage) and _may_quote_an_exception(message):
            return say("result.tool_failed", self.language)
        return say("result.model_failed", self.language) if quotes_a_model_failure(text) else text

    def result_of(self, tool: str | None, message: ToolMessage) -> str:
        if tool in self.hidden_tools:
            return say("result.hidden", self.language)
        return shorten(self.text_of(message), _MAX_RESULT_CHARACTERS)

    def reasoning_of(self, message: AIMessage) -> str:
        return reasoning_in(message) if self.reasoning else ""

    def state_of(self, values: Mapping[str, Any]) -> dict[str, Any]:
        shown = (key for key in self.state_keys if key in values)
        return {key: self.masked(self._without_staff_notes(plain(values[key]))) for key in shown}

    def masked(self, data: Any) -> Any:
        """Plain data without the arguments and results of hidden tools, wherever they are in it."""
        if not self.hidden_tools or not isinstance(data, dict | list):
            return data
        if isinstance(data, list):
            return [self.masked(part) for part in data]
        if isinstance(name := data.get("name"), str) and name in self.hidden_tools:
            kept = {key: part for key, part in data.items() if key in _SAYS_THAT_IT_RAN}
            return kept | ({"args": {}} if "args" in data else {})
        return {key: self.masked(part) for key, part in data.items()}

    def _without_staff_notes(self, state: Any) -> Any:
        """Finds audit entries and messages anywhere in plain data."""
        if isinstance(state, list):
            return [self._without_staff_notes(part) for part in state]
        if not isinstance(state, dict):
            return state
        metadata = state.get("response_metadata")
        outcome = metadata.get(marks.OUTCOME) if isinstance(metadata, dict) else state
        if instead := _instead_of_note(outcome):
            fixed = say(instead, self.language)
            return state | {key: fixed for key in ("content", "result", "error") if state.get(key)}
        return {key: self._without_staff_notes(part) for key, part in state.items()}


def is_a_rejection(message: BaseMessage) -> bool:
    """At LangChain's own approval too, which leaves no status."""
    return isinstance(message, ToolMessage) and message.status == "error" and is_a_decision(message)


def reason_in(rejection: BaseMessage) -> str:
    return rejection.text.partition(" with reason: ")[2]


def _ending_of(result: BaseMessage) -> str | None:
    status = str(signed_status(result))
    if status == "error" and result.text.endswith(CUT_SHORT):
        return "result.cut_short"
    if status == "cancelled" and result.text == CANCELLED_OPEN:
        return "result.cancelled_open"
    return _ENDINGS.get(status)


def _may_quote_an_exception(message: ToolMessage) -> bool:
    if message.status != "error":
        return False
    if outcome := message.response_metadata.get(marks.OUTCOME):
        return bool(outcome.get("status", "error") == "error")
    return marks.OWN_WORDS not in message.response_metadata


def _instead_of_note(outcome: Any) -> str | None:
    """The key of what to show in the place of a result that may quote staff."""
    is_staffs = isinstance(outcome, dict) and "review_id" in outcome
    return _INSTEAD_OF_NOTES.get(outcome.get("decision")) if is_staffs else None
