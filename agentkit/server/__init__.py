"""Serve an agent to AG-UI front ends, and its inbox to staff. Needs the `server` extra."""

from agentkit._errors import missing_extra

try:
    from agentkit.server._agui.router import agui_router
    from agentkit.server._inbox.router import inbox_router
except ModuleNotFoundError as error:
    raise missing_extra("agentkit.server", "server") from error

__all__ = ["agui_router", "inbox_router"]
