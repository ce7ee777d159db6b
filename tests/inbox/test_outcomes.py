"""A call is owed, of unknown outcome, or has run. None is taken for another."""

import asyncio
import time
from datetime import timedelta
from http.client import RemoteDisconnected

import httpx
import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain_core.tools import ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Interrupt

import agentkit.middlewares as pack
from agentkit import (
    AgentConfigError,
    Conversation,
    Inbox,
    InvalidAnswerError,
    LimitExceededError,
    create_middleware,
)
from agentkit.testing import tool_call
from tests.inbox.shop import raising
from tests.server.site import PAY as PAY_CALL
from tests.server.site import Site, serve
from tests.server.support import body, post, resolved, user
from tests.support import Plain, build, entries, payments, results

PAY = [tool_call("pay", amount=5), "好。"]


def caused(error, cause):
    error.__cause__ = cause
    return error


def http_error(status):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(status))


def failing(error, **options):
    attempts = []

    @tool
    def pay(amount: int) -> str:
        """Pay."""
        attempts.append(amount)
        raise error

    return pay.model_copy(update=options), attempts


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (TimeoutError(), "unknown"),
        (ConnectionResetError(), "unknown"),
        (RemoteDisconnected(), "unknown"),
        (httpx.ReadTimeout(""), "unknown"),
        (httpx.RemoteProtocolError(""), "unknown"),
        (http_error(504), "unknown"),
        (RuntimeError("server closed the connection unexpectedly"), "unknown"),
        (caused(RuntimeError(), TimeoutError()), "unknown"),
        (ExceptionGroup("", [ValueError(), TimeoutError()]), "unknown"),
        (caused(ToolException("Try again."), TimeoutError()), "unknown"),
        (caused(ConnectionRefusedError(), RemoteDisconnected()), "unknown"),
        (httpx.UnsupportedProtocol(""), "error"),
        (ToolException("No such account."), "error"),
        (ConnectionRefusedError(), "error"),
        (httpx.ConnectTimeout(""), "error"),
        (http_error(402), "error"),
        (ValueError(), "error"),
    ],
    ids=repr,
)
@pytest.mark.parametrize("mode", ["invoke", "astream"])
def test_a_request_with_no_answer_has_an_unknown_outcome(talk, error, status):
    pay, attempts = failing(error, handle_tool_error=True)
    stack = (
        pack.AuditMiddleware(),
        pack.ApprovalMiddleware("pay"),
        ToolRetryMiddleware(initial_delay=0),
    )
    chat = talk(agent := build(PAY, *stack, tools=[pay]))
    state = chat.resume(chat.send("付款").pending[0].approve()).state
    assert (entries(state)[0]["status"], attempts) == (status, [5])
    assert len(Inbox(agent, roles={}.get).unknown()) == (status == "unknown")
    assert ("has to be checked" in results(state)[0].text) == (status == "unknown")


def test_a_timeout_under_the_rules_threshold_is_unknown_and_not_retried(mode):
    pay, attempts = failing(TimeoutError())
    approval = pack.ApprovalMiddleware({"pay": {"when": lambda request: False}})
    agent = build(PAY, approval, ToolRetryMiddleware(initial_delay=0), tools=[pay])
    Plain(mode, agent).send("付款")
    assert (attempts, len(Inbox(agent, roles={}.get).unknown())) == ([5], 1)


def test_a_tool_that_is_safe_to_repeat_is_unknown_once_its_retries_have_timed_out(talk):
    pay, attempts = failing(TimeoutError())
    approval = pack.ApprovalMiddleware({"pay": {"safe_to_repeat": True}})
    retry = ToolRetryMiddleware(max_retries=1, initial_delay=0)
    chat = talk(agent := build(PAY, pack.AuditMiddleware(), approval, retry, tools=[pay]))
    state = chat.resume(chat.send("付款").pending[0].approve()).state
    assert (attempts, entries(state)[0]["status"]) == ([5, 5], "unknown")
    assert len(Inbox(agent, roles={}.get).unknown()) == 1


def test_a_sweep_repeats_a_safe_tool_that_timed_out(shop):
    shop.deploy(safe_to_repeat=True).in_tool = raising(TimeoutError())
    shop.ask(80)
    assert shop.approve("li").outcome is None
    shop.inbox.sweep()
    assert (shop.inbox.history()[0].outcome, len(set(shop.keys)), len(shop.keys)) == ("ok", 1, 2)


def test_an_approved_call_waits_out_a_rate_limit_however_long(shop, clock, detach, monkeypatch):
    shop.deploy(after=[pack.RateLimitMiddleware("1/day", calls="tools")], detach=detach)
    for yuan in (80, 90):
        shop.ask(yuan)
        review = shop.approve("li")
    for _ in range(8):  # more often than a failing run is tried
        clock.advance(timedelta(days=1))
        shop.inbox.sweep()
    assert (review.outcome, shop.inbox.history()[0].outcome, shop.paid) == (None, None, [80])
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 86_401)
    clock.advance(timedelta(days=1))
    shop.inbox.sweep()
    assert (shop.inbox.history()[0].outcome, shop.paid, shop.said) == (
        "ok",
        [80, 90],
        "结果：已退90",
    )


def test_a_users_own_approval_stays_owed_under_a_rate_limit(talk, monkeypatch):
    (pay, paid), calls = payments(), [tool_call("pay", amount=n) for n in (5, 6)]
    stack = pack.ApprovalMiddleware("pay"), pack.RateLimitMiddleware("1/hour", calls=[pay])
    chat = talk(build([*calls, "好。"], *stack, tools=[pay]))
    (second,) = chat.resume(chat.send("付款").pending[0].approve()).pending
    with pytest.raises(LimitExceededError, match="stays approved") as raised:
        chat.resume(second.approve())
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + raised.value.retry_in)
    assert (chat.recover().text, paid) == ("好。", [5, 6])


def test_an_approved_call_waits_for_an_inbox_that_has_the_context(shop, detach, caplog):
    policy = pack.ToolPolicyMiddleware(lambda name, context: context["role"] == "customer")
    shop.deploy(before=[policy], detach=detach)
    shop.chat_on(shop.thread_id, context={"role": "customer"}).send("退 80")
    assert shop.approve("li").outcome is None
    for _ in range(8):
        shop.inbox.sweep()
    assert (shop.paid, "Pass context= to the Inbox" in caplog.text) == ([], True)
    shop.deploy(before=[policy], detach=detach, inbox={"context": lambda _: {"role": "customer"}})
    shop.inbox.sweep()
    assert (shop.paid, shop.inbox.history()[0].outcome) == ([80], "ok")


def test_an_approved_call_waits_for_a_policy_whose_store_is_down(shop, clock):
    outage = [lambda: None]
    shop.deploy(before=[pack.ToolPolicyMiddleware(lambda *_: not outage[0]())]).ask(80)
    outage[0] = raising(ConnectionRefusedError())
    assert (shop.approve("li").outcome, shop.paid) == (None, [])
    clock.advance(timedelta(minutes=1))
    shop.inbox.sweep()
    assert shop.paid == [80]


async def test_a_tool_that_is_async_only_waits_for_an_async_caller():
    paid = []

    async def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "已付"

    agent = build(PAY, pack.ApprovalMiddleware({"pay": {"reviewers": ["staff"]}}), tools=[pay])
    inbox, chat = Inbox(agent, roles=lambda _: ["staff"]), Conversation(agent, "t", user="zhang")
    chat.send("付款")
    assert inbox.decide(inbox.pending()[0].approve(by="li")).outcome is None
    inbox.sweep()
    with pytest.raises(AgentConfigError, match="async only"):
        chat.recover()
    await inbox.asweep()
    assert (paid, inbox.history()[0].outcome) == ([5], "ok")


def test_a_limit_on_the_reply_does_not_invite_a_second_payment(talk):
    pay, paid = payments()
    chat = talk(build(PAY, pack.RateLimitMiddleware("1/hour"), tools=[pay]))
    text = chat.send("付款").text
    assert (paid, "so far stands" in text, "again" in text) == ([5], True, False)
    assert "Try again" in chat.send("你好").text


def test_nor_does_a_failure_on_the_route():
    site = Site([PAY_CALL, TimeoutError()])
    events = site.post(body(resume=[resolved(site.pause()[0], approved=True)]))
    assert (site.paid, events[-1]["code"]) == ([5], "run_failed")
    assert "do not ask for it again" in events[-1]["message"]


class DropsSchemas(JsonPlusSerializer):
    """As that of the Redis checkpointer does."""

    def dumps_typed(self, obj):
        if isinstance(obj, list | tuple) and obj and isinstance(obj[0], Interrupt):
            obj = [Interrupt(each.value, each.id) for each in obj]
        return super().dumps_typed(obj)


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_question_keeps_its_schema_though_the_checkpoint_drops_it(is_ours):
    (pay, paid), rules = payments(), {"pay": {"allowed_decisions": ["edit", "reject"]}}
    layer = (
        pack.ApprovalMiddleware(rules)
        if is_ours
        else HumanInTheLoopMiddleware(rules, interrupt_mode="per_call")
    )
    agent = build(PAY, layer, tools=[pay], checkpointer=InMemorySaver(serde=DropsSchemas()))
    client, chat = serve(agent), Conversation(agent, "li/t")
    post(client, body(user("付款"), tools=[]))
    (shown,) = post(client, body(tools=[])).outcome["interrupts"]
    assert "amount" in str(shown["metadata"]["argsSchema"])
    (call,) = chat.pending()
    assert call.allowed_decisions == ("edit", "reject")
    with pytest.raises(InvalidAnswerError):
        chat.resume(call.approve())
    assert (chat.resume(call.edit({"amount": 4})).text, paid) == ("好。", [4])


def test_a_timeout_after_langchains_approval_is_unknown_too(talk):
    pay, attempts = failing(TimeoutError())
    theirs = HumanInTheLoopMiddleware({"pay": True}, interrupt_mode="per_call")
    stack = pack.AuditMiddleware(), theirs, ToolRetryMiddleware(initial_delay=0)
    chat = talk(build(PAY, *stack, tools=[pay]))
    state = chat.resume(chat.send("付款").pending[0].approve()).state
    assert (entries(state)[0]["status"], attempts) == ("unknown", [5])


async def test_a_call_under_the_threshold_that_is_cancelled_midway_is_not_made_again():
    paying, attempts = asyncio.Event(), []

    async def pay(amount: int) -> str:
        """Pay."""
        attempts.append(amount)
        paying.set()
        await asyncio.sleep(0 if attempts[1:] else 60)

    approval = pack.ApprovalMiddleware({"pay": {"when": lambda request: False}})
    chat = Conversation(build(PAY, pack.AuditMiddleware(), approval, tools=[pay]), "t")
    task = asyncio.create_task(chat.asend("付款"))
    await paying.wait()
    task.cancel()
    await asyncio.wait([task])
    assert (entries((await chat.arecover()).state)[0]["status"], attempts) == ("unknown", [5])


def test_a_wrapper_that_fails_after_the_payment_does_not_make_it_a_failure(talk):
    def spoil(request):
        yield request
        raise KeyError

    (pay, paid), retry = payments(), ToolRetryMiddleware(initial_delay=0)
    stack = retry, create_middleware("spoil", wrap_tool_call=spoil), pack.ApprovalMiddleware("pay")
    chat = talk(build(PAY, pack.AuditMiddleware(), *stack, tools=[pay]))
    state = chat.resume(chat.send("付款").pending[0].approve()).state
    assert (paid, entries(state)[0]["status"]) == ([5], "ok")
    assert results(state)[0].text.startswith("This call ran")


@pytest.mark.parametrize(
    ("error", "outcome"), [(PermissionError(), "not_run"), (httpx.ConnectError(""), None)]
)
def test_only_an_outage_of_the_policy_keeps_a_call_owed(shop, error, outcome):
    outage = [lambda: None]
    shop.deploy(before=[pack.ToolPolicyMiddleware(lambda *_: not outage[0]())]).ask(80)
    outage[0] = raising(error)
    assert (shop.approve("li").outcome, shop.paid) == (outcome, [])
