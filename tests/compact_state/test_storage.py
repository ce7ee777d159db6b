"""What CompactState and the pack store, and moving a thread between the two kinds of state."""

import operator
import sqlite3
from contextlib import closing
from typing import Annotated, NotRequired

import langchain.agents
import pytest
from langchain.agents.middleware import AgentState
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.checkpoint.postgres import ShallowPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Overwrite

import agentkit
import agentkit.middlewares as pack
from agentkit import AgentConfigError, CompactState, create_middleware
from agentkit.testing import ScriptedModel, tool_call
from tests.stores import new_postgres_database
from tests.support import LOCATE, build, entries, get_weather, on_thread, payments


def weather_model():
    return ScriptedModel([tool_call("get_weather", city="北京"), "晴。"], repeat=True)


def main_three():
    return pack.AuditMiddleware(), pack.ApprovalMiddleware("pay"), pack.ClientToolMiddleware()


@pytest.fixture
def database():
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        yield connection


def test_no_list_of_the_pack_makes_later_checkpoints_larger(database):
    agent = build(
        weather_model(),
        pack.AuditMiddleware(track=["hook_count"]),
        pack.HookTraceMiddleware("trace"),
        pack.TokenBudgetMiddleware(per_run=10**6),
        pack.PIIRedactionMiddleware(),
        pack.ClientToolMiddleware(),
        tools=[get_weather],
        checkpointer=SqliteSaver(database),
        state_schema=CompactState,
    )

    def typical_checkpoint_after(turns):
        for turn in range(turns):
            said = {"messages": f"我的电话是139123456{turn:02}", "client_tools": [LOCATE]}
            state = agent.invoke(said, on_thread())
        assert len(state["hook_trace"]) > 5 * turns < len(state["audit"])
        latest = "SELECT length(checkpoint) FROM checkpoints ORDER BY checkpoint_id DESC LIMIT 9"
        return sorted(database.execute(latest))[4][0]

    assert typical_checkpoint_after(2) == pytest.approx(typical_checkpoint_after(12), rel=0.05)


def test_snapshots_grow_rarer_so_that_their_total_size_is_linear(database, monkeypatch):
    monkeypatch.setattr("agentkit._compact_state._FEWEST_UPDATES_PER_SNAPSHOT", 4)
    model = ScriptedModel(["长" * 2_000], repeat=True)
    agent = build(model, checkpointer=SqliteSaver(database), state_schema=CompactState)

    def size_after(turns):
        for _ in range(turns):
            agent.invoke({"messages": "再说"}, on_thread())
        return database.execute("SELECT sum(length(checkpoint)) FROM checkpoints").fetchone()[0]

    assert size_after(15) * 6 > size_after(45)  # four times the turns; quadratic would be 16


@pytest.mark.parametrize("schema", [None, CompactState])
def test_the_main_three_add_no_checkpoint(schema):
    def checkpoints(*middleware, **options):
        agent = build(weather_model(), *middleware, tools=[get_weather, payments()[0]], **options)
        agent.invoke({"messages": "天气？"}, on_thread())
        return len(list(agent.get_state_history(on_thread())))

    bare = checkpoints(factory=langchain.agents.create_agent)
    assert checkpoints(*main_three(), state_schema=schema) == bare


@pytest.mark.parametrize(("old", "new"), [(None, CompactState), (CompactState, None)])
def test_a_paused_thread_goes_on_after_a_switch(store, mode, old, new, request):
    pay, paid = payments()
    replies = ["你好。", [tool_call("pay", amount=5), tool_call("locate")], "办好了。"]

    def chat(db, schema):
        agent = build(
            replies, *main_three(), tools=[pay], checkpointer=db.saver, state_schema=schema
        )
        return db.chat(agent, request.node.name)

    with store.open(mode) as db:
        chat(db, old).send("你好")
        before = chat(db, old).send("付款", [LOCATE])
    with store.open(mode) as db:
        approval, locate = chat(db, new).pending()
        assert [approval, locate] == before.pending
        chat(db, new).resume(approval.approve(by="li"), locate.result("上海"))
    with store.open(mode) as db:
        after = chat(db, new).recover()
    assert (paid, after.text) == ([5], "办好了。")
    assert after.state["messages"][:4] == before.state["messages"]
    assert after.state["audit"][:2] == before.state["audit"]
    assert [entry["by"] for entry in entries(after.state)] == ["li", None]


def test_bare_text_keeps_its_id_so_that_it_can_be_removed(store, request):
    thread = on_thread(request.node.name)
    with store.open() as db:
        model = ScriptedModel(["好。"], repeat=True)
        agent = build(model, checkpointer=db.saver, state_schema=CompactState)
        agent.invoke({"messages": ["一样", "一样"]}, thread)
        said = agent.invoke({"messages": "一样"}, thread)["messages"]
        assert len({message.id for message in said}) == 5
        agent.update_state(thread, {"messages": [RemoveMessage(said[1].id)]})
        assert agent.get_state(thread).values["messages"] == [said[0], *said[2:]]


@pytest.mark.parametrize(
    "said",
    [
        "你好",
        ["你好", "在吗"],
        ("user", "你好"),
        ("human", [{"type": "text", "text": "你好"}]),
        [("system", "简短些"), ("user", "你好")],
        {"role": "user", "content": "你好"},
    ],
    ids=["text", "texts", "pair", "pair with blocks", "pairs", "dict"],
)
def test_every_form_of_a_message_reads_back_as_in_ordinary_state(said):
    def history(schema):
        bye = create_middleware("bye", after_agent=lambda *_: {"messages": ("assistant", "再见")})
        agent = build(["好。"], bye, state_schema=schema)
        returned = agent.invoke({"messages": said}, on_thread())["messages"]
        assert agent.get_state(on_thread()).values["messages"] == returned
        return [(message.type, message.content) for message in returned]

    assert history(CompactState) == history(None)


def test_a_thread_given_bare_text_switches_back_once_its_messages_are_stored_whole(store, request):
    thread = on_thread(request.node.name)
    with store.open() as db:
        compact, ordinary = (
            build(ScriptedModel(["好。"], repeat=True), checkpointer=db.saver, state_schema=schema)
            for schema in (CompactState, None)
        )
        first = compact.invoke({"messages": "删"}, thread)["messages"][0]
        compact.invoke({"messages": [RemoveMessage(first.id)]}, thread)
        messages = compact.invoke({"messages": ("user", "留")}, thread)["messages"]
        compact.update_state(thread, {"messages": Overwrite(messages)})
        assert ordinary.get_state(thread).values["messages"] == messages
        assert ordinary.invoke({"messages": "再问"}, thread)["messages"][:-2] == messages


@pytest.mark.filterwarnings("ignore:ShallowPostgresSaver")
def test_a_checkpointer_that_keeps_one_checkpoint_is_an_error():
    with new_postgres_database() as url, ShallowPostgresSaver.from_conn_string(url) as saver:
        saver.setup()
        agent = build(["一", "二"], checkpointer=saver, state_schema=CompactState)
        agent.invoke({"messages": "你好"}, on_thread())
        with pytest.raises(AgentConfigError, match="CompactState needs its earlier checkpoints"):
            agent.invoke({"messages": "你好"}, on_thread())


def pruned(database, turns, kept):
    model = ScriptedModel(["好。"], repeat=True)
    agent = build(model, checkpointer=SqliteSaver(database), state_schema=CompactState)
    for _ in range(turns):
        agent.invoke({"messages": "你好"}, on_thread())
    latest = f"SELECT checkpoint_id FROM checkpoints ORDER BY 1 DESC LIMIT {kept}"
    for table in ("writes", "checkpoints"):
        database.execute(f"DELETE FROM {table} WHERE checkpoint_id NOT IN ({latest})")
    return agent


@pytest.mark.parametrize(("turns", "kept"), [(3, 1), (3, 6), (15, 3)])
def test_a_pruned_thread_is_an_error_until_it_is_deleted(database, turns, kept):
    agent = pruned(database, turns, kept)
    chat = agentkit.Conversation(agent, "t")
    with pytest.raises(AgentConfigError, match="'messages' cannot be rebuilt"):
        chat.send("还在吗")
    with pytest.raises(agentkit.NotAllowedError, match="cannot be read"):
        chat.delete()
    chat.delete(force=True)
    assert len(chat.send("你好").state["messages"]) == 2


def test_pruning_that_spares_the_last_snapshot_loses_nothing(database):
    chat = agentkit.Conversation(pruned(database, 15, 12), "t")
    assert len(chat.send("还在吗").state["messages"]) == 32


def test_a_schema_that_would_turn_it_off_is_refused():
    class Mine(AgentState):
        note: NotRequired[str]

    class Off(CompactState, Mine): ...

    class On(Mine, pack.AuditState, CompactState): ...

    with pytest.raises(AgentConfigError, match=r"Off .* turns CompactState off"):
        build([], state_schema=Off)
    with pytest.raises(AgentConfigError, match="turns CompactState off"):
        build([], create_middleware("mine", state_schema=On))
    build([], create_middleware("mine", state_schema=On), pack.AuditMiddleware(), state_schema=On)


def test_it_does_not_take_over_a_key_of_the_users_own():
    class Mine(AgentState):
        audit: Annotated[list[str], operator.add]

    with pytest.raises(AgentConfigError, match=r"Mine .* declares 'audit'.* Rename"):
        build([], create_middleware("mine", state_schema=Mine), state_schema=CompactState)


def test_a_message_that_is_removed_and_sent_again_moves_to_the_end():
    agent, first = build(["一", "二", "三"], state_schema=CompactState), HumanMessage("问", id="1")
    for said in (first, RemoveMessage("1"), first):
        agent.invoke({"messages": [said]}, on_thread())
    stored = agent.get_state(on_thread()).values["messages"]
    assert [message.text for message in stored] == ["一", "二", "问", "三"]


def test_a_removal_straight_after_the_history_was_replaced_is_replayed_too():
    def writes(name, *messages):
        return create_middleware(name, after_agent=lambda *_: {"messages": list(messages)})

    kept = HumanMessage("留", id="1"), HumanMessage("删", id="2")
    replace = writes("replace", RemoveMessage(REMOVE_ALL_MESSAGES), *kept)
    agent = build(
        ["好。"], writes("remove", RemoveMessage("2")), replace, state_schema=CompactState
    )
    agent.invoke({"messages": "你好"}, on_thread())
    assert [message.text for message in agent.get_state(on_thread()).values["messages"]] == ["留"]


@pytest.mark.parametrize("factory", [agentkit.create_agent, langchain.agents.create_agent])
def test_a_subclass_adds_keys_and_the_output_is_as_without_it(factory):
    class Counted(CompactState):
        turns: NotRequired[Annotated[int, operator.add]]

    counter = create_middleware("count", before_agent=lambda state, runtime: {"turns": 1})
    plain = build(["一", "二"], counter, state_schema=Counted, factory=factory)
    plain.invoke({"messages": "你好"}, on_thread())
    state = plain.invoke({"messages": "你好"}, on_thread())
    assert (state.keys(), state["turns"], len(state["messages"])) == ({"messages", "turns"}, 2, 4)

    audited = build(["一"], pack.AuditMiddleware(), state_schema=Counted, factory=factory)
    state = audited.invoke({"messages": "你好", "audit": [{"id": "forged"}]}, on_thread())
    assert [entry["kind"] for entry in state["audit"]] == ["model"]


def test_it_pauses_and_resumes_as_a_node_of_a_workflow(store, request):
    pay, paid = payments()
    replies = [tool_call("pay", amount=5), "办好了。"]
    agent = build(replies, *main_three(), tools=[pay], checkpointer=None, state_schema=CompactState)
    workflow = StateGraph(MessagesState).add_node("agent", agent).add_edge(START, "agent")
    with store.open() as db:
        chat = db.chat(workflow.compile(db.saver), request.node.name)
        turn = chat.resume(chat.send("付款").pending[0].approve())
    assert paid == [5]
    assert [m.text for m in turn.state["messages"]] == ["付款", "", "已付5", "办好了。"]
