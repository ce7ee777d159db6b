"""What a paused `Conversation` asks, how it is answered, and a terminal prompt for it."""

from agentkit.hitl._terminal import ask_in_terminal
from agentkit.hitl._types import (
    Answer,
    InboxEvent,
    PendingCall,
    Review,
    ThreadSummary,
    Turn,
    UnknownCall,
)

__all__ = [
    "Answer",
    "InboxEvent",
    "PendingCall",
    "Review",
    "ThreadSummary",
    "Turn",
    "UnknownCall",
    "ask_in_terminal",
]
