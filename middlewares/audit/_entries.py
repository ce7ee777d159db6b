"""Make the entries for model calls and tool calls, masked and bounded."""

import json
import re
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any
from uuid import UUID, uuid4

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.outputs import LLMResult
from langgraph.config import get_config

from ... import _marks as marks
from ..._calls.call import current_run
from ..._errors import LimitExceededError
from ..._ledger.store import ThreadStore
from ..._text import describe, plain, shorten, to_json
from ..._upstream import is_a_decision, running_agent_name
from ._trail import Entry

MAX_TEXT_CHARACTERS = 1_000
MASKED = "***"
# Shorter values are masked as arguments, but would match all over ordinary text.
_MIN_SECRET_CHARACTERS = 3
_MAX_FAILED_PARSES = 20  # each can read the whole text


def _thread_id() -> str | None:
    thread_id = get_config()["configurable"].get("thread_id")
    return None if thread_id is None else str(thread_id)


def _store() -> ThreadStore | None:
    """A plain run has no user."""
    return conversation.store if (conversation := current_run()) else None


@dataclass(frozen=True)
class Stopwatch:
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    thread_id: str | None = field(default_factory=_thread_id)
    agent: str | None = field(default_factory=running_agent_name)
    store: ThreadStore | None = field(default_factory=_store)
    _counter: float = field(default_factory=time.perf_counter)

    def entry(self, entry_id: str, kind: str, status: str, **details: Any) -> Entry:
        return {
            "id": entry_id,
            "time": self.started.isoformat(timespec="milliseconds"),
            "thread_id": self.thread_id,
            "user": self.store and self.store.user,
            "tenant": self.store and self.store.tenant,
            "agent": self.agent,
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


def tool_details(call: ToolCall, outcome: dict[str, Any], ending: Any, mask: Mask) -> Entry:
    """A tool entry's fields, from a `Call.outcome()` and the message or error that ended it."""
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


def outcome_of(result: Any) -> Any:
    """What a result written further out tells us. Whether the tool ran, a stranger's may not."""
    if is_a_decision(result) and marks.OUTCOME not in result.response_metadata:
        rejected = result.status == "error"
        decision, status = ("reject", "rejected") if rejected else ("respond", "responded")
        return after_decision(decision, {"status": status})
    return result.response_metadata.get(marks.OUTCOME) or {"status": "unknown"}


def after_decision(decision: str, outcome: dict[str, Any]) -> dict[str, Any]:
    """An outcome with a decision that LangChain's layer took first. That names nobody."""
    if not decision:
        return outcome
    vote, later = {"by": None, "decision": decision, "time": None}, outcome.get("decision")
    speaks = not later or (later, decision) == ("approve", "edit")
    return outcome | (vote if speaks else {}) | {"decisions": [vote, *outcome.get("decisions", ())]}


def reported_usage(reply: Any) -> dict[str, Any] | None:
    """In the form of `usage_metadata`. Older integrations report only their provider's own."""
    if usage := getattr(reply, "usage_metadata", None):
        return dict(usage)
    if not (own := reply and reply.response_metadata.get("token_usage")):
        return None
    read = own.get("input_tokens") or own.get("prompt_tokens") or 0
    written = own.get("output_tokens") or own.get("completion_tokens") or 0
    total = own.get("total_tokens") or read + written
    return {"input_tokens": read, "output_tokens": written, "total_tokens": total}


class ModelCalls(BaseCallbackHandler):
    """Notes each call that really reaches a model, through retries and fallbacks."""

    run_inline = True

    def __init__(self, mask: Mask) -> None:
        self.entries: list[Entry] = []
        self._mask = mask
        self._running: dict[UUID, tuple[Stopwatch, str | None]] = {}
        self._step = Stopwatch()
        self._last_error: BaseException | None = None

    def note_failure(self, error: Exception) -> None:
        """Note an error that ends the step, unless a model call has just reported it."""
        if isinstance(error, LimitExceededError):
            self.note_refusal(str(error))
        elif error is not self._last_error:
            self._note_error(self._step, None, error)

    def note_refusal(self, reason: str) -> None:
        self._note(Stopwatch(), None, "refused", error=reason)

    def on_chat_model_start(self, serialized: Any, *_: Any, run_id: UUID, **kwargs: Any) -> None:
        name = (kwargs.get("metadata") or {}).get("ls_model_name") or serialized.get("name")
        self._running[run_id] = (Stopwatch(), name)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        if running := self._running.pop(run_id, None):
            reply = getattr(response.generations[0][0], "message", None)
            self._note(*running, "ok", usage=plain(reported_usage(reply)))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if running := self._running.pop(run_id, None):
            self._note_error(*running, error)

    def _note_error(self, stopwatch: Stopwatch, name: str | None, error: BaseException) -> None:
        self._last_error = error
        self._note(stopwatch, name, "error", error=self._mask.text(describe(error)))

    def _note(self, stopwatch: Stopwatch, name: str | None, status: str, **ending: Any) -> None:
        details = {"name": name, "usage": None, "tool_call_ids": [], "error": None, **ending}
        self.entries.append(stopwatch.entry(str(uuid4()), "model", status, **details))
