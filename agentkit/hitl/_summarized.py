"""The messages that summaries have replaced, which the user should still be able to read."""

from langchain_core.messages import BaseMessage

from agentkit._steps import Steps, Wait, blocking, either
from agentkit._upstream import Graph, is_a_summary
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
            replaced, state = yield from _replaced_by(summary, state, view.store.thread_id)
            yield blocking(view.store.keep_summarized, summary, replaced)
        earlier[:0] = replaced
        summary = _summary_in(replaced)
    return earlier


def _summary_in(messages: list[BaseMessage]) -> str | None:
    return next((message.id for message in messages if is_a_summary(message)), None)


def _replaced_by(
    summary: str, state: GraphState, thread_id: str
) -> Steps[tuple[list[BaseMessage], GraphState]]:
    """Goes back from `state` to the last checkpoint before the summary, and returns that too."""
    while page := (yield _page_before(state, thread_id)):
        for older in page:
            remaining = {message.id for message in state.messages}
            if summary in remaining and all(m.id != summary for m in older.messages):
                return [m for m in older.messages if m.id not in remaining], older
            state = older
    return [], state  # the history has been pruned


def _page_before(state: GraphState, thread_id: str) -> Wait:
    graph: Graph = state.graph
    config, before = thread_config(thread_id, checkpoint_ns=""), state.snapshot.config

    def read() -> list[GraphState]:
        history = graph.get_state_history(config, before=before, limit=_PAGE)
        return [GraphState(graph, snapshot) for snapshot in history]

    async def aread() -> list[GraphState]:
        history = graph.aget_state_history(config, before=before, limit=_PAGE)
        return [GraphState(graph, snapshot) async for snapshot in history]

    return either(read, aread)
