"""The messages that summaries have replaced, which the user should still be able to read."""

from functools import partial

from langchain_core.messages import BaseMessage

from agentkit._steps import Steps, Wait, either
from agentkit._upstream import Graph, is_a_summary
from agentkit.hitl._question import Level
from agentkit.hitl._reader import thread_config
from agentkit.hitl._thread import Thread
from agentkit.hitl._view import ThreadView

_PAGE = 16


def summarized_messages(thread: Thread, view: ThreadView) -> Steps[list[BaseMessage]]:
    """Oldest first, for the holder of the thread. Each summary's are looked for only once."""
    earlier: list[BaseMessage] = []
    if (summary := _summary_in(view.top.messages)) is None:
        return earlier
    kept = yield Wait(thread.records.summarized)
    level, seen = view.top, set()
    while summary and summary not in seen:
        seen.add(summary)
        if (replaced := kept.get(summary)) is None:
            replaced, level = yield from _replaced_by(summary, level, thread.id)
            yield Wait(partial(thread.records.keep_summarized, summary, replaced))
        earlier[:0] = replaced
        summary = _summary_in(replaced)
    return earlier


def _summary_in(messages: list[BaseMessage]) -> str | None:
    return next((message.id for message in messages if is_a_summary(message)), None)


def _replaced_by(
    summary: str, level: Level, thread_id: str
) -> Steps[tuple[list[BaseMessage], Level]]:
    """Goes back from `level` to the last checkpoint before the summary, and returns that too."""
    while page := (yield _page_before(level, thread_id)):
        for older in page:
            remaining = {message.id for message in level.messages}
            if summary in remaining and all(m.id != summary for m in older.messages):
                return [m for m in older.messages if m.id not in remaining], older
            level = older
    return [], level  # the history has been pruned


def _page_before(level: Level, thread_id: str) -> Wait:
    graph: Graph = level.graph
    config, before = thread_config(thread_id, checkpoint_ns=""), level.snapshot.config

    def read() -> list[Level]:
        return [
            Level(graph, s) for s in graph.get_state_history(config, before=before, limit=_PAGE)
        ]

    async def aread() -> list[Level]:
        history = graph.aget_state_history(config, before=before, limit=_PAGE)
        return [Level(graph, snapshot) async for snapshot in history]

    return either(read, aread)
