"""All the threads together, of many agents, in one ledger."""

import pytest

from tests.released.format2.copies import StoredThread, assert_all_is_shown
from tests.released.format2.test_owed import OWED


@pytest.mark.parametrize(
    ("release", "migrated"),
    [
        ("sqlite-invoke", False),
        ("postgres-ainvoke", False),
        ("sqlite-ainvoke", True),
        ("postgres-invoke", True),
    ],
    indirect=["release"],
)
@pytest.mark.slow
def test_everything_is_shown_as_the_release_showed_it(release, migrated):
    assert_all_is_shown(release.connect(migrated=migrated), release.dump)


@pytest.mark.slow
def test_one_sweep_of_each_agent_does_all_that_is_owed_and_no_more(release):
    connection, stored = release.connect(), release.dump["threads"]
    by_agent = {notes["setup"]["agent"]: notes for notes in stored.values()}
    threads = {agent: StoredThread(connection, notes) for agent, notes in by_agent.items()}
    for thread in threads.values():
        thread.inbox.sweep()
    for agent, thread in threads.items():
        owed = [paid for name, (paid, *_) in OWED.items() if name.endswith(f".{agent}")]
        assert thread.paid == [amount for paid in owed for amount in paid], agent
        still_open = [review["id"] for review in release.dump["inboxes"][agent]["pending for all"]]
        assert [review.id for review in thread.inbox.pending()] == still_open
        assert None not in [review.outcome for review in thread.inbox.history()]
    for name, (_, status, _) in OWED.items():
        thread = StoredThread(connection, stored[name])
        thread.assert_over()
        assert thread.audit()["status"] == status, name
    for name, notes in stored.items():
        events, unsent = threads[notes["setup"]["agent"]].events, notes["unsent"]
        sent = [[e.kind, e.id] for e in events if e.call.thread_id == notes["setup"]["id"]]
        assert sorted(event for event in sent if event in unsent) == sorted(unsent), name
        assert not [event for event in sent if event in notes["sent"]], name
    for thread in threads.values():
        before = len(thread.paid), len(thread.events), len(thread.model.prompts)
        thread.inbox.sweep()
        assert (len(thread.paid), len(thread.events), len(thread.model.prompts)) == before
