"""Tenants, the list of threads, and what goes in and out beside messages."""

import operator
from datetime import UTC, datetime, timedelta
from typing import Annotated, NotRequired
from uuid import uuid4

import pytest
from langchain.agents import AgentState
from langchain.tools import ToolRuntime
from langchain_core.messages import BaseMessage
from langchain_core.tools import tool

import agentkit.middlewares as pack
from agentkit import AgentConfigError, Conversation, NotAllowedError, alist_threads, list_threads
from agentkit.hitl import Turn
from agentkit.testing import Clock, ScriptedModel, tool_call
from tests.agents.teams import as_tool, paying, replying
from tests.support import Chat, Plain, build, entries, payments, pick


@pytest.fixture
def office(db):
    class Office:
        pay, paid = payments()
        stack = pack.AuditMiddleware(), pack.ApprovalMiddleware("pay")
        agent = build(
            replying(paying), *stack, tools=[pay], checkpointer=db.saver, name=uuid4().hex
        )

        def chat(self, name, **caller):
            return Chat(
                db.mode,
                self.agent,
                self.agent.name + name,
                wait=db.wait,
                ledger=db.ledger,
                **caller,
            )

        def listed(self, **options):
            if db.wait:
                return db.wait(alist_threads(self.agent, ledger=db.ledger, **options))
            return list_threads(self.agent, ledger=db.ledger, **options)

        def names(self, **options):
            return "".join(each.id[-1] for each in self.listed(**options))

    return Office()


@pytest.mark.parametrize(
    "stranger",
    [
        {"user": "li", "tenant": "b"},
        {"tenant": "b"},
        {"user": "li"},
        {"user": "wang", "tenant": "a"},
    ],
)
def test_a_thread_belongs_to_its_tenant(office, stranger):
    (call,) = office.chat("1", user="li", tenant="a").send("付 5").pending
    other = office.chat("1", **stranger)
    acts = [other.read, other.pending, other.cancel, other.delete, other.recover, other.remembered]
    for act in (
        *acts,
        lambda: other.send("你好"),
        lambda: other.resume(call.approve()),
        lambda: other.withdraw(call.id),
    ):
        with pytest.raises(NotAllowedError):
            act()
    assert office.chat("1", tenant="a").read().pending == [call]
    state = office.chat("1").resume(call.approve()).state  # the application itself
    assert {pick(e, "user", "tenant", "agent") for e in state["audit"]} == {
        ("li", "a", office.agent.name)
    }


def test_a_thread_from_before_tenants_takes_the_first_that_names_it(office):
    office.chat("1", user="li").send("付 5")
    office.chat("1", user="li", tenant="a").recover()
    assert (office.names(tenant="a"), office.names(user="li")) == ("1", "")


def test_threads_are_listed_newest_first_a_page_at_a_time(office):
    for name, user, tenant in [
        ("1", "li", "a"),
        ("2", "li", "b"),
        ("3", "wang", "a"),
        ("4", "li", None),
    ]:
        office.chat(name, user=user, tenant=tenant).send("付 5" if name == "3" else "你好")
    office.chat("1").send("还在吗")
    office.chat("2").recover()
    office.chat("5", user="li").recover()
    assert (office.names(), office.names(tenant="a"), office.names(user="li")) == (
        "1432",
        "13",
        "4",
    )
    (thread,) = office.listed(user="wang", tenant="a")
    assert (thread.user, thread.tenant, thread.waiting) == ("wang", "a", True)
    first = office.listed(limit=2)
    assert (office.names(after=first[-1]), [each.waiting for each in first]) == (
        "32",
        [False, False],
    )


def test_retention_is_a_loop_over_the_idle_threads(office):
    office.chat("1", user="li").send("你好")
    with Clock() as clock:
        clock.advance(timedelta(days=40))
        office.chat("2", user="li").send("你好")
    for thread in office.listed(idle_since=datetime.now(UTC) + timedelta(days=10)):
        office.chat(thread.id[-1]).delete()
    assert (office.names(), office.chat("1").read().state.get("messages", [])) == ("2", [])


def test_a_thread_that_the_ledger_has_not_seen_is_listed_with_its_own_time(office, db):
    Plain(db.mode, office.agent, office.agent.name + "1", wait=db.wait).send("你好")
    before = datetime.now(UTC)
    office.chat("1", user="li").recover()
    assert office.names(user="li", idle_since=before) == "1"


def test_reading_takes_no_lock_and_runs_nothing():
    @tool
    def look() -> str:
        """Look at the thread as it runs."""
        return str(len(Conversation(agent, "t").read().state["messages"]))

    agent = build([tool_call("look"), lambda prompt: prompt[-1].text], tools=[look])
    assert Conversation(agent, "t").send("看").text == "2"
    assert Conversation(agent, "t").read().text == "2"


@pytest.mark.parametrize(
    "caller", [{"user": "\ud83d"}, {"tenant": ""}, {"tenant": "a\0"}, {"language": "fr"}]
)
def test_a_name_that_cannot_be_stored_is_refused(caller):
    with pytest.raises(AgentConfigError, match=next(iter(caller))):
        Conversation(build([]), "t", **caller)
    with pytest.raises(AgentConfigError, match="thread_id"):
        Conversation(build([]), "\ud83d")


@pytest.mark.parametrize("scope", ["everyone", lambda user: user])
def test_tenants_share_no_cached_result_and_no_callers_limit(talk, scope):
    pay, paid = payments()
    stack = (
        pack.ToolCacheMiddleware("pay", scope=scope),
        pack.RateLimitMiddleware("1/hour", calls="tools", key=lambda user: user),
    )
    agent = build(replying(paying), *stack, tools=[pay])
    for n, tenant in enumerate(["a", "b", None, "a"]):
        assert talk(agent, n, user="li", tenant=tenant, context="li").send("付 5").text == "已付5"
    assert paid == [5, 5, 5]


class Shopping(AgentState):
    cart: NotRequired[list[str]]


def test_state_goes_in_with_a_message(talk):
    chat = talk(
        build(ScriptedModel(["好。"], repeat=True), pack.AuditMiddleware(), state_schema=Shopping)
    )
    assert chat.send("你好", state={"cart": ["伞"]}).state["cart"] == ["伞"]
    for key, says in [
        ("carts", "Did you mean 'cart'"),
        ("audit", "no input key"),
        ("jump_to", "no input key"),
    ]:
        with pytest.raises(AgentConfigError, match=says):
            chat.send("再来", state={key: []})
    assert len(entries(chat.read().state, "model")) == 1


@pytest.mark.parametrize("progress", [False, True])
async def test_a_tools_progress_comes_out_if_asked_for(mode, progress):
    @tool
    def export(runtime: ToolRuntime) -> str:
        """Export."""
        for written in ({"done": 1}, None):
            runtime.stream_writer(written)
        return "好了"

    agent = build([tool_call("export"), "好。"], pack.ApprovalMiddleware("export"), tools=[export])
    chat = Conversation(agent, "t")
    answer = (await chat.asend("导出")).pending[0].approve()
    if mode == "invoke":
        items = list(chat.stream_resume(answer, progress=progress))
    else:
        items = [item async for item in chat.astream_resume(answer, progress=progress)]
    assert [i for i in items if not isinstance(i, BaseMessage | Turn)] == [
        {"done": 1},
        None,
    ] * progress
    assert items[-1].text == "好。"


def test_only_its_user_brings_a_thread_into_a_tenant(office):
    office.chat("1", user="li").send("你好")
    for act in ("read", "forget"):
        with pytest.raises(NotAllowedError):
            getattr(office.chat("1", tenant="b"), act)()
    office.chat("2", user="li").forget()
    assert (office.names(user="li"), office.names(tenant="b")) == ("1", "")


def test_a_thread_waits_only_until_its_question_is_answered_in_any_way(office, db):
    agent = build(
        replying(paying),
        pack.ApprovalMiddleware("pay", ledger=db.ledger),
        tools=[office.pay],
        checkpointer=db.saver,
        name=office.agent.name,
    )
    (call,) = office.chat("1").send("付 5").pending
    assert office.listed()[0].waiting
    Plain(db.mode, agent, agent.name + "1", wait=db.wait).resume(call.approve())
    assert not office.listed()[0].waiting


def test_a_sub_agent_on_a_thread_of_its_own_keeps_its_callers_tenant(talk):
    pay, paid = payments()
    clerk = build(replying(paying), pack.ToolCacheMiddleware("pay", scope="everyone"), tools=[pay])
    delegate = as_tool(clerk, config={"configurable": {"thread_id": "own"}})
    agent = build(replying(lambda text: [tool_call("delegate", text=text)]), tools=[delegate])
    for n, tenant in enumerate("aba"):
        talk(agent, n, tenant=tenant).send("付 5")
    assert paid == [5, 5]


def test_state_that_its_reducer_cannot_take_is_refused_and_spoils_nothing(talk):
    class Adding(AgentState):
        cart: Annotated[list[str], operator.add]

    chat = talk(build(ScriptedModel(["好。"], repeat=True), state_schema=Adding))
    with pytest.raises(AgentConfigError, match="reducer of state key 'cart'"):
        chat.send("你好", state={"cart": "伞"})
    assert chat.send("你好", state={"cart": ["伞"]}).state["cart"] == ["伞"]
