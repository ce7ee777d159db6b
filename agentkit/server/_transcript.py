"""A stored thread in AG-UI's terms: its calls, their ids, and whose turn each one is."""

from collections.abc import Collection, Sequence

from langchain_core.messages import AIMessage, BaseMessage, ToolCall

from agentkit._messages import every_call
from agentkit.hitl import PendingCall, Question, ThreadView


class CallIds:
    """AG-UI needs tool call ids that are unique in the thread, which providers do not promise."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def claim(self, provided: str | None, message_id: str | None, position: int) -> str:
        call_id = provided if provided and provided not in self._taken else None
        self._taken.add(call_id := call_id or f"{message_id}-{position}")
        return call_id


class Transcript:
    def __init__(
        self, view: ThreadView, summarized: Sequence[BaseMessage], declared: Collection[str]
    ) -> None:
        self.view = view
        # A workflow holds its agent's latest messages only once the agent has finished.
        levels = list(view.top.walk())[::-1]
        messages = [*summarized, *(message for level in levels for message in level.messages)]
        self.stored = list({message.id or id(message): message for message in messages}.values())
        self.ids = CallIds()
        self._wire_ids = {
            id(call): self.ids.claim(call["id"], message.id, position)
            for message in self.stored
            if isinstance(message, AIMessage)
            for position, call in enumerate(message.tool_calls)
        }
        pairs = every_call(self.stored)
        self.open_calls = [(self.id_of(call), call) for call, result in pairs if not result]
        self.results = {self.id_of(call): result for call, result in pairs if result}
        self.browser_tools = {
            *declared,
            *(tool["name"] for level in levels for tool in level.values.get("client_tools") or ()),
        }
        self.call_id_of = self._match_questions()
        self.questions = [q for q in view.unanswered if not q.is_for_staff]
        self.interrupts = [q for q in self.questions if not self.is_browser_call(q)]
        self.browser_calls = {
            self.call_id_of[q.id]: q for q in self.questions if self.is_browser_call(q)
        }
        """Those that have passed validation, policy and approval."""
        self.with_staff = [
            self.call_id_of[q.id]
            for q in view.unanswered
            if q.is_for_staff and q.id in self.call_id_of
        ]

    def id_of(self, call: ToolCall) -> str:
        return self._wire_ids[id(call)]

    def is_browser_call(self, question: Question) -> bool:
        """Answered by a tool message. Every other question is an AG-UI interrupt."""
        return question.call.kind == "client_tool" and question.id in self.call_id_of

    def _match_questions(self) -> dict[str, str]:
        """The wire id of each open question's call. A sub-agent's calls have none."""
        free, matched = dict(self.open_calls), {}
        for question in (q for q in self.view.unanswered if q.is_own_call):
            asked = question.call
            same = [k for k, c in free.items() if _same(c, asked.tool_call_id, asked.name)]
            if same:
                matched[asked.id] = next((k for k in same if _fits(free[k], asked)), same[0])
                del free[matched[asked.id]]
        return matched


def _fits(call: ToolCall, asked: PendingCall) -> bool:
    """A question also shows the tool's defaults."""
    return all(asked.args.get(name) == value for name, value in call["args"].items())


def _same(call: ToolCall, call_id: str | None, name: str) -> bool:
    return (call["id"], call["name"]) == (call_id, name)
