"""Clients send their messages and state back with every request, so both must stay small."""

from collections.abc import Collection
from itertools import accumulate, takewhile
from typing import Any

import ag_ui.core as ui

from agentkit._text import shorten, to_json
from agentkit.server._attachments import text_in

_MAX_MESSAGES_BYTES = 1024 * 1024
_MAX_STATE_BYTES = 512 * 1024
_MAX_MESSAGES = 5_000
_BRIEF_CHARACTERS = 200


def bounded_messages(messages: list[Any], to_run: Collection[str]) -> list[Any]:
    """Oldest first, tool traffic and attachments are cut; then whole messages are left out."""
    sizes = [_size(message) for message in messages]
    excess = sum(sizes) - _MAX_MESSAGES_BYTES
    messages = list(messages)
    for position, message in enumerate(messages):
        if excess <= 0:
            break
        messages[position] = _brief(message, to_run)
        excess -= sizes[position] - (size := _size(messages[position]))
        sizes[position] = size
    # One huge message must not take all that came before it along.
    sized = [
        (message, size)
        for message, size in zip(messages, sizes, strict=True)
        if size <= _MAX_MESSAGES_BYTES // 2 or excess <= 0 or _calls(message) & set(to_run)
    ]
    count = _how_many_fit([size for _, size in sized[-_MAX_MESSAGES:]], _MAX_MESSAGES_BYTES)
    kept = [
        message
        for position, (message, _) in enumerate(sized)
        if position >= len(sized) - count or _calls(message) & set(to_run)
    ]
    calls = {key for message in kept for key in _calls(message)}
    return [m for m in kept if not isinstance(m, ui.ToolMessage) or m.tool_call_id in calls]


def bounded_state(state: dict[str, Any]) -> dict[str, Any]:
    """A list keeps its latest items. Any other value that does not fit is left out."""
    room, kept = _MAX_STATE_BYTES, {}
    sizes = {key: _size(value) for key, value in state.items()}
    for key in sorted(state, key=sizes.__getitem__):
        if sizes[key] <= room:
            kept[key] = state[key]
        elif isinstance(items := state[key], list):
            count = _how_many_fit([_size(item) + 2 for item in items], room)
            kept[key] = items[len(items) - count :]
        room -= _size(kept[key]) if key in kept else 0
    return {key: kept[key] for key in state if key in kept}


def _brief(message: Any, to_run: Collection[str]) -> Any:
    if isinstance(message, ui.ToolMessage | ui.ReasoningMessage):
        text = shorten(str(message.content), _BRIEF_CHARACTERS)
        error = {"error": text} if getattr(message, "error", None) else {}
        return message.model_copy(update={"content": text, **error})
    if isinstance(message, ui.UserMessage) and not isinstance(message.content, str):
        return message.model_copy(update={"content": text_in(message)})
    if not isinstance(message, ui.AssistantMessage):
        return message
    message = message.model_copy(deep=True)
    for call in message.tool_calls or ():
        if call.id not in to_run and len(text := call.function.arguments) > _BRIEF_CHARACTERS:
            call.function.arguments = to_json({"…": shorten(text, _BRIEF_CHARACTERS)})
    return message


def _calls(message: Any) -> set[str]:
    return {call.id for call in getattr(message, "tool_calls", None) or ()}


def _how_many_fit(sizes: list[int], room: int) -> int:
    """Counted from the end."""
    return len(list(takewhile(lambda total: total <= room, accumulate(reversed(sizes)))))


def _size(value: Any) -> int:
    if hasattr(value, "model_dump"):
        value = value.model_dump(exclude_none=True)
    return len(to_json(value).encode(errors="replace"))
