"""What the release left undone, which `sweep()` alone must finish. `paid` starts empty."""

import pytest

from agentkit import NotAllowedError, StaleAnswerError
from tests.released.copies import told
from tests.released.format2.copies import cases, who
from tests.support import results


def _both(name, *expected):
    return {f"{name}.{agent}": expected for agent in ("paused", "detached")}


# What the sweep pays, the call's status in the audit, and who decided it.
OWED = {
    **_both("approved_while_busy", [5], "ok", "wang"),
    **_both("rejected_while_busy", [], "rejected", "wang"),
    **_both("overdue", [], "expired", None),
    **_both("killed_before_tool", [5], "ok", "wang"),
    **_both("killed_inside_tool", [], "unknown", "wang"),
    **_both("killed_after_tool", [], "ok", "wang"),
    **_both("killed_before_reply", [], "ok", "wang"),
    **_both("killed_as_cancel_began", [], "cancelled", None),
    "approved_behind_a_question.detached": ([5], "ok", "wang"),
    "killed_after_messages.detached": ([5], "ok", "wang"),
    "killed_inside_tool.paused_safe": ([5], "ok", "wang"),
    "killed_inside_tool.detached_safe": ([5], "ok", "wang"),
    "killed_late_in_cancel.detached": ([], "cancelled", None),
    "killed_after_approval.user": ([5], "ok", "li"),
    "killed_after_rejection.user": ([], "rejected", "li"),
    "killed_inside_tool.user": ([], "unknown", "li"),
    "killed_inside_tool.user_safe": ([5], "ok", "li"),
    "killed_after_tool.user": ([], "ok", "li"),
    "tool_raised.user": ([], "error", "li"),
    "killed_as_cancel_began.user": ([], "cancelled", None),
    "killed_during_cancel.user": ([], "cancelled", None),
    "killed_late_in_cancel.user": ([], "cancelled", None),
    "overdue.short_deadline": ([], "expired", None),
}


@cases(OWED)  # test_whole.py sweeps each of them in both databases
def test_a_sweep_finishes_it(release, name):
    thread, (paid, status, by) = release.open(name), OWED[name]
    for _ in range(2):
        thread.inbox.sweep()
    thread.assert_over()
    entry = thread.audit()
    assert (thread.paid, entry["status"]) == (paid, status)
    if by:
        assert who(entry["decisions"]) == [(by, "reject" if status == "rejected" else "approve")]
    if by == "li":
        assert told(thread.state(), "locate") == "上海"
    if by == "wang":
        (review,) = thread.inbox.history(by=by)
        assert review.id == thread.notes["asked"][-1]["id"]
        assert review.outcome == ("not_run" if status == "rejected" else status)
    if status == "ok":
        assert [message.text for message in results(thread.state())].count("已付5") == 1
    if "safe" in name:
        assert thread.keys == thread.notes["keys"]
    keys = [call.idempotency_key for call in thread.inbox.unknown()]
    assert keys == (thread.notes["keys"] if status == "unknown" else [])
    if name.endswith("cancel.user"):
        assert thread.model.prompts == []
    elif status != "cancelled":
        assert (len(thread.model.prompts), thread.state()["messages"][-1].text) == (1, "好。")


@cases(["killed_after_approval.user", "killed_after_rejection.user", "killed_as_cancel_began.user"])
def test_what_was_accepted_cannot_be_answered_again(release, name):
    thread = release.open(name)
    for late in ("approve", "reject"):
        with pytest.raises(StaleAnswerError):
            thread.chat.resume(thread.decide(late, "li"))
    thread.chat.recover()
    assert (thread.paid, thread.audit()["status"]) == OWED[name][:2]


@cases(["failed.user", "failed_twice.user"])
def test_a_sweep_goes_on_with_a_run_that_failed(release, name):
    thread = release.open(name)
    for _ in range(2):
        thread.inbox.sweep()
    thread.assert_over()
    assert [message.text for message in thread.state()["messages"]] == ["你好", "好。"]


@cases(["unknown.paused", "unknown.detached", "unknown.user"])
def test_an_unknown_outcome_is_resolved_under_its_stored_id(release, name):
    thread = release.open(name)
    (call,) = thread.notes["shown"]["unknown"]
    assert [call["idempotency_key"]] == thread.notes["keys"]
    thread.inbox.sweep()
    thread.assert_unchanged()
    with pytest.raises(NotAllowedError):
        thread.chat.delete()
    thread.inbox.resolve(call["id"], happened=True, by="zhao", result="流水号 7")
    assert_resolved(thread)


@cases(["resolved_while_busy.paused", "resolved_while_busy.detached"])
def test_a_sweep_delivers_a_resolution(release, name):
    thread = release.open(name)
    for _ in range(2):
        thread.inbox.sweep()
    assert_resolved(thread)


@cases(["resolved.paused", "resolved.detached"])
def test_a_delivered_resolution_is_not_delivered_again(release, name):
    thread = release.open(name)
    thread.inbox.sweep()
    thread.assert_unchanged()
    with pytest.raises(StaleAnswerError):
        thread.inbox.resolve(thread.notes["resolved"], happened=False, by="wang")
    assert_resolved(thread)


def assert_resolved(thread):
    thread.assert_over()
    assert (thread.paid, thread.inbox.unknown()) == ([], [])
    assert (thread.audit()["status"], thread.audit()["by"]) == ("ok", "zhao")
    assert sum("流水号 7" in message.text for message in results(thread.state())) == 1
    assert {review.outcome for review in thread.inbox.history(by="wang")} <= {"ok"}
    thread.chat.delete()  # nothing is in doubt any more
