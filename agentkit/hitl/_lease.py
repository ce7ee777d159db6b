"""One caller's hold on a thread and its rows, and the version of it that needs no database."""

import threading
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple, Protocol

from agentkit.middlewares._errors import ThreadBusyError

RECEIVED = "received"
_MAX_ROWS_IN_MEMORY = 10_000


class Row(NamedTuple):
    """An accepted answer or cancellation, an attempt at an approved call, or a received message."""

    key: str
    name: str
    status: str
    encoding: str
    value: bytes


class Lease(Protocol):
    """Every method may block, and may be called from any thread."""

    def try_acquire(self) -> bool:
        """Always false after `release`, which a cancelled task can reach first."""

    def release(self) -> None: ...

    def read(self, keys: Collection[str]) -> list[Row]: ...

    def add(self, rows: Sequence[Row], *, replace: bool = False) -> None:
        """Store all of the rows or none, and only while the thread is held."""

    def amend(self, row: Row) -> None:
        """Update a row, even after release: a tool can outlive a cancelled run."""

    def remove(self, keys: Collection[str]) -> None: ...

    def settle(self) -> None:
        """The run is over, so that nothing will read its answers and attempts again."""


def lost_hold() -> ThreadBusyError:
    return ThreadBusyError("This run no longer holds its thread. Call recover() to continue it.")


_guard = threading.Lock()
_held: set[Hashable] = set()
_rows: dict[tuple[Hashable, str], Row] = {}


class MemoryLease:
    """Holds a thread within this process. `scope` names the thread."""

    def __init__(self, scope: Hashable) -> None:
        self._scope = scope
        self._holding = self._released = False
        self._touched: set[str] = set()

    def try_acquire(self) -> bool:
        with _guard:
            if not self._released and self._scope not in _held:
                _held.add(self._scope)
                self._holding = True
            return self._holding

    def release(self) -> None:
        with _guard:
            if self._holding:
                _held.remove(self._scope)
            self._holding, self._released = False, True

    def read(self, keys: Collection[str]) -> list[Row]:
        with _guard:
            self._touched.update(keys)
            return [row for key in keys if (row := _rows.get((self._scope, key)))]

    def add(self, rows: Sequence[Row], *, replace: bool = False) -> None:
        with _guard:
            taken = not replace and any((self._scope, row.key) in _rows for row in rows)
            if taken or not self._holding:
                raise lost_hold()
            self._touched.update(row.key for row in rows)
            _rows.update({(self._scope, row.key): row for row in rows})
            while len(_rows) > _MAX_ROWS_IN_MEMORY:
                del _rows[next(iter(_rows))]

    def amend(self, row: Row) -> None:
        with _guard:
            _rows[self._scope, row.key] = row

    def remove(self, keys: Collection[str]) -> None:
        with _guard:
            for key in keys:
                _rows.pop((self._scope, key), None)

    def settle(self) -> None:
        self.remove([row.key for row in self.read(list(self._touched)) if row.status != RECEIVED])
