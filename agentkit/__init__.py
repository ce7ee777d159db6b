"""Browser tools, human approval and an audit trail for LangChain agents."""

from agentkit._agent import create_agent
from agentkit._calls.current_call import current_call
from agentkit._compact_state import CompactState
from agentkit._create_middleware import create_middleware
from agentkit._errors import (
    AgentConfigError,
    AgentKitError,
    InvalidAnswerError,
    LimitExceededError,
    NotAllowedError,
    OutcomeUnknownError,
    StaleAnswerError,
    ThreadBusyError,
)
from agentkit._inbox.inbox import Inbox
from agentkit._ledger import Ledger
from agentkit._model_calls import refuse_model_call
from agentkit._options import Placement
from agentkit.hitl._conversation import Conversation
from agentkit.hitl._listing import alist_threads, list_threads

__all__ = [
    "AgentConfigError",
    "AgentKitError",
    "CompactState",
    "Conversation",
    "Inbox",
    "InvalidAnswerError",
    "Ledger",
    "LimitExceededError",
    "NotAllowedError",
    "OutcomeUnknownError",
    "Placement",
    "StaleAnswerError",
    "ThreadBusyError",
    "alist_threads",
    "create_agent",
    "create_middleware",
    "current_call",
    "list_threads",
    "refuse_model_call",
]
