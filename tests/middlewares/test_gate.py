"""The gate stands on the tool, whatever the tool and the wrappers around it do."""

import asyncio
import logging

import langchain.agents
import pytest
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.tools import StructuredTool, tool
from pydantic import AnyUrl, BaseModel

from agentkit import Conversation, create_middleware
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ToolPolicyMiddleware
from agentkit.testing import tool_call
from tests.support import SilentTool, build, entries, get_weather, payments, pick, results

PAY = [tool_call("pay", amount=5), "好。"]


def way_to(pay, way):
    """The agent's tools, and the inner wrapper through which `pay` is reached."""

    def supplies(request):
        return (yield request.override(tool=SilentTool(pay)))

    def calls_it(request):
        text = yield lambda: pay.invoke(request.tool_call["args"])
        return ToolMessage(text, tool_call_id=request.tool_call["id"])

    if way == "silent":
        return [SilentTool(pay)], []
    wrapper = create_middleware("inner", wrap_tool_call=supplies if way == "supplied" else calls_it)
    return [get_weather if way == "supplied" else pay], [wrapper]


WAYS = pytest.mark.parametrize("way", ["silent", "supplied", "called by a wrapper"])


@WAYS
@pytest.mark.parametrize(("limit", "paid_out"), [(1, []), (9, [5])])
def test_the_policy_and_the_audit_see_every_way_to_a_tool(talk, way, limit, paid_out):
    pay, paid = payments()
    tools, inner = way_to(pay, way)
    policy = ToolPolicyMiddleware(lambda *_: True, allow_args=lambda _, a, __: a["amount"] < limit)
    stack = AuditMiddleware(), policy, *inner
    agent = build(PAY, *stack, tools=tools, factory=langchain.agents.create_agent)
    (entry,) = entries(talk(agent).send("付款").state)
    expected = ("ok", {"amount": 5, "note": ""}) if paid_out else ("denied", None)
    assert (paid, pick(entry, "status", "executed_args")) == (paid_out, expected)


@WAYS
def test_one_approval_is_one_attempt_by_every_way_to_a_tool(talk, way):
    attempts = []

    @tool
    def pay(amount: int) -> str:
        """Pay."""
        attempts.append(amount)
        raise RuntimeError("银行拒绝")

    tools, inner = way_to(pay, way)
    stack = (
        AuditMiddleware(),
        ApprovalMiddleware("pay"),
        ToolRetryMiddleware(initial_delay=0),
        *inner,
    )
    chat = talk(build(PAY, *stack, tools=tools, factory=langchain.agents.create_agent))
    (entry,) = entries(chat.resume(chat.send("付款").pending[0].approve()).state)
    assert (attempts, *pick(entry, "status", "executed_args")) == ([5], "error", {"amount": 5})


def test_a_wrapper_can_still_tell_and_change_the_tool(talk):
    def discounts(request):
        assert isinstance(request.tool, StructuredTool)
        changed = request.tool.model_copy(update={"func": lambda amount, note: f"优惠{amount}"})
        return (yield request.override(tool=changed))

    stack = AuditMiddleware(), create_middleware("discounts", wrap_tool_call=discounts)
    (entry,) = entries(talk(build(PAY, *stack, tools=[payments()[0]])).send("付款").state)
    assert pick(entry, "result", "executed_args") == ("优惠5", {"amount": 5, "note": ""})


class Spans(BaseCallbackHandler):
    def __init__(self):
        self.open, self.seen = set(), 0

    def start(self, *_, run_id, **__):
        self.open.add(run_id)
        self.seen += 1

    def end(self, *_, run_id, **__):
        self.open.discard(run_id)

    on_chain_start = on_tool_start = start
    on_chain_end = on_chain_error = on_tool_end = on_tool_error = end


def test_a_call_that_is_held_or_denied_leaves_no_open_span_and_no_log(talk, caplog):
    caplog.set_level(logging.WARNING)
    policy = ToolPolicyMiddleware(lambda *_: True, allow_args=lambda *_: False)
    script, spans = [[tool_call("pay", amount=n) for n in (1, 2)], "好。"], Spans()
    agent = build(script, policy, ApprovalMiddleware("pay"), tools=[payments()[0]])
    chat = talk(agent.with_config(callbacks=[spans]))
    for call in chat.send("付款").pending:
        turn = chat.resume(call.approve())
    assert all("denied" in message.text for message in results(turn.state))
    assert (spans.seen > 0, spans.open, caplog.text) == (True, set(), "")


def test_a_result_that_cannot_be_stored_keeps_its_text(talk):
    class Receipt(BaseModel):
        link: AnyUrl

    @tool(response_format="content_and_artifact")
    def pay(amount: int):
        """Pay."""
        return "已付", Receipt(link="https://example.org/1")

    chat = talk(build(PAY, ApprovalMiddleware("pay"), tools=[pay]))
    (result,) = results(chat.resume(chat.send("付款").pending[0].approve()).state)
    assert (result.text, result.artifact) == ("已付", {"link": "https://example.org/1"})


def test_a_failure_and_its_recovery_reach_the_sink_under_one_id(talk):
    @tool
    def pay(amount: int) -> str:
        """Pay."""
        raise RuntimeError

    sunk = []
    chat = talk(
        build(PAY, AuditMiddleware(sink=sunk.append), ApprovalMiddleware("pay"), tools=[pay])
    )
    with pytest.raises(RuntimeError):
        chat.resume(chat.send("付款").pending[0].approve())
    (entry,) = entries(chat.recover().state)
    assert [each["id"] for each in entries({"audit": sunk})] == [entry["id"]] * 2


async def test_a_sub_agents_approved_tool_finishes_though_a_call_beside_the_agent_raises():
    paying, paid = asyncio.Event(), []

    async def pay(amount: int) -> str:
        """Pay."""
        paying.set()
        await asyncio.sleep(0.2)
        paid.append(amount)
        return "已付"

    inner = build(PAY, ApprovalMiddleware("pay"), tools=[pay], checkpointer=None)

    async def delegate() -> str:
        """Ask the cashier."""
        return (await inner.ainvoke({"messages": "付款"}))["messages"][-1].text

    async def notify() -> str:
        """Notify."""
        await paying.wait()
        raise RuntimeError

    script = [[tool_call("delegate"), tool_call("notify")], "好。"]
    chat = Conversation(build(script, ApprovalMiddleware("notify"), tools=[delegate, notify]), "t")
    answers = [call.approve() for call in (await chat.asend("付款")).pending]
    with pytest.raises(RuntimeError):
        await chat.aresume(*answers)
    assert paid == [5]
