"""The integrations' own errors: which of them set something aside."""

import pytest
from langchain_core.exceptions import ModelError, ModelInvalidRequestError

from agentkit._refusals import is_refused_request
from tests.providers.desk import on
from tests.providers.loopback import FORBIDDEN, Refusal, Say, call

each_api = on("openai", "responses", "anthropic", "gemini")
EITHER = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}], "properties": {"a": {}, "b": {}}}


def test_a_refused_message_or_result_is_set_aside_from_the_next_message_on(desk):
    chat = desk.open(Say("Hi."), call("read_news"))
    for refused in (FORBIDDEN, "The news?"):
        with pytest.raises(ModelInvalidRequestError):
            chat.send(refused)
        assert chat.send("Hello.").text in ("Hi.", "OK")
        assert "left out" in desk.server.prompt
    before = len(desk.server.refused)
    assert (chat.send("Bye.").text, len(desk.server.refused)) == ("OK", before)


@on("anthropic", "anthropic-v1-stream", "gemini", "gemini-v1-stream-alias")
def test_so_is_one_that_is_blocked_with_no_error(desk):
    chat = desk.open(Say("Hi."), Say(blocked=True))
    chat.send("Hello.")
    assert chat.send("Something awful.").text == ""
    assert (chat.send("Sorry.").text, desk.server.refused) == ("OK", [])
    assert ("awful" in desk.server.prompt, "Hello." in desk.server.prompt) == (False, True)


@each_api
def test_a_throttle_an_outage_a_wrong_key_or_an_empty_account_sets_nothing_aside(desk):
    failures = [
        Refusal("Slow down.", 429),
        Refusal("Unavailable.", 503),
        desk.server.wrong_key,
        Refusal("Your credit balance is too low to access the Anthropic API."),
    ]
    chat = desk.open(*failures)
    for _ in failures:
        with pytest.raises(ModelError) as caught:
            chat.send("Hello.")
        assert not is_refused_request(caught.value)
    assert (chat.send("Hello.").text, desk.server.prompt.count("Hello.")) == ("OK", 5)


@pytest.mark.filterwarnings("ignore::UserWarning")  # langchain-anthropic's, as it drops a tool
@pytest.mark.parametrize(
    "schemas",
    [
        [{"properties": {"a": {"type": "string"}}}],
        [EITHER],
        [{"allOf": [EITHER]}],
        [{"properties": {"a": {"$ref": "#"}}}],
        [{"properties": {"a": {"type": ["string", "integer"]}}}],
        [{"properties": {"a": True, "b": {"type": "array", "items": False}}}],
        [{}] * 130,
    ],
    ids=["untyped", "anyOf", "allOf", "recursive", "mixed", "boolean", "many"],
)
@each_api
def test_no_client_tool_blocks_the_thread(desk, schemas):
    tools = [{"name": f"t{n}", "parameters": schema} for n, schema in enumerate(schemas)]
    chat = desk.open()
    assert chat.send("Hello.", [{"name": "zoom"}, *tools]).text == "OK"
    assert "get_weather" in desk.server.prompt
    assert "zoom" in desk.server.prompt


@pytest.mark.parametrize("stars", [{"enum": [1, 2]}, {"$ref": "#/gone"}, {"$ref": "other.json"}])
@on("gemini")
def test_nor_does_one_that_the_integration_cannot_convert(desk, caplog, stars):
    tool = {"name": "rate", "parameters": {"properties": {"stars": stars}}}
    assert desk.open().send("Hello.", [tool]).text == "OK"
    assert "going on without" in caplog.text


@on("openai")
def test_a_refused_message_and_a_refused_tool_together(desk):
    chat = desk.open()
    with pytest.raises(ModelInvalidRequestError):
        chat.send(FORBIDDEN, [{"name": "either", "parameters": EITHER}])
    assert chat.send("Hello.").text == "OK"
