"""A thread's open questions as AG-UI interrupts."""

from typing import Any

import ag_ui.core as ui

from agentkit._text import plain
from agentkit.hitl import Question, arguments_schema
from agentkit.server._batched_approval import batched_answer_schema
from agentkit.server._exposure import Exposure
from agentkit.server._transcript import Transcript


def interrupt_of(question: Question, transcript: Transcript, exposure: Exposure) -> ui.Interrupt:
    call, schema = question.call, question.interrupt.response_schema
    if call.kind == "interrupt":
        return ui.Interrupt(
            id=call.id,
            reason="input_required",
            message=call.value if isinstance(call.value, str) else None,
            response_schema=schema
            if isinstance(schema, dict)
            else batched_answer_schema(call.value),
            metadata={"value": exposure.masked(plain(call.value))},
        )
    details = {"name": call.name, "args": plain(call.args)}
    if call.kind == "client_tool":
        return ui.Interrupt(id=call.id, reason="client_tool", metadata=details)
    is_hidden = call.name in exposure.hidden_tools
    allowed = [each for each in call.allowed_decisions if not (is_hidden and each == "edit")]
    # The page has not been sent a browser call yet, and CopilotKit answers any that is named.
    is_sent = call.name not in transcript.browser_tools
    return ui.Interrupt(
        id=call.id,
        reason="tool_call",
        message=None if is_hidden else call.description,
        tool_call_id=transcript.call_id_of.get(call.id) if is_sent else None,
        response_schema=_decision_schema(allowed, can_remember=call.can_remember),
        expires_at=call.expires_at.isoformat() if call.expires_at else None,
        metadata={**exposure.masked(details), "allowedDecisions": allowed}
        | ({"canRemember": True} if call.can_remember else {})
        | ({"argsSchema": form} if not is_hidden and (form := arguments_schema(schema)) else {}),
    )


def _decision_schema(allowed: list[str], *, can_remember: bool) -> dict[str, Any]:
    fields = [
        ("approved", "boolean", True),
        ("editedArgs", "object", "edit" in allowed),
        ("reason", "string", "reject" in allowed),
        ("response", "string", "respond" in allowed),
        ("remember", "boolean", can_remember),
    ]
    properties = {name: {"type": kind} for name, kind, is_offered in fields if is_offered}
    return {"type": "object", "properties": properties, "required": ["approved"]}
