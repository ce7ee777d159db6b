from datetime import timedelta

import langchain.agents
import pytest
from langchain.tools import ToolRuntime
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from agentkit import AgentConfigError, Conversation, create_middleware
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware
from agentkit.testing import tool_call
from tests.support import Chat, build, entries, get_weather, on_thread, payments, pick, results

PAY = [tool_call("pay", amount=5), "好。"]
DECISIONS = {
    "approve": (lambda call: call.approve(by="li"), [5], "已付5", "ok"),
    "edit": (
        lambda call: call.edit({"amount": 3}, by="li"),
        [3],
        '{"amount": 3, "note": ""}',
        "ok",
    ),
    "reject": (lambda call: call.reject("太贵", by="li"), [], "太贵", "rejected"),
    "respond": (lambda call: call.respond("已付现金", by="li"), [], "已付现金", "responded"),
}


@pytest.mark.parametrize("order", [1, -1], ids=["audit outside", "audit inside"])
@pytest.mark.parametrize("decision", DECISIONS)
def test_each_decision_is_carried_out_and_audited(talk, decision, order):
    answer, amounts, model_reads, status = DECISIONS[decision]
    pay, paid = payments()
    pack = [AuditMiddleware(), ApprovalMiddleware("pay")][::order]
    chat = talk(build(PAY, *pack, tools=[pay], factory=langchain.agents.create_agent))
    turn = chat.resume(answer(chat.send("付款").pending[0]))
    assert paid == amounts
    assert model_reads in results(turn.state)[0].text
    (entry,) = entries(turn.state)
    assert pick(entry, "status", "decision", "by", "args") == (
        status,
        decision,
        "li",
        {"amount": 5},
    )
    assert entry["executed_args"] == ({"amount": amounts[0], "note": ""} if amounts else None)


def test_it_speaks_langchains_per_call_protocol():
    pay, paid = payments()
    agent = build(PAY, ApprovalMiddleware(pay), tools=[pay])
    (pause,) = agent.invoke({"messages": "付款"}, on_thread())["__interrupt__"]
    assert pick(pause.value, "type", "name", "args") == (
        "tool_approval",
        "pay",
        {"amount": 5, "note": ""},
    )
    agent.invoke(Command(resume={pause.id: {"type": "approve"}}), on_thread())
    assert paid == [5]


@pytest.mark.parametrize(
    ("args", "asks"), [({"amount": 5}, False), ({"amount": 500}, True), ({"amount": "500"}, True)]
)
def test_a_condition_decides_and_one_that_raises_asks(args, asks):
    pay, paid = payments()
    rule = {"when": lambda request: request.tool_call["args"]["amount"] > 100}
    agent = build([tool_call("pay", args), "好。"], ApprovalMiddleware({"pay": rule}), tools=[pay])
    assert bool(Conversation(agent, "t").send("付款").pending) == asks
    assert paid == ([] if asks else [5])


def test_a_description_can_be_a_function():
    rule = {"description": lambda call, state, runtime: f"付 {call['args']['amount']} 元？"}
    agent = build(PAY, ApprovalMiddleware({"pay": rule}), tools=[payments()[0]])
    assert Conversation(agent, "t").send("付款").pending[0].description == "付 5 元？"


def test_a_rejection_holds_though_a_deploy_has_dropped_the_rule():
    (pay, paid), saver = payments(), InMemorySaver()
    before, after = (
        Conversation(
            build(PAY, ApprovalMiddleware(n), tools=[pay, get_weather], checkpointer=saver), "t"
        )
        for n in ("pay", "get_weather")
    )
    after.resume(before.send("付款").pending[0].reject())
    assert paid == []


def test_a_second_approval_layer_asks_too():
    class SecondApproval(ApprovalMiddleware):
        pass

    pay, paid = payments()
    pack = AuditMiddleware(), ApprovalMiddleware("pay"), SecondApproval("pay")
    chat = Conversation(build(PAY, *pack, tools=[pay]), "t")
    (second,) = chat.resume(chat.send("付款").pending[0].edit({"amount": 3}, by="li")).pending
    assert (second.args, paid) == ({"amount": 3, "note": ""}, [])
    (entry,) = entries(chat.resume(second.approve(by="wang")).state)
    assert (paid, entry["decision"], entry["by"]) == ([3], "edit", "li")


def test_an_async_only_tool_is_approved():
    @tool
    async def pay(amount: int) -> str:
        """Pay."""
        return f"已付{amount}"

    chat = Chat("ainvoke", build(PAY, AuditMiddleware(), ApprovalMiddleware(pay), tools=[pay]), "t")
    (entry,) = entries(chat.resume(chat.send("付款").pending[0].approve()).state)
    assert pick(entry, "executed_args", "result") == ({"amount": 5}, "已付5")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ((), "would guard nothing"),
        ((["pay"],), r"ApprovalMiddleware\(\*names\)"),
        (("pay", {"pay": {}}), "two rules for 'pay'"),
        (({"pay": ["approve"]},), "True, False or a dict"),
        (({"pay": {"allowed": ["approve"]}},), "no option 'allowed'"),
        (({"pay": {"allowed_decisions": ["aprove"]}},), "non-empty list"),
        (({"pay": {"allowed_decisions": []}},), "non-empty list"),
        (({"pay": {"when": True}},), "a function"),
        (({"pay": {"expires_after": 60}},), "timedelta"),
        (({"pay": {"expires_after": timedelta(0)}},), "positive"),
    ],
)
def test_a_bad_rule_is_refused_at_once(arguments, complaint):
    with pytest.raises(AgentConfigError, match=complaint):
        ApprovalMiddleware(*arguments)


def test_an_async_condition_is_refused():
    async def when(request):
        return False

    with pytest.raises(AgentConfigError, match="not an async one"):
        ApprovalMiddleware({"pay": {"when": when}})


@pytest.mark.parametrize("renames", [False, True])
def test_what_runs_is_what_the_reviewer_saw_though_an_outer_wrapper_changes(talk, renames):
    (pay, paid), rate = payments(), [7]

    def convert(request):
        call = {**request.tool_call, "args": {"amount": 5 * rate[-1]}}
        if renames and len(rate) > 1:
            request, call = request.override(tool=get_weather), {**call, "name": "get_weather"}
        return (yield request.override(tool_call=call))

    pack = create_middleware("convert", wrap_tool_call=convert), ApprovalMiddleware("pay")
    chat = talk(build([tool_call("pay", amount=5), "好。"], *pack, tools=[pay, get_weather]))
    (call,) = chat.send("付款").pending
    rate.append(700)
    chat.resume(call.approve())
    assert (call.args, paid) == ({"amount": 35, "note": ""}, [35])


def test_the_model_is_told_of_an_edit_though_the_tools_message_is_a_dict(talk):
    @tool
    def pay(amount: int, runtime: ToolRuntime) -> Command:
        """Pay."""
        said = {"role": "tool", "content": "已付", "tool_call_id": runtime.tool_call_id}
        return Command(update={"messages": [said]})

    chat = talk(build([tool_call("pay", amount=5), "好了"], ApprovalMiddleware("pay"), tools=[pay]))
    (result,) = results(chat.resume(chat.send("付款").pending[0].edit({"amount": 7})).state)
    assert 'with arguments {"amount": 7}' in result.text
