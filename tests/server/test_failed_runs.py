"""A run that fails leaves a thread that the client can go on with."""

import sqlite3
from contextlib import closing

import pytest
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver

from agentkit import Ledger
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware
from agentkit.testing import ScriptedModel, tool_call
from tests.server.site import PAY, WEATHER, Site, serve
from tests.server.support import body, cancelled, eventually, post, resolved, user
from tests.support import build, on_thread, payments


@pytest.fixture(params=["async", "sync"])
def saver(request):
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        yield InMemorySaver() if request.param == "async" else SqliteSaver(connection)


def test_a_tool_that_always_raises_does_not_hide_the_approvals_beside_it(saver, tmp_path):
    (pay, paid), tries = payments(), []

    @tool
    def broken() -> str:
        """Fail, once both approvals have been asked for."""
        tries.append(1)
        eventually(lambda: len(agent.get_state(on_thread("li/t")).interrupts) == 2 or tries[1:])
        raise RuntimeError

    replies = [[PAY, tool_call("pay", amount=6), tool_call("broken")], "好。"]
    pack = AuditMiddleware(), ApprovalMiddleware("pay")
    agent = build(replies, *pack, tools=[pay, broken], checkpointer=saver)
    client = serve(agent, ledger=Ledger(f"sqlite:///{tmp_path / 'ledger.db'}"))

    def send(*messages, **more):
        return post(client, body(*messages, tools=[], **more))

    assert send(user("付款"))[-1]["code"] == "run_failed"
    first, second = send().outcome["interrupts"]
    assert tries == [1]
    approval = resolved(first, approved=True)
    assert send(resume=[approval])[-1]["code"] == "run_failed"
    assert send(resume=[approval]).outcome["interrupts"] == [second]
    assert send(user("算了"), resume=[cancelled(second)]).text == "好。"
    assert paid in ([], [5])  # the failure may have cut the approved call off


def test_a_message_stays_old_after_its_run_has_failed_and_it_has_been_summarized():
    summary = ScriptedModel(["摘要"], repeat=True)
    summarize = SummarizationMiddleware(summary, trigger=("messages", 3), keep=("messages", 2))
    site, request = Site([WEATHER, TimeoutError(), "晴。"], summarize), body(user("天气"))
    assert site.post(request)[-1]["code"] == "run_failed"
    site.post(request)
    assert [prompt[-1].text for prompt in site.model.prompts] == ["天气", "北京晴", "北京晴"]


@pytest.mark.parametrize("paused", [False, True])
def test_a_message_that_was_never_stored_is_still_new(monkeypatch, paused):
    site = Site([PAY if paused else "你好。", "好。"])
    interrupts = site.post(body(user("付款"))).outcome.get("interrupts", [])
    request = body(user("别的"), resume=[cancelled(asked) for asked in interrupts])
    saver = site.agent.checkpointer
    store = saver.put

    def refuse_input(config, checkpoint, *rest):
        if "别的" in repr(checkpoint):
            raise OSError("the disk is full")
        return store(config, checkpoint, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(saver, "put", refuse_input)
        assert site.post(request)[-1]["code"] == "run_failed"
    assert [message["content"] for message in site.post(request).messages[-2:]] == ["别的", "好。"]
