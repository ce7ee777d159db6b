import asyncio
import json
import re
from dataclasses import make_dataclass
from itertools import zip_longest
from typing import Any
from uuid import uuid4

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import (
    ProviderStrategy,
    StructuredOutputValidationError,
    ToolStrategy,
)
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, RemoveMessage
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel, Field, field_validator
from typing_extensions import TypedDict

from agentkit import Conversation
from agentkit.middlewares import (
    ApprovalMiddleware,
    AuditMiddleware,
    ClientToolMiddleware,
    PIIRedactionMiddleware,
    detect_pii,
)
from agentkit.testing import ScriptedModel, tool_call
from tests.support import LOCATE, Chat, build, entries, on_thread, results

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


class Typist(ScriptedModel):
    """Streams its reasoning, text and interleaved calls in pieces of `size` characters."""

    size: int = 1

    def _stream(self, messages, *args, **kwargs):
        reply = self._generate(messages).generations[0].message

        def cut(text):
            return [text[n : n + self.size] for n in range(0, len(text), self.size)]

        thought = reply.additional_kwargs.get("reasoning_content", "")
        parts = [{"additional_kwargs": {"reasoning_content": each}} for each in cut(thought)]
        parts += [{"content": piece} for each in cut(reply.text) for piece in (each, "")]
        calls = [
            [{"index": n, "name": call["name"], "id": f"c{n}", "args": ""}]
            + [{"index": n, "args": each} for each in cut(json.dumps(call["args"]))]
            for n, call in enumerate(reply.tool_calls)
        ]
        parts += [{"tool_call_chunks": [p]} for row in zip_longest(*calls) for p in row if p]
        for part in [*parts, {"response_metadata": reply.response_metadata}]:
            yield ChatGenerationChunk(message=AIMessageChunk(**{"content": "", **part}))

    async def _astream(self, messages, *args, **kwargs):
        for chunk in self._stream(messages):
            yield chunk


def texting():
    sent = []

    @tool
    def send_sms(to: Any) -> str:
        """Send a message."""
        sent.append(to)
        return "sent"

    return send_sms, sent


def streamed(way, agent, text):
    async def drain(items):
        return [item async for item in items]

    if "send" in way:
        items = getattr(Conversation(agent, "t"), way)(text)
    else:
        items = getattr(agent, way)({"messages": text}, on_thread(), stream_mode="messages")
    items = asyncio.run(drain(items)) if way.startswith("a") else list(items)
    return items[:-1] if "send" in way else [message for message, _ in items]


def thought_in(message):
    return "".join(block.get("reasoning", "") for block in message.content_blocks)


@pytest.mark.parametrize("size", [1, 3, 7])
@pytest.mark.parametrize("way", ["stream_send", "astream_send", "stream", "astream"])
def test_the_chunks_add_up_to_the_reply_wherever_they_are_cut(way, size):
    value = '张"三\\'  # which JSON must escape

    def detector(text):
        named = [{"type": "full name", "start": 0, "end": 4}] if text.startswith(value) else []
        return named + detect_pii(text)

    def reply(prompt):
        name, phone = (each[1:-1] for each in placeholders(prompt))
        escaped = f"[{name}]".replace("_", "\\_").replace("[", "\\[").replace("]", "\\]")
        text = f"【{phone}】{escaped} a[1] [{phone}](tel:{phone.lower()}) [{name}](x) {phone}"
        calls = [tool_call("send_sms", to=text), tool_call("send_sms", to={f"[{phone}]": [name]})]
        return AIMessage(text, tool_calls=calls, additional_kwargs={"reasoning_content": text})

    send_sms, _ = texting()
    model = Typist([reply, "Tell me"], size=size)
    agent = build(model, PIIRedactionMiddleware(detector=detector), tools=[send_sms])
    items = streamed(way, agent, f"{value} {PHONE}")
    _, first, *_, last = agent.get_state(on_thread()).values["messages"]
    assert first.text == f"{PHONE}{value} a[1] [{PHONE}](tel:{PHONE}) {value}(x) {PHONE}"
    for stored in (first, last):
        chunks = [each for each in items if each.id == stored.id]
        whole = chunks[0] + chunks[1:]
        assert (whole.text, whole.tool_calls) == (stored.text, stored.tool_calls)
        assert "".join(map(thought_in, chunks)) == thought_in(stored)
        assert not any(each.text and each.tool_call_chunks for each in chunks)
    assert sum(bool(each.text) for each in items if each.id == first.id) > 2  # it still streams


@pytest.mark.parametrize("way", ["stream_send", "astream"])
def test_a_model_that_does_not_stream_shows_the_real_value_too(way):
    agent = build(ScriptedModel([echo], disable_streaming=True), PIIRedactionMiddleware())
    assert [each.text for each in streamed(way, agent, PHONE)] == [PHONE]


def another(placeholder):
    return placeholder[:-2] + ("1]" if placeholder[-2] == "0" else "0]")


@pytest.mark.parametrize(
    "miscopy",
    [
        another,
        lambda p: another(p)[1:-1],
        lambda p: another(p)[1:-1].lower(),
        lambda p: f"【{another(p)[1:-1]}】",
        lambda p: another(p).replace("_", "\\_"),
        lambda p: f"Call\n{p[1:-2]}",
        lambda p: p[:-3] + "z9]",
        lambda p: p.replace("MOBILE", "PHONE"),
        lambda p: p.replace("_", " "),
        lambda p: "[EMAIL_xxxxxx]",
        lambda p: another(p).replace("_", "-"),
        lambda p: f"?to=%5B{another(p)[1:-1]}%5D",
        lambda p: {another(p): 1},
        lambda p: [{"numbers": [p, another(p)]}],
    ],
)
def test_a_miscopied_placeholder_reaches_no_tool_however_often_it_is_sent(miscopy):
    def wrong(prompt):
        return tool_call("send_sms", to=miscopy(prompt[0].text))

    send_sms, sent = texting()
    script = [wrong, wrong, lambda prompt: tool_call("send_sms", to=prompt[0].text), "好。"]
    agent = build(model := ScriptedModel(script), PIIRedactionMiddleware(), tools=[send_sms])
    assert (Conversation(agent, "t").send(PHONE).text, sent) == ("好。", [PHONE])
    error = model.prompts[1][-1]
    assert error.status == "error"
    assert "copied exactly" in error.text
    assert PHONE not in repr(model.prompts)


@pytest.mark.parametrize(
    "stack",
    [
        lambda: [PIIRedactionMiddleware(), ApprovalMiddleware("send_sms"), ClientToolMiddleware()],
        lambda: [ClientToolMiddleware(), ApprovalMiddleware("send_sms"), PIIRedactionMiddleware()],
    ],
)
def test_nobody_is_asked_about_an_invented_placeholder_and_other_calls_go_on(talk, stack):
    send_sms, sent = texting()
    wrong = [tool_call(name, to="[MOBILE_000000]") for name in ("send_sms", "locate")]
    script = [[*wrong, tool_call("send_sms", to="110")], "好。"]
    chat = talk(build(script, AuditMiddleware(), *stack(), tools=[send_sms]))
    (asked,) = chat.send("发短信", [LOCATE]).pending
    turn = chat.resume(asked.approve())
    assert (turn.text, sent) == ("好。", ["110"])
    assert [each.status for each in results(turn.state)] == ["error", "error", "success"]
    assert sorted(each["status"] for each in entries(turn.state)) == ["ok", "refused", "refused"]


def test_langchains_batched_approval_does_not_ask_about_one_either(mode):
    send_sms, sent = texting()
    wrong = tool_call("send_sms", to="[MOBILE_000000]")
    script = [wrong, lambda prompt: tool_call("send_sms", to=prompt[0].text), wrong, wrong, wrong]
    stack = HumanInTheLoopMiddleware({"send_sms": True}), PIIRedactionMiddleware()
    chat = Chat(mode, build(script, *stack, tools=[send_sms], factory=create_agent), "t")
    (asked,) = chat.send(PHONE).pending
    turn = chat.resume(asked.answer({"decisions": [{"type": "approve"}]}))
    assert (sent, turn.pending) == ([PHONE], [])
    assert turn.text.startswith("Stopped")


@pytest.mark.parametrize("strategy", [ToolStrategy, ProviderStrategy])
def test_a_structured_response_holds_no_miscopied_placeholder(strategy):
    class Contact(BaseModel):
        phone: str

    def answer(phone):
        is_a_call = strategy is ToolStrategy
        return tool_call("Contact", phone=phone) if is_a_call else json.dumps({"phone": phone})

    script = [answer("[MOBILE_000000]"), lambda prompt: answer(prompt[0].text)]
    agent = build(script, PIIRedactionMiddleware(), response_format=strategy(Contact))
    state = agent.invoke({"messages": PHONE}, on_thread())
    assert state["structured_response"] == Contact(phone=PHONE)


class Card(BaseModel):
    phone: str = Field(pattern=r"^\d{11}$")
    number: int
    tail: str

    @field_validator("tail")
    @classmethod
    def last_four(cls, value):
        return value[-4:]


def card(is_a_call, **changes):
    def reply(prompt):
        fields = dict.fromkeys(Card.model_fields, prompt[0].text) | changes
        return tool_call("Card", **fields) if is_a_call else json.dumps(fields)

    return reply


@pytest.mark.parametrize("changes", [{}, {"phone": PHONE, "number": PHONE}])
@pytest.mark.parametrize(
    "wanted", [Card, ToolStrategy(Card, handle_errors=False), ProviderStrategy(Card)]
)
def test_a_structured_response_is_validated_with_its_values(talk, wanted, changes):
    script = [card(not isinstance(wanted, ProviderStrategy), **changes)]
    turn = talk(build(script, PIIRedactionMiddleware(), response_format=wanted)).send(PHONE)
    assert dict(turn.state["structured_response"]) == {
        "phone": PHONE,
        "number": int(PHONE),
        "tail": "5678",
    }


@pytest.mark.parametrize("strategy", [ToolStrategy, ProviderStrategy])
@pytest.mark.parametrize(
    "schema",
    [
        make_dataclass("Card", [("phone", str)]),
        TypedDict("Card", {"phone": str}),
        {"title": "Card", "type": "object"},
    ],
)
def test_every_kind_of_schema_gets_the_values(strategy, schema):
    script = [card(strategy is ToolStrategy)]
    agent = build(script, PIIRedactionMiddleware(), response_format=strategy(schema))
    answer = agent.invoke({"messages": PHONE}, on_thread())["structured_response"]
    assert getattr(answer, "__dict__", answer)["phone"] == PHONE


def test_a_structured_response_is_refused_only_for_its_real_faults():
    model = ScriptedModel([card(True, number="many"), card(True)])
    agent = build(model, PIIRedactionMiddleware(), response_format=Card)
    assert agent.invoke({"messages": PHONE}, on_thread())["structured_response"].phone == PHONE
    complaint = model.prompts[1][-1].text
    assert ("number" in complaint, "phone" in complaint) == (True, False)

    script, wanted = [card(False, phone="x")], ProviderStrategy(Card)
    agent = build(script, PIIRedactionMiddleware(), response_format=wanted)
    with pytest.raises(StructuredOutputValidationError, match="phone"):
        agent.invoke({"messages": PHONE}, on_thread())


def test_what_only_resembles_a_placeholder_or_was_given_reaches_the_tool():
    send_sms, sent = texting()
    to = ["email_address", "email_base64", "trip_123456", "[EMAIL_ADDRESS]", "EMAIL_00a1b2"]
    agent = build(
        [tool_call("send_sms", to=to), "好。"], PIIRedactionMiddleware(), tools=[send_sms]
    )
    Conversation(agent, "t").send(f"{EMAIL} EMAIL_00a1b2")
    assert sent == [to]


@pytest.mark.parametrize("said", ["你好", "卡号 4111111111111111"])
def test_a_name_is_no_placeholder_of_a_kind_that_the_thread_lacks(said):
    send_sms, sent = texting()
    to = ["mobile_12345.png", "email_202401", "ip_123456", "[IP 4]"]
    script = [tool_call("send_sms", to=to), "好。"]
    Conversation(build(script, PIIRedactionMiddleware(), tools=[send_sms]), "t").send(said)
    assert sent == [to]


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
