"""Run the ledger's statements, and show other processes that this one is alive."""

import os
import secrets
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import sqlalchemy
from filelock import FileLock, Timeout
from sqlalchemy.exc import SQLAlchemyError

from agentkit._errors import AgentKitError
from agentkit._ledger import migration, sql

_databases: weakref.WeakSet["Database"] = weakref.WeakSet()


@dataclass
class Worker:
    """This process, as the locks that it holds name it. They count only while it lives."""

    number: int
    signs_of_life: ExitStack
    locks: int = 0
    is_retired: bool = False
    seen: tuple[float, set[int]] = field(default_factory=lambda: (0.0, set()))
    """When it last looked, on the monotonic clock, and the tokens that it then held."""
    looking: threading.Lock = field(default_factory=threading.Lock)


class Database:
    """Every method may block, and may be called from any thread."""

    begin = "BEGIN IMMEDIATE"
    is_gone = "is_gone"
    needs_a_transaction = False
    """Whether even a lone statement must have `begin` before it."""
    is_stand_in = False
    """Whether it is only in memory, beside checkpoints that outlive the process."""

    def __init__(self, dialect: str, label: str, connect: Callable[[], Any], **pool: Any) -> None:
        self.engine = sqlalchemy.create_engine(
            f"{dialect}://",
            creator=connect,
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,  # rows hold users' data, which no error may quote
            **{"poolclass": sqlalchemy.QueuePool, **pool},
        )
        self.label = label
        self.upgraded_agents: set[str] = set()
        self.id: str | None = None
        self._guard = threading.Lock()
        self._worker: Worker | None = None
        self._alive: set[int] = set()
        """The numbers of this process's own workers."""
        self._transaction = threading.local()
        _databases.add(self)
        weakref.finalize(self, self.engine.dispose)

    def set_up(self) -> str:
        """Create or upgrade the tables, once. Returns what tells this ledger from every other."""
        if (found := self.id) is None:
            with self._reporting(), self.setting_up(), self._atomic() as connection:
                found = migration.set_up(connection, self.label)
            self.id = found
        return found

    def read(self, statement: str, **values: Any) -> Sequence[Any]:
        with self._connection() as connection:
            return connection.execute(_compiled(statement, self.is_gone), values).all()

    def write(self, statement: str, *rows: dict[str, Any]) -> int:
        """Returns how many rows it changed."""
        with self._connection() as connection:
            return connection.execute(_compiled(statement, self.is_gone), rows).rowcount

    def transaction(self) -> AbstractContextManager[object]:
        """Outside one, each statement commits by itself."""
        return self._connection(atomic=True)

    def threads_with_old_reviews(self, agent: str) -> list[str]:
        if self.read("SELECT upgraded_from FROM agentkit_schema")[0].upgraded_from != 2:
            return []
        return [row.thread_id for row in self.read(migration.WITH_STAFF, agent=agent)]

    def join(self) -> Worker:
        self.set_up()
        with self._guard, self._reporting():
            if self._worker is None or self._worker.is_retired:
                number, signs = secrets.randbits(62) + 1, ExitStack()
                signs.enter_context(self.alive_as(number))
                self._worker = Worker(number, signs)
            self._worker.locks += 1
            return self._worker

    def leave(self, worker: Worker) -> None:
        with self._guard:
            worker.locks -= 1
            worker.is_retired |= (is_last := not worker.locks)
        if is_last:
            with self._reporting():
                worker.signs_of_life.close()

    def look(self, worker: Worker, since: float) -> None:
        """One query answers all who asked before it began, however long they have queued."""
        with worker.looking:
            if worker.seen[0] < since:
                started, held = time.monotonic(), self.read(sql.HELD_TOKENS, worker=worker.number)
                worker.seen = started, {row.token for row in held}

    @contextmanager
    def alive_as(self, worker: int) -> Iterator[None]:
        """Makes `is_gone(worker)` false, until it ends or the process dies."""
        self._alive.add(worker)
        yield
        self._alive.discard(worker)

    def setting_up(self) -> AbstractContextManager[object]:
        return ExitStack()

    def after_fork(self) -> Any:
        """Leave the connections to the parent."""
        self._guard, self._worker = threading.Lock(), None
        self._alive.clear()
        self.engine.dispose(close=False)

    @contextmanager
    def _connection(self, *, atomic: bool = False) -> Iterator[sqlalchemy.Connection]:
        if connection := getattr(self._transaction, "connection", None):
            yield connection
        else:
            self.set_up()
            connect = self._atomic if atomic or self.needs_a_transaction else self.engine.connect
            with self._reporting(), connect() as connection:
                yield connection

    @contextmanager
    def _atomic(self) -> Iterator[sqlalchemy.Connection]:
        with self.engine.connect() as connection:
            connection.exec_driver_sql(self.begin)
            self._transaction.connection = connection
            try:
                yield connection
                connection.exec_driver_sql("COMMIT")
            except BaseException:
                connection.invalidate()
                raise
            finally:
                self._transaction.connection = None

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, OSError) as error:
            self.id = None  # it may come back as another, or empty
            cause = str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
            raise AgentKitError(
                f"The ledger at {self.label} failed: {cause}. Once it works again, call recover()."
            ) from error


@cache
def _compiled(statement: str, is_gone: str) -> sqlalchemy.TextClause:
    clause = sqlalchemy.text(statement.replace("is_gone", is_gone))
    keys: Any = sqlalchemy.bindparam("keys", type_=sqlalchemy.Text, expanding=True)
    return clause.bindparams(keys) if ":keys" in statement else clause


class Sqlite(Database):
    """For one machine. A worker lives while the operating system keeps its file locked."""

    def __init__(self, path: Path) -> None:
        self._folder = folder = path.with_name(f"{path.name}.locks")

        def is_gone(worker: int | None) -> bool:
            file = folder / str(worker)
            if not file.exists():  # even if it is ours, as others then take it for dead
                return True
            if worker not in alive:
                with suppress(Timeout), _locked(file):
                    return True
            return False

        def connect() -> sqlite3.Connection:
            connection = sqlite3.connect(path, timeout=30, check_same_thread=False)
            connection.create_function("is_gone", 1, is_gone)
            return connection

        super().__init__("sqlite", f"sqlite:///{path}", connect)
        alive = self._alive  # a connection that held `self` would never be collected

    @contextmanager
    def alive_as(self, worker: int) -> Iterator[None]:
        with _locked(self._folder / str(worker)), super().alive_as(worker):
            yield

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / "set-up", timeout=-1):
            with self.engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            yield


class SqliteBeside(Sqlite):
    """Nobody closes it, and Windows cannot delete an open file. So it stays open only for a run."""

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """It is around every use, and around a worker's end."""
        try:
            with super()._reporting():
                yield
        finally:
            if not (self._worker and self._worker.locks):
                self.engine.pool.dispose()


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    with FileLock(file, thread_local=False, blocking=False):
        yield
    with suppress(OSError):  # Windows keeps a file that another process has open
        file.unlink()


class _KeptConnection(sqlite3.Connection):
    def close(self) -> None:
        self.rollback()  # the pool closes it after an error, and it holds the only copy


class Memory(Database):
    """For one process."""

    def __init__(self, *, is_stand_in: bool = False) -> None:
        connection = sqlite3.connect(":memory:", check_same_thread=False, factory=_KeptConnection)
        super().__init__("sqlite", "memory", lambda: connection, pool_size=1, max_overflow=0)
        alive, self.is_stand_in = self._alive, is_stand_in
        connection.create_function("is_gone", 1, lambda worker: worker not in alive)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: [each.after_fork() for each in _databases])
