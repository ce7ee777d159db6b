"""A thread's questions, answers and attempts, as the ledger keeps them."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage

from agentkit._calls.run import Attempt
from agentkit._clock import now, timestamp
from agentkit._errors import InvalidAnswerError
from agentkit._ledger import RECEIVED, REMEMBERED, MemoryStore, QuestionRow, Row, ThreadStore
from agentkit._messages import message_in
from agentkit._text import plain
from agentkit._upstream import Graph
from agentkit.hitl._case import Case
from agentkit.hitl._question import Question

logger = logging.getLogger("agentkit")


@dataclass(frozen=True)
class Accepted:
    """An answer that no crash can lose and no other can replace."""

    value: Any
    time: datetime
    case: Case | None = None


class Records:
    """Written with the checkpointer's serializer, so that its encryption applies."""

    def __init__(self, store: ThreadStore, agent: Graph, thread_id: str, user: str | None) -> None:
        saver: Any = agent.checkpointer
        self.store, self._serde = store, saver.serde
        self.turn: str | None = None
        """The id of the user's message that the thread is now running on."""
        self.thread_id, self.user, self.agent = thread_id, user, agent.get_name()

    def identify(self, questions: Sequence[Question]) -> tuple[list[Question], list[Case]]:
        """Give a new id to a question that shows under the id of another. Reads the cases too."""
        rows = self.store.questions([question.id for question in questions])
        asked = {row.id: self._value(row)["question"] for row in rows}
        told = [q.told_from(asked[q.id]) if q.id in asked else q for q in questions]
        if {question.id for question in told} - {question.id for question in questions}:
            return self.identify(told)
        return told, self._cases_in(rows)

    def cases(self, ids: Collection[str] = ()) -> list[Case]:
        """The live ones, and those with these ids."""
        return self._cases_in(self.store.questions(ids))

    def _cases_in(self, rows: Sequence[QuestionRow]) -> list[Case]:
        return [Case.read(row, self._serde) for row in rows if row.kind != "question"]

    def new_case(self, case_id: str, *, question: dict[str, Any], **details: Any) -> Case:
        whose: Any = {"thread_id": self.thread_id, "agent": self.agent, "user": self.user}
        call = {key: question[key] for key in ("name", "args")}
        return Case(
            id=case_id, card=case_id, turn=self.turn, question=question, **whose, **call, **details
        )

    def add_case(self, case: Case) -> None:
        self.store.add_questions([case.row(self._serde)])

    def note_asked(self, questions: Sequence[Question]) -> None:
        new = (q for q in questions if q.call.kind == "approval" and not q.is_on_record)
        if rows := [self._question_row(question) for question in new if not question.is_for_staff]:
            self.store.add_questions(rows)

    def _question_row(self, question: Question) -> QuestionRow:
        encoding, value = self._serde.dumps_typed({"question": question.interrupt.value})
        return QuestionRow(
            thread_id=self.thread_id,
            id=question.id,
            card=question.id,
            kind="question",
            agent=self.agent,
            user=self.user,
            name=question.call.name,
            status="open",
            is_live=True,
            version=0,
            asked_at=now(),
            expires_at=question.call.expires_at,
            closed_at=None,
            due_at=question.call.expires_at,
            notify_at=None,
            encoding=encoding,
            value=value,
        )

    def accept(self, questions: Sequence[Question], values: Mapping[str, Any]) -> dict[str, Any]:
        rows = []
        for question in questions:
            name, stored = question.call.name, {"answer": values[question.id]}
            try:
                rows.append(self._row(f"answer:{question.id}", name, "accepted", stored))
            except TypeError as error:
                raise InvalidAnswerError(
                    f"The answer for {name!r} cannot be stored ({error}). Give plain JSON data."
                ) from None
        self.note_asked(questions)
        times = [row.updated_at for row in rows]
        if remembered := self._rows_to_remember(questions, values):
            self.store.remove([row.key for row in remembered])
        self.store.add(rows + remembered)
        return {q.id: Accepted(values[q.id], at) for q, at in zip(questions, times, strict=True)}

    def _rows_to_remember(
        self, questions: Sequence[Question], values: Mapping[str, Any]
    ) -> list[Row]:
        rows = {}
        for question in (q for q in questions if q.asker and values[q.id].get("remember")):
            name, given = question.call.name, {"by": values[question.id].get("by")}
            key = _remember_key(str(question.asker), name)
            rows[key] = self._row(key, name, REMEMBERED, given | {"time": timestamp()})
        return list(rows.values())

    def recall(self, asker: str, name: str) -> dict[str, Any] | None:
        return next(map(self._value, self.store.read([_remember_key(asker, name)])), None)

    def remembered(self) -> list[Row]:
        return self.store.scan("remember:", [REMEMBERED])

    def accept_cancel(self, checkpoint_id: str | None) -> None:
        self.store.add([self._row(f"cancel:{checkpoint_id}", "user", "accepted", {})])

    def accepted(
        self, question_ids: Collection[str], checkpoint_id: str | None
    ) -> tuple[dict[str, Accepted], bool]:
        """The answers to the questions, and whether the checkpoint's step is cancelled."""
        cancel = f"cancel:{checkpoint_id}"
        keys = [cancel, *(f"answer:{key}" for key in question_ids)]
        rows = {row.key.removeprefix("answer:"): row for row in self.store.read(keys)}
        is_cancelled = rows.pop(cancel, None) is not None
        answers = {k: Accepted(self._value(r)["answer"], r.updated_at) for k, r in rows.items()}
        return answers, is_cancelled

    def withdraw(self, question_ids: Collection[str]) -> None:
        self.store.remove([f"answer:{key}" for key in question_ids])

    def received(self, message_ids: Collection[str]) -> set[str]:
        rows = self.store.read([f"message:{key}" for key in message_ids])
        return {row.key.removeprefix("message:") for row in rows}

    def deleted(self, message_ids: Collection[str]) -> set[str]:
        keys = self.store.deleted([f"message:{key}" for key in message_ids])
        return {key.removeprefix("message:") for key in keys}

    def delete_all(self, message_ids: Collection[str]) -> None:
        self.store.delete_all([f"message:{key}" for key in message_ids])

    def receive(self, message_ids: Collection[str]) -> None:
        """Remember a client's messages for longer than a summarized history does."""
        if message_ids:
            self.store.add([self._row(f"message:{k}", "user", RECEIVED, {}) for k in message_ids])

    def summarized(self) -> dict[str, list[BaseMessage]]:
        """What each summary replaced, by the summary's id."""
        rows = self.store.scan("summary:", [REMEMBERED])
        return {row.key.removeprefix("summary:"): self._value(row) for row in rows}

    def keep_summarized(self, summary_id: str, messages: list[BaseMessage]) -> None:
        self.store.add([self._row(f"summary:{summary_id}", "user", REMEMBERED, messages)])

    def attempts(self, keys: Collection[str]) -> dict[str, Attempt]:
        rows = self.store.read([f"call:{key}" for key in keys])
        return {row.key.removeprefix("call:"): self._value(row) for row in rows}

    def all_attempts(self) -> list[Attempt]:
        statuses = ["started", "finished", "failed", "paused", "unknown", RECEIVED]
        return list(map(self._value, self.store.scan("call:", statuses)))

    def unfinished_attempts(self) -> dict[str, Attempt]:
        rows = self.store.scan("call:", ["started", "paused", "unknown"])
        return {row.key.removeprefix("call:"): self._value(row) for row in rows}

    def start_attempt(self, key: str, attempt: Attempt, *, first: bool) -> None:
        attempt["turn"] = self.turn
        rows = [self._attempt_row(key, attempt)]
        if first and isinstance(self.store, MemoryStore):  # which drops attempts with their run
            trace = {"name": attempt["name"], "turn": self.turn}
            rows.append(self._row(f"call:{key}:ran", attempt["name"], RECEIVED, trace))
        self.store.add(rows, replace=not first)

    def end_attempt(self, key: str, attempt: Attempt) -> None:
        try:
            row = self._attempt_row(key, attempt)
        except (TypeError, ValueError, OverflowError):
            logger.warning("Part of what %r returned cannot be stored as it is.", attempt["name"])
            attempt["result"] = next(r for r in _plainer(attempt["result"]) if self._can_store(r))
            row = self._attempt_row(key, attempt)
        self.store.amend(row)

    def _can_store(self, value: Any) -> bool:
        try:
            self._serde.dumps_typed(value)
        except (TypeError, ValueError, OverflowError):
            return False
        return True

    def _attempt_row(self, key: str, attempt: Attempt) -> Row:
        return self._row(f"call:{key}", attempt["name"], attempt["status"], attempt)

    def _row(self, key: str, name: str, status: str, value: Any) -> Row:
        encoding, data = self._serde.dumps_typed(value)
        return Row(key, name, status, encoding, data, now())

    def _value(self, row: Row | QuestionRow) -> Any:
        return self._serde.loads_typed((row.encoding, row.value))


def _remember_key(asker: str, name: str) -> str:
    return f"remember:{asker}:{name}"


def _plainer(result: Any) -> Iterator[Any]:
    """Ever plainer forms of a tool's result. The last can always be stored."""
    message = message_in(result, ...)
    if message is None:
        yield repr(result)
        return
    if message is result:
        yield message.model_copy(update={"artifact": plain(message.artifact)})
    text = str(message.text).encode(errors="replace").decode()
    yield ToolMessage(
        text, tool_call_id=message.tool_call_id, name=message.name, status=message.status
    )
