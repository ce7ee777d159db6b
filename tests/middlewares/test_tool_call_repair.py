import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.messages.tool import invalid_tool_call

from agentkit import AgentConfigError, Conversation
from agentkit.middlewares import AuditMiddleware, ToolCallRepairMiddleware
from agentkit.testing import ScriptedModel, tool_call
from agentkit.tongyi import chat_tongyi
from tests.support import build, entries, payments

BROKEN = invalid_tool_call(name="pay", args="amount: five", id="bad")
MALFORMED = AIMessage("", invalid_tool_calls=[BROKEN])


def calling(*ids, **fields):
    return AIMessage("", tool_calls=[tool_call("pay", call_id=i, amount=12) for i in ids], **fields)


def test_a_malformed_reply_is_asked_for_again_and_kept_out_of_the_thread(talk):
    pay, paid = payments()
    model = ScriptedModel([MALFORMED, tool_call("pay", amount=5), "好。"])
    turn = talk(build(model, AuditMiddleware(), ToolCallRepairMiddleware(), tools=[pay])).send("付")
    assert (paid, turn.text) == ([5], "好。")
    assert "amount: five" in model.prompts[1][-2].text
    assert [m.type for m in turn.state["messages"]] == ["human", "ai", "tool", "ai"]
    assert len(entries(turn.state, "model")) == 3


def test_it_gives_up_aloud_and_leaves_a_usable_thread(talk):
    model = ScriptedModel([MALFORMED], repeat=True)
    chat = talk(build(model, AuditMiddleware(), ToolCallRepairMiddleware(max_retries=1)))
    turn = chat.send("付")
    assert "malformed tool calls" in turn.text
    assert [e["status"] for e in entries(turn.state, "model")] == ["ok", "ok", "refused"]
    model.replies = ["好。"]
    assert chat.send("你好").text == "好。"


@pytest.mark.parametrize(
    "ending",
    [
        {"finish_reason": "length"},
        {"stop_reason": "max_tokens"},
        {"finish_reason": "MAX_TOKENS"},
        {"finish_reason": "lengthlength"},
    ],
    ids=str,
)
def test_a_call_cut_off_by_the_length_limit_never_runs(talk, ending):
    pay, paid = payments()
    script = [calling("cut", response_metadata=ending), tool_call("pay", amount=1200), "好。"]
    talk(build(script, ToolCallRepairMiddleware(), tools=[pay])).send("付")
    assert paid == [1200]


@pytest.mark.parametrize("args", ['{"amount": 12', '{"amount": 12}{"amount": 13}'])
def test_arguments_that_are_not_whole_json_never_run_streamed_or_not(talk, args):
    pay, paid = payments()
    broken = AIMessage("", invalid_tool_calls=[{**BROKEN, "args": args}])
    script = [broken, tool_call("pay", amount=1200), "好。"]
    talk(build(script, ToolCallRepairMiddleware(), tools=[pay])).send("付")
    assert paid == [1200]


def test_a_malformed_call_that_the_provider_withholds_is_asked_for_again():
    empty = AIMessage("", response_metadata={"finish_reason": "MALFORMED_FUNCTION_CALL"})
    model = ScriptedModel([empty, "好。"])
    assert Conversation(build(model, ToolCallRepairMiddleware()), "t").send("付").text == "好。"
    assert all(message.text for message in model.prompts[1])


def test_qwens_service_accepts_the_second_request(fake_dashscope):
    pay, paid = payments()
    server = fake_dashscope([MALFORMED, tool_call("pay", amount=5), "好。"])
    model = chat_tongyi(api_key="sk-test", base_url=server.base_url)
    turn = Conversation(build(model, ToolCallRepairMiddleware(), tools=[pay]), "t").send("付")
    assert (paid, turn.text) == ([5], "好。")


def test_cut_text_and_valid_calls_beside_a_malformed_one_pass(talk):
    pay, paid = payments()
    cut_text = AIMessage("从前", response_metadata={"finish_reason": "length"})
    script = [calling("good", invalid_tool_calls=[BROKEN]), cut_text]
    turn = talk(build(script, ToolCallRepairMiddleware(), tools=[pay])).send("付")
    assert (paid, turn.text) == ([12], "从前")


def seen_by_the_model(history):
    model = ScriptedModel(["好。"])  # which refuses an invalid history
    agent = build(model, ToolCallRepairMiddleware(), checkpointer=None)
    stored = agent.invoke({"messages": [*history, HumanMessage("继续")]})["messages"]
    assert len(stored) == len(history) + 2
    return model.prompts[0][:-1]


def test_a_history_is_mended_without_saying_that_a_call_did_not_run():
    orphan, late = (ToolMessage(text, tool_call_id=text) for text in ("orphan", "late"))
    seen = seen_by_the_model(
        [orphan, calling("late", "lost"), HumanMessage("?"), AIMessage("!"), late]
    )
    assert [m.text for m in seen[1:]] == [
        "late",
        "No result was recorded for this call. Whether it ran is unknown.",
        "?",
        "!",
    ]


IDS = st.sampled_from(["a", "b", ""])
MESSAGES = st.one_of(
    st.builds(HumanMessage, st.just("?")),
    st.lists(IDS | st.none(), max_size=3).map(lambda ids: calling(*ids)),
    st.builds(ToolMessage, st.just("done"), tool_call_id=IDS),
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(MESSAGES, max_size=8))
def test_any_history_becomes_valid_and_keeps_all_that_was_said(history):
    def said(messages):
        return [(m.type, m.text) for m in messages if m.type != "tool"]

    assert said(seen_by_the_model(history)) == said(history)


def test_a_bad_count_is_refused():
    with pytest.raises(AgentConfigError, match="max_retries"):
        ToolCallRepairMiddleware(max_retries=-1)
