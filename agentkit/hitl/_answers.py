"""Check answers against their questions before anything runs."""

from collections.abc import Sequence
from typing import Any

from agentkit._calls.arguments import Parameters, check_json_arguments
from agentkit._calls.decisions import DECISION_KEY, Decision, read_decision
from agentkit._errors import InvalidAnswerError, NotAllowedError, StaleAnswerError
from agentkit._json_schema import mismatches
from agentkit._text import shorten
from agentkit._upstream import arguments_schema_in, backend_tools
from agentkit.hitl._question import Question
from agentkit.hitl._types import Answer
from agentkit.hitl._view import ThreadView
from agentkit.middlewares.client_tool import declared_tool, read_client_answer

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
        if answer.id in questions and questions[answer.id].is_for_staff:
            raise only_for_staff(questions[answer.id].call.name)
        if answer.id not in questions:
            raise StaleAnswerError(
                f"Question {shorten(repr(answer.id), 80)} is not open on this thread: it has been "
                "answered or closed, or was never asked here. pending() lists the open ones."
            )
        if by_id.setdefault(answer.id, answer) != answer:
            name = questions[answer.id].call.name
            raise InvalidAnswerError(f"The call to {name!r} got two different answers. Give one.")
    return [(questions[answer.id], answer) for answer in by_id.values()]


def only_for_staff(name: str) -> NotAllowedError:
    return NotAllowedError(f"The call to {name!r} is for staff to decide, through Inbox.decide().")


def refuse_if_with_staff(view: ThreadView) -> None:
    if waiting := [q.call.name for q in view.unanswered if q.is_for_staff]:
        raise NotAllowedError(
            f"The call to {waiting[0]!r} is waiting for staff, so the message was not sent and "
            "nothing was cancelled. Send it again after their decision."
        )


def resume_values(matched: Sequence[tuple[Question, Answer]]) -> dict[str, Any]:
    """What to resume each question with, or `InvalidAnswerError`."""
    values = {}
    for question, answer in matched:
        try:
            values[question.id] = _resume_value(question, answer)
        except ValueError as problem:
            raise InvalidAnswerError(
                f"Invalid answer for {question.call.name!r}: {problem}. Nothing ran, and every "
                "question is still open.",
                fields=getattr(problem, "fields", ()),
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
        call = question.call
        decision = read_decision(answer.value, call.name, call.allowed_decisions)
        _check_arguments(question, Decision(decision, question=question.interrupt.value))
        if not answer.value.get("remember"):
            return decision
        if not call.can_remember or decision["type"] != "approve":
            raise ValueError("only an approval can be remembered, under a rule with `remember`")
        return decision | {"remember": True}
    if isinstance(answer.value, dict) and DECISION_KEY in answer.value:
        raise ValueError(f"the key {DECISION_KEY!r} is agentkit's own")
    schema = question.interrupt.response_schema
    if isinstance(schema, dict) and (found := mismatches(schema, answer.value, quote_values=False)):
        raise ValueError("; ".join(found))
    return answer.value


def _check_arguments(question: Question, decision: Decision) -> None:
    """What this cannot see, such as a sub-agent's validators, is checked as the call goes on."""
    if decision.refused_as or (decision.kind == "approve" and not question.asker):
        return
    name, level = question.call.name, question.level
    tool = backend_tools(level.graph).get(name) or declared_tool(level.values, name)
    if tool and question.is_own_call:
        if not Parameters(tool).needs_injection:
            decision.arguments(Parameters(tool))
            return
        schema: Any = Parameters(tool).json_schema()
    else:
        schema = arguments_schema(question.interrupt.response_schema)
    if decision.kind == "edit" and schema:
        # Values that the editor left alone are the tool's own, and need not fit its input.
        check_json_arguments(schema, decision.answer["edited_action"]["args"], question.call.args)


def arguments_schema(schema: Any) -> dict[str, Any] | None:
    """The JSON Schema of an edit's arguments, from that of a question's answer."""
    for form in schema.get("oneOf", ()) if isinstance(schema, dict) else ():
        match form:
            case {"properties": {"edited_action": {"properties": {"args": dict(args)}}}}:
                return {**args, **{key: schema[key] for key in schema.keys() & {"$defs"}}}
    return arguments_schema_in(schema)
