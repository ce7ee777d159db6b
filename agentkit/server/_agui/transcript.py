"""A stored thread in AG-UI's terms: its calls, their ids, and whose turn each one is."""

from dataclasses import dataclass

import ag_ui.core as ui
from langchain_core.messages import AIMessage, BaseMessage, ToolCall

from agentkit._messages import every_call
from agentkit.hitl import PendingCall
from agentkit.hitl._view import Pause, ThreadView
from agentkit.server._exposure import Exposure

HANDOVER = "-handover-"


def reasoning_id(message_id: str) -> str:
    return f"{message_id}-reasoning"


def stand_in_id(call_id: str) -> str:
    return f"{call_id}-not-run"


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
