import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from uuid import uuid4

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from agentkit import AgentConfigError, Inbox, StaleAnswerError, ThreadBusyError
from tests.inbox.shop import DAY, raising
from tests.support import Crash


def test_pending_comes_oldest_first_a_page_at_a_time(shop):
    shop.deploy()
    for yuan in (1, 9000, 2, 9001, 9002):
        shop.chat_on(uuid4().hex).send(f"退 {yuan}")

    def pages(by):
        found, page = [], shop.inbox.pending(by, limit=2)
        while page:
            found.append([call.args["yuan"] for call in page])
            page = shop.inbox.pending(by, limit=2, after=page[-1])
        return found

    assert pages(None) == [[1, 9000], [2, 9001], [9002]]
    assert pages("wang") == [[9000, 9001], [9002]]
    with pytest.raises(AgentConfigError, match="limit"):
        shop.inbox.pending(limit=10**6)


def test_history_is_searched_by_reviewer_tool_and_date(shop, clock):
    shop.deploy()
    for yuan, name in [(1, "li"), (2, "li"), (3, "zhao"), (4, "li")]:
        shop.ask(yuan)
        shop.approve(name)
        clock.advance(DAY)
    shop.ask(5)

    def found(**wanted):
        return [review.args["yuan"] for review in shop.inbox.history(**wanted)]

    assert found(by="li", name="refund", since=datetime.now(UTC) + DAY / 2) == [4, 2]
    assert (found(name="other"), found(since=datetime.now() + 2.5 * DAY)) == ([], [4])
    assert found(after=shop.inbox.history(limit=2)[-1]) == [2, 1]


def test_delete_erases_a_thread_and_its_reviews_but_not_while_it_runs(shop, detach):
    call = shop.deploy(detach=detach).ask(80)
    with shop.busy(), pytest.raises(ThreadBusyError):
        shop.chat.delete()
    shop.chat.delete()
    with pytest.raises(StaleAnswerError):
        shop.inbox.decide(call.approve(by="li"))
    shop.inbox.sweep()
    assert (shop.state.get("messages", []), shop.inbox.history()) == ([], [])
    assert [(event.kind, event.call.args) for event in shop.events] == [("closed", {})]


def dump(path):
    with closing(sqlite3.connect(path)) as database:
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return repr([database.execute(f"SELECT * FROM {name}").fetchall() for (name,) in tables])


@pytest.mark.parametrize("setting", [("sqlite", "invoke")])
def test_delete_leaves_no_row_and_no_lock_file(shop, tmp_path):
    shop.deploy().ask(80)
    shop.approve("li")
    shop.chat.delete()
    left = dump(tmp_path / "ledger.db") + dump(tmp_path / "threads.db")
    assert [word for word in (shop.thread_id, "zhang", "refund", "'li'") if word in left] == []
    assert [file.name for file in Path(tmp_path, "ledger.db.locks").iterdir()] == ["set-up"]


class Backwards:
    def encrypt(self, plaintext):
        return "backwards", plaintext[::-1]

    def decrypt(self, ciphername, ciphertext):
        return ciphertext[::-1]


@pytest.mark.parametrize("setting", [("sqlite", "invoke")])
def test_arguments_and_notes_are_encrypted_if_checkpoints_are(shop, tmp_path, detach):
    shop.db.saver.serde = EncryptedSerializer(Backwards())
    call = shop.deploy(detach=detach).ask(80)
    shop.in_tool = raising(Crash)
    with pytest.raises(Crash):
        shop.inbox.decide(call.edit({"yuan": 70, "reason": "card-6222"}, by="li"))
    shop.inbox.sweep()
    assert shop.inbox.unknown()[0].args["reason"] == "card-6222"
    stored = dump(tmp_path / "ledger.db")
    assert ("card-6222" in stored, "card-6222"[::-1] in stored) == (False, True)


@pytest.mark.parametrize(
    "options", [{"ledger": "sqlite:///l.db"}, {"roles": {}}, {"remind_every": 60}]
)
def test_a_bad_inbox_is_refused_at_once(shop, options):
    with pytest.raises(AgentConfigError, match=next(iter(options))):
        Inbox(shop.deploy().agent, **{"ledger": shop.db.ledger, "roles": shop.roles.get} | options)
