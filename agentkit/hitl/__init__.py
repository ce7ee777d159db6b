"""What a paused `Conversation` asks, how it is answered, and a terminal prompt for it."""

from agentkit.hitl._terminal import ask_in_terminal
from agentkit.hitl._types import Answer, PendingCall, Turn

__all__ = ["Answer", "PendingCall", "Turn", "ask_in_terminal"]
