"""What each `Conversation` method does, written once for sync and async callers."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphDrained, is_invalid_resume
from langgraph.types import Command
from pydantic import ValidationError

from agentkit.hitl._answers import explain, match_questions, resume_values
from agentkit.hitl._closing import accepted_for_tools, closing_updates, needs_middleware
from agentkit.hitl._journal import Records, RunJournal
from agentkit.hitl._types import Answer, PendingCall, Turn
from agentkit.hitl._view import Level, ThreadView, questions_of
from agentkit.middlewares._errors import InvalidAnswerError, StaleAnswerError, ThreadBusyError
from agentkit.middlewares._graphs import Graph
from agentkit.middlewares._journal import JOURNAL_KEY
from agentkit.middlewares._messages import latest_calls
from agentkit.middlewares._steps import Steps, Wait

# Half a second in all: enough for a closed stream or a killed process to let go.
_LOCK_WAITS = (0.01, 0.04, 0.1, 0.15, 0.2)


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

    def send(self, read_input: Callable[[], dict[str, Any]]) -> Steps[Turn]:
        graph_input = yield Wait(read_input)  # first, so that bad input cancels nothing
        view = yield from self._hold()
        yield from self._close(view)
        closed = ThreadView(view.top, questions=[], accepted={})
        return (yield from self._finish((yield from self._run(closed, graph_input))))

    def resume(self, answers: Sequence[Answer]) -> Steps[Turn]:
        view = yield from self._hold()
        matched = match_questions(view, answers)
        if late := [question.call.name for question, _ in matched if question.is_expired]:
            yield from self._finish((yield from self._run(view)))
            raise StaleAnswerError(
                f"The deadline for {late[0]!r} has passed, so the call was closed as expired. "
                "No answer in this batch was used; recover() returns the thread as it is now."
            )
        values = yield Wait(partial(resume_values, matched))
        # From here on a crash cannot lose the answers, and no others can replace them.
        yield Wait(partial(self.records.accept, [question for question, _ in matched], values))
        return (yield from self._finish((yield from self._run(view, answers=values))))

    def cancel(self) -> Steps[Turn]:
        yield from self._close((yield from self._hold()))
        return (yield from self._finish((yield from self.view())))

    def recover(self) -> Steps[Turn]:
        view = yield from self._hold()
        if view.can_go_on:
            view = yield from self._run(view)
        return (yield from self._finish(view))

    def pending(self) -> Steps[list[PendingCall]]:
        return (yield from self.view()).pending

    def view(self) -> Steps[ThreadView]:
        snapshot = yield _either(
            self.agent.get_state, self.agent.aget_state, self._config(), subgraphs=True
        )
        top = Level(self.agent, snapshot)
        questions = questions_of(top, (yield from self._sub_agent_calls(top)))
        asked = [question.id for question in questions]
        accepted = (yield Wait(partial(self.records.accepted, asked))) if asked else {}
        return ThreadView(top, questions, accepted)

    def _sub_agent_calls(self, top: Level) -> Steps[list[str | None]]:
        """The call ids of sub-agents that ask several questions, which arrive in any order."""
        saver, call_ids = self.records.saver, []
        for level in top.walk():
            outer = level.snapshot.config["configurable"].get("checkpoint_ns")
            for task in level.open_tasks:
                if task.state is None and len(task.interrupts) > 1:
                    namespace = "|".join(filter(None, (outer, f"{task.name}:{task.id}")))
                    config = self._config(checkpoint_ns=namespace)
                    saved = yield _either(saver.get_tuple, saver.aget_tuple, config)
                    values = saved.checkpoint["channel_values"] if saved else {}
                    if isinstance(messages := values.get("messages"), list):
                        call_ids += [call["id"] for call, _ in latest_calls(messages)]
        return call_ids

    def _hold(self) -> Steps[ThreadView]:
        waits = iter(_LOCK_WAITS)
        while not (yield Wait(self.records.lease.try_acquire)):
            if (seconds := next(waits, None)) is None:
                raise ThreadBusyError(
                    f"Thread {self._thread_id!r} is running for another caller. Nothing was "
                    "changed; try again when it has stopped."
                )
            yield _either(time.sleep, asyncio.sleep, seconds)
        return (yield from self.view())

    def _finish(self, view: ThreadView) -> Steps[Turn]:
        # An answer accepted before a crash is sent only once the graph has asked for it again.
        # Sent blindly, LangGraph could take it as the answer to the same tool's next question.
        delivered: set[str] = set()
        while owed := {k: v for k, v in view.accepted.items() if k not in delivered}:
            delivered |= owed.keys()
            view = yield from self._run(view, answers=owed)
        if not view.top.snapshot.tasks:
            self.records.lease.settle()
        return view.turn()

    def _close(self, view: ThreadView) -> Steps[None]:
        if needs_middleware(view):
            view = yield from self._run(view, closing=True)
            if owed := accepted_for_tools(view):
                view = yield from self._run(view, answers=owed, closing=True)
        if updates := closing_updates(view):
            agent = self.agent
            yield _either(
                agent.bulk_update_state, agent.abulk_update_state, self._config(), updates
            )

    def _run(
        self,
        view: ThreadView,
        graph_input: Any = None,
        *,
        answers: Mapping[str, Any] | None = None,
        closing: bool = False,
    ) -> Steps[ThreadView]:
        journal = RunJournal(self.records, view, answers or {}, closing=closing)
        options = {
            "config": self._config(**{JOURNAL_KEY: journal}),
            "context": self._context,
            "control": journal.control,
            "durability": "sync",
            "interrupt_after": "*" if closing else None,
        }
        try:
            yield RunGraph(Command(resume=answers) if answers else graph_input, options)
        except GraphDrained:
            if not closing and not journal.failure:
                raise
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
