import asyncio
import multiprocessing
import socket
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from uuid import uuid4

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import BaseModel

from agentkit import AgentConfigError, AgentKitError, Conversation, LimitExceededError
from agentkit.middlewares import (
    ApprovalMiddleware,
    AuditMiddleware,
    ClientToolMiddleware,
    RateLimitMiddleware,
)
from agentkit.testing import ScriptedModel, tool_call
from tests.support import LOCATE, build, entries, get_weather, on_thread, payments, pick


def by_user(context):
    return context


def chatter():
    return ScriptedModel(["好。"], repeat=True)


def test_each_caller_has_a_count_of_model_calls_and_a_refusal_is_audited(talk):
    model = chatter()
    agent = build(model, AuditMiddleware(), RateLimitMiddleware("2/hour", key=by_user))
    turns = [talk(agent, context="li").send("你好") for _ in range(3)]
    assert len(model.prompts) == 2
    assert "rate limit of 2 per 1 hour" in turns[-1].text
    refusal = entries(turns[-1].state, "model")[-1]
    assert pick(refusal, "status", "usage", "error") == ("refused", None, turns[-1].text)
    assert talk(agent, context="wang").send("你好").text == "好。"


def test_parallel_tool_calls_past_the_limit_are_refused(talk):
    pay, paid = payments()
    calls = [*(tool_call("pay", amount=n) for n in range(5)), tool_call("get_weather", city="北京")]
    stack = [AuditMiddleware(), RateLimitMiddleware("2/hour", calls=[pay])]
    turn = talk(build([calls, "好。"], *stack, tools=[pay, get_weather])).send("付款")
    assert (len(paid), turn.text) == (2, "好。")
    outcomes = sorted((e["status"], e["executed_args"] is None) for e in entries(turn.state))
    assert outcomes == [("ok", False)] * 3 + [("refused", True)] * 3


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_a_call_may_wait_for_its_turn(talk):
    called = []
    model = ScriptedModel([lambda _: called.append(time.time()) or "好。"], repeat=True)
    chat, start = talk(build(model, RateLimitMiddleware("1/second", max_wait=30))), time.time()
    assert [chat.send("你好").text for _ in range(2)] == ["好。", "好。"]
    assert called[1] - start >= 1


async def test_waiting_leaves_the_loop_free_and_can_be_cancelled():
    chat = Conversation(build(chatter(), RateLimitMiddleware("1/hour", max_wait=7200)), "t")
    await chat.asend("你好")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(chat.asend("你好"), 0.3)


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("plain", [True, False])
def test_a_call_that_pauses_twice_counts_once(place, plain):
    stack = [ApprovalMiddleware("locate"), ClientToolMiddleware()]
    stack.insert(place, RateLimitMiddleware("2/hour", calls="tools"))
    agent = build(
        ScriptedModel([tool_call("locate"), "好。"], repeat=True), AuditMiddleware(), *stack
    )
    chat = Conversation(agent, "t")
    for _ in range(3):
        chat.send("哪？", [LOCATE])
        while pending := chat.pending():
            call = pending[0]
            answer = call.approve() if call.kind == "approval" else call.result("上海")
            try_it = partial(chat.resume, answer)
            if plain:
                try_it = partial(agent.invoke, Command(resume={call.id: answer.value}), on_thread())
            try:
                try_it()
            except LimitExceededError:  # it was approved, and so stays owed
                chat.cancel()
    last = "cancelled" if place else "refused"
    assert [e["status"] for e in entries(chat.recover().state)] == ["ok", "ok", last]


def test_a_pages_result_is_not_refused_by_a_worker_that_has_no_room():
    saver = InMemorySaver()
    first, second = (
        build(
            [tool_call("locate"), lambda prompt: prompt[-1].text],
            RateLimitMiddleware("1/hour", calls="tools"),
            ClientToolMiddleware(),
            checkpointer=saver,
        )
        for _ in range(2)
    )
    (call,) = Conversation(first, "t").send("哪？", [LOCATE]).pending
    Conversation(second, "other").send("哪？", [LOCATE])
    assert Conversation(second, "t").resume(call.result("上海")).text == "上海"


def served(url, user):
    agent = build(chatter(), RateLimitMiddleware("15/hour", key=by_user, storage=url))
    return sum(Conversation(agent, n, context=user).send("你好").text == "好。" for n in range(12))


@pytest.mark.slow
def test_workers_share_a_count_on_redis(redis_url):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert sum(pool.map(served, [redis_url] * 2, [uuid4().hex] * 2)) == 15


def test_no_call_passes_while_redis_is_away():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url, model = f"redis://:hunter2@127.0.0.1:{closed.getsockname()[1]}", chatter()
        with pytest.raises(AgentKitError, match="storage failed") as raised:
            Conversation(build(model, RateLimitMiddleware("5/hour", storage=url)), "t").send("你好")
    assert model.prompts == []
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_an_agent_that_owes_a_structured_response_raises_instead():
    class Answer(BaseModel):
        city: str

    sunk = []
    model = ScriptedModel([tool_call("Answer", city="北京")], repeat=True)
    stack = [AuditMiddleware(sink=sunk.append), RateLimitMiddleware("1/hour")]
    chat = Conversation(build(model, *stack, response_format=Answer), "t")
    chat.send("哪？")
    with pytest.raises(LimitExceededError, match="rate limit"):
        chat.send("哪？")
    assert sunk[-1]["status"] == "refused"


def test_several_limits_sit_in_one_agent():
    limits = [RateLimitMiddleware("9/hour"), RateLimitMiddleware("9/hour", key=by_user)]
    agent = build([AIMessage("好。")], *limits, RateLimitMiddleware("9/hour", calls="tools"))
    assert Conversation(agent, "t", context="li").send("你好").text == "好。"
    with pytest.raises(AgentConfigError, match="key returned None"):
        Conversation(agent, "no context").send("你好")


@pytest.mark.parametrize("key", [lambda caller: caller.user, lambda caller: caller["user"]])
def test_a_forgotten_context_is_named(key):
    agent = build(["好。"], RateLimitMiddleware("9/hour", key=key))
    with pytest.raises(AgentConfigError, match=r"key reads the context.*Pass context="):
        Conversation(agent, "no context").send("你好")
    with pytest.raises((AttributeError, TypeError)):
        Conversation(agent, "another mistake", context=7).send("你好")


@pytest.mark.parametrize(
    ("options", "culprit"),
    [
        ({"limit": "often"}, "'often'"),
        ({"limit": 10}, "10"),
        ({"limit": "1/second;5/minute"}, "several"),
        ({"limit": "0/minute"}, "at least one"),
        ({"calls": "search"}, "calls"),
        ({"key": "user"}, "key"),
        ({"max_wait": True}, "max_wait"),
        ({"storage": "redix://:hunter2@127.0.0.1"}, "storage"),
        ({"storage": "redis+x://:hunter2@127.0.0.1"}, "storage"),
    ],
)
def test_bad_options_are_refused(options, culprit):
    with pytest.raises(AgentConfigError, match=culprit) as raised:
        RateLimitMiddleware(**{"limit": "1/hour", **options})
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_equal_limits_with_other_names_keep_their_own_counts_on_redis(redis_url):
    stack = [RateLimitMiddleware("1/hour", storage=redis_url, name=uuid4().hex) for _ in range(2)]
    chat = Conversation(build(chatter(), *stack), "t")
    assert chat.send("你好").text == "好。"
    assert "rate limit" in chat.send("你好").text
