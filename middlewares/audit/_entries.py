"""Build audit entries: plain JSON dicts, masked and bounded."""

import json
import re
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, TypeAlias

from langchain_core.messages import ToolCall, ToolMessage
from langgraph.config import get_config

from ..._text import describe, plain, shorten, to_json

Entry: TypeAlias = dict[str, Any]

MAX_TEXT_CHARACTERS = 1_000
MASKED = "***"
# Shorter values are masked as arguments, but would match all over ordinary text.
_MIN_SECRET_CHARACTERS = 3
_MAX_FAILED_PARSES = 20  # each can read the whole text


def _thread_id() -> str | None:
    thread_id = get_config()["configurable"].get("thread_id")
    return None if thread_id is None else str(thread_id)


@dataclass(frozen=True)
class Stopwatch:
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    thread_id: str | None = field(default_factory=_thread_id)
    _counter: float = field(default_factory=time.perf_counter)

    def entry(self, entry_id: str, kind: str, status: str, **details: Any) -> Entry:
        return {
            "id": entry_id,
            "time": self.started.isoformat(timespec="milliseconds"),
            "thread_id": self.thread_id,
            "kind": kind,
            "status": status,
            "duration_ms": round((time.perf_counter() - self._counter) * 1000, 1),
            **details,
        }


class Mask:
    """Hides the values under certain keys, at any depth and in any letter case."""

    def __init__(self, keys: Collection[str]) -> None:
        self._keys = {key.casefold() for key in keys}

    def data(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {k: MASKED if self._hides(k) else self.data(v) for k, v in value.items()}
        return [self.data(part) for part in value] if isinstance(value, list) else value

    def text(self, text: str, args: Any = None) -> str:
        """Bound a result or an error, less the masked values in it or in the call's `args`."""
        if self._keys:
            secrets = set(self._secrets([args, text], hidden=False))
            # Errors quote values with repr(), and LangChain's note on an edit as ASCII JSON.
            forms = {secret for secret in secrets if len(secret) >= _MIN_SECRET_CHARACTERS}
            for _ in range(2):  # JSON inside a content block is quoted twice
                forms |= {quote(f)[1:-1] for f in forms for quote in (repr, json.dumps, to_json)}
            if forms:
                longest_first = sorted(forms, key=len, reverse=True)
                text = re.sub("|".join(map(re.escape, longest_first)), MASKED, text)
        return shorten(text, MAX_TEXT_CHARACTERS)

    def _hides(self, key: str) -> bool:
        return key.casefold() in self._keys

    def _secrets(self, value: Any, *, hidden: bool) -> Iterator[str]:
        if isinstance(value, dict):
            for key, part in value.items():
                yield from self._secrets(part, hidden=hidden or self._hides(key))
        elif isinstance(value, list):
            for part in value:
                yield from self._secrets(part, hidden=hidden)
        elif hidden and not isinstance(value, bool | None):
            yield str(value)
        elif isinstance(value, str):
            yield from self._secrets(list(_json_in(value)), hidden=False)


def _json_in(text: str) -> Iterator[Any]:
    """The JSON objects in a text, such as one after "Error: " or after the note on an edit."""
    end = failures = 0
    for start in (found.start() for found in re.finditer(r'\{\s*"', text)):
        if start >= end and failures < _MAX_FAILED_PARSES:
            try:
                value, end = json.JSONDecoder().raw_decode(text, start)
            except (ValueError, RecursionError):
                failures += 1
            else:
                yield value


def tool_details(
    call: ToolCall, outcome: dict[str, Any], ending: ToolMessage | Exception | None, mask: Mask
) -> dict[str, Any]:
    """The fields of a tool entry, from a `Call.outcome()` and how the call ended."""
    if isinstance(ending, ToolMessage):
        failed = ending.status == "error"
        text = ending.content if isinstance(ending.content, str) else to_json(ending.content)
    else:
        failed, text = ending is not None, describe(ending) if ending else ""
    args, executed_args = plain(call["args"]), outcome.get("executed_args")
    text = mask.text(text, [args, executed_args])
    return {
        "status": outcome.get("status") or ("error" if failed else "ok"),
        "name": call["name"],
        "tool_call_id": call["id"],
        "args": mask.data(args),
        "executed_args": mask.data(executed_args),
        "decision": outcome.get("decision"),
        "by": outcome.get("by"),
        "decisions": outcome.get("decisions", []),
        **{key: outcome[key] for key in outcome.keys() & {"review_id"}},
        "result": None if failed else text,
        "error": text if failed else None,
    }
