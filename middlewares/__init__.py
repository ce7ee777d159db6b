"""The middleware pack. Each one also works in LangChain's own `create_agent`."""

from ._audit_sink import JsonLinesSink
from ._audit_table import audit_table
from .approval import ApprovalMiddleware
from .audit import AuditMiddleware, AuditState
from .client_tool import ClientToolMiddleware
from .hook_trace import HookTraceMiddleware

__all__ = [
    "ApprovalMiddleware",
    "AuditMiddleware",
    "AuditState",
    "ClientToolMiddleware",
    "HookTraceMiddleware",
    "JsonLinesSink",
    "audit_table",
]
