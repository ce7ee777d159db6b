"""A refund assistant whose refunds staff must approve. It runs offline, on a scripted model.

Install the `server` extra, which has the SQLite checkpointer. Then run this file.
"""

from datetime import timedelta
from tempfile import TemporaryDirectory

from langgraph.checkpoint.sqlite import SqliteSaver

from agentkit import Conversation, Inbox, create_agent, current_call
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, audit_table
from agentkit.testing import ScriptedModel, tool_call

ROLES = {"li": ["staff"], "wang": ["manager"]}
PAYMENTS = {}  # stands for a payment service, which pays once for each key


def refund(order: str, yuan: int) -> str:
    """Refund an order."""
    PAYMENTS.setdefault(current_call().idempotency_key, (order, yuan))
    return f"订单 {order} 已退款 {yuan} 元。"


def seats(request):
    return ["staff", "manager"] if request.tool_call["args"]["yuan"] > 5000 else ["staff"]


RULE = {
    "reviewers": seats,
    "detach": True,  # the customer can chat on while staff decide
    "expires_after": timedelta(days=1),
    "safe_to_repeat": True,  # the key makes a second try harmless
}

# For a real model, use chat_tongyi("qwen-max") from agentkit.tongyi.
MODEL = ScriptedModel(
    [
        tool_call("refund", order="A-1024", yuan=8000),
        "退款申请已提交审核。",
        "还在审核中，有结果我会告诉您。",
        lambda prompt: prompt[-1].text,
    ]
)


def tell_staff(event):
    print(f"  [to staff] {event.kind}: {event.call.name} {event.call.args}")


def main(saver):
    stack = [AuditMiddleware(), ApprovalMiddleware({"refund": RULE})]
    agent = create_agent(MODEL, [refund], middleware=stack, checkpointer=saver, name="refunds")
    inbox = Inbox(agent, roles=ROLES.get, notify=tell_staff)
    chat = Conversation(agent, "thread-1", user="zhang")

    for text in ("订单 A-1024 请退 8000 元。", "有消息吗？"):
        print(f"zhang: {text}\nagent: {chat.send(text).text}")
        inbox.sweep()  # a server calls this every few seconds

    for name in ROLES:
        for call in inbox.pending(by=name):
            review = inbox.decide(call.approve(by=name))  # the last seat's approval pays
            print(f"  {name} approves, and the review is {review.status}")
    inbox.sweep()

    turn = chat.recover()  # reads the thread, as a page does when it reloads
    print(f"agent: {turn.text}\nPaid: {list(PAYMENTS.values())}")
    print(audit_table(turn.state["audit"]))


if __name__ == "__main__":
    with (
        TemporaryDirectory() as folder,
        SqliteSaver.from_conn_string(f"{folder}/threads.db") as saver,
    ):
        main(saver)
