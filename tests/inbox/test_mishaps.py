"""Races, careless callers, and functions of the application's that misbehave."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest
from sqlalchemy import Engine, event

from agentkit import AgentConfigError, NotAllowedError, OutcomeUnknownError, StaleAnswerError
from agentkit.middlewares import ApprovalMiddleware
from tests.inbox.shop import DAY, Shop, raising, who
from tests.support import Crash

on_sqlite = pytest.mark.parametrize("setting", [("sqlite", "invoke")])


class Confirm(ApprovalMiddleware): ...


def meanwhile(shop, act):
    """Roles that let something else happen while one decision is on its way."""
    acts = [act]

    def roles(name):
        while acts:
            acts.pop()()
        return shop.roles.get(name)

    return {"roles": roles}


@on_sqlite
@pytest.mark.parametrize("by", ["deadline", "sweep", "cancel", "edit", "reject", "delete"])
def test_an_approval_that_is_overtaken_approves_nothing(shop, clock, detach, by):
    act = {
        "deadline": lambda: clock.advance(DAY),
        "sweep": lambda: (clock.advance(DAY), shop.inbox.sweep()),
        "cancel": lambda: shop.chat.cancel(),
        "edit": lambda: shop.inbox.decide(call.edit({"yuan": 9000}, by="zhao")),
        "reject": lambda: shop.inbox.decide(call.reject(by="zhao")),
        "delete": lambda: shop.chat.delete(),
    }[by]
    call = shop.deploy(detach=detach, expires_after=DAY, inbox=meanwhile(shop, act)).ask(80)
    with pytest.raises(StaleAnswerError):
        shop.inbox.decide(call.approve(by="chen"))
    shop.inbox.sweep()
    assert (shop.paid, shop.inbox.history(by="chen")) == ([], [])


@on_sqlite
def test_two_approvals_at_once_both_count(shop, detach):
    other = meanwhile(shop, lambda: shop.approve("wang"))
    call = shop.deploy(detach=detach, inbox=other).ask(9000)
    review = shop.inbox.decide(call.approve(by="li"))
    assert (who(review.decisions), shop.paid) == ([("wang", "approve"), ("li", "approve")], [9000])


@on_sqlite
def test_cancel_stops_an_approved_call_that_has_not_started(shop, detach):
    shop.deploy(detach=detach).ask(80)
    with shop.busy():
        shop.approve("li")
    shop.chat.cancel()
    shop.inbox.sweep()
    (review,) = shop.inbox.history()
    assert (shop.paid, review.status, review.outcome) == ([], "withdrawn", "not_run")
    assert shop.statuses[-1] == "cancelled"


@on_sqlite
def test_a_review_is_listed_though_its_run_dies_as_it_pauses(shop, monkeypatch):
    read = shop.deploy().db.saver.get_tuple

    def dies_once_paused(config):
        if (saved := read(config)) and "__interrupt__" in str(saved.pending_writes):
            raise Crash
        return saved

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(shop.db.saver, "get_tuple", dies_once_paused)
        shop.chat.send("退 80")
    (call,) = shop.inbox.pending()
    shop.chat_on(shop.thread_id, user=None).recover()
    assert shop.inbox.pending() == [call]
    with pytest.raises(NotAllowedError):
        shop.inbox.decide(call.approve(by="zhang"))


def test_a_run_stays_its_starters_when_the_application_recovers_it(shop):
    shop.deploy().in_model = raising(TimeoutError)
    with pytest.raises(TimeoutError):
        shop.chat.send("退 80")
    shop.chat_on(shop.thread_id, user=None).recover()
    assert [call.user for call in shop.inbox.pending()] == ["zhang"]


@on_sqlite
def test_an_edit_does_not_shed_a_seat_that_only_a_deploy_has_dropped(shop, detach):
    call = shop.deploy(detach=detach).ask(9000)
    shop.deploy(detach=detach, reviewers=["staff"])
    review = shop.inbox.decide(call.edit({"yuan": 9001}, by="li"))
    assert (review.waiting_for, shop.paid) == (("manager",), [])


@on_sqlite
def test_history_finds_an_approval_that_a_tighter_rule_carried_to_a_new_review(shop, detach):
    shop.deploy(detach=detach).ask(80)
    with shop.busy():
        shop.approve("li")
    shop.deploy(detach=detach, reviewers=["staff", "manager"]).inbox.sweep()
    shop.approve("wang")
    assert [review.outcome for review in shop.inbox.history(by="li")] == ["ok", "passed_on"]


@on_sqlite
def test_notify_cannot_change_what_is_reviewed(shop, detach):
    shop.notify = lambda sent: sent.call.args.update(reason="***")
    call = shop.deploy(detach=detach).ask(80)
    shop.inbox.sweep()
    assert shop.inbox.pending() == [call]


@on_sqlite
@pytest.mark.parametrize("broken", ["roles", "context"])
def test_a_function_that_raises_stores_no_approval(shop, broken):
    fail = raising(ConnectionError)
    call = shop.deploy(inbox={broken: lambda name: fail() or ["staff"]}).ask(80)
    with pytest.raises(ConnectionError):
        shop.inbox.decide(call.approve(by="li"))
    assert (shop.inbox.pending(), shop.approve("li").outcome) == ([call], "ok")


@on_sqlite
def test_a_review_expires_on_a_thread_that_sweeps_have_given_up(shop, clock, detach):
    fail = raising(ConnectionError, times=99)
    shop.deploy(detach=True, inbox={"context": lambda user: fail()}).ask(70)
    shop.deploy(detach=detach, expires_after=2 * DAY, inbox={"context": lambda user: fail()})
    shop.ask(80)
    shop.inbox.decide(shop.inbox.pending()[0].reject(by="li"))
    for _ in range(8):
        clock.advance(timedelta(hours=7))
        shop.inbox.sweep()
    assert [review.status for review in shop.inbox.history()] == ["expired", "rejected"]


def test_odd_names(shop):
    shop.roles |= {name: ["staff"] for name in ("李\u3000四", "zhang\u200b", "a\0b", "\ud800")}
    call = shop.deploy().ask(80)
    for name in ("zhang\u200b", "a\0b", "\ud800"):
        with pytest.raises(NotAllowedError):
            shop.inbox.decide(call.approve(by=name))
    shop.approve("李\u3000四")
    assert len(shop.inbox.history(by="李\u3000四")) == 1
    for wanted in ({"by": "a\0b"}, {"name": "\ud800"}, {"by": ["li"]}, {"after": "id"}):
        with pytest.raises(AgentConfigError, match=next(iter(wanted))):
            shop.inbox.history(**wanted)


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_a_sweep_that_cannot_use_the_checkpointer_says_so_and_costs_no_try(sqlite_store, mode):
    with sqlite_store.open(mode) as db:
        shop = Shop(db).deploy()
        shop.in_model = raising(TimeoutError)
        with suppress(TimeoutError):
            shop.chat.send("在吗")

        async def job():
            shop.inbox.inbox.sweep()

        with pytest.raises(AgentConfigError, match="asweep"):
            db.wait(job()) if db.wait else asyncio.run(shop.inbox.inbox.asweep())
        shop.inbox.sweep()
        assert shop.said == "在的。"


@on_sqlite
def test_another_agents_inbox_cannot_decide(shop):
    call = shop.deploy().ask(80)
    with pytest.raises(StaleAnswerError):
        Shop(shop.db).deploy().inbox.decide(call.reject(by="li"))


@on_sqlite
def test_a_stranger_cannot_resolve_a_users_own_call(shop):
    shop.deploy(reviewers=None).in_tool = raising(OutcomeUnknownError)
    shop.chat.resume(shop.chat.send("退 80").pending[0].approve())
    (call,) = shop.inbox.unknown()
    with pytest.raises(NotAllowedError, match="no role"):
        shop.inbox.resolve(call.id, happened=True, by="stranger")
    shop.inbox.resolve(call.id, happened=True, by="zhang")


@on_sqlite
def test_the_requester_cannot_resolve_whoever_recovered_the_thread(shop, detach):
    shop.deploy(detach=detach).ask(80)
    shop.in_tool = raising(Crash)
    with pytest.raises(Crash):
        shop.approve("li")
    shop.chat_on(shop.thread_id, user=None).recover()
    with pytest.raises(NotAllowedError):
        shop.inbox.resolve(shop.inbox.unknown()[0].id, happened=False, by="zhang")


@on_sqlite
def test_a_delivery_leaves_the_user_time_for_a_question_that_another_has_raised(shop, clock):
    shop.deploy(detach=True, after=[Confirm("refund")]).chat.send("退 80 90")
    with shop.busy():
        shop.approve("li", "li")
    clock.advance(timedelta(minutes=10))
    for _ in "12":
        shop.inbox.sweep()
        shop.inbox.sweep()
        shop.chat.resume(shop.chat.pending()[0].approve())
    assert sorted(shop.paid) == [80, 90]


@on_sqlite
def test_a_review_that_cannot_be_read_holds_up_no_other(shop, clock, monkeypatch):
    shop.deploy(detach=True, expires_after=DAY).chat_on("broken").send("退 70")
    shop.chat.send("退 80")
    read = shop.db.saver.serde.loads_typed

    def loads_typed(data):
        if isinstance(value := read(data), dict) and value.get("proposed_args") == {"yuan": 70}:
            raise ValueError("Its key is lost.")
        return value

    monkeypatch.setattr(shop.db.saver.serde, "loads_typed", loads_typed)
    clock.advance(DAY)
    shop.inbox.sweep()
    assert ("expired" in shop.said, [e.kind for e in shop.events]) == (True, ["opened", "closed"])


@pytest.mark.parametrize("setting", [("sqlite", "ainvoke")])
def test_async_methods_keep_the_ledger_and_sync_functions_off_the_loop(shop, clock, detach):
    on_the_loop = []

    def note(*_):
        with suppress(RuntimeError):
            on_the_loop.append(asyncio.get_running_loop())
        return ["staff"]

    event.listen(Engine, "before_cursor_execute", note)
    try:
        functions = dict.fromkeys(("roles", "context", "notify"), note)
        shop.deploy(detach=detach, expires_after=DAY, inbox=functions).ask(80)
        shop.in_tool = raising(OutcomeUnknownError)
        shop.approve("li")
        shop.inbox.resolve(shop.inbox.unknown()[0].id, happened=True, by="li")
        shop.ask(90)
        clock.advance(DAY)
        shop.inbox.sweep()
        assert len(shop.inbox.history()) == 2
        shop.chat.delete()
    finally:
        event.remove(Engine, "before_cursor_execute", note)
    assert on_the_loop == []


class BadRequestError(Exception):
    status_code = 400


@on_sqlite
def test_an_unknown_outcome_is_listed_though_the_provider_refuses_the_next_call(shop):
    (call,) = shop.deploy(reviewers=None).chat.send("退 80").pending
    shop.in_tool, shop.in_model = raising(OutcomeUnknownError("?")), raising(BadRequestError())
    with pytest.raises(BadRequestError):
        shop.chat.resume(call.approve())
    assert [each.args["yuan"] for each in shop.inbox.unknown()] == [80]


@on_sqlite
def test_a_tools_400_is_not_taken_for_the_providers_refusal(shop):
    shop.deploy(removed=True).in_tool = raising(BadRequestError())
    with pytest.raises(BadRequestError):
        shop.chat.send("退 80")
    shop.inbox.sweep()
    assert shop.said == "结果：已退80"
