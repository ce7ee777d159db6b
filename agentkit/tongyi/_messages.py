"""Writes LangChain messages in DashScope's format, and names what cannot be sent."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolMessage
from langchain_core.messages.utils import convert_to_openai_messages

from agentkit._messages import MEDIA_BLOCKS, readable, reasoning_in
from agentkit.tongyi._errors import QwenInvalidRequestError

PROVIDER = "tongyi"

logger = logging.getLogger("agentkit.tongyi")
# The SDK uploads any other string that names a local file. A data URL is matched to its end
# because Windows would resolve "data:image/png;base64,/../../secret" as a path.
_REMOTE_IMAGE = re.compile(r"https?://.+|data:image/[\w.+-]+;base64,[A-Za-z0-9+/=\r\n]+")
# The type or key that marks media in LangChain's, DashScope's and OpenAI's shapes.
_MEDIA = {kind + end: kind for kind in MEDIA_BLOCKS for end in ("", "_url")}
_MEDIA["input_audio"] = "audio"
_LONGEST_NAME = 80


def to_wire(messages: Sequence[BaseMessage], images_from: int = 0) -> list[dict[str, Any]]:
    """Convert a conversation. Images before the position `images_from` become notices."""
    if not messages:
        raise QwenInvalidRequestError("The conversation is empty. Pass at least one message.")
    answered = {message.tool_call_id for message in messages if isinstance(message, ToolMessage)}
    newest = just_sent(messages)
    return [
        _envelope(message, answered) | {"content": _content(message, n, newest, images_from)}
        for n, message in enumerate(messages)
    ]


def just_sent(messages: Sequence[BaseMessage]) -> int:
    """Return the position of the caller's new message, or the end if a tool spoke last.

    Only that message may raise: an error about any other would come back on every later turn.
    """
    last = max((n for n, m in enumerate(messages) if not isinstance(m, SystemMessage)), default=0)
    return len(messages) if isinstance(messages[last], ToolMessage) else last


def reasoning_of(message: BaseMessage) -> str:
    """Return the reasoning that goes back to the service. Another provider's does not."""
    if message.response_metadata.get("model_provider", PROVIDER) != PROVIDER:
        return ""
    return reasoning_in(message)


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
    if isinstance(message, AIMessage):
        # Each model takes what it needs: this turn's reasoning, or with preserve_thinking all.
        if reasoning := reasoning_of(message):
            envelope["reasoning_content"] = _sendable(reasoning)
        if encrypted := message.additional_kwargs.get("encrypted_content"):
            envelope["encrypted_content"] = encrypted
    return envelope


def _content(message: BaseMessage, position: int, newest: int, images_from: int) -> Any:
    """What cannot be sent raises in the newest message, and becomes a notice in any other."""
    parts, where = [], f"messages[{position}]"
    for kind, block in pieces_of(message):
        url = _url(kind, block)
        if kind == "text":
            parts.append({"text": _sendable(block["text"])})
        elif kind == "image" and position >= images_from and _REMOTE_IMAGE.fullmatch(url):
            parts.append({"image": url})
        elif position == newest:
            raise QwenInvalidRequestError(_explain(kind, where))
        else:
            logger.info("%s holds a block of type %r, which is sent as a notice.", where, kind)
            parts.append({"text": _sendable(_notice(kind, block, url))})
    if any("image" in part for part in parts):
        return parts
    return "\n".join(part["text"] for part in parts)


def pieces_of(message: BaseMessage) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield each piece of the content with its kind. One block can hold both media and text."""
    for standard in readable(message).content_blocks:
        # DashScope's own shape, {"image": url}, is a non-standard block to LangChain.
        block: Any = standard["value"] if standard["type"] == "non_standard" else standard
        named = str(block.get("type") or "unknown")
        kinds = [kind for key, kind in _MEDIA.items() if key == named or block.get(key)]
        if (kinds or named in {"text", "text-plain"}) and isinstance(block.get("text"), str):
            kinds.append("text")
        # The rest of a reply is reasoning and tool calls, which are not sent as content.
        if not kinds and (named == "text-plain" or not isinstance(message, AIMessage)):
            kinds = ["unknown" if named == "text" else named]
        yield from ((kind, block) for kind in dict.fromkeys(kinds))


def _sendable(text: str) -> str:
    """Replace half a surrogate pair, which cannot be sent and would fail every later turn too."""
    return text.encode(errors="replace").decode()


def _url(kind: str, block: Mapping[str, Any]) -> str:
    if "base64" in block:
        return f"data:{block.get('mime_type')};base64,{block['base64']}"
    url = block.get("url") or block.get(kind) or block.get(f"{kind}_url")
    url = url.get("url") if isinstance(url, Mapping) else url
    return url if isinstance(url, str) else ""


def _notice(kind: str, block: Mapping[str, Any], url: str) -> str:
    name = block.get("filename") or (block.get("extras") or {}).get("filename")
    # Only the last part of an address: the rest can hold a password or a signature.
    if not name and (found := re.match(r"(?:\w+://[^/?#]*)?[^?#:]*/([^/?#]+)(?:[?#]|$)", url)):
        name = found[1]
    inline = re.match(r"data:(\w+/[\w.+-]+)", url)
    details = (name, block.get("mime_type") or (inline and inline[1]))
    shown = ", ".join(str(each)[:_LONGEST_NAME] for each in (kind, *details) if each)
    return f"[An attachment ({shown}) is left out here, because this model cannot take it.]"


def _explain(kind: str, where: str) -> str:
    if kind == "image":
        return (
            f"{where} holds an image that is neither an http(s) URL nor base64 with a mime_type. "
            "Local files are never uploaded: read the file yourself and pass "
            '{"type": "image", "base64": ..., "mime_type": "image/png"}.'
        )
    return (
        f"{where} holds a block of type {kind!r}. chat_tongyi sends text and images only; "
        "convert the block to text first."
    )
