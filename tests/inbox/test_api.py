"""The inbox's JSON API."""

import asyncio
import threading
from datetime import UTC, datetime

import httpx
import pytest
from fastapi import FastAPI, HTTPException
from fastapi.middleware.cors import CORSMiddleware
from langchain_core.messages import HumanMessage

from agentkit import AgentConfigError, OutcomeUnknownError
from agentkit.server import inbox_router
from tests.inbox.shop import DAY, raising, who

one_setting = pytest.mark.parametrize("setting", [("sqlite", "invoke")], ids=["sqlite"])


class Site:
    """A client whose requests run on the checkpointer's event loop."""

    def __init__(self, shop, wait, identify=lambda request: request.headers.get("x-user"), **more):
        self.app, self.wait = FastAPI(), wait
        self.app.include_router(inbox_router(shop.inbox.inbox, identify=identify, **more))
        self.client = httpx.AsyncClient(
            transport=httpx.ASGITransport(self.app), base_url="http://shop.test"
        )

    def get(self, path, by="li", **query):
        return self.wait(self.client.get(f"/inbox{path}", params=query, headers={"x-user": by}))

    def posting(self, path, by="li", headers=None, **body):
        return self.client.post(f"/inbox{path}", headers={"x-user": by, **(headers or {})}, **body)

    def deciding(self, review, by="li", headers=None, **decision):
        decision = {"id": review.id, "type": "approve"} | decision
        return self.posting(f"/reviews/{review.review_id}/decide", by, headers, json=decision)

    def decide(self, *args, **decision):
        return self.wait(self.deciding(*args, **decision))

    def amounts(self, path, by="li", **query):
        return [item["args"]["yuan"] for item in self.get(path, by, **query).json()]


@pytest.fixture
def serve(shop):
    with asyncio.Runner() as runner:
        yield lambda **options: Site(shop, shop.db.wait or runner.run, **options)


def test_two_people_decide_and_a_link_outlives_an_edit(shop, serve, detach):
    review, site = shop.deploy(detach=detach).ask(80), serve()
    assert site.amounts("/pending") == [80]
    edited = site.decide(review, type="edit", args={"yuan": 9000}).json()
    assert edited["id"] != review.id
    assert (site.amounts("/pending"), site.amounts("/pending", "wang")) == ([], [9000])
    assert site.decide(review, "wang").status_code == 409
    linked = site.get(f"/reviews/{review.review_id}", "wang").json()
    assert (linked["id"], linked["can_decide"]) == (edited["id"], True)
    assert linked["args_schema"]["properties"]["yuan"]["type"] == "integer"
    assert linked["description"] == ""
    assert linked["messages"] == [{"role": "user", "text": "退 80"}]
    done = site.decide(review, "wang", id=linked["id"]).json()
    assert (done["status"], done["outcome"], shop.paid) == ("approved", "ok", [9000])
    assert who(done["decisions"]) == [("li", "edit"), ("wang", "approve")]
    assert review.review_id in [entry.get("review_id") for entry in shop.sunk]
    assert site.decide(review, "chen", id=linked["id"]).status_code == 409


@one_setting
def test_only_people_with_a_role_get_in(shop, serve):
    review, site = shop.deploy().ask(80), serve()
    for by, status in [("", 401), ("visitor", 403)]:
        for path in ("", "/me", "/pending", "/unknown", "/history", f"/reviews/{review.id}"):
            response = site.get(path, by)
            assert (response.status_code, "yuan" in response.text) == (status, False)
        assert site.decide(review, by).status_code == status
    assert site.decide(review, "li", by_="wang").status_code == 422
    assert shop.paid == []


@one_setting
@pytest.mark.parametrize("outsider", ["wang", "zhang", "ZHANG"], ids=["role", "own", "own, upper"])
def test_nobody_sees_beyond_their_roles_or_their_own_request(shop, serve, outsider):
    shop.roles["ZHANG"] = ["staff"]
    shop.in_tool = raising(OutcomeUnknownError("no reply"))
    site = shop.deploy(detach=True) and serve()
    site.decide(rejected := shop.ask(1), type="reject", message="疑似欺诈")
    site.decide(shop.ask(2))
    waiting, (unknown,) = shop.ask(3), shop.inbox.unknown()
    lists = ("/history", "/unknown", "/pending")
    assert [site.amounts(path, "zhao") for path in lists] == [[2, 1], [2], [3]]
    assert [site.amounts(path, outsider) for path in lists] == [[], [], []]
    assert site.get(f"/reviews/{rejected.review_id}", outsider).status_code == 404
    assert site.decide(waiting, outsider).status_code == 404
    resolving = site.posting(f"/unknown/{unknown.id}/resolve", outsider, json={"happened": True})
    assert site.wait(resolving).status_code == 404


@one_setting
@pytest.mark.parametrize("inside", ["agent", "workflow", "tool"])
def test_the_messages_end_at_the_call(shop, serve, inside):
    greeting = shop.deploy(inside=inside, detach=inside == "agent").chat.send("你好").text
    review, site = shop.ask(80), serve()
    site.decide(review)
    shop.chat.send("另一件私事")
    said = site.get(f"/reviews/{review.review_id}", messages=2).json()["messages"]
    assert [message["text"] for message in said] == [greeting, "退 80"]


@one_setting
def test_a_reviewer_sees_that_something_was_attached_and_cannot_respond_with_nothing(shop, serve):
    photo = {"type": "image", "base64": "AAAA", "mime_type": "image/png"}
    shop.deploy().chat.send([HumanMessage([{"type": "text", "text": "退 80"}, photo])])
    (review,), site = shop.inbox.pending(), serve()
    said = site.get(f"/reviews/{review.review_id}").json()["messages"]
    assert said == [{"role": "user", "text": "[image] 退 80"}]
    assert site.decide(review, type="respond", message=" ").status_code == 422
    assert shop.inbox.pending() == [review]


@one_setting
def test_other_sites_can_neither_post_nor_frame(shop, serve):
    review, site = shop.deploy().ask(80), serve()
    site.app.add_middleware(CORSMiddleware, allow_origin_regex=".*", allow_credentials=True)
    for headers, status in [
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
        ({"origin": "http://other.test"}, 403),
        ({"origin": "null"}, 403),
        ({"content-type": "text/plain"}, 415),
    ]:
        assert site.decide(review, headers=headers).status_code == status
    assert "frame-ancestors 'none'" in site.get("").headers["content-security-policy"]
    assert site.get("/pending").headers["cache-control"] == "no-store"
    assert shop.paid == []
    assert site.decide(review, headers={"origin": "http://shop.test"}).status_code == 200


@one_setting
def test_bad_input_changes_nothing(shop, serve):
    review, site = shop.deploy().ask(80), serve()
    refused = site.decide(review, type="edit", args={"yuan": "秘密"})
    assert (refused.status_code, "秘密" in refused.text) == (422, False)
    assert [(f["path"], f["rule"]) for f in refused.json()["fields"]] == [(["yuan"], "type")]
    for decision in ({"args": {"yuan": 1}}, {"type": "edit"}, {"type": "respond"}, {"type": "x"}):
        assert site.decide(review, **decision).status_code == 422
    assert site.decide(review, type="reject", message="长" * 400_000).status_code == 413
    for query in (
        {"after": "x"},
        {"after": "2999Z-a"},
        {"limit": 0},
        {"by": "\0"},
        {"since": "0001-01-01T00:00+08:00"},
    ):
        asking = site.client.get("/inbox/history", params=query, headers={"x-user": "li"})
        assert site.wait(asking).status_code == 422
    for path in ("/reviews/%00", "/page/inbox.html", "/page/missing.js"):
        assert site.get(path).status_code == 404
    assert (site.amounts("/pending"), shop.paid) == ([80], [])


def test_paging_and_searching(shop, serve, clock):
    site = shop.deploy(detach=True) and serve()
    reviews = [shop.ask(yuan) for yuan in (1, 2, 3)]
    first = site.get("/pending", limit=2).json()
    site.decide(reviews[1], "zhao", type="reject")  # the one that the cursor names
    assert site.amounts("/pending", after=first[-1]["cursor"]) == [3]
    clock.advance(2 * DAY)
    site.decide(reviews[0])
    site.decide(reviews[2])
    (newest,) = site.get("/history", limit=1).json()
    assert site.amounts("/history", after=newest["cursor"]) == [1, 2]
    between = (datetime.now(UTC) + DAY).isoformat()
    assert site.amounts("/history", since=between) == [3, 1]
    assert site.amounts("/history", until=between) == [2]
    assert site.amounts("/history", name="other") == []
    by_zhao = site.client.get("/inbox/history?by=zhao", headers={"x-user": "li"})
    assert [review["status"] for review in site.wait(by_zhao).json()] == ["rejected"]


def test_an_unknown_outcome_is_settled_once(shop, serve):
    shop.in_tool = raising(OutcomeUnknownError("no reply"))
    review, site = shop.deploy().ask(80), serve()
    assert site.decide(review).json()["outcome"] == "unknown"
    (call,) = site.get("/unknown").json()
    assert [call["idempotency_key"]] == shop.keys
    path, found = f"/unknown/{call['id']}/resolve", {"happened": True, "result": "流水号 7"}
    assert [site.wait(site.posting(path, json=found)).status_code for _ in "12"] == [204, 409]
    assert "流水号 7" in shop.said


def test_a_search_goes_by_the_day_and_the_type_of_a_persons_decision(shop, serve, clock):
    site = shop.deploy(detach=True) and serve()
    site.decide(slow := shop.ask(6000))
    clock.advance(2 * DAY)
    site.decide(slow, "wang")
    site.decide(shop.ask(1), type="reject")
    site.decide(shop.ask(2), type="edit", args={"yuan": 3})
    between = (datetime.now(UTC) + DAY).isoformat()

    def found(**query):
        answer = site.client.get("/inbox/history", params=query, headers={"x-user": "zhao"})
        return [review["args"]["yuan"] for review in site.wait(answer).json()]

    assert found(by="Li", decision="approve", since=between) == [3]
    assert found(by="LI", until=between) == [6000]
    assert found(decision="reject") == [1]


@one_setting
def test_the_history_has_a_finding_on_a_call_that_no_staff_reviewed(shop, serve, clock):
    shop.in_tool = raising(OutcomeUnknownError("no reply"))
    (asked,), site = shop.deploy(reviewers=None).chat.send("退 80").pending, serve()
    clock.advance(DAY)
    shop.chat.resume(asked.approve())
    (call,) = shop.inbox.unknown()
    assert call.found_at - call.asked_at >= DAY
    shop.inbox.resolve(call.id, happened=True, by="zhao", result="流水号 7")
    (settled,) = site.get("/history").json()
    assert datetime.fromisoformat(settled["asked_at"]) == call.asked_at
    assert (settled["finding"]["by"], settled["finding"]["result"]) == ("zhao", "流水号 7")
    assert "Staff have checked" not in str(settled)
    assert shop.inbox.history() == []


def test_a_cancelled_request_does_not_cut_off_the_tool(shop, serve):
    inside, go_on = threading.Event(), threading.Event()
    shop.in_tool = lambda: (inside.set(), go_on.wait(30))
    review, site = shop.deploy().ask(80), serve()

    async def leave():
        request = asyncio.create_task(site.deciding(review))
        await asyncio.to_thread(inside.wait, 30)
        request.cancel()
        await asyncio.sleep(0.2)
        go_on.set()
        for _ in range(200):
            await asyncio.sleep(0.05)
            if outcome := (await shop.inbox.inbox.ahistory())[0].outcome:
                return outcome
        return None

    assert (site.wait(leave()), shop.paid) == ("ok", [80])


@one_setting
def test_async_functions_run_on_the_apps_loop_beside_a_sync_checkpointer(shop, serve):
    review, loops = shop.deploy().ask(80), set()

    async def roles(name):
        loops.add(asyncio.get_running_loop())
        return ["staff"]

    shop.deploy(inbox={"roles": roles})
    assert (serve().decide(review).json()["outcome"], len(loops)) == ("ok", 1)


@one_setting
def test_openapi_describes_every_endpoint(shop, serve):
    paths = (shop.deploy() and serve(path="/staff/")).app.openapi()["paths"]
    assert len(paths) == 9
    listed = paths["/staff/pending"]["get"]["responses"]["200"]["content"]["application/json"]
    assert listed["schema"]["items"]["$ref"].endswith("/InboxReview")
    decide = paths["/staff/reviews/{review_id}/decide"]["post"]
    assert decide["requestBody"]["content"]["application/json"]["schema"]["required"] == [
        "id",
        "type",
    ]
    assert {"401", "403", "409", "422"} <= decide["responses"].keys()


@one_setting
def test_identify_may_redirect_to_a_login(shop, serve):
    def identify(request):
        raise HTTPException(303, headers={"Location": "/login"})

    assert (shop.deploy() and serve(identify=identify)).get("").headers["location"] == "/login"


@one_setting
@pytest.mark.parametrize("option", [{"identify": "li"}, {"path": "x"}, {"sweep_every": 0}])
def test_a_wrong_option_is_named(shop, serve, option):
    with pytest.raises(AgentConfigError, match=next(iter(option))):
        shop.deploy() and serve(**option)
