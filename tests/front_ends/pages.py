"""What a user does on a chat page, and the processes that serve the pages."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from uuid import uuid4

import httpx
from playwright.sync_api import expect, sync_playwright

from tests.server.support import ROOT, eventually
from tests.support import missing

HERE, COPILOTKIT = ROOT / "tests/front_ends", ROOT / "examples/copilotkit"


def need_bundle(folder):
    if not (shutil.which("node") and (folder / "dist/page.js").exists()):
        missing(f"needs Node.js, and `npm ci && npm run build` in {folder.relative_to(ROOT)}")


@contextmanager
def chromium():
    names = "chromium", "chromium-browser", "google-chrome"
    path = next(filter(None, map(shutil.which, names)), None) or missing("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


class Runtime:
    """CopilotKit's, as the example starts it."""

    def __init__(self, agent_url):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}/"
        self._variables = {"AGENT_URL": agent_url, "PORT": str(port), "DO_NOT_TRACK": "1"}
        self._variables["COPILOTKIT_TELEMETRY_DISABLED"] = "true"

    def __enter__(self):
        variables = {**os.environ, **self._variables}
        self._process = subprocess.Popen(["node", "runtime.js"], cwd=COPILOTKIT, env=variables)
        eventually(lambda: self._process.poll() is not None or httpx.get(self.url, trust_env=False))
        assert self._process.poll() is None
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait(60)

    def restart(self):
        self.__exit__()
        self.__enter__()


class Chat:
    """A page on a thread of its own. Any request to another host is stopped, and is a problem."""

    def __init__(self, browser, url):
        self.page, self.url, self.problems = browser.new_page(), url, []
        self.page.on("pageerror", lambda error: self.problems.append(error))
        self.page.route(lambda target: not target.startswith(url), self._stop)
        self._under_way, self._finished = set(), 0
        self.page.on("request", lambda r: r.method == "POST" and self._under_way.add(r))
        self.page.on("requestfinished", self._done)
        self.page.on("requestfailed", self._done)
        self.card = self.page.get_by_label("Approval")
        self.notes = self.page.get_by_label("Notes").get_by_role("listitem")
        self.error = self.page.locator("p[role=alert]")

    def _stop(self, route):
        self.problems.append(route.request.url)
        route.abort()

    def _done(self, request):
        self._finished += request in self._under_way
        self._under_way.discard(request)

    @contextmanager
    def running(self):
        """Waits for the run that the block starts, and for any under way after it."""
        before = self._finished
        yield
        eventually(
            lambda: (
                self.page.wait_for_timeout(50) or (self._finished > before and not self._under_way)
            )
        )

    def load(self):
        with self.running():
            self.page.goto(f"{self.url}#{uuid4().hex}")

    def reload(self):
        with self.running():
            self.page.reload()

    def say(self, text):
        box = self.page.locator("textarea:visible").last
        # CopilotKit is busy for a moment after its response has ended.
        expect(self.page.locator("[data-copilot-running=true]")).to_have_count(0)
        box.fill(text)
        with self.running():
            box.press("Enter")

    def click(self, name):
        with self.running():
            self.page.get_by_role("button", name=name).last.click()

    def approve(self, arguments=None):
        if arguments:
            self.card.get_by_label("Arguments").fill(arguments)
        self.click("Approve")

    def shows(self, text, times=1):
        try:
            expect(self.page.get_by_text(text)).to_have_count(times)
        except AssertionError as error:
            error.add_note(self.page.locator("body").aria_snapshot())
            raise
