"""The store that makes a pause safe: a row for each thread, and one for each call."""

import asyncio

from agentkit._errors import ThreadBusyError
from agentkit._ledger.store import ThreadStore
from agentkit._options import require


class Ledger:
    """Lets one caller at a time run a thread, and records each call's questions and outcome.

    Beside the memory, SQLite and PostgreSQL checkpointers one is found by itself, in the same
    database. Make your own for another checkpointer, or to keep it elsewhere. It connects, and
    creates or upgrades its tables, on first use.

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
        from agentkit._ledger.opening import database_at  # SQLAlchemy is slow to import

        self._database = database_at(url)

    def __repr__(self) -> str:
        return f"Ledger({self._database.label!r})"

    def delete_thread(self, thread_id: str) -> None:
        """Delete the rows of `thread_id`. `Conversation.delete` erases its checkpoints too.

        Raises:
            ThreadBusyError: The thread is running.
        """
        store = ThreadStore(self, None, str(thread_id))
        try:
            if not store.try_lock():
                raise ThreadBusyError(f"Thread {thread_id!r} is running. Delete it afterwards.")
            store.erase()
        finally:
            store.release()

    async def adelete_thread(self, thread_id: str) -> None:
        """The async twin of `delete_thread`."""
        await asyncio.to_thread(self.delete_thread, thread_id)

    def close(self) -> None:
        """Close idle connections. The ledger opens new ones if it is used again."""
        self._database.engine.dispose()


def checked_ledger(given: Ledger | None) -> Ledger | None:
    require(isinstance(given, Ledger | None), "ledger", 'a Ledger("sqlite:///ledger.db")')
    return given
