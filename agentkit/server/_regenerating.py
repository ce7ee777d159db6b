"""Tell from a request's history that the user wants a reply made again, or has edited a message."""

import ag_ui.core as ui
from langchain_core.messages import HumanMessage

from agentkit._errors import AgentKitError
from agentkit.hitl import ThreadView, users_messages
from agentkit.server._attachments import large_attachments, text_in


class RewindRefusedError(AgentKitError):
    pass


def message_to_redo(run: ui.RunAgentInput, view: ThreadView) -> HumanMessage | None:
    """The stored message as it is to be sent again. The caller checks that the run id is new."""
    sent = run.messages[-1] if run.messages else None
    if run.resume or not isinstance(sent, ui.UserMessage):
        return None
    said = users_messages(view.top.messages)
    place = next((n for n, message in enumerate(said) if message.id == sent.id), None)
    # A client that sends no history may only be trying again.
    if place is None or (place and all(m.id != said[place - 1].id for m in run.messages)):
        return None
    stored = said[place]
    text = text_in(sent).removesuffix(large_attachments(stored))
    if not text.strip() or text == stored.text:
        return stored if stored is said[-1] else None  # or else it is a stale tab's
    if isinstance(stored.content, str):
        return HumanMessage(text, id=stored.id)
    attached = [
        block for block in stored.content if isinstance(block, dict) and "text" not in block
    ]
    return HumanMessage([{"type": "text", "text": text}, *attached], id=stored.id)
