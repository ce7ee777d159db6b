"""SIGKILL, in real processes, on both databases."""

import itertools
import os
from dataclasses import replace

import pytest

from agentkit import StaleAnswerError
from tests.support import LOCATE, entries, pick, results

pytestmark = pytest.mark.slow

# A resume stores the answers, then the start of the tool, then its result.
ANSWERED, FINISHED = "after ledger write 1", "after ledger write 3"

# Each of these starts dozens of processes, so they cover every pair of settings, not every triple.
EVERY_PAIR = pytest.mark.parametrize(
    ("store", "mode", "nested"),
    [
        ("sqlite", "invoke", False),
        ("sqlite", "ainvoke", True),
        ("postgres", "invoke", True),
        ("postgres", "ainvoke", False),
    ],
    indirect=["store", "mode"],
)


def payment(state):
    (entry,) = [entry for entry in entries(state) if entry["name"] == "pay"]
    (message,) = [message for message in results(state) if message.name == "pay"]
    return entry, message.text


def answers_to(pending):
    return [
        call.approve(by="li") if call.kind == "approval" else call.result("上海")
        for call in pending
    ]


@EVERY_PAIR
def test_a_kill_at_every_point_of_resume(bank, nested):
    statuses = set()
    for point in itertools.count():
        bank = replace(bank, nested=nested).on_new_thread()
        if not bank.killed(point, "resume", *answers_to(bank.pause())):
            break
        turn = bank.call("recover")
        assert (turn.pending, turn.text) == ([], "流程结束" if nested else "好。"), point
        entry, text = payment(turn.state)
        statuses.add(entry["status"])
        assert pick(entry, "decision", "by", "executed_args") == ("approve", "li", {"amount": 5})
        if entry["status"] == "ok":
            assert (bank.paid, text) == ([5], "已付5")
        else:
            assert bank.paid in ([], [5])
            assert "outcome of this call is unknown" in text
        assert [m.text for m in results(turn.state) if m.name != "pay"] == ["北京晴", "上海"]
        assert len(turn.state["audit"]) == 5
    assert statuses == {"ok", "unknown"}


@EVERY_PAIR
def test_a_kill_at_every_point_of_a_plain_resume_and_then_the_same_click(bank, nested):
    statuses = set()
    for point in itertools.count():
        bank = replace(bank, nested=nested, plain=True).on_new_thread()
        answers = answers_to(bank.pause())
        if not bank.killed(point, "resume", *answers):
            break
        turn = bank.call("resume", *answers)

        assert (turn.pending, turn.text) == ([], "流程结束" if nested else "好。"), point
        entry, text = payment(turn.state)
        statuses.add(entry["status"])
        assert bank.paid in ([[5]] if entry["status"] == "ok" else [[], [5]]), point
        assert ("已付5" if entry["status"] == "ok" else "is unknown") in text, point
        assert [m.text for m in results(turn.state) if m.name != "pay"] == ["北京晴", "上海"]
    assert statuses == {"ok", "unknown"}


@pytest.mark.parametrize(
    ("store", "mode"), [("sqlite", "ainvoke"), ("postgres", "invoke")], indirect=True
)
def test_a_kill_at_every_point_of_send(bank):
    for point in itertools.count():
        bank = bank.on_new_thread()
        if not bank.killed(point, "send", "付款", [LOCATE]):
            break
        turn = bank.call("recover")
        assert bank.paid == []
        pending = turn.pending if turn.state.get("messages") else bank.pause()
        assert [call.name for call in pending] == ["pay", "locate"], point
        turn = bank.call("resume", *answers_to(pending))
        assert (bank.paid, len(turn.state["audit"])) == ([5], 5)
    assert point > 10


@EVERY_PAIR
def test_a_kill_at_every_point_of_cancel(bank, nested):
    for point in itertools.count():
        bank = replace(bank, nested=nested).on_new_thread()
        approval, _ = bank.pause()
        if not bank.killed(point, "cancel"):
            break
        passed = []
        with bank.open(passed.append) as chat:
            assert chat.pending() == [], point
            with pytest.raises(StaleAnswerError):
                chat.resume(approval.approve())
            turn = chat.recover() if point % 2 else chat.send("算了")
        assert [pick(e, "name", "status") for e in entries(turn.state)] == [
            ("get_weather", "ok"),
            ("pay", "cancelled"),
            ("locate", "cancelled"),
        ], point
        assert [message.name for message in results(turn.state)] == ["get_weather", "pay", "locate"]
        assert (bank.paid, passed.count("model")) == ([], 0 if point % 2 else 1), point
    assert point > 5


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork()")
def test_a_child_that_the_tool_forked_does_not_keep_the_lock(bank):
    bank = replace(bank, forks=True)
    try:
        assert bank.killed("after paying", "resume", *answers_to(bank.pause()))
        assert payment(bank.call("recover").state)[0]["status"] == "unknown"
    finally:
        (bank.folder / "stop").touch()


def test_killed_inside_the_tool_it_is_not_run_again_and_the_answer_stands(bank):
    approval, _ = bank.pause()
    assert bank.killed("after paying", "resume", approval.approve())
    assert [call.name for call in bank.call("pending")] == ["locate"]
    for answer in (approval.approve(), approval.reject()):
        with pytest.raises(StaleAnswerError):
            bank.call("resume", answer)
    assert payment(bank.call("recover").state)[0]["status"] == "unknown"
    assert bank.paid == [5]


def test_a_tool_that_is_safe_to_repeat_is_run_again(bank):
    bank = replace(bank, rule={"safe_to_repeat": True})
    assert bank.killed("after paying", "resume", *answers_to(bank.pause()))
    assert payment(bank.call("recover").state)[1] == "已付5"
    assert bank.paid == [5, 5]


@pytest.mark.parametrize("repeatable", [False, True])
def test_killed_after_the_tool_the_recorded_result_is_used(bank, repeatable):
    bank = replace(bank, rule={"safe_to_repeat": repeatable})
    assert bank.killed(FINISHED, "resume", bank.pause()[0].edit({"amount": 3}))
    entry, text = payment(bank.call("recover").state)
    assert pick(entry, "status", "executed_args") == ("ok", {"amount": 3})
    assert text.endswith("已付3")
    assert bank.paid == [3]


@pytest.mark.parametrize(
    ("point", "status", "paid", "says"),
    [
        (ANSWERED, "cancelled", [], "before it ran"),
        ("after paying", "unknown", [5], "unknown"),
        (FINISHED, "ok", [5], "已付5"),
    ],
)
def test_a_new_message_after_a_kill_tells_the_truth(bank, point, status, paid, says):
    assert bank.killed(point, "resume", *answers_to(bank.pause()))
    state = bank.call("send", "算了").state
    entry, text = payment(state)
    assert (entry["status"], bank.paid) == (status, paid)
    assert entry["executed_args"] == ({"amount": 5} if paid else None)
    assert says in text
    assert results(state)[-1].text == "上海"


def test_recover_only_reads_a_new_paused_or_finished_thread(bank):
    def recover():
        passed = []
        with bank.open(passed.append) as chat:
            turn = chat.recover()
        assert passed == []
        return turn

    assert recover().text == ""
    pending = bank.pause()
    assert recover().pending == pending
    finished = bank.call("resume", *answers_to(pending))
    assert recover() == finished
