"""Two companies with the same names for their people, and what notifications may show."""

from uuid import uuid4

import pytest
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from agentkit import AgentConfigError, Conversation, Inbox, NotAllowedError, OutcomeUnknownError
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware
from agentkit.testing import ScriptedModel, tool_call
from tests.inbox.shop import raising
from tests.inbox.test_api import one_setting, serve  # noqa: F401
from tests.support import build

STAFF = {"acme": ["li", "zhao", "zhang"], "bolt": ["li", "zhang"], None: ["li"]}


def roles(name, tenant):
    return ["staff"] if name in STAFF[tenant] else None


def ask_in_each(shop):
    for yuan, tenant in enumerate(STAFF, 1):
        shop.chat_on(uuid4().hex, tenant=tenant).send(f"退 {yuan}")


def amounts(calls):
    return [call.args["yuan"] for call in calls]


def test_each_review_goes_by_its_own_tenant(shop):
    contexts = set()
    given = {"roles": roles, "context": lambda user, tenant=None: contexts.add((user, tenant))}
    inbox = shop.deploy(inbox=given).inbox
    ask_in_each(shop)
    assert [review.tenant for review in inbox.pending()] == list(STAFF)
    assert amounts(inbox.pending("zhao")) == [1]
    assert amounts(inbox.pending("li", tenant="bolt")) == [2]
    with pytest.raises(NotAllowedError):
        inbox.decide(inbox.pending(tenant="bolt")[0].approve(by="zhao"))
    shop.in_tool = raising(OutcomeUnknownError(), times=3)
    shop.approve("li", "li", "li")
    assert contexts == {("zhang", tenant) for tenant in STAFF}
    assert amounts(inbox.history("li", "refund", tenant="acme")) == [1]
    assert amounts(inbox.history(tenant="bolt")) == amounts(inbox.unknown(tenant="bolt")) == [2]
    with pytest.raises(NotAllowedError):
        inbox.resolve(inbox.unknown(tenant="bolt")[0].id, happened=True, by="zhao")
    inbox.sweep()
    assert {(e.call.args["yuan"], e.call.tenant) for e in shop.events} == set(enumerate(STAFF, 1))


@one_setting
def test_a_page_of_one_persons_reviews_reads_past_other_tenants(shop):
    inbox = shop.deploy(inbox={"roles": roles}).inbox
    shop.chat_on(uuid4().hex, tenant="bolt").send("退" + " 2" * 101)
    shop.chat_on(uuid4().hex, tenant="acme").send("退 1 1")
    (first,) = inbox.pending("zhao", limit=1)
    assert amounts([first, *inbox.pending("zhao", after=first)]) == [1, 1]


@one_setting
@pytest.mark.parametrize("option", ["roles", "context"])
def test_a_function_that_takes_no_tenant_decides_nothing(shop, option):
    shop.deploy(inbox={"roles": roles} | {option: shop.roles.get})
    shop.chat_on(uuid4().hex, tenant="acme").send("退 1")
    (review,) = shop.inbox.pending()
    for answer in (review.approve(by="li"), review.reject(by="li")):
        with pytest.raises(AgentConfigError, match=rf"def {option}\(name, tenant=None\)"):
            shop.inbox.decide(answer)
    assert (shop.inbox.pending(), shop.paid) == ([review], [])


def test_the_routes_never_cross_tenants(shop, serve):  # noqa: F811
    ask_in_each(shop.deploy(inbox={"roles": roles}))
    acme, bolt = serve(tenant=lambda _: "acme"), serve(tenant=lambda _: "bolt")
    sites = acme, bolt, serve()
    assert serve(tenant=lambda _: None).get("/pending").status_code == 401
    assert [site.amounts("/pending") for site in sites] == [[1], [2], [3]]
    assert bolt.get("/pending", "zhao").status_code == 403
    review = shop.inbox.pending()[0]
    for site in sites[1:]:
        assert site.get(f"/reviews/{review.review_id}").status_code == 404
        assert site.decide(review).status_code == 404
    assert acme.decide(review).json()["outcome"] == "ok"
    assert [site.amounts("/history") for site in sites] == [[1], [], []]
    assert "inbox-hidden" not in bolt.get("/history").headers


@one_setting
def test_a_users_own_unknown_outcome_stays_in_their_tenant(shop, serve):  # noqa: F811
    shop.in_tool = raising(OutcomeUnknownError())
    chat = shop.deploy(reviewers=None, inbox={"roles": roles}).chat_on(uuid4().hex, tenant="acme")
    chat.resume(chat.send("退 80").pending[0].approve())
    (call,), bolt = shop.inbox.unknown(), serve(tenant=lambda _: "bolt")
    for site, by in [(bolt, "li"), (bolt, "zhang"), (serve(), "li")]:
        assert site.amounts("/unknown", by) == []
        assert site.get(f"/unknown/{call.id}", by).status_code == 404
        settling = site.posting(f"/unknown/{call.id}/resolve", by, json={"happened": True})
        assert site.wait(settling).status_code == 404
    assert serve(tenant=lambda _: "acme").amounts("/unknown") == [80]


@pytest.mark.parametrize("is_inside_a_tool", [False, True])
def test_events_are_masked_as_the_audit_is(is_inside_a_tool):
    def reset(user: str, password: str) -> str:
        """Set a password."""
        raise OutcomeUnknownError

    @tool
    def delegate() -> str:
        """Ask the administrator."""
        return inner.invoke({"messages": "go"})["messages"][-1].text

    rule = {"reviewers": ["staff"] * 2, "description": lambda call, *_: f"Set {call['args']}"}
    layers = AuditMiddleware(mask=["password"]), ApprovalMiddleware({"reset": rule})
    model = ScriptedModel([tool_call("reset", user="bo", password="secret-1"), "Done.", "Done."])
    saver, events = InMemorySaver(), []
    agent = inner = build(
        model, *layers, tools=[reset], checkpointer=None if is_inside_a_tool else saver
    )
    if is_inside_a_tool:
        model = ScriptedModel([tool_call("delegate"), "Done."])
        agent = build(model, tools=[delegate], checkpointer=saver)
    inbox = Inbox(agent, roles=lambda _: ["staff"], notify=events.append)
    Conversation(agent, "t", user="zhang").send("go")
    review = inbox.decide(inbox.pending()[0].approve(by="li"))
    inbox.sweep()
    review = inbox.decide(review.edit({"user": "bo", "password": "secret-2"}, by="zhao"))
    assert inbox.decide(review.approve(by="li")).args["password"] == "secret-2"
    inbox.sweep()
    assert {event.kind for event in events} == {"opened", "closed", "unknown"}
    assert all(event.call.args == {"user": "bo", "password": "***"} for event in events)
    assert "secret" not in repr(events)
    assert inbox.history()[0].decisions[0]["voided_args"]["password"] == "secret-1"
