"""Keep one call's error from cutting off an approved call that runs beside it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from langgraph.errors import GraphBubbleUp

from ._call_record import CallRecord

_POLL_SECONDS = 0.02  # a sub-agent's calls may be on another event loop


@asynccontextmanager
async def sparing_approved_calls(record: CallRecord, *, reviewed: bool) -> AsyncIterator[None]:
    """At an error, LangGraph cancels an async step's other calls. A sync step lets them end."""
    under_way = record.journal.reviews_under_way if record.journal else set()
    namespace = f"{record.execution.thread_id}|{record.execution.checkpoint_ns}"
    if reviewed:
        under_way.add(namespace)
    try:
        yield
    except GraphBubbleUp:
        raise
    except Exception:
        under_way.discard(namespace)  # or two failed calls would wait for each other
        graph = namespace[: namespace.rfind("|") + 1]  # leaves out the calls that we run inside
        while any(other.startswith(graph) for other in tuple(under_way)):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        raise
    finally:
        under_way.discard(namespace)
