"""A user's message with its attachments, in and out. No link is ever opened."""

import binascii
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import ag_ui.core as ui
from langchain_core.messages import HumanMessage

from agentkit._messages import MEDIA_BLOCKS
from agentkit._text import say

MAX_ATTACHMENT_BYTES = 50_000_000
MAX_ATTACHMENTS = 10
_MAX_SHOWN_CHARACTERS = 256 * 1024
# In a user message's response_metadata: what to tell the user of the parts that were left out.
_REFUSED_KEY = "agentkit_refused"
_MEDIA_TYPE = re.compile(r"[a-z0-9.+-]{1,64}/[a-z0-9.+-]{1,100}")
_DATA_URL = re.compile(r"data:([^;,]{1,200})[^,]{0,200};base64,")


def users_message(
    sent: ui.UserMessage, accepted: Collection[str], language: str | None
) -> HumanMessage | None:
    text, parts = text_in(sent), [] if isinstance(sent.content, str) else sent.content
    blocks: list[Any] = []
    refused = []
    for number, part in enumerate(part for part in parts if part.type != "text"):
        if number == MAX_ATTACHMENTS:
            refused.append(say("attachment.too_many", language, limit=MAX_ATTACHMENTS))
            break
        try:
            blocks.append(_block(part, accepted, language))
        except ValueError as why:
            refused.append(str(why))
    if not (text.strip() or blocks or refused):
        return None
    said = [{"type": "text", "text": text}] if text.strip() else []
    content = said + blocks if blocks else text if said else say("attachment.stand_in", language)
    notes = {_REFUSED_KEY: list(dict.fromkeys(refused))} if refused else {}
    return HumanMessage(content, id=sent.id, response_metadata=notes)


def _block(part: Any, accepted: Collection[str], language: str | None) -> dict[str, Any]:
    if not accepted:
        raise ValueError(say("attachment.text_only", language))
    data, kind = part.source.value, part.source.mime_type
    if url := _DATA_URL.match(data):
        data, kind = data[url.end() :], url[1]
    elif part.source.type != "data":
        raise ValueError(say("attachment.link", language))
    kind = (kind or "").partition(";")[0].strip().lower()
    if not _MEDIA_TYPE.fullmatch(kind) or not any(fnmatchcase(kind, each) for each in accepted):
        raise ValueError(say("attachment.wrong_type", language, kinds=", ".join(accepted)))
    data = data.replace("\r", "").replace("\n", "")
    if len(data) * 3 // 4 > MAX_ATTACHMENT_BYTES:
        raise ValueError(say("attachment.too_large", language, limit=MAX_ATTACHMENT_BYTES // 10**6))
    family = kind.partition("/")[0]
    block_type = family if family in MEDIA_BLOCKS else "file"
    with suppress(ValueError):
        if binascii.a2b_base64(data, strict_mode=True):
            return {"type": block_type, "base64": data, "mime_type": kind}
    raise ValueError(say("attachment.unreadable", language))


def text_in(sent: ui.UserMessage | ui.ToolMessage) -> str:
    parts = sent.content
    return parts if isinstance(parts, str) else "".join(p.text for p in parts if p.type == "text")


def shown_messages(
    message_id: str, message: HumanMessage, language: str | None, *, with_media: bool
) -> Iterator[Any]:
    """The user's message, and a notice of what was refused: no chat library shows a warning."""
    content: Any = message.content
    if not isinstance(content, str):  # `.text` would copy a long one twice
        content = _shown_parts(message) if with_media else message.text
    yield ui.UserMessage(id=message_id, content=content)
    if refused := message.response_metadata.get(_REFUSED_KEY):
        text = say("attachment.left_out", language, why="; ".join(refused))
        yield ui.AssistantMessage(id=f"{message.id}-refused", content=text)


def _shown_parts(message: HumanMessage) -> str | list[Any]:
    """A page sends back what it is shown, so a large attachment is only named."""
    text = message.text + large_attachments(message)
    parts = []
    for block in (b for b in _attached(message) if len(b["base64"]) <= _MAX_SHOWN_CHARACTERS):
        source = {"type": "data", "value": block["base64"], "mimeType": block["mime_type"]}
        parts.append({"type": block["type"].replace("file", "document"), "source": source})
    return [{"type": "text", "text": text}, *parts] if text and parts else parts or text


def large_attachments(message: HumanMessage) -> str:
    large = (b for b in _attached(message) if len(b["base64"]) > _MAX_SHOWN_CHARACTERS)
    return "".join(f" [{block['mime_type']}]" for block in large)


def _attached(message: HumanMessage) -> list[dict[str, Any]]:
    content = message.content if isinstance(message.content, list) else ()
    media = (b for b in content if isinstance(b, dict) and b.get("type") in MEDIA_BLOCKS)
    return [block for block in media if block.get("base64") and block.get("mime_type")]
