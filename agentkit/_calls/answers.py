"""Check an answer against its question, and enter it there, for users and staff alike."""

import json
from typing import Any

from agentkit._calls.arguments import Arguments, Parameters
from agentkit._errors import AgentConfigError, InvalidAnswerError
from agentkit._json_schema import mismatches
from agentkit._ledger.record import DECISION_KEY, Question
from agentkit._ledger.store import ThreadStore
from agentkit._text import checked_json, say, to_json
from agentkit._upstream import arguments_schema_in


def read_answer(question: Question, answer: Any, store: ThreadStore) -> Any:
    """The answer as it is to be stored, or `InvalidAnswerError`. It may block."""
    try:
        answer = _READERS.get(question.kind, _read_decision)(question, answer)
        store.saver.serde.dumps_typed(answer)
    except TypeError as error:
        why = f"it cannot be stored ({error}); give plain JSON"
        raise invalid_answer(question, why, store.language) from None
    except ValueError as problem:
        raise invalid_answer(question, problem, store.language) from None
    if question.asker and answer["type"] in ("approve", "edit"):
        require_its_ledger(question, store)
    return answer


def invalid_answer(question: Question, problem: object, language: str | None) -> InvalidAnswerError:
    name = question.asked.get("client_tool_call", question.asked).get("name", "the interrupt")
    text = say("error.invalid", language, name=name, problem=problem)
    return InvalidAnswerError(text, fields=getattr(problem, "fields", ()))


def require_its_ledger(question: Question, store: ThreadStore) -> None:
    """Only the ledger that a call was asked in can tell whether it has already run."""
    culprit, database = f"The call to {question.asked['name']!r} did not run", store.database
    if database.is_stand_in:
        raise AgentConfigError(
            f"{culprit}: no ledger can be found beside {type(store.saver).__name__}, so it "
            'could run twice. Add ledger=Ledger("sqlite:///ledger.db") to ApprovalMiddleware.'
        )
    if question.asked.get("ledger") not in (None, store.ledger_id()):
        raise AgentConfigError(
            f"{culprit}: it was asked under another ledger than the one at {database.label}. Give "
            "that one to ApprovalMiddleware as ledger=. If it is lost, reject or cancel the call."
        )


def _read_result(_: Question, answer: object) -> dict[str, str]:
    """As text, which can be stored where some JSON, such as a 100-bit integer, cannot."""
    if not isinstance(answer, dict) or not answer or answer.keys() - {"result", "error"}:
        raise ValueError('answer with {"result": value} or {"error": text}, or with both keys')
    if not isinstance(answer.get("error", ""), str):
        raise ValueError("the error must be text")
    return {key: _as_text(key, value) for key, value in answer.items()}


def _as_text(name: str, value: object) -> str:
    try:
        return checked_json(value)
    except ValueError as error:
        raise ValueError(f"the {name} {error}") from None


def _read_value(question: Question, answer: Any) -> Any:
    if isinstance(answer, dict) and DECISION_KEY in answer:
        raise ValueError(f"the key {DECISION_KEY!r} is agentkit's own")
    schema = question.schema
    if isinstance(schema, dict) and (found := mismatches(schema, answer, quote_values=False)):
        raise ValueError("; ".join(found))
    return answer


def _read_decision(question: Question, answer: Any) -> dict[str, Any]:
    allowed = question.allowed_decisions
    match answer:
        case {"decisions": [only]}:  # as LangChain's tutorial writes it
            answer = only
        case {"decisions": list(many)}:
            raise ValueError(f"it takes one decision, not {len(many)}")
    if not isinstance(answer, dict) or answer.get("type") not in allowed:
        example = json.dumps({"type": allowed[0]})
        raise ValueError(f"the allowed decisions are {', '.join(allowed)}, as in {example}")
    if not isinstance(answer.get("by"), str | None):
        raise ValueError("`by` must be text")
    if not isinstance(answer.get("message", None if answer["type"] == "respond" else ""), str):
        raise ValueError('the message must be text, as in {"type": "respond", "message": "…"}')
    can_remember = question.asked.get("remember") and answer["type"] == "approve"
    if answer.get("remember") and not can_remember:
        raise ValueError("only an approval can be remembered, under a rule with `remember`")
    keys = ("type", "by", "message", "edited_action", "remember")
    text = _as_text("decision", parts := {key: answer[key] for key in keys if key in answer})
    match parts:
        case {"type": "edit", "edited_action": {"name": name, "args": dict()}} if (
            name == question.asked["name"]
        ):
            pass
        case {"type": "edit"}:
            edit = {"type": "edit", "edited_action": {"name": question.asked["name"], "args": {}}}
            raise ValueError(
                f"an edit takes a dict of arguments for the same tool: {to_json(edit)}"
            )
    return dict(json.loads(text))


_READERS: dict[str, Any] = {"client_tool": _read_result, "interrupt": _read_value}


def decided_arguments(question: Question, parameters: Parameters) -> Arguments:
    """What a decision lets run, or `InvalidArguments` if today's tool cannot take that."""
    if question.given_args is not None:
        # A JSON Schema's defaults were not always shown. Such a question runs as it was asked.
        is_older = question.given_args == question.args and "has_defaults" not in question.asked
        if is_older and parameters.is_json:
            return Arguments(parameters.check(question.args).given, question.args)
        return parameters.restore(question.given_args, question.args)
    # An edit starts from the last arguments that were validated, if any were.
    earlier = [(given, shown) for shown, given in question.earlier_args if given is not None]
    if earlier and question.edit is not None:
        arguments = parameters.edit(*earlier[-1], question.edit)
    else:
        arguments = parameters.check(question.args)
    question.edited = {"given": arguments.given, "shown": arguments.shown}
    return arguments


def arguments_schema(question: Question) -> dict[str, Any] | None:
    """The JSON Schema of an edit's arguments, from that of the question's answer."""
    schema = question.schema
    for form in schema.get("oneOf", ()) if isinstance(schema, dict) else ():
        match form:
            case {"properties": {"edited_action": {"properties": {"args": dict(args)}}}}:
                return {**args, **{key: schema[key] for key in schema.keys() & {"$defs"}}}
    return arguments_schema_in(schema)
