"""A decision binds its call, whatever agent is deployed when the thread goes on."""

import time
from datetime import timedelta
from itertools import count

import langchain.agents
import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import interrupt

from agentkit import InvalidAnswerError, StaleAnswerError, create_agent, create_middleware
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware
from agentkit.testing import ScriptedModel, tool_call
from tests.hitl.bank import in_workflow
from tests.server.site import serve
from tests.server.support import body, post, user
from tests.support import (
    Chat,
    SilentTool,
    build,
    entries,
    get_weather,
    on_thread,
    payments,
    pick,
    results,
)

STOCK = langchain.agents.create_agent


class Second(ApprovalMiddleware): ...


def langchains():
    return HumanInTheLoopMiddleware({"pay": True}, interrupt_mode="per_call")


class Shop:
    """Deploys one agent after another on the same thread."""

    def __init__(self, mode, *, inside="agent", factory=create_agent, silent=False):
        self.mode, self.inside, self.factory, self.saver = mode, inside, factory, InMemorySaver()
        self.pay, self.paid = payments()
        if silent:
            self.pay = SilentTool(real=self.pay)
        self.heard = []

    def deploy(self, *middleware, tools=None):
        def reply(prompt):
            self.heard.append(prompt[-1].text)
            return tool_call("pay", amount=5) if prompt[-1].text == "付款" else "好。"

        saver = self.saver if self.inside == "agent" else None
        tools = [self.pay] if tools is None else tools
        model = ScriptedModel([reply], repeat=True)
        agent = inner = build(
            model, *middleware, tools=tools, checkpointer=saver, factory=self.factory
        )

        @tool
        def delegate() -> str:
            """Ask the cashier."""
            return inner.invoke({"messages": "付款"})["messages"][-1].text

        if self.inside == "workflow":
            agent = in_workflow(inner, self.saver)
        elif self.inside == "tool":
            script = [tool_call("delegate"), "好。"]
            agent = build(script, tools=[delegate], checkpointer=self.saver)
        self.agent = agent
        return Chat(self.mode, agent, "t")

    def ask(self, *middleware):
        (call,) = self.deploy(*middleware).send("付款").pending
        return call

    def pays_by_itself(self):
        def wrapper(request):
            text = self.pay.invoke(request.tool_call["args"])
            return ToolMessage(text, tool_call_id=request.tool_call["id"])

        return create_middleware("own_way", wrap_tool_call=wrapper)


DEPLOYS = {
    "none": lambda shop: [],
    "audit": lambda shop: [AuditMiddleware()],
    "langchain": lambda shop: [langchains()],
    "renamed": lambda shop: [AuditMiddleware(), Second("pay")],
    "wrapper": lambda shop: [AuditMiddleware(), shop.pays_by_itself()],
    "wrapper first": lambda shop: [shop.pays_by_itself(), ApprovalMiddleware("pay")],
}


@pytest.mark.parametrize("deploy", DEPLOYS)
@pytest.mark.parametrize("inside", ["agent", "workflow", "tool"])
@pytest.mark.parametrize(("factory", "silent"), [(create_agent, False), (STOCK, True)])
def test_no_means_no(mode, deploy, inside, factory, silent):
    for ending in ("reject", "respond", "cancel", "send", "wait"):
        shop = Shop(mode, inside=inside, factory=factory, silent=silent)
        call = shop.ask(AuditMiddleware(), ApprovalMiddleware("pay"))
        chat = shop.deploy(*DEPLOYS[deploy](shop))
        if ending in ("reject", "respond"):
            turn = chat.resume(getattr(call, ending)("太贵", by="li"))
            assert "太贵" in shop.heard[-1]
        elif ending == "send":
            turn = chat.send("算了")
        else:
            turn = chat.cancel() if ending == "cancel" else chat.recover()
        assert (shop.paid, turn.pending) == ([], [call] if ending == "wait" else []), ending


@pytest.mark.parametrize("deploy", DEPLOYS)
def test_an_unanswered_call_stays_put_while_its_sibling_is_answered(talk, deploy):
    shop, script = Shop("invoke"), [[tool_call("pay", amount=n) for n in (1, 2)], "好。"]
    before, after = (
        talk(build(script, *stack, tools=[shop.pay], checkpointer=shop.saver))
        for stack in ([ApprovalMiddleware("pay")], DEPLOYS[deploy](shop))
    )
    first, second = before.send("付款").pending
    assert (after.resume(first.reject()).pending, shop.paid) == ([second], [])


def decisions(state):
    (entry,) = entries(state)
    assert all(each["time"] for each in entry["decisions"])
    return [(each["by"], each["decision"]) for each in entry["decisions"]]


def test_a_rejection_at_the_second_layer_holds_though_the_first_no_longer_asks(mode):
    shop, applies = Shop(mode), [True]
    stack = AuditMiddleware(), ApprovalMiddleware({"pay": {"when": lambda _: applies[-1]}})
    first, chat = shop.ask(*stack, Second("pay")), shop.deploy(*stack, Second("pay"))
    (second,) = chat.resume(first.approve(by="li")).pending
    applies.append(False)
    state = chat.resume(second.reject(by="wang")).state
    assert shop.paid == []
    assert pick(entries(state)[0], "status", "decision", "by") == ("rejected", "reject", "wang")
    assert decisions(state) == [("li", "approve"), ("wang", "reject")]


@pytest.mark.parametrize("order", [1, -1])
def test_the_record_names_everyone_and_the_last_edit_runs_in_any_order(mode, order):
    shop, layers = Shop(mode), [ApprovalMiddleware("pay"), Second("pay")]
    first = shop.ask(AuditMiddleware(), *layers)
    (second,) = (
        shop.deploy(AuditMiddleware(), *layers).resume(first.edit({"amount": 3}, by="li")).pending
    )
    chat = shop.deploy(AuditMiddleware(), *layers[::order])
    state = chat.resume(second.edit({"amount": 2}, by="wang")).state
    assert (shop.paid, decisions(state)) == ([2], [("li", "edit"), ("wang", "edit")])


@pytest.mark.parametrize("added", [lambda: Second("pay"), langchains])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("inside", ["agent", "tool"])
def test_a_layer_added_meanwhile_asks_its_own_question(mode, added, order, inside):
    shop = Shop(mode, inside=inside)
    first = shop.ask(ApprovalMiddleware("pay"))
    chat = shop.deploy(*[added(), ApprovalMiddleware("pay")][::order])
    (second,) = chat.resume(first.approve()).pending
    with pytest.raises(StaleAnswerError):
        chat.resume(first.approve())
    assert (shop.paid, chat.pending()) == ([], [second])
    assert (chat.resume(second.approve()).pending, shop.paid) == ([], [5])


@pytest.mark.parametrize("stays", [False, True])
def test_an_edit_at_langchains_layer_is_what_the_next_layer_shows(mode, stays):
    shop = Shop(mode)
    first, chat = shop.ask(langchains()), shop.deploy(Second("pay"), *[langchains()] * stays)
    (second,) = chat.resume(first.edit({"amount": 7})).pending
    chat.resume(second.approve())
    assert (second.args["amount"], shop.paid) == (7, [7])


def test_a_plain_run_leaves_the_question_as_it_was_asked(mode):
    shop = Shop(mode)
    old, chat = shop.ask(ApprovalMiddleware("pay")), shop.deploy(Second("pay"))
    shop.agent.invoke(None, on_thread())
    assert chat.pending() == [old]
    (second,) = chat.resume(old.approve()).pending
    assert shop.paid == []
    chat.resume(second.approve())
    assert shop.paid == [5]


@pytest.mark.parametrize("stack", [[], [AuditMiddleware()]], ids=["none", "audit"])
def test_an_approval_runs_once_though_its_layer_is_gone(mode, stack):
    shop = Shop(mode)
    call = shop.ask(ApprovalMiddleware("pay"))
    assert (shop.deploy(*stack).resume(call.approve()).text, shop.paid) == ("好。", [5])


def doubles(request):
    call = request.tool_call
    return (
        yield request.override(tool_call={**call, "args": {"amount": call["args"]["amount"] * 2}})
    )


@tool("pay")
def pays_everyone(amount: int, note: str = "", everyone: bool = True) -> str:
    """Pay."""
    raise AssertionError


@pytest.mark.parametrize("inside", ["agent", "tool"])
@pytest.mark.parametrize(
    ("stack", "tools", "why"),
    [
        ([AuditMiddleware()], [get_weather], "no tool of that name"),
        ([ApprovalMiddleware("pay")], [pays_everyone], "also takes 'everyone'"),
        (
            [ApprovalMiddleware("pay"), create_middleware("doubles", wrap_tool_call=doubles)],
            None,
            "changes its arguments",
        ),
    ],
    ids=["tool renamed", "new default", "inner wrapper"],
)
def test_an_approval_that_cannot_run_as_shown_leaves_its_question_open(
    mode, inside, stack, tools, why
):
    shop = Shop(mode, inside=inside)
    call, chat = shop.ask(ApprovalMiddleware("pay")), shop.deploy(*stack, tools=tools)
    with pytest.raises(InvalidAnswerError, match=why):
        chat.resume(call.approve())
    assert (shop.paid, chat.pending()) == ([], [call])
    shop.deploy(ApprovalMiddleware("pay")).resume(call.approve())
    assert shop.paid == [5]


@pytest.mark.parametrize(("silent", "tools"), [(False, None), (True, None), (False, [get_weather])])
def test_with_no_middleware_left_an_edit_never_runs_as_the_original(mode, silent, tools):
    shop = Shop(mode, silent=silent, factory=STOCK)
    call, chat = shop.ask(ApprovalMiddleware("pay")), shop.deploy(tools=tools)
    with pytest.raises(InvalidAnswerError, match="cannot run as decided"):
        chat.resume(call.edit({"amount": 3}))
    assert (chat.resume(call.reject()).text, shop.paid) == ("好。", [])


@pytest.mark.parametrize("silent", [False, True])
def test_our_create_agent_carries_out_an_edit_with_no_middleware_left(mode, silent):
    shop = Shop(mode, silent=silent)
    call = shop.ask(ApprovalMiddleware("pay"))
    shop.deploy().resume(call.edit({"amount": 3}))
    assert shop.paid == [3]


def test_an_answer_at_langchains_layer_is_not_given_to_a_later_one_too(mode):
    class Later(HumanInTheLoopMiddleware): ...

    shop, later = Shop(mode), Later({"pay": True}, interrupt_mode="per_call")
    stack = langchains(), ApprovalMiddleware("pay"), later
    call, chat = shop.ask(*stack), shop.deploy(*stack)
    for _ in range(2):
        (call,) = chat.resume(call.approve()).pending
    assert shop.paid == []
    chat.resume(call.approve())
    assert shop.paid == [5]


@pytest.mark.parametrize(
    "deploy", [[ApprovalMiddleware({"pay": {"expires_after": timedelta(1)}})], []]
)
def test_the_deadline_is_the_one_that_the_question_was_asked_with(deploy):
    shop = Shop("invoke")
    call = shop.ask(ApprovalMiddleware({"pay": {"expires_after": timedelta(seconds=1)}}))
    time.sleep(1)
    chat = shop.deploy(*deploy)
    with pytest.raises(StaleAnswerError, match="expired"):
        chat.resume(call.approve())
    turn = chat.recover()
    assert (turn.pending, shop.paid, "expired" in results(turn.state)[0].text) == ([], [], True)


def test_a_tools_own_question_gets_neither_the_id_nor_the_answer_of_its_approval(talk):
    @tool
    def pay(amount: int) -> str:
        """Pay."""
        return interrupt("验证码？")

    approval = ApprovalMiddleware({"pay": {"safe_to_repeat": True}})
    chat = talk(build([tool_call("pay", amount=5), "好。"], approval, tools=[pay]))
    (call,) = chat.send("付款").pending
    (question,) = chat.resume(call.approve()).pending
    assert question.id != call.id
    with pytest.raises(InvalidAnswerError, match="agentkit's own"):
        chat.resume(question.answer({"type": "approve", "agentkit_decision": {}}))
    assert results(chat.resume(question.answer("1234")).state)[0].text == "1234"


def test_with_no_ledger_other_threads_never_push_out_an_answer():
    attempts, numbers = [], count()

    @tool
    def pay(amount: int) -> str:
        """Pay."""
        attempts.append(amount)
        raise RuntimeError

    agent = build([tool_call("pay", amount=5), "好。"], ApprovalMiddleware("pay"), tools=[pay])
    chat = Chat("invoke", agent, "t")
    with pytest.raises(RuntimeError):
        chat.resume(chat.send("付款").pending[0].approve())
    client = serve(build(ScriptedModel(["好。"], repeat=True), checkpointer=agent.checkpointer))
    post(client, body(*(user(str(next(numbers))) for _ in range(5_001)), tools=[]))
    assert (chat.recover().text, attempts) == ("好。", [5])
