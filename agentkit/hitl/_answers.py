"""Check answers against their questions before anything runs."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from agentkit.hitl._types import Answer
from agentkit.hitl._view import Question, ThreadView
from agentkit.middlewares._client_definitions import checked_json
from agentkit.middlewares._errors import InvalidAnswerError, StaleAnswerError
from agentkit.middlewares._graphs import backend_tools
from agentkit.middlewares._text import shorten
from agentkit.middlewares.client_tool import MAX_RESULT_BYTES, MAX_RESULT_DEPTH, read_client_answer

_METHODS = {
    "approval": "approve(), edit(), reject() or respond()",
    "client_tool": "result() or error()",
    "interrupt": "answer()",
}


def match_questions(view: ThreadView, answers: Sequence[Answer]) -> list[tuple[Question, Answer]]:
    if not answers or not all(isinstance(answer, Answer) for answer in answers):
        raise InvalidAnswerError(
            "resume() takes one or more answers made by pending calls, as in "
            "resume(call.approve()) or resume(*answers)."
        )
    questions = {question.id: question for question in view.unanswered}
    by_id: dict[str, Answer] = {}
    for answer in answers:
        if answer.id not in questions:
            raise StaleAnswerError(
                f"Question {shorten(repr(answer.id), 80)} is not open on this thread: it has been "
                "answered or closed, or was never asked here. pending() lists the open ones."
            )
        if by_id.setdefault(answer.id, answer) != answer:
            name = questions[answer.id].call.name
            raise InvalidAnswerError(f"The call to {name!r} got two different answers. Give one.")
    return [(questions[answer.id], answer) for answer in by_id.values()]


def resume_values(matched: Sequence[tuple[Question, Answer]]) -> dict[str, Any]:
    """What to resume each question with, or `InvalidAnswerError`."""
    values = {}
    for question, answer in matched:
        try:
            values[question.id] = _resume_value(question, answer)
        except ValueError as problem:
            raise InvalidAnswerError(
                f"Invalid answer for {question.call.name!r}: {problem}. Nothing ran, and every "
                "question is still open."
            ) from None
    return values


def _resume_value(question: Question, answer: Answer) -> Any:
    kind = question.call.kind
    if answer.kind != kind:
        raise ValueError(f"its kind is {kind!r}, so use {_METHODS[kind]}")
    if kind == "client_tool":
        # Text can be checkpointed where some JSON, such as a 100-bit integer, cannot.
        text, failed = read_client_answer(answer.value)
        return {"error" if failed else "result": text}
    if kind == "approval":
        _check_decision(question, answer.value)
    elif isinstance(schema := question.interrupt.response_schema, dict):
        _check_json(schema, answer.value)
    return answer.value


def _check_decision(question: Question, decision: Any) -> None:
    allowed = question.call.allowed_decisions
    if not isinstance(decision, dict) or decision.get("type") not in allowed:
        raise ValueError(f"the allowed decisions are {', '.join(allowed)}")
    if not isinstance(decision.get("by"), str | None):
        raise ValueError("`by` must be text")
    if not isinstance(decision.get("message", None if decision["type"] == "respond" else ""), str):
        raise ValueError("the message must be text")
    try:
        checked_json(decision, max_bytes=MAX_RESULT_BYTES, max_depth=MAX_RESULT_DEPTH)
    except ValueError as problem:
        raise ValueError(f"the decision {problem}") from None
    if decision["type"] == "edit":
        match decision.get("edited_action"):
            case {"name": question.call.name, "args": dict(args)}:
                _check_edit(question, args)
            case _:
                raise ValueError("an edit takes a dict of arguments for the same tool")


def _check_edit(question: Question, args: dict[str, Any]) -> None:
    schema = _arguments_schema(question)
    if isinstance(schema, dict):
        _check_json(schema, args)
    elif isinstance(schema, type) and issubclass(schema, BaseModel):
        if schema.model_config.get("extra") != "allow":
            aliases = (field.alias for field in schema.model_fields.values() if field.alias)
            _check_names(args, [*schema.model_fields, *aliases])
        try:
            schema.model_validate(args)
        except ValidationError as error:
            raise ValueError(explain(error)) from None
    elif schema := _schema_in_question(question):
        if "properties" in schema and not schema.get("additionalProperties"):
            _check_names(args, list(schema["properties"]))
        _check_json(schema, args)


def _check_names(args: dict[str, Any], known: list[str]) -> None:
    """Pydantic would drop a misspelled argument, and the tool would run on its default."""
    if unknown := args.keys() - known:
        raise ValueError(f"it has no argument {min(unknown)!r}; it takes {', '.join(known)}")


def _arguments_schema(question: Question) -> Any:
    if not question.is_own_call:
        return None
    name = question.call.name
    if tool := backend_tools(question.level.graph).get(name):
        shown, full = tool.tool_call_schema, tool.args_schema
        # Only the full schema has the tool's validators, but it may want injected arguments.
        fields = [set(getattr(schema, "model_fields", ())) for schema in (shown, full)]
        return full if fields[0] and fields[0] == fields[1] else shown
    declared = question.level.values.get("client_tools") or ()
    return next((d["parameters"] for d in declared if d["name"] == name), None)


def _schema_in_question(question: Question) -> dict[str, Any] | None:
    """A sub-agent's tool is out of reach, but LangChain's answer schema describes it."""
    match question.interrupt.response_schema:
        case {"$defs": {"EditedAction": {"properties": {"args": {"$ref": str(target)}}}} as parts}:
            return {**parts[target.rpartition("/")[2]], "$defs": parts}
    return None


def _check_json(schema: dict[str, Any], value: Any) -> None:
    from agentkit.middlewares._json_schema import mismatches  # jsonschema is slow to import

    if problems := mismatches(schema, value, quote_values=False):
        raise ValueError("; ".join(problems))


def explain(error: ValidationError) -> str:
    """Pydantic's complaints without the values, which may be secret."""
    return "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])
