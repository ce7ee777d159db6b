"""The middleware pack. Each one also works in LangChain's own `create_agent`."""

from .approval import ApprovalMiddleware, ApprovalRule
from .audit import AuditMiddleware, AuditState
from .audit_output import JsonLinesSink, audit_table
from .client_tool import ClientToolMiddleware
from .hook_trace import HookTraceMiddleware
from .pii_redaction import PIIRedactionMiddleware, detect_pii
from .rate_limit import RateLimitMiddleware
from .token_budget import TokenBudgetMiddleware
from .tool_cache import ToolCacheMiddleware
from .tool_call_repair import ToolCallRepairMiddleware
from .tool_policy import ToolPolicyMiddleware

__all__ = [
    "ApprovalMiddleware",
    "ApprovalRule",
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
