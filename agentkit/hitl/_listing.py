"""List an agent's threads from the ledger's index, without reading any of them."""

from datetime import datetime
from typing import Any

from agentkit._ledger import Ledger, sql
from agentkit._ledger.record import timestamp
from agentkit._ledger.store import database_of
from agentkit._options import require, require_page
from agentkit._steps import on_a_thread
from agentkit._upstream import Graph
from agentkit.hitl._conversation import checked_name, ledger_of
from agentkit.hitl._types import ThreadSummary


def list_threads(
    agent: Graph,
    *,
    ledger: Ledger | None = None,
    user: str | None = None,
    tenant: str | None = None,
    idle_since: datetime | None = None,
    after: ThreadSummary | None = None,
    limit: int = 100,
) -> list[ThreadSummary]:
    """The threads that a `Conversation` or the route has run, newest first.

    Args:
        agent: Threads are listed under its `name`.
        ledger: The ledger that their `Conversation`s were given, if any.
        user: Only this user's. With no `tenant`, only those that have none.
        tenant: Only this tenant's.
        idle_since: Only those unchanged since then. With no zone, it is local time.
        after: The last one of the previous page.
        limit: The size of a page, up to 1,000.

    Example:
        ```python
        for thread in list_threads(agent, tenant="acme", user="li"):
            print(thread.id, thread.updated_at, thread.waiting)
        ```
    """
    database = database_of(ledger_of(agent, ledger), agent.checkpointer)
    require(isinstance(idle_since, datetime | None), "idle_since", "a datetime")
    require_page(after, ThreadSummary, limit)
    edge = (timestamp(idle_since) if idle_since else "9999", "")
    time, thread_id = min(edge, (timestamp(after.updated_at), after.id)) if after else edge
    whose = {"user": checked_name(user, "user"), "tenant": checked_name(tenant, "tenant") or ""}
    statement = sql.THREADS_OF_USER if user else sql.THREADS_OF_TENANT if tenant else sql.THREADS
    rows = database.read(
        statement, agent=agent.get_name(), time=time, id=thread_id, limit=limit, **whose
    )
    return [
        ThreadSummary(
            id=row.thread_id,
            user=row.owner,
            tenant=row.tenant,
            updated_at=datetime.fromisoformat(row.updated_at),
            waiting=bool(row.waiting),
        )
        for row in rows
    ]


async def alist_threads(agent: Graph, **options: Any) -> list[ThreadSummary]:
    """`list_threads`, for async code.

    Args:
        agent: Threads are listed under its `name`.
        **options: Those of `list_threads`.

    Example:
        ```python
        threads = await alist_threads(agent, user="li")
        ```
    """
    return await on_a_thread(lambda: list_threads(agent, **options))
