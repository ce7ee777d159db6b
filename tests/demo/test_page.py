"""The web demo in a real browser."""

import json

import pytest
from playwright.sync_api import expect

from tests.demo.browsing import (
    EMAIL,
    PHONE,
    box,
    button,
    edit,
    expect_reply,
    expect_status,
    pause,
    say,
)
from tests.server.support import Server, body, cancelled, post, user

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    (folder / ".env").touch()
    with Server("agentkit", "demo", "--web", cwd=folder, DASHSCOPE_API_KEY="") as server:
        yield server


def expect_one_email(page, outcome, reply):
    expect(page.locator(".assistant").last).to_have_text(reply)
    expect(page.locator("#audit li", has_text="send_email")).to_contain_text([outcome])
    expect(page.locator("#audit li")).to_have_count(6)
    expect(page.locator(".card")).to_have_count(0)


def test_the_whole_flow_by_keyboard(page):
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.insert_text(EMAIL)
    page.keyboard.press("Enter")
    expect(button(page, "Approve")).to_be_enabled()
    expect(page.locator("#notes li")).to_contain_text(["查一下张三的订单"])
    expect(page.locator("header")).to_have_css("background-color", "rgb(15, 118, 110)")
    for key in ("Shift+Tab", "Shift+Tab", "Shift+Tab", "Enter"):
        page.keyboard.press(key)
    expect_one_email(page, "approved by you", "邮件已发出。")
    expect(page.get_by_label("Message")).to_be_focused()


def test_a_double_click_and_other_tabs_send_once(page, visit):
    pause(page)
    tab, elsewhere = page.context.new_page(), visit(page.url)
    tab.goto(page.url)
    edit(tab, Subject="没发出的标题")
    expect(button(elsewhere, "Approve")).to_be_enabled()
    button(page, "Approve").dblclick()
    button(elsewhere, "Approve").click()
    expect(tab.locator(".card.closed").get_by_label("Subject")).to_have_value("没发出的标题")
    button(tab, "Close").click()
    for each in (page, tab, elsewhere):
        expect_one_email(each, "approved by you", "邮件已发出。")


def test_a_blank_message_a_change_of_thread_and_a_warning(page, server):
    pause(page)
    paused, thread_id = page.url, page.url.partition("#")[2]
    page.get_by_label("Message").fill("  ")
    button(page, "Send").click()
    expect(button(page, "Approve")).to_be_enabled()

    page.evaluate("location.hash = 'another'")
    expect(page.locator(".user")).to_have_count(0)
    page.go_back()
    expect(button(page, "Approve")).to_be_enabled()
    assert page.url == paused

    page.get_by_role("link", name="New chat").click()
    page.locator("#welcome").get_by_role("link", name="Waits for you").click()
    expect(button(page, "Approve")).to_be_enabled()
    assert page.url == paused

    with server.client() as elsewhere:
        (asked,) = post(elsewhere, body(threadId=thread_id)).outcome["interrupts"]
        post(elsewhere, body(threadId=thread_id, resume=[cancelled(asked)]))
    button(page, "Approve").click()
    expect_status(page, "your answer was not used")


def test_an_edit_outlives_a_reload_and_the_page_shows_what_ran(page):
    pause(page)
    expect(page.locator(".call")).to_have_count(3)  # the card comes before the browser's results
    before = page.locator("#messages").inner_text()
    edit(page, Subject="改过的标题")
    box(page).fill("还没写完")
    page.reload()
    expect(page.get_by_label("Subject")).to_have_value("改过的标题")
    expect(box(page)).to_have_value("还没写完")
    expect(page.locator("#notes li")).to_have_count(1)
    assert page.locator("#messages").inner_text() == before
    recipient = page.get_by_label("To", exact=True)
    for wrong, complaint in (("", "Fill this in."), ("lisi", "This is not in the right form.")):
        recipient.fill(wrong)
        button(page, "Approve with changes").click()
        expect(recipient).to_have_accessible_description(complaint)
    recipient.fill("lisi@example.com")
    button(page, "Approve with changes").click()
    expect_one_email(page, "edited by you", "邮件已发出。")
    ran = page.locator(".call").last
    expect(ran.locator("summary")).to_have_text("Send an email · Done, with changes")
    expect(ran.locator("dd")).to_have_text(["lisi@example.com", "改过的标题", "订单已发出。"])
    assert "Executed instead" not in page.content()


def test_a_rejection_after_a_server_restart_with_markup_kept_as_text(page, server):
    markup = "<img src=x><b>邮件</b>"
    pause(page, markup)
    server.crash_and_restart()
    button(page, "Reject…").click()
    page.get_by_label("Reason").fill(markup)
    button(page, "Reject").click()
    expect_one_email(page, "rejected by you", "邮件没有发出。")
    expect(page.locator(".error")).to_contain_text(markup)
    expect(page.locator("#notes")).to_have_text(markup)
    assert page.locator("img, b").count() == 0


def test_words_cancel_a_card_only_when_the_user_says_so_even_in_a_tab_that_missed_it(page, visit):
    pause(visit(page.url))
    for _ in range(2):  # first without the card, then with it
        say(page, "yes, send it")
        expect_status(page, "Decide on the card first")
        expect(box(page)).to_have_value("yes, send it")
        expect(button(page, "Approve")).to_be_enabled()
    button(page, "Cancel the request and send").click()
    expect(page.locator(".call").last).to_contain_text("Cancelled")
    expect(page.locator(".user")).to_have_text([EMAIL, "yes, send it"])


def act_as(page, name):
    with page.context.expect_page() as opened:
        page.locator(".review").get_by_role("link", name=name).click()
    return opened.value


def test_a_large_refund_takes_two_people_and_the_open_page_learns_the_outcome(page):
    button(page, "Ask for ¥8,000 back").click()
    expect(page.locator(".review")).to_contain_text("Waiting for staff and manager")
    expect(page.locator(".card")).to_have_count(0)
    say(page, "Are you there?")
    expect(page.locator(".assistant").last).to_contain_text("I am here.")
    box(page).fill("Half a thought")
    button(act_as(page, "Li"), "Approve").click()
    expect(page.locator(".review")).to_contain_text("Waiting for manager")
    button(act_as(page, "Wang"), "Approve").click()
    expect_reply(page, "Good news: ¥8,000 has been refunded.")
    expect(page.locator("#audit li", has_text="approved by Li · approved by Wang")).to_be_visible()
    expect(page.locator(".review")).to_have_count(0)
    expect(box(page)).to_have_value("Half a thought")


def test_one_of_two_refunds_is_withdrawn_and_each_line_names_its_order(page):
    for count, text in enumerate(("refund order 1024, 80 yuan", "refund ¥90 on B-7"), 1):
        say(page, text)
        expect(page.locator(".review")).to_have_count(count)
    button(page.locator(".review", has_text="B-7"), "Withdraw…").click()
    button(page, "Yes, withdraw").click()
    expect_status(page, "Withdrawn.")
    expect(page.locator(".review dd")).to_have_text(["A-1024", "80"])
    lines = ["Passed to staff · A-1024, ¥80", "Passed to staff · B-7, ¥90", "Cancelled · B-7, ¥90"]
    expect(page.locator(".call summary")).to_contain_text(lines)


def test_a_waiting_chat_stays_in_view_and_a_draft_outlasts_its_tab(page, server):
    pause(page)
    expect(page.locator("#chats a", has_text="Waits for you")).to_be_visible()
    for text in "abcdef":
        page.goto(server.url)
        say(page, text)
        expect(page.locator("#chats [aria-current]")).to_have_text(text)
    expect(page.locator("#chats a", has_text="Waits for you")).to_be_in_viewport(ratio=1)
    box(page).fill("Half a thought")
    tab = page.context.new_page()
    page.close()
    tab.goto(server.url)
    tab.locator("#welcome").get_by_role("link", name="Draft").click()
    expect(box(tab)).to_have_value("Half a thought")


def test_in_chinese_on_a_phone_with_an_input_method(visit):
    page = visit(locale="zh-CN", **PHONE)
    keyboard = page.context.new_cdp_session(page)
    keyboard.send(
        "Input.imeSetComposition", {"text": "tui", "selectionStart": 3, "selectionEnd": 3}
    )
    keyboard.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter"})
    keyboard.send("Input.insertText", {"text": "退款 80 元"})
    expect(box(page)).to_have_value("退款 80 元")
    expect(page.locator(".user")).to_have_count(0)
    page.keyboard.press("Enter")
    expect(page.locator(".review dt")).to_have_text(["订单", "金额（元）"])
    expect(act_as(page, "小李").locator(".card dt").last).to_contain_text("原因")
    button(page, "撤回…").click()
    button(page, "确认撤回").click()
    expect(page.locator(".call").last).to_contain_text("退款 · 已取消")
    expect(page.locator(".review")).to_have_count(0)

    pause(page)
    for name in ("批准", "拒绝…", "发送"):
        expect(button(page, name)).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    button(page, "更多").click()
    expect(page.locator("#audit li").last).to_be_in_viewport()


def test_another_site_cannot_drive_it(server):
    request = body(user("你好"))
    with server.client() as client:
        statuses = [
            client.post("/agent", content=json.dumps(request), headers=headers).status_code
            for headers in (
                {"content-type": "text/plain"},
                {"content-type": "application/json", "origin": "http://127.0.0.1:1"},
                {"content-type": "application/json", "host": "rebound.example"},
            )
        ]
        assert statuses == [415, 401, 400]
        preflight = {"origin": "http://127.0.0.1:1", "access-control-request-method": "POST"}
        assert (
            "access-control-allow-origin" not in client.options("/agent", headers=preflight).headers
        )
        assert "frame-ancestors 'none'" in client.get("/").headers["content-security-policy"]
        for path in ("/inbox/li", "/agent/reviews?threadId=t"):
            assert "frame-ancestors 'none'" in client.get(path).headers["content-security-policy"]
            assert client.get(path, headers={"host": "rebound.example"}).status_code == 400
        foreign = {"origin": "http://127.0.0.1:1"}
        assert client.get("/inbox/li/pending", headers=foreign).status_code in (401, 403)
        assert client.post("/agent/reviews/withdraw?threadId=t", headers=foreign, json={}).is_error
