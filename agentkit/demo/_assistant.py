"""The demo's agent: a sales assistant that can look up customers and pretend to email them."""

from typing import Annotated, Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.base import BaseCheckpointSaver
from pydantic import Field

from agentkit import create_agent
from agentkit._messages import signed_status
from agentkit._upstream import Graph
from agentkit.demo._refunds import REFUND_RULE, refund
from agentkit.middlewares import (
    ApprovalMiddleware,
    AuditMiddleware,
    ClientToolMiddleware,
    ToolCallRepairMiddleware,
)

_CUSTOMERS = {
    "张三": {"email": "zhangsan@example.com", "order": "A-1024", "status": "已发货"},
    "李四": {"email": "lisi@example.com", "order": "A-1025", "status": "待付款"},
}


@tool
def search_customer(name: str) -> dict[str, str] | str:
    """Look up a customer's email address and latest order by name."""
    return _CUSTOMERS.get(name) or f"没有这位客户。现有客户：{'、'.join(_CUSTOMERS)}"


@tool
def send_email(
    to: Annotated[str, Field(pattern=r"^[^@\s]+@[^@\s]+$")], subject: str, body: str
) -> str:
    """Send an email."""
    return f"已发送给 {to}：{subject}"


def what_came_of(email: ToolMessage) -> str:
    """The scripted model's words for a result of `send_email`."""
    # An unknown outcome has error status too, but the email may have gone.
    if signed_status(email) == "unknown":
        return "无法确定邮件是否发出，请核实"
    return "邮件没有发出" if email.status == "error" else "邮件已发出"


def build_assistant(
    model: BaseChatModel,
    checkpointer: BaseCheckpointSaver[Any],
    decisions: list[Any],
    *,
    on_the_web: bool = False,
) -> Graph:
    approval = ApprovalMiddleware(
        {
            "send_email": {
                "allowed_decisions": decisions,
                "description": "An email cannot be taken back. (The demo only pretends to send.)",
            },
            **({"refund": REFUND_RULE} if on_the_web else {}),
        }
    )
    # A page's thread is kept, so one refusal by the provider must not end it.
    repair = [ToolCallRepairMiddleware()] if on_the_web else []
    return create_agent(
        model,
        tools=[search_customer, send_email, *([refund] if on_the_web else [])],
        system_prompt="You are a sales assistant. Use your tools. Reply in the user's language.",
        middleware=[AuditMiddleware(), *repair, approval, ClientToolMiddleware()],
        checkpointer=checkpointer,
    )
