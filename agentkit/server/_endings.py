"""How a call ended, as data, so that a page need not show words that were meant for the model."""

from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage

from agentkit._messages import EDIT_KEY, OUTCOME_KEY


def edited_args(result: ToolMessage) -> dict[str, Any] | None:
    """What the tool ran with, if a person edited its call."""
    marks = result.response_metadata
    outcome = marks.get(OUTCOME_KEY, {})
    if EDIT_KEY in marks:
        return dict(marks[EDIT_KEY])
    is_edited = any(each["decision"] == "edit" for each in outcome.get("decisions", ()))
    return outcome.get("executed_args") if is_edited else None


def without_edit_notice(message: BaseMessage) -> str:
    text = str(message.text)
    if EDIT_KEY not in message.response_metadata:  # a tool could write the same words
        return text
    return text.split("\n\nTool response:", 1)[-1].removeprefix("\n")


def ending_of(result: ToolMessage) -> dict[str, Any] | None:
    """A tool message's metadata. A tool's own result of an unedited call has none."""
    outcome = result.response_metadata.get(OUTCOME_KEY, {})
    is_users_no = outcome.get("status") == "rejected" and "review_id" not in outcome
    ending = {
        "status": outcome.get("status"),
        "edited": edited_args(result) is not None,
        "reason": is_users_no and result.text.partition(" with reason: ")[2],
    }
    return {key: value for key, value in ending.items() if value} or None
