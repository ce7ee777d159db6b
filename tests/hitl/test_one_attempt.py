"""An approved tool that fails, is retried or pauses itself."""

import asyncio
import threading
import time

import langchain.agents
import pytest
from langchain.agents.middleware import AgentMiddleware, AgentState, ToolRetryMiddleware
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.tools import StructuredTool, tool
from langgraph.types import Command, interrupt

from agentkit import Conversation, StaleAnswerError
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware
from agentkit.testing import tool_call
from tests.support import build, entries, on_thread, pick, results

PAY = [tool_call("pay", amount=5), "好。"]


def flaky(then=lambda: "已付"):
    attempts = []

    @tool
    def pay(amount: int) -> str:
        """Pay."""
        attempts.append(amount)
        if len(attempts) == 1:
            raise RuntimeError("银行拒绝")
        return then()

    return pay, attempts


@pytest.mark.parametrize("order", [1, -1], ids=["retry inside", "retry outside"])
@pytest.mark.parametrize("repeatable", [False, True])
def test_a_retry_repeats_only_a_tool_declared_safe(db, durable, order, repeatable):
    pay, attempts = flaky()
    pack = [
        ApprovalMiddleware({"pay": {"safe_to_repeat": repeatable}}),
        ToolRetryMiddleware(initial_delay=0),
    ]
    chat = durable(
        build(PAY, AuditMiddleware(), *pack[::order], tools=[pay], checkpointer=db.saver)
    )
    turn = chat.resume(chat.send("付款").pending[0].approve(by="li"))
    assert (turn.pending, attempts) == ([], [5, 5] if repeatable else [5])
    (entry,) = entries(turn.state)
    assert pick(entry, "status", "by", "executed_args") == (
        "ok" if repeatable else "error",
        "li",
        {"amount": 5},
    )
    assert ("已付" if repeatable else "银行拒绝") in results(turn.state)[0].text


def test_a_retry_gets_one_attempt_with_plain_calls_too():
    pay, attempts = flaky()
    pack = ApprovalMiddleware("pay"), ToolRetryMiddleware(initial_delay=0)
    agent = build(PAY, *pack, tools=[pay], factory=langchain.agents.create_agent)
    agent.invoke({"messages": "付款"}, on_thread())
    agent.invoke(Command(resume={"type": "approve"}), on_thread())
    assert attempts == [5]


@pytest.mark.parametrize("then", ["recover", "cancel"])
def test_after_an_exception_the_model_reads_the_error(db, durable, then):
    pay, attempts = flaky()
    chat = durable(
        build(PAY, AuditMiddleware(), ApprovalMiddleware("pay"), tools=[pay], checkpointer=db.saver)
    )
    (call,) = chat.send("付款").pending
    with pytest.raises(RuntimeError):
        chat.resume(call.approve())
    with pytest.raises(StaleAnswerError):
        chat.resume(call.reject())
    (entry,) = entries(getattr(chat, then)().state)
    assert (entry["status"], entry["executed_args"], attempts) == ("error", {"amount": 5}, [5])
    assert "银行拒绝" in entry["error"]


def test_an_approval_delivered_again_does_not_answer_the_tools_own_question(db, durable):
    pay, _ = flaky(then=lambda: interrupt("验证码？"))
    approval = ApprovalMiddleware({"pay": {"safe_to_repeat": True}})
    chat = durable(build(PAY, approval, tools=[pay], checkpointer=db.saver))
    with pytest.raises(RuntimeError):
        chat.resume(chat.send("付款").pending[0].approve())
    (question,) = chat.recover().pending
    assert (question.kind, question.value) == ("interrupt", "验证码？")
    assert results(chat.resume(question.answer("1234")).state)[0].text == "1234"


def test_an_approved_tool_that_pauses_itself_is_not_run_again(db, durable, caplog):
    paid = []

    @tool
    def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return interrupt("要收据吗？")

    chat = durable(
        build(PAY, AuditMiddleware(), ApprovalMiddleware("pay"), tools=[pay], checkpointer=db.saver)
    )
    turn = chat.resume(chat.send("付款").pending[0].approve())
    assert (turn.pending, paid, entries(turn.state)[0]["status"]) == ([], [5], "unknown")
    assert "safe_to_repeat" in caplog.text


class AsksAfterwards(AgentMiddleware):
    def wrap_tool_call(self, request, handler):
        result = handler(request)
        interrupt("看过了吗？")
        return result

    async def awrap_tool_call(self, request, handler):
        result = await handler(request)
        interrupt("看过了吗？")
        return result


@pytest.mark.parametrize("order", [1, -1])
def test_a_pause_after_the_tool_replays_its_result_and_its_update(db, durable, order):
    class Books(AgentState):
        balance: int

    paid = []

    @tool
    def pay(amount: int, runtime: ToolRuntime) -> Command:
        """Pay."""
        paid.append(amount)
        message = ToolMessage("已付", tool_call_id=runtime.tool_call_id)
        return Command(update={"balance": -amount, "messages": [message]})

    pack = [ApprovalMiddleware("pay"), AsksAfterwards()][::order]
    chat = durable(
        build(PAY, AuditMiddleware(), *pack, tools=[pay], state_schema=Books, checkpointer=db.saver)
    )
    (question,) = chat.resume(chat.send("付款").pending[0].approve(by="li")).pending
    state = chat.resume(question.answer(True)).state
    assert (paid, state["balance"]) == ([5], -5)
    assert pick(entries(state)[0], "result", "by") == ("已付", "li")


def slow_payment_beside_a_failure(is_async):
    """`notify` raises once, while `pay` is running."""
    paying, paid, tries = threading.Event(), [], []

    def finish(amount):
        paid.append(amount)
        return "已付"

    def pay(amount: int) -> str:
        """Pay."""
        paying.set()
        time.sleep(0.3)
        return finish(amount)

    async def apay(amount: int) -> str:
        paying.set()
        await asyncio.sleep(0.3)
        return finish(amount)

    def notify(to: str) -> str:
        """Notify."""
        assert paying.wait(30)
        if to not in tries:
            tries.append(to)
            raise RuntimeError
        return "已通知"

    return StructuredTool.from_function(pay, apay if is_async else None), notify, paid


@pytest.mark.parametrize("is_async", [False, True])
def test_an_approved_tool_finishes_though_calls_beside_it_raise(db, durable, is_async):
    class SecondApproval(ApprovalMiddleware): ...

    pay, notify, paid = slow_payment_beside_a_failure(is_async)
    calls = [tool_call("pay", amount=5), tool_call("notify", to="甲"), tool_call("notify", to="乙")]
    stack = AuditMiddleware(), ApprovalMiddleware("notify"), SecondApproval("pay")
    chat = durable(build([calls, "好。"], *stack, tools=[pay, notify], checkpointer=db.saver))
    answers = [call.approve() for call in chat.send("付款").pending]
    with pytest.raises(RuntimeError):
        chat.resume(*answers)
    assert paid == [5]
    state = chat.recover().state
    assert (results(state)[0].text, paid) == ("已付", [5])
    assert [entry["status"] for entry in entries(state)] == ["ok", "error", "error"]


@pytest.mark.parametrize("where", [{}, {"thread_id": "its own", "checkpoint_ns": ""}])
async def test_an_error_inside_an_approved_sub_agent_does_not_wait_for_that_agent(where):
    unasked = ApprovalMiddleware({"pay": {"when": lambda request: False}})
    inner = build(PAY, unasked, tools=[flaky()[0]], checkpointer=None)

    async def delegate(runtime: ToolRuntime) -> str:
        """Have the cashier pay."""
        config = {"configurable": {**runtime.config["configurable"], **where}}
        return (await inner.ainvoke({"messages": "付款"}, config))["messages"][-1].text

    outer = build([tool_call("delegate"), "好。"], ApprovalMiddleware("delegate"), tools=[delegate])
    chat = Conversation(outer, "t")
    (call,) = (await chat.asend("付款")).pending
    with pytest.raises(RuntimeError, match="银行"):
        await asyncio.wait_for(chat.aresume(call.approve()), 10)
