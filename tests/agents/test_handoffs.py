"""The calls beside a handoff are asked, run or closed, and the workflow gets their results."""

from uuid import uuid4

import pytest
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send

import agentkit.middlewares as pack
from agentkit.testing import tool_call
from tests.agents.teams import FACTORIES, replying
from tests.support import Chat, Plain, entries, get_weather, payments, pick, results

pytestmark = pytest.mark.parametrize("mode", ["invoke", "astream"])


class Desk(pack.AuditState):
    active: str


def workflow(saver, pay, factory, carries="history", direct=False, handoffs=None):
    @tool(return_direct=direct)
    def transfer(runtime: ToolRuntime) -> Command:
        """Hand over to support."""
        handoffs is None or handoffs.append(1)
        done = ToolMessage("已转接", tool_call_id=runtime.tool_call_id, name="transfer")
        before = {"history": runtime.state["messages"], "result": [], "nothing": None}.get(
            carries, []
        )
        update = {"active": "support", **({} if before is None else {"messages": [*before, done]})}
        command = Command(goto="support", graph=Command.PARENT, update=update)
        return {"in a list": [command], "empty": Command(graph=Command.PARENT)}.get(
            carries, command
        )

    calls = [
        tool_call("transfer"),
        tool_call("pay", amount=5),
        tool_call("get_weather", city="北京"),
    ]
    stack = [pack.AuditMiddleware(), pack.ApprovalMiddleware("pay")]
    model = replying(lambda text: calls if text == "付款" else [])
    sales = FACTORIES[factory](model, [transfer, pay, get_weather], middleware=stack, name="sales")
    support = FACTORIES[factory](
        replying(list), [], middleware=[pack.AuditMiddleware()], name="support"
    )
    graph = StateGraph(Desk).add_node("sales", sales, destinations=("support",))
    return graph.add_node("support", support).add_edge(START, "sales").compile(checkpointer=saver)


@pytest.mark.parametrize("way", [Chat, Plain])
@pytest.mark.parametrize(
    ("factory", "carries", "direct", "approves"),
    [
        ("ours", "history", False, True),
        ("langchain", "result", False, True),
        ("ours", "nothing", True, False),
        ("ours", "in a list", False, True),
        ("langchain", "history", True, False),
    ],
)
def test_a_gated_call_beside_a_handoff_is_asked(
    mode, sqlite_store, way, factory, carries, direct, approves
):
    (pay, paid), thread_id, handoffs = payments(), uuid4().hex, []

    def after_a_restart(act):
        with sqlite_store.open(mode) as db:
            graph = workflow(db.saver, pay, factory, carries, direct, handoffs)
            return act(way(mode, graph, thread_id, **({"wait": db.wait} if db.wait else {})))

    (call,) = after_a_restart(lambda chat: chat.send("付款")).pending
    state = after_a_restart(
        lambda chat: chat.resume(call.approve() if approves else call.reject())
    ).state
    assert (paid, handoffs, state["active"]) == ([5] * approves, [1], "support")
    assert [m.type for m in state["messages"]] == ["human", "ai", "tool", "tool", "tool", "ai"]
    assert [m.name for m in (*results(state), state["messages"][-1])] == [
        "transfer",
        "pay",
        "get_weather",
        "support",
    ]
    assert [pick(e, "name", "status", "agent") for e in entries(state)] == [
        ("transfer", "ok", "sales"),
        ("pay", "ok" if approves else "rejected", "sales"),
        ("get_weather", "ok", "sales"),
    ]
    assert "agentkit_handoff" not in str(state)


def test_a_handoff_that_is_cancelled_with_its_turn_does_not_happen_later(talk):
    pay, paid = payments()
    chat = talk(workflow(InMemorySaver(), pay, "ours"))
    chat.send("付款")
    state = chat.send("算了").state
    assert (paid, "active" in state, state["messages"][-1].name) == ([], False, "sales")
    assert [e["status"] for e in entries(state)] == ["ok", "cancelled", "ok"]


def test_a_handoff_to_nowhere_still_ends_its_agent(talk):
    pay, paid = payments()
    chat = talk(workflow(InMemorySaver(), pay, "ours", "empty"))
    state = chat.resume(chat.send("付款").pending[0].approve()).state
    assert (paid, state["messages"][-1].name) == ([5], "get_weather")


def test_a_send_that_carries_the_history_carries_the_results_beside_it(talk):
    @tool
    def transfer(runtime: ToolRuntime) -> Command:
        """Hand over."""
        return Command(
            goto=[Send("support", {"messages": runtime.state["messages"]})], graph=Command.PARENT
        )

    calls, seen = [tool_call("transfer"), tool_call("get_weather", city="北京")], []
    sales = FACTORIES["ours"](replying(lambda _: calls), [transfer, get_weather])
    graph = StateGraph(Desk).add_node("sales", sales, destinations=("support",))
    graph.add_node("support", lambda state: seen.extend(m.text for m in results(state)))
    talk(graph.add_edge(START, "sales").compile(checkpointer=InMemorySaver())).send("你好")
    assert seen == ["Handed off.", "北京晴"]
