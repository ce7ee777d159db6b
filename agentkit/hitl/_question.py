"""One open question of a thread, and the graph level that asks it."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any, Self

from langchain_core.messages import BaseMessage
from langgraph.types import Interrupt, PregelTask, StateSnapshot

from agentkit._clock import now
from agentkit._messages import latest_calls
from agentkit._text import plain
from agentkit._upstream import Graph, decisions_in
from agentkit.hitl._types import PendingCall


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
    id: str
    is_on_record: bool = False

    def told_from(self, recorded: Any) -> Self:
        """This question, given the value that the ledger has under its id."""
        if (subject := subject_of(self.interrupt.value)) == subject_of(recorded):
            return replace(self, is_on_record=True)
        return replace(self, id=hashlib.sha256(f"{self.id}{subject}".encode()).hexdigest()[:32])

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
                    allowed_decisions=tuple(
                        value.get("allowed_decisions")
                        or decisions_in(self.interrupt.response_schema)
                    ),
                    expires_at=datetime.fromisoformat(deadline) if deadline else None,
                    reviewers=tuple(value.get("reviewers", ())),
                    can_remember=bool(value.get("remember")),
                )
        return PendingCall(id=self.id, kind="interrupt", name=self.task.name, value=value)

    @property
    def asker(self) -> str | None:
        """The name of the `ApprovalMiddleware` that asked, if one did."""
        return self.interrupt.value.get("middleware") if self.call.kind == "approval" else None

    @property
    def is_own_call(self) -> bool:
        """Whether `level`'s model made the call, and not a sub-agent inside one of its tools."""
        made = ((call["id"], call["name"]) for call, _ in latest_calls(self.level.messages))
        return (self.call.tool_call_id, self.call.name) in made

    @property
    def is_expired(self) -> bool:
        """For staff it is the ledger that says so, as one of them may be deciding right now."""
        return self.is_overdue and not self.is_for_staff

    @property
    def is_overdue(self) -> bool:
        return self.call.expires_at is not None and now() >= self.call.expires_at

    @property
    def follows_an_approval(self) -> bool:
        """Whether it hands the browser a call that has been approved."""
        return self.call.kind == "client_tool" and "question_id" in self.interrupt.value

    @property
    def is_for_staff(self) -> bool:
        return bool(self.call.reviewers)


def own_id(interrupt: Interrupt) -> str:
    value = interrupt.value
    is_ours = isinstance(value, dict) and "client_tool_call" in value
    return str(value.get("question_id", interrupt.id)) if is_ours else interrupt.id


def subject_of(value: Any) -> str:
    """What tells apart two questions of one task that LangGraph has given the same id."""
    match value:
        case {"type": "tool_approval", "name": name, "args": args}:
            return json.dumps([value.get("middleware"), name, plain(args)], sort_keys=True)
        case {"client_tool_call": _}:
            return "client tool"
    return "interrupt"
