"""What the audit misses behind other layers. Those that refuse model calls say so themselves."""

from langchain.agents import middleware as built_ins

from ..._placement import Placement
from ..approval import ApprovalMiddleware
from ..tool_policy import ToolPolicyMiddleware

# Only these are known to. A wrapper of the user's own may well only watch.
_ANSWER_TOOL_CALLS = (
    ApprovalMiddleware,
    ToolPolicyMiddleware,
    built_ins.AutoModeMiddleware,
    built_ins.HumanInTheLoopMiddleware,
    built_ins.LLMToolEmulator,
    built_ins.PIIMiddleware,
    built_ins.ToolErrorMiddleware,
    built_ins.ToolRetryMiddleware,
    built_ins.ToolSearchMiddleware,
)

PLACEMENT = (
    Placement(
        before=_ANSWER_TOOL_CALLS,
        because="calls that {other} answers are recorded late, and some only as unknown",
    ),
    Placement(
        before=(built_ins.ModelRetryMiddleware, built_ins.ModelFallbackMiddleware),
        because="failed model calls reach its sink but not its trail",
    ),
)
