"""A ledger for many hosts.

A thread's lock is a row that names its worker. A worker shows that it lives by one advisory lock,
held in an open transaction, which a transaction pooler also keeps on one session.
"""

import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql
from sqlalchemy.exc import SQLAlchemyError

from agentkit._errors import AgentConfigError, AgentKitError, missing_extra
from agentkit._ledger._database import Database
from agentkit._ledger._hold import TRUSTED_SECONDS, Hold, digest, new_number
from agentkit._ledger._schema import holds
from agentkit._ledger._store import BAD_URL

_MAX_CONNECTIONS = 8
# Without these, a host that vanishes would hang a run or keep its threads for two hours.
_CLIENT = {"connect_timeout": "10", "tcp_user_timeout": "30000", "application_name": "agentkit"}
_SESSION = """
    SELECT set_config(name, value, true) FROM pg_settings JOIN (VALUES
        ('tcp_keepalives_idle', '15'), ('tcp_keepalives_interval', '5'),
        ('tcp_keepalives_count', '3'), ('idle_in_transaction_session_timeout', '0'),
        ('transaction_timeout', '0')
    ) AS wanted (name, value) USING (name)
"""
# A lock that can be shared has no holder.
_IS_FREE = "pg_try_advisory_xact_lock_shared"
_TAKE = sql.text(f"""
    WITH me AS (SELECT NOT {_IS_FREE}(:hold_worker) AS lives), taken AS (
        INSERT INTO agentkit_holds AS held (thread, worker, token)
        SELECT :hold_thread, :hold_worker, :hold_token FROM me WHERE lives AND {_IS_FREE}(:schema_1)
        ON CONFLICT (thread) DO UPDATE SET worker = excluded.worker, token = excluded.token
        WHERE :force OR {_IS_FREE}(held.worker)
        RETURNING xmax::text <> '0' AS displaced
    )
    SELECT lives, (SELECT displaced FROM taken) FROM me
""")
_LET_GO = sql.text("DELETE FROM agentkit_holds WHERE thread = :hold_thread AND token = :hold_token")
_STILL_HELD = sql.text(f"""
    SELECT array_agg(token) FROM agentkit_holds
    WHERE worker = :worker AND (SELECT NOT {_IS_FREE}(:worker))
""")


class Postgres(Database):
    fence = (
        ~sql.Function(
            _IS_FREE, sql.bindparam("hold_worker", type_=sql.BigInteger), type_=sql.Boolean
        )
        & sql.select(holds.c.token)
        .where(
            holds.c.thread == sql.bindparam("hold_thread"),
            holds.c.token == sql.bindparam("hold_token"),
        )
        .with_for_update(read=True)
        .exists()
    )
    # A worker that froze inside a transaction would keep its rows from everyone.
    begin = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '15s'"

    def __init__(self, url: str) -> None:
        options: dict[str, Any] = _CLIENT | _read_options(url)
        from agentkit._ledger._psycopg import Connection  # an extra, now known to be there

        super().__init__(
            "postgresql+psycopg://",
            f"postgresql://{options.get('host', '')}/{options.get('dbname', '')}",
            # Not every pooler keeps prepared statements.
            creator=lambda: Connection.connect(prepare_threshold=None, **options),
            pool_size=_MAX_CONNECTIONS,
            max_overflow=0,
        )
        self._sockets: WeakSet[Any] = WeakSet()
        sql.event.listen(self.engine, "connect", lambda opened, _: self._sockets.add(opened))
        sql.event.listen(self.engine, "checkout", lambda connection, *_: connection.check())
        self._guard = threading.Lock()
        self._presence: _Presence | None = None

    def hold(self, thread_id: str) -> Hold:
        return _RowHold(self, thread_id)

    def insert(self, table: sql.Table) -> Any:
        return postgresql.insert(table)

    @contextmanager
    def setting_up(self) -> Iterator[sql.Connection]:
        engine = self.engine.execution_options(isolation_level="READ COMMITTED")
        with engine.begin() as connection:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_lock_number('set-up')})")
            # While a change of a table waits, as for a backup, so does every worker that uses it.
            connection.exec_driver_sql("SET LOCAL lock_timeout = '5s'")
            yield connection

    def after_fork(self) -> None:
        # A child that kept the parent's sockets would keep its threads after it is killed.
        for connection in (each for each in self._sockets if not each.closed):
            with socket.socket() as unconnected:
                os.dup2(unconnected.fileno(), connection.fileno())
        self._guard, self._presence = threading.Lock(), None
        super().after_fork()

    def join(self) -> "_Presence":
        with self._guard:
            if self._presence is None or self._presence.is_retired:
                self._presence = _Presence(self.engine)
            self._presence.holders += 1
            return self._presence

    def leave(self, presence: "_Presence") -> None:
        with self._guard:
            presence.holders -= 1
            if is_last := not presence.holders:
                presence.is_retired = True
        if is_last:
            presence.end()


class _Presence:
    """This worker's sign of life, for as long as it holds any thread."""

    def __init__(self, engine: sql.Engine) -> None:
        self.number, self.holders, self.is_retired = new_number(), 0, False
        self._engine, self._guard = engine, threading.Lock()
        self.seen: tuple[float, set[int]] = 0.0, set()
        """When it last looked, and the tokens that it then held."""
        self._connection = engine.connect()
        try:
            # At this level it keeps no snapshot, so it holds up neither VACUUM nor a new index.
            begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
            lock = f"SELECT pg_advisory_xact_lock({self.number})"
            self._connection.exec_driver_sql(f"{begin}; {_SESSION}; {lock}")
        except BaseException:
            self.end()
            raise

    def end(self) -> None:
        try:
            self._connection.exec_driver_sql("ROLLBACK")
        except SQLAlchemyError:
            self._connection.invalidate()
        finally:
            self._connection.close()

    def last_held(self, token: int, since: float) -> float | None:
        """One query answers all who asked before it began, however long they have queued."""
        with self._guard:
            if self.seen[0] < since:
                started = time.monotonic()
                with self._engine.connect() as connection:
                    tokens = connection.scalar(_STILL_HELD, {"worker": self.number})
                self.seen = started, set(tokens or ())
            return self.seen[0] if token in self.seen[1] else None


class _RowHold(Hold):
    def __init__(self, database: Postgres, thread_id: str) -> None:
        super().__init__(database, thread_id)
        self._postgres, self._thread_id = database, thread_id
        self._presence: _Presence | None = None
        self._taken_at = 0.0

    def _take(self, force: bool) -> tuple[bool, bool]:
        # Workers of schema 1 hold a lock for each thread.
        more = {"force": force, "schema_1": _lock_number(f"thread:{self._thread_id}")}
        for _ in range(2):  # the first try finds out if the database has dropped our presence
            presence = self._presence = self._postgres.join()
            self._fence |= {"hold_worker": presence.number, "hold_token": new_number()}
            lives, displaced = False, None
            try:
                with self._database.engine.connect() as connection:
                    lives, displaced = connection.execute(_TAKE, self._fence | more).one()
            finally:
                presence.is_retired |= not lives
                if displaced is None:
                    self._postgres.leave(presence)
            if lives:
                self._taken_at = time.monotonic()
                return displaced is not None, bool(displaced)
        raise AgentKitError(
            f"The ledger at {self._database.label} does not keep a transaction's lock, so no "
            "thread was run. Connect to PostgreSQL directly, or through PgBouncer."
        )

    def _let_go(self) -> None:
        assert self._presence is not None
        try:
            with self._database.engine.connect() as connection:
                connection.execute(_LET_GO, self._fence)
        except SQLAlchemyError:
            self._presence.is_retired = True  # the row counts for nothing once that has ended
        finally:
            self._postgres.leave(self._presence)

    @property
    def is_sure(self) -> bool:
        """Another thread's look will do, and spares an async run the hop to a thread."""
        if self._presence and self._confirmed_at:  # which `lose` clears
            looked_at, tokens = self._presence.seen
            if self._fence["hold_token"] in tokens:
                self._confirmed_at = max(self._confirmed_at, looked_at)
        return super().is_sure

    def _look(self, asked_at: float) -> float | None:
        assert self._presence is not None
        since = max(self._taken_at, asked_at - TRUSTED_SECONDS)
        return self._presence.last_held(self._fence["hold_token"], since)


def _lock_number(name: str) -> int:
    return int.from_bytes(digest(name)[:8], signed=True)


def _read_options(url: str) -> dict[str, Any]:
    try:
        from psycopg import Error
        from psycopg.conninfo import conninfo_to_dict
    except ImportError as error:
        raise missing_extra("A PostgreSQL ledger", "postgres") from error
    options = None
    with suppress(Error):  # whose text may repeat the password
        options = conninfo_to_dict(re.sub(r"^postgres\w*(\+\w+)?:", "postgresql:", url))
    if options is None or not re.fullmatch(r"[\d,]*", str(options.get("port", ""))):
        raise AgentConfigError(BAD_URL)
    if re.search(r"[^,]@", str(options.get("host", ""))):
        raise AgentConfigError("Write an '@' in the ledger's password as %40.")
    return dict(options)
