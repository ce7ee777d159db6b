import re
from uuid import uuid4

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel

from agentkit import Conversation
from agentkit.middlewares import ApprovalMiddleware, ClientToolMiddleware, PIIRedactionMiddleware
from agentkit.testing import ScriptedModel, tool_call
from tests.support import LOCATE, build, on_thread

PHONE, EMAIL = "13912345678", "wang@example.org"


def placeholders(messages):
    return re.findall(r"\[[A-Z_]+_[0-9a-f]{6,}\]", str([m.content for m in messages]))


def echo(prompt):
    return prompt[-1].text


def seen_by_model(*messages, **options):
    model = ScriptedModel(["好。"])
    agent = build(model, PIIRedactionMiddleware(), checkpointer=None, **options)
    agent.invoke({"messages": list(messages)})
    return model.prompts[0]


def test_only_the_model_sees_placeholders_also_after_a_restart(mode, store):
    sent, prompts, thread_id = [], [], uuid4().hex

    @tool
    def send_sms(to: list[str]) -> dict:
        """Send a message."""
        sent.extend(to)
        return {"sent": int(to[0]), "reply_to": EMAIL}

    def calls(prompt):
        return [tool_call("send_sms", to=placeholders(prompt[1:])), tool_call("locate")]

    def chat_on(connection):
        model = ScriptedModel([calls, lambda prompt: "、".join(placeholders(prompt[1:]))])
        prompts.append(model.prompts)
        stack = [PIIRedactionMiddleware(), ApprovalMiddleware("send_sms"), ClientToolMiddleware()]
        options = {"system_prompt": "客服电话13800138000", "checkpointer": connection.saver}
        return connection.chat(build(model, *stack, tools=[send_sms], **options), thread_id)

    with store.open(mode) as connection:
        approval, in_page = chat_on(connection).send(f"电话{PHONE}请回电", [LOCATE]).pending
    assert approval.args == {"to": [PHONE]}
    with store.open(mode) as connection:
        turn = chat_on(connection).resume(approval.approve(), in_page.result("192.0.2.17"))
    assert (sent, turn.text) == ([PHONE], f"{PHONE}、{PHONE}、{EMAIL}、192.0.2.17")
    (before,), (after,) = prompts
    assert placeholders(before) == placeholders(after[:2])
    assert not re.search(rf"{PHONE}|{EMAIL}|192\.0|13800138000", repr(prompts))
    assert "pii_salt" not in turn.state


def test_a_placeholder_outlives_trimming_and_means_nothing_on_another_thread():
    model, saver = ScriptedModel([echo], repeat=True), InMemorySaver()
    agent = build(model, PIIRedactionMiddleware(), checkpointer=saver)
    messages = Conversation(agent, "t").send(f"13800138000 {PHONE}").state["messages"]
    agent.update_state(on_thread(), {"messages": [RemoveMessage(m.id) for m in messages]})
    Conversation(agent, "t").send(PHONE)
    Conversation(agent, "other").send(PHONE)
    (_, first), (later,), (elsewhere,) = map(placeholders, model.prompts)
    assert first == later != elsewhere
    assert Conversation(agent, "third").send(first).text == first


def test_streamed_tokens_show_placeholders_and_the_turn_the_real_value():
    *chunks, turn = Conversation(build([echo], PIIRedactionMiddleware()), "t").stream_send(PHONE)
    assert re.fullmatch(r"\[MOBILE_[0-9a-f]{6}\]", "".join(chunk.text for chunk in chunks))
    assert turn.text == PHONE


def test_rows_that_have_a_blocks_type_are_redacted_as_data():
    @tool
    def files() -> list:
        """List."""
        return [{"type": "file", "id": PHONE, "url": f"/{EMAIL}", "size": 3}]

    model = ScriptedModel([tool_call("files"), "好。"])
    Conversation(build(model, PIIRedactionMiddleware(), tools=[files]), "t").send("列出")
    assert len(placeholders(model.prompts[1])) == 2


@pytest.mark.parametrize(
    "mangle",
    [str.lower, lambda p: p[1:-1], lambda p: f"【{p[1:-1]}】", lambda p: p.replace("_", "\\_")],
)
def test_a_placeholder_is_restored_as_models_write_it(mangle):
    agent = build([lambda prompt: f"是{mangle(echo(prompt))}吗"], PIIRedactionMiddleware())
    assert Conversation(agent, "t").send("11010519491231002X").text == "是11010519491231002X吗"


def test_a_restored_value_stays_hidden_where_no_detector_would_find_it():
    @tool
    def dial(number: str) -> str:
        """Dial."""
        return f"dialled {number}"

    model = ScriptedModel([lambda prompt: tool_call("dial", number=f"9{echo(prompt)}1"), echo])
    turn = Conversation(build(model, PIIRedactionMiddleware(), tools=[dial]), "t").send(PHONE)
    assert turn.text == f"dialled 9{PHONE}1"
    assert PHONE not in repr(model.prompts)


@pytest.mark.parametrize(
    ("written", "restored"),
    [
        ("[{0}](mailto:{0})", "[{0}](mailto:{0})"),
        ("[[{0}]](mailto:[{0}])", "[{0}](mailto:{0})"),
        ("[{0}](work)", "{0}(work)"),
    ],
)
def test_a_markdown_link_keeps_its_brackets(written, restored):
    agent = build([lambda prompt: written.format(echo(prompt)[1:-1])], PIIRedactionMiddleware())
    assert Conversation(agent, "t").send(EMAIL).text == restored.format(EMAIL)


def test_a_value_found_once_is_hidden_in_the_whole_prompt():
    glued = f"20261225{PHONE}.txt"
    prompt = seen_by_model(glued, f"{PHONE} {EMAIL}", AIMessage("好"), glued, system_prompt=glued)
    phone, email = placeholders(prompt[2:3])
    hidden = glued.replace(PHONE, phone)
    assert [m.text for m in prompt] == [hidden, hidden, f"{phone} {email}", "好", hidden]


def test_a_restored_value_stays_hidden_in_later_turns_once_its_source_is_trimmed():
    model = ScriptedModel([lambda prompt: f"9{echo(prompt)}1", "好。", "好。"])
    agent = build(model, PIIRedactionMiddleware())
    chat = Conversation(agent, "t")
    source = chat.send(PHONE).state["messages"][0]
    agent.update_state(on_thread(), {"messages": [RemoveMessage(source.id)]})
    chat.send("嗯")
    chat.send(f"8{PHONE}")
    (phone,) = placeholders(model.prompts[0])
    assert [m.text for m in model.prompts[2]] == [f"9{phone}1", "嗯", "好。", f"8{phone}"]


def test_a_letter_or_two_are_hidden_only_where_they_were_detected():
    def initials(text):
        return [{"type": "name", "start": 0, "end": 2}] if text.startswith("Li ") else []

    agent = build(model := ScriptedModel([echo]), PIIRedactionMiddleware(detector=initials))
    Conversation(agent, "t").send("Li Lists")
    assert re.fullmatch(r"\[NAME_\w+\] Lists", model.prompts[0][0].text)


@pytest.mark.parametrize(
    "fields",
    [
        lambda v: {"content": [{"type": "document", "source": {"type": "text", "data": v}}]},
        lambda v: {
            "content": [{"type": "document", "source": {"type": "content", "content": [v]}}]
        },
        lambda v: {"content": [{"type": "json", "data": {"id": v}, "url": v}]},
        lambda v: {"additional_kwargs": {"reasoning_content": v, "data": v}},
        lambda v: {"invalid_tool_calls": [{"name": "f", "id": "1", "args": v, "error": v}]},
    ],
)
def test_text_is_redacted_wherever_a_message_holds_it(fields):
    def message(value):
        return AIMessage(**{"content": "", "id": "m", **fields(value)})

    reply, *_, question = seen_by_model(message(PHONE), PHONE)
    assert reply == message(question.text) != message(PHONE)


def test_an_older_text_file_block_is_redacted():
    block = {"type": "file", "source_type": "text", "url": PHONE}
    prompt = seen_by_model(HumanMessage([block]))
    assert len(placeholders(prompt)) == 1
    assert PHONE not in repr(prompt)


def test_binary_payloads_are_left_whole():
    data = f"AA/{PHONE}+A"
    image = {"type": "image", "source": {"type": "base64", "data": data}}
    blocks = [
        image,
        {"type": "document", "source": {"type": "content", "content": [image]}},
        {"type": "media", "data": data, "mime_type": "audio/wav"},
        {"type": "redacted_thinking", "data": data},
    ]
    assert seen_by_model(HumanMessage(blocks), PHONE)[0].content == blocks


def test_a_speakers_name_is_hidden_in_a_form_that_providers_accept():
    (message,) = seen_by_model(HumanMessage("你好", name=PHONE))
    assert re.fullmatch(r"MOBILE_[0-9a-f]{6}", message.name)


def test_thousands_of_values_each_come_back_as_themselves():
    text = "，".join(str(13900000000 + n) for n in range(20_000))  # six digits alone would collide
    assert Conversation(build([echo], PIIRedactionMiddleware()), "t").send(text).text == text


def test_text_blocks_are_redacted_and_media_left_whole():
    image = {"type": "image", "base64": f"AA/{PHONE}+A", "mime_type": "image/png"}
    model = ScriptedModel(["好。"])
    message = HumanMessage([{"type": "text", "text": EMAIL}, image])
    Conversation(build(model, PIIRedactionMiddleware()), "t").send(message)
    text, seen = model.prompts[0][0].content
    assert (text["text"][:7], seen) == ("[EMAIL_", image)


def test_a_structured_response_gets_the_real_values():
    class Contact(BaseModel):
        phones: list[str]

    script = [lambda prompt: tool_call("Contact", phones=[echo(prompt)])]
    agent = build(script, PIIRedactionMiddleware(), response_format=Contact, checkpointer=None)
    assert agent.invoke({"messages": PHONE})["structured_response"] == Contact(phones=[PHONE])


def test_another_detector_can_be_used():
    def names(text):
        return [
            {"type": "name", "start": m.start(), "end": m.end()} for m in re.finditer("张三", text)
        ]

    model = ScriptedModel([echo])
    turn = Conversation(build(model, PIIRedactionMiddleware(detector=names)), "t").send("我是张三")
    assert (model.prompts[0][0].text[:8], turn.text) == ("我是[NAME_", "我是张三")
