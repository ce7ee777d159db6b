"""Pauses inside workflows and sub-agents, and users' own interrupts."""

from typing import Annotated

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from pydantic import AfterValidator

from agentkit import AgentConfigError, InvalidAnswerError, StaleAnswerError
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware
from agentkit.testing import tool_call
from tests.hitl.bank import in_workflow
from tests.support import build, entries, payments


@pytest.mark.parametrize("inside", ["workflow", "tool"])
def test_a_nested_pause_is_listed_in_order_and_answered_from_outside(db, durable, inside):
    (pay, paid), sunk = payments(), []
    calls = [tool_call("pay", amount=n) for n in range(5)]
    pack = AuditMiddleware(sink=sunk.append), ApprovalMiddleware("pay")
    inner = build([calls, "付好了。"], *pack, tools=[pay], checkpointer=None)

    @tool
    def delegate() -> str:
        """Ask the cashier."""
        return inner.invoke({"messages": "付款"})["messages"][-1].text

    script = [tool_call("delegate"), "流程结束"]
    outer = build(script, AuditMiddleware(), tools=[delegate], checkpointer=db.saver)
    chat = durable(outer if inside == "tool" else in_workflow(inner, db.saver))
    pending = chat.send("付款").pending
    assert [call.args["amount"] for call in pending] == [0, 1, 2, 3, 4]
    for bad, says in [({"amount": "很多"}, "amount"), ({"amount": 1, "ntoe": "很多"}, "ntoe")]:
        with pytest.raises(InvalidAnswerError, match=says) as refusal:
            chat.resume(pending[0].approve(), pending[1].edit(bad))
        assert "很多" not in str(refusal.value)
    rest = chat.resume(pending[3].approve(by="li")).pending
    assert rest == pending[:3] + pending[4:]
    with pytest.raises(StaleAnswerError):
        chat.resume(pending[3].approve())
    assert chat.resume(*(call.reject() for call in rest)).text == "流程结束"
    assert paid == [3]
    assert [e["by"] for e in entries({"audit": sunk}) if e["status"] == "ok"] == ["li"]


def asking(saver, ask):
    graph = StateGraph(MessagesState).add_node(
        "review", lambda _: {"messages": [("ai", repr(ask()))]}
    )
    return graph.add_edge(START, "review").compile(checkpointer=saver)


def test_each_of_a_nodes_own_interrupts_is_a_question_of_its_own(db, durable):
    chat = durable(asking(db.saver, lambda: [interrupt("一？"), interrupt({"二": "？"})]))
    (first,) = chat.send("开始").pending
    assert (first.kind, first.name, first.value) == ("interrupt", "review", "一？")
    with pytest.raises(InvalidAnswerError, match="cannot be stored"):
        chat.resume(first.answer(object()))
    (second,) = chat.resume(first.answer(None)).pending
    with pytest.raises(StaleAnswerError):
        chat.resume(first.answer("again"))
    assert chat.resume(second.answer({})).text == "[None, {}]"


def test_an_answer_that_a_response_schema_refuses_can_be_replaced(db, durable):
    def even(number):
        assert number % 2 == 0
        return number

    chat = durable(
        asking(
            db.saver,
            lambda: interrupt("几个？", response_schema=Annotated[int, AfterValidator(even)]),
        )
    )
    (question,) = chat.send("开始").pending
    for bad in ("many", 3):
        with pytest.raises(InvalidAnswerError):
            chat.resume(question.answer(bad))
        assert chat.pending() == [question]
    assert chat.resume(question.answer(4)).text == "4"


def test_langchains_own_approval_can_be_answered(talk):
    pay, paid = payments()
    approval = HumanInTheLoopMiddleware(
        {"pay": {"allowed_decisions": ["approve"]}}, interrupt_mode="per_call"
    )
    chat = talk(build([tool_call("pay", amount=5), "好。"], approval, tools=[pay]))
    (call,) = chat.send("付款").pending
    assert call.allowed_decisions == ("approve",)
    assert (chat.resume(call.approve()).text, paid) == ("好。", [5])


def test_a_sub_agent_that_refuses_checkpoints_gets_a_clear_error(talk):
    inner = build(["好。"], checkpointer=False)

    @tool
    def delegate() -> str:
        """Ask."""
        return inner.invoke({"messages": "你好"})["messages"][-1].text

    with pytest.raises(AgentConfigError, match="Take checkpointer=False off"):
        talk(build([tool_call("delegate"), "好。"], tools=[delegate])).send("你好")
