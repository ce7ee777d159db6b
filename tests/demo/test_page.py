"""The web demo in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.support import Server, body, cancelled, post, user
from tests.support import missing

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    (folder / ".env").touch()
    with Server("agentkit", "demo", "--web", cwd=folder, DASHSCOPE_API_KEY="") as server:
        yield server


@pytest.fixture
def page(server):
    path = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if not path:
        missing("needs Chromium on PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=path).new_page()
        expect.set_options(timeout=30_000)
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda r: r.url.startswith(server.url) or problems.append(r.url))
        page.goto(server.url)
        expect(button(page, "Send")).to_be_enabled()
        yield page
        assert problems == []


def button(page, name):
    return page.get_by_role("button", name=name)


def pause(page):
    page.keyboard.press("Enter")
    expect(button(page, "Approve")).to_be_enabled()


def expect_one_email(page, outcome, reply):
    expect(page.locator(".assistant").last).to_have_text(reply)
    expect(page.locator("#audit li", has_text="send_email")).to_contain_text([outcome])
    expect(page.locator("#audit li")).to_have_count(6)
    expect(page.locator(".card")).to_have_count(0)


def test_the_whole_flow_by_keyboard(page):
    pause(page)
    expect(page.locator("#notes li")).to_contain_text(["查一下张三的订单"])
    expect(page.locator("header")).to_have_css("background-color", "rgb(15, 118, 110)")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect_one_email(page, "approve by you", "邮件已发出。")
    expect(page.get_by_label("Message")).to_be_focused()


def test_a_double_click_and_a_second_tab_send_once(page):
    pause(page)
    other = page.context.browser.new_page()
    other.goto(page.url)
    expect(button(other, "Approve")).to_be_enabled()
    button(page, "Approve").dblclick()
    button(other, "Approve").click()
    for tab in (page, other):
        expect_one_email(tab, "approve by you", "邮件已发出。")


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

    with server.client() as elsewhere:
        (asked,) = post(elsewhere, body(threadId=thread_id)).outcome["interrupts"]
        post(elsewhere, body(threadId=thread_id, resume=[cancelled(asked)]))
    button(page, "Approve").click()
    expect(page.get_by_role("status")).to_contain_text("its answer was skipped")


def test_an_edit_after_a_reload(page):
    pause(page)
    before = page.locator("#messages").inner_text()
    page.reload()
    arguments = page.get_by_label("Arguments")
    edited = {**json.loads(arguments.input_value()), "subject": "改过的标题"}
    assert page.locator("#messages").inner_text() == before
    for wrong, complaint in (
        ("{", "not a JSON object"),
        ("{}", "Field required"),
        ("null", "not a JSON object"),
    ):
        arguments.fill(wrong)
        button(page, "Approve").click()
        expect(page.get_by_role("status")).to_contain_text(complaint)
    arguments.fill(json.dumps(edited))
    button(page, "Approve").click()
    expect_one_email(page, "edit by you", "邮件已发出。")
    expect(page.locator(".call").last).to_contain_text("：改过的标题")


def test_a_rejection_after_a_server_restart_with_markup_kept_as_text(page, server):
    markup = "<img src=x><b>粗</b>"
    page.get_by_label("Message").fill(markup)
    pause(page)
    server.crash_and_restart()
    page.get_by_label("Reason").fill(markup)
    button(page, "Reject").click()
    expect_one_email(page, "reject by you", "邮件没有发出。")
    expect(page.locator(".error")).to_contain_text(markup)
    expect(page.locator("#notes")).to_have_text(markup)
    assert page.locator("img, b").count() == 0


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
