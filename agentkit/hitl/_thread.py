"""What can be done with a thread, written once for `Conversation`, the route, sync and async."""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.constants import END, START
from langgraph.errors import GraphDrained, is_invalid_resume
from langgraph.types import Command
from pydantic import ValidationError

from agentkit._calls.run import RUN_KEY
from agentkit._errors import AgentConfigError, InvalidAnswerError, StaleAnswerError, ThreadBusyError
from agentkit._ledger import Ledger, MemoryStore, index_in, store_in
from agentkit._model_calls import is_refused_request
from agentkit._steps import Steps, Wait, either
from agentkit._text import explain
from agentkit._upstream import MODEL_NODE, Graph, refuses_checkpoints
from agentkit.hitl._answers import (
    match_questions,
    only_for_staff,
    refuse_if_with_staff,
    resume_values,
)
from agentkit.hitl._books import Books
from agentkit.hitl._case import Case
from agentkit.hitl._cases import Cases
from agentkit.hitl._closing import cancelled_results, last_writes, needs_middleware
from agentkit.hitl._delivery import delivery_messages, takes_deliveries, told_without_a_run
from agentkit.hitl._fencing import fenced
from agentkit.hitl._graph_run import GraphRun
from agentkit.hitl._guard import RunGraph
from agentkit.hitl._question import Level, Question
from agentkit.hitl._reader import CLOSING_KEY, read_view, thread_config, with_records
from agentkit.hitl._records import Records
from agentkit.hitl._rewinding import dropped_from, refuse_past_an_effect, removed_from, turn_of
from agentkit.hitl._shared_reads import SharedReads
from agentkit.hitl._types import Answer, PendingCall, Turn
from agentkit.hitl._view import ThreadView
from agentkit.middlewares.client_tool import Definition

# Half a second in all: enough for a closed stream or a killed process to let go.
_LOCK_WAITS = (0.01, 0.04, 0.1, 0.15, 0.2)


class Thread:
    """One caller's use of one thread. A driver carries out its steps, and then releases it."""

    def __init__(
        self, agent: Graph, thread_id: str, ledger: Ledger | None, context: Any, user: str | None
    ) -> None:
        saver = cast("BaseCheckpointSaver[Any]", agent.checkpointer)
        store = store_in(ledger, thread_id) if ledger else MemoryStore(saver, thread_id)
        self._reads = SharedReads()
        self._saver = self._reads.over(fenced(saver, store.lock))
        self.agent, self.id, self.context = (
            agent.copy({"checkpointer": self._saver}),
            thread_id,
            context,
        )
        self.records = Records(store, agent, thread_id, user)
        cases = Cases(index_in(ledger, self.records.agent), self._saver.serde) if ledger else None
        self._cases, self.books = cases, Books(self.records, cases)
        self.client_tools: list[Definition] | None = None
        self.page_context: str | None = None
        self.stays_marked = False
        """Whether its caller has more to do after a run, which a sweep must know of."""
        self._running: GraphRun | None = None

    def release(self) -> None:
        self.records.store.lock.release()

    def send(self, read_input: Callable[[], dict[str, Any]]) -> Steps[Turn]:
        graph_input = yield Wait(read_input)  # first, so that bad input cancels nothing
        return (yield from self.start((yield from self.hold()), graph_input)).turn()

    def resume(self, answers: Sequence[Answer]) -> Steps[Turn]:
        view = yield from self.hold()
        try:
            matched = match_questions(view, answers)
        except StaleAnswerError:
            for answer in answers if self._cases else ():  # a detached review shows no question
                case = yield Wait(partial(cast("Cases", self._cases).by_card, answer.id))
                if case and case.is_open and case.thread_id == self.id:
                    raise only_for_staff(case.name) from None
            raise
        if late := [question.call.name for question, _ in matched if question.is_expired]:
            yield from self.proceed(view)
            raise StaleAnswerError(
                f"The deadline for {late[0]!r} has passed, so the call was closed as expired. "
                "No answer in this batch was used; recover() returns the thread as it is now."
            )
        return (yield from self.answer(view, matched)).turn()

    def cancel(self, *, force: bool = False) -> Steps[Turn]:
        view = yield from self.close((yield from self.hold(force=force)))
        if self.books.has_ledger and any(c.is_open for c in (yield Wait(self.records.cases))):
            yield from self.mark()
            yield Wait(partial(self.books.withdraw, detached=True))
            for case in (yield Wait(partial(self.books.balance, view))):
                if case.status == "withdrawn":
                    view = yield from self.deliver(view, case, closing=True)
        return (yield from self._finish(view)).turn()

    def recover(self) -> Steps[Turn]:
        self.books.needs_balancing = True  # which also enters a thread of format 1 in the books
        view = yield from self.hold()
        # The run stays its starter's, who must not get to approve what it asks for.
        self.records.user = (yield Wait(self.records.store.marked_user)) or self.records.user
        return (yield from self.proceed(view)).turn()

    def rewind(self, message_id: str | None) -> Steps[Turn]:
        return (yield from self.drop((yield from self.hold()), message_id)).turn()

    def drop(self, view: ThreadView, message_id: str | None) -> Steps[ThreadView]:
        """Drop a message of the user's, and all that came after it."""
        first = dropped_from(view, message_id)[0].id
        if view.deliveries and not view.is_closing:  # staff's decision is no turn of the user's
            view = yield from self.proceed(view)
        dropped = dropped_from(view, first)
        yield Wait(partial(refuse_past_an_effect, view, dropped, self.records))
        yield from self.mark()
        yield Wait(partial(self.books.withdraw_unseen, {message.id for message in dropped}))
        view = yield from self.close(view)
        removals = [RemoveMessage(str(message.id)) for message in removed_from(view, first)]
        yield self._update(view.top, {"messages": removals}, START)
        return (yield from self._finish((yield from self._end_steps((yield from self.view())))))

    def delete(self) -> Steps[None]:
        view = yield from self.hold()
        yield Wait(partial(self.books.refuse_if_in_doubt, view))
        # Whatever a kill leaves, no review lacks its thread, and no open call its rows.
        yield Wait(self.records.store.delete_questions)
        yield either(self._saver.delete_thread, self._saver.adelete_thread, self.id)
        said = [m.id for m in view.top.messages if m.id and isinstance(m, HumanMessage)]
        yield Wait(partial(self.records.delete_all, said))

    def remembered(self) -> Steps[list[str]]:
        return sorted({row.name for row in (yield Wait(self.records.remembered))})

    def forget(self, name: str | None) -> Steps[None]:
        yield from self._acquire()
        keys = [
            row.key for row in (yield Wait(self.records.remembered)) if name in (None, row.name)
        ]
        yield Wait(partial(self.records.store.remove, keys))

    def start(self, view: ThreadView, graph_input: dict[str, Any]) -> Steps[ThreadView]:
        view = yield from self.close((yield from self.make_way(view)))
        return (yield from self._finish((yield from self._run(view, graph_input))))

    def make_way(self, view: ThreadView) -> Steps[ThreadView]:
        """Before a new message, which must not cancel what is with staff or comes from them."""
        refuse_if_with_staff(view)
        if view.staff_questions or view.owes_an_ending:
            refuse_if_with_staff(view := (yield from self.proceed(view)))
        return view

    def deliver(self, view: ThreadView, case: Case, *, closing: bool = False) -> Steps[ThreadView]:
        """Bring a detached case's ending to a thread that has nothing open."""
        case = yield Wait(partial(self.books.name_its_call, case))
        if takes_deliveries(self.agent):
            update = {"messages": delivery_messages(case)}
            yield self._update(view.top, update, MODEL_NODE, closing=closing)
            view = yield from self.view()
            view = yield from (self.close(view) if closing else self.proceed(view))
        else:
            yield self._update(view.top, told_without_a_run(case, view), START)
            view = yield from self._end_steps((yield from self.view()))
        yield Wait(partial(self.books.balance, view, [case.id]))
        return view

    def answer(
        self,
        view: ThreadView,
        matched: Sequence[tuple[Question, Answer]],
        *,
        one_step: bool = False,
    ) -> Steps[ThreadView]:
        values = yield Wait(partial(resume_values, matched))
        yield from self.mark()
        # From here on a crash cannot lose the answers, and no others can replace them.
        accepted = yield Wait(partial(self.records.accept, [q for q, _ in matched], values))
        view = replace(view, accepted={**view.accepted, **accepted})
        view = yield from self._run(view, deliver=values, one_step=one_step)
        return view if one_step else (yield from self._finish(view))

    def end(self, view: ThreadView) -> Steps[ThreadView]:
        return (yield from self._finish((yield from self.close(view))))

    def proceed(self, view: ThreadView) -> Steps[ThreadView]:
        if view.is_closing:
            return (yield from self.end(view))
        if view.can_proceed:
            view = yield from self._run(view)
        return (yield from self._finish(view))

    def stop_after_step(self) -> bool:
        """Ask the run to stop. Returns whether it can be cut off with no approved tool at work."""
        if self._running:
            self._running.stop_after_step()
        return not (self._running and self._running.attempts_under_way)

    def pending(self) -> Steps[list[PendingCall]]:
        return (yield from self.view()).pending

    def view(self) -> Steps[ThreadView]:
        with self._reads.noting():
            view = yield from read_view(self.agent, self.records)
        if view.top.snapshot.tasks:  # reading applied their writes, and more may be stored
            self._reads.forget()
        self.books.see(view)
        return view

    def hold(self, *, force: bool = False) -> Steps[ThreadView]:
        yield from self._acquire(force=force)
        return (yield from self.take_stock())

    def take_stock(self) -> Steps[ThreadView]:
        """The view for whoever has just taken the thread."""
        view = yield from self.view()
        if any(q.is_overdue or not q.is_on_record for q in view.waiting if q.is_for_staff):
            yield Wait(partial(self.books.balance, view))
            view = yield Wait(partial(with_records, view.top, view.questions, self.records))
        return view

    def mark(self) -> Steps[None]:
        if self.books.has_ledger and not self.books.is_marked:
            yield Wait(self.books.mark)

    def _acquire(self, *, force: bool = False) -> Steps[None]:
        waits, lock = iter(_LOCK_WAITS), self.records.store.lock
        while not (yield Wait(lock.try_acquire)):
            if (seconds := next(waits, None)) is None:
                if force and (yield Wait(partial(lock.try_acquire, force=True))):
                    return
                raise ThreadBusyError(
                    f"Thread {self.id!r} is running for another caller. Nothing was "
                    "changed; try again when it has stopped. If it hangs, use cancel(force=True)."
                )
            yield either(time.sleep, asyncio.sleep, seconds)

    def _finish(self, view: ThreadView) -> Steps[ThreadView]:
        # An answer accepted before a crash is sent only once the graph has asked for it again.
        # Sent blindly, LangGraph could take it as the answer to the same tool's next question.
        delivered: set[str] = set()
        while owed := view.accepted.keys() - delivered:
            delivered |= owed
            view = yield from self._run(view, deliver=owed)
        yield Wait(partial(self.books.finish, view, stays_marked=self.stays_marked))
        return view

    def close(self, view: ThreadView) -> Steps[ThreadView]:
        if view.top.snapshot.tasks:
            self.books.needs_balancing = True
            yield from self.mark()
        if view.staff_questions and self.books.has_ledger:
            yield Wait(partial(self.books.withdraw, detached=False))
            view = yield Wait(partial(with_records, view.top, view.questions, self.records))
        if view.top.snapshot.tasks and not view.is_closing:
            # From here on a crash cannot reopen the questions, or set the run going again.
            yield Wait(partial(self.records.accept_cancel, view.top.checkpoint_id))
        if needs_middleware(view):
            view = yield from self._run(view, closing=True)
            if owed := [q.id for q in view.answered if q.call.kind == "client_tool"]:
                view = yield from self._run(view, deliver=owed, closing=True)
        view = yield from self._end_steps(view)
        if results := cancelled_results(view, view.top):  # calls that no task stood for
            yield self._update(view.top, {"messages": results}, START)
            view = yield from self._end_steps((yield from self.view()))
        return view

    def _end_steps(self, view: ThreadView) -> Steps[ThreadView]:
        saver = self._saver
        while level := next((each for each in view.top.walk() if each.snapshot.tasks), None):
            config = level.snapshot.config
            for task_id, writes in last_writes(view, level).items():
                yield either(saver.put_writes, saver.aput_writes, config, writes, task_id)
            yield self._update(level, None, END)  # applies the writes of the finished tasks
            view = yield from self.view()
        return view

    def _update(self, level: Level, values: Any, as_node: str, *, closing: bool = True) -> Wait:
        self._reads.forget()
        marks = {CLOSING_KEY: True} if closing else {}
        config = thread_config(self.id, checkpoint_ns=level.namespace, **marks)
        return either(self.agent.update_state, self.agent.aupdate_state, config, values, as_node)

    def _run(
        self,
        view: ThreadView,
        graph_input: Any = None,
        *,
        deliver: Collection[str] = (),
        closing: bool = False,
        one_step: bool = False,
    ) -> Steps[ThreadView]:
        yield from self.mark()
        run = self._running = GraphRun(self.books, view, closing=closing)
        run.client_tools, run.page_context = self.client_tools, self.page_context
        self.records.turn = turn_of(graph_input["messages"] if graph_input else view.top.messages)
        answers = run.answers_by_position(deliver)
        options = {
            "config": thread_config(
                self.id, **{RUN_KEY: run}, **({CLOSING_KEY: True} if closing else {})
            ),
            "context": self.context,
            "control": run.control,
            "durability": "sync",
            "interrupt_after": "*" if closing or one_step else None,
        }
        try:
            given = Command(resume=answers) if answers else graph_input
            yield RunGraph(self.agent, run, given, options)
        except GraphDrained:
            if not closing and not run.failure:
                raise
        except AttributeError as error:
            if not refuses_checkpoints(error):
                raise
            raise AgentConfigError(
                "A graph with checkpointer=False ran inside this one, and LangGraph cannot do that "
                "while it saves each step. Take checkpointer=False off the inner graph."
            ) from error
        except ValidationError as error:
            if not is_invalid_resume(error):
                raise
            # A validator in code refused what its JSON Schema allowed: reopen the question.
            approvals = {question.id for question in view.approvals if not question.asker}
            still_shown = (yield from self.view()).accepted.keys() & (set(deliver) or approvals)
            yield Wait(partial(self.records.withdraw, still_shown))
            raise InvalidAnswerError(
                f"An answer was refused, and its question is still open: {explain(error)}"
            ) from None
        except Exception as error:
            if is_refused_request(error):  # so no sweep sends it again
                self.books.needs_balancing = True
                yield Wait(partial(self.books.finish, (yield from self.view()), stays_marked=False))
            raise
        if run.failure:
            raise run.failure
        self.books.needs_balancing |= run.has_unfinished_attempts
        if obstacles := run.obstacles():
            yield Wait(partial(self.books.take_back, view, obstacles))
        # An earlier answer's trouble is no fault of those just given, which have taken effect.
        if reasons := [why for key, why in obstacles.items() if not deliver or key in deliver]:
            raise InvalidAnswerError(
                f"{reasons[0]} It did not run, and its question is still open: "
                "reject it, edit it, or answer again once the agent can run it."
            )
        return (yield from self.view())
