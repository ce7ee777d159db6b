"""Where a stored thread stands: what it is waiting on, through any nested graphs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, is_dataclass
from functools import cached_property
from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall
from langchain_core.utils.pydantic import is_basemodel_subclass
from langgraph.types import PregelTask, StateSnapshot

from agentkit._calls.answers import arguments_schema, decided_arguments
from agentkit._calls.arguments import Arguments, InvalidArguments, Parameters, check_json_arguments
from agentkit._calls.call import Origin
from agentkit._ledger.record import CallRecord, Question
from agentkit._ledger.store import ThreadStore
from agentkit._messages import latest_calls
from agentkit._upstream import Graph, backend_tools, calls_up_to, injected_values, layers_in
from agentkit.hitl._types import PendingCall, PendingCalls, Turn
from agentkit.middlewares.approval import seats_today
from agentkit.middlewares.client_tool import declared_tool

# In the metadata of the checkpoints that a cancellation writes.
CLOSING_KEY = "agentkit_closing"


@dataclass(frozen=True)
class GraphState:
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
    def children(self) -> list[tuple[PregelTask, "GraphState"]]:
        # Until its task starts, a graph with a checkpointer of its own shows an earlier run.
        found = ((t, t.state) for t in self.open_tasks if isinstance(t.state, StateSnapshot))
        nested = [(t, s) for t, s in found if t.interrupts or self.checkpoint_id in _parents(s)]
        graphs: dict[str, Any] = dict(self.graph.get_subgraphs()) if nested else {}
        return [(task, GraphState(graphs[task.name], state)) for task, state in nested]

    def walk(self) -> Iterator["GraphState"]:
        """This level and those inside it, innermost first."""
        for _, child in self.children:
            yield from child.walk()
        yield self


def _parents(snapshot: StateSnapshot) -> Collection[str]:
    return (snapshot.metadata or {}).get("parents", {}).values()


def approval_of(question: Question) -> PendingCall:
    asked = question.asked
    return PendingCall(
        id=question.id,
        kind="approval",
        name=asked["name"],
        args=deepcopy(asked["args"]),
        tool_call_id=asked.get("tool_call_id"),
        description=asked.get("description", ""),
        allowed_decisions=question.allowed_decisions,
        expires_at=question.expires_at,
        reviewers=tuple(question.seats),
        can_remember=bool(asked.get("remember")),
    )


@dataclass(frozen=True)
class Pause:
    """A question that the thread shows. It has its answer if the run was then cut short."""

    question: Question
    record: CallRecord
    state: GraphState
    """The innermost graph that is known to ask it."""
    task: PregelTask

    @property
    def id(self) -> str:
        return self.question.id

    @cached_property
    def call(self) -> PendingCall:
        question, asked = self.question, self.question.asked
        if question.kind == "interrupt":
            value = next(i.value for i in self.task.interrupts if i.id == question.interrupt_id)
            return PendingCall(id=self.id, kind="interrupt", name=self.task.name, value=value)
        if question.kind == "client_tool":
            call_id, name, args = map(asked["client_tool_call"].get, ("id", "name", "args"))
            details = {"name": name, "args": args, "tool_call_id": call_id}
            return PendingCall(id=self.id, kind="client_tool", **details)
        return approval_of(question)

    @property
    def is_own_call(self) -> bool:
        """Whether `state`'s model made the call, and not a sub-agent inside one of its tools."""
        made = ((call["id"], call["name"]) for call, _ in latest_calls(self.state.messages))
        return (self.call.tool_call_id, self.call.name) in made

    @property
    def follows_an_approval(self) -> bool:
        """Whether it hands the browser a call that has been approved."""
        is_approved = any(each.asker for each in self.record.questions)
        is_format_2 = "question_id" in self.question.asked
        return self.question.kind == "client_tool" and (is_approved or is_format_2)


@dataclass(frozen=True)
class ThreadView:
    """One reading of the checkpoints, seen with the store's records as they are now."""

    top: GraphState
    store: ThreadStore
    sends: Mapping[str, Sequence[Any]]
    """The tasks that each checkpoint has scheduled, by its id."""
    call_order: list[str | None] = field(default_factory=list)
    """Ranks the calls of sub-agents, whose state a snapshot does not hold."""

    @property
    def is_idle(self) -> bool:
        return not self.top.snapshot.tasks

    @property
    def is_closing(self) -> bool:
        """Whether a crash or an error cut a cancellation short."""
        row, is_marked = self.store.row, CLOSING_KEY in (self.top.snapshot.metadata or {})
        is_outdated = row.intent == "cancel" and row.intent_target != self.top.checkpoint_id
        return not self.is_idle and bool(is_marked or (row.intent and not is_outdated))

    @cached_property
    def open_calls(self) -> dict[str, tuple[Origin, GraphState]]:
        """Those of the unfinished tasks, by task id."""
        found = {}
        for state in self.top.walk():
            sends = self.sends.get(str(state.checkpoint_id), ())
            for task in (task for task in state.open_tasks if isinstance(task.path[1], int)):
                if calls := calls_up_to(sends, int(task.path[1])):  # type: ignore[arg-type]
                    found[task.id] = Origin.of(self.store.thread_id, state.messages, calls), state
        return found

    def record_of(self, task: PregelTask) -> CallRecord | None:
        origin, _ = self.open_calls.get(task.id, (None, None))
        return origin.find(self.store, task.id) if origin else None

    def unread_keys(self, task: PregelTask) -> list[str]:
        """Where the records of a task and its questions may lie, if they have not all been read."""
        record, shown = self.record_of(task), list(map(Question.shown_by, task.interrupts))
        if record and record.place and all(record.question(each.id) for each in shown):
            return []
        keys = [key for q in shown for key in (q.id, q.other_id, q.asked.get("attempt_key", q.id))]
        if task.id in self.open_calls:
            origin = self.open_calls[task.id][0]
            keys += [origin.key, origin.place, str(origin.delivered_key)]
        return keys

    @property
    def pauses(self) -> list[Pause]:
        """In the model's call order."""
        return self._pauses_in(self.top)

    def _pauses_in(self, state: GraphState) -> list[Pause]:
        def rank(pause: Pause) -> tuple[int, str]:
            order, call_id = self.call_order, pause.call.tool_call_id
            return (order.index(call_id) if call_id in order else -1, pause.id)

        children, pauses = {task.id: child for task, child in state.children}, []
        for task in state.open_tasks:
            record = self.record_of(task)
            # The record has it even if `update_state` or a crash has left no interrupt.
            if record and (question := record.awaited):
                pauses.append(Pause(question, record, state, task))
                continue
            found = map(self.store.find_question, task.interrupts)
            shown = {question.id: Pause(question, its, state, task) for its, question in found}
            inner = self._pauses_in(children[task.id]) if task.id in children else []
            pauses += [pause for pause in inner if shown.pop(pause.id, None)]
            pauses += sorted(shown.values(), key=rank)
        return pauses

    @property
    def answered(self) -> list[Pause]:
        return [pause for pause in self.pauses if not pause.question.is_open]

    @property
    def unanswered(self) -> list[Pause]:
        """The questions that can still be answered."""
        return [] if self.is_closing else [pause for pause in self.pauses if pause.question.is_open]

    @property
    def with_staff(self) -> list[Pause]:
        return [pause for pause in self.unanswered if pause.question.is_for_staff]

    @property
    def pending(self) -> list[PendingCall]:
        return PendingCalls(each.call for each in self.unanswered if not each.question.is_overdue)

    @property
    def can_proceed(self) -> bool:
        """Whether running the graph with no new answer would get anywhere."""
        if self.is_closing or self.answered:
            return True
        # With every task finished, the step's checkpoint is still to be written.
        tasks = self.top.open_tasks
        return not all(task.interrupts for task in tasks) if tasks else not self.is_idle

    @cached_property
    def _latest_calls(self) -> list[Origin]:
        """Those that the model has yet to reply to."""
        found = []
        for state in () if self.is_idle else self.top.walk():
            calls = [call for call, _ in latest_calls(state.messages)]
            for n in range(len(calls)):
                found.append(Origin.of(self.store.thread_id, state.messages, calls[: n + 1]))
        return found

    @property
    def current_records(self) -> list[CallRecord]:
        """Those of the calls that the unfinished run is at."""
        if self.is_idle:
            return []
        records = [
            *(origin.find(self.store) for origin in self._latest_calls),
            *(self.record_of(task) for state in self.top.walk() for task in state.open_tasks),
            *(pause.record for pause in self.pauses),
            *self.store.matching(lambda record: record.checkpoint_id == self.top.checkpoint_id),
        ]
        return list({record.key: record for record in records if record}.values())

    @property
    def delivery_ids(self) -> set[str | None]:
        """The calls that bring a review's ending, and that the model has yet to reply to."""
        return {origin.call["id"] for origin in self._latest_calls if origin.delivered_key}

    @property
    def owes_an_ending(self) -> bool:
        """Whether the model has yet to reply to a call that staff have decided."""
        reviews = (record.for_staff for record in self.current_records if record.is_live)
        decided = [each for each in reviews if each and not each.is_open and not each.delivery_id]
        return not self.is_closing and bool(decided or self.delivery_ids)

    def is_older_than(self, record: CallRecord) -> bool:
        """As after the checkpoints were restored from a backup. Their ids sort by time."""
        return (self.top.checkpoint_id or "") < (record.checkpoint_id or "")

    def has_left(self, record: CallRecord, delivered: Collection[str | None] = ()) -> bool:
        """Whether the thread has gone on from a call, or has never got as far."""
        if not (question := record.undelivered):
            return all(each.key != record.key for each in self.current_records)
        if question.delivery_id in self.delivery_ids:
            return False
        made = (call["id"] for m in self.top.messages for call in getattr(m, "tool_calls", ()))
        return question.delivery_id in (*delivered, *made) or self.is_older_than(record)

    def turn(self) -> Turn:
        keys = self.top.graph.output_channels
        state = {key: value for key, value in self.top.values.items() if key in keys}
        said = (m for m in reversed(self.top.messages) if isinstance(m, AIMessage | HumanMessage))
        latest = next(said, None)
        text = str(latest.text) if isinstance(latest, AIMessage) else ""
        return Turn(text=text, pending=self.pending, state=state)


class DeployedRule:
    """Asks today's agent about a question, without running its thread.

    A sub-agent inside a tool cannot be seen from here. Its own layer checks before it runs.
    """

    def __init__(self, question: Question, view: ThreadView, context: Any) -> None:
        pause, asked = next((p for p in view.pauses if p.id == question.id), None), question.asked
        state = pause.state if pause else view.top
        is_seen = pause.is_own_call if pause else bool(question.delivery_id)
        tools, name = backend_tools(state.graph) if is_seen else {}, asked["name"]
        self._tool = tools.get(name) or (declared_tool(state.values, name) if is_seen else None)
        self._is_gone = is_seen and not self._tool and asked.get("is_listed")
        self._layer = layers_in(state.graph.channels).get(str(question.asker)) if is_seen else None
        self._runtime: ToolRuntime[Any, Any] = ToolRuntime(
            state=dict(state.values),
            context=_as_a_run_has_it(view.top.graph, context),
            config={"configurable": {"thread_id": view.store.thread_id}},
            stream_writer=lambda _: None,
            tool_call_id=asked.get("tool_call_id"),
            store=view.top.graph.store,
            tools=list(tools.values()),
        )

    def check(self, question: Question) -> Arguments | None:
        """The values that would run, if its tool can be seen. Raises `InvalidArguments`."""
        if self._is_gone:
            raise InvalidArguments("the agent has no tool of that name")
        if self._tool:
            injected = injected_values(self._tool, self._runtime)
            return decided_arguments(question, Parameters(self._tool, injected))
        if question.edit is not None and (schema := arguments_schema(question)):
            # Values that the editor left alone are the tool's own, and need not fit its input.
            check_json_arguments(schema, question.edit, question.earlier_args[-1][0])
        return None

    def seats(self, question: Question, *, if_asked: bool = False) -> list[str]:
        """The rule's seats, if it can be seen. With `if_asked`, none unless `when` holds."""
        if not self._layer:
            return []
        args = arguments.for_rules() if (arguments := self.check(question)) else question.args
        call_id, name = self._runtime.tool_call_id, question.asked["name"]
        call = ToolCall(name=name, args=args, id=call_id, type="tool_call")
        request = ToolCallRequest(call, self._tool, self._runtime.state, self._runtime)
        return seats_today(self._layer, request, if_asked=if_asked)


def _as_a_run_has_it(graph: Graph, context: Any) -> Any:
    schema: Any = graph.context_schema
    is_a_class = is_dataclass(schema) or is_basemodel_subclass(schema)
    return schema(**context) if is_a_class and isinstance(context, dict) else context
