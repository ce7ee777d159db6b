"""Runs that should end, and runs that should not end yet."""

import langchain.agents
import langchain.agents.middleware as lc
import pytest
from langchain.agents.structured_output import ToolStrategy
from langchain_core.tools import tool
from pydantic import BaseModel

import agentkit.middlewares as pack
from agentkit import AgentConfigError, LimitExceededError, create_middleware
from agentkit.testing import ScriptedModel, tool_call
from tests.server.site import serve
from tests.server.support import body, post, user
from tests.support import LOCATE, build, entries, get_weather, payments, pick


@pytest.mark.parametrize("name", ["pay", "locate"])
def test_a_limit_on_model_calls_ends_a_loop_of_pauses_and_the_next_run_starts_afresh(talk, name):
    pay, paid = payments()
    model = ScriptedModel([lambda _: tool_call(name, amount=5)], repeat=True)
    stack = [
        pack.AuditMiddleware(),
        pack.TokenBudgetMiddleware(model_calls_per_run=3),
        pack.ClientToolMiddleware(),
        pack.ApprovalMiddleware("pay"),
    ]
    chat = talk(build(model, *stack, tools=[pay]))
    for run in (1, 2):
        turn = chat.send("开始", [LOCATE])
        for _ in range(3):
            (call,) = turn.pending
            turn = chat.resume(call.reject("不行") if name == "pay" else call.result("上海"))
        assert turn.text == "Stopped: this run has reached its limit of 3 model calls."
        assert (turn.pending, paid, len(model.prompts)) == ([], [], 3 * run)
        assert entries(turn.state, "model")[-1]["status"] == "refused"


def test_a_limit_on_model_calls_counts_a_retried_turn_once_and_can_raise(talk):
    weather = [tool_call("get_weather", city="北京")]
    model = ScriptedModel([TimeoutError(), weather, weather, "好。"])
    budget = pack.TokenBudgetMiddleware(model_calls_per_run=2, on_limit="raise")
    agent = build(model, budget, lc.ModelRetryMiddleware(initial_delay=0), tools=[get_weather])
    with pytest.raises(LimitExceededError, match="2 model calls"):
        talk(agent).send("天气")
    assert len(model.prompts) == 3


@pytest.mark.parametrize("limit", [0, 1.5, True, "3"])
def test_a_bad_limit_on_model_calls_is_refused(limit):
    with pytest.raises(AgentConfigError, match="model_calls_per_run must be"):
        pack.TokenBudgetMiddleware(model_calls_per_run=limit)


@pytest.mark.parametrize("track", [(), ["absent"]], ids=["plain", "tracking"])
def test_calls_that_a_call_limit_blocks_are_audited_once_by_the_next_model_call(talk, track):
    calls = [tool_call("get_weather", city=city) for city in ("北京", "上海")]
    limit = lc.ToolCallLimitMiddleware(run_limit=1, exit_behavior="end")
    stack = pack.AuditMiddleware(track=track), limit
    chat = talk(build([calls, "好。", "好。"], *stack, tools=[get_weather]))
    chat.send("天气")
    for _ in range(2):
        seen = [pick(e, "args", "executed_args") for e in entries(chat.send("算了").state)]
        assert seen == [({"city": "北京"}, None), ({"city": "上海"}, None)]


@tool(return_direct=True)
def publish(text: str) -> str:
    """Publish."""
    return f"已发布{text}"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("hooks", ["", "ba"], ids=["no hooks", "before_model hooks"])
@pytest.mark.parametrize(
    "beside",
    [[], [tool_call("get_weather", city="北京")], [tool_call("publish", text="乙")]],
    ids=["alone", "beside an ordinary call", "beside an approved one"],
)
def test_the_model_replies_once_to_a_rejected_return_direct_call(talk, beside, hooks):
    ran = []
    nodes = [create_middleware(n, before_model=lambda s, r, n=n: ran.append(n)) for n in hooks]
    model = ScriptedModel([[tool_call("publish", text="甲"), *beside], "那就不发了。"])
    stack = pack.AuditMiddleware(), *nodes, pack.ApprovalMiddleware("publish")
    chat = talk(build(model, *stack, tools=[publish, get_weather]))
    first, *others = chat.send("发布").pending
    turn = chat.resume(first.reject("有错字"), *(call.approve() for call in others))
    assert (turn.text, len(model.prompts), "".join(ran)) == ("那就不发了。", 2, hooks * 2)
    told = [message.text for message in model.prompts[1] if message.type == "tool"]
    assert "有错字" in told[0]
    assert len(told) == len(entries(turn.state)) == 1 + len(beside)


def test_the_model_waits_for_a_question_beside_a_rejected_return_direct_call(talk):
    pay, paid = payments()
    model = ScriptedModel([[tool_call("publish", text="甲"), tool_call("pay", amount=5)], "好。"])
    chat = talk(build(model, pack.ApprovalMiddleware("publish", "pay"), tools=[publish, pay]))
    first, second = chat.send("发布").pending
    assert (chat.resume(first.reject("有错字")).pending, len(model.prompts)) == ([second], 1)
    assert (chat.resume(second.approve()).text, paid, len(model.prompts)) == ("好。", [5], 2)


def test_an_approved_return_direct_call_still_ends_the_run(talk):
    model = ScriptedModel([tool_call("publish", text="甲")])
    chat = talk(build(model, pack.ApprovalMiddleware("publish"), tools=[publish]))
    turn = chat.resume(chat.send("发布").pending[0].approve())
    assert turn.state["messages"][-1].text == "已发布甲"


@pytest.mark.parametrize("beside", [[], [tool_call("publish", text="乙")]], ids=["alone", "beside"])
def test_an_after_agent_hook_runs_once_after_the_reply_to_a_rejected_direct_call(talk, beside):
    ends = []
    closer = create_middleware(
        "closer", after_agent=lambda s, r: ends.append(s["messages"][-1].text)
    )
    replies = [[tool_call("publish", text="甲"), *beside], "那就不发了。"]
    chat = talk(build(replies, pack.ApprovalMiddleware("publish"), closer, tools=[publish]))
    first, *others = chat.send("发布").pending
    turn = chat.resume(first.reject("有错字"), *(call.approve() for call in others))
    assert (turn.text, ends) == ("那就不发了。", ["那就不发了。"])


def test_under_langchains_create_agent_the_model_replies_despite_an_after_agent_hook(talk):
    closer = create_middleware("closer", after_agent=lambda state, runtime: None)
    replies, stack = (
        [tool_call("publish", text="甲"), "那就不发了。"],
        [pack.ApprovalMiddleware("publish"), closer],
    )
    chat = talk(build(replies, *stack, tools=[publish], factory=langchain.agents.create_agent))
    assert chat.resume(chat.send("发布").pending[0].reject()).text == "那就不发了。"


class Report(BaseModel):
    paid: int


def reporting(*middleware, **options):
    pay, paid = payments()
    replies = [
        [tool_call("pay", amount=5), tool_call("Report", paid=5)],
        lambda _: tool_call("Report", paid=sum(paid)),
    ]
    stack = pack.AuditMiddleware(), *middleware, pack.ApprovalMiddleware("pay")
    return build(replies, *stack, tools=[pay], response_format=ToolStrategy(Report), **options)


@pytest.mark.parametrize("hooks", [[], [pack.HookTraceMiddleware("A")]], ids=["plain", "hooks"])
@pytest.mark.parametrize(
    ("decide", "paid", "model_calls"),
    [
        (lambda c: c.reject(), 0, 2),
        (lambda c: c.edit({"amount": 3}), 3, 2),
        (lambda c: c.approve(), 5, 1),
    ],
    ids=["reject", "edit", "approve"],
)
def test_an_answer_beside_a_call_stands_only_if_that_ran_as_proposed(
    talk, hooks, decide, paid, model_calls
):
    chat = talk(reporting(*hooks))
    state = chat.resume(decide(chat.send("付款").pending[0])).state
    assert (state["structured_response"].paid, len(entries(state, "model"))) == (paid, model_calls)


def test_an_answer_beside_a_denied_call_is_given_again(talk):
    agent = reporting(pack.ToolPolicyMiddleware(lambda name, _: name != "pay"))
    assert talk(agent).send("付款").state["structured_response"].paid == 0


def test_so_is_one_beside_a_call_that_a_hook_of_langchains_has_refused(talk):
    agent = reporting(lc.ToolCallLimitMiddleware(tool_name="pay", run_limit=0))
    assert talk(agent).send("付款").state["structured_response"].paid == 0


def test_an_answer_beside_a_cancelled_call_is_dropped(talk):
    chat = talk(reporting())
    chat.send("付款")
    assert chat.cancel().state["structured_response"] is None
    assert chat.recover().pending == []


@pytest.mark.parametrize("options", [{}, {"response_format": ToolStrategy(Report)}])
def test_a_spent_budget_ends_the_routes_run_with_its_reason(options):
    model = ScriptedModel([tool_call("get_weather", city="北京")], repeat=True)
    budget = pack.TokenBudgetMiddleware(model_calls_per_run=1)
    client = serve(build(model, budget, tools=[get_weather], **options))
    events, reason = (
        post(client, body(user("天气"), tools=[])),
        "Stopped: this run has reached its limit of 1 model calls.",
    )
    assert (events.outcome["type"], events.text, events.messages[-1]["content"]) == (
        "cancelled",
        reason,
        reason,
    )
    assert post(client, body(tools=[])).messages == events.messages
    assert len(model.prompts) == 1
