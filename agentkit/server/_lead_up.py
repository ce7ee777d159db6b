"""The words that led to a call under review."""

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from agentkit._text import shorten
from agentkit.hitl import Case, ThreadView, users_messages
from agentkit.server._exposure import Exposure
from agentkit.server._inbox_models import InboxMessage
from agentkit.server._transcript import Transcript

_MAX_CHARACTERS = 2_000
_PLAIN = Exposure(state_keys=(), errors=False, reasoning=False, hidden_tools=())


def lead_up(case: Case, view: ThreadView, count: int) -> list[InboxMessage]:
    """No tool's result, and nothing said since: a role covers the call, not the whole thread."""
    said = [
        InboxMessage(role="assistant" if is_ai else "user", text=shorten(text, _MAX_CHARACTERS))
        for message in _up_to_the_call(case, Transcript(view, (), ()).stored)
        if ((is_ai := isinstance(message, AIMessage)) or users_messages([message]))
        and (text := _attachments(message) + _PLAIN.text_of(message)).strip()
    ]
    return said[-count:]


def _attachments(message: BaseMessage) -> str:
    kinds = (block["type"] for block in message.content_blocks)
    return "".join(f"[{kind}] " for kind in kinds if kind in ("image", "audio", "video", "file"))


def _up_to_the_call(case: Case, messages: list[BaseMessage]) -> list[BaseMessage]:
    start = next((i for i, m in enumerate(messages) if m.id == case.turn), None)
    if start is None:  # rewound, or summarized away
        return []
    for end, message in enumerate(messages[start + 1 :], start + 2):
        if isinstance(message, HumanMessage):
            break
        calls = message.tool_calls if isinstance(message, AIMessage) else []
        if any(call["id"] == case.question.get("tool_call_id") for call in calls):
            return messages[:end]
    return messages[: start + 1]  # the call was a sub-agent's, whose messages are not here
