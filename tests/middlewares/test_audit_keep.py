"""`AuditMiddleware(keep=N)`: a short trail in state, and the whole one at the sink."""

import json

import langchain.agents
import pytest
from langchain.agents.middleware import wrap_tool_call
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command

from agentkit import AgentConfigError, CompactState, Conversation, create_agent
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, AuditState
from agentkit.testing import ScriptedModel, tool_call
from tests.support import build, get_weather, on_thread, payments

STOCK = langchain.agents.create_agent
both_states = pytest.mark.parametrize("schema", [None, CompactState])


def weather(*cities):
    return [tool_call("get_weather", city=city) for city in cities]


def steps(trail):
    return [(entry["name"], entry.get("args"), entry["status"]) for entry in trail]


@wrap_tool_call
def answers_for_lhasa(request, handler):
    if request.tool_call["args"] == {"city": "拉萨"}:
        return ToolMessage("不知道", tool_call_id=request.tool_call["id"], name="get_weather")
    return handler(request)


@both_states
@pytest.mark.parametrize("factory", [create_agent, STOCK])
@pytest.mark.parametrize("keep", [1, 4, 100])
def test_state_has_the_latest_entries_through_parallel_calls_and_pauses(
    talk, schema, factory, keep
):
    def trails(**options):
        calls = [*weather("北京", "上海"), tool_call("pay", amount=5)]
        stack = AuditMiddleware(**options), ApprovalMiddleware("pay")
        model, tools = ScriptedModel([calls, "好。"], repeat=True), [get_weather, payments()[0]]
        agent = build(model, *stack, tools=tools, factory=factory, state_schema=schema)
        chat = talk(agent)
        for ends in ("approve", "cancel"):
            yield (turn := chat.send("付款")).state["audit"]
            turn = chat.cancel() if ends == "cancel" else chat.resume(turn.pending[0].approve())
            assert "audit_round" not in turn.state
            assert turn.state["audit"] == agent.get_state(on_thread()).values["audit"]
            yield turn.state["audit"]

    sunk = []
    for kept, whole in zip(trails(keep=keep, sink=sunk.append), trails(), strict=True):
        assert steps(kept) == steps(whole[-keep:])
        assert all(entry in sunk for entry in json.loads(json.dumps(kept)))
    assert sorted(steps(sunk), key=str) == sorted(steps(whole), key=str)


@both_states
@pytest.mark.parametrize("track", [[], ["jump_to"]])
@pytest.mark.parametrize("keep", [1, 2, 3])
def test_a_call_answered_further_out_reaches_the_sink_once(schema, track, keep):
    sunk, cities = [], ["北京", "拉萨", "上海", "西安"]
    stack = answers_for_lhasa, AuditMiddleware(keep=keep, sink=sunk.append, track=track)
    model = ScriptedModel([weather(*cities), "晴。"], repeat=True)
    agent = build(model, *stack, tools=[get_weather], factory=STOCK, state_schema=schema)
    for _ in range(2):
        assert len(agent.invoke({"messages": "天气"}, on_thread())["audit"]) == keep
    assert sorted(e["args"]["city"] for e in sunk if e["kind"] == "tool") == sorted(cities * 2)


@both_states
def test_the_bound_can_be_set_during_a_pause_and_lifted_again(schema):
    sunk, saver = [], InMemorySaver()
    calls = [*weather("北京", "拉萨"), tool_call("pay", amount=5)]

    def chat(keep):
        audit = AuditMiddleware(keep=keep, sink=sunk.append)
        options = {"checkpointer": saver, "factory": STOCK, "state_schema": schema}
        stack = answers_for_lhasa, audit, ApprovalMiddleware("pay")
        agent = build(
            [calls, "好。", "在。"], *stack, tools=[get_weather, payments()[0]], **options
        )
        return Conversation(agent, "t")

    (call,) = chat(None).send("付款").pending
    assert chat(1).resume(call.approve()).state["audit"] == sunk[-1:]
    assert chat(None).send("在吗").state["audit"] == sunk[-2:]
    assert [entry["kind"] for entry in sunk] == ["model", *["tool"] * 3, "model", "model"]


@pytest.mark.parametrize("own_memory", [None, True])
def test_a_workflow_that_takes_the_trail_is_bounded_too(own_memory):
    sunk, workflow = [], StateGraph(AuditState)
    for name in ("first", "second"):
        audit = AuditMiddleware(keep=3, sink=sunk.append)
        model = ScriptedModel(["好。"], repeat=True)
        workflow.add_node(name, build(model, audit, checkpointer=own_memory))
    workflow.add_edge(START, "first").add_edge("first", "second")
    chat = Conversation(workflow.compile(InMemorySaver()), "t")
    for turn in range(1, 6):
        assert chat.send("你好").state["audit"] == sunk[-3:]
        assert len(sunk) == 2 * turn


def test_a_hand_off_takes_the_bounded_trail_along():
    @tool
    def hand_off():
        """Hand off."""
        return Command(goto="human", graph=Command.PARENT)

    replies, tools = [weather("北京"), tool_call("hand_off")], [get_weather, hand_off]
    agent = build(replies, AuditMiddleware(keep=2), tools=tools, checkpointer=None)
    workflow = StateGraph(AuditState).add_node("agent", agent).add_edge(START, "agent")
    state = workflow.add_node("human", lambda _: None).compile().invoke({"messages": "你好"})
    assert [entry["name"] for entry in state["audit"]] == ["scripted", "hand_off"]


class Sink:
    def __init__(self):
        self.refuses, self.tries, self.taken = lambda entry: True, 0, []

    def __call__(self, entry):
        self.tries += 1
        if self.refuses(entry):
            raise OSError("down")
        self.taken.append(entry)

    def come_back(self):
        self.refuses = lambda entry: False


@both_states
@pytest.mark.parametrize("keep", [None, 2])
def test_what_the_sink_missed_stays_in_state_and_reaches_it_after_a_restart(talk, schema, keep):
    sink, saver = Sink(), InMemorySaver()

    def turn():
        model = ScriptedModel([weather("北京", "上海"), "晴。"], repeat=True)
        audit, options = AuditMiddleware(keep=keep, sink=sink), {"state_schema": schema}
        agent = build(model, audit, tools=[get_weather], checkpointer=saver, **options)
        return talk(agent).send("天气").state["audit"]

    missed = [turn() for _ in range(6)][-1]
    assert [entry.pop("unsent") for entry in missed] == [True] * 24
    assert sink.tries < 2 * 24
    sink.come_back()
    trail = [turn() for _ in range(2)][-1]
    assert sink.taken[:24] == missed
    assert len({entry["id"] for entry in sink.taken}) == len(sink.taken) == 32
    assert len(trail) == (keep or 32)
    assert all(entry in sink.taken for entry in trail)


@both_states
def test_an_entry_that_the_sink_never_takes_holds_up_no_other(schema):
    sink, cities = Sink(), ["北京", "拉萨", "上海"]
    model = ScriptedModel([weather(*cities), "晴。"], repeat=True)
    stack = answers_for_lhasa, AuditMiddleware(keep=1, sink=sink)
    agent = build(model, *stack, tools=[get_weather], factory=STOCK, state_schema=schema)
    first = agent.invoke({"messages": "天气"}, on_thread())["audit"][0]
    sink.refuses = lambda entry: entry["id"] == first["id"]
    for _ in range(2):
        trail = agent.invoke({"messages": "天气"}, on_thread())["audit"]
    assert trail == [first, sink.taken[-1]]
    assert sorted(e["args"]["city"] for e in sink.taken if "args" in e) == sorted(cities * 3)


@pytest.mark.parametrize("has_threads", [True, False])
def test_the_sink_gets_what_it_missed_and_no_checkpoint_holds(has_threads):
    sink, replies = Sink(), iter([OSError("断网"), "一", "二"])
    model = ScriptedModel([lambda *_: next(replies)], repeat=True)
    options = {} if has_threads else {"checkpointer": None}
    agent, config = build(model, AuditMiddleware(sink=sink), **options), on_thread()
    with pytest.raises(OSError, match="断网"):
        agent.invoke({"messages": "你好"}, config if has_threads else None)
    agent.invoke({"messages": "你好"}, config if has_threads else None)
    sink.come_back()
    agent.invoke({"messages": "你好"}, config if has_threads else None)
    assert sorted(entry["status"] for entry in sink.taken) == ["error", "ok", "ok"]


@pytest.mark.parametrize("keep", [0, -1, True, 2.5, "10"])
def test_keep_must_be_a_count(keep):
    with pytest.raises(AgentConfigError, match="1 or more"):
        AuditMiddleware(keep=keep)
