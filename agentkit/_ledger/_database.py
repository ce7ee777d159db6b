"""What SQLite and PostgreSQL each provide."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import sqlalchemy as sql
from sqlalchemy.exc import SQLAlchemyError

from agentkit._errors import AgentKitError
from agentkit._ledger._schema import ledger, migrate, questions, runs

if TYPE_CHECKING:
    from agentkit._ledger._hold import Hold

_databases: WeakSet["Database"] = WeakSet()


class Database:
    fence: Any
    """A condition that is true only for the holder of a thread. `Hold.fence` fills it in."""
    begin = "BEGIN"

    def __init__(self, url: str | sql.URL, label: str, **options: Any) -> None:
        # Rows hold users' data, which no error may quote.
        self.engine = sql.create_engine(
            url, isolation_level="AUTOCOMMIT", hide_parameters=True, **options
        )
        self.label = label
        self._ready = False
        _databases.add(self)

    def hold(self, thread_id: str) -> "Hold":
        raise NotImplementedError

    def setting_up(self) -> AbstractContextManager[sql.Connection]:
        """A connection, while no other process is setting up."""
        raise NotImplementedError

    def insert(self, table: sql.Table) -> Any:
        """The dialect's own INSERT, which has ON CONFLICT."""
        raise NotImplementedError

    @cached_property
    def fenced_inserts(self) -> dict[tuple[sql.Table, bool], Any]:
        """By table, and by whether a row that is already there is left in peace."""
        statements: dict[tuple[sql.Table, bool], Any] = {}
        for table in (ledger, questions, runs):
            values = sql.select(*(sql.bindparam(c.name, type_=c.type) for c in table.columns))
            insert = self.insert(table).from_select(table.columns, values.where(self.fence))
            insert = insert.execution_options(preserve_rowcount=True)
            statements |= {(table, False): insert, (table, True): insert.on_conflict_do_nothing()}
        return statements

    def fenced_insert_of(self, rows: Sequence[dict[str, Any]]) -> sql.Insert:
        """Several ledger rows in one statement, so that a kill finds no transaction open."""
        each = ([sql.literal(row[c.name], c.type).label(c.name) for c in ledger.c] for row in rows)
        given = sql.union_all(*(sql.select(*values) for values in each)).subquery()
        insert = ledger.insert().from_select(list(ledger.c), sql.select(given).where(self.fence))
        return insert.execution_options(preserve_rowcount=True)

    @cached_property
    def fenced_unmark(self) -> sql.Delete:
        return runs.delete().where(runs.c.thread_id == sql.bindparam("thread_id"), self.fence)

    def after_fork(self) -> None:
        self.engine.dispose(close=False)

    @contextmanager
    def connection(self, *, atomic: bool = False) -> Iterator[sql.Connection]:
        """Each statement commits by itself, unless `atomic`."""
        with self.in_use(), self.engine.connect() as connection:
            if not atomic:
                yield connection
                return
            connection.exec_driver_sql(self.begin)
            try:
                yield connection
                connection.exec_driver_sql("COMMIT")
            except BaseException:
                connection.invalidate()
                raise

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Set up the tables if need be, and report a fault as agentkit's."""
        try:
            if not self._ready:
                with self.setting_up() as connection:
                    migrate(connection, self.label)
                self._ready = True
            yield
        except (SQLAlchemyError, OSError) as error:
            cause = str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
            raise AgentKitError(
                f"The ledger at {self.label} failed: {cause}. Once it works again, call recover()."
            ) from error


def _leave_connections_to_the_parent() -> None:
    for database in _databases:
        database.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_connections_to_the_parent)
