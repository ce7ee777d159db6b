"""The demo in a terminal, which also plays the part of the browser."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langgraph.checkpoint.memory import InMemorySaver

from agentkit import Conversation, InvalidAnswerError
from agentkit._messages import readable, signed_status
from agentkit._text import describe, printable
from agentkit.demo._assistant import build_assistant
from agentkit.demo._script import terminal_reply
from agentkit.hitl import Answer, PendingCall, Turn, ask_in_terminal
from agentkit.middlewares import audit_table
from agentkit.testing import ScriptedModel

_REQUEST = "查一下张三的订单，看看我这边几点了，再发邮件告诉他已经发货。"
_LOCAL_TIME = {"name": "get_local_time", "description": "Read the clock on the user's device."}


def play_script() -> int:
    model = ScriptedModel([terminal_reply], repeat=True)
    chat = Conversation(build_assistant(model, InMemorySaver()), "demo")
    print(f"\nYou: {_REQUEST}")
    _show_audit(_take_turn(chat, _REQUEST))
    return 0


def chat_freely(model: BaseChatModel) -> int:
    """Chat until input ends. Returns the exit status: 1 if the last message failed."""
    chat = Conversation(build_assistant(model, InMemorySaver()), "demo")
    print(f"Try: {_REQUEST}\nType 'exit' to leave and see the audit trail.")
    answered = True
    for text in _typed_messages():
        try:
            _take_turn(chat, text)
            answered = True
        except Exception as error:  # any provider's, and the chat goes on
            print(printable(f"\nThat failed. {describe(error)}"))
            answered = False
    _show_audit(chat.cancel())
    return 0 if answered else 1


def _typed_messages() -> Iterator[str]:
    with suppress(EOFError):
        while (text := input("\nYou: ").strip()).casefold() not in ("exit", "quit", "退出"):
            if text:
                yield text


def _take_turn(chat: Conversation, text: str) -> Turn:
    turn = _show(chat.stream_send(text, client_tools=[_LOCAL_TIME]))
    while turn.pending:
        print(f"\nPaused for: {', '.join(f'{c.name} ({c.kind})' for c in turn.pending)}")
        try:
            turn = _show(chat.stream_resume(*map(_answer, turn.pending)))
        except InvalidAnswerError as error:
            print(printable(str(error)))
        except EOFError:
            print("\nInput ended, so nothing is approved. Cancelling the open calls.")
            return chat.cancel()
    return turn


def _answer(call: PendingCall) -> Answer:
    if call.kind == "client_tool":
        print(f"Running {call.name} here, as a browser would.")
        return call.result(datetime.now().astimezone().strftime("%H:%M (UTC%z)"))
    return ask_in_terminal(call, by="you")


def _show(stream: Iterable[BaseMessage | Turn]) -> Turn:
    speaking = False
    for item in stream:
        if isinstance(item, AIMessage):
            if item.text:
                print(("" if speaking else "\nAgent: ") + printable(item.text), end="", flush=True)
                speaking = True
            continue
        print(end="\n" if speaking else "")
        speaking = False
        if isinstance(item, Turn):
            return item
        result = signed_status(item) or readable(item).text  # with a status, it is for the model
        print(printable(f"  {item.name} -> {' '.join(result.split())}"))
    raise RuntimeError("The stream ended without a turn.")


def _show_audit(turn: Turn) -> None:
    print(f"\nAudit trail\n{audit_table(turn.state.get('audit', []))}")
