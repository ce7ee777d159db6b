"""What later versions promise of the release's threads, though the release itself did not."""

import itertools
import os

import pytest
import sqlalchemy

from agentkit import NotAllowedError
from tests.hitl.bank import SIGKILL, processes
from tests.hitl.test_ledger import query
from tests.released.format2.copies import StoredThread, assert_all_is_shown, cases
from tests.released.format2.threads import at_time
from tests.support import Plain

KILLS = 6


@cases(
    [
        *("half_approved.paused", "half_approved.detached", "approved.detached"),  # a review
        *("asked.user", "remembered.remembers"),  # a question, open or closed
        "failed.user",  # a marked run
        "page_chatted.summarizes",  # receipts, and an id that begins with its user
    ],
    both=True,
)
def test_a_thread_keeps_the_user_that_it_was_run_for(release, name):
    thread = release.open(name)
    stranger = thread.chat_as("bob")
    with pytest.raises(NotAllowedError):
        stranger.pending()
    with pytest.raises(NotAllowedError):
        stranger.send("你好")
    thread.assert_unchanged()
    thread.chat.cancel()
    assert thread.chat.send("你好").text == "好。"


@cases(
    [
        f"{name}{way}"
        for name in ("asked.user", "asked.workflow", "delegated.sub_agent")
        for way in ("", ".no_ledger", ".invoke")
    ]
)
def test_a_plain_rejection_holds_though_the_rule_no_longer_asks(release, name):
    thread = release.open(name, when=lambda request: False)
    thread.invoke(thread.plain_resume("reject", "li"))
    assert thread.paid == []
    assert thread.audit()["status"] == "rejected"


@cases(["asked.user", "half_approved.paused"])
def test_update_state_leaves_a_stored_question_open_though_the_rule_no_longer_asks(release, name):
    thread = release.open(name, when=lambda request: False)
    asked, db = thread.chat.pending(), thread._connection
    Plain(db.mode, thread.agent, thread.id, wait=db.wait).update({"messages": []})
    # The release kept no row for the browser call that follows it, so that one is asked anew.
    assert (thread.chat.recover().pending[0], thread.paid) == (asked[0], [])
    if name == "asked.user":
        thread.chat.resume(asked[0].approve())
        assert thread.paid == [5]


def use_first(store, notes, read_at, dies_after, count):
    numbers = itertools.count(1)

    @sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
    def after_statement(*_):
        count.value = next(numbers)
        if count.value == dies_after:
            os.kill(os.getpid(), SIGKILL)

    with at_time(read_at), store.open() as connection:
        thread = StoredThread(connection, notes)
        thread.inbox.pending()
        thread.chat.pending()


@pytest.mark.slow
@pytest.mark.parametrize("release", ["sqlite-invoke", "postgres-invoke"], indirect=True)
def test_a_kill_in_the_first_use_of_the_ledger_loses_nothing(release):
    notes = release.dump["threads"]["half_approved.paused"]

    def run(dies_after):
        store, count = release.copy(), processes.Value("i", 0, lock=False)
        args = store, notes, release.dump["read_at"], dies_after, count
        worker = processes.Process(target=use_first, args=args)
        worker.start()
        worker.join(120)
        assert abs(worker.exitcode) == (SIGKILL if dies_after else 0)
        return store, count.value

    _, total = run(None)
    for point in sorted({1 + n * (total - 1) // (KILLS - 1) for n in range(KILLS)}):
        print(f"Killed after statement {point} of {total}")
        store, _ = run(point)
        with store.open() as connection:
            assert_all_is_shown(connection, release.dump)
    ((version,),) = query(store.ledger, "SELECT version FROM agentkit_schema")
    assert version > 2, "there was no migration to kill"
