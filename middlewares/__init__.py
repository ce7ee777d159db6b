"""The middleware pack. Each one also works in LangChain's own `create_agent`."""

from ._audit_sink import JsonLinesSink
from ._audit_table import audit_table
from ._pii_detection import detect_pii
from .approval import ApprovalMiddleware
from .audit import AuditMiddleware, AuditState
from .client_tool import ClientToolMiddleware
from .hook_trace import HookTraceMiddleware
from .pii_redaction import PIIRedactionMiddleware
from .rate_limit import RateLimitMiddleware
from .token_budget import TokenBudgetMiddleware
from .tool_cache import ToolCacheMiddleware
from .tool_call_repair import ToolCallRepairMiddleware
from .tool_policy import ToolPolicyMiddleware

__all__ = [
    "ApprovalMiddleware",
    "AuditMiddleware",
    "AuditState",
    "ClientToolMiddleware",
    "HookTraceMiddleware",
    "JsonLinesSink",
    "PIIRedactionMiddleware",
    "RateLimitMiddleware",
    "TokenBudgetMiddleware",
    "ToolCacheMiddleware",
    "ToolCallRepairMiddleware",
    "ToolPolicyMiddleware",
    "audit_table",
    "detect_pii",
]
