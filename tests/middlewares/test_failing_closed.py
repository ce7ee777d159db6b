"""A guard that cannot apply, cannot tell or would be skipped lets no call through."""

import langchain.agents
import pytest
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.tools import StructuredTool

import agentkit.middlewares as pack
from agentkit import AgentConfigError, create_agent
from agentkit.testing import tool_call
from tests.support import LOCATE, Plain, build, entries, get_weather, payments

PAY = [tool_call("pay", amount=5), "好。"]
FACTORIES = pytest.mark.parametrize("factory", [create_agent, langchain.agents.create_agent])


@pytest.mark.parametrize(
    ("verdict", "asks"), [(None, True), (1, True), (False, False), ([], False)]
)
def test_a_condition_that_gives_no_answer_asks(talk, verdict, asks):
    pay, paid = payments()
    approval = pack.ApprovalMiddleware({"pay": {"when": lambda request: verdict}})
    turn = talk(build(PAY, approval, tools=[pay])).send("付款")
    assert (bool(turn.pending), bool(paid)) == (asks, not asks)


# The first default holds itself, so filling in never ends.
ENDLESS = {
    "type": "object",
    "properties": {"next": {"$ref": "#", "default": {}}, "forever": {"default": True}},
}


@pytest.mark.parametrize("in_page", [False, True])
def test_a_policy_denies_a_call_whose_defaults_cannot_be_filled_in(talk, in_page):
    ran = []
    erase = StructuredTool(name="erase", args_schema=ENDLESS, func=lambda **args: ran.append(args))
    policy = pack.ToolPolicyMiddleware(
        lambda *_: True, allow_args=lambda name, args, _: not args.get("forever")
    )
    stack = pack.AuditMiddleware(), policy, pack.ClientToolMiddleware()
    agent = build([tool_call("erase"), "好。"], *stack, tools=[] if in_page else [erase])
    declared = [{"name": "erase", "parameters": ENDLESS}] if in_page else []
    turn = talk(agent).send("删除", client_tools=declared)
    assert (ran, turn.pending, entries(turn.state)[0]["status"]) == ([], [], "denied")


def test_a_condition_asks_about_a_pages_call_whose_defaults_cannot_be_filled_in(talk):
    rule = {"when": lambda request: request.tool_call["args"].get("forever", False)}
    stack = pack.ApprovalMiddleware({"erase": rule}), pack.ClientToolMiddleware()
    chat = talk(build([tool_call("erase"), "好。"], *stack))
    (call,) = chat.send("删除", client_tools=[{"name": "erase", "parameters": ENDLESS}]).pending
    assert (call.kind, chat.resume(call.approve()).pending[0].kind) == ("approval", "client_tool")


@pytest.mark.parametrize("name", ["pya", "Pay", "pays", "pay refund"])
@pytest.mark.parametrize(
    "guard", [pack.ApprovalMiddleware, lambda name: pack.RateLimitMiddleware("1/day", calls=[name])]
)
def test_a_misspelt_rule_stops_the_call_under_langchains_create_agent(mode, guard, name):
    pay, paid = payments()
    agent = build(PAY, guard(name), tools=[pay], factory=langchain.agents.create_agent)
    with pytest.raises(AgentConfigError, match=r"Did you mean 'pay'"):
        Plain(mode, agent).send("付款")
    assert paid == []


@FACTORIES
def test_a_misspelt_rule_keeps_a_call_from_the_page(factory):
    stack = pack.ApprovalMiddleware("locaet"), pack.ClientToolMiddleware()
    with pytest.raises(AgentConfigError, match=r"Did you mean 'locate'"):
        Plain("invoke", build([tool_call("locate")], *stack, factory=factory)).send(
            "哪？", [LOCATE]
        )


@FACTORIES
def test_a_false_rule_says_that_a_similar_name_is_another_tool(factory):
    pay, paid = payments()
    stack = pack.ApprovalMiddleware({"pays": True, "pay": False}), pack.ClientToolMiddleware()
    Plain("invoke", build(PAY, *stack, tools=[pay, get_weather], factory=factory)).send("付款")
    assert paid == [5]


@pytest.mark.parametrize("name", ["send_*", "pay,refund", "pay|refund", "pay，refund"])
@pytest.mark.parametrize("guard", [pack.ApprovalMiddleware, pack.ToolCacheMiddleware])
def test_a_pattern_is_refused(guard, name):
    with pytest.raises(AgentConfigError, match=f"{guard.__name__} has a rule.*name each tool"):
        guard(name)


@FACTORIES
@pytest.mark.parametrize("hook", ["wrap_tool_call", "wrap_model_call"])
def test_the_form_of_a_hook_that_a_subclass_leaves_out_does_not_run_without_it(mode, factory, hook):
    used, other = (f"a{hook}", hook) if mode.startswith("a") else (hook, f"a{hook}")
    strict = type("Strict", (pack.ToolPolicyMiddleware,), {other: lambda *_: 1 / 0})
    pay, paid = payments()
    with pytest.raises(AgentConfigError, match=f"Strict overrides {other} but not {used}"):
        Plain(mode, build(PAY, strict(lambda *_: True), tools=[pay], factory=factory)).send("付款")
    assert paid == []


def test_nor_does_that_of_one_of_langchains_guards():
    strict = type("Strict", (ToolRetryMiddleware,), {"wrap_tool_call": lambda *_: 1 / 0})
    with pytest.raises(AgentConfigError, match="Strict overrides wrap_tool_call but not"):
        Plain("ainvoke", build(PAY, strict(), tools=[payments()[0]])).send("付款")


def test_a_rule_that_lacks_its_servers_prefix_is_refused():
    pay, paid = payments()
    tools, approval = [pay.model_copy(update={"name": "bank_pay"})], pack.ApprovalMiddleware("pay")
    agent = build(
        [tool_call("bank_pay", amount=5)],
        approval,
        tools=tools,
        factory=langchain.agents.create_agent,
    )
    with pytest.raises(AgentConfigError, match="Did you mean 'bank_pay'"):
        Plain("invoke", agent).send("付款")
    assert paid == []


def test_a_rule_that_raises_is_logged_with_its_traceback_and_no_value(caplog):
    def has_the_role(*_):
        raise KeyError("hunter2")

    stack = pack.ToolPolicyMiddleware(has_the_role), pack.ApprovalMiddleware("pay")
    Plain("invoke", build(PAY, *stack, tools=[payments()[0]])).send("付款")
    assert "in has_the_role\nKeyError" in caplog.text
    assert "hunter2" not in caplog.text
