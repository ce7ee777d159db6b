"""The user's own questions. `paid` starts empty for each thread."""

import pytest
from langgraph.types import Command

from agentkit import StaleAnswerError
from tests.released.copies import told
from tests.released.format2.copies import cases, who
from tests.released.format2.office import DAY
from tests.support import pick

# What is paid once all is answered, and who has then decided the call.
PAUSES = {
    "asked.user": ([5], [("wang", "approve")]),
    "asked.workflow": ([5], [("wang", "approve")]),
    "asked.deadline": ([5], [("wang", "approve")]),
    "delegated.sub_agent": ([5], [("wang", "approve")]),
    "edited_once.two_layers": ([3], [("li", "edit"), ("wang", "approve")]),
    "approved_once.per_call": ([5], [("li", "approve")]),
    "approved_once.code": ([5], [("li", "approve")]),
    "approved_call.browser": ([], [("li", "approve")]),
}
WITH_NO_LEDGER = [f"{name}.{way}" for way in ("no_ledger", "invoke") for name in PAUSES]


def assert_approved(thread, name):
    paid, decisions = PAUSES[name.removesuffix(".no_ledger").removesuffix(".invoke")]
    thread.assert_over()
    entry = thread.audit("pay" if paid else "locate")
    assert (thread.paid, entry["status"]) == (paid, "ok")
    assert who(entry["decisions"])[: len(decisions)] == decisions
    assert set(thread.notes["keys"]) <= set(thread.keys)
    if any(call["kind"] == "client_tool" for call in thread.notes["shown"]["pending"]):
        assert told(thread.state(), "locate") == "上海"


@cases([*PAUSES, *WITH_NO_LEDGER])
def test_the_stored_ids_are_answered_once(release, name):
    thread = release.open(name)
    answers = thread.answers("approve", "wang")
    assert thread.chat.resume(*answers).pending == []
    with pytest.raises(StaleAnswerError):
        thread.chat.resume(*answers)
    assert_approved(thread, name)


@cases(WITH_NO_LEDGER, start=1)
def test_a_plain_resume_answers_a_thread_with_no_ledger(release, name):
    thread = release.open(name)
    assert [each.id for each in thread.snapshot().interrupts] == thread.notes["interrupts"]
    thread.invoke(thread.plain_resume("approve", "wang"))
    assert_approved(thread, name)


@cases(
    [
        "asked.user",
        "edited_once.two_layers",
        "approved_once.per_call",
        "asked.user.no_ledger",
        "delegated.sub_agent.invoke",
    ]
)
def test_a_rejection_pays_nothing(release, name):
    thread = release.open(name)
    thread.chat.resume(*thread.answers("reject", "wang", message="太贵"))
    thread.assert_over()
    assert thread.paid == []
    assert "太贵" in told(thread.state(), "delegate" if "sub_agent" in name else "pay")


@cases(["edited_once.two_layers", "edited_once.two_layers.no_ledger", "approved_call.browser"])
def test_the_answer_to_an_earlier_question_is_stale(release, name):
    thread = release.open(name)
    with pytest.raises(StaleAnswerError):
        thread.chat.resume(thread.decide("approve", "li", question=0))
    thread.assert_unchanged()


@cases(["asked.user", "asked.user.no_ledger", "asked.workflow.invoke"])
def test_a_new_message_cancels_the_questions(release, name):
    thread = release.open(name)
    thread.chat.send("算了")
    thread.assert_over()
    assert (thread.paid, thread.audit()["status"]) == ([], "cancelled")


@cases([f"overdue.short_deadline{way}" for way in ("", ".no_ledger", ".invoke")])
def test_a_late_approval_closes_the_call_as_expired(release, name):
    thread = release.open(name)
    with pytest.raises(StaleAnswerError):
        thread.chat.resume(thread.decide("approve", "li"))
    thread.assert_over()
    assert (thread.paid, thread.audit()["status"]) == ([], "expired")


@cases([f"overdue.short_deadline.{way}" for way in ("no_ledger", "invoke")])
def test_so_does_a_late_plain_resume(release, name):
    thread = release.open(name)
    thread.invoke(Command(resume={"type": "approve"}))
    assert (thread.paid, thread.audit()["status"]) == ([], "expired")


def test_a_sweep_enforces_a_deadline_when_it_comes(release):
    thread = release.open("asked.deadline")
    thread.inbox.sweep()
    thread.assert_unchanged()
    release.clock.advance(36_501 * DAY)
    thread.inbox.sweep()
    assert (thread.paid, thread.audit()["status"]) == ([], "expired")


def test_a_remembered_approval_counts_until_it_is_forgotten(release):
    thread = release.open("remembered.remembers")
    assert thread.chat.remembered() == ["pay"]
    assert (thread.chat.send("大额").pending, thread.paid) == ([], [8000])
    assert pick(thread.audit()["decisions"][0], "by", "remembered") == ("li", True)
    thread.chat.forget("pay")
    assert (len(thread.chat.send("大额").pending), thread.paid) == (1, [8000])


def test_a_thread_that_was_taken_by_force_goes_on(release):
    thread = release.open("taken_by_force.user")
    with pytest.raises(StaleAnswerError):
        thread.chat.resume(thread.decide("approve", "li"))
    thread.chat.resume(thread.chat.send("只付款").pending[0].approve(by="li"))
    thread.assert_over()
    assert thread.paid == [5]
