"""Real checkpointers and ledgers, on SQLite and PostgreSQL."""

import asyncio
import os
import sys
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass
from uuid import uuid4

import psycopg
import sqlalchemy
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from agentkit import Ledger
from tests.support import Chat, Plain, missing


@contextmanager
def new_postgres_database(options=""):
    server = os.environ.get("AGENTKIT_TEST_POSTGRES")
    if not server:
        missing("needs PostgreSQL: set AGENTKIT_TEST_POSTGRES to its URL")
    name = f"agentkit_{uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} {options}")
        try:
            yield sqlalchemy.make_url(server).set(database=name).render_as_string(False)
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@dataclass(frozen=True)
class Store:
    """Where threads are kept. It can be sent to another process."""

    checkpoints: str
    ledger: str

    @contextmanager
    def open(self, mode="invoke"):
        """Connect afresh, as a new process would."""
        on_postgres = self.checkpoints.startswith("postgresql")
        with ExitStack() as stack:
            ledger, wait = Ledger(self.ledger), None
            stack.callback(ledger.close)
            if mode.startswith("a"):
                # psycopg cannot use the default event loop of Windows.
                factory = asyncio.SelectorEventLoop if sys.platform == "win32" else None
                wait = stack.enter_context(asyncio.Runner(loop_factory=factory)).run
                closing = AsyncExitStack()
                stack.callback(lambda: wait(closing.aclose()))
                kind = AsyncPostgresSaver if on_postgres else AsyncSqliteSaver
                saver = wait(closing.enter_async_context(kind.from_conn_string(self.checkpoints)))
            else:
                kind = PostgresSaver if on_postgres else SqliteSaver
                saver = stack.enter_context(kind.from_conn_string(self.checkpoints))
            yield Connection(mode, saver, ledger, wait)


@dataclass
class Connection:
    mode: str
    saver: object
    ledger: Ledger
    wait: object

    def chat(self, agent, thread_id):
        return Chat(self.mode, agent, thread_id, wait=self.wait, ledger=self.ledger)

    def plain(self, agent, thread_id):
        return Plain(self.mode, agent, thread_id, wait=self.wait)
