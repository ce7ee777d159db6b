"""cancel(force=True), and a run that has lost its thread."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from uuid import uuid4

import psycopg
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from agentkit import Conversation, Ledger, ThreadBusyError, create_middleware
from agentkit.middlewares import AuditMiddleware
from agentkit.testing import ScriptedModel, tool_call
from tests.hitl.bank import freeze_during, processes
from tests.stores import new_postgres_database
from tests.support import build, entries, payments


def payment(state):
    return next(entry["status"] for entry in entries(state) if entry["name"] == "pay")


@contextmanager
def hanging(work):
    """Runs `work(hang)` until it calls `hang`. Gives a function that wakes it, for its error."""
    inside, awake = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work, lambda: (inside.set(), awake.wait(60)))
        try:
            assert inside.wait(60)
            yield lambda: (awake.set(), running.exception(60))[1]
        finally:
            awake.set()


@pytest.mark.parametrize(
    ("point", "status", "paid"),
    [("approved", "cancelled", []), ("before paying", "unknown", [5]), ("model", "ok", [5])],
)
@pytest.mark.slow
def test_a_hung_run_loses_its_thread_and_can_do_no_more(bank, point, status, paid):
    approval, located = bank.pause()
    bank.call("resume", located.result(1))

    def approve(hang):
        with bank.open(lambda reached: reached == point and hang()) as chat:
            chat.resume(approval.approve())

    with hanging(approve) as wake, bank.open() as chat:
        with pytest.raises(ThreadBusyError, match="force=True"):
            chat.cancel()
        assert payment(chat.cancel(force=True).state) == status
        since = chat.send("你好")
        assert isinstance(wake(), ThreadBusyError)
        assert (chat.recover(), bank.paid) == (since, paid)


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs SIGSTOP")
def test_a_frozen_worker_loses_its_thread_and_starts_no_tool_when_it_thaws(bank):
    approval, located = bank.pause()
    bank.call("resume", located.result(1))
    frozen = processes.Event()
    worker = processes.Process(target=freeze_during, args=(bank, approval.approve(), frozen))
    worker.start()
    try:
        assert frozen.wait(60)
        with bank.open() as chat:
            chat.cancel(force=True)
            since = chat.send("你好")
    finally:
        os.kill(worker.pid, signal.SIGCONT)
        worker.join(60)
    assert (worker.exitcode, bank.paid, bank.call("recover")) == (0, [], since)


@pytest.mark.parametrize("hangs_in", ["model", "wrapper"])
def test_with_no_ledger_too_and_the_old_run_starts_no_unapproved_tool(talk, hangs_in):
    (pay, paid), saver = payments(), InMemorySaver()

    def send(hang):
        def wait(request):
            yield lambda: hangs_in == "wrapper" and hang()
            return (yield request)

        script = [lambda _: (hangs_in == "model" and hang(), tool_call("pay", amount=5))[1]]
        stack = AuditMiddleware(), create_middleware("waits", wrap_tool_call=wait)
        talk(build(script, *stack, tools=[pay], checkpointer=saver)).send("付款")

    model = ScriptedModel(["好。"], repeat=True)
    chat = talk(build(model, AuditMiddleware(), tools=[pay], checkpointer=saver))
    with hanging(send) as wake:
        chat.cancel(force=True)
        since = chat.send("你好")
        assert isinstance(wake(), ThreadBusyError)
    assert (chat.recover(), paid) == (since, [])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork()")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_works_from_its_first_call(store, talk):
    with closing(Ledger(store.ledger)) as ledger:
        chat = talk(build(ScriptedModel(["好。"], repeat=True)), uuid4().hex, ledger=ledger)
        chat.send("一")
        if not (child := os.fork()):
            try:
                signal.alarm(60)
                os._exit(0 if chat.send("二").text == "好。" else 1)
            finally:
                os._exit(1)
        assert (os.waitpid(child, 0)[1], chat.send("三").text) == (0, "好。")


def held(ledger, thread_id):
    def send(hang):
        Conversation(build([lambda _: (hang(), "好。")[1]]), thread_id, ledger=ledger).send("你好")

    return hanging(send)


def test_connections_do_not_grow_with_conversations():
    everyone = threading.Barrier(41)
    agent = build([lambda _: (everyone.wait(60), everyone.wait(60), "好。")[-1]])
    count = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
    with (
        new_postgres_database() as url,
        closing(Ledger(url)) as ledger,
        psycopg.connect(url, autocommit=True) as admin,
        ThreadPoolExecutor(40) as pool,
    ):
        turns = [pool.submit(Conversation(agent, n, ledger=ledger).send, "你好") for n in range(40)]
        everyone.wait(60)
        assert admin.execute(count).fetchone()[0] - 1 <= 8
        # A running worker holds up no maintenance.
        admin.execute("SET statement_timeout = '30s'")
        admin.execute("CREATE INDEX CONCURRENTLY ON agentkit_calls (name)")
        everyone.wait(60)
        assert {turn.result().text for turn in turns} == {"好。"}


@pytest.mark.parametrize("timeout", ["idle_session_timeout", "idle_in_transaction_session_timeout"])
def test_a_server_that_ends_idle_sessions_does_not_free_a_running_thread(timeout):
    with new_postgres_database() as url:
        strict = make_conninfo(url, options=f"-c {timeout}=300")
        with closing(Ledger(strict)) as one, closing(Ledger(url)) as other, held(one, "t") as wake:
            with pytest.raises(ThreadBusyError):
                Conversation(build(["好。"]), "t", ledger=other).send("你好")
            assert wake() is None


def test_two_schemas_share_no_lock_and_urls_are_read_as_psycopg_reads_them():
    with new_postgres_database() as url, psycopg.connect(url, autocommit=True) as admin:
        admin.execute("CREATE SCHEMA a; CREATE SCHEMA b")
        at = {"port": 5432} | conninfo_to_dict(url)
        keywords = make_conninfo(url, options="-c search_path=a")
        several = url.replace("@", f"@{at['host']}:{at['port']},", 1) + "?options=-csearch_path%3Db"
        with closing(Ledger(keywords)) as a, closing(Ledger(several)) as b, held(a, "t"):
            assert Conversation(build(["好。"]), "t", ledger=b).send("你好").text == "好。"
    assert repr(Ledger("postgresql://%2Frun%2Fpg/db")) == "Ledger('postgresql:///run/pg/db')"
