"""What a notebook shows of a pause."""

from datetime import timedelta

from IPython.core.formatters import DisplayFormatter
from langgraph.types import interrupt

from agentkit import Conversation
from agentkit.middlewares import ApprovalMiddleware, ClientToolMiddleware
from agentkit.testing import tool_call
from tests.support import LOCATE, build, payments

MARKUP = "<img src=x onerror=alert(1)>"
ESCAPED = "&lt;img src=x onerror=alert(1)&gt;"


def shown(value):
    return DisplayFormatter().format(value)[0].get("text/html")


def test_turns_and_pending_calls_are_tables_of_escaped_text():
    def ask() -> str:
        """Ask."""
        return interrupt(f"几个？{MARKUP}")

    calls = [tool_call("pay", amount=5, note=f"\u202e{MARKUP}"), tool_call("locate")]
    rule = {"description": f"付款{MARKUP}", "expires_after": timedelta(hours=1)}
    agent = build(
        [[f"稍等{MARKUP}", *calls, tool_call("ask")]],
        ApprovalMiddleware({"pay": rule}),
        ClientToolMiddleware(),
        tools=[payments()[0], ask],
    )
    chat = Conversation(agent, "t")
    turn = chat.send("付款", [LOCATE])

    page = shown(turn)
    assert "<img" not in page
    for text in ("稍等", "付款", "几个？", "\\u202e"):
        assert text + ESCAPED in page
    assert all(text in page for text in ("Expires", "approve, edit", "result, error"))
    assert page.endswith(shown(chat.pending()))
    assert [shown(call).count("<tr>") for call in turn.pending] == [2, 2, 2]
    assert shown(chat.cancel().pending) is None
