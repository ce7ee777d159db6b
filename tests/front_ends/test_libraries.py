"""CopilotKit and assistant-ui, in Chromium."""

import base64
import re
import time
from contextlib import ExitStack

import pytest
from fastapi.responses import FileResponse
from playwright.sync_api import expect

from tests.front_ends.pages import COPILOTKIT, HERE, Chat, Runtime, chromium, need_bundle
from tests.front_ends.shop import Shop

pytestmark = pytest.mark.slow
GIF = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"  # one pixel
FILES = {"/": "assistant_ui/index.html", "/page.js": "assistant_ui/dist/page.js"}


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop = Shop(tmp_path_factory.mktemp("shop"))
    for path in FILES:
        shop.app.add_route(path, lambda request: FileResponse(HERE / FILES[request.url.path]))
    with shop.serving():
        yield shop


@pytest.fixture(scope="module", params=["copilotkit", "assistant-ui"])
def tab(request, browser, shop):
    """One for all of a library's tests, since CopilotKit's bundle is slow to load."""
    is_copilotkit = request.param == "copilotkit"
    need_bundle(COPILOTKIT if is_copilotkit else HERE / "assistant_ui")
    with ExitStack() as stack:
        runtime = stack.enter_context(Runtime(f"{shop.url}/agent")) if is_copilotkit else None
        tab = Chat(browser, runtime.url if runtime else f"{shop.url}/")
        tab.runtime = runtime
        stack.callback(tab.page.close)
        yield tab


@pytest.fixture
def chat(tab, shop):
    shop.reset()
    tab.problems.clear()
    tab.load()
    yield tab
    assert tab.problems == []


def test_browser_tools_and_the_pages_context(chat, shop):
    chat.say("pin")
    chat.shows("Done: Pinned.")
    expect(chat.notes).to_have_text(["milk"])
    chat.say("weather")
    chat.shows("Done: Oslo晴")
    assert any('Notes on the page: ["milk"]' in m.text for m in shop.model.prompts[-1])
    expect(chat.error).to_be_empty()
    chat.say("pin-nothing")
    expect(chat.page.get_by_text("Done: Error:")).to_contain_text("A note cannot be empty.")


def test_approving_editing_and_rejecting(chat, shop):
    chat.say("pay")
    chat.approve()
    chat.shows("Done: paid 5")
    chat.say("pay")
    chat.approve('{"amount": "many"}')
    expect(chat.card).to_contain_text("integer")
    chat.approve('{"amount": 3}')
    chat.shows("Done:", 2)
    chat.say("pay")
    chat.click("Reject")
    chat.shows("Done:", 3)
    assert shop.paid == [5, 3]
    expect(chat.error).to_be_empty()


def test_a_gated_browser_tool_runs_once_and_only_as_approved(chat):
    chat.say("pin-secret")
    chat.click("Reject")
    chat.shows("Done:")
    for word, notes in [("pin-secret", []), ("pin-silently", ["edited"])]:
        chat.say(word)
        expect(chat.card).to_be_visible()
        expect(chat.notes).to_have_text(notes)
        chat.approve('{"text": "edited"}')
        chat.shows("Done:", len(notes) + 2)
    expect(chat.notes).to_have_text(["edited"] * 2)
    expect(chat.error).to_be_empty()


@pytest.mark.parametrize("first", ["weather", "weather-silently"])
def test_each_kind_of_pause_after_a_backend_step(chat, first):
    chat.say(f"{first} pin-silently {first} pay {first} pin")
    chat.approve()
    expect(chat.card).to_contain_text("pay")
    chat.approve()
    chat.shows("Done:")
    expect(chat.notes).to_have_text(["secret", "milk"])
    expect(chat.error).to_be_empty()


def test_a_mixed_turn_through_a_reload_and_a_restart(chat, shop):
    chat.say("both")
    expect(chat.card).to_be_visible()
    expect(chat.error).to_be_empty()
    if chat.runtime:
        chat.say("hello")  # which assistant-ui does not let through
        expect(chat.card).to_contain_text("still open")
        chat.runtime.restart()
    chat.reload()
    chat.approve()
    chat.shows("Done: paid 5 + Pinned.")
    expect(chat.notes).to_have_text(["milk"])
    assert shop.paid == [5]
    expect(chat.error).to_be_empty()


def test_review_by_staff(chat, shop):
    chat.say("refund")
    expect(chat.page.locator("body")).to_contain_text("refund")
    chat.say("hello")
    expect(chat.error).to_contain_text("waiting for staff")
    expect(chat.card).to_have_count(0)
    (call,) = shop.inbox.pending()
    shop.inbox.decide(call.approve(by="wang"))
    chat.reload()
    chat.shows("Done: paid 7")
    assert shop.paid == [7]


def test_the_thread_goes_on_after_an_expiry_and_a_failed_run(chat, shop):
    chat.say("hurry")
    if chat.runtime:
        expect(chat.page.locator("body")).to_contain_text(re.compile("hurry.*Done:.*not run", re.S))
    else:
        time.sleep(1)
        chat.approve()
    expect(chat.card).to_have_count(0)
    chat.say("pay-13")
    chat.approve()
    expect(chat.error).to_contain_text("The run failed")
    chat.say("hello")
    chat.shows("Reply 1 to hello.")
    assert shop.paid == [13]


def test_regenerating_and_editing_a_message(chat, shop):
    chat.say("think")
    chat.shows("Thought.")
    chat.say("hello")
    chat.click("Regenerate")
    chat.shows("Reply 2 to hello.")
    chat.shows("Reply 1 to hello.", 0)
    if not chat.runtime:  # CopilotKit has no editor of its own
        chat.shows("Let me see")
        chat.page.get_by_label("Edit").last.click()
        chat.page.get_by_label("Edited message").fill("bye")
        with chat.running():
            chat.page.keyboard.press("Enter")
        chat.shows("Reply 1 to bye.")
        chat.shows("hello", 0)
        assert "hello" not in repr(shop.model.prompts[-1])


def test_images(chat, shop):
    def attach(kind):
        image = {"name": f"a.{kind}", "mimeType": f"image/{kind}", "buffer": base64.b64decode(GIF)}
        if chat.runtime:
            chat.page.locator("input[type=file]").set_input_files(image)
            expect(
                chat.page.get_by_test_id("copilot-attachment-queue").locator("img")
            ).to_be_visible()
        else:
            with chat.page.expect_file_chooser() as chooser:
                chat.page.get_by_text("Attach", exact=True).click()
            chooser.value.set_files(image)

    attach("gif")
    chat.say("look")
    chat.shows("Reply 1 to look.")
    chat.click("Regenerate")
    chat.shows("Reply 2 to look.")
    assert shop.model.prompts[-1][-1].content[-1]["base64"] == GIF
    attach("bmp")
    chat.say("again")
    chat.shows("An attachment was left out")
