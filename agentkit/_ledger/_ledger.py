"""The store that makes a pause safe across processes."""

import asyncio
from typing import TYPE_CHECKING

from agentkit._errors import ThreadBusyError
from agentkit._ledger._store import Index

if TYPE_CHECKING:
    from agentkit._ledger._sql_store import SqlStore


class Ledger:
    """Lets one caller at a time run a thread, and records answers and approved calls.

    Make one for each process and pass it to every `Conversation`. It connects, and creates or
    upgrades its tables, on first use.

    Args:
        url: `sqlite:///path` for one machine, or for many any URL or connection string
            that psycopg reads, such as `postgresql://user:password@host/db` (extra: `postgres`).

    Example:
        ```python
        ledger = Ledger("sqlite:///ledger.db")
        chat = Conversation(agent, "thread-1", ledger=ledger)
        ```
    """

    def __init__(self, url: str) -> None:
        from agentkit._ledger._urls import open_database  # SQLAlchemy is slow to import

        self._database = open_database(url)

    def __repr__(self) -> str:
        return f"Ledger({self._database.label!r})"

    def delete_thread(self, thread_id: str) -> None:
        """Delete the rows of `thread_id`. `Conversation.delete` erases its checkpoints too.

        Raises:
            ThreadBusyError: The thread is running.
        """
        store = store_in(self, str(thread_id))
        try:
            if not store.lock.try_acquire():
                raise ThreadBusyError(f"Thread {thread_id!r} is running. Delete it afterwards.")
            store.delete_all()
        finally:
            store.lock.release()

    async def adelete_thread(self, thread_id: str) -> None:
        """The async twin of `delete_thread`."""
        await asyncio.to_thread(self.delete_thread, thread_id)

    def close(self) -> None:
        """Close idle connections. The ledger opens new ones if it is used again."""
        self._database.engine.dispose()


def store_in(ledger: Ledger, thread_id: str) -> "SqlStore":
    from agentkit._ledger._sql_store import SqlStore

    return SqlStore(ledger._database, thread_id)


def index_in(ledger: Ledger, agent: str) -> Index:
    from agentkit._ledger._index import SqlIndex

    return SqlIndex(ledger._database, agent)
