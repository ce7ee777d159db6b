"""What each `Conversation` method does, written once for sync and async callers."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.constants import END, START, TASKS
from langgraph.errors import GraphDrained, is_invalid_resume
from langgraph.types import Command
from pydantic import ValidationError

from agentkit.hitl._answers import explain, match_questions, resume_values
from agentkit.hitl._closing import (
    accepted_for_tools,
    cancelled_results,
    last_writes,
    needs_middleware,
)
from agentkit.hitl._journal import Records, RunJournal
from agentkit.hitl._types import Answer, PendingCall, Turn
from agentkit.hitl._view import Level, Question, ThreadView, questions_of
from agentkit.middlewares._client_definitions import Definition
from agentkit.middlewares._errors import (
    AgentConfigError,
    InvalidAnswerError,
    StaleAnswerError,
    ThreadBusyError,
)
from agentkit.middlewares._graphs import Graph
from agentkit.middlewares._journal import JOURNAL_KEY
from agentkit.middlewares._steps import Steps, Wait

# Half a second in all: enough for a closed stream or a killed process to let go.
_LOCK_WAITS = (0.01, 0.04, 0.1, 0.15, 0.2)
# In the metadata of the checkpoints that a cancellation writes.
_CLOSING_KEY = "agentkit_closing"


@dataclass(frozen=True)
class RunGraph:
    """A step that asks the caller to invoke or stream the graph."""

    input: Any
    options: dict[str, Any]


class Turns:
    """One call on one thread. Its caller releases `records.lease` afterwards."""

    def __init__(self, agent: Graph, thread_id: str, context: Any, records: Records) -> None:
        self.agent, self.records = agent, records
        self._thread_id, self._context = thread_id, context
        self._journal: RunJournal | None = None
        self.client_tools: list[Definition] | None = None

    def send(self, read_input: Callable[[], dict[str, Any]]) -> Steps[Turn]:
        graph_input = yield Wait(read_input)  # first, so that bad input cancels nothing
        return (yield from self.start((yield from self.hold()), graph_input)).turn()

    def resume(self, answers: Sequence[Answer]) -> Steps[Turn]:
        view = yield from self.hold()
        matched = match_questions(view, answers)
        if late := [question.call.name for question, _ in matched if question.is_expired]:
            yield from self.go_on(view)
            raise StaleAnswerError(
                f"The deadline for {late[0]!r} has passed, so the call was closed as expired. "
                "No answer in this batch was used; recover() returns the thread as it is now."
            )
        return (yield from self.answer(view, matched)).turn()

    def cancel(self) -> Steps[Turn]:
        return (yield from self.end((yield from self.hold()))).turn()

    def recover(self) -> Steps[Turn]:
        return (yield from self.go_on((yield from self.hold()))).turn()

    def start(self, view: ThreadView, graph_input: dict[str, Any]) -> Steps[ThreadView]:
        view = yield from self._close(view)
        return (yield from self._finish((yield from self._run(view, graph_input))))

    def answer(
        self,
        view: ThreadView,
        matched: Sequence[tuple[Question, Answer]],
        *,
        one_step: bool = False,
    ) -> Steps[ThreadView]:
        values = yield Wait(partial(resume_values, matched))
        # From here on a crash cannot lose the answers, and no others can replace them.
        yield Wait(partial(self.records.accept, [question for question, _ in matched], values))
        view = yield from self._run(view, answers=values, one_step=one_step)
        return view if one_step else (yield from self._finish(view))

    def end(self, view: ThreadView) -> Steps[ThreadView]:
        return (yield from self._finish((yield from self._close(view))))

    def go_on(self, view: ThreadView) -> Steps[ThreadView]:
        if view.is_closing:
            return (yield from self.end(view))
        if view.can_go_on:
            view = yield from self._run(view)
        return (yield from self._finish(view))

    def stop_after_step(self) -> bool:
        """Ask the run to stop. Returns whether it can be cut off with no approved tool at work."""
        if self._journal:
            self._journal.stop_after_step()
        return not (self._journal and self._journal.running)

    def pending(self) -> Steps[list[PendingCall]]:
        return (yield from self.view()).pending

    def view(self) -> Steps[ThreadView]:
        snapshot = yield _either(
            self.agent.get_state, self.agent.aget_state, self._config(), subgraphs=True
        )
        top = Level(self.agent, snapshot)
        questions = questions_of(top, (yield from self._sub_agent_calls(top)))
        if not snapshot.tasks:
            return ThreadView(top, questions, {})
        asked = [question.id for question in questions]
        accepted, is_cancelled = yield Wait(
            partial(self.records.accepted, asked, top.checkpoint_id)
        )
        return ThreadView(
            top, questions, accepted, is_cancelled or _CLOSING_KEY in snapshot.metadata
        )

    def _sub_agent_calls(self, top: Level) -> Steps[list[str | None]]:
        """The call ids of sub-agents that ask several questions, which arrive in any order."""
        saver, call_ids = self.records.saver, []
        for level in top.walk():
            for task in level.open_tasks:
                if task.state is None and len(task.interrupts) > 1:
                    namespace = "|".join(filter(None, (level.namespace, f"{task.name}:{task.id}")))
                    config = self._config(checkpoint_ns=namespace)
                    saved = yield _either(saver.get_tuple, saver.aget_tuple, config)
                    for send in saved.checkpoint["channel_values"].get(TASKS, ()) if saved else ():
                        match send.arg:
                            case [{"type": "tool_call", "id": call_id}]:
                                call_ids.append(call_id)
        return call_ids

    def hold(self) -> Steps[ThreadView]:
        waits = iter(_LOCK_WAITS)
        while not (yield Wait(self.records.lease.try_acquire)):
            if (seconds := next(waits, None)) is None:
                raise ThreadBusyError(
                    f"Thread {self._thread_id!r} is running for another caller. Nothing was "
                    "changed; try again when it has stopped."
                )
            yield _either(time.sleep, asyncio.sleep, seconds)
        return (yield from self.view())

    def _finish(self, view: ThreadView) -> Steps[ThreadView]:
        # An answer accepted before a crash is sent only once the graph has asked for it again.
        # Sent blindly, LangGraph could take it as the answer to the same tool's next question.
        delivered: set[str] = set()
        while owed := {k: v for k, v in view.accepted.items() if k not in delivered}:
            delivered |= owed.keys()
            view = yield from self._run(view, answers=owed)
        if not view.top.snapshot.tasks:
            self.records.lease.settle()
        return view

    def _close(self, view: ThreadView) -> Steps[ThreadView]:
        if view.top.snapshot.tasks and not view.is_closing:
            # From here on a crash cannot reopen the questions, or set the run going again.
            yield Wait(partial(self.records.accept_cancel, view.top.checkpoint_id))
        if needs_middleware(view):
            view = yield from self._run(view, closing=True)
            if owed := accepted_for_tools(view):
                view = yield from self._run(view, answers=owed, closing=True)
        view = yield from self._end_steps(view)
        if results := cancelled_results(view, view.top):  # calls that no task stood for
            yield self._update(view.top, {"messages": results}, START)
            view = yield from self._end_steps((yield from self.view()))
        return view

    def _end_steps(self, view: ThreadView) -> Steps[ThreadView]:
        saver = self.records.saver
        while level := next((each for each in view.top.walk() if each.snapshot.tasks), None):
            config = level.snapshot.config
            for task_id, writes in last_writes(view, level).items():
                yield _either(saver.put_writes, saver.aput_writes, config, writes, task_id)
            yield self._update(level, None, END)  # applies the writes of the finished tasks
            view = yield from self.view()
        return view

    def _update(self, level: Level, values: Any, as_node: str) -> Wait:
        config = self._config(checkpoint_ns=level.namespace, **{_CLOSING_KEY: True})
        return _either(self.agent.update_state, self.agent.aupdate_state, config, values, as_node)

    def _run(
        self,
        view: ThreadView,
        graph_input: Any = None,
        *,
        answers: Mapping[str, Any] | None = None,
        closing: bool = False,
        one_step: bool = False,
    ) -> Steps[ThreadView]:
        journal = self._journal = RunJournal(self.records, view, answers or {}, closing=closing)
        journal.client_tools = self.client_tools
        marks = {_CLOSING_KEY: True} if closing else {}
        options = {
            "config": self._config(**{JOURNAL_KEY: journal}, **marks),
            "context": self._context,
            "control": journal.control,
            "durability": "sync",
            "interrupt_after": "*" if closing or one_step else None,
        }
        try:
            yield RunGraph(Command(resume=answers) if answers else graph_input, options)
        except GraphDrained:
            if not closing and not journal.failure:
                raise
        except AttributeError as error:
            if error.name != "_put_checkpoint_fut":
                raise
            raise AgentConfigError(
                "A graph with checkpointer=False ran inside this one, and LangGraph cannot do that "
                "while it saves each step. Take checkpointer=False off the inner graph."
            ) from error
        except ValidationError as error:
            if not is_invalid_resume(error):
                raise
            # A validator in code refused what its JSON Schema allowed: reopen the question.
            still_shown = (yield from self.view()).accepted.keys() & (answers or {}).keys()
            yield Wait(partial(self.records.withdraw, still_shown))
            raise InvalidAnswerError(
                f"An answer was refused, and its question is still open: {explain(error)}"
            ) from None
        if journal.failure:
            raise journal.failure
        return (yield from self.view())

    def _config(self, **extra: Any) -> RunnableConfig:
        return {"configurable": {"thread_id": self._thread_id, **extra}}


def _either(sync: Callable[..., Any], twin: Callable[..., Any], *args: Any, **kwargs: Any) -> Wait:
    return Wait(partial(sync, *args, **kwargs), partial(twin, *args, **kwargs))
