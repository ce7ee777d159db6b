"""Reviews that staff had begun, or ended, under the release."""

from datetime import timedelta

import pytest

from agentkit import NotAllowedError, StaleAnswerError
from tests.released.format2.copies import cases, who
from tests.released.format2.office import DAY

HALF_APPROVED = ["paused", "detached", "staff_workflow", "staff_sub_agent", "encrypted"]


@cases([f"half_approved.{agent}" for agent in HALF_APPROVED])
def test_the_second_seat_runs_the_call_once(release, name):
    thread = release.open(name)
    for by, refusal in [
        ("wang", StaleAnswerError),
        ("zhao", NotAllowedError),
        ("li", NotAllowedError),
    ]:
        with pytest.raises(refusal):
            thread.inbox.decide(thread.decide("approve", by))
    review = thread.inbox.decide(thread.decide("approve", "chen"))
    with pytest.raises(StaleAnswerError):
        thread.inbox.decide(thread.decide("approve", "chen"))
    thread.inbox.sweep()
    thread.assert_over()
    (was,) = thread.notes["shown"]["pending for all"]
    assert (review.review_id, review.outcome, thread.paid) == (was["review_id"], "ok", [8000])
    assert review.decisions[0] == was["decisions"][0]
    assert who(thread.audit()["decisions"]) == [("wang", "approve"), ("chen", "approve")]
    assert [thread.inbox.history(by=by) for by in ("wang", "chen", "zhao")] == [
        [review],
        [review],
        [],
    ]


@cases(["edited.paused", "edited.detached"])
def test_an_edit_still_counts_and_the_approval_before_it_does_not(release, name):
    thread = release.open(name)
    with pytest.raises(StaleAnswerError):
        thread.inbox.decide(thread.decide("approve", "zhao"))  # on the card from before the edit
    (review,) = thread.inbox.pending(by="wang")
    review = thread.inbox.decide(review.approve(by="zhao"))
    thread.assert_over()
    assert (review.proposed_args, review.outcome, thread.paid) == ({"amount": 8000}, "ok", [9000])
    assert who(review.decisions) == [("wang", "approve"), ("chen", "edit"), ("zhao", "approve")]
    assert who(thread.audit()["decisions"])[-2:] == [("chen", "edit"), ("zhao", "approve")]
    assert [thread.inbox.history(by=by) for by in ("wang", "chen", "zhao")] == [[review]] * 3


@cases(["half_approved.paused", "half_approved.detached"], start=1)
@pytest.mark.parametrize("ending", ["rejected", "withdrawn", "expired"])
def test_a_half_approved_review_can_end_unpaid(release, name, ending):
    thread = release.open(name)
    if ending == "rejected":
        thread.inbox.decide(thread.decide("reject", "chen"))
    elif ending == "withdrawn":
        thread.chat.cancel()
    else:
        release.clock.advance(DAY)
    thread.inbox.sweep()
    thread.assert_over()
    (review,) = thread.inbox.history(by="wang")
    assert (review.status, review.outcome, thread.paid) == (ending, "not_run", [])


@cases(["half_approved.paused"])
def test_the_user_cannot_get_past_a_review(release, name):
    thread = release.open(name)
    with pytest.raises(NotAllowedError):
        thread.chat.resume(thread.decide("approve", "li"))
    with pytest.raises(NotAllowedError):
        thread.chat.send("你好")
    thread.assert_unchanged()


@cases(["edited.detached"])
def test_the_same_call_joins_the_stored_review(release, name):
    thread = release.open(name)
    before = thread.inbox.pending()
    thread.chat.send("大额")
    assert (thread.inbox.pending(), thread.paid) == (before, [])


def test_the_second_layer_of_staff_follows_the_first(release):
    thread = release.open("between_layers.staff_layers")
    (review,) = thread.inbox.pending(by="chen")
    thread.inbox.decide(review.approve(by="chen"))
    thread.assert_over()
    assert thread.paid == [5]
    assert who(thread.audit()["decisions"]) == [("wang", "approve"), ("chen", "approve")]
    outcomes = [[each.outcome for each in thread.inbox.history(by=by)] for by in ("wang", "chen")]
    assert outcomes == [["passed_on"], ["ok"]]


CLOSED = {
    f"{status}.{agent}": [(status, "ok" if status == "approved" else "not_run")]
    for status in ("approved", "rejected", "expired", "withdrawn")
    for agent in ("paused", "detached")
} | {"passed_on.staff_layers": [("approved", "ok"), ("approved", "passed_on")]}


@cases(CLOSED)
def test_a_closed_review_stays_as_it_is(release, name):
    thread = release.open(name)
    history = thread.inbox.history()
    assert [(review.status, review.outcome) for review in history] == CLOSED[name]
    with pytest.raises(StaleAnswerError):
        thread.inbox.decide(history[0].approve(by="zhao"))
    thread.inbox.sweep()
    thread.chat.recover()
    thread.assert_unchanged()
    assert thread.inbox.history(name="pay", since=history[-1].closed_at) == history
    assert thread.inbox.history(after=history[0]) == history[1:]


@cases(["approved.paused", "approved.detached"])
def test_a_stored_payment_cannot_be_rewound_but_its_thread_can_be_deleted(release, name):
    thread = release.open(name)
    with pytest.raises(NotAllowedError):
        thread.chat.rewind()
    thread.chat.delete()
    assert (thread.inbox.history(), thread.inbox.history(by="wang")) == ([], [])


@cases(["announcement_failed.paused"], both=True)
def test_an_event_that_failed_is_sent_again_under_its_id(release, name):
    thread = release.open(name)
    for _ in range(2):
        thread.inbox.sweep()
    assert [[event.kind, event.id] for event in thread.events] == thread.notes["refused"]


@cases(["announced.paused", "announced.detached"])
def test_an_announced_review_waits_for_its_reminder(release, name):
    thread = release.open(name)
    thread.inbox.sweep()
    assert thread.events == []
    release.clock.advance(timedelta(hours=4))
    thread.inbox.sweep()
    assert [event.kind for event in thread.events] == ["reminder"]


@cases(["half_approved.paused", "half_approved.detached"])
def test_one_whose_key_was_retired_before_the_upgrade_is_deleted_only_by_force(release, name):
    thread = release.open(name)
    for table in ("ledger", "questions"):
        thread.ledger._database.write(f"UPDATE agentkit_{table} SET encoding = 'retired'", {})
    with pytest.raises(NotAllowedError, match="cannot be read"):
        thread.chat.delete()
    thread.chat.delete(force=True)
    assert (thread.chat.read().state.get("messages", []), thread.inbox.pending()) == ([], [])
