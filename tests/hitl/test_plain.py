"""The guarantees hold for those who call the graph itself, and name no ledger."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from uuid import uuid4

import langchain.agents
import pytest
from langchain.agents.middleware import AgentState, ToolCallLimitMiddleware, ToolRetryMiddleware
from langchain_core.messages import RemoveMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from agentkit import (
    Conversation,
    Inbox,
    InvalidAnswerError,
    OutcomeUnknownError,
    ThreadBusyError,
    create_agent,
    create_middleware,
)
from agentkit._calls.answers import read_answer
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ClientToolMiddleware
from agentkit.testing import ScriptedModel, tool_call
from tests.hitl.bank import processes, race
from tests.hitl.deploys import SHAPES, Deploy
from tests.hitl.test_taking_over import hanging
from tests.support import (
    LOCATE,
    MODES,
    Chat,
    Crash,
    Plain,
    build,
    entries,
    get_weather,
    pass_on,
    payments,
    pick,
    results,
)

STOCK = langchain.agents.create_agent
every_mode = pytest.mark.parametrize("mode", MODES)


class Titled(AgentState):
    title: str


class Second(ApprovalMiddleware): ...


def raising(error):
    def fail():
        raise error

    return fail


class Till:
    """Deploys one agent after another on one thread. The model pays each amount that it is told."""

    def __init__(self, mode="invoke", db=None, factory=create_agent):
        self.mode, self.factory, self.thread_id = mode, factory, uuid4().hex
        self.saver, self.wait = (db.saver, db.wait) if db else (InMemorySaver(), None)
        self.paid, self.in_tool = [], lambda: None

    def deploy(self, *middleware):
        @tool
        def pay(amount: int) -> str:
            """Pay."""
            self.paid.append(amount)
            self.in_tool()
            return f"已付{amount}"

        def reply(prompt):
            if prompt[-1].type == "tool":
                return "好。"
            said = prompt[-1].text.split()
            return [tool_call("pay", amount=int(n)) if n.isdigit() else tool_call(n) for n in said]

        self.agent = build(
            ScriptedModel([reply], repeat=True),
            *middleware,
            tools=[pay, get_weather],
            checkpointer=self.saver,
            state_schema=Titled,
            factory=self.factory,
        )
        self.chat = Chat(
            self.mode, self.agent, self.thread_id, **{"wait": self.wait} if self.wait else {}
        )
        return Plain(self.mode, self.agent, self.thread_id, wait=self.wait)


RULES = {
    "when turns false": lambda: [ApprovalMiddleware({"pay": {"when": lambda request: False}})],
    "no rule": lambda: [ApprovalMiddleware("get_weather")],
}
LAYERS = {
    "no layer": lambda: [],
    "only the audit": lambda: [AuditMiddleware()],
    "only a stranger": lambda: [create_middleware("stranger", wrap_tool_call=pass_on)],
}
AFTER_A_DEPLOY = pytest.mark.parametrize(
    ("factory", "deploy"),
    [(f, name) for name in RULES for f in (create_agent, STOCK)]
    + [(create_agent, n) for n in LAYERS],
)


@AFTER_A_DEPLOY
@pytest.mark.parametrize(("mode", "named"), [*zip(MODES, [True, False, False, True], strict=True)])
@pytest.mark.parametrize(
    ("decide", "paid"),
    [
        (lambda call: call.reject(), []),
        (lambda call: call.respond("付过了"), []),
        (lambda call: call.edit({"amount": 5}), [5]),
        (lambda call: call.approve(), [500]),
    ],
    ids=["reject", "respond", "edit", "approve"],
)
def test_the_decision_binds_whatever_the_rule_says_now(mode, factory, deploy, named, decide, paid):
    till = Till(mode, factory=factory)
    (call,) = till.deploy(ApprovalMiddleware("pay")).send("500").pending
    plain, answer = till.deploy(*(RULES | LAYERS)[deploy]()), decide(call)

    assert (plain.recover().pending, till.paid) == ([call], [])
    turn = plain.resume(answer) if named else plain.run(Command(resume=answer.value))
    assert (turn.text, till.paid) == ("好。", paid)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("layers", [(), ("Manager",)])
def test_a_nested_call_stays_unanswered_or_refused(mode, shape, layers):
    (pay, paid), saver = payments(), InMemorySaver()
    before, after = (
        Plain(mode, Deploy(names).build(shape, saver, [pay], calls, lambda _, asks=asks: asks))
        for calls in [lambda: [tool_call("pay", amount=n) for n in (1, 2)]]
        for names, asks in [(("Manager",), True), (layers, False)]
    )
    first, second = sorted(before.send("付款").pending, key=lambda call: call.args["amount"])
    assert after.resume(first.reject()).pending == [second]
    assert (after.resume(second.approve()).pending, paid) == ([], [2])


@pytest.mark.parametrize(
    "layer", [[], [ApprovalMiddleware("get_weather")]], ids=["gone", "no rule"]
)
def test_a_refusal_holds_though_hooks_run_between_the_reply_and_the_call(mode, layer):
    till, limit = Till(mode), ToolCallLimitMiddleware(run_limit=9)
    till.deploy(ApprovalMiddleware("pay"), limit).send("5")
    plain = till.deploy(*layer, limit)
    plain.update({"title": "x"}, as_node="model")
    (call,) = plain.recover().pending
    assert (plain.resume(call.reject()).text, till.paid) == ("好。", [])


@pytest.mark.parametrize("through", ["chat", "plain"])
@pytest.mark.parametrize("remember", [False, True])
def test_update_state_during_a_pause_changes_no_question_and_repeats_nothing(db, through, remember):
    till = Till(db.mode, db)
    rule = ApprovalMiddleware({"pay": {"remember": True}})
    plain = till.deploy(AuditMiddleware(), rule, ClientToolMiddleware())
    caller = till.chat if through == "chat" else plain
    first, second, located = caller.send("1 2 locate", [LOCATE]).pending
    caller.resume(first.approve(remember=remember), located.result("上海"))
    plain.update({"title": "x"})

    assert [call.id for call in till.chat.pending()] == [second.id]
    assert [call.id for call in caller.recover().pending] == [second.id]
    plain.update({"title": "y"})
    state = caller.resume(second.approve()).state
    assert [message.text for message in results(state)] == ["已付1", "已付2", "上海"]
    assert (till.paid, state["title"], len(entries(state))) == ([1, 2], "y", 3)


@pytest.mark.parametrize("answer", ["approve", "reject"])
def test_a_decision_outlasts_the_history_before_its_reply(mode, answer):
    till = Till(mode)
    plain = till.deploy(ApprovalMiddleware("pay"))
    first, second = plain.send("1 2").pending
    said = plain.resume(getattr(first, answer)()).state["messages"][0]
    plain = till.deploy(ApprovalMiddleware({"pay": {"when": lambda request: False}}))
    plain.update({"messages": [RemoveMessage(said.id)]})

    assert [call.id for call in till.chat.pending()] == [second.id]
    assert plain.resume(second.reject()).text == "好。"
    assert till.paid == ([1] if answer == "approve" else [])


def test_after_update_state_an_answer_with_no_id_is_taken_only_if_it_can_mean_one_call(mode):
    till, yes = Till(mode), Command(resume={"type": "approve"})
    plain = till.deploy(ApprovalMiddleware("pay"))
    first, _ = plain.send("1 2").pending
    plain.update({"title": "x"})
    assert (len(plain.run(yes).pending), till.paid) == (2, [])
    plain.resume(first.reject())
    plain.update({"title": "y"})
    assert (plain.run(yes).text, till.paid) == ("好。", [2])


def test_a_call_that_update_state_rewrites_is_a_new_question(mode):
    till = Till(mode)
    plain = till.deploy(ApprovalMiddleware("pay"))
    turn = plain.send("500")
    reply = turn.state["messages"][-1].model_copy(deep=True)
    reply.tool_calls[0]["args"] = {"amount": 5}
    plain.update({"messages": [reply]})
    (call,) = plain.resume(turn.pending[0].approve()).pending
    assert (call.args, till.paid) == ({"amount": 5}, [])


@pytest.mark.parametrize("answered_through", ["chat", "plain"])
@pytest.mark.parametrize(
    "deploy", [lambda: [ApprovalMiddleware("pay")], list], ids=["same", "gone"]
)
def test_a_replay_from_any_checkpoint_after_the_reply_runs_nothing(db, answered_through, deploy):
    till, limit = Till(db.mode, db), ToolCallLimitMiddleware(run_limit=9)
    plain = till.deploy(ApprovalMiddleware("pay"), limit)
    caller = till.chat if answered_through == "chat" else plain
    first, second = caller.send("1 2").pending
    answers = first.approve(), second.reject("太贵")
    caller.resume(*answers)
    plain = till.deploy(*deploy(), limit)
    earlier = [
        each
        for each in plain.history()
        if len(each.values["messages"]) in (2, 3) or "tools" in each.next
    ]

    for snapshot in earlier:
        for given in (None, Command(resume={second.id: {"type": "approve"}})):
            paid, refused = results(plain.run(given, snapshot.config).state)
            assert (paid.text, "太贵" in refused.text, till.paid) == ("已付1", True, [1])
    assert len(earlier) >= 2


def test_an_answer_with_no_id_answers_one_question_though_langgraph_keeps_it(db):
    till = Till(db.mode, db)
    plain = till.deploy(ApprovalMiddleware("pay"), Second("pay"))
    plain.send("5")
    (second,) = plain.run(Command(resume={"type": "approve"})).pending
    assert (plain.recover().pending, till.paid) == ([second], [])
    assert (plain.run(Command(resume={"type": "approve"})).text, till.paid) == ("好。", [5])


def test_the_tutorials_answer_works_and_a_wrong_one_is_told_what_to_send(mode):
    till = Till(mode, factory=STOCK)
    plain = till.deploy(AuditMiddleware(), ApprovalMiddleware("pay"))
    pending = plain.send("5").pending
    wrong_edit = pending[0].edit({"amount": "很多"}).value
    for answer, says in [(True, '{"type": "approve"}'), (wrong_edit, "amount")]:
        with pytest.raises(InvalidAnswerError, match=says):
            plain.run(Command(resume=answer))
        assert (plain.recover().pending, till.paid) == (pending, [])

    (entry,) = entries(plain.run(Command(resume={"decisions": [{"type": "approve"}]})).state)
    assert (till.paid, bool(entry["decisions"][0]["time"])) == ([5], True)


@pytest.mark.parametrize("mode", ["invoke"])
@pytest.mark.parametrize(
    ("first", "then"), [("plain", "plain"), ("plain", "chat"), ("chat", "plain")]
)
def test_a_second_click_while_the_tool_runs_is_turned_away(store, db, first, then):
    def caller(connection, through):
        other = Till("invoke", connection)
        other.thread_id, other.paid = till.thread_id, till.paid
        plain = other.deploy(ToolRetryMiddleware(initial_delay=0), ApprovalMiddleware("pay"))
        return other, other.chat if through == "chat" else plain

    def click(hang):
        with store.open() as connection:
            other, clicker = caller(connection, first)
            other.in_tool = hang
            clicker.resume(call.approve())

    till = Till("invoke", db)
    clicker = caller(db, then)[1]
    (call,) = clicker.send("5").pending
    with hanging(click) as wake:
        with pytest.raises(ThreadBusyError):
            clicker.resume(call.approve())
        assert wake() is None
    assert ([m.text for m in results(clicker.recover().state)], till.paid) == (["已付5"], [5])


@pytest.mark.parametrize("mode", ["invoke"])
def test_of_many_clicks_at_once_one_decides(db):
    for _ in range(5):
        till, together = Till("invoke", db), threading.Barrier(4)
        plain = till.deploy(ApprovalMiddleware("pay"))
        (call,) = plain.send("5").pending

        def click(answer, plain=plain, together=together):
            together.wait(60)
            with suppress(ThreadBusyError):
                plain.resume(answer)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(click, [call.approve(), call.reject()] * 2))
        (result,) = results(plain.recover().state)
        assert till.paid == ([5] if result.text == "已付5" else [])


def test_a_click_that_loses_to_a_conversation_reports_no_unknown_outcome(monkeypatch):
    till, in_tool, may_end = Till(), threading.Event(), threading.Event()
    plain = till.deploy(ApprovalMiddleware("pay"))
    (call,) = plain.send("5").pending
    till.in_tool = lambda: (in_tool.set(), may_end.wait(60))

    with ThreadPoolExecutor(1) as pool:

        def overtaken(*args):
            pool.submit(till.chat.resume, call.approve())
            in_tool.wait(60)
            return read_answer(*args)

        monkeypatch.setattr("agentkit._calls.plain_run.read_answer", overtaken)
        try:
            with pytest.raises(ThreadBusyError):
                plain.resume(call.approve())
        finally:
            may_end.set()
    assert (till.paid, Inbox(till.agent, roles={}.get).unknown()) == ([5], [])


@pytest.mark.slow
def test_two_processes_get_the_same_click(bank):
    for _ in range(3):
        bank = replace(bank, plain=True).on_new_thread()
        answer, barrier, outcomes = (
            bank.pause()[0].approve(),
            processes.Barrier(2),
            processes.Queue(),
        )
        workers = [
            processes.Process(target=race, args=(bank, answer, barrier, outcomes)) for _ in "12"
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(60)
        assert (bank.paid, [worker.exitcode for worker in workers]) == ([5], [0, 0])


@pytest.mark.parametrize("then", ["the same click", "a sweep"])
def test_a_call_that_was_cut_off_is_unknown_and_the_inbox_lists_it(then):
    till = Till()
    plain = till.deploy(AuditMiddleware(), ApprovalMiddleware("pay"))
    inbox, (call,) = Inbox(till.agent, roles={}.get), plain.send("5").pending
    till.in_tool = raising(Crash())
    with pytest.raises(Crash):
        plain.resume(call.approve())
    inbox.sweep() if then == "a sweep" else plain.resume(call.approve())

    assert pick(entries(plain.read().state)[0], "status", "executed_args") == (
        "unknown",
        {"amount": 5},
    )
    assert (till.paid, [each.args for each in inbox.unknown()]) == ([5], [{"amount": 5}])


@pytest.mark.parametrize("through", ["chat", "plain"])
@pytest.mark.parametrize("stack", [[ApprovalMiddleware({"pay": {"when": lambda _: False}})], []])
def test_an_unknown_outcome_is_listed_though_nobody_was_asked(mode, through, stack):
    till = Till(mode)
    plain = till.deploy(*stack)
    till.in_tool = raising(OutcomeUnknownError())
    (till.chat if through == "chat" else plain).send("5")
    inbox = Inbox(till.agent, roles={"li": ["staff"]}.get)
    (call,) = inbox.unknown()

    inbox.resolve(call.id, happened=True, by="li")
    assert "did take effect" in results(plain.read().state)[-1].text
    assert (till.paid, inbox.unknown()) == ([5], [])


def test_a_sweep_leaves_a_plain_run_alone():
    till = Till()
    plain = till.deploy(ApprovalMiddleware("pay"))
    inbox, (call,) = Inbox(till.agent, roles={}.get), plain.send("5").pending

    def click(hang):
        till.in_tool = hang
        plain.resume(call.approve())

    with hanging(click) as wake:
        inbox.sweep()
        assert (inbox.unknown(), wake()) == ([], None)
    inbox.sweep()
    assert [m.text for m in plain.read().state["messages"][2:]] == ["已付5", "好。"]


def test_a_cancelled_call_stays_cancelled_under_a_replay():
    till = Till()
    plain = till.deploy(ApprovalMiddleware("pay"))
    (call,) = plain.send("5").pending
    paused_at = plain.history()[0].config
    Conversation(till.agent, till.thread_id).cancel()
    state = plain.run(Command(resume={call.id: {"type": "approve"}}), paused_at).state
    assert (till.paid, results(state)[0].text) == ([], "This call was cancelled before it ran.")


def test_a_cached_reply_makes_a_new_call_each_time():
    (pay, paid), reply = payments(), ScriptedModel([tool_call("pay", amount=5)]).invoke("付款")
    model = ScriptedModel(
        [lambda p: "好。" if p[-1].type == "tool" else reply.model_copy()], repeat=True
    )
    inner = build(model, ApprovalMiddleware("pay"), tools=[pay], checkpointer=None)

    @tool
    def delegate() -> str:
        """Ask the cashier."""
        return inner.invoke({"messages": "付款"})["messages"][-1].text

    plain = Plain(
        "invoke", build([tool_call("delegate"), tool_call("delegate"), "好。"], tools=[delegate])
    )
    (first,) = plain.send("付两次").pending
    (second,) = plain.resume(first.approve()).pending
    assert (plain.resume(second.approve()).text, paid) == ("好。", [5, 5])
