"""Read a run request, and pick out what it adds to the stored thread. The rest is ignored."""

from typing import Any

import ag_ui.core as ui
from fastapi import HTTPException
from langchain_core.messages import AIMessage, HumanMessage

from agentkit._errors import AgentConfigError, AgentKitError, InvalidAnswerError
from agentkit._json_schema import mismatches
from agentkit._ledger import sql
from agentkit._messages import users_messages
from agentkit._text import say, shorten
from agentkit._upstream import Graph
from agentkit.hitl import Answer
from agentkit.hitl._conversation import checked_client_tools
from agentkit.hitl._view import ThreadView
from agentkit.middlewares.client_tool import Definition
from agentkit.server._agui.attachments import large_attachments, text_in, users_message
from agentkit.server._agui.interrupts import answer_to
from agentkit.server._agui.transcript import HANDOVER, Transcript
from agentkit.server._http import MAX_BODY_BYTES, load_json, validated

MAX_BYTES_WITH_MEDIA = 256 * 1024 * 1024
MAX_MESSAGES = 10_000
MAX_PARTS = 20_000
MAX_ID_CHARACTERS = 200


class RefusedError(AgentKitError):
    """The request does not fit the thread. `code` is that of its `RUN_ERROR`."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


def parse(
    body: bytes, agent: Graph, state_schema: dict[str, Any]
) -> tuple[ui.RunAgentInput, list[Definition]]:
    """Refuses quickly what is malformed or too large. Of `state`, keeps the schema's keys."""
    given = load_json(body)
    _check_counts(given)
    run = validated(ui.RunAgentInput, given, "Invalid RunAgentInput: ")
    parts = (part for message in run.messages for part in _listed(vars(message), "content"))
    if len(body) - sum(len(p.source.value) for p in parts if p.type != "text") > MAX_BODY_BYTES:
        raise HTTPException(413, f"The limit is {MAX_BODY_BYTES:,} bytes, besides attachments.")
    sent = run.state if isinstance(run.state, dict) else {}
    run.state = {key: sent[key] for key in state_schema["properties"] if key in sent}
    if any(isinstance(value, dict) and "__overwrite__" in value for value in run.state.values()):
        raise HTTPException(422, "Invalid state: a page cannot go past a key's reducer.")
    if run.state and (problems := mismatches(state_schema, run.state)):
        raise HTTPException(422, shorten(f"Invalid state: {'; '.join(problems)}.", 500))
    check_ids("threadId", run.thread_id)
    check_ids("runId", run.run_id)
    check_ids("A user message's id", *(m.id for m in run.messages if isinstance(m, ui.UserMessage)))
    try:
        return run, checked_client_tools(agent, [dict(tool) for tool in run.tools or ()])
    except AgentConfigError as error:
        raise HTTPException(422, str(error)) from None


def _check_counts(given: Any) -> None:
    """Each of these becomes a model, or several errors, in one call that holds the GIL."""
    messages = _listed(given, "messages")
    if max(len(messages), len(_listed(given, "resume"))) > MAX_MESSAGES:
        raise HTTPException(413, f"The limit is {MAX_MESSAGES:,} messages or resume entries.")
    parts = [_listed(m, key) for m in messages for key in ("content", "toolCalls", "tool_calls")]
    if sum(map(len, [*parts, _listed(given, "context"), _listed(given, "tools")])) > MAX_PARTS:
        counted = "content parts, tool calls, tools and context entries together"
        text = f"The limit is {MAX_PARTS:,} {counted}. The history may be left out."
        raise HTTPException(413, text)


def _listed(holder: Any, key: str) -> list[Any]:
    found = holder.get(key) if isinstance(holder, dict) else None
    return found if isinstance(found, list) else []


def check_ids(name: str, *ids: str) -> None:
    if not all(0 < len(each) <= MAX_ID_CHARACTERS and each.isprintable() for each in ids):
        raise HTTPException(422, f"{name} must be 1 to {MAX_ID_CHARACTERS} printable characters.")


class Additions:
    """What is new in a request. Reading it may block, for the receipts."""

    def __init__(self, transcript: Transcript) -> None:
        self._run, self._transcript = transcript.request, transcript
        self._language = transcript.exposure.language
        self.messages: list[HumanMessage] = []
        self.answers: list[Answer] = []
        self.warnings: list[str] = []
        self.abandons = self.rewinds = False
        may_rewind = transcript.exposure.allows_rewind and _is_a_new_run(self._run, transcript.view)
        if may_rewind and (again := _message_to_redo(self._run, transcript.view)):
            self.messages, self.rewinds = [again], True
            return
        uncovered = self._read_resume()
        self._read_results()
        self._read_messages()
        if uncovered and self.messages:
            text = say("route.interrupt_open", self._language, id=uncovered[0])
            raise RefusedError(text, "interrupt_open")
        # Abandoning ends the whole turn, which must not take an unanswered interrupt with it.
        self.abandons = self.abandons and not uncovered

    def _read_resume(self) -> list[str]:
        """Returns the open interrupts that have no entry."""
        asked = {question.id: question for question in self._transcript.interrupts}
        statuses: dict[str, str] = {}
        for entry in self._run.resume or ():
            question = asked.get(entry.interrupt_id)
            if question and statuses.setdefault(question.id, entry.status) != entry.status:
                raise InvalidAnswerError(f"Interrupt {question.id} is both resolved and cancelled.")
            if question and entry.status == "cancelled":
                self.abandons = True
            elif question:
                self.answers.append(answer_to(question, entry.payload, self._transcript))
            else:
                name = shorten(repr(entry.interrupt_id), 80)
                self.warnings.append(say("route.skipped", self._language, id=name))
        return [each for each in asked if each not in statuses]

    def _read_results(self) -> None:
        waiting = dict(self._transcript.browser_calls)
        replies = {m.id for m in self._transcript.stored if isinstance(m, AIMessage)}
        # An old request may answer an earlier call that had the same id, since summarized away.
        forgotten: set[str] = set()
        for message in self._run.messages:
            if isinstance(message, ui.AssistantMessage):
                ids = {call.id for call in message.tool_calls or ()}
                if message.id.partition(HANDOVER)[0] in replies:
                    forgotten -= ids
                else:
                    forgotten |= ids
            elif isinstance(message, ui.ToolMessage):
                call_id = message.tool_call_id
                if call_id in waiting and call_id not in forgotten:
                    self._warn_of_media(message)
                    pause = waiting.pop(call_id)
                    self.answers.append(Answer(pause.id, "client_tool", _outcome_in(message)))

    def _read_messages(self) -> None:
        sent, known = self._run.messages, {message.id for message in self._transcript.stored}
        start = max((n + 1 for n, message in enumerate(sent) if message.id in known), default=0)
        unknown = {m.id: m for m in sent[start:] if isinstance(m, ui.UserMessage)}
        view, accepted = self._transcript.view, self._transcript.exposure.accepted_media

        repeated = view.store.received(unknown, view.top.checkpoint_id or "")
        for message in (m for m in unknown.values() if m.id not in repeated):
            if not accepted:
                self._warn_of_media(message)
            if said := users_message(message, accepted, self._language):
                self.messages.append(said)

    def _warn_of_media(self, message: ui.UserMessage | ui.ToolMessage) -> None:
        parts = () if isinstance(message.content, str) else message.content
        if dropped := sorted({part.type for part in parts} - {"text"}):
            self.warnings.append(say("route.dropped", self._language, kinds=", ".join(dropped)))


def _outcome_in(message: ui.ToolMessage) -> dict[str, str]:
    """A tool that failed may have a partial result. Some pages only repeat the error there."""
    text, error = text_in(message), message.error
    if error is None:
        return {"result": text}
    is_partial = error and text not in ("", error, f"Error: {error}")
    return {"error": error, "result": text} if is_partial else {"error": error or text}


def _is_a_new_run(run: ui.RunAgentInput, view: ThreadView) -> bool:
    keys = [f"\t{run.run_id}"]  # no message's id holds a tab
    if is_new := not view.store.received(keys, ""):
        view.store.receive(keys)
    return is_new


def _went_to_staff(message: HumanMessage, view: ThreadView) -> bool:
    """A second send looks just like a regenerate, and must not undo what staff have done."""
    view.store.read(sql.READ_ALL)
    return bool(view.store.matching(lambda record: record.turn == message.id and record.for_staff))


def _message_to_redo(run: ui.RunAgentInput, view: ThreadView) -> HumanMessage | None:
    """The message to send again, if the history says that the user regenerated or edited it."""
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
        # An earlier message is a stale tab's.
        return stored if stored is said[-1] and not _went_to_staff(stored, view) else None
    if isinstance(stored.content, str):
        return HumanMessage(text, id=stored.id)
    attached = [b for b in stored.content if isinstance(b, dict) and "text" not in b]
    return HumanMessage([{"type": "text", "text": text}, *attached], id=stored.id)
