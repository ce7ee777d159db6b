"""The chat page when the model is slow or fails, the connection breaks, or much waits at once."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import uvicorn
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from playwright.sync_api import expect

from agentkit import Inbox, Ledger, OutcomeUnknownError
from agentkit.demo import _assistant, _script, _web
from agentkit.testing import ScriptedModel, tool_call
from tests.demo.browsing import EMAIL, box, button, edit, expect_reply, expect_status, pause, say

pytestmark = pytest.mark.slow


class SlowModel(ScriptedModel):
    """Streams its first words, and the rest once the test lets it."""

    def _stream(self, *args, **kwargs):
        for chunk in super()._stream(*args, **kwargs):
            yield chunk
            assert now.may_go_on.wait(60)


now = SimpleNamespace()


@pytest.fixture(autouse=True)
def sent(monkeypatch):
    now.reply, now.may_go_on, recipients = _script.web_reply, threading.Event(), []
    now.may_go_on.set()
    monkeypatch.setattr(_assistant.send_email, "func", lambda to, **_: recipients.append(to))
    yield recipients
    now.may_go_on.set()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = SlowModel([lambda prompt: now.reply(prompt)], repeat=True)
    agent = _assistant.build_assistant(model, InMemorySaver(), on_the_web=True)
    ledger = Ledger(f"sqlite:///{tmp_path_factory.mktemp('demo') / 'ledger.db'}")
    running = uvicorn.Server(uvicorn.Config(_web.build_app(agent, ledger), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=running.run, args=([listener],))
        thread.start()
        inbox = Inbox(agent, ledger=ledger, roles=_assistant.STAFF.get)
        yield SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}", inbox=inbox)
        running.should_exit = True
        thread.join(60)
    ledger.close()


def test_typing_goes_on_through_a_slow_reply_and_its_card(page):
    now.may_go_on.clear()
    say(page, EMAIL)
    expect(page.locator(".assistant")).to_have_text("好的，我")
    say(page, "还有")  # its turn comes when the card is open, so it must not cancel that
    page.keyboard.type("one ")
    now.may_go_on.set()
    expect_status(page, "Decide on the card first")
    page.keyboard.type("two")
    expect(box(page)).to_have_value("还有\none two")
    expect(button(page, "Approve")).to_be_enabled()


def test_a_reload_in_the_middle_of_a_reply_sends_the_message_once(page):
    now.may_go_on.clear()
    say(page, "hello")
    expect(page.locator(".assistant")).to_have_text("I am")
    page.reload()
    expect(box(page)).to_have_value("hello")
    now.may_go_on.set()
    expect(page.locator("#stored .assistant")).to_contain_text(["I am here."])
    expect(page.locator(".user")).to_have_text(["hello"])
    expect(box(page)).to_have_value("")


def test_a_message_and_an_edit_outlive_a_broken_connection(page, sent):
    page.context.set_offline(True)
    say(page, EMAIL)
    expect_status(page, "did not get through")
    expect(box(page)).to_have_value(EMAIL)
    expect(page.locator(".user")).to_have_count(0)
    page.context.set_offline(False)
    page.keyboard.press("Enter")
    edit(page, To="lisi@example.com")
    page.context.set_offline(True)
    button(page, "Approve with changes").click()
    expect(page.locator(".card")).to_contain_text("not confirmed")
    page.context.set_offline(False)
    expect(page.locator("#offline")).to_be_hidden()
    button(page, "Approve with changes").click()
    expect_reply(page, "邮件已发出。")
    assert sent == ["lisi@example.com"]


def test_a_model_that_fails_after_the_email_went(page, sent):
    pause(page)
    now.reply = lambda prompt: ConnectionError("no route to the model")
    button(page, "Approve").click()
    expect_status(page, "The assistant could not finish.")
    expect(page.locator(".call").last).to_contain_text("Send an email · Done")
    expect(page.locator(".card")).to_have_count(0)
    assert "ConnectionError" not in page.locator("#chat").inner_text()
    now.reply = _script.web_reply
    button(page, "Try again").click()
    expect_reply(page, "邮件已发出。")
    assert len(sent) == 1


def test_an_unknown_outcome_is_neither_sent_nor_unsent(page, monkeypatch):
    def no_answer(**_):
        raise OutcomeUnknownError

    monkeypatch.setattr(_assistant.send_email, "func", no_answer)
    pause(page)
    button(page, "Approve").click()
    expect_reply(page, "无法确定邮件是否发出，请核实。")
    expect(page.locator(".call").last).to_contain_text("Not known whether it happened")
    expect(page.locator(".review")).to_contain_text("Staff have to check")


def test_a_slow_tool_shows_its_progress(page, monkeypatch):
    def slowly(**_):
        get_stream_writer()({"tool": "send_email", "done": 1, "total": 3})
        assert now.may_go_on.wait(60)

    monkeypatch.setattr(_assistant.send_email, "func", slowly)
    pause(page)
    expect(page.locator(".call")).to_have_count(3)
    now.may_go_on.clear()
    button(page, "Approve").click()
    expect(page.locator("#progress")).to_have_text("Send an email: step 2 of 3")
    now.may_go_on.set()
    expect_reply(page, "邮件已发出。")
    expect(page.locator("#progress")).to_be_hidden()


def test_a_card_that_another_tab_settles_closes_before_the_slow_reply(page):
    pause(page)
    expect(page.locator(".call")).to_have_count(3)
    tab = page.context.new_page()
    tab.goto(page.url)
    button(tab, "Reject…").click()
    tab.get_by_label("Reason").fill("Too soon")
    now.may_go_on.clear()
    button(page, "Approve").click()
    expect(tab.locator(".card h2")).to_have_text("Send an email · No longer open")
    expect(tab.get_by_label("Reason")).to_have_value("Too soon")
    expect(tab.locator(".card button")).to_have_text(["Close"])


def ask_for_a_refund(page, inbox):
    say(page, "refund 80 yuan")
    expect(page.locator(".review")).to_be_visible()
    return inbox.pending()[-1]


@pytest.mark.parametrize("confirms", [True, False])
def test_a_withdrawal_that_staff_overtake_is_too_late(page, server, confirms):
    review = ask_for_a_refund(page, server.inbox)
    button(page, "Withdraw…").click()
    if confirms:  # before the page has heard
        page.route("**/reviews?*", lambda route: route.abort())
        expect(page.locator("#offline")).to_be_visible()
    now.may_go_on.clear()
    replying = threading.Event()
    now.reply = lambda prompt: (replying.set(), now.may_go_on.wait(60), "Refunded.")[-1]
    with ThreadPoolExecutor(1) as staff:
        staff.submit(server.inbox.decide, review.approve(by="li"))
        assert replying.wait(60)
        if confirms:
            button(page, "Yes, withdraw").click()
            page.unroute("**/reviews?*")
        expect_status(page, "Too late to withdraw")  # though the model is still replying
        now.may_go_on.set()
    expect_reply(page, "Refunded.")
    expect_status(page, "Too late to withdraw")


def test_a_verdict_that_waits_for_a_card_says_so_and_can_still_be_withdrawn(page, server):
    review = ask_for_a_refund(page, server.inbox)
    pause(page)
    expect(page.locator(".call")).to_have_count(4)
    server.inbox.decide(review.approve(by="li"))
    expect(page.locator(".review h2")).to_have_text("Refund · Approved")
    expect(page.locator(".review")).to_contain_text("once you have decided on the card")
    button(page, "Withdraw…").click()
    button(page, "Yes, withdraw").click()
    expect(page.locator(".review h2")).to_have_text("Refund · Withdrawn")
    button(page, "Approve").click()
    expect(page.locator(".call").last).to_contain_text("Refund · Cancelled")


def test_several_approvals_at_once(page, sent):
    emails = [tool_call("send_email", to=f"{n}@example.com", subject="", body="") for n in "abc"]
    now.reply = lambda prompt: emails if prompt[-1].type == "human" else "好了。"
    pause(page)
    cards = page.locator(".card")
    edit(cards.nth(2), To="d@example.com")
    button(cards.first, "Approve").press("Enter")
    expect(cards).to_have_count(2)
    expect(cards.first).to_be_focused()
    button(cards.first, "Reject…").click()
    now.may_go_on.clear()
    button(cards.first, "Reject").click()
    button(cards.last, "Approve with changes").click()  # with no wait for the one before
    now.may_go_on.set()
    expect_reply(page, "好了。")
    expect(page.locator(".call strong")).to_have_text(["Done", "Rejected", "Done, with changes"])
    expect(cards).to_have_count(0)
    assert sent == ["a@example.com", "d@example.com"]
