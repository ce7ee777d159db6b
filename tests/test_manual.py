"""The examples in the README and docs run as written."""

import csv
import inspect
import json
import re
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import langchain.agents.middleware
import pytest

import agentkit.middlewares
from agentkit import Conversation, OutcomeUnknownError, list_threads
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, JsonLinesSink
from agentkit.testing import Clock, ScriptedModel, tool_call
from tests.inbox.shop import Shop
from tests.manual import ROOT, defined_in, examples_in
from tests.stores import Store
from tests.support import build
from tests.test_help import PUBLIC

# The Qwen page needs a service, and has a test of its own.
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if page.name != "qwen.md" and "```python" in page.read_text(encoding="utf-8")
]


@pytest.fixture
def keyless(tmp_path):
    (tmp_path / ".env").touch()  # ends the search for a key
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_a_pages_examples_run(page, keyless):
    blocks = examples_in(page)
    (keyless / "examples.py").write_text("\n".join(blocks), encoding="utf-8")
    command = [sys.executable, "-X", "utf8", "examples.py"]
    done = subprocess.run(command, cwd=keyless, capture_output=True, encoding="utf-8", timeout=180)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_refund_assistant_pays_once_when_both_seats_are_filled(keyless):
    command = [sys.executable, "-X", "utf8", ROOT / "examples/refund_assistant.py"]
    done = subprocess.run(command, cwd=keyless, capture_output=True, encoding="utf-8", timeout=180)
    assert (done.returncode, done.stderr) == (0, "")
    story = [
        "[to staff] opened: refund",
        "agent: 还在审核中",
        "li approves, and the review is open",
        "wang approves, and the review is approved",
        "[to staff] closed: refund",
        "agent: 订单 A-1024 已退款 8000 元。",
        "Paid: [('A-1024', 8000)]",
    ]
    assert re.search(".*".join(map(re.escape, story)), done.stdout, re.S), done.stdout


@pytest.fixture
def webhook():
    """A receiver on loopback that fails its first request."""

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            server.received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if server.received[1:] else 500)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.received = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_the_apprise_recipe_sends_a_failed_delivery_again(webhook, tmp_path):
    recipe = defined_in("inbox.md", "tell_staff")
    assert recipe["channels"].add(f"json://127.0.0.1:{webhook.server_port}")
    with Store(str(tmp_path / "threads.db"), f"sqlite:///{tmp_path / 'ledger.db'}").open() as db:
        shop = Shop(db).deploy(inbox={"notify": recipe["tell_staff"]})
        shop.ask(80)
        for _ in range(3):
            shop.inbox.sweep()
    failed, delivered = webhook.received
    assert failed == delivered
    assert delivered["title"] == "Review: opened"
    assert delivered["message"].startswith("refund {'yuan': 80, 'reason': '无'} for zhang")


def echo(text: str) -> str:
    """Say it back."""
    if text == "超时":
        raise OutcomeUnknownError
    return text


def echoing():
    def reply(prompt):
        return tool_call("echo", text=prompt[-1].text) if prompt[-1].type == "human" else "好。"

    return ScriptedModel([reply], repeat=True)


def test_the_auditors_export_keeps_users_text_as_text(tmp_path):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", 'a",=1\n=2', "6" * 19, "007", "张三"]
    source, target = tmp_path / "audit.jsonl", tmp_path / "audit.csv"
    agent = build(echoing(), AuditMiddleware(sink=JsonLinesSink(source)), tools=[echo])
    for n, text in enumerate(texts):
        Conversation(agent, n, user=text, tenant="acme").send(text)
    Conversation(agent, "other", user="li", tenant="globex").send("机密")
    source.write_bytes(source.read_bytes() * 2)  # a sink may get an entry twice

    defined_in("middleware.md", "export")["export"](source, target, "acme")

    assert target.read_bytes().startswith(b"\xef\xbb\xbf")  # by which Excel knows UTF-8
    with target.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {cell[:1] for row in rows for cell in row.values()} == {"", "'"}
    calls = [(row["user"], row["result"]) for row in rows if row["name"] == "'echo"]
    assert calls == [(f"'{text}", f"'{text}") for text in texts]


def test_the_retention_recipe_keeps_what_is_recent_waiting_or_not_yet_audited():
    def sink(entry):
        if entry["thread_id"] == "unsent":
            raise OSError

    rule = {"when": lambda request: request.tool_call["args"]["text"] == "付款"}
    stack = AuditMiddleware(sink=sink), ApprovalMiddleware({"echo": rule})
    agent = build(echoing(), *stack, tools=[echo])
    for name, text in {"old": "早", "paused": "付款", "unknown": "超时", "unsent": "早"}.items():
        Conversation(agent, name, user="li", tenant="acme").send(text)
    with Clock() as clock:
        clock.advance(timedelta(days=2))
        Conversation(agent, "recent").send("早")

    def one_at_a_time(agent, **options):
        return list_threads(agent, limit=1, **options)

    names = {"agent": build([]), "Conversation": Conversation, "list_threads": one_at_a_time}
    purge = defined_in("threads.md", "purge", **names)["purge"]
    purge(agent, datetime.now(UTC) + timedelta(days=1))
    assert {each.id for each in list_threads(agent)} == {"paused", "unknown", "unsent", "recent"}


def test_every_public_name_and_option_of_the_pack_and_the_routers_is_in_the_manual():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    words = set(re.findall(r"\w+", " ".join(page.read_text("utf-8") for page in pages)))
    names = {path.rpartition(".")[2] for path in PUBLIC}
    for path, value in PUBLIC.items():
        if path.endswith(("Middleware", "_router", "Conversation", "Inbox", "list_threads")):
            options = inspect.signature(value).parameters.values()
            names |= {each.name for each in options if each.default is not each.empty}
    assert names - words == set()


def test_every_link_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                slugs = [
                    re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
                ]
                assert anchor in slugs, page.name


def test_the_chinese_readme_has_the_same_examples_links_and_figures():
    def parts(name):
        text = (ROOT / name).read_text("utf-8")
        links = [link for link in re.findall(r"\]\((.*?)\)", text) if "README" not in link]
        figures = sorted(re.findall(r"\d+(?:\.\d+)*", text))
        return re.findall(r"^```.*?^```", text, re.M | re.S), links, figures

    assert parts("README.zh-CN.md") == parts("README.md")


def test_the_python_names_for_javascript_users_exist():
    page = (ROOT / "docs/writing-middleware.md").read_text("utf-8")
    rows = page.partition("| JavaScript | Python |")[2].splitlines()
    names = [name for row in rows for name in re.findall(r"`(\w+)`", "".join(row.split("|")[2:]))]
    modules = agentkit, agentkit.middlewares, langchain.agents.middleware
    assert len(names) > 20
    assert [name for name in names if not any(name in each.__all__ for each in modules)] == []
