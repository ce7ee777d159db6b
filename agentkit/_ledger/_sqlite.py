"""A ledger for one machine. A thread's lock is a file that the operating system locks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from filelock import FileLock, Timeout
from sqlalchemy.dialects import sqlite

from agentkit._errors import AgentConfigError
from agentkit._ledger._database import Database
from agentkit._ledger._hold import Hold, new_number
from agentkit._ledger._schema import holds

# A thread has a row only once it has been taken by force. Its token names the new lock file.
_TOKEN = sql.select(holds.c.token).where(holds.c.thread == sql.bindparam("hold_thread"))


class Sqlite(Database):
    fence = ~_TOKEN.where(holds.c.token != sql.bindparam("hold_token")).exists()

    def __init__(self, url: sql.URL) -> None:
        if not url.database or url.database == ":memory:" or url.database.startswith("file:"):
            raise AgentConfigError(
                "A SQLite ledger needs a plain file path, as in sqlite:///ledger.db. To stay in "
                "memory, pass no ledger."
            )
        path = Path(url.database).expanduser().resolve()
        self._locks = path.with_name(f"{path.name}.locks")
        url = sql.URL.create("sqlite", database=str(path))
        super().__init__(url, f"sqlite:///{path}", connect_args={"timeout": 30})

    def hold(self, thread_id: str) -> Hold:
        return _FileHold(self, thread_id, self._locks)

    def insert(self, table: sql.Table) -> Any:
        return sqlite.insert(table)

    @contextmanager
    def setting_up(self) -> Iterator[sql.Connection]:
        self._locks.mkdir(parents=True, exist_ok=True)
        with FileLock(self._locks / "set-up", timeout=30), self.engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            yield connection


class _FileHold(Hold):
    def __init__(self, database: Database, thread_id: str, folder: Path) -> None:
        super().__init__(database, thread_id)
        self._folder = folder
        self._file: FileLock | None = None

    def erase(self) -> None:
        for path in {self._path(0), self._path(self._fence["hold_token"])}:
            with suppress(OSError):  # Windows keeps an open file
                path.unlink()

    def _take(self, force: bool) -> tuple[bool, bool]:
        token = new_number() if force else 0
        while True:
            self._fence["hold_token"] = token
            self._file = FileLock(self._path(token), thread_local=False, blocking=False)
            with suppress(Timeout):
                self._file.acquire()
            try:
                if force:
                    self._displace(token)
                if (current := self._token()) == token:
                    return self._file.is_locked, force
            except BaseException:
                self._file.release()
                raise
            self._file.release()
            token, force = current, False

    def _displace(self, token: int) -> None:
        if displaced := self._token():
            with suppress(OSError):
                self._path(displaced).unlink()
        row = {"thread": self._fence["hold_thread"], "worker": 0, "token": token}
        with self._database.engine.connect() as connection:
            connection.execute(holds.insert().prefix_with("OR REPLACE"), row)

    def _let_go(self) -> None:
        if self._file:
            self._file.release()

    def _look(self, asked_at: float) -> float | None:
        started = time.monotonic()
        return started if self._token() == self._fence["hold_token"] else None

    def _token(self) -> int:
        with self._database.engine.connect() as connection:
            return connection.scalar(_TOKEN, self._fence) or 0

    def _path(self, token: int) -> Path:
        return self._folder / f"{self._fence['hold_thread']}{f'-{token}' if token else ''}"
