"""Read a stored thread: what it is waiting on, through any nested graphs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langgraph.types import Interrupt, PregelTask, StateSnapshot

from agentkit.hitl._types import PendingCall, PendingCalls, Turn
from agentkit.middlewares._graphs import Graph
from agentkit.middlewares._messages import latest_calls


@dataclass(frozen=True)
class Level:
    """One graph's state: the thread's own, or that of a graph which is one of its nodes."""

    graph: Graph
    snapshot: StateSnapshot

    @property
    def values(self) -> Mapping[str, Any]:
        return self.snapshot.values if isinstance(self.snapshot.values, Mapping) else {}

    @property
    def messages(self) -> list[BaseMessage]:
        return [m for m in self.values.get("messages", ()) if isinstance(m, BaseMessage)]

    @property
    def open_tasks(self) -> list[PregelTask]:
        return [task for task in self.snapshot.tasks if task.result is None]

    @property
    def namespace(self) -> str:
        return str(self.snapshot.config["configurable"].get("checkpoint_ns", ""))

    @property
    def checkpoint_id(self) -> str | None:
        return self.snapshot.config["configurable"].get("checkpoint_id")

    @cached_property
    def children(self) -> list[tuple[PregelTask, "Level"]]:
        # Until its task starts, a graph with a checkpointer of its own shows an earlier run.
        nested = [
            (task, task.state)
            for task in self.open_tasks
            if isinstance(task.state, StateSnapshot)
            and (task.interrupts or self.checkpoint_id in _parents(task.state))
        ]
        graphs: dict[str, Any] = dict(self.graph.get_subgraphs()) if nested else {}
        return [(task, Level(graphs[task.name], state)) for task, state in nested]

    def walk(self) -> Iterator["Level"]:
        """This level and those inside it, innermost first."""
        for _, child in self.children:
            yield from child.walk()
        yield self


def _parents(snapshot: StateSnapshot) -> Collection[str]:
    return (snapshot.metadata or {}).get("parents", {}).values()


@dataclass(frozen=True)
class Question:
    interrupt: Interrupt
    level: Level
    task: PregelTask

    @property
    def id(self) -> str:
        return self.interrupt.id

    @cached_property
    def call(self) -> PendingCall:
        value = self.interrupt.value
        match value:
            case {"client_tool_call": {"id": call_id, "name": str(name), "args": dict(args)}}:
                return PendingCall(
                    id=self.id, kind="client_tool", name=name, args=args, tool_call_id=call_id
                )
            case {"type": "tool_approval", "name": str(name), "args": dict(args)}:
                deadline = value.get("expires_at")
                return PendingCall(
                    id=self.id,
                    kind="approval",
                    name=name,
                    args=args,
                    tool_call_id=value.get("tool_call_id"),
                    description=value.get("description", ""),
                    allowed_decisions=_decisions_in(self.interrupt.response_schema),
                    expires_at=datetime.fromisoformat(deadline) if deadline else None,
                )
        return PendingCall(id=self.id, kind="interrupt", name=self.task.name, value=value)

    @property
    def reviewed_task(self) -> str | None:
        """The tool's task, if `ApprovalMiddleware` asked. It may be inside a sub-agent."""
        return self.interrupt.value.get("task_id") if self.call.kind == "approval" else None

    @property
    def is_own_call(self) -> bool:
        """Whether `level`'s model made the call, and not a sub-agent inside one of its tools."""
        made = ((call["id"], call["name"]) for call, _ in latest_calls(self.level.messages))
        return (self.call.tool_call_id, self.call.name) in made

    @property
    def is_expired(self) -> bool:
        return self.call.expires_at is not None and datetime.now(UTC) >= self.call.expires_at


def _decisions_in(schema: Any) -> tuple[str, ...]:
    """The decisions that LangChain's answer schema allows, in their usual order."""
    schema = schema if isinstance(schema, dict) else {}
    only = schema.get("properties", {}).get("type", {}).get("const")
    allowed = schema.get("discriminator", {}).get("mapping") or [only]
    return tuple(d for d in ("approve", "edit", "reject", "respond") if d in allowed)


def questions_of(level: Level, call_order: Sequence[str | None] = ()) -> list[Question]:
    """Every interrupt that the thread shows, in call order, at its innermost known level.

    `call_order` ranks the calls of sub-agents, whose state a snapshot does not hold.
    """

    def rank(question: Question) -> tuple[int, str]:
        call_id = question.call.tool_call_id
        return (call_order.index(call_id) if call_id in call_order else -1, question.id)

    children = {task.id: child for task, child in level.children}
    questions = []
    for task in level.open_tasks:
        shown = {i.id: Question(i, level, task) for i in task.interrupts}
        inner = questions_of(children[task.id], call_order) if task.id in children else []
        questions += [question for question in inner if shown.pop(question.id, None)]
        questions += sorted(shown.values(), key=rank)
    return questions


@dataclass(frozen=True)
class ThreadView:
    """A thread as stored, with the answers that the ledger has accepted for it."""

    top: Level
    questions: list[Question]
    accepted: Mapping[str, Any]
    """Answers to questions that still show, because a crash or an error cut their run short."""
    is_closing: bool = False
    """Whether a crash or an error cut a cancellation short."""

    @property
    def waiting(self) -> list[Question]:
        return [question for question in self.questions if question.id not in self.accepted]

    @property
    def unanswered(self) -> list[Question]:
        """The questions that can still be answered."""
        return [] if self.is_closing else self.waiting

    @property
    def pending(self) -> list[PendingCall]:
        return PendingCalls(
            question.call for question in self.unanswered if not question.is_expired
        )

    @property
    def can_go_on(self) -> bool:
        """Whether running the graph with no new answer would get anywhere."""
        if (
            self.is_closing
            or self.accepted
            or any(question.is_expired for question in self.questions)
        ):
            return True
        # With every task finished, the step's checkpoint is still to be written.
        tasks = self.top.open_tasks
        return (
            not all(task.interrupts for task in tasks) if tasks else bool(self.top.snapshot.tasks)
        )

    def turn(self) -> Turn:
        keys = self.top.graph.output_channels
        state = {key: value for key, value in self.top.values.items() if key in keys}
        said = (m for m in reversed(self.top.messages) if isinstance(m, AIMessage | HumanMessage))
        latest = next(said, None)
        text = str(latest.text) if isinstance(latest, AIMessage) else ""
        return Turn(text=text, pending=self.pending, state=state)
