"""Turn what a user sent into a message. Only what the request itself holds is passed on."""

import binascii
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

import ag_ui.core as ui
from langchain_core.messages import BaseMessage, HumanMessage

from agentkit._options import require

MAX_ATTACHMENT_BYTES = 6_000_000
MAX_ATTACHMENTS = 10
_MAX_SHOWN_CHARACTERS = 256 * 1024
# In a user message's response_metadata: what to tell the user of the parts that were left out.
_REFUSED_KEY = "agentkit_refused"
_MEDIA_TYPE = re.compile(r"[a-z0-9.+-]{1,64}/[a-z0-9.+-]{1,100}")
_DATA_URL = re.compile(r"data:([^;,]{1,200})[^,]{0,200};base64,")


def read_media_types(patterns: Any) -> tuple[str, ...]:
    is_list = isinstance(patterns, Collection) and not isinstance(patterns, str)
    are_types = is_list and all(isinstance(each, str) and "/" in each for each in patterns)
    require(are_types, "agui_router's accept_media", 'a list of media types, such as ["image/*"]')
    return tuple(each.lower() for each in patterns)


def users_message(sent: ui.UserMessage, accepted: Collection[str]) -> HumanMessage | None:
    text, parts = text_in(sent), [] if isinstance(sent.content, str) else sent.content
    blocks: list[Any] = []
    refused = []
    for number, part in enumerate(part for part in parts if part.type != "text"):
        if number == MAX_ATTACHMENTS:
            refused.append(f"a message can have {MAX_ATTACHMENTS} attachments")
            break
        try:
            blocks.append(_block(part, accepted))
        except ValueError as why:
            refused.append(str(why))
    if not (text.strip() or blocks or refused):
        return None
    said = [{"type": "text", "text": text}] if text.strip() else []
    content = said + blocks if blocks else text if said else "(an attachment that was left out)"
    notes = {_REFUSED_KEY: list(dict.fromkeys(refused))} if refused else {}
    return HumanMessage(content, id=sent.id, response_metadata=notes)


def text_in(sent: ui.UserMessage) -> str:
    parts = sent.content
    return parts if isinstance(parts, str) else "".join(p.text for p in parts if p.type == "text")


def as_shown(message_id: str, message: HumanMessage, *, with_media: bool) -> ui.UserMessage:
    """A page sends back what it is shown, so a large attachment is only named."""
    if isinstance(message.content, str):  # `.text` would copy it twice
        return ui.UserMessage(id=message_id, content=message.content)
    text = message.text + (large_attachments(message) if with_media else "")
    parts: list[Any] = [
        {
            "type": block["type"] if block["type"] != "file" else "document",
            "source": {"type": "data", "value": block["base64"], "mimeType": block["mime_type"]},
        }
        for block in (_attached(message) if with_media else ())
        if len(block["base64"]) <= _MAX_SHOWN_CHARACTERS
    ]
    said: list[Any] = [{"type": "text", "text": text}] if text else []
    return ui.UserMessage(id=message_id, content=said + parts if parts else text)


def large_attachments(message: HumanMessage) -> str:
    large = (b for b in _attached(message) if len(b["base64"]) > _MAX_SHOWN_CHARACTERS)
    return "".join(f" [{block['mime_type']}]" for block in large)


def _attached(message: HumanMessage) -> list[dict[str, Any]]:
    content = message.content if isinstance(message.content, list) else ()
    blocks = (block for block in content if isinstance(block, dict))
    media = (block for block in blocks if block.get("type") in ("image", "audio", "video", "file"))
    return [block for block in media if block.get("base64") and block.get("mime_type")]


def refusal_notice(message: BaseMessage) -> ui.AssistantMessage | None:
    """As a message, since no chat library shows a warning event."""
    if refused := message.response_metadata.get(_REFUSED_KEY):
        text = f"An attachment was left out: {'; '.join(refused)}."
        return ui.AssistantMessage(id=f"{message.id}-refused", content=text)
    return None


def _block(part: Any, accepted: Collection[str]) -> dict[str, Any]:
    if not accepted:
        raise ValueError("this chat takes text only")
    data, kind = part.source.value, part.source.mime_type
    if url := _DATA_URL.match(data):
        data, kind = data[url.end() :], url[1]
    elif part.source.type != "data":
        raise ValueError("links are not opened, so attach the file itself")
    kind = (kind or "").partition(";")[0].strip().lower()
    if not _MEDIA_TYPE.fullmatch(kind) or not any(fnmatchcase(kind, each) for each in accepted):
        raise ValueError(f"this chat takes only {', '.join(accepted)}")
    data = data.replace("\r", "").replace("\n", "")
    if len(data) * 3 // 4 > MAX_ATTACHMENT_BYTES:
        raise ValueError(f"the limit is {MAX_ATTACHMENT_BYTES // 10**6} MB each")
    try:
        is_sound = bool(binascii.a2b_base64(data, strict_mode=True))
    except ValueError:
        is_sound = False
    if not is_sound:
        raise ValueError("it is empty, or is not base64")
    family = kind.partition("/")[0]
    block_type = family if family in ("image", "audio", "video") else "file"
    return {"type": block_type, "base64": data, "mime_type": kind}
