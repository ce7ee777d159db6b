"""What one request may cost, and text that cannot be encoded."""

import json
import subprocess
import sys
from uuid import uuid4

import pytest
from langchain_core.tools import tool

from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ClientToolMiddleware
from agentkit.testing import tool_call
from tests.server.site import Site, serve
from tests.server.support import ROOT, body, post, resolved, user
from tests.support import build

HEADERS = {"x-user": "li", "content-type": "application/json"}
HALF = "half \ud83d"

REFUSED = {
    "values": (body(state=[0] * 500_000), 413, "500,000"),
    "values after escapes": (body(a="\\", b='"', state=[0] * 500_000), 413, "500,000"),
    "3 MB of {}": (body(*[{}] * 800_000), 413, "limit"),
    "invalid messages": (body(*[{}] * 10_001), 413, "10,000"),
    "resume": (body(resume=[{}] * 10_001), 413, "10,000"),
    "parts": (body(*[user([{}] * 10_001)] * 2), 413, "20,000"),
    "calls": (body({"toolCalls": [{}] * 20_001}), 413, "20,000"),
    "context": (body(context=[{}] * 20_001), 413, "20,000"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_limit_is_checked_before_the_work(case):
    request, status, complaint = REFUSED[case]
    response = Site([]).client.post("/agent", json=request, headers=HEADERS)
    assert (response.status_code, complaint in response.text) == (status, True)


def test_punctuation_in_text_is_not_counted():
    text = '{"a": [1, "\\"]},' * 200_000
    assert Site(["好。"]).post(body(user(text))).text == "好。"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("escaped", [True, False])
def test_only_half_an_emoji_is_replaced(encoding, escaped):
    site, text = Site(["好。"]), "\ud83d😀\ude00 \\ud83d \\\ud83d"
    content = json.dumps(body(user(text)), ensure_ascii=escaped).encode(encoding, "surrogatepass")
    site.client.post("/agent", content=content, headers=HEADERS)
    assert site.model.prompts[0][0].content == "?😀? \\ud83d \\?"


@pytest.mark.slow
def test_4000_new_messages_are_stored_once(store):
    with store.open() as connection:
        agent = build(["好。"], ClientToolMiddleware(), checkpointer=connection.saver)
        client = serve(agent, ledger=connection.ledger)
        request = body(*(user("x") for _ in range(4_000)), threadId=uuid4().hex)
        assert [len(post(client, request).messages) for _ in range(2)] == [4_001] * 2


@pytest.mark.parametrize("approval", [False, True])
def test_half_an_emoji_from_a_tool_or_the_model_fails_nothing(store, approval):
    @tool
    def echo(text: str) -> str:
        """Echo."""
        return HALF

    pack = [AuditMiddleware(), *[ApprovalMiddleware("echo")][:approval], ClientToolMiddleware()]
    with store.open() as connection:
        replies = [tool_call("echo", text=HALF), HALF]
        agent = build(replies, *pack, tools=[echo], checkpointer=connection.saver)
        client = serve(agent, ledger=connection.ledger, expose_state=["audit"])
        thread = uuid4().hex
        events = post(client, body(user("说"), threadId=thread))
        if approval:
            (asked,) = events.outcome["interrupts"]
            assert asked["metadata"]["args"]["text"].startswith("half ")
            events = post(client, body(resume=[resolved(asked, approved=True)], threadId=thread))
    assert events.outcome["type"] == "success"
    assert [message["content"][:5] for message in events.messages[-2:]] == ["half "] * 2
    assert events.of("STATE_SNAPSHOT")[-1]["snapshot"]["audit"][0]["status"] == "ok"


def test_half_an_emoji_in_an_exception_still_ends_the_stream(caplog):
    caplog.set_level("CRITICAL", "agentkit")  # xdist cannot pass such a log line on
    site = Site([RuntimeError(HALF)], expose_errors=True)
    assert site.post(body(user("说")))[-1]["message"] == "RuntimeError: half ?"


@pytest.mark.slow
def test_fuzzed_requests_and_schemas_stay_within_a_memory_cap():
    done = subprocess.run(
        [sys.executable, "-m", "tests.server.fuzz"], cwd=ROOT, capture_output=True, timeout=300
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-5_000:]
