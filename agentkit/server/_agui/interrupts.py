"""Open questions as AG-UI interrupts, and the payloads that answer them."""

from typing import Any

import ag_ui.core as ui

from agentkit._calls.answers import arguments_schema
from agentkit._errors import InvalidAnswerError
from agentkit._json_schema import mismatches, object_of
from agentkit._text import plain
from agentkit.hitl import Answer
from agentkit.hitl._view import Pause
from agentkit.server._agui.transcript import Transcript

# The field of a payload, and its type, for each thing that a rule may allow.
_FIELDS = {
    "edit": ("editedArgs", "object"),
    "reject": ("reason", "string"),
    "respond": ("response", "string"),
    "remember": ("remember", "boolean"),
}


def interrupt_of(pause: Pause, transcript: Transcript) -> ui.Interrupt:
    call, schema, exposure = pause.call, pause.question.schema, transcript.exposure
    if call.kind == "interrupt":
        return ui.Interrupt(
            id=call.id,
            reason="input_required",
            message=call.value if isinstance(call.value, str) else None,
            response_schema=schema if isinstance(schema, dict) else _batched_schema(call.value),
            metadata={"value": exposure.masked(plain(call.value))},
        )
    details = {"name": call.name, "args": plain(call.args)}
    if call.kind == "client_tool":
        return ui.Interrupt(id=call.id, reason="client_tool", metadata=details)
    is_hidden = call.name in exposure.hidden_tools
    allowed = [each for each in call.allowed_decisions if not (is_hidden and each == "edit")]
    # The page has not been sent a browser call yet, and CopilotKit answers any that is named.
    is_sent = call.name not in transcript.browser_tools
    metadata = {**exposure.masked(details), "allowedDecisions": allowed}
    if call.can_remember:
        metadata["canRemember"] = True
    if not is_hidden and (form := arguments_schema(pause.question)):
        metadata["argsSchema"] = form
    return ui.Interrupt(
        id=call.id,
        reason="tool_call",
        message=None if is_hidden else call.description,
        tool_call_id=transcript.call_id_of.get(call.id) if is_sent else None,
        response_schema=_decision_schema([*allowed, "remember"] if call.can_remember else allowed),
        expires_at=call.expires_at.isoformat() if call.expires_at else None,
        metadata=metadata,
    )


def _decision_schema(offered: list[str]) -> dict[str, Any]:
    fields = {name: {"type": kind} for key, (name, kind) in _FIELDS.items() if key in offered}
    return object_of({"approved": {"type": "boolean"}}, **fields)


def answer_to(pause: Pause, payload: Any, transcript: Transcript) -> Answer:
    call, reviewer = pause.call, transcript.view.store.user
    if (schema := _batched_schema(call.value)) and (problems := mismatches(schema, payload)):
        raise InvalidAnswerError(
            'A batched approval takes {"decisions": [{"type": "approve"}, ...]}, with one decision '
            f"for each action: {'; '.join(problems)}."
        )
    if call.kind != "approval":
        return call.answer(payload) if call.kind == "interrupt" else call.result(payload)
    if not isinstance(payload, dict) or not isinstance(payload.get("approved"), bool):
        raise InvalidAnswerError(
            f'The payload for {call.name!r} must hold "approved": true or "approved": false.'
        )
    if not payload["approved"]:
        if payload.get("response") is not None:
            return call.respond(payload["response"], by=reviewer)
        return call.reject(payload.get("reason"), by=reviewer)
    edited = payload.get("editedArgs")
    if edited == {} and call.name in transcript.exposure.hidden_tools:
        edited = None  # the blank that the page was shown
    # A page may send back the call as it was streamed, without the tool's defaults.
    proposed = pause.question.asked.get("given_args", call.args)
    is_same = edited in (call.args, proposed) and call.args | edited == call.args
    if edited is None or (is_same and "approve" in call.allowed_decisions):
        return call.approve(by=reviewer, remember=payload.get("remember") is True)
    return call.edit(edited, by=reviewer)


def _batched_schema(question: Any) -> dict[str, Any] | None:
    """The answers that LangChain's batched approval can use. Any other fails on every replay."""
    match question:
        case {"action_requests": list(), "review_configs": list(reviews)}:
            each = [_batched_decision(r["action_name"], r["allowed_decisions"]) for r in reviews]
            count = {"minItems": len(each), "maxItems": len(each)}
            return object_of({"decisions": {"type": "array", "prefixItems": each, **count}})
    return None


def _batched_decision(tool_name: str, allowed: list[str]) -> dict[str, Any]:
    action = object_of({"name": {"const": tool_name}, "args": {"type": "object"}})
    parts = {"message": {"type": "string"}, "edited_action": action}
    needs = [
        {"if": object_of({"type": {"const": decision}}), "then": {"required": [key]}}
        for decision, key in (("edit", "edited_action"), ("respond", "message"))
    ]
    return object_of({"type": {"enum": list(allowed)}}, **parts) | {"allOf": needs}
