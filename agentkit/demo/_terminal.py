"""The demo in a terminal, which also plays the part of the browser."""

import locale
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Literal

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langgraph.checkpoint.memory import InMemorySaver

from agentkit import Conversation, InvalidAnswerError
from agentkit._messages import signed_status, without_edit_notice
from agentkit._text import describe, printable, say
from agentkit.demo._assistant import build_assistant
from agentkit.demo._script import terminal_reply
from agentkit.hitl import Answer, PendingCall, Turn, ask_in_terminal
from agentkit.middlewares import audit_table
from agentkit.testing import ScriptedModel

_REQUEST = "查一下张三的订单，看看我这边几点了，再发邮件告诉他已经发货。"
_WORDS_TO_LEAVE = ("exit", "quit", "退出")
_LOCAL_TIME = {"name": "get_local_time", "description": "Read the clock on the user's device."}


def _language() -> Literal["en", "zh"]:
    """Windows sets no variable, and calls its locale "Chinese (Simplified)_China"."""
    name = os.getenv("LC_ALL") or os.getenv("LANG") or locale.getlocale()[0] or ""
    return "zh" if name.lower().startswith(("zh", "chinese")) else "en"


def worded(key: str, **values: object) -> str:
    return say(key, _language(), **values)


def _new_chat(model: BaseChatModel) -> Conversation:
    agent = build_assistant(model, InMemorySaver(), language=_language())
    return Conversation(agent, "demo", language=_language())


def play_script() -> int:
    chat = _new_chat(ScriptedModel([terminal_reply], repeat=True))
    print(f"\n{worded('demo.you')}{_REQUEST}")
    _show_audit(_take_turn(chat, _REQUEST))
    return 0


def chat_freely(model: BaseChatModel) -> int:
    """Chat until input ends. Returns the exit status: 1 if the last message failed."""
    chat = _new_chat(model)
    print(worded("demo.try", request=_REQUEST))
    answered = True
    for text in _typed_messages():
        try:
            _take_turn(chat, text)
            answered = True
        except Exception as error:  # any provider's, and the chat goes on
            print(printable("\n" + worded("demo.failed", error=describe(error))))
            answered = False
    _show_audit(chat.cancel())
    return 0 if answered else 1


def _typed_messages() -> Iterator[str]:
    prompt = "\n" + worded("demo.you")
    with suppress(EOFError):
        while (text := input(prompt).strip()).casefold() not in _WORDS_TO_LEAVE:
            if text:
                yield text


def _take_turn(chat: Conversation, text: str) -> Turn:
    turn = _show(chat.stream_send(text, client_tools=[_LOCAL_TIME]))
    while turn.pending:
        calls = ", ".join(f"{call.name} ({call.kind})" for call in turn.pending)
        print("\n" + worded("demo.paused", calls=calls))
        try:
            turn = _show(chat.stream_resume(*map(_answer, turn.pending)))
        except InvalidAnswerError as error:
            print(printable(str(error)))
        except EOFError:
            print("\n" + worded("demo.input_ended"))
            return chat.cancel()
    return turn


def _answer(call: PendingCall) -> Answer:
    if call.kind == "client_tool":
        print(worded("demo.running", name=call.name))
        return call.result(datetime.now().astimezone().strftime("%H:%M (UTC%z)"))
    return ask_in_terminal(call, by="you", language=_language())


def _show(stream: Iterable[BaseMessage | Turn]) -> Turn:
    speaking = False
    for item in stream:
        if isinstance(item, AIMessage):
            if item.text:
                start = "" if speaking else "\n" + worded("demo.agent")
                print(start + printable(item.text), end="", flush=True)
                speaking = True
            continue
        print(end="\n" if speaking else "")
        speaking = False
        if isinstance(item, Turn):
            return item
        result = signed_status(item) or without_edit_notice(item)  # ours are for the model
        print(printable(f"  {item.name} -> {' '.join(result.split())}"))
    raise RuntimeError("The stream ended without a turn.")


def _show_audit(turn: Turn) -> None:
    print(f"\n{worded('demo.audit')}\n{audit_table(turn.state.get('audit', []))}")
