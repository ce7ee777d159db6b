"""Writes LangChain messages in DashScope's format."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_openai_messages

from agentkit.tongyi._errors import QwenInvalidRequestError

# The SDK uploads any other string that names a local file. A data URL is matched to its end
# because Windows would resolve "data:image/png;base64,/../../secret" as a path.
_REMOTE_IMAGE = re.compile(r"https?://.+|data:image/[\w.+-]+;base64,[A-Za-z0-9+/=\r\n]+")
_MEDIA_TYPES = {"image", "audio", "video", "file"}


def to_wire(messages: Sequence[BaseMessage]) -> list[dict[str, Any]]:
    """Convert a conversation, refusing any content that cannot be sent."""
    if not messages:
        raise QwenInvalidRequestError("The conversation is empty. Pass at least one message.")
    answered = {message.tool_call_id for message in messages if isinstance(message, ToolMessage)}
    return [
        _envelope(message, answered) | {"content": _content(message, f"messages[{position}]")}
        for position, message in enumerate(messages)
    ]


def has_images(messages: Sequence[Mapping[str, Any]]) -> bool:
    """Tell whether a converted conversation holds an image."""
    return any(isinstance(message["content"], list) for message in messages)


def _envelope(message: BaseMessage, answered: set[str]) -> dict[str, Any]:
    # Without its content, a message can only take its calls from `.tool_calls`.
    bare = message.model_copy(update={"content": "", "additional_kwargs": {}})
    if isinstance(bare, AIMessage):
        # The service refuses broken arguments, an answer with no call and a call with no answer.
        bare.tool_calls = bare.tool_calls + [
            {"name": call["name"] or "", "args": {}, "id": call["id"]}
            for call in bare.invalid_tool_calls
            if call["id"] in answered
        ]
    envelope = convert_to_openai_messages(bare)
    if not isinstance(message, ToolMessage):
        envelope.pop("name", None)
    if message.additional_kwargs.get("partial"):
        envelope["partial"] = True
    return envelope


def _content(message: BaseMessage, where: str) -> str | list[dict[str, str]]:
    parts = []
    for block in message.content_blocks:
        if found := _parts(block, where):
            parts += found
        # The rest of a reply is reasoning and tool calls, which are not sent as content.
        elif block["type"] in _MEDIA_TYPES or not isinstance(message, AIMessage):
            shown = block["value"].get("type") if block["type"] == "non_standard" else block["type"]
            raise QwenInvalidRequestError(
                f"{where} holds a block of type {shown or 'unknown'!r}. chat_tongyi sends text "
                "and images only; convert the block to text first."
            )
    if any("image" in part for part in parts):
        return parts
    return "\n".join(part["text"] for part in parts)


def _parts(block: Mapping[str, Any], where: str) -> list[dict[str, str]]:
    # DashScope's own shape, {"image": url}, is a non-standard block to LangChain.
    block = block["value"] if block["type"] == "non_standard" else block
    parts = []
    if block.get("type") == "image" or "image" in block:
        parts.append({"image": _image_url(block, where)})
    if (parts or block.get("type") in {"text", "text-plain"}) and isinstance(
        block.get("text"), str
    ):
        # Half a surrogate pair cannot be sent, and would fail every later turn too.
        parts.append({"text": block["text"].encode(errors="replace").decode()})
    return parts


def _image_url(block: Mapping[str, Any], where: str) -> str:
    url = block.get("url") or block.get("image")
    if "base64" in block:
        url = f"data:{block.get('mime_type')};base64,{block['base64']}"
    if isinstance(url, str) and _REMOTE_IMAGE.fullmatch(url):
        return url
    raise QwenInvalidRequestError(
        f"{where} holds an image that is neither an http(s) URL nor base64 with a mime_type. "
        "Local files are never uploaded: read the file yourself and pass "
        '{"type": "image", "base64": ..., "mime_type": "image/png"}.'
    )
