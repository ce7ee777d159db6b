"""Through PgBouncer, the guarantees hold or the ledger refuses."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import pytest

from agentkit import AgentKitError, Conversation, Ledger, ThreadBusyError
from agentkit._ledger import postgres
from tests.clusters import pgbouncer
from tests.hitl.test_taking_over import hanging, held, payment
from tests.support import build

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize(("store", "mode"), [("postgres", "invoke")], indirect=["store"]),
]


def through(url, bank):
    return replace(bank, store=replace(bank.store, ledger=url))


def test_two_workers_on_one_thread_lose_no_message(bank):
    together, sent = threading.Barrier(2), []

    def talk(name):
        with through(url, bank).open() as chat:
            for text in (f"{name}{n}" for n in range(8)):
                together.wait(60)
                with suppress(ThreadBusyError):
                    chat.send(text)
                    sent.append(text)

    with pgbouncer(bank.store.ledger, default_pool_size=3) as url, ThreadPoolExecutor(2) as pool:
        list(pool.map(talk, "ab"))
    stored = [m.text for m in bank.call("recover").state["messages"] if m.type == "human"]
    assert sorted(stored) == sorted(sent)
    assert len(sent) >= 8


@pytest.mark.parametrize("pool_mode", ["transaction", "session"])
def test_a_killed_workers_thread_is_free_and_its_tool_is_not_run_again(bank, pool_mode):
    size = 2 if pool_mode == "transaction" else 8  # a session serves only one connection
    with pgbouncer(bank.store.ledger, default_pool_size=size, pool_mode=pool_mode) as url:
        bank = through(url, bank)
        approval, located = bank.pause()
        assert bank.killed("after paying", "resume", approval.approve(), located.result(1))
        assert (payment(bank.call("recover").state), bank.paid) == ("unknown", [5])


def test_a_worker_whose_transaction_the_pooler_ends_starts_no_tool(bank):
    def approve(hang):
        with through(url, bank).open(lambda point: point == "approved" and hang()) as chat:
            chat.resume(approval.approve())

    approval, located = bank.pause()
    bank.call("resume", located.result(1))
    with pgbouncer(bank.store.ledger, idle_transaction_timeout=2) as url, hanging(approve) as wake:
        for _ in range(60):
            with suppress(ThreadBusyError):
                since = bank.call("send", "算了")
                break
        assert isinstance(wake(), ThreadBusyError)
    assert (bank.call("recover"), bank.paid) == (since, [])


@pytest.mark.parametrize(
    ("settings", "why"),
    [({"default_pool_size": 1}, "more server connections"), ({"pool_mode": "statement"}, "pool")],
)
def test_a_pooler_that_cannot_serve_is_refused_at_first_use(bank, monkeypatch, settings, why):
    monkeypatch.setattr(postgres, "ANSWER_SECONDS", 1)
    with pgbouncer(bank.store.ledger, **settings) as url, pytest.raises(AgentKitError, match=why):
        through(url, bank).call("send", "你好")
    assert bank.call("send", "再见").state["messages"][0].text == "再见"


def test_a_worker_too_many_for_the_pool_is_refused_and_the_other_goes_on(bank, monkeypatch):
    with (
        pgbouncer(bank.store.ledger, default_pool_size=2) as url,
        closing(Ledger(url)) as one,
        closing(Ledger(url)) as other,
    ):
        chat = Conversation(build(["好。"]), bank.on_new_thread().thread_id, ledger=other)
        with held(one, bank.thread_id) as wake:
            with monkeypatch.context() as patch, pytest.raises(AgentKitError, match="no answer"):
                patch.setattr(postgres, "ANSWER_SECONDS", 1)
                chat.send("你好")
            assert wake() is None
        assert chat.send("你好").text == "好。"
