"""A review ends for its user's sake: by `withdraw`, or with its thread."""

import pytest

from agentkit import NotAllowedError, StaleAnswerError, list_threads
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, RateLimitMiddleware
from tests.inbox.shop import DAY, raising
from tests.support import LOCATE, build, entries


def test_one_of_two_reviews_is_withdrawn(shop, detach):
    shop.deploy(detach=detach).chat.send("退 80 90")
    reviews = {each.args["yuan"]: each for each in shop.inbox.pending()}
    shop.chat.withdraw(reviews[80].review_id)
    assert [each.args["yuan"] for each in shop.inbox.pending()] == [90]
    assert list_threads(shop.agent, ledger=shop.db.ledger)[0].waiting
    with pytest.raises(StaleAnswerError):
        shop.inbox.decide(reviews[80].approve(by="li"))
    shop.approve("li")
    assert (shop.paid, shop.statuses[-2:]) == (
        [90],
        ["cancelled", "ok"] if detach else shop.statuses,
    )
    assert sorted((each.status, each.outcome) for each in shop.inbox.history()) == [
        ("approved", "ok"),
        ("withdrawn", "not_run"),
    ]
    assert not list_threads(shop.agent, ledger=shop.db.ledger)[0].waiting


def test_the_only_review_is_withdrawn_with_no_model_call(shop, detach):
    review = shop.deploy(detach=detach).ask(80)
    shop.in_model = raising(AssertionError())
    assert shop.chat.withdraw(review.review_id).pending == []
    shop.inbox.sweep()
    assert (shop.statuses[-1], shop.paid) == ("cancelled", [])


def test_an_approved_review_is_withdrawn_while_the_users_question_stays(shop, clock):
    review = shop.deploy(detach=True).ask(80)
    (question,) = shop.chat.send("定位", [LOCATE]).pending
    shop.approve("li")
    assert shop.chat.withdraw(review.review_id).pending == [question]
    shop.chat.resume(question.result("上海"))
    clock.advance(DAY)
    shop.inbox.sweep()
    assert (shop.paid, shop.statuses[-1], shop.inbox.history()[0].status) == (
        [],
        "cancelled",
        "withdrawn",
    )


def test_a_call_that_is_owed_can_be_withdrawn_and_one_that_has_run_cannot(shop, detach):
    shop.deploy(detach=detach, after=[RateLimitMiddleware("1/day", calls="tools")])
    first, second = (shop.ask(yuan) and shop.approve("li") for yuan in (80, 90))
    for name in (first.review_id, "nothing"):
        with pytest.raises(StaleAnswerError):
            shop.chat.withdraw(name)
    shop.chat.withdraw(second.review_id)
    assert (shop.paid, shop.inbox.history()[0].outcome) == ([80], "not_run")


def test_deleting_a_half_approved_review_tells_staff_and_the_sink(shop, detach):
    review = shop.deploy(detach=detach).ask(6000)
    shop.inbox.sweep()
    shop.approve("li")
    shop.chat.delete()
    last = entries({"audit": shop.sunk})[-1]
    assert (last["status"], last["user"], [d["by"] for d in last["decisions"]]) == (
        "cancelled",
        "zhang",
        ["li"],
    )
    for _ in range(2):
        shop.inbox.sweep()
    told = [(event.kind, event.call.review_id, event.call.args) for event in shop.events]
    assert told == [("opened", review.id, review.args), ("closed", review.id, {})]
    assert (shop.inbox.pending(), shop.inbox.history()) == ([], [])
    assert shop.inbox.inbox._reviews.read("SELECT 1 FROM agentkit_calls WHERE agent = :agent") == []


def test_a_thread_is_not_deleted_before_the_sink_has_its_entries(talk):
    sunk, outage = [], raising(OSError(), times=2)
    chat = talk(build(["好。"], AuditMiddleware(sink=lambda entry: outage() or sunk.append(entry))))
    chat.send("你好")
    with pytest.raises(NotAllowedError, match="sink"):
        chat.delete()
    chat.delete()
    assert len(sunk) == 1


def test_a_review_is_withdrawn_while_a_later_layer_asks_the_user(shop):
    second = type("Second", (ApprovalMiddleware,), {})("refund")
    shop.deploy(after=[second]).ask(80)
    assert shop.chat.withdraw(shop.approve("li").review_id).pending == []
    assert (shop.paid, shop.statuses) == ([], ["cancelled"])


def test_the_notice_of_a_deleted_review_stays_with_its_tenant(shop, clock):
    shop.deploy(expires_after=DAY, inbox={"roles": lambda name, tenant: ["staff"]})
    ours, theirs = (shop.chat_on(shop.thread_id, tenant=tenant) for tenant in "ab")
    ours.send("退 80")
    clock.advance(2 * DAY)
    ours.delete()
    theirs.send("你好")
    theirs.delete()
    shop.inbox.sweep()
    assert [(e.kind, e.call.status, e.call.tenant) for e in shop.events] == [
        ("closed", "expired", "a")
    ]
