"""Put one question to a person."""

from datetime import datetime, timedelta
from functools import partial
from typing import Annotated, Any

from langchain.agents.middleware import ToolCallRequest
from langgraph.runtime import get_runtime
from langgraph.types import Interrupt, interrupt
from pydantic import AfterValidator, WithJsonSchema

from ..._calls.arguments import Arguments, Parameters
from ..._calls.call import IN_REVIEW, Call
from ..._calls.decisions import Decision, read_decision
from ..._calls.run import Run
from ..._clock import move_clock, timestamp
from ..._messages import ToolResult
from ..._steps import Steps, Wait
from ..._upstream import default_description, interrupt_id, pause, replayed_answers, scheduled_at
from ._rules import DECISIONS, ApprovalRule

_SENT = (
    "This call was sent to staff for review. It has not run. Tell the user so, and do not call it "
    "again: its result will come in a later turn."
)
_REVIEWED = "Staff have reviewed this same call already, so it was not sent or run a second time."


def deadline(rule: ApprovalRule, call: Call) -> datetime | None:
    if "expires_after" not in rule:
        return None
    moved = move_clock() if call.run else timedelta()
    return scheduled_at(call.task) + moved + rule["expires_after"]


def question_on(
    call: Call,
    request: ToolCallRequest,
    rule: ApprovalRule,
    asker: str,
    parameters: Parameters,
    arguments: Arguments,
) -> dict[str, Any]:
    """The interrupt's value. It holds all that the answer depends on, as it stands today."""
    name, args, expires_at = request.tool_call["name"], arguments.shown, deadline(rule, call)
    description = rule.get("description", default_description(name, args))
    if callable(description):
        shown = {**request.tool_call, "args": arguments.for_rules()}
        description = description(shown, request.state, get_runtime())
    return {
        "type": "tool_approval",
        "tool_call_id": request.tool_call["id"],
        "name": name,
        "args": args,
        # With the tool still to be put in by a wrapper further in, nothing is validated yet.
        **({"given_args": arguments.given} if parameters.tool else {}),
        "description": description,
        "allowed_decisions": [
            d for d in DECISIONS if d in rule.get("allowed_decisions", DECISIONS)
        ],
        "task_id": call.task.task_id,
        "middleware": asker,
        "expires_at": expires_at.isoformat() if expires_at else None,
        **({"remember": True} if rule.get("remember") else {}),
    }


def detach(
    call: Call, run: Run, question: dict[str, Any], parameters: Parameters
) -> Steps[ToolResult]:
    """Leave it with staff, and tell the model so."""
    question_id = interrupt_id(call.task, call.history.answers)
    schema = _answer_schema(question, parameters)
    is_over = yield Wait(partial(run.detach, call, question_id, question, schema))
    return call.for_the_model(call.close(IN_REVIEW, _REVIEWED if is_over else _SENT, failed=False))


def ask(call: Call, question: dict[str, Any], parameters: Parameters) -> None:
    """Pause. A `Conversation` brings the decision back in the call's history, not through here."""
    schema = _answer_schema(question, parameters)
    if call.run and ("reviewers" in question or not _is_answered_by_position()):
        question_id = interrupt_id(call.task, call.history.answers)
        pause([Interrupt(question, question_id, response_schema=schema)])
    # LangGraph leaves the question open when an answer fails this validation.
    read = AfterValidator(partial(_checked, question, parameters))
    answer_type: Any = Annotated[Any, read, WithJsonSchema(schema)]
    decision: Decision = interrupt(question, response_schema=answer_type)
    unplaced = [n for n, d in enumerate(call.decisions) if not d.question]
    if unplaced:
        call.decisions[unplaced[0]] = decision
    else:
        call.decisions.insert(len(call.honoured), decision)


def _is_answered_by_position() -> bool:
    """As a plain `Command(resume=...)` answers, and as format 1 stored every decision."""
    match replayed_answers()[1]:
        case [{"type": "approve" | "edit" | "reject" | "respond"} as answer, *_]:
            stored = Decision.stored_in(answer)
            return stored is None or stored.question is None
    return False


def _checked(question: dict[str, Any], parameters: Parameters, answer: object) -> Decision:
    given = read_decision(answer, question["name"], question["allowed_decisions"])
    stored = Decision.stored_in(answer)
    time = stored.time if stored else timestamp()
    decision = Decision(given, time, question)
    if decision.kind == "edit":
        decision.arguments(parameters)
    return decision


def _answer_schema(question: dict[str, Any], parameters: Parameters) -> dict[str, Any]:
    text, args = {"type": "string"}, dict(parameters.json_schema())
    definitions = args.pop("$defs", {})
    edit = _object({"name": {"const": question["name"]}, "args": args})
    needs = {"edit": {"edited_action": edit}, "respond": {"message": text}}
    forms = [
        _object({"type": {"const": kind}, **needs.get(kind, {})}, message=text, by=text)
        for kind in question["allowed_decisions"]
    ]
    return {"oneOf": forms, **({"$defs": definitions} if definitions else {})}


def _object(required: dict[str, Any], **optional: Any) -> dict[str, Any]:
    return {"type": "object", "properties": optional | required, "required": list(required)}
