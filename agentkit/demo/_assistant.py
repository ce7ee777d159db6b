"""The demo's agent: a sales assistant that looks up customers, and pretends to email and refund."""

import time
from datetime import timedelta
from typing import Annotated, Any

from langchain.agents.middleware import ToolCallRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.tools import tool
from langgraph.config import get_stream_writer
from pydantic import AfterValidator, BaseModel, Field

from agentkit import create_agent
from agentkit import middlewares as pack
from agentkit._text import say
from agentkit._upstream import Graph


def _in_whole_fen(yuan: float) -> float:
    if round(yuan, 2) != yuan:
        raise ValueError("最多两位小数。Use at most two decimals.")
    return yuan


class Refund(BaseModel):
    # The reviewer's page shows these titles. LangChain keeps none from a function's signature.
    order: str = Field(min_length=1, title="订单 Order")
    yuan: Annotated[float, AfterValidator(_in_whole_fen)] = Field(gt=0, title="金额 Amount (¥)")
    reason: str = Field(title="原因 Reason")


Address = Annotated[str, Field(pattern=r"^[^@\s]+@[^@\s]+$")]

STAFF = {"li": ["staff"], "wang": ["manager"]}
_MOST_FOR_ONE_PERSON = 5000
_CUSTOMERS = {
    "张三": {"email": "zhangsan@example.com", "order": "A-1024", "status": "已发货"},
    "李四": {"email": "lisi@example.com", "order": "A-1025", "status": "待付款"},
}


@tool
def search_customer(name: str) -> dict[str, str] | str:
    """Look up a customer's email address and latest order by name."""
    return _CUSTOMERS.get(name) or f"没有这位客户。现有客户：{'、'.join(_CUSTOMERS)}"


@tool
def send_email(to: Address, subject: str, body: str) -> str:
    """Send an email."""
    for done in range(3):  # as if the mail server were slow
        get_stream_writer()({"tool": "send_email", "done": done, "total": 3})
        time.sleep(0.3)
    return f"已发送给 {to}：{subject}"


@tool(args_schema=Refund)
def refund(order: str, yuan: float, reason: str) -> str:
    """Refund money on an order."""
    return f"订单 {order} 已退款 {yuan:.2f} 元"


def _seats(request: ToolCallRequest) -> list[str]:
    is_large = request.tool_call["args"]["yuan"] > _MOST_FOR_ONE_PERSON
    return ["staff", "manager"] if is_large else ["staff"]


def build_assistant(
    model: BaseChatModel, checkpointer: Any, *, on_the_web: bool = False, language: str = "en"
) -> Graph:
    """Only the web has a form for edits, and staff to decide refunds."""
    decisions: list[Any] = ["approve", "edit", "reject"] if on_the_web else ["approve", "reject"]
    warning = say("demo.warning", language)
    rules: dict[str, Any] = {"send_email": {"allowed_decisions": decisions, "description": warning}}
    if on_the_web:
        rules["refund"] = {
            "reviewers": _seats,
            "detach": True,
            "expires_after": timedelta(days=1),
            "allowed_decisions": decisions,
            "description": "演示不会真的退款。The demo only pretends to pay.",
        }
    # A page's thread is kept, so one refusal by the provider must not end it.
    repair = [pack.ToolCallRepairMiddleware()] if on_the_web else []
    return create_agent(
        model,
        tools=[search_customer, send_email, *([refund] if on_the_web else [])],
        system_prompt="You are a sales assistant. Use your tools. Reply in the user's language.",
        middleware=[
            pack.AuditMiddleware(),
            *repair,
            pack.ApprovalMiddleware(rules),
            pack.ClientToolMiddleware(),
        ],
        checkpointer=checkpointer,
    )
