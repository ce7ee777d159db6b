"""Pick out what a request adds to the stored thread. The rest of its history is ignored."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import ag_ui.core as ui
from langchain_core.messages import AIMessage, HumanMessage

from agentkit._errors import AgentKitError, InvalidAnswerError
from agentkit._json_schema import mismatches
from agentkit._text import shorten
from agentkit.hitl import Answer, Question
from agentkit.server._attachments import users_message
from agentkit.server._batched_approval import batched_answer_schema
from agentkit.server._snapshot import reply_id
from agentkit.server._transcript import Transcript


class InterruptOpenError(AgentKitError):
    pass


@dataclass
class Additions:
    messages: list[HumanMessage] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    abandons: bool = False
    rewinds: bool = False
    warnings: list[str] = field(default_factory=list)


def read_additions(
    run: ui.RunAgentInput,
    transcript: Transcript,
    reviewer: str,
    received: Callable[[Collection[str]], set[str]],
    media: Collection[str],
) -> Additions:
    added = Additions()
    uncovered = _read_resume(added, run.resume or [], transcript, reviewer)
    _read_results(added, run.messages, transcript)
    _read_messages(added, run.messages, transcript, received, media)
    if uncovered and added.messages:
        raise InterruptOpenError(
            f"Interrupt {uncovered[0].id} is still open. Resolve or cancel it in `resume`, then "
            "send the message again; a request with no new message lists what is open."
        )
    # Abandoning ends the whole turn, which must not take an unanswered interrupt with it.
    added.abandons = added.abandons and not uncovered
    return added


def _read_resume(
    added: Additions, entries: list[ui.ResumeEntry], transcript: Transcript, reviewer: str
) -> list[Question]:
    """Returns the open interrupts that have no entry."""
    asked = {q.id: q for q in transcript.questions if not transcript.is_browser_call(q)}
    statuses: dict[str, str] = {}
    for entry in entries:
        question = asked.get(entry.interrupt_id)
        if question and statuses.setdefault(question.id, entry.status) != entry.status:
            raise InvalidAnswerError(f"Interrupt {question.id} is both resolved and cancelled.")
        if question and entry.status == "cancelled":
            added.abandons = True
        elif question and not question.is_expired:
            added.answers.append(_answer(question, entry.payload, reviewer))
        else:
            name = shorten(repr(entry.interrupt_id), 80)
            added.warnings.append(f"Interrupt {name} is not open, so its answer was skipped.")
    return [q for q in asked.values() if q.id not in statuses and not q.is_expired]


def _answer(question: Question, payload: Any, reviewer: str) -> Answer:
    call = question.call
    if (schema := batched_answer_schema(call.value)) and (problems := mismatches(schema, payload)):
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
    # A page may send back the call as it was streamed, without the tool's defaults.
    proposed = question.interrupt.value.get("given_args", call.args)
    is_same = edited in (call.args, proposed) and call.args | edited == call.args
    if edited is None or (is_same and "approve" in call.allowed_decisions):
        return call.approve(by=reviewer, remember=payload.get("remember") is True)
    return call.edit(edited, by=reviewer)


def _read_results(added: Additions, messages: list[Any], transcript: Transcript) -> None:
    browser_calls = filter(transcript.is_browser_call, transcript.questions)
    waiting = {transcript.call_id_of[question.id]: question.call for question in browser_calls}
    replies = {message.id for message in transcript.stored if isinstance(message, AIMessage)}
    # An old request may answer an earlier call that had the same id, since summarized away.
    forgotten: set[str] = set()
    for message in messages:
        if isinstance(message, ui.AssistantMessage):
            ids = {call.id for call in message.tool_calls or ()}
            if reply_id(message.id) in replies:
                forgotten -= ids
            else:
                forgotten |= ids
        elif (
            isinstance(message, ui.ToolMessage)
            and message.tool_call_id in waiting
            and message.tool_call_id not in forgotten
        ):
            call = waiting.pop(message.tool_call_id)
            text = _text_of(message.content, added)
            failed = message.error is not None
            added.answers.append(call.error(message.error or text) if failed else call.result(text))


def _read_messages(
    added: Additions,
    messages: list[Any],
    transcript: Transcript,
    received: Callable[[Collection[str]], set[str]],
    media: Collection[str],
) -> None:
    known = {message.id for message in transcript.stored}
    start = max((n + 1 for n, message in enumerate(messages) if message.id in known), default=0)
    unknown = {m.id: m for m in messages[start:] if isinstance(m, ui.UserMessage)}
    repeated = received(unknown.keys()) if unknown else set()
    for message in (m for m in unknown.values() if m.id not in repeated):
        if not media:
            _text_of(message.content, added)  # for its warning
        if said := users_message(message, media):
            added.messages.append(said)


def _text_of(content: Any, added: Additions) -> str:
    if isinstance(content, str):
        return content
    if dropped := sorted({part.type for part in content} - {"text"}):
        added.warnings.append(f"Only text is passed on; dropped: {', '.join(dropped)}.")
    return "".join(part.text for part in content if part.type == "text")
