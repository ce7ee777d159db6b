"""One run of the graph: it gives each unfinished call its history, and keeps that history whole."""

from collections.abc import Callable, Collection
from functools import partial, wraps
from typing import Any

from langchain_core.messages import ToolCall
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.runtime import ExecutionInfo, RunControl
from langgraph.types import Interrupt

from agentkit._calls.call import Call
from agentkit._calls.decisions import Decision, as_asked
from agentkit._calls.run import Attempt, CallHistory
from agentkit._clock import timestamp
from agentkit._state import has_any_approval, has_approval
from agentkit._steps import Steps, Wait, arun, run
from agentkit._upstream import (
    Graph,
    StoredTask,
    Writes,
    backend_tools,
    graph_namespace,
    model_turn_start,
    overlaid,
    pause_in,
    paused_tasks,
    scheduled_calls,
    storing_answers,
    with_answers,
)
from agentkit.hitl._books import Books
from agentkit.hitl._case import Case
from agentkit.hitl._delivery import delivery_history
from agentkit.hitl._fencing import confirmed
from agentkit.hitl._question import Question, own_id, subject_of
from agentkit.hitl._view import ThreadView


class GraphRun:
    """The `Run` that middleware sees.

    LangGraph replays a task's answers by position, to whichever layer asks. So decisions are kept
    from it: they are taken out as a checkpoint is loaded, and put back as the task pauses again.
    """

    def __init__(self, books: Books, view: ThreadView, *, closing: bool) -> None:
        self._books, self._records, self._view = books, books.records, view
        self.user, self.has_ledger = books.records.user, books.has_ledger
        self.delivery_ids = [case.call_id for case in view.cases if case.call_id]
        self._deliveries = view.deliveries if view.cases else {}
        self.closing = closing
        self.client_tools: list[Any] | None = None
        self.page_context: str | None = None
        self.control = RunControl()
        self.failure: Exception | None = None
        self.attempts_under_way: set[str] = set()
        self._graphs = {level.namespace: level.graph for level in view.top.walk()}
        self._shown = {_key(question.interrupt): question for question in view.questions}
        self._loaded: set[str] = set()
        self._stored: dict[str, StoredTask] = {}
        self._attempts: dict[str, Attempt] = {}
        self._histories: dict[str, CallHistory] = {}
        self._decided: dict[str, Decision] = {}
        self._delivered: Collection[str] = ()

    @property
    def goes_on(self) -> bool:
        """Whether it takes up tasks that an earlier run left."""
        return bool(self._view.top.snapshot.tasks)

    def answers_by_position(self, question_ids: Collection[str]) -> dict[str, Any]:
        """What `Command(resume=...)` must carry: all but the pack's own decisions."""
        self._delivered = question_ids
        return {
            q.interrupt.id: self._decision(q).stored()
            if q.call.kind == "approval"
            else self._view.accepted[q.id].value
            for q in self._view.answered
            if q.id in question_ids and not q.asker
        }

    def graph_of(self, task: ExecutionInfo) -> Graph | None:
        """`None` for a sub-agent inside a tool, which cannot be seen from here."""
        return self._graphs.get(graph_namespace(task))

    def is_left_over(self, task: ExecutionInfo, call: ToolCall) -> bool:
        tasks = (each for level in self._view.top.walk() for each in level.open_tasks)
        is_stored = task.task_id in self._stored or any(each.id == task.task_id for each in tasks)
        return is_stored or self._delivery(task, call) is not None

    def history(self, task: ExecutionInfo, call: ToolCall) -> CallHistory:
        if (history := self._histories.get(task.task_id)) is None:
            history = self._histories[task.task_id] = self._read_history(task, call)
        return history

    def obstacles(self) -> dict[str, str]:
        """The answers that could not be carried out, each with the reason."""
        return {
            question.id: history.obstacle
            for history in self._histories.values()
            if history.obstacle
            for question in self._answered(history.questions)
        }

    def confirm_hold(self) -> Steps[None]:
        return confirmed(self._records.store.lock)

    def start_attempt(self, key: str, attempt: Attempt, *, first: bool) -> None:
        self._records.start_attempt(key, attempt, first=first)
        self.attempts_under_way.add(key)

    def end_attempt(self, key: str, attempt: Attempt) -> None:
        try:
            self._records.end_attempt(key, attempt)
        except Exception as error:
            # Another process may hold the thread by now: keep this result, then stop.
            self.failure = error
            self.stop_after_step()
        self.attempts_under_way.discard(key)

    @property
    def has_unfinished_attempts(self) -> bool:
        attempts = (history.attempt for history in self._histories.values())
        return any(attempt and attempt["status"] != "finished" for attempt in attempts)

    def detach(self, call: Call, question_id: str, question: dict[str, Any], schema: Any) -> bool:
        case = self._books.send_for_review(question_id, question, schema, call)
        return case.call_id is not None

    def recall(self, call: Call, asker: str, name: str) -> dict[str, Any] | None:
        if call.history.stopped_at and not call.history.attempt:  # no question led to this one
            call.history.attempt = self._records.attempts([call.key]).get(call.key)
            call.attempted_earlier = call.history.attempt is not None
        return self._records.recall(asker, name)

    def stop_after_step(self) -> None:
        self.control.request_drain()

    def checkpointer(self, saver: BaseCheckpointSaver[Any]) -> BaseCheckpointSaver[Any]:
        async def aget_tuple(config: Any) -> CheckpointTuple | None:
            return await arun(self._load(await saver.aget_tuple(config)))

        def storing(put_writes: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(put_writes)  # LangGraph reads the signature
            def put(config: Any, writes: Writes, task_id: str, *rest: Any, **more: Any) -> Any:
                return put_writes(config, self._store(writes, task_id), task_id, *rest, **more)

            return put

        return overlaid(
            saver,
            get_tuple=lambda config: run(self._load(saver.get_tuple(config))),
            aget_tuple=aget_tuple,
            put_writes=storing(saver.put_writes),
            aput_writes=storing(saver.aput_writes),
        )

    def _load(self, saved: CheckpointTuple | None) -> Steps[CheckpointTuple | None]:
        if saved is None:
            return None
        self._loaded.add(saved.checkpoint["id"])
        tasks = paused_tasks(saved)
        for task in tasks.values():
            # Format 1 stored a decision beside its question if the tool then failed.
            answered = self._answered(task.interrupts)
            given = [self._view.accepted[q.id].value for q in answered if q.asker]
            if task.failed and given and task.answers[-1:] == given:
                task.answers.pop()
        self._stored |= tasks
        yield Wait(partial(self._read_records, tasks))
        calls = [(call["id"], call["name"]) for call in scheduled_calls(saved)]
        return with_answers(saved, {key: self._replayed(t, calls) for key, t in tasks.items()})

    def _read_records(self, tasks: dict[str, StoredTask]) -> None:
        keys = {
            key for key, task in tasks.items() if task.answers or self._answered(task.interrupts)
        }
        keys |= {case.attempt_key for case in self._deliveries.values()}
        open_tasks = (task for level in self._view.top.walk() for task in level.open_tasks)
        keys |= {task.id for task in open_tasks if not task.interrupts}
        self._attempts |= self._records.attempts(keys - self._attempts.keys())
        for task in tasks.values():
            task.answers = list(filter(self._is_vouched_for, task.answers))

    def _is_vouched_for(self, answer: Any) -> bool:
        """Only the ledger can say that staff have decided."""
        claimed = Decision.stored_in(answer)
        if claimed is None or claimed.votes is None:
            return True
        cases = self._records.cases([str((claimed.question or {}).get("id"))])
        decided = (case.decision() for case in cases if not case.is_open)
        said = (claimed.answer, claimed.question, claimed.votes)
        return any(said == (each.answer, each.question, each.votes) for each in decided)

    def _replayed(self, task: StoredTask, calls: list[tuple[str | None, str]]) -> list[Any]:
        # After a crash LangChain's layer may not ask again, and its edit must hold all the same.
        owed = [
            self._decision(q).stored()
            for q in self._answered(task.interrupts)
            if q.call.kind == "approval"
            and q.id not in self._delivered
            and (q.call.tool_call_id, q.call.name) in calls
        ]
        return _by_position(task.answers + [each for each in owed if each not in task.answers])

    def _store(self, writes: Writes, task_id: str) -> Writes:
        stored, history = self._stored.get(task_id), self._histories.get(task_id)
        if stored is None or history is None or not history.decisions:
            return writes
        questions, replayed = pause_in(writes)
        if questions is None or questions is history.questions:
            return storing_answers(writes, None)
        decided = self._decided.get(task_id)
        # LangGraph would drop a decision if another layer asked before its own was reached.
        new = [decided.stored()] if decided else []
        new += [each for each in replayed[len(_by_position(stored.answers)) :] if each not in new]
        return storing_answers(writes, stored.answers + new)

    def _read_history(self, task: ExecutionInfo, call: ToolCall) -> CallHistory:
        if case := self._delivery(task, call):
            history = delivery_history(case, self._attempts.get(case.attempt_key))
        else:
            is_old = task.checkpoint_id in self._loaded or self.is_left_over(task, call)
            attempt = self._attempts.get(task.task_id)
            history = CallHistory(attempt=attempt, stopped_at="unknown" if is_old else None)
        if stored := self._stored.get(task.task_id):
            self._add_pause(history, stored, task, call)
        if graph := self.graph_of(task):
            if case and case.kind == "unknown":
                history.asker_is_gone = not has_any_approval(graph)
            elif history.approval:
                history.asker_is_gone = not has_approval(graph, history.approval.get("middleware"))
            if getattr(backend_tools(graph).get(call["name"]), "return_direct", False):
                history.model_node = model_turn_start(graph)
        return history

    def _delivery(self, task: ExecutionInfo, call: ToolCall) -> Case | None:
        return None if graph_namespace(task) else self._deliveries.get(call["id"])

    def _add_pause(
        self, history: CallHistory, stored: StoredTask, task: ExecutionInfo, call: ToolCall
    ) -> None:
        answered = self._answered(stored.interrupts)
        shown = [self._shown.get(_key(each)) for each in stored.interrupts]
        history.questions, history.answers = stored.interrupts, len(stored.answers) + bool(answered)
        history.stopped_at, history.approval = "midway", None
        history.is_waiting = not answered and not any(q and q.is_expired for q in shown)
        # An answer to a tool's own question may look just like a decision of format 1.
        is_tools_own = subject_of(stored.interrupts[0].value) == "interrupt"
        decisions = filter(None, map(Decision.stored_in, stored.answers))
        history.decisions += [each for each in decisions if each.question or not is_tools_own]
        match stored.interrupts[0].value:
            case {"type": "tool_approval"} as asked if _is_about(asked, task, call):
                history.stopped_at, history.approval = "approval", asked
                history.is_expired = not answered and not history.is_waiting
                for decision in map(self._decision, answered):
                    if decision.stored() not in stored.answers:
                        history.decisions.append(self._decided.setdefault(task.task_id, decision))
            case {"client_tool_call": {"id": call_id}} if call_id == call["id"]:
                history.has_result = bool(answered)

    def _answered(self, interrupts: Collection[Interrupt]) -> list[Question]:
        shown = (self._shown.get(_key(each)) for each in interrupts)
        return [question for question in shown if question and question.id in self._view.accepted]

    def _decision(self, question: Question) -> Decision:
        accepted, value = self._view.accepted[question.id], question.interrupt.value
        if accepted.case:
            return accepted.case.decision()
        return Decision(
            accepted.value, timestamp(accepted.time), as_asked(value) | {"id": question.id}
        )


def _key(interrupt: Interrupt) -> tuple[str, str]:
    return own_id(interrupt), subject_of(interrupt.value)


def _is_about(asked: dict[str, Any], task: ExecutionInfo, call: ToolCall) -> bool:
    """Or else a sub-agent inside the call's tool asks it."""
    if "task_id" in asked:
        return bool(asked["task_id"] == task.task_id)
    return (asked.get("tool_call_id"), asked.get("name")) == (call["id"], call["name"])


def _by_position(answers: list[Any]) -> list[Any]:
    return [a for a in answers if not ((decision := Decision.stored_in(a)) and decision.asker)]
