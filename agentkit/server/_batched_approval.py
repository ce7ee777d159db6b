"""The answers that LangChain's batched approval can use. Any other fails on every replay."""

from typing import Any


def batched_answer_schema(question: Any) -> dict[str, Any] | None:
    """The JSON Schema of the answer, if `question` is the value of such an interrupt."""
    match question:
        case {"action_requests": list(), "review_configs": list(reviews)}:
            each = [_decision(r["action_name"], r["allowed_decisions"]) for r in reviews]
            count = {"minItems": len(each), "maxItems": len(each)}
            return _object(decisions={"type": "array", "prefixItems": each, **count})
    return None


def _decision(tool_name: str, allowed: list[str]) -> dict[str, Any]:
    action = _object(name={"const": tool_name}, args={"type": "object"})
    needs = {"edit": "edited_action", "respond": "message"}
    return {
        **_object(type={"enum": list(allowed)}, message={"type": "string"}, edited_action=action),
        "required": ["type"],
        "allOf": [
            {"if": _object(type={"const": decision}), "then": {"required": [key]}}
            for decision, key in needs.items()
        ],
    }


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}
