"""What the application lets a page see of messages and state."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from agentkit._messages import OUTCOME_KEY, OWN_WORDS_KEY
from agentkit._text import plain, shorten
from agentkit._upstream import is_a_decision, quotes_a_model_failure
from agentkit.server._endings import without_edit_notice
from agentkit.server._staff_notes import staffs_word, without_staffs_notes

_MAX_RESULT_CHARACTERS = 65_536
# Of a hidden tool's call, result or audit entry. Any other key may quote its arguments.
_SAYS_THAT_IT_RAN = {"name", "id", "tool_call_id", "kind", "type", "status", "time", "decision"}


@dataclass(frozen=True)
class Exposure:
    state_keys: Collection[str]
    errors: bool
    reasoning: bool
    hidden_tools: Collection[str]

    def text_of(self, message: BaseMessage) -> str:
        """A message's text, unless that is an exception's."""
        text = without_edit_notice(message)
        if plainly := staffs_word(message.response_metadata.get(OUTCOME_KEY)):
            return plainly
        if self.errors:
            return text
        if isinstance(message, ToolMessage) and _may_quote_an_exception(message):
            return "The tool failed."
        return "The model call failed." if quotes_a_model_failure(text) else text

    def result_of(self, tool: str | None, message: ToolMessage) -> str:
        if tool in self.hidden_tools:
            return "The result is not shown."
        return shorten(self.text_of(message), _MAX_RESULT_CHARACTERS)

    def reasoning_of(self, message: AIMessage) -> str:
        blocks: Any = message.content_blocks if self.reasoning else ()
        return "".join(b.get("reasoning") or "" for b in blocks if b["type"] == "reasoning")

    def state_of(self, values: Mapping[str, Any]) -> dict[str, Any]:
        shown = (key for key in self.state_keys if key in values)
        return {key: self.masked(without_staffs_notes(plain(values[key]))) for key in shown}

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


def _may_quote_an_exception(message: ToolMessage) -> bool:
    if message.status != "error" or is_a_decision(message):
        return False
    if outcome := message.response_metadata.get(OUTCOME_KEY):
        return bool(outcome.get("status", "error") == "error")
    return OWN_WORDS_KEY not in message.response_metadata
