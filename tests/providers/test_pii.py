"""PII redaction leaves what a provider has signed as it was."""

import re

import pytest

from tests.providers.desk import on
from tests.providers.loopback import Say
from tests.support import entries, on_thread

MOBILE = "13800138000"


def thinking(thought):
    def reply(prompt):
        name = re.search(r"MOBILE_\w+", prompt)[0]
        return Say(calls=[("get_weather", {"city": f"[{name}]"})], thought=thought.format(name))

    return reply


def test_a_thought_goes_back_byte_for_byte(desk):
    chat = desk.open(thinking("Ask 8.8.8.8 about [{0}], or {0}."))
    assert entries(chat.send(f"I am {MOBILE}.").state)[0]["result"] == f"{MOBILE}晴"
    assert (chat.send("Hello.").text, desk.server.refused) == ("OK", [])
    assert not re.search(rf"\b{MOBILE}", str(desk.server.taken))  # Gemini's signatures hold it


@on("anthropic")
def test_a_thought_may_name_a_value_that_the_reply_has_a_placeholder_for(desk):
    chat = desk.open(thinking(f"Could [{{0}}] be {MOBILE}?"))
    assert (chat.send(f"I am {MOBILE}.").text, desk.server.refused) == ("OK", [])


@pytest.mark.parametrize(("written", "refusals"), [("[{0}]", 0), ("{0}", 1)])
@on("anthropic", "anthropic-v1-stream")
def test_a_thought_that_the_release_put_values_into(desk, written, refusals):
    chat = desk.open(thinking(f"Ask 8.8.8.8 about {written}."))
    reply = chat.send(f"I am {MOBILE}.").state["messages"][1]
    key = reply.content[0]["type"]
    reply.content[0][key] = f"Ask 8.8.8.8 about {MOBILE}."
    metadata = reply.response_metadata
    reply.response_metadata = {k: v for k, v in metadata.items() if "agentkit_pii_" not in k}
    desk.agent.update_state(on_thread(), {"messages": [reply]}, as_node="model")
    # The release kept no record of dropped brackets, so call repair leaves that thought out.
    assert (chat.send("Hello.").text, len(desk.server.refused)) == ("OK", refusals)
    assert ("8.8.8.8" in desk.server.prompt, MOBILE in desk.server.prompt) == (not refusals, False)


def test_a_stream_shows_the_real_values(desk):
    *items, _ = desk.open(thinking("Ask about [{0}]")).stream_send(f"I am {MOBILE}.")
    chunks = [each for each in items if each.id == items[0].id]
    reply = chunks[0] + chunks[1:] if chunks[1:] else chunks[0]
    assert [call["args"] for call in reply.tool_calls] == [{"city": MOBILE}]
    assert "MOBILE_" not in str([each.content for each in chunks])
    assert desk.server.refused == []
