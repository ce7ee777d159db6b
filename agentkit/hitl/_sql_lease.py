"""The ledger's tables, and a lease on a thread's rows in them."""

import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from typing import Any, Protocol

import sqlalchemy as sql
from sqlalchemy.exc import IntegrityError, SQLAlchemyError

from agentkit.hitl._lease import Row, lost_hold
from agentkit.middlewares._errors import AgentConfigError, AgentKitError

SCHEMA_VERSION = 1

_tables = sql.MetaData()
_schema = sql.Table(
    "agentkit_schema",
    _tables,
    sql.Column("version", sql.Integer, primary_key=True, autoincrement=False),
)
_ledger = sql.Table(
    "agentkit_ledger",
    _tables,
    sql.Column("thread_id", sql.Text, primary_key=True),
    sql.Column("key", sql.Text, primary_key=True),
    sql.Column("name", sql.Text, nullable=False),
    sql.Column("status", sql.Text, nullable=False),
    sql.Column("encoding", sql.Text, nullable=False),
    sql.Column("value", sql.LargeBinary, nullable=False),
    sql.Column("updated_at", sql.DateTime(timezone=True), nullable=False),
)


class ThreadLock(Protocol):
    """A lock that its holder's death releases."""

    def try_acquire(self) -> bool: ...

    def release(self) -> None: ...

    def connection(self) -> AbstractContextManager[sql.Connection]:
        """A connection that works only while the lock is held."""

    def erase(self) -> None:
        """Remove any trace of the lock, while holding it."""


class Database:
    def __init__(self, engine: sql.Engine, label: str) -> None:
        self.engine = engine
        self.label = label
        self._ready = False

    def thread_lock(self, thread_id: str) -> ThreadLock:
        raise NotImplementedError

    def setting_up(self) -> AbstractContextManager[sql.Connection]:
        """A connection, while no other process is setting up."""
        raise NotImplementedError

    def lease(self, thread_id: str) -> "SqlLease":
        return SqlLease(self, thread_id)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Set up the tables if need be, and report a fault as agentkit's."""
        try:
            if not self._ready:
                self._set_up()
            yield
        except (SQLAlchemyError, OSError) as error:
            cause = str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
            raise AgentKitError(
                f"The ledger at {self.label} failed: {cause}. Once it works again, call recover()."
            ) from error

    def _set_up(self) -> None:
        with self.setting_up() as connection:
            _tables.create_all(connection)
            version = connection.scalar(sql.select(sql.func.max(_schema.c.version)))
            if version is None:
                connection.execute(_schema.insert().values(version=SCHEMA_VERSION))
            elif version > SCHEMA_VERSION:
                raise AgentConfigError(
                    f"The ledger at {self.label} has schema version {version}, and this agentkit "
                    f"reads up to {SCHEMA_VERSION}. Upgrade agentkit-middleware."
                )
        self._ready = True


class SqlLease:
    def __init__(self, database: Database, thread_id: str) -> None:
        self._database = database
        self._thread_id = thread_id
        self._lock = database.thread_lock(thread_id)
        self._guard = threading.Lock()  # parallel tool calls share the lease
        self._holding = self._released = False

    def try_acquire(self) -> bool:
        with self._guard, self._database.in_use():
            self._holding = not self._released and self._lock.try_acquire()
            return self._holding

    def release(self) -> None:
        with self._guard:
            if self._holding:
                self._lock.release()
            self._holding, self._released = False, True

    def read(self, keys: Collection[str]) -> list[Row]:
        query = sql.select(*(_ledger.c[column] for column in Row._fields)).where(self._rows(keys))
        with self._connection() as connection:
            return [Row(*row) for row in connection.execute(query)]

    def add(self, rows: Sequence[Row], *, replace: bool = False) -> None:
        with self._connection() as connection:
            if not self._holding:
                raise lost_hold()
            try:
                for change in map(self._update, rows) if replace else [self._insert(rows)]:
                    connection.execute(change)
            except IntegrityError:
                raise lost_hold() from None

    def amend(self, row: Row) -> None:
        try:
            with self._connection() as connection:
                connection.execute(self._update(row))
        except AgentKitError:
            # The hold is lost, but the outcome is true whoever holds the thread now.
            with self._database.in_use(), self._database.engine.connect() as connection:
                connection.execute(self._update(row))
            raise

    def remove(self, keys: Collection[str]) -> None:
        with self._connection() as connection:
            connection.execute(_ledger.delete().where(self._rows(keys)))

    def settle(self) -> None:
        """Rows stay, as a record, until the thread is deleted."""

    def delete_all(self) -> None:
        with self._connection() as connection:
            connection.execute(_ledger.delete().where(_ledger.c.thread_id == self._thread_id))
            self._lock.erase()

    @contextmanager
    def _connection(self) -> Iterator[sql.Connection]:
        with self._guard, self._database.in_use():
            connect = self._lock.connection if self._holding else self._database.engine.connect
            with connect() as connection:
                yield connection

    def _rows(self, keys: Collection[str]) -> sql.ColumnElement[bool]:
        return (_ledger.c.thread_id == self._thread_id) & _ledger.c.key.in_(keys)

    def _insert(self, rows: Sequence[Row]) -> sql.Executable:
        return _ledger.insert().values([self._columns(row) for row in rows])

    def _update(self, row: Row) -> sql.Executable:
        return _ledger.update().where(self._rows([row.key])).values(self._columns(row))

    def _columns(self, row: Row) -> dict[str, Any]:
        return {**row._asdict(), "thread_id": self._thread_id, "updated_at": datetime.now(UTC)}
