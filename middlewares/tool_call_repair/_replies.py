"""Find what is wrong with a reply's calls, and say so to the model."""

import json
import re
from collections.abc import Collection
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    AnyMessage,
    HumanMessage,
)

from ..._text import shorten

_CUT_OFF = "was cut off by the length limit"
# How providers say so in a reply's metadata.
_ENDING_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")
_CUT_ENDINGS = ("length", "max_tokens", "model_context_window_exceeded", "incomplete")
AS_TEXT = "wrote a tool call as text"
# Not a provider's own keys, which say how it encoded the reply and what to chain the next one to.
_KEPT_KEYS = ("model_name", "script_position")
_WRAPPING = re.compile(r"^(```\w*|<tool_call>)|(```|</tool_call>)$")


class StreamedCalls(BaseCallbackHandler):
    """LangChain completes streamed arguments, so that `{"amount": 10` looks like a whole call."""

    run_inline = True

    def __init__(self) -> None:
        self._chunks: list[AIMessageChunk] = []

    def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        self._chunks = []

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        message = getattr(chunk, "message", None)
        if isinstance(message, AIMessageChunk) and message.tool_call_chunks:
            self._chunks.append(message)

    def count_broken(self) -> int:
        calls = (self._chunks[0] + self._chunks[1:]).tool_call_chunks if self._chunks else ()
        return sum(not _is_json(call["args"] or "{}") for call in calls)


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def fault_in(reply: AIMessage, streamed: StreamedCalls) -> str | None:
    # An ending that two chunks repeat is merged into "lengthlength".
    ending = " ".join(str(reply.response_metadata.get(key)) for key in _ENDING_KEYS).lower()
    good, bad = reply.tool_calls, reply.invalid_tool_calls
    if (good or bad) and any(word in ending for word in _CUT_ENDINGS):
        return _CUT_OFF
    if good:
        is_malformed = streamed.count_broken() > len(bad)
    else:
        is_malformed = bool(bad) or "malformed_function_call" in ending  # as Gemini says it
    return "had malformed tool calls" if is_malformed else None


def correction(reply: AIMessage, fault: str) -> list[AnyMessage]:
    # As text, because providers refuse a history whose calls are not valid JSON.
    calls: list[Any] = [*reply.tool_calls, *reply.invalid_tool_calls]
    shown = [shorten(f"{call['name']}({call['args']})", 500) for call in calls]
    said = "\n".join([reply.text, *shown]).strip() or "(a tool call)"
    advice = {_CUT_OFF: "Make fewer or shorter calls.", AS_TEXT: "Use tool calling, not text."}.get(
        fault, "Give one JSON object each."
    )
    kept = {key: value for key, value in reply.response_metadata.items() if key in _KEPT_KEYS}
    return [
        AIMessage(said, response_metadata=kept),
        HumanMessage(f"That reply {fault}, so none of its calls ran. Call again. {advice}"),
    ]


def is_a_call_as_text(reply: AIMessage, tool_names: Collection[str]) -> bool:
    """As small models do. It is never run: only the provider's own channel makes a call."""
    text = _WRAPPING.sub("", reply.text.strip()).strip()
    if reply.tool_calls or not text.startswith("{") or not _is_json(text):
        return False
    said = json.loads(text, strict=False)
    has_arguments = said.keys() & {"arguments", "parameters"}
    return bool(has_arguments) and isinstance(said.get("name"), str) and said["name"] in tool_names
