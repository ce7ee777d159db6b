"""A review stays true through updates, limits, repeated requests, restores and cut-off erasures."""

import re
import sqlite3
import sys
import threading
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import sqlalchemy
from langchain.agents.middleware import SummarizationMiddleware, ToolCallLimitMiddleware

import agentkit
from agentkit import (
    Conversation,
    Inbox,
    InvalidAnswerError,
    Ledger,
    OutcomeUnknownError,
    StaleAnswerError,
    create_agent,
)
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ClientToolMiddleware
from agentkit.testing import ScriptedModel, tool_call
from tests.hitl.bank import in_workflow
from tests.inbox.shop import DAY, Shop
from tests.server.site import serve
from tests.server.support import body, post, user
from tests.support import LOCATE, Crash, Plain, build, entries, payments, pick

on_sqlite = pytest.mark.parametrize("setting", [("sqlite", "invoke")])


def test_update_state_leaves_a_half_approved_review_as_it_is(shop):
    call = shop.deploy().ask(9000)
    shop.approve("li")
    Plain(shop.db.mode, shop.agent, shop.thread_id, wait=shop.db.wait).update({"messages": []})
    assert [each.id for each in shop.chat.pending()] == [call.id]
    assert (shop.approve("wang").outcome, shop.paid) == ("ok", [9000])


@pytest.mark.parametrize(("decision", "payments_made"), [("approve", [5]), ("reject", [])])
def test_a_call_that_joined_a_review_never_runs_by_itself(decision, payments_made):
    (pay, paid), asks, call = payments(), [True], tool_call("pay", amount=5)
    rule = {"reviewers": ["staff"], "detach": True, "when": lambda request: asks[0]}
    script = [call, "已提交。", [call, tool_call("locate")], "好。", "好。"]
    agent = build(script, ApprovalMiddleware({"pay": rule}), ClientToolMiddleware(), tools=[pay])
    chat, inbox = Conversation(agent, "t", user="zhang"), Inbox(agent, roles={"li": ["staff"]}.get)
    chat.send("付款")
    (located,) = chat.send("再付一次", [LOCATE]).pending
    inbox.decide(getattr(inbox.pending()[0], decision)(by="li"))
    asks[0] = False
    agent.update_state({"configurable": {"thread_id": "t"}}, {"messages": []})
    chat.resume(located.result("上海"))
    inbox.sweep()
    assert (paid, len(inbox.history())) == (payments_made, 1)


def test_a_limit_counts_a_detached_call_once(shop):
    shop.deploy(detach=True, before=[ToolCallLimitMiddleware(thread_limit=1)]).ask(80)
    assert (shop.approve("li").outcome, shop.paid) == ("ok", [80])


def test_cancel_withdraws_an_approved_call_that_waits_for_the_users_question(shop, clock):
    shop.deploy(detach=True).ask(80)
    shop.chat.send("定位", [LOCATE])
    shop.approve("li")
    shop.chat.cancel()
    clock.advance(DAY)
    shop.inbox.sweep()
    assert (shop.paid, shop.inbox.history()[0].status) == ([], "withdrawn")


@on_sqlite
@pytest.mark.parametrize("decision", ["approve", "reject"])
def test_the_same_request_under_a_new_run_id_leaves_the_review_standing(shop, detach, decision):
    shop.thread_id, message = "zhang/t", user("退 9000")
    client = serve(shop.deploy(detach=detach).agent, ledger=shop.db.ledger, allow_rewind=True)
    post(client, body(message, runId="1"), "zhang")
    shop.inbox.decide(getattr(shop.inbox.pending()[0], decision)(by="li"))
    before = shop.inbox.pending(), shop.inbox.history(), shop.state

    assert post(client, body(message, runId="2"), "zhang")[-1]["type"] == "RUN_FINISHED"
    assert (shop.inbox.pending(), shop.inbox.history(), shop.state) == before


def test_a_tab_cannot_replay_a_deleted_thread_however_much_has_been_said_since():
    pay, paid = payments()
    model = ScriptedModel(
        [lambda p: tool_call("pay", amount=5) if p[-1].text == "付" else "好。"], repeat=True
    )
    client = serve(agent := build(model, ClientToolMiddleware(), tools=[pay]))
    post(client, request := body(user("付")), "li")
    Conversation(agent, "li/t").delete()
    post(client, body(*(user(str(n)) for n in range(5_001)), threadId="other"), "li")
    assert (post(client, request, "li").messages, paid) == ([], [5])


@on_sqlite
def test_a_workflows_resolution_reaches_the_sink_masked_though_the_trail_is_bounded(shop):
    def pay(card: str) -> str:
        """Pay."""
        raise OutcomeUnknownError

    audit = AuditMiddleware(sink=shop.sunk.append, mask=["card"], keep=1)
    cashier = create_agent(
        ScriptedModel([tool_call("pay", card="6222"), "待查。"]), [pay], middleware=[audit]
    )
    workflow = in_workflow(cashier, shop.db.saver)
    Conversation(workflow, "t", user="zhang").send("付款")
    inbox = agentkit.Inbox(workflow, roles=shop.roles.get)
    inbox.resolve(inbox.unknown()[0].id, happened=True, by="li")

    (entry,) = entries(Conversation(workflow, "t").recover().state)
    assert pick(entry, "status", "by", "executed_args") == ("ok", "li", {"card": "***"})
    assert (shop.sunk[-1], "6222" in str(shop.sunk)) == (entry, False)


@contextmanager
def restored(path):
    """A backup is taken as this begins, and put back as it ends."""
    with closing(sqlite3.connect(path)) as live, closing(sqlite3.connect(":memory:")) as backup:
        live.backup(backup)
        yield
        backup.backup(live)


@on_sqlite
@pytest.mark.parametrize("then", ["approve", "chat"])
@pytest.mark.parametrize(
    ("detach", "seen"),
    [*product([False, True], ["in the thread", "summarized"]), (False, "in a sub-agent")],
)
def test_a_ledger_older_than_its_thread_pays_nothing_twice(shop, tmp_path, detach, then, seen):
    summary = SummarizationMiddleware(
        ScriptedModel(["摘要"], repeat=True), trigger=("messages", 4), keep=("messages", 1)
    )
    options = {"summarized": {"before": [summary]}, "in a sub-agent": {"inside": "tool"}}
    call = shop.deploy(detach=detach, **options.get(seen, {})).ask(80)
    with restored(tmp_path / "ledger.db"):
        shop.approve("li")
        shop.chat.send("在吗")
    assert shop.inbox.pending() == [call]

    if then == "chat":
        shop.chat.send("在吗")
    # A detached review's own thread does not show it, so there the loss is found after the vote.
    is_found_late = detach and seen == "summarized" and then == "approve"
    with nullcontext() if is_found_late else pytest.raises(StaleAnswerError):
        shop.inbox.decide(call.approve(by="zhao"))
    shop.inbox.sweep()
    (review,) = shop.inbox.history()
    assert (shop.paid, shop.inbox.pending()) == ([80], [])
    assert review.outcome == ("ok" if seen == "in the thread" else "unknown")
    assert len(shop.inbox.unknown()) == (review.outcome == "unknown")


@on_sqlite
def test_an_older_ledger_still_pays_what_its_thread_still_waits_for(shop, tmp_path):
    shop.deploy(detach=True).ask(80)
    with restored(tmp_path / "ledger.db"):
        shop.chat.send("在吗")
    assert (shop.approve("li").outcome, shop.paid) == ("ok", [80])


@on_sqlite
def test_a_paused_review_that_an_older_ledger_lacks_is_opened_again(shop, tmp_path):
    shop.deploy().chat.send("在吗")
    with restored(tmp_path / "ledger.db"):
        call = shop.ask(80)
    shop.chat.recover()
    assert [each.id for each in shop.inbox.pending()] == [call.id]
    assert (shop.approve("li").outcome, shop.paid) == ("ok", [80])


@on_sqlite
def test_the_user_is_told_of_a_detached_review_whose_ledger_is_lost(shop, tmp_path):
    shop.deploy(detach=True).ask(80)
    with closing(Ledger(f"sqlite:///{tmp_path / 'new.db'}")) as ledger:
        shop.db = replace(shop.db, ledger=ledger)
        for _ in "12":
            shop.deploy(detach=True).chat.recover()
            shop.inbox.sweep()
        assert ("has been lost" in shop.said, shop.statuses) == (True, ["in_review", "cancelled"])
        assert (shop.ask(80).status, shop.paid) == ("open", [])


@on_sqlite
def test_with_checkpoints_older_than_the_ledger_an_approval_is_refused(shop, tmp_path, detach):
    shop.deploy(detach=detach).chat.send("在吗")
    with restored(tmp_path / "threads.db"):
        call = shop.ask(80)
    with pytest.raises(InvalidAnswerError, match="older than the ledger"):
        shop.inbox.decide(call.approve(by="li"))
    assert (shop.inbox.pending(), shop.paid) == ([call], [])

    shop.chat.send("在吗")
    assert ([each.status for each in shop.inbox.history()], shop.paid) == (["withdrawn"], [])


@contextmanager
def failing_after(writes, saver):
    """Raises after that many writes to either store, and at each one from then on."""
    left, patched = [writes], ("put", "put_writes", "delete_thread")

    def count():
        left[0] -= 1
        if left[0] < 0:
            raise Crash

    def counted(write, *args):
        count()
        return write(*args)

    def before_statement(connection, cursor, statement, *_):
        if statement.split()[0] in ("INSERT", "UPDATE", "DELETE"):
            count()

    for name in patched:
        setattr(saver, name, partial(counted, getattr(saver, name)))
    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", before_statement)
    try:
        yield
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", before_statement)
        for name in patched:
            delattr(saver, name)


@pytest.mark.parametrize("method", ["delete", "rewind"])
@pytest.mark.slow
def test_an_erasure_cut_short_has_changed_nothing_or_a_sweep_ends_it(sqlite_store, detach, method):
    endings = []
    with sqlite_store.open() as db:
        while endings[-1:] != ["done"]:
            shop = Shop(db).deploy(detach=detach)
            call, state = shop.ask(80), shop.state
            try:
                with failing_after(len(endings), db.saver):
                    getattr(shop.chat, method)()
                endings.append("done")
            except Crash:
                shop.inbox.sweep()
                endings.append("unchanged" if shop.inbox.pending() else "swept")
            if endings[-1] == "unchanged":
                assert (shop.inbox.pending(), shop.state) == ([call], state)
            else:
                assert (shop.state.get("messages", []), shop.chat.pending()) == ([], [])
            assert shop.paid == []
    assert set(endings) == {"unchanged", "swept", "done"}


@contextmanager
def measured(monkeypatch):
    """The ledger's statements, and the files of ours in which code runs."""
    statements, files, root = [], set(), str(Path(agentkit.__file__).resolve().parents[1])

    def note_file(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("agentkit"):
            files.add(frame.f_code.co_filename.removeprefix(root))

    def note_statement(connection, cursor, statement, *_):
        statements.append(statement)

    # A slow step is followed by one more look at the lock, which is not what is counted here.
    monkeypatch.setattr("agentkit._ledger.store.TRUSTED_SECONDS", 60)
    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", note_statement)
    threading.setprofile(note_file)
    sys.setprofile(note_file)
    try:
        yield statements, files
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
        sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", note_statement)
        # The test's own model and tool call these, and other tests' layers leave the last on.
        files -= {
            file for file in files if re.search("<string>|testing|current_call|inner_models", file)
        }


@pytest.mark.parametrize("setting", [("sqlite", "invoke"), ("postgres", "invoke")])
def test_a_decision_and_a_pause_take_few_statements_and_files(shop, monkeypatch, detach):
    answer = shop.deploy(detach=detach).ask(80).approve(by="li")
    with measured(monkeypatch) as (statements, files):
        assert shop.inbox.decide(answer).outcome == "ok"
    assert len(statements) <= 12
    assert len(files) <= 25

    shop.deploy(reviewers=None)
    with measured(monkeypatch) as (statements, files):
        shop.chat.resume(shop.chat.send("退 80").pending[0].approve())
    assert len(files) <= 25


def test_the_record_keeps_an_edited_calls_result_as_its_tool_gave_it(shop, detach):
    review = shop.deploy(detach=detach).ask(80)
    shop.inbox.decide(review.edit({"yuan": 50}, by="li"))
    record, _ = Inbox(shop.agent, ledger=shop.db.ledger, roles=list)._reviews.find(
        "review", review.review_id
    )
    assert (record.attempt["result"].text, "Executed instead" in shop.said) == ("已退50", True)
