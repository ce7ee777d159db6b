"""A new message, or cancel(), on a thread with open calls."""

import operator
from typing import Annotated

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from agentkit import StaleAnswerError
from agentkit.middlewares import (
    ApprovalMiddleware,
    AuditMiddleware,
    AuditState,
    ClientToolMiddleware,
)
from agentkit.testing import ScriptedModel, tool_call
from tests.hitl.bank import in_workflow
from tests.support import LOCATE, build, entries, get_weather, payments, pick, results


@pytest.mark.parametrize("nested", [False, True], ids=["agent", "workflow"])
@pytest.mark.parametrize("audited", [True, False])
@pytest.mark.parametrize("closer", ["send", "cancel"])
def test_open_calls_close_and_finished_ones_keep_their_results(
    db, durable, closer, audited, nested
):
    (pay, paid), asked = payments(), []

    @tool
    def ask() -> str:
        """Ask."""
        asked.append(1)
        return interrupt("几个？")

    calls = [
        tool_call("pay", amount=5),
        tool_call("get_weather", city="北京"),
        tool_call("locate"),
        tool_call("ask"),
    ]
    model = ScriptedModel([calls, "好。"])
    pack = [AuditMiddleware()] * audited + [ApprovalMiddleware("pay"), ClientToolMiddleware()]
    agent = build(
        model, *pack, tools=[pay, get_weather, ask], checkpointer=None if nested else db.saver
    )
    chat = durable(in_workflow(agent, db.saver) if nested else agent)
    approval, *_ = chat.send("付款", [LOCATE]).pending

    turn = chat.send("算了") if closer == "send" else chat.cancel()
    assert (turn.pending, paid, asked) == ([], [], [1])
    assert len(model.prompts) == (2 if closer == "send" else 1)
    texts = {message.name: message.text for message in results(turn.state)}
    assert texts["get_weather"] == "北京晴"
    assert "cancelled before it ran" in texts["pay"]
    assert all("may have taken effect" in texts[name] for name in ("locate", "ask"))
    if audited:
        assert [pick(e, "status", "executed_args") for e in entries(turn.state)] == [
            ("cancelled", None),
            ("ok", {"city": "北京"}),
            ("cancelled", {}),
            ("cancelled", {}),
        ]
    with pytest.raises(StaleAnswerError):
        chat.resume(approval.approve())
    assert chat.recover() == chat.cancel() == turn
    if closer == "cancel":
        chat.send("你好")
    assert [m.type for m in model.prompts[-1]] == ["human", "ai", *["tool"] * 4, "human"]


@pytest.mark.parametrize("interrupt_mode", ["batched", "per_call"])
def test_langchains_own_approval_closes_too(talk, interrupt_mode):
    pay, paid = payments()
    approval = HumanInTheLoopMiddleware({"pay": True}, interrupt_mode=interrupt_mode)
    chat = talk(
        build([tool_call("pay", amount=5), "好。"], AuditMiddleware(), approval, tools=[pay])
    )
    chat.send("付款")
    state = chat.send("算了").state
    assert [pick(e, "status", "executed_args") for e in entries(state)] == [("cancelled", None)]
    assert paid == []


@pytest.mark.parametrize("audited", [True, False])
def test_a_tool_that_always_raises_does_not_block_the_thread(talk, audited):
    runs = []

    @tool
    def broken() -> str:
        """Fail."""
        runs.append(1)
        raise RuntimeError

    chat = talk(
        build([tool_call("broken"), "好。"], *[AuditMiddleware()] * audited, tools=[broken])
    )
    with pytest.raises(RuntimeError):
        chat.send("试试")
    turn = chat.send("算了")
    assert (turn.text, runs) == ("好。", [1])
    assert "may have taken effect" in results(turn.state)[0].text


class Order(AuditState):
    receipts: Annotated[list, operator.add]


@tool
def reserve(runtime: ToolRuntime) -> Command:
    """Reserve."""
    done = ToolMessage("已预留", name="reserve", tool_call_id=runtime.tool_call_id)
    return Command(update={"messages": [done], "receipts": ["R1"]})


@pytest.mark.parametrize("audited", [True, False])
@pytest.mark.parametrize("node", ["graph", "stateful graph", "function"])
def test_a_cancelled_workflow_keeps_what_its_agent_did(talk, node, audited):
    routed, calls = [], [tool_call("reserve"), tool_call("pay", amount=5)]
    model = ScriptedModel([calls, "好。"])
    agent = build(
        model,
        *[AuditMiddleware()] * audited,
        ApprovalMiddleware("pay"),
        tools=[reserve, payments()[0]],
        state_schema=Order,
        checkpointer=node == "stateful graph" or None,
    )
    graph = StateGraph(Order, input_schema=MessagesState)
    graph.add_node("agent", (lambda state: agent.invoke(state)) if node == "function" else agent)
    graph.add_conditional_edges(START, lambda _: routed.append(1) or "agent", ["agent"])
    chat = talk(graph.compile(checkpointer=InMemorySaver()))
    chat.send("付款")

    state = chat.cancel().state
    assert [message.name for message in results(state)] == ["reserve", "pay"]
    assert [e["status"] for e in entries(state)] == ["ok", "cancelled"] * audited
    assert (state["receipts"], routed) == ([] if node == "function" else ["R1"], [1])
    assert chat.send("你好").text == "好。"
    assert [m.type for m in model.prompts[-1]] == ["human", "ai", "tool", "tool", "human"]


def test_cancel_leaves_nothing_scheduled_after_a_finished_branch(talk):
    ran, graph = [], StateGraph(MessagesState)
    graph.add_node("ask", lambda _: interrupt("继续？")).add_edge(START, "ask")
    graph.add_sequence([("first", lambda _: None), ("second", lambda _: ran.append(1))])
    chat = talk(graph.add_edge(START, "first").compile(checkpointer=InMemorySaver()))
    chat.send("开始")
    chat.cancel()
    assert (chat.recover().pending, ran) == ([], [])


@pytest.mark.parametrize("audited", [True, False])
def test_calls_that_share_an_id_each_get_their_own_result(talk, audited):
    calls = [tool_call("pay", amount=amount, call_id="same") for amount in (500, 5)]
    approval = ApprovalMiddleware({"pay": {"when": lambda r: r.tool_call["args"]["amount"] > 100}})
    chat = talk(build([calls], *[AuditMiddleware()] * audited, approval, tools=[payments()[0]]))
    chat.send("付款")
    texts = [message.text for message in results(chat.cancel().state)]
    assert texts == ["This call was cancelled before it ran.", "已付5"]
