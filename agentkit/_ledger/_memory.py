"""The ledger of a `Conversation` that was given none. It serves this process alone."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from weakref import WeakKeyDictionary

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver

from agentkit._clock import now
from agentkit._ledger._store import RECEIVED, REMEMBERED, QuestionRow, Row, lost_hold, tombstone

_MAX_RECEIPTS = 10_000


@dataclass
class _Memory:
    held: dict[str, "_MemoryLock"] = field(default_factory=dict)
    # By thread, and kept until its run is over however long that takes.
    rows: dict[str, dict[str, Row]] = field(default_factory=dict)
    questions: dict[str, dict[str, QuestionRow]] = field(default_factory=dict)
    # These outlive a run. Losing an old one costs a question, or lets an old request in again.
    receipts: dict[tuple[str, str], Row] = field(default_factory=dict)


_guard = threading.RLock()
_of_saver: WeakKeyDictionary[Any, _Memory] = WeakKeyDictionary()
_shared = _Memory()  # two durable savers may well open the same database


class _MemoryLock:
    def __init__(self, held: dict[str, "_MemoryLock"], thread_id: str) -> None:
        self._held, self._thread_id, self._is_released = held, thread_id, False

    def try_acquire(self, *, force: bool = False) -> bool:
        with _guard:
            if not self._is_released and (force or self._thread_id not in self._held):
                self._held[self._thread_id] = self
            return self.is_sure

    def release(self) -> None:
        with _guard:
            if self.is_sure:
                del self._held[self._thread_id]
            self._is_released = True

    @property
    def is_sure(self) -> bool:
        return self._held.get(self._thread_id) is self

    def confirm(self, asked_at: float | None = None) -> None:
        if not self.is_sure:
            raise lost_hold()


class MemoryStore:
    def __init__(self, saver: BaseCheckpointSaver[Any], thread_id: str) -> None:
        with _guard:
            is_its_own = isinstance(saver, InMemorySaver)
            self._memory = _of_saver.setdefault(saver, _Memory()) if is_its_own else _shared
        self._thread_id = thread_id
        self.lock = _MemoryLock(self._memory.held, thread_id)

    def read(self, keys: Collection[str]) -> list[Row]:
        with _guard:
            rows, receipts = self._memory.rows.get(self._thread_id, {}), self._memory.receipts
            found = (rows.get(key) or receipts.get((self._thread_id, key)) for key in keys)
            return list(filter(None, found))

    def scan(self, prefix: str, statuses: Collection[str]) -> list[Row]:
        with _guard:
            rows = list(self._memory.rows.get(self._thread_id, {}).values())
            rows += [row for (of, _), row in self._memory.receipts.items() if of == self._thread_id]
            return [row for row in rows if row.key.startswith(prefix) and row.status in statuses]

    def deleted(self, keys: Collection[str]) -> set[str]:
        with _guard:
            return {k for k in keys if ("", tombstone(self._thread_id, k)) in self._memory.receipts}

    def add(self, rows: Sequence[Row], *, replace: bool = False) -> None:
        with _guard:
            if not self.lock.is_sure or (not replace and self.read([row.key for row in rows])):
                raise lost_hold()
            receipts = self._memory.receipts
            for row in rows:
                if row.status in (RECEIVED, REMEMBERED):
                    receipts[self._thread_id, row.key] = row
                else:
                    self._memory.rows.setdefault(self._thread_id, {})[row.key] = row
            while len(receipts) > _MAX_RECEIPTS:
                del receipts[next(iter(receipts))]

    def amend(self, row: Row) -> None:
        with _guard:
            rows = self._memory.rows.get(self._thread_id, {})
            if row.key in rows and (self.lock.is_sure or rows[row.key].status == "started"):
                rows[row.key] = row
            self.lock.confirm()

    def remove(self, keys: Collection[str]) -> None:
        with _guard:
            for key in keys:
                self._memory.rows.get(self._thread_id, {}).pop(key, None)
                self._memory.receipts.pop((self._thread_id, key), None)

    def questions(self, ids: Collection[str]) -> list[QuestionRow]:
        with _guard:
            return list(filter(None, map(self._memory.questions.get(self._thread_id, {}).get, ids)))

    def add_questions(self, rows: Sequence[QuestionRow]) -> None:
        with _guard:
            for row in rows:
                self._memory.questions.setdefault(self._thread_id, {}).setdefault(row.id, row)

    def close_questions(self, *, but: Collection[str]) -> None:
        """Nothing lists them here."""

    def mark_running(
        self, agent: str, user: str | None, due_at: datetime | None, tries: int
    ) -> bool:
        return False  # nothing sweeps here

    def marked_user(self) -> str | None:
        return None

    def tries(self) -> int:
        return 0

    def unmark(self) -> None:
        """There is no mark."""

    def delete_questions(self) -> None:
        with _guard:
            self._memory.questions.pop(self._thread_id, None)

    def delete_all(self, receipts: Collection[str] = ()) -> None:
        with _guard:
            kept = self.scan("", (RECEIVED, REMEMBERED))
            self.remove([row.key for row in kept])
            self.settle()
            for key in {*receipts, *(row.key for row in kept if row.status == RECEIVED)}:
                stone = Row(tombstone(self._thread_id, key), "", RECEIVED, "", b"", now())
                self._memory.receipts["", stone.key] = stone

    def settle(self) -> None:
        with _guard:
            self.lock.confirm()
            self._memory.rows.pop(self._thread_id, None)
            self._memory.questions.pop(self._thread_id, None)
