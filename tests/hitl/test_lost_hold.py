"""A caller that wakes with an old view of a thread that it no longer holds."""

import time
from contextlib import closing
from uuid import uuid4

import pytest
import sqlalchemy
from langgraph.checkpoint.memory import InMemorySaver

from agentkit import CompactState, Conversation, Ledger, ThreadBusyError
from agentkit._ledger.record import CallRecord
from agentkit._ledger.store import ThreadStore
from agentkit.middlewares import AuditMiddleware
from agentkit.testing import ScriptedModel
from tests.hitl.test_ledger import query
from tests.hitl.test_taking_over import hanging
from tests.inbox.shop import Shop
from tests.stores import new_postgres_database
from tests.support import build


def rows(store, thread_id):
    tables = "agentkit_calls", "agentkit_history", "agentkit_threads"
    texts = (f"SELECT * FROM {table} WHERE thread_id = :id ORDER BY 2" for table in tables)
    return [query(store.ledger, text, id=thread_id) for text in texts]


@pytest.mark.parametrize("mode", ["invoke"])
@pytest.mark.parametrize("method", ["send", "cancel", "recover", "delete"])
def test_it_leaves_a_newer_review_as_it_is(store, db, method):
    shop = Shop(db).deploy()
    shop.chat.send("你好")

    def act(hang):
        def read_and_hang(config):
            saved = type(db.saver).get_tuple(db.saver, config)
            hang()
            return saved

        with store.open() as other:
            other.saver.get_tuple = read_and_hang
            agent = shop.agent.copy({"checkpointer": other.saver})
            chat = Conversation(agent, shop.thread_id, ledger=other.ledger)
            getattr(chat, method)(*["在吗"] * (method == "send"))

    with hanging(act) as wake:
        shop.chat.cancel(force=True)
        review, since = shop.ask(80), (shop.state, rows(store, shop.thread_id))
        error = wake()
    assert (shop.state, rows(store, shop.thread_id)) == since
    assert isinstance(error, ThreadBusyError | None)
    shop.inbox.decide(review.approve(by="li"))
    assert shop.paid == [80]


@pytest.mark.parametrize("schema", [None, CompactState], ids=["plain", "compact"])
def test_a_hung_models_late_reply_is_not_stored(store, db, schema):
    def chat(connection, reply):
        model, saver = ScriptedModel([reply], repeat=True), connection.saver
        agent = build(model, AuditMiddleware(), checkpointer=saver, state_schema=schema)
        return connection.chat(agent, thread_id)

    def send(hang):
        with store.open(db.mode) as other:
            chat(other, lambda _: (hang(), "迟到")[1]).send("一")

    thread_id = uuid4().hex
    with hanging(send) as wake:
        chat(db, "好。").cancel(force=True)
        since = chat(db, "好。").send("二")
        assert isinstance(wake(), ThreadBusyError)
    assert chat(db, "好。").recover() == since


def store_in(ledger, thread_id):
    return ThreadStore(ledger, InMemorySaver(), thread_id, "agent")


def test_whoever_takes_a_thread_waits_until_its_holder_doubts(store):
    with closing(Ledger(store.ledger)) as ledger:
        thread_id = uuid4().hex
        old, new = (store_in(ledger, thread_id) for _ in range(2))
        assert old.try_lock() and new.try_lock(force=True)
        with pytest.raises(ThreadBusyError):
            old.confirm_lock()
        old.release()  # which frees nothing
        new.confirm_lock()
        assert not store_in(ledger, thread_id).try_lock()
        new.release()


@pytest.mark.parametrize("mode", ["invoke"])
def test_the_database_itself_refuses_the_start_of_an_approved_tool(bank, monkeypatch):
    approval, located = bank.pause()
    bank.call("resume", located.result(1))

    def approve(hang):
        with bank.open(lambda point: point == "approved" and hang()) as chat:
            chat.resume(approval.approve())

    with hanging(approve) as wake:
        bank.call("cancel", force=True)
        monkeypatch.setattr(
            ThreadStore, "is_surely_locked", True
        )  # as if it froze just after each look
        assert isinstance(wake(), ThreadBusyError)
    assert bank.paid == []


def test_it_changes_nothing_that_a_newer_run_has_written(store):
    with closing(Ledger(store.ledger)) as ledger:
        thread_id = uuid4().hex
        old, new = (store_in(ledger, thread_id) for _ in range(2))
        assert old.try_lock() and new.try_lock(force=True)
        record = new.change(new.new_record("call"), lambda record: None)
        since = rows(store, thread_id)
        for write in (old.erase, old.save_row, lambda: old.change(record, CallRecord.finish)):
            with pytest.raises(ThreadBusyError):
                write()
        old.release()
        assert rows(store, thread_id) == since
        new.release()


def test_once_its_session_has_ended_it_writes_nothing_though_nobody_took_the_thread():
    end = """
        SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
        WHERE datname = current_database() AND pid != pg_backend_pid()
    """
    with new_postgres_database() as url, closing(Ledger(url)) as ledger:
        store = store_in(ledger, "t")
        assert store.try_lock()
        query(url, end)
        with pytest.raises(ThreadBusyError):
            store.save_row()
        store.release()


def test_one_slow_look_answers_all_who_queued_for_it(postgres_store, monkeypatch):
    monkeypatch.setattr("agentkit._ledger.store.TRUSTED_SECONDS", 0)
    with closing(Ledger(postgres_store.ledger)) as ledger:
        stores, looks = [store_in(ledger, uuid4().hex) for _ in range(5)], []
        assert all(each.try_lock() for each in stores)
        engine, asked_at = ledger._database.engine, time.monotonic()
        sqlalchemy.event.listen(engine, "after_cursor_execute", lambda *_: looks.append(1))
        for each in stores:
            each.confirm_lock(asked_at)
        assert len(looks) == 1
        for each in stores:
            each.release()
