"""An open page learns what staff have decided, and can withdraw what they have not."""

import json

import pytest

from agentkit import OutcomeUnknownError
from tests.inbox.shop import raising
from tests.server.site import serve
from tests.server.support import body, post, resolved, user


@pytest.fixture(params=["sqlite", "postgres"])
def setting(request):
    return request.param, "invoke"


class Page:
    def __init__(self, shop, **rule):
        self.name, shop.thread_id = shop.thread_id, f"zhang/{shop.thread_id}"
        self.client = serve(shop.deploy(**rule).agent, ledger=shop.db.ledger)

    def send(self, *messages, **more):
        return post(self.client, body(*messages, threadId=self.name, **more), "zhang")

    def poll(self, who="zhang"):
        return self.client.get(f"/agent/reviews?threadId={self.name}", headers={"x-user": who})

    def withdraw(self, who="zhang", kind="application/json", **one):
        headers, query = {"x-user": who, "content-type": kind}, {"threadId": self.name, **one}
        return self.client.post("/agent/reviews/withdraw", params=query, headers=headers)

    def reviews(self, *keys):
        return [tuple(review[key] for key in keys) for review in self.poll().json()["reviews"]]

    @property
    def standing(self):
        found = self.poll().json()
        return found["version"], [(r["status"], r["waitingFor"]) for r in found["reviews"]]

    def last_call(self):
        messages = self.send().messages
        call = [call for message in messages for call in message.get("toolCalls", ())][-1]
        (result,) = [message for message in messages if message.get("toolCallId") == call["id"]]
        return json.loads(call["function"]["arguments"]), result


def test_the_version_changes_only_once_the_outcome_is_in_the_thread(shop, detach):
    page = Page(shop, detach=detach)
    assert page.standing == (0, [])
    page.send(user("退 8000"))
    assert page.standing == (0, [("open", ["staff", "manager"])])
    shop.approve("li")
    assert page.standing == (0, [("open", ["manager"])])
    with shop.busy():
        shop.approve("wang")
        assert page.standing == (0, [("decided", [])])
    shop.inbox.sweep()
    assert page.standing == (1, [])
    assert page.send().messages[-1]["content"] == "结果：已退8000"


def test_it_loads_no_thread_and_is_for_the_threads_user(shop, monkeypatch):
    page = Page(shop, detach=True)
    page.send(user("退 8000"))
    shop.inbox.decide(shop.inbox.pending()[0].edit({"yuan": 7777, "reason": "疑似"}, by="li"))
    monkeypatch.setattr(type(shop.db.saver), "get_tuple", None)
    mine = page.poll()
    assert (len(mine.json()["reviews"]), mine.headers["cache-control"]) == (1, "no-store")
    assert "疑似" not in mine.text
    assert page.poll("li").json() == {"reviews": [], "version": 0}
    assert page.poll("").status_code == 401
    page.name = "x" * 201
    assert page.poll().status_code == 422


def test_an_unknown_outcome_and_its_resolution_each_change_the_version(shop):
    page, shop.in_tool = Page(shop, detach=True), raising(OutcomeUnknownError())
    page.send(user("退 80"))
    shop.approve("li")
    assert page.standing == (1, [("unknown", [])])
    _, result = page.last_call()
    assert (result["metadata"], result.get("error")) == ({"status": "unknown"}, None)
    shop.inbox.resolve(shop.inbox.unknown()[0].id, happened=True, by="li")
    version, reviews = page.standing
    assert (version > 1, reviews, page.last_call()[1]["metadata"]) == (True, [], {"status": "ok"})


def test_only_its_user_withdraws_a_review(shop, detach):
    page = Page(shop, detach=detach)
    page.send(user("退 80"))
    assert page.withdraw("li").json()["reviews"] == []
    assert page.withdraw("").status_code == 401
    assert page.withdraw(kind="text/plain").status_code == 415
    with shop.busy():
        assert page.withdraw().status_code == 409
    assert len(shop.inbox.pending()) == 1
    assert page.withdraw().json() == {"reviews": [], "version": 1}
    assert ([r.status for r in shop.inbox.history()], shop.paid) == (["withdrawn"], [])
    assert page.last_call()[1]["metadata"] == {"status": "cancelled"}
    assert page.send(user("在吗")).text == "在的。"


def test_one_of_two_reviews_is_withdrawn_and_the_other_is_soon_too_late(shop, detach):
    page = Page(shop, detach=detach)
    page.send(user("退 80 90"))
    ids = {args["yuan"]: key for key, args in page.reviews("id", "args")}
    assert page.withdraw("li", reviewId=ids[80]).status_code == 410
    with shop.busy():
        assert page.withdraw(reviewId=ids[80]).status_code == 409
    assert page.withdraw(reviewId=ids[80]).status_code == 200
    shop.approve("li")
    late = page.withdraw(reviewId=ids[90])
    assert (late.status_code, "too late" in late.text, shop.paid) == (410, True, [90])


@pytest.mark.parametrize("by_id", [True, False])
def test_an_approved_review_that_waits_for_the_user_says_so_and_can_be_withdrawn(shop, by_id):
    page = Page(shop, detach=True)
    page.send(user("退 80"))
    page.send(user("定位"))
    shop.inbox.decide(shop.inbox.pending()[0].edit({"yuan": 60, "reason": "疑似"}, by="li"))
    ((key, args, *standing),) = page.reviews("id", "args", "verdict", "edited", "heldBy")
    assert (args["yuan"], standing) == (80, ["approved", True, "user"])
    assert "疑似" not in page.poll().text
    assert page.withdraw(**{"reviewId": key} if by_id else {}).status_code == 200
    assert page.reviews("verdict", "canWithdraw") == [("withdrawn", False)] * by_id
    assert len(shop.chat.pending()) == by_id
    page.send(user("在吗"))
    shop.inbox.sweep()
    assert (page.reviews(), shop.paid) == ([], [])


def test_a_hidden_tools_review_lists_no_arguments(shop):
    page = Page(shop)
    page.client = serve(shop.agent, ledger=shop.db.ledger, hide_tools=["refund"])
    page.send(user("退 80"))
    assert page.reviews("name", "args") == [("refund", {})]


def test_no_result_tells_the_page_what_the_model_is_told(shop):
    page, shop.in_tool = Page(shop, detach=True), raising(OutcomeUnknownError())
    page.send(user("退 80"))
    shop.approve("li")
    told = [m.text for m in shop.model.prompts[-1] if m.type == "tool"]
    shown = [m for m in page.send().messages if m["role"] == "tool"]
    assert [m["metadata"]["status"] for m in shown] == ["in_review", "unknown"]
    assert ["Tell the user" in str(each) for each in (*told, shown)] == [True, True, False]


def test_a_late_withdrawal_leaves_the_users_own_question_open(shop):
    page = Page(shop, reviewers=None)
    asked = page.send(user("退 80")).outcome
    assert page.withdraw().status_code == 200
    assert page.send().outcome == asked


def test_the_page_sees_what_ran_after_an_edit_by_staff(shop, detach):
    page = Page(shop, detach=detach)
    page.send(user("退 80"))
    shop.inbox.decide(shop.inbox.pending()[0].edit({"yuan": 60, "reason": "折旧"}, by="li"))
    args, result = page.last_call()
    assert args == {"yuan": 60, "reason": "折旧"}
    assert (result["content"], result["metadata"]) == ("已退60", {"edited": True})


def test_the_users_own_card_has_a_schema_and_its_endings_are_data(shop):
    page = Page(shop, reviewers=None)
    first, second = page.send(user("退 80 90")).outcome["interrupts"]
    assert first["metadata"]["argsSchema"]["properties"]["yuan"]["type"] == "integer"
    refused = page.send(resume=[resolved(first, approved=True, editedArgs={"yuan": "多"})])[-1]
    assert [field["path"] for field in refused["metadata"]["fields"]] == [["yuan"]]
    page.send(resume=[resolved(second, approved=False, reason="太多")])
    shop.in_tool = raising(OutcomeUnknownError())
    messages = page.send(resume=[resolved(first, approved=True, editedArgs={"yuan": 5})]).messages
    assert json.loads(messages[1]["toolCalls"][0]["function"]["arguments"])["yuan"] == 5
    assert [message["metadata"] for message in messages[2:4]] == [
        {"status": "unknown", "edited": True},
        {"status": "rejected", "reason": "太多"},
    ]
