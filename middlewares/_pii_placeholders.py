"""Swap personal data for placeholders, and back, anywhere in a message."""

import dataclasses
import hmac
import re
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any, TypeAlias, TypeVar

from langchain.agents.middleware import PIIMatch
from langchain_core.messages import AIMessage, BaseMessage
from pydantic import BaseModel

Detector: TypeAlias = Callable[[str], Sequence[PIIMatch]]
Rewrite: TypeAlias = Callable[[str], str]
M = TypeVar("M", bound=BaseMessage)

_DIGITS = 6
# Media, and what a provider must get back byte for byte.
_OPAQUE = frozenset(
    {"type", "id", "call_id", "file_id", "signature", "encrypted_content", "extras"}
    | {"base64", "data", "url", "source", "file", "image", "image_url", "input_audio"}
    | {"audio", "video"}
)


class Placeholders:
    """Those of one model call. With the thread's salt a value gets the same one every time."""

    def __init__(self, salt: str, detector: Detector) -> None:
        self._salt, self._detector = salt.encode(), detector
        self._values: dict[str, str] = {}
        self._labels: set[str] = set()

    def hide(self, text: str, known: Mapping[str, str]) -> str:
        """`known` holds values by placeholder, to hide even where the detector would miss them."""
        spans = [(m["start"], m["end"], m.get("type", "pii")) for m in self._detector(text)]
        for name, value in known.items():
            kind = name.rpartition("_")[0]
            spans += [(*found.span(), kind) for found in re.finditer(re.escape(value), text)]
        parts, done = [], 0
        for start, end, kind in sorted(spans, key=lambda span: (span[0], -span[1])):
            if (start := max(start, done)) < end:
                parts += [text[done:start], f"[{self._name(kind, text[start:end])}]"]
                done = end
        return "".join([*parts, text[done:]])

    def restore(self, text: str, used: dict[str, str]) -> str:
        """Notes in `used` what it restores."""

        def value_of(found: re.Match[str]) -> str:
            name = f"{found['label'].replace(chr(92), '').upper()}_{found['digest'].lower()}"
            if name not in self._values:
                return found[0]
            used[name] = self._values[name]
            opening, closing = found["opening"], found["closing"]
            return used[name] if opening and closing else f"{opening}{used[name]}{closing}"

        if not self._labels:
            return text
        # Models drop or change the brackets, and escape underscores for Markdown.
        labels = "|".join(sorted(self._labels)).replace("_", r"\\?_")
        name = rf"(?P<label>{labels})\\?_(?P<digest>[0-9a-f]{{{_DIGITS},}})"
        pattern = rf"(?P<opening>(?:\\?[\[【［<])?){name}(?P<closing>(?:\\?[\]】］>])?)"
        return re.sub(pattern, value_of, text, flags=re.IGNORECASE)

    def _name(self, kind: str, value: str) -> str:
        label = re.sub(r"\W", "_", kind).upper()
        self._labels.add(label)
        digest = hmac.digest(self._salt, value.encode(errors="replace"), "sha256").hex()
        names = (f"{label}_{digest[:length]}" for length in range(_DIGITS, len(digest) + 1))
        return next(name for name in names if self._values.setdefault(name, value) == value)


def rewrite_message(message: M, rewrite: Rewrite) -> M:
    def block(part: Any) -> Any:
        if not isinstance(part, dict):
            return rewrite_data(part, rewrite)
        return {k: v if k in _OPAQUE else rewrite_data(v, rewrite) for k, v in part.items()}

    content = message.content
    fields = {
        "content": rewrite(content) if isinstance(content, str) else list(map(block, content)),
        "additional_kwargs": block(message.additional_kwargs),
    }
    if isinstance(message, AIMessage):
        for field in ("tool_calls", "invalid_tool_calls"):
            fields[field] = [
                {
                    **call,
                    **{k: rewrite_data(call[k], rewrite) for k in ("args", "error") if k in call},
                }
                for call in getattr(message, field)
            ]
    changed = {field: value for field, value in fields.items() if value != getattr(message, field)}
    return message.model_copy(update=changed) if changed else message


def rewrite_data(value: Any, rewrite: Rewrite) -> Any:
    if isinstance(value, str):
        return value if (text := rewrite(value)) == value else text  # an enum stays one
    if type(value) is int:  # a phone number, say
        return value if (text := rewrite(str(value))) == str(value) else text
    if type(value) in (list, tuple, set):
        return type(value)(rewrite_data(part, rewrite) for part in value)
    if isinstance(value, dict):
        return {rewrite_data(k, rewrite): rewrite_data(v, rewrite) for k, v in value.items()}
    if isinstance(value, BaseModel):
        return value.model_copy(update={k: rewrite_data(v, rewrite) for k, v in value})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, rewrite_data(getattr(value, field.name), rewrite))
    return value
