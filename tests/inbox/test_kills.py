"""SIGKILL, in real processes, with only `sweep()` to recover."""

import itertools
from datetime import timedelta

import pytest

from agentkit.testing import Clock
from tests.inbox.doomed import Doomed
from tests.inbox.shop import raising, who
from tests.support import Crash, entries

BOTH = [("li", "approve"), ("wang", "approve")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "store", "mode", "detach"),
    [  # each starts dozens of processes, so they cover every pair of settings, not every triple
        ("decide", "sqlite", "invoke", False),
        ("decide", "postgres", "ainvoke", True),
        ("sweep", "sqlite", "ainvoke", False),
        ("sweep", "sqlite", "invoke", True),
        ("sweep", "postgres", "invoke", False),
    ],
    indirect=["store", "mode"],
)
def test_a_kill_at_every_point(method, store, mode, detach, tmp_path):
    attempts = set()
    with store.open(mode) as db:
        for point in itertools.count():
            doomed = Doomed(store, mode, tmp_path, {"detach": detach, "safe_to_repeat": True})
            shop = doomed.shop(db)
            last = last_approval(shop)
            if method == "sweep":
                assert doomed.killed("after UPDATE", "decide", last)
            if not doomed.killed(point, method, *([last] if method == "decide" else [])):
                break
            with Clock() as clock:
                if method == "sweep":  # which put off the next try before it began
                    clock.advance(timedelta(seconds=11))
                shop.inbox.sweep()
            if still_open := shop.inbox.pending():
                # Only a kill before the decision's own statement leaves it to be made again.
                assert (method, attempts, doomed.book("payment")) == ("decide", set(), []), point
                assert who(still_open[0].decisions) == BOTH[:1], point
                continue
            keys = doomed.book("payment")
            attempts.add(len(keys))
            assert (len(set(keys)), shop.said, shop.inbox.unknown()) == (1, "结果：已退9000", []), (
                point
            )
            assert ending(doomed, shop) == ("ok", ["opened", "closed"]), point
    assert attempts == {1, 2}


@pytest.mark.parametrize(("store", "mode"), [("sqlite", "invoke")], indirect=True)
def test_with_no_key_a_kill_in_the_tool_is_announced_as_unknown(store, mode, detach, tmp_path):
    doomed = Doomed(store, mode, tmp_path, {"detach": detach})
    with store.open(mode) as db:
        shop = doomed.shop(db)
        assert doomed.killed("after payment", "decide", last_approval(shop))
        shop.inbox.sweep()
        assert [call.idempotency_key for call in shop.inbox.unknown()] == doomed.book("payment")
        outcome, kinds = ending(doomed, shop)
        assert (outcome, sorted(kinds)) == ("unknown", ["closed", "opened", "unknown"])


def last_approval(shop):
    card = shop.ask(9000)
    shop.inbox.decide(card.approve(by="li"))
    return card.approve(by="wang")


def ending(doomed, shop):
    """The outcome on which history and audit agree, and the kinds of the distinct events."""
    (review,) = shop.inbox.history()
    *earlier, entry = entries(shop.state)
    assert [each["executed_args"] for each in earlier] == [None] * doomed.rule["detach"]
    assert (entry["status"], entry["executed_args"]) == (review.outcome, review.args)
    assert who(entry["decisions"]) == who(review.decisions) == BOTH
    return review.outcome, list(dict(doomed.book("event")).values())


# Under ainvoke, LangChain turns a Crash in the model into an ordinary error.
@pytest.mark.parametrize("setting", [("sqlite", "invoke"), ("postgres", "invoke")], ids="-".join)
def test_a_message_does_not_cut_off_the_report_of_a_refund(shop, detach):
    card = shop.deploy(detach=detach).ask(80)
    shop.in_model = raising(Crash)
    with pytest.raises(Crash):
        shop.inbox.decide(card.approve(by="li"))
    said = [message.text for message in shop.chat.send("在吗").state["messages"]]
    assert (said[-3:], shop.paid) == (["结果：已退80", "在吗", "在的。"], [80])
