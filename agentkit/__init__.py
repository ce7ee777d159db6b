"""Browser tools, human approval and an audit trail for LangChain agents."""

from agentkit._agent import create_agent
from agentkit._compact_state import CompactState
from agentkit._create_middleware import create_middleware
from agentkit.hitl._conversation import Conversation
from agentkit.hitl._ledger import Ledger
from agentkit.middlewares._errors import (
    AgentConfigError,
    AgentKitError,
    InvalidAnswerError,
    LimitExceededError,
    StaleAnswerError,
    ThreadBusyError,
)

__all__ = [
    "AgentConfigError",
    "AgentKitError",
    "CompactState",
    "Conversation",
    "InvalidAnswerError",
    "Ledger",
    "LimitExceededError",
    "StaleAnswerError",
    "ThreadBusyError",
    "create_agent",
    "create_middleware",
]
