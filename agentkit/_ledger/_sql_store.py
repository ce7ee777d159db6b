"""A thread's records in the ledger's tables."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import sqlalchemy as sql
from sqlalchemy.exc import IntegrityError

from agentkit._clock import now
from agentkit._errors import ThreadBusyError
from agentkit._ledger._database import Database
from agentkit._ledger._index import QUESTION_ROWS
from agentkit._ledger._schema import VERSION, decisions, ledger, questions, runs
from agentkit._ledger._store import RECEIVED, QuestionRow, Row, lost_hold, tombstone

_BATCH = 5_000  # both databases limit a statement's parameters
_IN_ONE_STATEMENT = 100  # SQLite limits the terms of a UNION
# Building a statement costs more than running it, so those of every turn are built once.
_ROWS = sql.select(*(ledger.c[column] for column in Row._fields))
_READ = _ROWS.where(
    ledger.c.thread_id == sql.bindparam("thread_id"),
    ledger.c.key.in_(sql.bindparam("keys", expanding=True)),
)


class SqlStore:
    def __init__(self, database: Database, thread_id: str) -> None:
        self._database, self._thread_id = database, thread_id
        self.lock = database.hold(thread_id)

    def read(self, keys: Collection[str]) -> list[Row]:
        batches = _batches(keys)
        return [r for b in batches for r in self._select(_READ, thread_id=self._thread_id, keys=b)]

    def scan(self, prefix: str, statuses: Collection[str]) -> list[Row]:
        has_prefix = ledger.c.key.startswith(prefix, autoescape=True)
        wanted = self._mine(ledger) & has_prefix & ledger.c.status.in_(statuses)
        return self._select(_ROWS.where(wanted))

    def deleted(self, keys: Collection[str]) -> set[str]:
        stones, grave = {tombstone(self._thread_id, key): key for key in keys}, self._grave
        return {stones[row.key] for row in grave.read(stones)}

    def add(self, rows: Sequence[Row], *, replace: bool = False) -> None:
        if replace:
            stored = sum(self._change(self._update(row)) for row in rows)
        else:
            stored = self._insert(ledger, list(map(self._columns, rows)), skip_known=False)
        if stored < len(rows):
            raise self.lock.lose()

    def amend(self, row: Row) -> None:
        with suppress(ThreadBusyError):
            if self._change(self._update(row)):
                return
        # The hold is lost, but the outcome is true whoever holds the thread now.
        with self._database.connection() as connection:
            connection.execute(self._update(row).where(ledger.c.status == "started"))
        raise self.lock.lose()

    def remove(self, keys: Collection[str]) -> None:
        self._change(ledger.delete().where(self._rows(keys)))

    def questions(self, ids: Collection[str]) -> list[QuestionRow]:
        wanted = questions.c.id.in_(ids) | (questions.c.is_live & (questions.c.kind != "question"))
        with self._database.connection() as connection:
            found = connection.execute(QUESTION_ROWS.where(self._mine(questions), wanted))
            return [QuestionRow(*row) for row in found]

    def add_questions(self, rows: Sequence[QuestionRow]) -> None:
        self._insert(questions, [row._asdict() for row in rows])
        self.lock.confirm()

    def close_questions(self, *, but: Collection[str]) -> None:
        gone = questions.c.is_live & (questions.c.kind == "question") & questions.c.id.not_in(but)
        closed = {"status": "closed", "is_live": False, "closed_at": now(), "due_at": None}
        self._change(questions.update().where(self._mine(questions), gone).values(closed))

    def mark_running(
        self, agent: str, user: str | None, due_at: datetime | None, tries: int
    ) -> bool:
        mark = {"agent": agent, "user": user, "due_at": due_at, "tries": tries}
        if self._insert(runs, [mark | {"thread_id": self._thread_id}]):
            return False
        if not self._change(runs.update().where(self._mine(runs)).values(mark)):
            raise self.lock.lose()
        return True

    def tries(self) -> int:
        with self._database.connection() as connection:
            return connection.scalar(sql.select(runs.c.tries).where(self._mine(runs))) or 0

    def marked_user(self) -> str | None:
        with self._database.connection() as connection:
            return connection.scalar(sql.select(runs.c.user).where(self._mine(runs))) or None

    def unmark(self) -> None:
        with self._database.connection() as connection:
            values = self.lock.fence | {"thread_id": self._thread_id}
            connection.execute(self._database.fenced_unmark, values)

    def settle(self) -> None:
        """Rows stay, as a record, until the thread is deleted."""

    def delete_questions(self) -> None:
        for table in (questions, decisions, runs):
            self._change(table.delete().where(self._mine(table)))

    def delete_all(self, receipts: Collection[str] = ()) -> None:
        keys, grave = {*receipts, *(row.key for row in self.scan("", [RECEIVED]))}, self._grave
        stones = [Row(tombstone(self._thread_id, k), "", "deleted", "", b"", now()) for k in keys]
        self.delete_questions()
        self._insert(ledger, list(map(grave._columns, stones)))
        self._change(ledger.delete().where(self._mine(ledger)))
        self.lock.confirm()
        self.lock.erase()

    def _change(self, statement: Any) -> int:
        """Each write holds its own check, so a worker that freezes after one cannot outlast it."""
        with self._database.connection() as connection:
            fenced = statement.where(self._database.fence)
            return connection.execute(fenced, self.lock.fence).rowcount

    def _insert(
        self, table: sql.Table, rows: list[dict[str, Any]], *, skip_known: bool = True
    ) -> int:
        if not rows:
            return 0
        insert, fence = self._database.fenced_inserts[table, skip_known], self.lock.fence
        values = [row | fence for row in rows]
        if not skip_known and 1 < len(rows) <= _IN_ONE_STATEMENT:
            insert, values = self._database.fenced_insert_of(rows), [fence]
        with self._database.connection(atomic=len(values) > 1) as connection:
            try:
                return connection.execute(insert, values).rowcount
            except IntegrityError:
                raise lost_hold() from None

    @property
    def _grave(self) -> "SqlStore":
        """A thread's id may name its user, so its tombstones lie under a hash of that too."""
        return SqlStore(self._database, tombstone(self._thread_id))

    def _select(self, query: sql.Executable, **values: Any) -> list[Row]:
        with self._database.connection() as connection:
            return [Row(*row) for row in connection.execute(query, values)]

    def _mine(self, table: sql.Table) -> sql.ColumnElement[bool]:
        return table.c.thread_id == self._thread_id

    def _rows(self, keys: Collection[str]) -> sql.ColumnElement[bool]:
        return self._mine(ledger) & ledger.c.key.in_(keys)

    def _update(self, row: Row) -> sql.Update:
        return ledger.update().where(self._rows([row.key])).values(self._columns(row))

    def _columns(self, row: Row) -> dict[str, Any]:
        return {**row._asdict(), "thread_id": self._thread_id, "worker_schema": VERSION}


def _batches(items: Collection[str]) -> Iterator[list[str]]:
    listed = list(items)
    return (listed[start : start + _BATCH] for start in range(0, len(listed), _BATCH))
