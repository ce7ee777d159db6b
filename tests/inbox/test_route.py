"""What the customer's page may see and do."""

import pytest
from langchain_core.tools import tool

from agentkit import Conversation
from agentkit.middlewares import ApprovalMiddleware
from tests.server.site import serve
from tests.server.support import body, cancelled, post, resolved, user

pytestmark = pytest.mark.parametrize("setting", [("sqlite", "invoke")])


def page(shop, **rule):
    shop.thread_id = "zhang/t"
    exposed = {"expose_state": ["audit", "messages"], "expose_errors": True}
    client = serve(shop.deploy(**rule).agent, ledger=shop.db.ledger, **exposed)
    return lambda *messages, **more: post(client, body(*messages, **more), "zhang")


def test_the_customer_is_not_offered_the_review_and_cannot_answer_it(shop, detach):
    send = page(shop, detach=detach)
    assert send(user("退 80")).outcome == {"type": "success"}
    (call,) = shop.inbox.pending()
    for entry in (
        resolved(vars(call), approved=True, editedArgs={"yuan": 9999}),
        cancelled(vars(call)),
    ):
        assert call.id not in str(send(resume=[entry]).messages)
    events = send(user("有消息吗"))
    assert (events.text, events[-1].get("code")) == (
        ("在的。", None) if detach else ("", "in_review")
    )
    assert (shop.inbox.pending(), call.user, shop.paid) == ([call], "zhang", [])


def test_staffs_notes_reach_the_model_and_not_the_page(shop, detach):
    send = page(shop, detach=detach)
    send(user("退 80"))
    shop.model.replies[:] = ["很抱歉。"]
    shop.inbox.decide(shop.inbox.pending()[0].reject("疑似欺诈", by="li"))
    events = send()
    assert "疑似欺诈" in shop.model.prompts[-1][-1].text
    assert "疑似欺诈" not in str(events)
    assert [m["content"] for m in events.messages if m["role"] == "user"] == ["退 80"]


@pytest.mark.parametrize("how", ["delete", "by hand"])
def test_an_open_tab_cannot_replay_a_deleted_thread(shop, how):
    send, old = page(shop, reviewers=None, when=lambda request: False), user("退 80")
    send(old)
    if how == "delete":
        Conversation(shop.agent, "zhang/t", ledger=shop.db.ledger).delete()
    else:
        shop.db.saver.delete_thread("zhang/t")
        shop.db.ledger.delete_thread("zhang/t")
    assert (send(old).messages, shop.paid) == ([], [80])
    assert [m["content"] for m in send(old, user("在吗")).messages] == ["在吗", "在的。"]


def test_staffs_notes_stay_off_a_page_whose_own_request_brings_them(shop, detach):
    send = page(shop, detach=detach)
    send(user("退 80"))
    shop.model.replies[:] = ["很抱歉。"]
    with shop.busy():
        shop.inbox.decide(shop.inbox.pending()[0].respond("疑似欺诈", by="li"))
    events = [send(), send(user("有消息吗"))]
    shop.inbox.sweep()
    assert "疑似欺诈" in str(shop.model.prompts)
    assert "疑似欺诈" not in str([*events, send()])


def test_the_users_own_rejection_is_not_shown_as_staffs(shop):
    class Confirm(ApprovalMiddleware): ...

    send = page(shop, after=[Confirm("refund")])
    send(user("退 80"))
    shop.approve("li")
    events = send(resume=[resolved({"id": shop.chat.pending()[0].id}, approved=False)])
    assert (shop.statuses, "Staff" in str(events.messages)) == (["rejected"], False)


def test_a_withdrawal_runs_an_approved_async_tool_beside_a_sync_checkpointer(shop):
    @tool
    async def refund(yuan: int) -> str:
        """Refund."""
        shop.paid.append(yuan)
        return "已退"

    shop.thread_id = "zhang/t"
    client = serve(shop.deploy(tools=[refund]).agent, ledger=shop.db.ledger)
    post(client, body(user("退 1 2")), "zhang")
    approved, withdrawn = sorted(shop.inbox.pending(), key=lambda review: review.args["yuan"])
    with shop.busy():
        shop.inbox.decide(approved.approve(by="li"))
    query, headers = {"threadId": "t", "reviewId": withdrawn.id}, {"x-user": "zhang"}
    response = client.post("/agent/reviews/withdraw", params=query, headers=headers, json={})
    assert (response.json()["reviews"], shop.paid) == ([], [1])


def test_no_strangers_body_is_read_for_a_withdrawal(shop):
    client = serve(shop.deploy().agent, ledger=shop.db.ledger)
    too_large = {"padding": " " * 9_000_000}
    response = client.post("/agent/reviews/withdraw", params={"threadId": "t"}, json=too_large)
    assert response.status_code == 401
