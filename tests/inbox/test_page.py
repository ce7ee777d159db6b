"""The reviewer's page in a real browser."""

import shutil
import socket
import threading
from datetime import date
from types import SimpleNamespace
from typing import Annotated, Literal
from uuid import uuid4

import pytest
import uvicorn
from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from langgraph.checkpoint.memory import InMemorySaver
from playwright.sync_api import expect, sync_playwright
from pydantic import Field

from agentkit import Conversation, Inbox, Ledger, OutcomeUnknownError, create_agent
from agentkit.middlewares import ApprovalMiddleware
from agentkit.server import inbox_router
from agentkit.testing import ScriptedModel, tool_call
from tests.inbox.shop import DAY, raising, seats
from tests.support import missing

pytestmark = pytest.mark.slow

ROLES = {"li": ["staff"], "zhao": ["staff"], "wang": ["manager"]}


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None) or missing("needs Chromium on PATH")
    with sync_playwright() as playwright:
        expect.set_options(timeout=15_000)
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def shop(tmp_path):
    """Served on loopback, under a prefix."""
    paid, proposed = [], []

    def refund(
        order: int,
        yuan: Annotated[int, Field(gt=0, le=100_000)],
        reason: str,
        method: Literal["card", "balance"] = "card",
    ) -> str:
        """Refund."""
        if reason == "timeout":
            raise OutcomeUnknownError("no reply")
        if reason == "declined":
            raise ValueError("The card has expired")
        paid.append({"order": order, "yuan": yuan, "reason": reason, "method": method})
        return "refunded"

    def reply(prompt):
        if not proposed:
            shop.in_model()
        return tool_call("refund", **proposed.pop()) if proposed else "OK."

    def ask(yuan, words="Please refund my order.", user="zhang", **args):
        proposed.append({"order": 1024, "yuan": yuan, "reason": "Arrived broken"} | args)
        Conversation(agent, uuid4().hex, ledger=ledger, user=user).send(words)
        return inbox.pending()[-1]

    rule = {"reviewers": seats, "detach": True, "expires_after": DAY}
    agent = create_agent(
        ScriptedModel([reply], repeat=True),
        [refund],
        middleware=[ApprovalMiddleware({"refund": rule})],
        checkpointer=InMemorySaver(),
    )
    ledger = Ledger(f"sqlite:///{tmp_path / 'ledger.db'}")
    inbox, app = Inbox(agent, ledger=ledger, roles=ROLES.get), FastAPI()
    app.include_router(inbox_router(inbox, identify=lambda r: r.cookies.get("who")), prefix="/shop")
    app.get("/framing")(lambda: HTMLResponse('<iframe src="/shop/inbox"></iframe>'))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield (shop := SimpleNamespace(url=url, ask=ask, inbox=inbox, paid=paid, in_model=bool))
        server.should_exit = True
        thread.join()
    ledger.close()


@pytest.fixture
def visit(browser, shop):
    problems, contexts = [], []

    def visit(who="li", link="", width=360, locale="en-GB"):
        context = browser.new_context(viewport={"width": width, "height": 740}, locale=locale)
        contexts.append(context)
        context.add_cookies([{"name": "who", "value": who, "url": shop.url}] if who else [])
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda r: r.url.startswith(shop.url) or problems.append(r.url))
        page.goto(f"{shop.url}/shop/inbox{link}")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert problems == []


def button(where, name):
    return where.get_by_role("button", name=name, exact=True)


def cards(page):
    return page.locator("section.card:visible")


def catch_up(page):
    """Without waiting for the next poll."""
    page.evaluate("dispatchEvent(new Event('online'))")


def assert_fits(page):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_several_reviews_by_keyboard(shop, visit):
    for yuan in (10, 20, 9000):
        shop.ask(yuan)
    page = visit()
    expect(cards(page)).to_have_count(3)
    expect(page).to_have_title("(3) Inbox")
    for fact in ("Asked by zhang", "Please refund my order.", "0 of 2", "Decide by"):
        expect(cards(page).last).to_contain_text(fact)

    def press(name):
        for _ in range(12):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent") == name:
                return page.keyboard.press("Enter")
        raise AssertionError(f"Tab does not reach {name}")

    press("Approve")
    expect(cards(page).first).to_contain_text("You approved it. It has been done.")
    press("Reject…")
    page.keyboard.type("No receipt\n")
    expect(cards(page).nth(1)).to_contain_text("You rejected it.")
    press("Approve")
    expect(cards(page).last).to_contain_text("Waiting for: manager")
    shop.inbox.decide(shop.inbox.pending()[0].approve(by="wang"))
    expect(cards(page).last).to_contain_text("wang approved it. It has been done.")  # by polling
    assert [each["yuan"] for each in shop.paid] == [10, 9000]
    assert shop.inbox.history()[1].decisions[0]["message"] == "No receipt"
    for _ in range(3):
        button(cards(page).first, "Dismiss").click()
    expect(page.get_by_text("Nothing is waiting for you")).to_be_visible()


def test_an_edit_survives_news_a_reload_and_an_outage(shop, visit):
    shop.ask(80, order=2**63 - 1)
    page = visit()
    button(page, "Edit").click()
    card, yuan = cards(page).first, page.get_by_label("Yuan")
    for typed, problem in [
        ("", "Fill this in."),
        ("1.5", "whole number"),
        ("300,000", "most 100,000"),
    ]:
        yuan.fill(typed)
        button(card, "Approve with changes").click()
        expect(card.locator("[aria-invalid=true] + .problem")).to_contain_text(problem)
    yuan.fill("6")
    shop.ask(5)
    catch_up(page)
    expect(cards(page)).to_have_count(2)
    page.keyboard.type("0")
    page.get_by_label("Method").select_option(label="balance")
    page.reload()
    expect(yuan).to_have_value("60")
    expect(card.locator(".before:visible")).to_have_text(["Before: 80", "Before: card"])
    page.context.set_offline(True)
    button(card, "Approve with changes").click()
    expect(card).to_contain_text("The server is not answering")
    page.context.set_offline(False)
    button(card, "Approve with changes").dblclick()
    expect(card).to_contain_text("You changed and approved it. It has been done.")
    assert shop.paid == [
        {"order": 2**63 - 1, "yuan": 60, "reason": "Arrived broken", "method": "balance"}
    ]


def test_someone_else_decides_first(shop, visit):
    first, second = shop.ask(10), shop.ask(20)
    page = visit()
    button(cards(page).first, "Reject…").click()
    page.keyboard.type("Half a thou")
    shop.inbox.decide(first.approve(by="zhao"))
    catch_up(page)
    expect(cards(page).first).to_contain_text("Someone else decided first. zhao approved it.")
    expect(page.get_by_label("Reason for rejecting")).to_have_value("Half a thou")

    def overtake(route):
        shop.inbox.decide(second.reject(by="zhao"))
        route.continue_()

    page.route("**/decide", overtake)
    button(page, "Approve").click()
    expect(cards(page).last).to_contain_text("not recorded. Someone else decided first. zhao rej")
    assert [each["yuan"] for each in shop.paid] == [10]


def test_anothers_edit_is_not_approved_unseen_and_a_link_outlives_it(shop, visit):
    shop.ask(7000)
    review = shop.ask(6000)
    page = visit("wang", f"?review={review.review_id}")
    expect(cards(page)).to_contain_text(["6,000", "7,000"])
    card = cards(page).first
    button(card, "Edit").click()
    card.get_by_label("Reason").fill("Goodwill")
    shop.inbox.decide(review.edit(review.args | {"yuan": 9000}, by="li"))
    catch_up(page)
    expect(card).to_contain_text("has changed since you saw it. li changed and approved it.")
    expect(card.locator(".value").nth(1)).to_have_text("9,000")
    expect(card.get_by_role("button")).to_have_text(["Decide on it as it is now"])
    card.get_by_role("button").click()
    expect(card.get_by_label("Yuan")).to_have_value("9000")
    expect(card.get_by_label("Reason")).to_have_value("Goodwill")
    page.reload()
    button(card, "Discard changes").click()
    expect(card).to_contain_text("9,000Before: 6,000")
    button(card, "Approve").click()
    expect(card).to_contain_text("It has been done.")
    page.reload()
    expect(card).to_contain_text("You approved it. It has been done.")


def test_chinese_an_input_method_and_text_that_stays_text(shop, visit):
    markup = "<img src=x onerror=alert(1)><b>粗</b>" + "W" * 200
    shop.ask(10, markup, user="<i>张</i>", reason=f"{markup}\u202e")
    page = visit(locale="zh-CN")
    expect(cards(page).locator(".value").nth(2)).to_have_text(markup + r"\u{202e}")
    expect(page.locator(".lead-up")).to_contain_text(f"<i>张</i>{markup}")
    expect(page.locator("main img, main i")).to_have_count(0)
    assert_fits(page)
    button(page, "拒绝…").click()
    keys = page.context.new_cdp_session(page)
    keys.send("Input.imeSetComposition", {"text": "buxing", "selectionStart": 6, "selectionEnd": 6})
    keys.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter"})
    keys.send("Input.insertText", {"text": "不行"})
    page.keyboard.press("Enter")
    expect(cards(page)).to_contain_text("你已拒绝。未执行。")
    assert shop.inbox.history()[0].decisions[0]["message"] == "不行"


def test_unknown_outcomes_and_the_history(shop, visit):
    shop.inbox.decide(shop.ask(10).reject("Too late", by="zhao"))
    for yuan in (20, 30):
        shop.inbox.decide(shop.ask(yuan, reason="timeout").approve(by="li"))
    first, second = shop.inbox.unknown()
    page = visit(link="#unknown")
    expect(cards(page).first).to_contain_text(first.idempotency_key)
    cards(page).first.get_by_label("Receipt").fill("No. 7")
    assert_fits(page)
    shop.inbox.resolve(second.id, happened=False, by="zhao")
    catch_up(page)
    expect(cards(page).last).to_contain_text("zhao found that it did not take effect.")
    button(page, "It took effect").click()
    expect(cards(page).first).to_contain_text("You found that it took effect.")
    page.get_by_role("link", name="History").click()
    expect(cards(page)).to_contain_text(["It had no effect.", "No. 7", "Too late"])
    assert_fits(page)
    today = date.today().isoformat()
    for label, typed, count in [("Reviewer", "Zhao", 2), ("To", "2001-01-01", 0), ("To", today, 2)]:
        page.get_by_label(label, exact=True).fill(typed)
        button(page, "Search").click()
        expect(cards(page)).to_have_count(count)


def test_a_long_list_and_a_deadline(shop, visit, clock):
    for yuan in range(1, 22):
        shop.ask(yuan)
    page = visit()
    expect(page).to_have_title("(20+) Inbox")
    button(page, "Show more").click()
    expect(cards(page)).to_have_count(21)
    clock.advance(2 * DAY)
    catch_up(page)
    expect(cards(page).last).to_contain_text("The deadline passed")


def test_outsiders_and_frames_get_nothing(shop, visit):
    shop.ask(10)
    expect(visit(None).get_by_role("alert")).to_contain_text("You are not signed in")
    expect(visit("zhang").get_by_role("alert")).to_contain_text("not allowed")
    page = visit(link="?review=gone")
    expect(cards(page)).to_contain_text(["not one that you can see", "refund"])
    page.goto(f"{shop.url}/framing")
    assert page.frames[1].url.startswith("chrome-error:")


def test_a_decision_whose_answer_was_lost_is_not_called_refused(shop, visit):
    review, page = shop.ask(10), visit()

    def as_a_second_press(route):
        shop.inbox.decide(review.approve(by="li"))
        route.continue_()

    page.route("**/decide", as_a_second_press)
    button(page, "Approve").click()
    expect(page.locator(".card .notice")).to_have_text("You approved it. It has been done.")


def values(card):
    return card.locator(".fields .value")


@pytest.mark.parametrize("is_offline", [False, True], ids=["online", "offline"])
def test_a_closed_card_shows_what_ran(shop, visit, is_offline):
    review, page = shop.ask(300), visit()
    card = cards(page).first
    button(card, "Edit").click()
    expect(card).to_contain_text("zhang can read what you change here")
    card.get_by_label("Yuan").fill("250")
    page.context.set_offline(is_offline)
    shop.inbox.decide(review.edit(review.args | {"yuan": 4500}, by="zhao"))
    page.context.set_offline(False)
    catch_up(page)
    expect(card).to_contain_text("zhao changed and approved it. It has been done.")
    expect(values(card)).to_have_text(["1024", "4,500", "Arrived broken", "card"])
    expect(card.locator(".unsent input")).to_have_value("250")


def test_an_approver_keeps_the_review_in_view_and_can_reject_it(shop, visit):
    shop.inbox.decide(shop.ask(6000).approve(by="li"))
    page = visit()
    card = cards(page).first
    expect(card.get_by_role("button")).to_have_text(["Reject…"])
    expect(page).to_have_title("Inbox")
    (review,) = shop.inbox.pending()
    shop.inbox.decide(review.edit(review.args | {"yuan": 60_000}, by="zhao"))
    catch_up(page)
    expect(card.locator(".void")).to_have_text("Void since a later edit. It was for Yuan 6,000.")
    button(card, "Reject…").click()
    page.keyboard.type("Too much\n")
    expect(card).to_contain_text("You rejected it. It did not run.")
    expect(card.locator(".unsent")).to_have_count(0)
    page.get_by_role("link", name="History").click()
    expect(page.locator(".status:visible")).to_have_text("Rejected")
    expect(card).to_contain_text("It was for Yuan 6,000.")
    assert shop.paid == []


def test_a_slow_or_failing_model_hides_no_outcome(shop, visit):
    shop.ask(10), shop.ask(20), shop.ask(30, reason="declined")
    page, may_speak = visit(), threading.Event()
    shop.in_model = lambda: may_speak.wait(60)
    try:
        button(cards(page).first, "Approve").click()
        expect(cards(page).first).to_contain_text("You approved it. It has been done.")
    finally:
        may_speak.set()
    shop.in_model = raising(ConnectionError("The model is down"), times=9)
    button(cards(page).nth(1), "Approve").click()
    expect(cards(page).nth(1)).to_contain_text("You approved it. It has been done.")
    button(cards(page).last, "Approve").click()
    expect(cards(page).last).to_contain_text("The card has expired")
    expect(cards(page).last).to_contain_text("It failed.")
    assert [each["yuan"] for each in shop.paid] == [10, 20]


def test_the_loser_of_two_findings_is_told_the_other(shop, visit):
    shop.inbox.decide(shop.ask(20, reason="timeout").approve(by="li"))
    (call,), page = shop.inbox.unknown(), visit(link="#unknown")

    def overtake(route):
        shop.inbox.resolve(call.id, happened=True, by="zhao", result="No. 7")
        route.continue_()

    page.route("**/resolve", overtake)
    button(page, "It did not take effect").click()
    expect(cards(page)).to_contain_text("not recorded. zhao found that it took effect.")
    expect(cards(page).locator("q")).to_have_text("No. 7")


def test_the_history_says_when_some_of_it_is_hidden(shop, visit):
    shop.inbox.decide(shop.ask(10).approve(by="li"))
    shop.inbox.decide(shop.ask(6000).reject(by="li"))
    page = visit("wang", "#history")
    expect(cards(page)).to_contain_text(["6,000"])
    expect(page.get_by_text("Some matches are not shown")).to_be_visible()
    page.get_by_label("Decision").select_option(label="Rejection")
    button(page, "Search").click()
    expect(page.get_by_text("Some matches are not shown")).to_be_hidden()


def test_numbers_as_people_type_and_read_them(visit):
    page = visit()
    typed = {"6,000": 6000, ".5": 0.5, "-1 234.50": -1234.5, "６，０００。５": 6000.5, "+07.": 7}
    typed |= dict.fromkeys(["1,5", "0,500", "6,00", "60,00,0", ".", "-", "1.000,5"])
    shown = [(-60000, "yuan", "-60,000"), (1234.56789, "paid", "1,234.56789")]
    shown += [(1024, name, "1024") for name in ("order", "user_id", "invoiceNo", "订单号")]
    found = page.evaluate(
        """async ([texts, values]) => {
            const { read, shown } = await import("./inbox/page/fields.js");
            return [
                texts.map((text) => read({ kind: "number", schema: {} }, text).value),
                values.map(([value, name]) => shown(value, [name])),
            ];
        }""",
        [list(typed), shown],
    )
    assert found == [list(typed.values()), [text for _, _, text in shown]]
