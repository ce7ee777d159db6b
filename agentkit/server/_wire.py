"""JSON in and out. Half an emoji, from a string that was cut, becomes "?" and fails nothing."""

import json
import re
from typing import Any

from ag_ui.core import BaseEvent
from fastapi import HTTPException
from pydantic_core import from_json

from agentkit._text import to_json

MAX_VALUES = 500_000

_SURROGATES = re.compile(rb"\\u[dD](?:[89abAB]\w\w\\u[dD][c-fC-F]\w\w|([89a-fA-F][0-9a-fA-F]{2}))")


def load_json(body: bytes) -> Any:
    try:
        body = body.decode(json.detect_encoding(body), "surrogatepass").encode(errors="replace")
        # Every quote and backslash that is left has its plain meaning, at its old position.
        masked = body.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        if _has_too_many_values(masked):
            raise HTTPException(413, f"The limit is {MAX_VALUES:,} keys and values.")
        mended = bytearray(body)
        for found in _SURROGATES.finditer(masked):
            if found[1]:
                mended[found.start() : found.end()] = rb"\u003f"
        return from_json(mended)
    except ValueError as error:
        raise HTTPException(400, f"The request is not valid JSON: {error}.") from None


def _has_too_many_values(masked: bytes) -> bool:
    """Counted unparsed, since three bytes of JSON can take a hundred in Python."""
    count = quotes = 0
    for start in range(0, len(masked), 65_536):  # in pieces, to split little at a time
        pieces = masked[start : start + 65_536].split(b'"')
        outside_text = b"".join(pieces[quotes % 2 :: 2])
        count += sum(map(outside_text.count, (b",", b":", b"[", b"{")))
        quotes += len(pieces) - 1
    return count > MAX_VALUES


def encode_event(event: BaseEvent) -> bytes:
    """As AG-UI's encoder does, but never as text, which one emoji makes four times the size."""
    try:
        data = event.__pydantic_serializer__.to_json(event, by_alias=True)
    except ValueError:
        data = to_json(event.model_dump(by_alias=True)).encode(errors="replace")
    return b"data: %b\n\n" % data
