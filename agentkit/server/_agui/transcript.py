"""A stored thread in AG-UI's terms: its calls, their ids, and whose turn each one is."""

from dataclasses import dataclass
from typing import Any

import ag_ui.core as ui
from langchain_core.messages import AIMessage, BaseMessage, ToolCall

from agentkit._messages import every_call
from agentkit._steps import Steps, Wait, blocking
from agentkit._upstream import is_a_summary
from agentkit.hitl import PendingCall
from agentkit.hitl._thread import thread_config
from agentkit.hitl._view import GraphState, Pause, ThreadView
from agentkit.server._exposure import Exposure

HANDOVER = "-handover-"


def reasoning_id(message_id: str) -> str:
    return f"{message_id}-reasoning"


def stand_in(call_id: str, text: str, metadata: dict[str, str] | None = None) -> ui.ToolMessage:
    """Without a result, a client would take the call for one that it has to answer."""
    key = f"{call_id}-not-run"
    return ui.ToolMessage(id=key, tool_call_id=call_id, content=text, metadata=metadata)


@dataclass
class Transcript:
    view: ThreadView
    stored: list[BaseMessage]
    request: ui.RunAgentInput
    exposure: Exposure

    def __post_init__(self) -> None:
        view, request = self.view, self.request
        self.is_library = request.protocol_version is not None
        """`@ag-ui/client` states its version, and CopilotKit and assistant-ui are built on it.

        They forget an interrupt on `RUN_ERROR`, and start no run that leaves one unanswered.
        """
        self._taken: set[str] = set()
        self._wire_ids = {
            id(call): self.claim_id(call["id"], message.id, position)
            for message in self.stored
            if isinstance(message, AIMessage)
            for position, call in enumerate(message.tool_calls)
        }
        pairs = every_call(self.stored)
        self.open_calls = [(self.id_of(call), call) for call, result in pairs if not result]
        self.results = {self.id_of(call): result for call, result in pairs if result}
        stored_tools = (t for g in view.top.walk() for t in g.values.get("client_tools") or ())
        self.browser_tools = {t["name"] for t in stored_tools}
        self.browser_tools.update(tool.name for tool in request.tools or ())
        self.call_id_of = self._match_questions()
        self.interrupts: list[Pause] = []
        self.browser_calls: dict[str, Pause] = {}
        """Those that have passed validation, policy and approval. A tool message answers each."""
        self.with_staff: list[str] = []
        for pause in view.unanswered:
            call_id = self.call_id_of.get(pause.id)
            if pause.question.is_for_staff:
                self.with_staff += [call_id] if call_id else []
            elif call_id and pause.call.kind == "client_tool":
                self.browser_calls[call_id] = pause
            else:
                self.interrupts.append(pause)

    def claim_id(self, provided: str | None, message_id: str | None, position: int) -> str:
        """AG-UI needs call ids that are unique in the thread, which providers do not promise."""
        call_id = provided if provided and provided not in self._taken else None
        self._taken.add(call_id := call_id or f"{message_id}-{position}")
        return call_id

    def id_of(self, call: ToolCall) -> str:
        return self._wire_ids[id(call)]

    def _match_questions(self) -> dict[str, str]:
        """The wire id of each open question's call. A sub-agent's calls have none."""
        free, matched = dict(self.open_calls), {}
        for pause in (q for q in self.view.unanswered if q.is_own_call):
            asked = pause.call
            wanted = asked.tool_call_id, asked.name
            if same := [k for k, call in free.items() if (call["id"], call["name"]) == wanted]:
                matched[asked.id] = next((k for k in same if _fits(free[k], asked)), same[0])
                del free[matched[asked.id]]
        return matched


def _fits(call: ToolCall, asked: PendingCall) -> bool:
    """A question also shows the tool's defaults."""
    return all(asked.args.get(name) == value for name, value in call["args"].items())


# The messages that summaries have replaced, which the user should still be able to read.


_PAGE = 16


def summarized_messages(view: ThreadView) -> Steps[list[BaseMessage]]:
    """Oldest first, for the holder of the thread. Each summary's are looked for only once."""
    earlier: list[BaseMessage] = []
    if (summary := _summary_in(view.top.messages)) is None:
        return earlier
    kept = yield blocking(view.store.notes, "summary")
    state, seen = view.top, set()
    while summary and summary not in seen:
        seen.add(summary)
        if (replaced := kept.get(summary)) is None:
            replaced, state = yield from _replaced_by(summary, state)
            yield blocking(view.store.keep_note, "summary", summary, replaced)
        earlier[:0] = replaced
        summary = _summary_in(replaced)
    return earlier


def _summary_in(messages: list[BaseMessage]) -> str | None:
    return next((message.id for message in messages if is_a_summary(message)), None)


def _replaced_by(summary: str, state: GraphState) -> Steps[tuple[list[BaseMessage], GraphState]]:
    """Goes back from `state` to the last checkpoint before the summary, and returns that too."""
    while page := (yield _page_before(state)):
        for older in (GraphState(state.graph, snapshot) for snapshot in page):
            remaining = {message.id for message in state.messages}
            if summary in remaining and all(m.id != summary for m in older.messages):
                return [m for m in older.messages if m.id not in remaining], older
            state = older
    return [], state  # the history has been pruned


def _page_before(state: GraphState) -> Wait:
    graph, before = state.graph, state.snapshot.config
    config = thread_config(before["configurable"]["thread_id"], checkpoint_ns="")

    async def aread() -> list[Any]:
        return [each async for each in graph.aget_state_history(config, before=before, limit=_PAGE)]

    return Wait(lambda: list(graph.get_state_history(config, before=before, limit=_PAGE)), aread)
