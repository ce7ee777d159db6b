"""The messages that summaries have replaced, which the user should still be able to read."""

from typing import Any

from langchain_core.messages import BaseMessage

from agentkit._steps import Steps, Wait, blocking
from agentkit._upstream import is_a_summary
from agentkit.hitl._thread import thread_config
from agentkit.hitl._view import GraphState, ThreadView

_PAGE = 16


def summarized_messages(view: ThreadView) -> Steps[list[BaseMessage]]:
    """Oldest first, for the holder of the thread. Each summary's are looked for only once."""
    earlier: list[BaseMessage] = []
    if (summary := _summary_in(view.top.messages)) is None:
        return earlier
    kept = yield blocking(view.store.summarized)
    state, seen = view.top, set()
    while summary and summary not in seen:
        seen.add(summary)
        if (replaced := kept.get(summary)) is None:
            replaced, state = yield from _replaced_by(summary, state)
            yield blocking(view.store.keep_summarized, summary, replaced)
        earlier[:0] = replaced
        summary = _summary_in(replaced)
    return earlier


def _summary_in(messages: list[BaseMessage]) -> str | None:
    return next((message.id for message in messages if is_a_summary(message)), None)


def _replaced_by(summary: str, state: GraphState) -> Steps[tuple[list[BaseMessage], GraphState]]:
    """Goes back from `state` to the last checkpoint before the summary, and returns that too."""
    while page := (yield _page_before(state)):
        for older in (GraphState(state.graph, snapshot) for snapshot in page):
            remaining = {message.id for message in state.messages}
            if summary in remaining and all(m.id != summary for m in older.messages):
                return [m for m in older.messages if m.id not in remaining], older
            state = older
    return [], state  # the history has been pruned


def _page_before(state: GraphState) -> Wait:
    graph, before = state.graph, state.snapshot.config
    config = thread_config(before["configurable"]["thread_id"], checkpoint_ns="")

    async def aread() -> list[Any]:
        return [each async for each in graph.aget_state_history(config, before=before, limit=_PAGE)]

    return Wait(lambda: list(graph.get_state_history(config, before=before, limit=_PAGE)), aread)
