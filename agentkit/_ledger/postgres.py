"""A ledger for many hosts.

A worker shows that it lives by one advisory lock, held in an open transaction, which a transaction
pooler also keeps on one session.
"""

import os
import socket
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet, proxy

import psycopg
import sqlalchemy
from sqlalchemy.exc import DisconnectionError, SQLAlchemyError

from agentkit._ledger.database import Database

ANSWER_SECONDS = 20.0
_FRESH_SECONDS = 1.0
_MAX_CONNECTIONS = 8
# Without these, a host that vanishes would hang a run or keep its threads for two hours.
_CLIENT = {"connect_timeout": "10", "tcp_user_timeout": "30000", "application_name": "agentkit"}
# At this level it keeps no snapshot, so it holds up neither VACUUM nor a new index.
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_STAY_ALIVE = """
    SELECT set_config(name, value, true) FROM pg_settings JOIN (VALUES
        ('tcp_keepalives_idle', '15'), ('tcp_keepalives_interval', '5'),
        ('tcp_keepalives_count', '3'), ('idle_in_transaction_session_timeout', '0'),
        ('transaction_timeout', '0')
    ) AS wanted (name, value) USING (name);
    SELECT pg_advisory_xact_lock({})"""


class Postgres(Database):
    # A worker that froze inside a transaction would keep its rows from everyone.
    begin = f"{_BEGIN}; SET LOCAL idle_in_transaction_session_timeout = '15s'"
    is_gone = "pg_try_advisory_xact_lock_shared"  # a lock that can be shared has no holder

    def __init__(self, given: dict[str, Any]) -> None:
        # Or SQL_ASCII gives bytes.
        options: dict[str, Any] = _CLIENT | given | {"client_encoding": "utf8"}
        sockets: WeakSet[_Connection] = WeakSet()
        owner = proxy(self)  # or a ledger that is dropped would keep its connections

        def connect() -> _Connection:
            # Not every pooler keeps prepared statements.
            sockets.add(connection := _Connection.connect(prepare_threshold=None, **options))
            # A stricter level fails statements for others' rows. No pooler keeps a session's own.
            level = connection.execute("SHOW transaction_isolation").fetchall()
            connection.rollback()
            owner.needs_a_transaction = level != [("read committed",)]
            return connection

        label = f"postgresql://{options.get('host', '')}/{options.get('dbname', '')}"
        size = {"pool_size": _MAX_CONNECTIONS, "max_overflow": 0}
        super().__init__("postgresql+psycopg", label, connect, **size)
        sqlalchemy.event.listen(self.engine, "checkout", lambda connection, *_: connection.check())
        self._sockets = sockets

    @contextmanager
    def alive_as(self, worker: int) -> Iterator[None]:
        with self.engine.connect() as connection:
            try:
                connection.exec_driver_sql(f"{_BEGIN}; {_STAY_ALIVE.format(worker)}")
                yield
            finally:
                try:
                    connection.exec_driver_sql("ROLLBACK")
                except SQLAlchemyError:
                    connection.invalidate()

    def after_fork(self) -> None:
        # A child that kept the parent's sockets would keep its threads after it is killed.
        for connection in (each for each in self._sockets if not each.closed):
            with socket.socket() as unconnected:
                os.dup2(unconnected.fileno(), connection.fileno())
        super().after_fork()


class _Connection(psycopg.Connection[Any]):
    """It never waits for ever, and is cheap to check."""

    _answered_at = -_FRESH_SECONDS

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._in_time(gen), *args, **kwargs)

    def _in_time(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """No setting of the server can end the wait for a pooler that has no session to give."""
        deadline, wanted = time.monotonic() + ANSWER_SECONDS, None
        try:
            wanted = next(steps)
            while (ready := (yield wanted)) or time.monotonic() < deadline:
                wanted = steps.send(ready)
        except StopIteration as done:
            if wanted:  # or nothing was sent
                self._answered_at = time.monotonic()
            return done.value
        self.close()
        raise psycopg.OperationalError(
            f"no answer in {ANSWER_SECONDS:g} seconds (a pooler needs more server connections "
            "than there are workers)"
        )

    def check(self) -> None:
        """A busy connection is spared the round trip: a server that hung up shows in its socket."""
        try:
            if time.monotonic() - self._answered_at < _FRESH_SECONDS:
                self.pgconn.consume_input()  # the server's last words
                self.pgconn.consume_input()  # and the end of the stream
            else:
                self.execute(";")
        except psycopg.Error as error:
            raise DisconnectionError(str(error)) from error
