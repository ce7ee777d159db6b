"""Stale, invalid, partial and late answers."""

import itertools
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.types import Command
from pydantic import BaseModel, field_validator

from agentkit import InvalidAnswerError, StaleAnswerError
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ClientToolMiddleware
from agentkit.testing import tool_call
from tests.support import LOCATE, build, entries, on_thread, payments, pick, results


@pytest.fixture
def paying(db, durable):
    def paying(replies, rule=True):
        pay, paid = payments()
        pack = AuditMiddleware(), ApprovalMiddleware({"pay": rule}), ClientToolMiddleware()
        return durable(build(replies, *pack, tools=[pay], checkpointer=db.saver)), paid

    return paying


def test_an_old_unknown_or_foreign_answer_never_answers_another_question(paying):
    same_call = tool_call("pay", amount=5, call_id="same")
    (chat, paid), (other, _) = (paying([same_call, same_call, "好。"]) for _ in "12")
    (first,), (foreign,) = chat.send("付款").pending, other.send("付款").pending
    (second,) = chat.resume(first.approve()).pending
    for stale in (first, foreign, replace(second, id="nonsense")):
        with pytest.raises(StaleAnswerError):
            chat.resume(second.approve(), stale.approve())
    assert (paid, chat.pending()) == ([5], [second])


def test_one_invalid_answer_stops_the_whole_batch(paying):
    calls = [tool_call("pay", amount=1), tool_call("pay", amount=2), tool_call("locate")]
    chat, paid = paying([calls, "好。"], {"allowed_decisions": ["approve", "edit", "reject"]})
    good, bad, located = pending = chat.send("付款", [LOCATE]).pending
    for invalid, complaint in [
        (bad.respond("好"), "allowed decisions are approve, edit, reject"),
        (bad.edit({"amount": "很多"}), "amount: Input should be a valid integer"),
        (bad.edit({}), "amount: Field required"),
        (bad.edit({"amount": 1, "ntoe": "x"}), "no argument 'ntoe'"),
        (bad.edit([1]), "dict of arguments"),
        (bad.reject(3), "must be text"),
        (bad.reject("x" * 2**20), "limit"),
        (bad.approve(by=3), "must be text"),
        (bad.result(1), r"use approve\(\)"),
        (located.approve(), r"use result\(\)"),
        (located.error(None), "must be text"),
        (good.reject(), "two different answers"),
        ([bad.approve()], r"resume\(\*answers\)"),
    ]:
        with pytest.raises(InvalidAnswerError, match=complaint):
            chat.resume(good.approve(), invalid)
        assert (paid, chat.pending()) == ([], pending)
    chat.resume(good.approve(), good.approve(), bad.reject(), located.result(1))
    assert paid == [1]


def test_an_edit_meets_the_tools_own_validators_before_anything_runs(talk):
    class Payment(BaseModel):
        amount: int

        @field_validator("amount")
        @classmethod
        def even(cls, amount):
            assert amount % 2 == 0, "偶数"
            return amount

    paid = []
    pay = tool("pay", args_schema=Payment, description="Pay.")(lambda amount: paid.append(amount))
    chat = talk(build([[tool_call("pay", amount=2)] * 2], ApprovalMiddleware("pay"), tools=[pay]))
    first, second = chat.send("付款").pending
    with pytest.raises(InvalidAnswerError, match="偶数"):
        chat.resume(first.approve(), second.edit({"amount": 3}))
    assert paid == []


def test_some_answers_proceed_in_any_order(paying):
    for order in itertools.permutations(range(3)):
        chat, paid = paying([[tool_call("pay", amount=n) for n in range(3)], "好。"])
        calls = chat.send("付款").pending
        for done, n in enumerate(order, 1):
            turn = chat.resume(calls[n].approve())
            assert paid == list(order[:done])
            assert turn.pending == [call for call in calls if call.args["amount"] not in paid]
        assert [m.text for m in results(turn.state)] == ["已付0", "已付1", "已付2"]


@pytest.mark.parametrize("call_id", ["same", "", None, "a|b:c\n'中"])
def test_nothing_rests_on_the_providers_call_ids(paying, call_id):
    reply = AIMessage(
        "", tool_calls=[tool_call("pay", amount=n, call_id=call_id) for n in (1, 2, 3)]
    )
    chat, paid = paying([reply, reply, "好。"])
    one, two, three = chat.send("付款").pending
    chat.resume(two.approve(by="二"))
    one, _, _ = chat.resume(one.reject(by="一"), three.edit({"amount": 30}, by="三")).pending
    chat.resume(one.approve())
    state = chat.send("算了").state
    assert paid == [2, 30, 1]
    assert [(e["args"]["amount"], e["status"], e["by"]) for e in entries(state)] == [
        (1, "rejected", "一"),
        (2, "ok", "二"),
        (3, "ok", "三"),
        (1, "ok", None),
        (2, "cancelled", None),
        (3, "cancelled", None),
    ]


def outwait(call):
    time.sleep(max(0, (call.expires_at - datetime.now(UTC)).total_seconds()) + 0.01)


@pytest.mark.parametrize("closer", ["resume", "recover", "send"])
@pytest.mark.slow
def test_a_question_past_its_deadline_closes_as_expired(paying, closer):
    chat, paid = paying(
        [tool_call("pay", amount=5), "好。"], {"expires_after": timedelta(seconds=1.5)}
    )
    (call,) = chat.send("付款").pending
    outwait(call)
    assert chat.pending() == []
    if closer == "resume":
        with pytest.raises(StaleAnswerError, match="expired"):
            chat.resume(call.approve())
    turn = chat.send("算了") if closer == "send" else chat.recover()
    assert pick(entries(turn.state)[0], "status", "executed_args") == ("expired", None)
    assert (paid, turn.text) == ([], "好。")


@pytest.mark.slow
def test_a_deadline_stays_put_and_a_timely_approval_outlives_a_crash(bank):
    bank = replace(bank, rule={"expires_after": timedelta(seconds=4)})
    bank.killed("never", "pending")  # starts the fork server ahead of the deadline
    approval, located = bank.pause()
    assert bank.call("resume", located.result(1)).pending == [approval]
    assert bank.killed("after ledger write 1", "resume", approval.approve())
    outwait(approval)
    bank.call("recover")
    assert bank.paid == [5]


def test_a_plain_resume_cannot_approve_past_the_deadline():
    pay, paid = payments()
    approval = ApprovalMiddleware({"pay": {"expires_after": timedelta(seconds=1)}})
    agent = build([tool_call("pay", amount=5), "好。"], approval, tools=[pay])
    (pause,) = agent.invoke({"messages": "付款"}, on_thread())["__interrupt__"]
    time.sleep(1)
    state = agent.invoke(Command(resume={pause.id: {"type": "approve"}}), on_thread())
    assert (paid, "expired" in results(state)[0].text) == ([], True)
