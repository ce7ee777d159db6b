"""Read a stored thread: what it is waiting on, through any nested graphs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from langchain_core.messages import AIMessage, HumanMessage

from agentkit._messages import latest_calls
from agentkit.hitl._case import Case
from agentkit.hitl._question import Level, Question, own_id
from agentkit.hitl._records import Accepted
from agentkit.hitl._types import PendingCall, PendingCalls, Turn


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
        shown = {i.id: Question(i, level, task, own_id(i)) for i in task.interrupts}
        inner = questions_of(children[task.id], call_order) if task.id in children else []
        questions += [question for question in inner if shown.pop(question.interrupt.id, None)]
        questions += sorted(shown.values(), key=rank)
    return questions


@dataclass(frozen=True)
class ThreadView:
    """A thread as stored, with the answers that the ledger has accepted for it."""

    top: Level
    questions: list[Question]
    accepted: Mapping[str, Accepted]
    """Answers to questions that still show, because a crash or an error cut their run short."""
    is_closing: bool = False
    """Whether a crash or an error cut a cancellation short."""
    cases: Sequence[Case] = ()
    """The live ones. They are read only if the thread has a run to go on with."""

    @property
    def staff_questions(self) -> list[Question]:
        return [] if self.is_closing else [q for q in self.questions if q.is_for_staff]

    @property
    def deliveries(self) -> dict[str | None, Case]:
        """The detached cases whose call is still to be answered, by that call's id."""
        calls = {call["id"] for call, result in latest_calls(self.top.messages) if not result}
        return {c.call_id: c for c in self.cases if c.is_owed and c.call_id in calls - {None}}

    @property
    def owes_an_ending(self) -> bool:
        """Whether the model has yet to reply to a call that staff have decided."""
        calls = {call["id"] for call, _ in latest_calls(self.top.messages)} - {None}
        owed = (case for case in self.cases if case.is_owed)
        ids = (c.call_id if c.is_detached else c.question.get("tool_call_id") for c in owed)
        return not self.is_closing and not calls.isdisjoint(ids)

    @property
    def approvals(self) -> list[Question]:
        return [question for question in self.questions if question.call.kind == "approval"]

    @property
    def answered(self) -> list[Question]:
        return [question for question in self.questions if question.id in self.accepted]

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
            question.call for question in self.unanswered if not question.is_overdue
        )

    @property
    def can_proceed(self) -> bool:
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
