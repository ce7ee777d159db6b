"""The guards together, in the order that docs/stack.md recommends."""

import re
import warnings
from functools import partial

import langchain.agents.middleware as lc
import pytest
from langchain_core.messages import AIMessage
from langchain_core.messages.tool import invalid_tool_call
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from agentkit import AgentConfigError
from agentkit.middlewares import (
    ApprovalMiddleware,
    AuditMiddleware,
    ClientToolMiddleware,
    PIIRedactionMiddleware,
    RateLimitMiddleware,
    TokenBudgetMiddleware,
    ToolCacheMiddleware,
    ToolCallRepairMiddleware,
    ToolPolicyMiddleware,
)
from agentkit.testing import ScriptedModel, check_middleware, tool_call
from tests.support import LOCATE, build, entries, get_weather, on_thread, payments, pick

GUARDS = {
    "policy": partial(ToolPolicyMiddleware, lambda *_: True, allow_args=lambda *_: True),
    "denying policy": partial(ToolPolicyMiddleware, lambda *_: False),
    "cache": partial(ToolCacheMiddleware, "lookup"),
    "model limit": partial(RateLimitMiddleware, "100/hour"),
    "tool limit": partial(RateLimitMiddleware, "1/hour", calls="tools"),
    "budget": partial(TokenBudgetMiddleware, per_run=10_000),
    "repair": ToolCallRepairMiddleware,
    "pii": PIIRedactionMiddleware,
}


@pytest.mark.filterwarnings("ignore:The tool never ran")
@pytest.mark.parametrize("name", GUARDS)
@pytest.mark.slow
def test_a_guard_passes_check_middleware(name):
    assert check_middleware(GUARDS[name]) is None


def test_the_guards_add_no_graph_step():
    @tool
    def lookup() -> str:
        """Look."""
        return "found"

    def checkpoints(*middleware):
        agent = build([tool_call("lookup"), "好。"], *middleware, tools=[lookup])
        agent.invoke({"messages": "查"}, on_thread())
        return len(list(agent.get_state_history(on_thread())))

    guards = [make() for name, make in GUARDS.items() if name != "denying policy"]
    assert checkpoints(*guards) == checkpoints()


def test_the_full_stack_through_a_mixed_paused_and_resumed_turn(talk):
    (pay, paid), saver = payments(), InMemorySaver()

    @tool
    def wipe() -> str:
        """Delete everything."""
        raise AssertionError

    def mixed(prompt):
        (phone,) = re.findall(r"\[MOBILE_\w+\]", prompt[0].text)
        weather = tool_call("get_weather", city="北京")
        return [
            weather,
            tool_call("pay", amount=900, note=phone),
            tool_call("locate"),
            tool_call("wipe"),
        ]

    malformed = AIMessage("", invalid_tool_calls=[invalid_tool_call(name="pay", args="?", id="x")])
    again = [tool_call("get_weather", city="北京")]
    model = ScriptedModel([TimeoutError(), malformed, mixed, again, lambda p: p[0].text])
    cache = ToolCacheMiddleware("get_weather")

    def restarted():
        stack = [
            AuditMiddleware(),
            TokenBudgetMiddleware(per_run=50_000, model_calls_per_run=10),
            RateLimitMiddleware("3/hour", key=lambda user: user),
            ToolPolicyMiddleware(
                lambda name, user: name != "wipe",
                allow_args=lambda name, args, user: name != "pay" or args["amount"] <= 500,
            ),
            PIIRedactionMiddleware(),
            ClientToolMiddleware(),
            ApprovalMiddleware("pay"),
            cache,
            RateLimitMiddleware("3/hour", calls="tools", key=lambda user: user),
            ToolCallRepairMiddleware(),
            lc.ContextEditingMiddleware(),
            lc.ModelFallbackMiddleware(ScriptedModel([])),
            lc.ModelRetryMiddleware(initial_delay=0, on_failure="error"),
            lc.ToolRetryMiddleware(initial_delay=0),
        ]
        agent = build(model, *stack, tools=[get_weather, pay, wipe], checkpointer=saver)
        return talk(agent, context="li")

    approval, in_page = restarted().send("给13912345678充值", [LOCATE]).pending
    assert restarted().resume(in_page.result({"city": "上海"})).pending == [approval]
    turn = restarted().resume(approval.edit({**approval.args, "amount": 50}, by="wang"))

    assert (paid, turn.text) == ([50], "给13912345678充值")
    assert "13912345678" not in repr(model.prompts)
    assert "wipe" not in repr(model.offered_tools)
    assert [pick(e, "name", "status", "executed_args", "by") for e in entries(turn.state)] == [
        ("get_weather", "ok", {"city": "北京"}, None),
        ("pay", "ok", {"amount": 50, "note": "13912345678"}, "wang"),
        ("locate", "ok", {}, None),
        ("wipe", "denied", None, None),
        ("get_weather", "cached", None, None),
    ]
    calls = entries(turn.state, "model")
    assert [e["status"] for e in calls] == ["error", "ok", "ok", "ok", "ok"]
    assert turn.state["run_tokens"] == sum(e["usage"]["total_tokens"] for e in calls[1:])


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        (GUARDS["repair"], AuditMiddleware),
        (GUARDS["repair"], GUARDS["budget"]),
        (GUARDS["budget"], AuditMiddleware),
        (GUARDS["model limit"], AuditMiddleware),
    ],
)
def test_an_order_that_defeats_a_layer_is_refused(outer, inner):
    with pytest.raises(AgentConfigError, match=f"List {inner().name} first"):
        build([], outer(), inner())


@pytest.mark.parametrize(
    ("outer", "inner", "doubt"),
    [
        (lc.ModelRetryMiddleware(), AuditMiddleware(), "failed model calls"),
        (ApprovalMiddleware("get_weather"), GUARDS["policy"](), "tools that the caller lacks"),
        (lc.ModelFallbackMiddleware(ScriptedModel([])), lc.ModelRetryMiddleware(), "on_failure="),
    ],
)
def test_a_doubtful_stack_draws_a_warning(outer, inner, doubt):
    with pytest.warns(UserWarning, match=doubt):
        build([], outer, inner, tools=[get_weather])
    with warnings.catch_warnings(action="error"):
        build([], inner, outer, tools=[get_weather])
