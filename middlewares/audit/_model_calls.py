"""Note each call that really reaches a model, through retries and fallbacks."""

from typing import Any
from uuid import UUID, uuid4

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult

from ..._errors import LimitExceededError
from ..._text import describe, plain
from ._entries import Entry, Mask, Stopwatch


class ModelCalls(BaseCallbackHandler):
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
            self._note(self._step, None, error=error)

    def note_refusal(self, reason: str) -> None:
        self._note(Stopwatch(), None)
        self.entries[-1].update(status="refused", error=reason)

    def on_chat_model_start(
        self, serialized: dict[str, Any], messages: Any, *, run_id: UUID, **kwargs: Any
    ) -> None:
        name = (kwargs.get("metadata") or {}).get("ls_model_name") or serialized.get("name")
        self._running[run_id] = (Stopwatch(), name)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        if running := self._running.pop(run_id, None):
            reply = getattr(response.generations[0][0], "message", None)
            self._note(*running, usage=getattr(reply, "usage_metadata", None))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if running := self._running.pop(run_id, None):
            self._last_error = error
            self._note(*running, error=error)

    def _note(
        self,
        stopwatch: Stopwatch,
        name: str | None,
        usage: Any = None,
        error: BaseException | None = None,
    ) -> None:
        entry = stopwatch.entry(
            str(uuid4()),
            "model",
            "error" if error else "ok",
            name=name,
            usage=plain(usage),
            tool_call_ids=[],
            error=self._mask.text(describe(error)) if error else None,
        )
        self.entries.append(entry)
