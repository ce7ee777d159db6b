"""The manual's step that brings the release's threads under an inbox."""

from datetime import timedelta

import pytest

from agentkit import Conversation, Inbox
from agentkit.testing import Clock
from tests.manual import defined_in
from tests.released import cashier
from tests.released.copies import audited

pytestmark = pytest.mark.parametrize(
    "release", ["sqlite-plain-invoke", "postgres-compact-stream"], indirect=True
)


def inbox_of(thread):
    return Inbox(thread.agent, ledger=thread.ledger, roles={"wang": ["staff"]}.get)


def take_the_step(thread):
    name = "bring_under_the_inbox"
    step = defined_in("../CHANGELOG.md", name, Conversation=Conversation)[name]
    for _ in range(2):  # it is safe to repeat
        step(thread.agent, thread.ledger, {thread.id: "li"})


def test_a_sweep_enforces_a_deadline_only_after_the_step(release):
    thread = release.open("deadline_ahead")
    asked, inbox = thread.chat.pending(), inbox_of(thread)

    def sweep_after_the_deadline():
        with Clock() as clock:
            clock.advance(timedelta(days=36_501))
            inbox.sweep()
        return [entry["status"] for entry in thread.sunk if entry["name"] == "pay"]

    assert sweep_after_the_deadline() == []
    take_the_step(thread)
    assert (thread.chat.pending(), inbox.pending()) == (asked, [])
    assert (sweep_after_the_deadline(), thread.paid) == (["expired"], [])


def test_under_a_rule_with_reviewers_the_users_approval_goes_to_staff(release, monkeypatch):
    monkeypatch.setitem(cashier._RULES, "paused", {"reviewers": ["staff"]})
    thread = release.open("paused")
    take_the_step(thread)
    inbox = inbox_of(thread)
    assert inbox.pending() == []
    chat = Conversation(thread.agent, thread.id, ledger=thread.ledger, user="li")
    chat.resume(thread.decide("approve", by="li"), thread.located())
    (review,) = inbox.pending(by="wang")
    assert (review.user, thread.paid) == ("li", [])
    assert (inbox.decide(review.approve(by="wang")).outcome, thread.paid) == ("ok", [5])


def test_a_call_that_was_cut_off_is_listed_as_unknown(release):
    thread = release.open("killed_inside_tool")
    take_the_step(thread)
    inbox = inbox_of(thread)
    (call,) = inbox.unknown()
    assert (call.user, call.name, call.args) == ("li", "pay", {"amount": 5})
    assert audited(thread.state(), "pay", "status") == ("unknown",)
    inbox.resolve(call.id, happened=True, by="wang")
    assert (inbox.unknown(), thread.paid) == ([], [])


def test_a_finished_thread_is_unchanged(release):
    thread = release.open("finished")
    before = thread.state()
    take_the_step(thread)
    inbox_of(thread).sweep()
    assert (thread.state(), thread.model.prompts) == (before, [])
