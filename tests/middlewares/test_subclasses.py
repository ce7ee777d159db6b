"""A subclass of a pack class keeps what it inherits, and its own hooks run too."""

from typing import NotRequired

import langchain.agents.middleware as lc
import pytest

import agentkit.middlewares as pack
from agentkit import create_middleware
from agentkit.testing import tool_call
from tests.support import LOCATE, Crash, build, entries, get_weather, payments, pick, results

STACK = {
    pack.AuditMiddleware: lambda kind: kind(track=["stage"]),
    pack.HookTraceMiddleware: lambda kind: kind("trace"),
    pack.TokenBudgetMiddleware: lambda kind: kind(per_run=10_000),
    pack.ToolPolicyMiddleware: lambda kind: kind(lambda *_: True),
    pack.PIIRedactionMiddleware: lambda kind: kind(),
    pack.ClientToolMiddleware: lambda kind: kind(),
    pack.ApprovalMiddleware: lambda kind: kind("pay"),
    pack.ToolCacheMiddleware: lambda kind: kind("get_weather"),
    pack.RateLimitMiddleware: lambda kind: kind("3/hour", calls="tools"),
    pack.ToolCallRepairMiddleware: lambda kind: kind(),
}
NODE_HOOKS = ["before_agent", "before_model", "after_model", "after_agent"]
WRAP_HOOKS = ["wrap_model_call", "wrap_tool_call"]


class Staged(lc.AgentState):
    stage: NotRequired[str]


def with_own_hooks(base, seen, hooks=(*NODE_HOOKS, *WRAP_HOOKS)):
    def node(hook):
        def method(self, state, runtime):
            seen.add(hook)
            return getattr(base, hook)(self, state, runtime)

        return {hook: method}

    def wrap(hook):
        inherits = getattr(base, hook) is not getattr(lc.AgentMiddleware, hook)

        def method(self, request, handler, form=hook):
            seen.add(hook)
            return getattr(base, form)(self, request, handler) if inherits else handler(request)

        async def twin(self, request, handler):
            return await method(self, request, handler, f"a{hook}")

        return {hook: method, f"a{hook}": twin}

    forms = [(node if hook in NODE_HOOKS else wrap)(hook) for hook in hooks]
    return type("Mine", (base,), {name: f for each in forms for name, f in each.items()})


def test_every_class_of_the_pack_is_tried():
    assert {k.__name__ for k in STACK} == {n for n in pack.__all__ if n.endswith("Middleware")}


@pytest.mark.parametrize("mode", ["invoke", "astream"])
@pytest.mark.parametrize("base", STACK, ids=lambda kind: kind.__name__)
def test_a_subclass_with_all_six_hooks_works_in_the_stack(talk, base):
    (pay, paid), seen = payments(), set()
    stack = [make(with_own_hooks(k, seen) if k is base else k) for k, make in STACK.items()]
    calls = [tool_call("get_weather", city="北京"), tool_call("locate")]
    calls += [tool_call("pay", amount=amount) for amount in (5, 6)]
    replies = [calls, "好。", tool_call("pay", amount=7)]
    chat = talk(build(replies, *stack, tools=[get_weather, pay], state_schema=Staged))
    page, five, six = chat.send("付款", [LOCATE]).pending
    chat.resume(five.edit({"amount": 4}, by="li"))
    assert chat.resume(page.result("上海"), six.reject("不行")).text == "好。"
    assert seen == {*NODE_HOOKS, *WRAP_HOOKS}
    chat.send("再付")
    statuses = [entry["status"] for entry in entries(chat.cancel().state)]
    assert (paid, statuses) == ([4], ["ok", "ok", "ok", "rejected", "cancelled"])


@pytest.mark.parametrize("then", ["cancel", "send", "recover"])
def test_an_audit_subclass_goes_on_from_a_pause_of_langchains_approval(talk, then):
    (pay, paid), crashes = payments(), [Crash()] * (then == "recover")

    def crash_once(request):
        if len(request.messages) > 1 and crashes:
            raise crashes.pop()
        return (yield request)

    stack = [
        with_own_hooks(pack.AuditMiddleware, set(), WRAP_HOOKS)(),
        lc.HumanInTheLoopMiddleware({"pay": True}, interrupt_mode="per_call"),
        create_middleware("crash", wrap_model_call=crash_once),
    ]
    chat = talk(build([tool_call("pay", amount=5), "好。"], *stack, tools=[pay]))
    (question,) = chat.send("付5元").pending
    if then == "recover":
        with pytest.raises(Crash):
            chat.resume(question.reject("不行"))
    turn = chat.send("算了") if then == "send" else getattr(chat, then)()
    assert (paid, turn.pending, len(results(turn.state))) == ([], [], 1)
    status = "rejected" if then == "recover" else "cancelled"
    assert [entry["status"] for entry in entries(turn.state)] == [status]


class Noted(pack.AuditState):
    note: NotRequired[str]


class NotesTheEnd(pack.AuditMiddleware):
    state_schema = Noted

    def after_agent(self, state, runtime):
        return {"note": "sync"}


class AwaitsTheEnd(NotesTheEnd):
    async def aafter_agent(self, state, runtime):
        return {"note": "async"}


@pytest.mark.parametrize("kind", [NotesTheEnd, AwaitsTheEnd])
def test_a_tracking_audit_keeps_a_subclasss_after_agent_and_state(talk, mode, kind):
    stager = create_middleware(
        "stager", state_schema=Staged, after_model=lambda state, runtime: {"stage": "done"}
    )
    state = talk(build(["好。"], kind(track=["stage"]), stager)).send("你好").state
    assert state["note"] == ("async" if kind is AwaitsTheEnd and mode[0] == "a" else "sync")
    assert [pick(entry, "key", "after") for entry in entries(state, "state")] == [("stage", "done")]


def test_an_approval_subclass_may_declare_state_of_its_own(talk):
    class Mine(pack.ApprovalMiddleware):
        state_schema = Staged

        def wrap_tool_call(self, request, handler):
            return super().wrap_tool_call(request, handler)

        async def awrap_tool_call(self, request, handler):
            return await super().awrap_tool_call(request, handler)

    pay, paid = payments()
    chat = talk(build([tool_call("pay", amount=5), "好。"], Mine("pay"), tools=[pay]))
    (question,) = chat.send("付5元").pending
    assert (chat.resume(question.edit({"amount": 4})).text, paid) == ("好。", [4])
