"""An email that may have gone is worded neither as sent nor as not sent."""

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from agentkit import Conversation, OutcomeUnknownError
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
