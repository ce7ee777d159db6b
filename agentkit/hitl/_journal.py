"""The answers and attempts of one thread, as the run's middleware sees them."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.types import RESUME
from langgraph.runtime import ExecutionInfo, RunControl

from agentkit.hitl._lease import RECEIVED, Lease, Row
from agentkit.hitl._view import Question, ThreadView
from agentkit.middlewares._client_definitions import Definition
from agentkit.middlewares._errors import InvalidAnswerError
from agentkit.middlewares._journal import Attempt
from agentkit.middlewares._steps import Steps, Wait


class Records:
    """Ledger rows, written with the checkpointer's serializer so that its encryption applies."""

    def __init__(self, lease: Lease, saver: BaseCheckpointSaver[Any]) -> None:
        self.lease, self.saver = lease, saver

    def accept(self, questions: Sequence[Question], values: Mapping[str, Any]) -> None:
        rows = []
        for question in questions:
            name, stored = question.call.name, {"answer": values[question.id]}
            try:
                rows.append(self._row(f"answer:{question.id}", name, "accepted", stored))
            except TypeError as error:
                raise InvalidAnswerError(
                    f"The answer for {name!r} cannot be stored ({error}). Give plain JSON data."
                ) from None
        self.lease.add(rows)

    def accept_cancel(self, checkpoint_id: str | None) -> None:
        self.lease.add([self._row(f"cancel:{checkpoint_id}", "user", "accepted", {})])

    def accepted(
        self, question_ids: Collection[str], checkpoint_id: str | None
    ) -> tuple[dict[str, Any], bool]:
        """The answers to the questions, and whether the checkpoint's step is cancelled."""
        cancel = f"cancel:{checkpoint_id}"
        keys = [cancel, *(f"answer:{key}" for key in question_ids)]
        rows = {row.key: row for row in self.lease.read(keys)}
        is_cancelled = rows.pop(cancel, None) is not None
        answers = {k.removeprefix("answer:"): self._value(row)["answer"] for k, row in rows.items()}
        return answers, is_cancelled

    def withdraw(self, question_ids: Collection[str]) -> None:
        self.lease.remove([f"answer:{key}" for key in question_ids])

    def received(self, message_ids: Collection[str]) -> set[str]:
        rows = self.lease.read([f"message:{key}" for key in message_ids])
        return {row.key.removeprefix("message:") for row in rows}

    def receive(self, message_ids: Collection[str]) -> None:
        """Remember a client's messages for longer than a summarized history does."""
        self.lease.add([self._row(f"message:{key}", "user", RECEIVED, {}) for key in message_ids])

    def attempt(self, task_id: str) -> Attempt | None:
        return next(map(self._value, self.lease.read([f"call:{task_id}"])), None)

    def attempt_row(self, task_id: str, attempt: Attempt) -> Row:
        return self._row(f"call:{task_id}", attempt["name"], attempt["status"], attempt)

    def _row(self, key: str, name: str, status: str, value: Any) -> Row:
        return Row(key, name, status, *self.saver.serde.dumps_typed(value))

    def _value(self, row: Row) -> Any:
        return self.saver.serde.loads_typed((row.encoding, row.value))


class RunJournal:
    """The pack's `Journal` for one run of the graph."""

    def __init__(
        self, records: Records, view: ThreadView, answers: Mapping[str, Any], *, closing: bool
    ) -> None:
        self._records = records
        answers = {**view.accepted, **answers}
        self.closing = closing
        self.answered: Collection[str] = answers.keys()
        self.paused: Collection[str] = {question.task.id for question in view.waiting}
        self.paused_midway: Collection[str] = {
            q.task.id for q in view.questions if q.call.kind != "approval" or not q.is_own_call
        }
        self.cut_off: Collection[str] = {
            task.id for level in view.top.walk() for task in level.open_tasks if not task.interrupts
        }
        reviews = {q.reviewed_task: q for q in view.questions if q.reviewed_task}
        self.under_review: Mapping[str, Mapping[str, Any]] = {
            task: question.interrupt.value for task, question in reviews.items()
        }
        self._decisions = {task: answers[q.id] for task, q in reviews.items() if q.id in answers}
        self.client_tools: list[Definition] | None = None
        self.reviews_under_way: set[str] = set()
        self.running: set[str] = set()
        self.control = RunControl()
        self.failure: Exception | None = None

    def reviewer(self, call: ExecutionInfo) -> Steps[str | None]:
        decision = self._decisions.get(call.task_id)
        if decision is None:
            # Decided in an earlier run. LangChain drops `by`, but the checkpoint has it.
            saver, namespace = self._records.saver, call.checkpoint_ns.rpartition("|")[0]
            where = {"checkpoint_ns": namespace, "checkpoint_id": call.checkpoint_id}
            config = RunnableConfig(configurable={"thread_id": call.thread_id, **where})
            saved = yield Wait(partial(saver.get_tuple, config), partial(saver.aget_tuple, config))
            writes = saved.pending_writes if saved else ()
            given = [a for w in writes if w[:2] == (call.task_id, RESUME) for a in w[2]]
            decision = next((a for a in reversed(given) if isinstance(a, dict) and "by" in a), {})
        by: str | None = decision.get("by")
        return by

    def read_attempt(self, task_id: str) -> Attempt | None:
        return self._records.attempt(task_id)

    def start_attempt(self, task_id: str, attempt: Attempt, *, first: bool) -> None:
        self._records.lease.add([self._records.attempt_row(task_id, attempt)], replace=not first)
        self.running.add(task_id)

    def end_attempt(self, task_id: str, attempt: Attempt) -> None:
        try:
            self._records.lease.amend(self._records.attempt_row(task_id, attempt))
        except Exception as error:
            # Another process may hold the thread by now: keep this result, then stop.
            self.failure = error
            self.stop_after_step()
        self.running.discard(task_id)

    def stop_after_step(self) -> None:
        self.control.request_drain()
