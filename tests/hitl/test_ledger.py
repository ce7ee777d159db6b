import sys
import threading
import traceback
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psycopg
import pytest
import sqlalchemy
from langchain.agents.middleware import wrap_tool_call

from agentkit import (
    AgentConfigError,
    AgentKitError,
    Conversation,
    Ledger,
    StaleAnswerError,
    ThreadBusyError,
)
from agentkit._ledger.store import ThreadStore
from agentkit.middlewares import ApprovalMiddleware
from agentkit.testing import tool_call
from tests.hitl.bank import processes, use_ledger
from tests.stores import new_postgres_database
from tests.support import build, entries, payments

PAY = [tool_call("pay", amount=5), "好。"]


@pytest.fixture(params=["sqlite", "postgres"])
def new_url(request, tmp_path):
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path / '新 文件夹' / 'ledger.db'}"
    else:
        with new_postgres_database() as url:
            yield url


def query(url, text, **values):
    url = url.replace("postgresql:", "postgresql+psycopg:")
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).begin() as connection:
        result = connection.execute(sqlalchemy.text(text), values)
        return result.all() if result.returns_rows else None


def test_many_processes_can_be_the_first_to_use_it(new_url):
    barrier = processes.Barrier(6)
    workers = [processes.Process(target=use_ledger, args=(new_url, n, barrier)) for n in range(6)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
    assert [worker.exitcode for worker in workers] == [0] * 6
    assert query(new_url, "SELECT version FROM agentkit_schema") == [(4,)]


def test_a_newer_schema_is_refused(new_url):
    use_ledger(new_url, 0, threading.Barrier(1))
    query(new_url, "UPDATE agentkit_schema SET version = 5")
    with pytest.raises(AgentConfigError, match="schema version 5"):
        use_ledger(new_url, 0, threading.Barrier(1))


def test_a_threads_rows_can_be_deleted(bank, db):
    def rows(each):
        text = "SELECT name FROM agentkit_calls WHERE thread_id = :id ORDER BY name"
        return query(bank.store.ledger, text, id=each.thread_id)

    other = bank.on_new_thread()
    for each in (other, bank):
        answer = each.pause()[0].approve()
        each.call("resume", answer)
    if db.wait:
        db.wait(db.ledger.adelete_thread(bank.thread_id))
    else:
        db.ledger.delete_thread(bank.thread_id)
    assert (rows(bank), rows(other)) == ([], [("locate",), ("pay",)])
    with pytest.raises(StaleAnswerError):
        bank.call("resume", answer)


@pytest.mark.parametrize("mode", ["invoke"])
def test_with_the_database_gone_an_approved_tool_does_not_start(new_url, talk):
    faults = ["ALTER TABLE agentkit_calls RENAME TO gone"]

    @wrap_tool_call
    def break_it(request, handler):
        while faults:
            query(new_url, faults.pop())
        return handler(request)

    pay, paid = payments()
    with closing(Ledger(new_url)) as ledger:
        chat = talk(build(PAY, ApprovalMiddleware("pay"), break_it, tools=[pay]), ledger=ledger)
        with pytest.raises(AgentKitError, match="ledger"):
            chat.resume(chat.send("付款").pending[0].approve())
        assert paid == []
        query(new_url, "ALTER TABLE gone RENAME TO agentkit_calls")
        assert (chat.recover().text, paid) == ("好。", [5])


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
@pytest.mark.parametrize(("point", "paid"), [("approved", []), ("after paying", [5])])
def test_a_run_that_loses_its_postgres_lock_stops(bank, point, paid):
    passed = []

    def cut(reached):
        passed.append(reached)
        if reached == point and passed.count(point) == 1:
            with psycopg.connect(url, autocommit=True) as admin:
                admin.execute(
                    "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
                    "WHERE datname = current_database() AND pid != pg_backend_pid()"
                )

    with new_postgres_database() as url:
        bank = replace(bank, store=replace(bank.store, ledger=url))
        approval, located = bank.pause()
        with bank.open(cut) as chat, pytest.raises(AgentKitError):
            chat.resume(approval.approve(), located.result(1))
        assert ("model" in passed, bank.paid) == (False, paid)
        state = bank.call("recover").state
    assert (bank.paid, entries(state)[1]["result"]) == ([5], "已付5")


@pytest.mark.parametrize(
    "url",
    [
        "ledger.db",
        "sqlite://",
        "sqlite:///:memory:",
        "mysql://me:hunter2@127.0.0.1/db",
        "postgresql//me:hunter2@127.0.0.1/db",
        "postgresql://me:p@hunter2@127.0.0.1/db",
        "postgresql://me:hunter2@127.0.0.1:port/db",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(AgentConfigError) as caught:
        Ledger(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_an_unreachable_database_is_reported_without_its_password(tmp_path):
    url = f"postgresql://me:hunter2@/db?host={tmp_path.as_posix()}"
    ledger = Ledger(url)
    with pytest.raises(AgentKitError, match="The ledger at") as caught:
        Conversation(build(["好。"]), "t", ledger=ledger).send("你好")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + repr(ledger)


def test_the_tables_of_schema_3_are_brought_up_to_date_under_the_same_id(new_url):
    if new_url.startswith("sqlite"):
        Path(new_url.removeprefix("sqlite:///")).parent.mkdir(parents=True, exist_ok=True)
    for statement in (
        *Path(__file__).with_name("schema_3.sql").read_text(encoding="utf-8").split(";"),
        "CREATE TABLE agentkit_schema (version INTEGER, id TEXT, upgraded_from INTEGER)",
        "INSERT INTO agentkit_schema VALUES (3, 'same', NULL)",
        "INSERT INTO agentkit_summaries VALUES ('t', 's', 'null', '')",
    ):
        query(new_url, statement)
    use_ledger(new_url, 0, threading.Barrier(1))
    assert query(new_url, "SELECT version, id FROM agentkit_schema") == [(4, "same")]
    assert query(new_url, "SELECT topic, id FROM agentkit_notes") == [("summary", "s")]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot delete an open file")
def test_a_run_whose_lock_file_is_gone_writes_nothing(tmp_path):
    with closing(Ledger(f"sqlite:///{tmp_path / 'ledger.db'}")) as ledger:
        store = ThreadStore(ledger, None, "t", "agent")
        assert store.try_lock()
        store.save_row()
        (file,) = (tmp_path / "ledger.db.locks").glob("[0-9]*")
        file.unlink()
        with pytest.raises(ThreadBusyError):
            store.save_row()
        store.release()
