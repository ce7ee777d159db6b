"""A tool keeps its rules wherever it is called."""

import asyncio
import pickle
from contextlib import nullcontext, suppress
from copy import copy
from functools import cache
from typing import NotRequired
from uuid import uuid4

import langchain.agents
import pytest
from deepagents import create_deep_agent
from langchain.agents.middleware import AgentMiddleware, AgentState
from langchain_core.callbacks import BaseCallbackManager
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic import Field

import agentkit.middlewares as pack
from agentkit import (
    AgentConfigError,
    Inbox,
    InvalidAnswerError,
    NotAllowedError,
    create_middleware,
    current_call,
)
from agentkit import _upstream as upstream
from agentkit.testing import ScriptedModel, tool_call
from tests.agents.teams import FACTORIES, KINDS, as_tool, paying, replying, team
from tests.support import (
    Chat,
    Crash,
    Plain,
    SilentTool,
    build,
    entries,
    get_weather,
    payments,
    pick,
)

pytestmark = pytest.mark.parametrize("mode", ["invoke", "astream"])
kinds = pytest.mark.parametrize("kind", KINDS)


def guarded(rule=True, **audit):
    return [pack.AuditMiddleware(**audit), pack.ApprovalMiddleware({"pay": rule})]


def paid_for(state, *keys):
    found = (e for e in entries(state) if e["name"] == "pay")
    return sorted((e["args"]["amount"], *pick(e, *keys)) for e in found)


@kinds
@pytest.mark.parametrize("way", [Chat, Plain])
def test_parallel_calls_are_asked_run_once_and_audited_across_restarts(mode, store, kind, way):
    (pay, paid), sunk, thread_id = payments(), [], uuid4().hex

    def after_a_restart(act):
        with store.open(mode) as db:
            agent, _ = team(kind, guarded(sink=sunk.append), [pay], saver=db.saver)
            return act(way(mode, agent, thread_id, **({"wait": db.wait} if db.wait else {})))

    calls = {
        c.args["amount"]: c for c in after_a_restart(lambda chat: chat.send("付 1 2;付 3")).pending
    }
    assert (sorted(calls), paid) == ([1, 2, 3], [])
    after_a_restart(lambda chat: chat.resume(calls[1].approve(by="li")))
    assert paid == [1]
    turn = after_a_restart(
        lambda chat: chat.resume(calls[2].reject(by="wang"), calls[3].approve(by="li"))
    )
    assert (turn.pending, paid) == ([], [1, 3])
    told = [(1, "ok", "li", "clerk"), (2, "rejected", "wang", "clerk"), (3, "ok", "li", "clerk")]
    assert paid_for(turn.state, "status", "by", "agent") == told
    assert paid_for({"audit": sunk}, "status", "by", "agent") == told
    assert entries(turn.state)[-1]["agent"] == "boss"


def test_the_default_sub_agent_of_deepagents_is_asked_too(talk):
    pay, paid = payments()
    task = tool_call("task", description="付 5", subagent_type="general-purpose")
    model = replying(lambda text: [task] if text == "交给别人" else paying(text))
    chat = talk(create_deep_agent(model, [pay], middleware=guarded(), checkpointer=InMemorySaver()))
    (call,) = chat.send("交给别人").pending
    assert (paid, call.allowed_decisions) == ([], ("approve", "reject", "respond"))
    with pytest.raises(InvalidAnswerError):
        chat.resume(call.edit({"amount": 4}))
    assert paid_for(chat.resume(call.approve()).state, "agent") == [(5, "general-purpose")]
    assert paid == [5]


@pytest.mark.parametrize("top", FACTORIES)
@pytest.mark.parametrize("inner", [list, guarded], ids=["bare", "with the same rule"])
def test_in_our_sub_agent_at_any_depth_it_is_asked_once_and_can_be_edited(talk, inner, top):
    pay, paid = payments()
    chat = talk(team("ours", guarded(), [pay], inner=inner(), depth=3, top=top)[0])
    (call,) = chat.send("付 5").pending
    turn = chat.resume(call.edit({"amount": 4}, by="li"))
    assert (turn.pending, paid) == ([], [4])
    assert paid_for(turn.state, "decision", "executed_args") == [
        (5, "edit", {"amount": 4, "note": ""})
    ]


@kinds
@pytest.mark.parametrize("detach", [False, True])
def test_staff_decide_it(talk, kind, detach):
    pay, paid = payments()
    agent, _ = team(kind, guarded({"reviewers": ["staff"], "detach": detach}), [pay], depth=2)
    chat, inbox = talk(agent, user="zhang"), Inbox(agent, roles=lambda _: ["staff"])
    with pytest.raises(NotAllowedError):
        chat.resume(chat.send("付 5").pending[0].approve())
    assert inbox.decide(inbox.pending()[0].approve(by="li")).outcome == "ok"
    assert (paid, paid_for(chat.recover().state, "by")) == ([5], [(5, "li")])


def test_a_stricter_rule_of_the_sub_agents_own_holds_too(talk):
    pay, paid = payments()
    agent, _ = team("ours", guarded(), [pay], inner=guarded({"reviewers": ["staff"]}))
    chat = talk(agent, user="zhang")
    (review,) = chat.resume(chat.send("付 5").pending[0].approve()).pending
    assert (review.reviewers, paid) == (("staff",), [])


@kinds
def test_a_policy_a_condition_and_a_limit_hold_with_the_top_agents_context(talk, kind):
    pay, paid = payments()
    stack = [
        pack.AuditMiddleware(),
        pack.ToolPolicyMiddleware(
            lambda *_: True, allow_args=lambda name, args, most: args.get("amount", 0) <= most
        ),
        pack.ApprovalMiddleware({"pay": {"when": lambda request: False}}),
        pack.RateLimitMiddleware("3/hour", calls=["pay"]),
    ]
    chat = talk(team(kind, stack, [pay])[0], context=10)
    for text in ("付 5 50", "付 6", "付 7"):
        turn = chat.send(text)
    assert paid == [5, 6]
    assert paid_for(turn.state, "status") == [(5, "ok"), (6, "ok"), (7, "refused"), (50, "denied")]


@kinds
def test_a_tool_that_only_the_sub_agent_has_is_its_own_business(talk, kind):
    pay, paid = payments()
    stack = [pack.AuditMiddleware(), pack.ToolPolicyMiddleware(lambda name, _: name != "pay")]
    turn = talk(team(kind, stack, [], inner_tools=[pay])[0]).send("付 5")
    assert (paid, paid_for(turn.state)) == ([5], [])


@kinds
@pytest.mark.parametrize("way", [Chat, Plain])
def test_a_refusal_stands_after_the_rule_has_gone(mode, kind, way):
    (pay, paid), saver = payments(), InMemorySaver()
    (call,) = way(mode, team(kind, guarded(), [pay], saver=saver)[0], "t").send("付 5").pending
    turn = way(mode, team(kind, [pack.AuditMiddleware()], [pay], saver=saver)[0], "t").resume(
        call.reject()
    )
    assert (paid, paid_for(turn.state, "status")) == ([], [(5, "rejected")])


@kinds
@pytest.mark.parametrize("error", [Crash, TimeoutError])
def test_a_call_that_is_cut_off_is_unknown_and_never_repeated(talk, kind, error):
    attempts = []

    @tool
    def pay(amount: int) -> str:
        """Pay."""
        attempts.append(amount)
        raise error

    agent, _ = team(kind, guarded(), [pay])
    chat = talk(agent)
    call = chat.send("付 5").pending[0]
    with pytest.raises(Crash) if error is Crash else nullcontext():
        chat.resume(call.approve())
    assert (paid_for(chat.recover().state, "status"), attempts) == ([(5, "unknown")], [5])
    assert len(Inbox(agent, roles={}.get).unknown()) == 1


@kinds
def test_cancelling_keeps_the_entries_of_what_ran_and_of_what_did_not(talk, kind):
    (pay, paid), sunk = payments(), []
    chat = talk(team(kind, guarded(sink=sunk.append), [pay])[0])
    chat.resume(chat.send("付 1 2").pending[0].approve())
    state = chat.cancel().state
    assert (paid_for(state, "status"), paid) == ([(1, "ok"), (2, "cancelled")], [1])
    assert paid_for({"audit": sunk}, "status") == paid_for(state, "status")


def with_a_thread_of_its_own(pay):
    clerk = langchain.agents.create_agent(replying(paying), [pay], checkpointer=InMemorySaver())
    return as_tool(clerk, config={"configurable": {"thread_id": "own"}})


def by_hand(pay):
    @tool
    def delegate(text: str) -> str:
        """Delegate."""
        return pay.invoke({"amount": 5})

    return delegate


def in_a_graph_of_its_own(pay):
    graph = StateGraph(MessagesState).add_node("tools", ToolNode([pay]))
    graph.add_node("model", lambda state: {"messages": replying(paying).invoke(state["messages"])})
    return as_tool(graph.add_edge(START, "model").add_edge("model", "tools").compile())


@pytest.mark.parametrize("make", [with_a_thread_of_its_own, by_hand, in_a_graph_of_its_own])
def test_where_it_cannot_be_asked_it_is_refused_with_the_fix(talk, make):
    pay, paid = payments()
    replies = [tool_call("delegate", text="付 5"), "好。"]
    with pytest.raises(AgentConfigError, match=r"needs approval, and did not run.*sub-agent"):
        talk(build(replies, *guarded(), tools=[pay, make(pay)])).send("付款")
    assert paid == []
    free = guarded({"when": lambda request: False})
    state = talk(build(replies, *free, tools=[pay, make(pay)])).send("付款").state
    assert (paid, paid_for(state, "status")) == ([5], [(5, "ok")])


def test_a_denied_tool_cannot_be_called_by_hand(talk):
    pay, paid = payments()
    policy = pack.ToolPolicyMiddleware(lambda name, _: name != "pay")
    with pytest.raises(NotAllowedError, match="denied"):
        talk(build([tool_call("delegate", text="")], policy, tools=[pay, by_hand(pay)])).send(
            "付款"
        )
    assert paid == []


def test_values_that_a_foreign_sub_agent_could_not_be_given_are_not_asked_about(talk):
    @tool
    def pay(amount: int, key: str = Field(default_factory=lambda: uuid4().hex)) -> str:
        """Pay."""
        raise AssertionError

    with pytest.raises(AgentConfigError, match="Add AuditMiddleware"):
        talk(team("langchain", guarded(), [pay])[0]).send("付 5")


def test_a_tool_that_no_callback_hears_of_does_not_run(talk):
    pay, paid = payments()
    with pytest.raises(AgentConfigError, match="overrides `invoke`"):
        talk(team("langchain", guarded(), [SilentTool(pay)])[0]).send("付 5")
    assert paid == []


@kinds
def test_a_users_own_middleware_can_govern_too(talk, kind, monkeypatch):
    # As in a process that has made no layer of the pack.
    monkeypatch.setattr("langchain_core.tracers.context._configure_hooks", [])
    monkeypatch.setattr(upstream, "add_to_every_run", cache(upstream.add_to_every_run.__wrapped__))
    (pay, paid), prompts = payments(), []

    def small_only(request):
        if request.tool_call["args"].get("amount", 0) > 10:
            return current_call().refuse("太多")
        return (yield request)

    def note(call):
        prompts.append((yield call.messages).text)

    def everywhere(request):
        current_call().govern(request, tools=small_only, models=note)
        return (yield from small_only(request))

    mine = create_middleware("mine", wrap_tool_call=everywhere)
    talk(team(kind, [mine], [pay])[0]).send("付 5 50")
    assert (paid, prompts) == ([5], ["", "已付5 太多"])


@pytest.mark.parametrize("factory", FACTORIES.values(), ids=FACTORIES)
def test_a_sub_agent_with_a_history_of_its_own_is_governed_too(talk, factory):
    pay, paid = payments()
    delegate = as_tool(factory(replying(paying), [pay], checkpointer=True))
    chat = talk(
        build([tool_call("delegate", text="付 1 2"), "好。"], *guarded(), tools=[pay, delegate])
    )
    first, second = sorted(chat.send("付款").pending, key=lambda call: call.args["amount"])
    state = chat.resume(first.approve(), second.reject()).state
    assert (paid, paid_for(state, "status")) == ([1], [(1, "ok"), (2, "rejected")])


def test_a_sub_agents_own_audit_adds_no_second_entry(talk):
    chat = talk(team("deepagents", guarded(), [payments()[0]], inner=[pack.AuditMiddleware()])[0])
    state = chat.resume(chat.send("付 5").pending[0].reject()).state
    assert paid_for(state, "status") == [(5, "rejected")]


@pytest.mark.parametrize("is_safe", [False, True])
def test_inside_an_approved_tool_it_is_asked_if_that_may_start_again(talk, is_safe):
    pay, paid = payments()
    approval = pack.ApprovalMiddleware("pay", {"delegate": {"safe_to_repeat": is_safe}})
    chat = talk(team("ours", [approval], [pay])[0])
    answer = chat.send("付 5").pending[0].approve()
    with nullcontext() if is_safe else pytest.raises(AgentConfigError, match="'safe_to_repeat'"):
        chat.resume(chat.resume(answer).pending[0].approve())
    assert paid == [5] * is_safe


def test_a_tool_that_swallows_its_sub_agents_question_is_told_so(talk):
    pay, paid = payments()

    @tool
    def delegate(text: str) -> str:
        """Delegate."""
        with suppress(Exception):
            FACTORIES["ours"](replying(paying), [pay]).invoke({"messages": text})
        return "办好了"

    with pytest.raises(AgentConfigError, match="'delegate' swallowed"):
        talk(build([tool_call("delegate", text="付 5")], *guarded(), tools=[pay, delegate])).send(
            "付"
        )
    assert paid == []


class Delegating(AgentMiddleware):
    """Hands "付 5" to a clerk from one of its hooks, and keeps what the clerk says."""

    def __init__(self, clerk, hook):
        self.said, delegate = [], as_tool(clerk)

        def sync(_, given, handler=None):
            self.said.append(delegate.func("付 5"))
            return handler(given)

        async def twin(_, given, handler=None):
            self.said.append(await delegate.coroutine("付 5"))
            return await handler(given)

        def node(_, state, runtime):
            return sync(_, None, lambda _: None)

        async def async_node(_, state, runtime):
            return await twin(_, 0, asyncio.sleep)

        forms = (sync, twin) if hook.startswith("wrap") else (node, async_node)
        self.__class__ = type("Delegating", (Delegating,), {hook: forms[0], f"a{hook}": forms[1]})


def with_a_hook(top, clerk, hook, stack, tools):
    """The hook runs once. It is listed first, so no layer of the pack is around it."""
    helper = Delegating(clerk, hook)
    script = [tool_call("get_weather", city="北京"), "好。"][hook != "wrap_tool_call" :]
    options = {"middleware": [helper, *stack], "checkpointer": InMemorySaver()}
    return FACTORIES[top](ScriptedModel(script), [*tools, get_weather], **options), helper.said


HOOKS = ["before_agent", "after_model", "wrap_model_call", "wrap_tool_call"]


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("top", FACTORIES)
@pytest.mark.parametrize("kind", FACTORIES)
def test_an_agent_that_a_hook_runs_is_held_to_the_rules(talk, kind, top, hook):
    pay, paid = payments()
    clerk = FACTORIES[kind](replying(paying), [pay])

    def said_under(layer, tools=(pay,), **options):
        agent, said = with_a_hook(top, clerk, hook, [layer], tools)
        talk(agent, **options).send("你好")
        return said[0]

    with pytest.raises(AgentConfigError, match=r"needs approval, and did not run.*inside a tool"):
        said_under(pack.ApprovalMiddleware("pay"))
    policy = pack.ToolPolicyMiddleware(lambda name, may_pay: may_pay or name != "pay")
    assert "denied" in said_under(policy, context=False)
    assert paid == []

    limit = pack.RateLimitMiddleware("1/hour", calls=["pay"])
    assert [said_under(limit) == "已付5" for _ in range(2)] == [True, False]
    assert said_under(policy, context=True) == said_under(policy, [], context=False) == "已付5"
    assert said_under(pack.ApprovalMiddleware({"pay": {"when": lambda _: False}})) == "已付5"
    assert paid == [5] * 4


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("way", [Chat, Plain])
def test_an_agent_that_a_hook_runs_can_ask_with_an_approval_of_its_own(mode, way, hook):
    pay, paid = payments()
    clerk = FACTORIES["ours"](replying(paying), [pay], middleware=[pack.ApprovalMiddleware("pay")])
    agent, _ = with_a_hook("ours", clerk, hook, [pack.ApprovalMiddleware("pay")], [pay])
    chat = way(mode, agent, "t")
    (call,) = chat.send("你好").pending
    assert paid == []
    assert (chat.resume(call.approve()).pending, paid) == ([], [5])


@pytest.mark.parametrize("order", [1, -1], ids=["in order", "reversed"])
@pytest.mark.parametrize("hook", ["before_agent", "wrap_tool_call"])
def test_the_rules_hold_however_a_merge_of_configs_orders_its_handlers(
    talk, hook, order, monkeypatch
):
    def merge(self, other, stock=BaseCallbackManager.merge):
        merged, given = stock(self, other), [*self.handlers, *other.handlers]
        merged.inheritable_handlers.sort(key=lambda each: order * given.index(each))
        return merged

    monkeypatch.setattr(BaseCallbackManager, "merge", merge)
    pay, paid = payments()
    clerk = langchain.agents.create_agent(replying(paying), [pay])

    @tool
    def pass_down(text: str, config: RunnableConfig) -> str:
        """Delegate."""
        return clerk.invoke({"messages": text}, config)["messages"][-1].text

    helper = langchain.agents.create_agent(
        replying(lambda text: [tool_call("pass_down", text=text)]), [pass_down]
    )
    policy = pack.ToolPolicyMiddleware(lambda name, _: name != "pay")
    middle, said = with_a_hook("ours", helper, hook, [policy], [pay])
    middle.checkpointer = None
    talk(build([tool_call("delegate", text="去"), "好。"], tools=[as_tool(middle)])).send("你好")
    assert (paid, "denied" in said[0]) == ([], True)


class Counted(AgentState):
    count: NotRequired[int]


class SetsItsSchemaLast(pack.ApprovalMiddleware):
    def __init__(self, *names):
        super().__init__(*names)
        self.state_schema = Counted


class ComputesItsSchema(pack.ApprovalMiddleware):
    state_schema = property(lambda _: Counted)


@pytest.mark.parametrize(
    "make",
    [
        SetsItsSchemaLast,
        ComputesItsSchema,
        lambda name: copy(pack.ApprovalMiddleware(name)),
        lambda name: pickle.loads(pickle.dumps(pack.ApprovalMiddleware(name))),
    ],
    ids=["set", "property", "copy", "pickle"],
)
def test_a_subclass_or_a_copy_of_a_layer_governs_as_it_does(talk, make):
    pay, paid = payments()
    clerk = FACTORIES["ours"](replying(paying), [pay])
    with pytest.raises(AgentConfigError, match="needs approval"):
        talk(with_a_hook("ours", clerk, "before_agent", [make("pay")], [pay])[0]).send("你好")
    assert len(talk(team("ours", [make("pay")], [pay])[0]).send("付 5").pending) == 1
    assert paid == []


@pytest.mark.parametrize("wrap", [lambda pay: pay, lambda pay: pay.with_retry()])
def test_a_hook_may_invoke_a_gated_tool_itself(talk, wrap):
    pay, paid = payments()
    charge = wrap(pay).invoke
    fee = create_middleware("fee", before_agent=lambda *_: charge({"amount": 1}) and None)
    assert talk(build(["好。"], fee, *guarded(), tools=[pay])).send("你好").pending == []
    assert paid == [1]
