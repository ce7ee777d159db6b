"""The store that makes a pause safe across processes."""

import asyncio

from agentkit.hitl._lease import Lease
from agentkit.middlewares._errors import ThreadBusyError


class Ledger:
    """Lets one caller at a time run a thread, and records answers and approved calls.

    Make one for each process and pass it to every `Conversation`. It connects, and creates its
    two tables, on first use.

    Args:
        url: `sqlite:///path` for one machine, or `postgresql://user:password@host/database` for
            many (extra: `postgres`).

    Example:
        ```python
        ledger = Ledger("sqlite:///ledger.db")
        chat = Conversation(agent, "thread-1", ledger=ledger)
        ```
    """

    def __init__(self, url: str) -> None:
        from agentkit.hitl._databases import open_database  # SQLAlchemy is slow to import

        self._database = open_database(url)

    def __repr__(self) -> str:
        return f"Ledger({self._database.label!r})"

    def delete_thread(self, thread_id: str) -> None:
        """Delete a thread's rows. Delete its checkpoints first: these rows guard its open calls.

        Raises:
            ThreadBusyError: The thread is running.
        """
        lease = self._database.lease(str(thread_id))
        try:
            if not lease.try_acquire():
                raise ThreadBusyError(f"Thread {thread_id!r} is running. Delete it afterwards.")
            lease.delete_all()
        finally:
            lease.release()

    async def adelete_thread(self, thread_id: str) -> None:
        """The async twin of `delete_thread`."""
        await asyncio.to_thread(self.delete_thread, thread_id)

    def close(self) -> None:
        """Close idle connections. The ledger opens new ones if it is used again."""
        self._database.engine.dispose()

    def _lease(self, thread_id: str) -> Lease:
        return self._database.lease(thread_id)
