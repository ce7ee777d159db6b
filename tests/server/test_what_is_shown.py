"""The transcript's length and size, reasoning, and hidden tools."""

import json

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware, SummarizationMiddleware
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from agentkit import AgentConfigError, Conversation, Ledger
from agentkit.middlewares import ClientToolMiddleware, PIIRedactionMiddleware
from agentkit.testing import ScriptedModel, tool_call
from tests.hitl.test_ledger import query
from tests.server.site import PAY, WEATHER, Site, serve
from tests.server.support import body, post, resolved, user
from tests.support import build


def summarizing():
    model = ScriptedModel(["摘要"], repeat=True)
    return SummarizationMiddleware(model, trigger=("messages", 4), keep=("messages", 1))


def test_the_transcript_survives_summaries():
    site, shown = Site(["答"] * 9, summarizing()), []
    for turn in range(1, 7):
        shown = site.post(body(*shown, user(str(turn)))).messages
        assert len(shown) == 2 * turn
    assert site.post(body()).messages == shown
    assert len(site.state["messages"]) < 5


def test_turns_run_elsewhere_survive_too_until_the_thread_is_deleted(store, monkeypatch):
    with store.open() as connection:
        model = ScriptedModel(["答"], repeat=True)
        agent = build(model, summarizing(), ClientToolMiddleware(), checkpointer=connection.saver)
        ledger = Ledger(store.ledger)
        chat, client = Conversation(agent, "li/sum", ledger=ledger), serve(agent, ledger=ledger)
        for text in "一二三四五六七":
            chat.send(text)
        shown = post(client, body(threadId="sum")).messages
        assert "".join(message["content"] for message in shown[::2]) == "一二三四五六七"
        with monkeypatch.context() as patch:  # the history is read once
            patch.setattr(type(connection.saver), "list", None)
            assert post(client, body(*shown[:2], threadId="sum")).messages == shown
        chat.delete()

        assert query(store.ledger, "SELECT 1 FROM agentkit_notes WHERE thread_id = 'li/sum'") == []


@pytest.mark.parametrize(("size", "count"), [(1_000_000, 9), (60_000, 60)])
def test_tool_results_cannot_make_later_requests_too_large(size, count):
    @tool
    def fetch() -> str:
        """Fetch."""
        return "字" * size

    replies = [[tool_call("fetch")] * count, "好。", "在。"]
    site = Site(replies, tools=[fetch], expose_state=["messages"])
    events = site.post(body(user("取")))
    assert max(len(event["content"]) for event in events.of("TOOL_CALL_RESULT")) < 66_000
    assert len(events.messages) == count + 3
    state = events.of("STATE_SNAPSHOT")[0]["snapshot"]
    assert site.post(body(*events.messages, user("在吗"), state=state)).text == "在。"


def test_a_long_thread_is_shown_from_its_end():
    site, shown = Site(["好。"] * 9), []
    for text in ["开头", "x" * 7_000_000, *(letter * 400_000 for letter in "abc")]:
        shown = site.post(body(*shown, user(text))).messages
        assert len(json.dumps(shown)) < 1_100_000
        assert text[0] != "x" or shown[0]["content"] == "开头"
    assert [message["content"][0] for message in shown[-4:]] == ["b", "好", "c", "好"]
    assert len(site.model.prompts) == 5


@pytest.mark.parametrize(("size", "count"), [(8, 1), (7_000_000, 1), (250_000, 10)])
def test_a_library_gets_small_attachments_back_and_can_regenerate_with_any(size, count):
    site = Site(["好。"], accept_media=["image/*"], allow_rewind=True)
    source = {"type": "data", "value": "A" * size, "mimeType": "image/png"}
    sent = user([{"type": "text", "text": "看"}, *[{"type": "image", "source": source}] * count])
    shown, _ = site.post(body(sent, protocolVersion="1.0")).messages
    assert shown["content"] == {8: sent["content"], 7_000_000: "看 [image/png]"}.get(size, "看")
    site.post(body(shown, protocolVersion="1.0"))
    first, again = site.model.prompts
    assert first[0].content == again[0].content


@pytest.mark.parametrize("exposed", [False, True])
def test_reasoning_is_sent_only_if_the_application_asks(exposed):
    reply = AIMessage("晴。", additional_kwargs={"reasoning_content": "先想一想"})
    events = Site([reply], expose_reasoning=exposed).post(body(user("天气")))
    streamed = "".join(event["delta"] for event in events.of("REASONING_MESSAGE_CONTENT"))
    assert (streamed, "先想" in str(events), events.text) == ("先想一想" * exposed, exposed, "晴。")
    assert [m["role"] for m in events.messages[1:]] == ["reasoning"] * exposed + ["assistant"]


def test_a_hidden_tool_shows_only_that_it_ran():
    site = Site([WEATHER, "好。"], hide_tools=["get_weather"], expose_state=["audit", "messages"])
    for events in (site.post(body(user("天气"))), site.post(body())):
        assert "北" not in str(events)
        assert events.messages[1]["toolCalls"][0]["function"]["name"] == "get_weather"
    assert site.model.prompts[-1][-1].text == "北京晴"


def test_a_hidden_tools_approval_hides_its_arguments_and_runs_them_unchanged():
    site = Site([PAY, "好。"], hide_tools=["pay"])
    paused = site.post(body(user("付款")))
    (asked,) = paused.outcome["interrupts"]
    site.post(body(resume=[resolved(asked, approved=True, editedArgs=asked["metadata"]["args"])]))
    assert ("amount" in str(paused), site.paid) == (False, [5])
    batched = Site(
        [WEATHER], HumanInTheLoopMiddleware({"get_weather": True}), hide_tools=["get_weather"]
    )
    assert "北" not in str(batched.post(body(user("天气"))))


def test_a_mistake_in_hide_tools_is_reported(caplog):
    with pytest.raises(AgentConfigError, match="list of tool names"):
        Site([], hide_tools="pay")
    Site([], hide_tools=["pya"])
    assert "pya" in caplog.text


def test_the_pack_has_the_schemas_that_langgraphs_server_shows():
    agent = Site([]).agent
    assert "client_tools" in agent.get_input_jsonschema()["properties"]
    assert "audit" in agent.get_output_jsonschema()["properties"]


@pytest.mark.parametrize("is_edited", [False, True])
@pytest.mark.parametrize(
    "rows", [[], [{"type": "file", "name": "报告.pdf"}], [{"type": "file", "url": "docs/a.txt"}]]
)
def test_a_list_that_langchain_takes_for_blocks_is_shown_as_data(rows, is_edited):
    @tool
    def files(folder: str) -> list:
        """List."""
        return rows

    rules = "files" if is_edited else "pay"
    site = Site([tool_call("files", folder="a"), "好。"], tools=[files], rules=rules)
    events = site.post(body(user("列出")))
    if is_edited:
        answer = resolved(
            events.outcome["interrupts"][0], approved=True, editedArgs={"folder": "b"}
        )
        events = site.post(body(resume=[answer]))
    (live,) = events.of("TOOL_CALL_RESULT")
    assert json.loads(live["content"]) == json.loads(events.messages[2]["content"]) == rows


def test_a_page_is_streamed_real_values_and_no_placeholder():
    def reply(prompt):
        hidden = prompt[0].text
        return [f"是{hidden}", tool_call("get_weather", city=hidden)]

    events = Site([reply, "。"], PIIRedactionMiddleware()).post(body(user("13912345678")))
    arguments = "".join(event["delta"] for event in events.of("TOOL_CALL_ARGS"))
    assert (events.text, json.loads(arguments)) == ("是13912345678。", {"city": "13912345678"})
    assert "MOBILE" not in str(events)
