"""What the script reads, and says: an email that may have gone is neither sent nor unsent."""

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from agentkit import Conversation, Inbox, OutcomeUnknownError
from agentkit.demo import _assistant, _script, _terminal
from agentkit.testing import ScriptedModel


@pytest.fixture(autouse=True)
def no_answer(monkeypatch):
    def send(**_):
        raise OutcomeUnknownError

    monkeypatch.setattr(_assistant.send_email, "func", send)


def test_in_the_terminal(monkeypatch, capsys):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    _terminal.play_script()
    said = capsys.readouterr().out
    assert ("无法确定" in said, "没有发出" in said, "邮件已发出" in said) == (True, False, False)


def test_on_the_web():
    model = ScriptedModel([_script.web_reply], repeat=True)
    chat = Conversation(_assistant.build_assistant(model, InMemorySaver()), "t")
    (call,) = chat.send("发邮件").pending
    assert chat.resume(call.approve()).text == "无法确定邮件是否发出，请核实。"


@pytest.mark.parametrize(
    ("text", "asked"),
    [
        ("refund order 1024, 80 yuan", [("A-1024", 80)]),
        ("订单1025退款80", [("A-1025", 80)]),
        ("refund 2 boxes on B-7, ¥1,200.50", [("B-7", 1200.5)]),
        ("refund 0.001 yuan", []),
        ("refund 80.001 yuan", []),
    ],
)
def test_a_refund_is_read_as_people_write_it(text, asked):
    model = ScriptedModel([_script.web_reply], repeat=True)
    agent = _assistant.build_assistant(model, InMemorySaver(), on_the_web=True)
    reply = Conversation(agent, "t", user="zhang").send(text).text
    reviews = Inbox(agent, roles=_assistant.STAFF.get).pending()
    assert [(review.args["order"], review.args["yuan"]) for review in reviews] == asked
    assert ("¥0.01 or more" in reply) == (not asked)
