"""How often a turn reads its thread, and how much of it."""

from collections import Counter

import pytest
from langchain.agents.middleware import SummarizationMiddleware
from langgraph.checkpoint.memory import InMemorySaver

from agentkit import CompactState, Conversation
from agentkit.middlewares import AuditMiddleware
from agentkit.testing import ScriptedModel
from tests.support import build, on_thread


class CountingSaver(InMemorySaver):
    """Its async methods call these."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def get_tuple(self, config):
        self.counts["checkpoints"] += 1
        return super().get_tuple(config)

    def get_delta_channel_history(self, *, config, channels):
        found = super().get_delta_channel_history(config=config, channels=channels)
        self.counts["histories"] += 1
        self.counts["writes"] += sum(len(each["writes"]) for each in found.values())
        return found


def agent_with(*middleware, schema=CompactState):
    model = ScriptedModel(["好。"], repeat=True)
    return build(model, *middleware, checkpointer=CountingSaver(), state_schema=schema)


@pytest.mark.parametrize(("schema", "histories"), [(None, 0), (CompactState, 1)])
def test_a_turn_reads_its_thread_once(talk, schema, histories):
    agent = agent_with(AuditMiddleware(), schema=schema)
    chat, counts = talk(agent), agent.checkpointer.counts
    chat.send("一")
    assert counts["checkpoints"] == 1  # though it finds nothing
    counts.clear()
    assert len(chat.send("二").state["messages"]) == 4
    assert (counts["checkpoints"], counts["histories"]) == (1, histories)


def test_a_turn_sees_what_was_written_since_the_last(talk):
    chat = talk(agent := agent_with())
    chat.send("一")
    agent.invoke({"messages": "二"}, on_thread())
    assert [m.text for m in chat.send("三").state["messages"][::2]] == ["一", "二", "三"]


def test_a_summarized_thread_with_a_bounded_trail_replays_few_writes():
    summary = SummarizationMiddleware(
        ScriptedModel(["摘要"], repeat=True), trigger=("messages", 10), keep=("messages", 4)
    )
    agent = agent_with(AuditMiddleware(keep=5), summary)
    chat, counts = Conversation(agent, "t"), agent.checkpointer.counts
    for turn in range(40):
        counts.clear()
        chat.send("你好")
        assert turn < 10 or counts["writes"] <= 32
