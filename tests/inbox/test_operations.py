"""One thing that hangs, fails or cannot be read does not stop the rest."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psycopg
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver

from agentkit import Conversation, Inbox, Ledger, NotAllowedError
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware
from agentkit.server import inbox_router
from tests.agents.teams import paying, replying
from tests.inbox.shop import DAY, raising
from tests.server.support import eventually
from tests.stores import new_postgres_database
from tests.support import build, payments


@pytest.fixture
def hang():
    """Its first caller waits until the test is over."""
    first, over = threading.Semaphore(), threading.Event()

    def wait(*_):
        if first.acquire(blocking=False):
            wait.began.set()
            over.wait(60)

    wait.began, wait.end = threading.Event(), over.set
    yield wait
    over.set()


def asked_on(shop, *names):
    chats = [shop.chat_on(shop.thread_id + name) for name in names]
    for chat in chats:
        chat.send("退 80")
    return chats


def told(chats):
    return sum("expired" in chat.read().text for chat in chats)


def test_a_sweep_goes_on_past_a_thread_that_hangs(shop, clock, hang, caplog, monkeypatch):
    monkeypatch.setattr("agentkit._inbox.sweep.SECONDS_FOR_EACH_THREAD", 2)
    chats = asked_on(shop.deploy(expires_after=DAY), *"abc")
    clock.advance(2 * DAY)
    shop.in_model = hang
    shop.inbox.sweep()
    eventually(lambda: told(chats) == 2)
    assert f"Thread '{shop.thread_id}" in caplog.text
    hang.end()
    eventually(lambda: told(chats) == 3)


@pytest.mark.parametrize("setting", [("sqlite", "invoke")])
def test_so_do_the_sweeps_of_an_app(shop, clock, hang):
    asked_on(shop.deploy(expires_after=DAY), "a")
    clock.advance(2 * DAY)
    shop.in_model, app = hang, FastAPI()
    app.include_router(inbox_router(shop.inbox.inbox, identify=lambda _: "li", sweep_every=0.05))
    with TestClient(app):
        assert hang.began.wait(30)
        later = asked_on(shop, "b")
        clock.advance(2 * DAY)
        eventually(lambda: told(later))
        assert told([shop.chat_on(shop.thread_id + "a")]) == 0
        hang.end()


@pytest.mark.parametrize("setting", [("sqlite", "invoke")])
def test_other_workers_send_while_ones_notify_hangs(shop, hang):
    asked_on(shop.deploy(), *"abc")
    stuck = Inbox(shop.agent, ledger=shop.db.ledger, roles={}.get, notify=hang)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(stuck.sweep)
        assert hang.began.wait(30)
        shop.inbox.sweep()
        assert len(shop.events) == 2
        hang.end()


def test_an_event_whose_notify_hangs_is_sent_again(shop, hang, monkeypatch):
    monkeypatch.setattr("agentkit._inbox.notifications.SECONDS_FOR_EACH", 0.05)
    shop.deploy().ask(80)
    shop.notify = hang
    shop.inbox.sweep()
    monkeypatch.undo()
    shop.notify = shop.events.append
    shop.inbox.sweep()
    assert [event.kind for event in shop.events] == ["opened"]


def test_notifications_back_off_while_the_webhook_is_down(shop, clock):
    asked_on(shop.deploy(), *"abcde")
    tries, down = [], raising(ConnectionError(), times=1_000)
    shop.notify = lambda event: tries.append(event.id) or down()
    shop.inbox.sweep()
    assert len(tries) == 3
    for _ in range(6):
        shop.inbox.sweep()
    assert (len(tries), len(set(tries))) == (10, 5)
    shop.notify = shop.events.append
    clock.advance(timedelta(seconds=11))
    shop.inbox.sweep()
    assert {event.id for event in shop.events} == set(tries)


def test_one_tenants_webhook_holds_up_no_others(shop):
    shop.deploy()
    for n, tenant in enumerate("aaaab"):
        shop.chat_on(f"{shop.thread_id}{n}", tenant=tenant).send("退 80")
    shop.notify = lambda event: {"b": shop.events}[event.call.tenant].append(event)
    shop.inbox.sweep()
    assert len(shop.events) == 1


def test_a_review_that_cannot_be_read_is_logged_and_the_rest_are_listed(shop, caplog):
    asked_on(shop.deploy(), *"ab")
    spoil = "UPDATE agentkit_calls SET encoding = 'retired' WHERE thread_id = :id"
    shop.db.ledger._database.write(spoil, {"id": shop.thread_id + "a"})
    shop.inbox.sweep()
    listed = [each.thread_id for each in (*shop.inbox.pending(), *(e.call for e in shop.events))]
    assert (listed, f"{shop.thread_id}a" in caplog.text) == ([shop.thread_id + "b"] * 2, True)


@pytest.mark.parametrize("trouble", ["unreadable", "down"])
def test_a_whole_page_of_notices_that_cannot_go_holds_up_no_later_one(shop, monkeypatch, trouble):
    monkeypatch.setattr("agentkit._inbox.reviews.NOTICES_AT_A_TIME", 2)
    shop.deploy()
    for n, tenant in enumerate("aaaaab"):
        shop.chat_on(f"{shop.thread_id}{tenant}{n}", tenant=tenant).send("退 80")
    if trouble == "unreadable":
        spoil = "UPDATE agentkit_calls SET encoding = 'retired' WHERE thread_id LIKE :ids"
        shop.db.ledger._database.write(spoil, {"ids": f"{shop.thread_id}a%"})
    shop.notify = lambda event: {"b": shop.events}[event.call.tenant].append(event)
    shop.inbox.sweep()
    assert len(shop.events) == 1


class Retiring(JsonPlusSerializer):
    """As if the key of all that holds `word` had been retired."""

    word, error = None, ValueError

    def loads_typed(self, data):
        if self.word and self.word.encode() in data[1]:
            raise self.error("unknown key")
        return super().loads_typed(data)


@pytest.mark.parametrize("word", ["attempt_key", "退 80", "refund"], ids=["row", "chat", "both"])
@pytest.mark.parametrize("error", [ValueError, NotImplementedError], ids=["new key", "no key"])
def test_a_thread_that_cannot_be_read_is_deleted_only_by_force(shop, word, error, monkeypatch):
    monkeypatch.setattr(shop.db.saver, "serde", serde := Retiring())
    serde.error = error
    chat, _ = asked_on(shop.deploy(), *"ab")
    serde.word = word
    with pytest.raises(NotAllowedError, match=r"cannot be read.*delete\(force=True\)"):
        chat.delete()
    serde.word = None
    assert (len(chat.pending()), len(shop.inbox.pending())) == (1, 2)
    serde.word = word
    chat.delete(force=True)
    serde.word = None
    assert not chat.read().state.get("messages")
    assert [each.thread_id for each in shop.inbox.pending()] == [shop.thread_id + "b"]


@pytest.mark.parametrize("force", [False, True])
async def test_the_wrong_kind_of_checkpointer_is_not_taken_for_an_unreadable_thread(force):
    with SqliteSaver.from_conn_string(":memory:") as saver:
        (chat := Conversation(build(["好。"], checkpointer=saver), "t")).send("你好")
        with pytest.raises(NotImplementedError, match="async"):
            await chat.adelete(force=force)
        assert chat.recover().text == "好。"


def test_force_erases_nothing_while_the_keys_cannot_be_reached(shop, monkeypatch):
    monkeypatch.setattr(shop.db.saver, "serde", serde := Retiring())
    (chat,) = asked_on(shop.deploy(detach=True), "a")
    serde.word, serde.error = "attempt_key", ConnectionError
    with pytest.raises(ConnectionError):
        chat.delete(force=True)
    serde.word = None
    assert len(shop.inbox.pending()) == 1


def test_sweeps_back_off_from_an_unreadable_thread_and_leave_it_free(
    shop, clock, caplog, monkeypatch
):
    monkeypatch.setattr(shop.db.saver, "serde", serde := Retiring())
    (chat,) = asked_on(shop.deploy(expires_after=DAY), "a")
    serde.word = "attempt_key"
    clock.advance(2 * DAY)
    with shop.busy():  # so that this worker lives on
        for _ in range(3):
            shop.inbox.sweep()
        assert [r.message.split()[1] for r in caplog.records] == ["review", "sweep"]
        clock.advance(timedelta(seconds=11))
        shop.inbox.sweep()
        assert len(caplog.records) == 3
        chat.delete(force=True)


def test_a_thread_is_not_deleted_until_the_sink_has_its_withdrawal():
    fail, sunk = raising(OSError(), times=0), []
    audit = AuditMiddleware(sink=lambda entry: (fail(), sunk.append(entry["status"])))
    approval = ApprovalMiddleware({"pay": {"reviewers": ["staff"]}})
    agent = build(replying(paying), audit, approval, tools=[payments()[0]])
    chat = Conversation(agent, "t", user="zhang")
    chat.send("付 5")
    fail = raising(OSError(), times=2)
    with pytest.raises(NotAllowedError, match="sink"):
        chat.delete()
    chat.delete()
    assert (set(sunk), chat.read().state.get("messages", [])) == ({"ok", "cancelled"}, [])


def test_force_does_not_delete_an_unknown_outcome_that_can_be_read(shop):
    (chat,) = asked_on(shop.deploy(), "a")
    shop.in_tool = raising(TimeoutError())
    shop.inbox.decide(shop.inbox.pending()[0].approve(by="li"))
    with pytest.raises(NotAllowedError, match="unknown"):
        chat.delete(force=True)
    assert len(shop.inbox.unknown()) == 1


def test_a_ledger_that_is_dropped_gives_up_its_connections():
    others = "SELECT count(*) - 1 FROM pg_stat_activity WHERE datname = current_database()"
    with new_postgres_database() as url, psycopg.connect(url, autocommit=True) as admin:
        for _ in range(3):
            Ledger(url).delete_thread("t")
        gc.collect()
        eventually(lambda: admin.execute(others).fetchone() == (0,))


@pytest.mark.parametrize("oddity", ["SERIALIZABLE", "SQL_ASCII"])
def test_the_ledger_works_whatever_the_databases_defaults(oddity):
    made = "ENCODING 'SQL_ASCII' TEMPLATE template0" if oddity == "SQL_ASCII" else ""
    with new_postgres_database(made) as url:
        with psycopg.connect(url, autocommit=True) as admin:
            level = "serializable" if oddity == "SERIALIZABLE" else "read committed"
            name = url.rpartition("/")[2]
            admin.execute(f"ALTER DATABASE {name} SET default_transaction_isolation = '{level}'")
        (pay, paid), ledger = payments(), Ledger(url)
        agent = build(
            replying(paying), ApprovalMiddleware("pay"), tools=[pay], checkpointer=InMemorySaver()
        )

        def converse(n):
            chat = Conversation(agent, f"对话{n}", ledger=ledger, user="张三")
            return chat.resume(chat.send(f"付 {n}").pending[0].approve()).text

        with ThreadPoolExecutor(12) as pool:
            assert list(pool.map(converse, range(36))) == [f"已付{n}" for n in range(36)]
        # Whether a stricter level fails a statement is a matter of timing, so look at it too.
        assert ledger._database.read("SHOW transaction_isolation") == [("read committed",)]
        ledger.close()
    assert sorted(paid) == list(range(36))
