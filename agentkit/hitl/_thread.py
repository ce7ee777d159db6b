"""What can be done with a thread, written once for `Conversation`, `Inbox` and the route."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from datetime import datetime
from typing import Any, Literal, TypeAlias

from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langchain_core.runnables import RunnableConfig
from langgraph.channels import BinaryOperatorAggregate
from langgraph.constants import END, START
from langgraph.errors import GraphDrained, is_invalid_resume
from langgraph.types import Command
from pydantic import ValidationError

from agentkit import _errors as errors
from agentkit import _upstream as upstream
from agentkit._calls.answers import invalid_answer, read_answer
from agentkit._calls.arguments import InvalidArguments
from agentkit._calls.call import RUN_KEY, Abort, Run, could_not_run
from agentkit._errors import InvalidAnswerError, NotAllowedError, StaleAnswerError, ThreadBusyError
from agentkit._ledger import Ledger, sql
from agentkit._ledger.record import CallRecord, timestamp
from agentkit._ledger.store import Caller, Change, ThreadStore
from agentkit._messages import turn_of
from agentkit._refusals import is_an_outage, is_refused_request
from agentkit._steps import Steps, Wait, blocking, either
from agentkit._text import explain, say, shorten
from agentkit._upstream import Graph
from agentkit.hitl import _endings as endings
from agentkit.hitl._restoring import learn_from_the_thread, tell_of_lost_reviews
from agentkit.hitl._rewinding import dropped_from, refuse_past_an_effect, removed_from
from agentkit.hitl._running import LOCKS_KEY, LockedSaver, RunGraph
from agentkit.hitl._types import Answer, Turn
from agentkit.hitl._view import CLOSING_KEY, DeployedRule, GraphState, Pause, ThreadView
from agentkit.middlewares.audit import send_unsent
from agentkit.middlewares.client_tool import Definition

Answers: TypeAlias = Sequence[Answer]
Goal: TypeAlias = Literal["end", "step", "close"]
"""How far a run goes: all the way, one step, or one step in which no tool may start."""

_METHODS = {
    "approval": "approve(), edit(), reject() or respond()",
    "client_tool": "result() or error()",
    "interrupt": "answer()",
}


def thread_config(thread_id: str, **extra: Any) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id, **extra}}


class Thread:
    """One caller's use of one thread. A driver carries out its steps, and then releases it."""

    def __init__(
        self,
        agent: Graph,
        thread_id: str,
        ledger: Ledger | None,
        context: Any = None,
        caller: Caller | None = None,
    ) -> None:
        self.id, self.context = thread_id, context
        self.store = ThreadStore(ledger, agent.checkpointer, thread_id, agent.get_name(), caller)
        self.store.has_context = context is not None
        self._saver = LockedSaver(agent.checkpointer, self.store)
        self.release = self.store.release
        self.agent = agent.copy({"checkpointer": self._saver, "auto_validate": False})
        self.client_tools: list[Definition] | None = None
        self.page_context: str | None = None
        self.as_progress: Callable[[Any], Any] | None = None
        """If set, a stream also gives what this makes of each thing that a tool writes to it."""
        self.has_more_to_do = False
        """Whether its caller goes on after a run, so that a sweep must still find it then."""
        self._delivered: set[str | None] = set()
        self._run: Run | None = None

    # What each method of `Conversation` does

    def send(self, read_input: Steps[dict[str, Any]]) -> Steps[Turn]:
        graph_input = yield from read_input  # first, so that bad input cancels nothing
        return (yield from self.start((yield from self.hold()), graph_input)).turn()

    def read(self) -> Steps[Turn]:
        yield blocking(self.store.read)
        return (yield from self.view()).turn()

    def resume(self, answers: Answers) -> Steps[Turn]:
        view = yield from self.hold()
        ids = [getattr(answer, "id", None) for answer in answers]
        if late := [p for p in view.answered if p.id in ids and p.question.status == "expired"]:
            yield from self.proceed(view)
            raise StaleAnswerError(self._say("error.expired", name=late[0].call.name))
        return (yield from self.answer(view, answers)).turn()

    def cancel(self, *, force: bool = False) -> Steps[Turn]:
        view = yield from self.close((yield from self.hold(force=force)))
        yield from self._leave_behind(view)
        for record in self.store.matching(lambda record: record.undelivered):
            yield from self.mark()
            record = yield blocking(self.store.change, record, CallRecord.cancel)
            if record.detached and record.detached.status == "withdrawn":
                view = yield from self.deliver(view, record, closing=True)
        return (yield from self._finish(view)).turn()

    def withdraw(self, review_id: str) -> Steps[Turn]:
        def its_record() -> CallRecord:
            for record in self.store.matching(lambda record: record.is_live):
                if (review := record.for_staff) and review_id in (review.id, review.current_id):
                    return record
            raise StaleAnswerError(self._say("error.no_review", id=shorten(repr(review_id), 80)))

        def withdraw(record: CallRecord) -> None:
            record.cancel()
            if (review := record.for_staff) and review.status == "approved" and not record.attempt:
                review.close("withdrawn")  # a later layer's question was open
            if not review or review.status != "withdrawn":
                raise StaleAnswerError(self._say("error.too_late", name=record.name))

        yield blocking(self.store.read)
        withdraw(deepcopy(its_record()))  # so that "too late" does not wait for the lock
        view = yield from self.hold()
        yield from self.mark()
        record = yield blocking(self.store.change, its_record(), withdraw)
        # What waits for something else, or for a context that this caller lacks, is a sweep's.
        if record.undelivered and record.undelivered.delivery_id not in view.delivery_ids:
            if view.is_idle:
                view = yield from self.deliver(view, record, closing=True)
        elif len(view.open_calls) <= 1 and len(view.pauses) <= 1:
            view = yield from self.end(view)
        elif self.context is not None or not self.store.has_context:
            view = yield from self.proceed(view)
        return view.turn()

    def recover(self) -> Steps[Turn]:
        return (yield from self.proceed((yield from self.hold()))).turn()

    def rewind(self, message_id: str | None) -> Steps[Turn]:
        return (yield from self.drop((yield from self.hold()), message_id)).turn()

    def delete(self, *, force: bool = False) -> Steps[None]:
        view = yield from self._hold_to_delete(force)
        for record in self.store.matching(lambda record: record.is_live):
            if record.is_started or (record.unknown and record.unknown.is_open):
                raise NotAllowedError(self._say("error.delete_unknown", name=record.name))
        yield from self._require_all_sent(view.top.values)
        yield from self._intend("delete")
        yield from self._erase(view)

    def _hold_to_delete(self, force: bool) -> Steps[ThreadView]:
        """With `force`, what cannot be read counts as empty."""
        if force:
            self.store.skips_unreadable = True
            yield from self.store.acquire()
            yield blocking(self.refuse_beside_a_plain_run)
        try:
            return (yield from (self.view() if force else self.hold()))
        except Exception as error:
            if not _is_unreadable(error):
                raise
            # This fails too if the fault is the caller's, as with the wrong kind of checkpointer.
            empty = yield either(self.agent.get_state, self.agent.aget_state, upstream.NO_THREAD)
            if not force:
                raise NotAllowedError(self._say("error.delete_unreadable", id=self.id)) from error
        return ThreadView(GraphState(self.agent, empty), self.store, {})

    def _require_all_sent(self, state: Mapping[str, Any]) -> Steps[None]:
        if not (yield from send_unsent(endings.layers_of(self.agent), state)):
            raise NotAllowedError(self._say("error.delete_unsent"))

    def remembered(self) -> Steps[list[str]]:
        return sorted({record.name for record in (yield from self._remembered())})

    def forget(self, name: str | None) -> Steps[None]:
        def forget(record: CallRecord) -> None:
            for question in record.questions:
                question.is_remembered = False

        yield from self.store.acquire()
        named = [each for each in (yield from self._remembered()) if name in (None, each.name)]
        yield blocking(self.store.change_all, [(each, forget) for each in named])

    def _remembered(self) -> Steps[list[CallRecord]]:
        yield blocking(self.store.read, sql.READ_REMEMBERED)
        return self.store.matching(lambda record: any(q.is_remembered for q in record.questions))

    # Reading the thread, and taking it over

    def view(self, *, with_records: bool = True) -> Steps[ThreadView]:
        agent, reads, config = self.agent, self._saver, thread_config(self.id)
        for each in (reads.spare, reads.latest, reads.paused, reads.sends):
            each.clear()
        snapshot = yield either(agent.get_state, agent.aget_state, config, subgraphs=True)
        top = GraphState(agent, snapshot)
        view = ThreadView(top, self.store, dict(reads.sends))
        if view.is_idle:  # or reading has applied its tasks' writes, and more may be stored
            reads.spare |= reads.latest
        keys = []
        for state, task in [(each, task) for each in top.walk() for task in each.open_tasks]:
            if task.state is None and len(task.interrupts) > 1:  # they arrive in any order
                inner = upstream.task_namespace(state.namespace, task)
                config = thread_config(self.id, checkpoint_ns=inner)
                saved = yield either(self._saver.get_tuple, self._saver.aget_tuple, config)
                calls = (upstream.lone_call(send.arg) for send in upstream.sends_in(saved))
                view.call_order.extend(call["id"] for call in calls if call)
            keys += view.unread_keys(task)
        if keys and with_records:  # all that a pause needs is live, unless something has gone wrong
            yield blocking(self.store.read, sql.READ_KEYS, keys)
        return view

    def hold(self, *, force: bool = False) -> Steps[ThreadView]:
        yield from self.store.acquire(force=force)
        return (yield from self.take_over(force=force))

    def take_over(self, *, force: bool = False) -> Steps[ThreadView]:
        """For whoever has just locked the thread: end what its last holder could not."""
        view, row = (yield from self.view()), self.store.row
        if row.intent == "delete":
            yield from self._erase(view)
            return (yield from self.view())
        if row.locks == 1 and not row.due_at:  # so that `list_threads` tells the truth of it
            if at := view.top.snapshot.created_at:
                row.updated_at = timestamp(datetime.fromisoformat(at))
            self.store.is_erased = not (at or self.store.records)
        locks: Any = (view.top.snapshot.metadata or {}).get(LOCKS_KEY, 0)
        if is_behind := locks >= row.locks:
            row.locks = locks + 1
            yield blocking(tell_of_lost_reviews, view)
        if view.pauses or self.store.records:
            yield blocking(self._catch_up, view, force)
            yield from self._leave_behind(view, is_behind=is_behind)
        if row.intent == "rewind":
            # It had got that far, or is too late.
            with suppress(errors.AgentConfigError, NotAllowedError):
                return (yield from self.drop(view, row.intent_target))
            return (yield from self.end(view))
        return view

    def refuse_beside_a_plain_run(self) -> None:
        """That takes no lock on the thread, but one on each call that has a record."""
        for record in self.store.matching(lambda record: record.is_started):
            (lock := self.store.lock_named(self.id, record.key)).read()
            if not lock.is_free:
                raise ThreadBusyError(f"A plain run is calling {record.name!r} on this thread.")

    def _catch_up(self, view: ThreadView, force: bool) -> None:
        """With the time that has passed, and with any attempt that was cut off."""

        def catch_up(record: CallRecord) -> None:
            if record.open_question:
                record.open_question.expire()
            if record.attempt and not record.attempt.get("safe_to_repeat", True):
                record.give_up()

        if not force:
            self.refuse_beside_a_plain_run()
        # A review or a deadline that only the checkpoint shows must be found by inbox and sweep.
        # So must a question from format 2 that has been matched to its call.
        ours, known = (None, self.store.ledger_id()), self.store.matching(lambda r: r.version)
        lost = (p.record for p in view.pauses if p.question.asked.get("ledger") in ours)
        lost = (each for each in lost if each.for_staff or each.due_at or not each.place)
        for record in (*known, *(each for each in lost if not each.version)):
            if record.is_live:
                self.store.change(record, catch_up)

    def _leave_behind(self, view: ThreadView, *, is_behind: bool = False) -> Steps[None]:
        """Finish the records of the calls that the thread has gone on from."""

        def leave(record: CallRecord) -> None:
            has_left, is_detached = view.has_left(record, self._delivered), record.undelivered
            if view.is_older_than(record) and has_left:
                record.abandon()
            elif record.may_yet_run and (has_left or (is_behind and is_detached)):
                learn_from_the_thread(record, view, is_behind=is_behind)
            if has_left:
                record.finish()

        for record in self.store.matching(lambda record: record.version and record.is_live):
            if is_behind or view.has_left(record, self._delivered):
                yield blocking(self.store.change, record, leave)

    def mark(self) -> Steps[None]:
        """Before the thread is changed, so that a sweep finds it if this run fails."""
        row, self.store.is_erased = self.store.row, False
        row.updated_at = timestamp()
        if not self.has_more_to_do:
            was_put_off, row.due_at, row.tries = row.tries, row.updated_at, 0
            if was_put_off:
                yield blocking(self.store.save_row)

    def _intend(self, intent: str, target: str | None = None) -> Steps[None]:
        """From here on a crash cannot undo it: the thread's next holder goes on with it."""
        yield from self.mark()
        self.store.row.intent, self.store.row.intent_target = intent, target
        yield blocking(self.store.save_row)

    # Running it

    def start(self, view: ThreadView, graph_input: dict[str, Any]) -> Steps[ThreadView]:
        for key in graph_input.keys() - {"messages", "client_tools"}:
            _require_it_to_merge(self.agent.channels[key], key, view.top.values, graph_input[key])
        view = yield from self.close((yield from self.clear_for_a_message(view)))
        return (yield from self._finish((yield from self._run_graph(view, graph_input))))

    def clear_for_a_message(self, view: ThreadView) -> Steps[ThreadView]:
        """A new message must not cancel what is with staff, or comes from them."""
        refuse_if_with_staff(view)
        if view.owes_an_ending:
            refuse_if_with_staff(view := (yield from self.proceed(view)))
        return view

    def answer(self, view: ThreadView, answers: Answers, goal: Goal = "end") -> Steps[ThreadView]:
        matched = _match(view, answers)
        checks = ((pause.record, self._accepting(view, pause, given)) for pause, given in matched)
        changes = yield blocking(list, checks)
        yield from self.mark()
        # From here on a crash cannot lose the answers, and no others can replace them.
        yield blocking(self.store.change_all, changes)
        answered = [pause.id for pause, _ in matched]
        view = yield from self._run_graph(view, deliver=answered, goal=goal)
        return view if goal == "step" else (yield from self._finish(view))

    def _accepting(self, view: ThreadView, pause: Pause, answer: Answer) -> Change:
        """Checks the answer at once, so that nothing runs if any of a batch is refused."""
        accepted, kind, language = deepcopy(pause.question), pause.call.kind, self.store.language
        if answer.kind != kind:
            why = f"its kind is {kind!r}, so use {_METHODS[kind]}"
            raise invalid_answer(accepted, why, language)
        accepted.accept(read_answer(accepted, answer.value, self.store))
        if accepted.status == "approved" and (accepted.asker or accepted.edit is not None):
            try:
                DeployedRule(accepted, view, self.context).check(accepted)
            except InvalidArguments as problem:
                raise invalid_answer(accepted, problem, language) from None

        def accept(record: CallRecord) -> None:
            if record.open_question != pause.question:
                raise StaleAnswerError(say("error.just_answered", language, name=pause.call.name))
            record.questions[record.questions.index(pause.question)] = accepted

        return accept

    def proceed(self, view: ThreadView) -> Steps[ThreadView]:
        if view.is_closing:
            return (yield from self.end(view))
        if view.can_proceed:
            view = yield from self._run_graph(view)
        return (yield from self._finish(view))

    def stop_after_step(self) -> bool:
        """Ask the run to stop. Returns whether it can be cut off with no approved tool at work."""
        if self._run:
            self._run.control.request_drain()
        return not (self._run and self._run.attempts_under_way)

    def deliver(self, view: ThreadView, record: CallRecord, closing: bool) -> Steps[ThreadView]:
        """Bring a detached question's ending to a thread that has nothing open."""
        self._delivered.add(record.detached.delivery_id if record.detached else None)
        if endings.takes_deliveries(self.agent):
            # Past the `after_model` hooks, which have seen and counted the call already.
            update = {"messages": endings.delivery_messages(record)}
            yield self._update(view.top, update, upstream.model_turn_end(self.agent), closing)
            view = yield from self.view()
            return (yield from (self.end(view) if closing else self.proceed(view)))
        yield self._update(view.top, (yield from endings.told_without_a_run(record, view)), START)
        return (yield from self.end((yield from self.view())))

    def _finish(self, view: ThreadView) -> Steps[ThreadView]:
        # An answer accepted before a crash is sent only once the graph has asked for it again.
        # Sent blindly, LangGraph could take it as the answer to the same tool's next question.
        sent: set[str] = set()
        while owed := {pause.id for pause in view.answered} - sent:
            sent |= owed
            view = yield from self._run_graph(view, deliver=owed)
        yield from self._rest(view)
        return view

    def _rest(self, view: ThreadView) -> Steps[None]:
        """The run has gone as far as it can, so sweeps owe it only what is undelivered."""
        yield from self._leave_behind(view)
        for record in self.store.matching(lambda record: record.version and record.is_live):
            if question := (changed := deepcopy(record)).for_staff:
                is_away = question.delivery_id not in view.delivery_ids
                question.due_at = question.closed_at if is_away and changed.undelivered else None
            if changed != record:
                yield blocking(self.store.save, changed, record)  # a newer decision stays due
        # A question that is on record says so in its own row, however it is answered.
        row, is_waiting = self.store.row, any(not each.record.version for each in view.unanswered)
        row.intent, row.intent_target, row.is_waiting = None, None, is_waiting
        if not self.has_more_to_do:
            row.due_at, row.tries = None, 0

    def _run_graph(
        self, view: ThreadView, graph_input: Any = None, deliver: Any = (), goal: Goal = "end"
    ) -> Steps[ThreadView]:
        """`deliver` holds the ids of the questions whose answers are new."""
        yield from self.mark()
        closing, output = goal == "close", None
        self._delivered |= view.delivery_ids
        run = self._run = Run(
            store=self.store,
            turn=turn_of(graph_input["messages"] if graph_input else view.top.messages),
            closing=closing,
            paused=self._saver.paused,
            old_checkpoints=self._saver.sends,
            delivery_ids=self._delivered,
            page_context=self.page_context,
            client_tools=self.client_tools,
        )
        # Our own questions find their answers in the ledger. LangGraph hands out the others'.
        records = [pause.record for pause in view.answered if pause.id in deliver]
        theirs = (q for each in records for q in each.questions if q.is_for_langgraph)
        answers = {question.interrupt_id: question.as_replayed() for question in theirs}
        options = {
            "config": self._config(closing, **{RUN_KEY: run}),
            "context": self.context,
            "control": run.control,
            "durability": "sync",
            "interrupt_after": None if goal == "end" else "*",
        }
        try:
            given = Command(resume=answers) if answers else graph_input
            self._saver.written = None
            output = yield RunGraph(self.agent, run, view, given, options, self.as_progress)
        except Abort as abort:
            raise abort.args[0] from None
        except GraphDrained:
            if not closing and not run.failure:
                raise
        except AttributeError as error:
            if not upstream.refuses_checkpoints(error):
                raise
            raise errors.AgentConfigError(
                "A graph with checkpointer=False ran inside this one, and LangGraph cannot do that "
                "while it saves each step. Take checkpointer=False off the inner graph."
            ) from error
        except ValidationError as error:
            if not is_invalid_resume(error):
                raise
            # A validator in code refused what its JSON Schema allowed: reopen the question.
            refused = (p for p in (yield from self.view()).answered if p.question.is_positional)
            reopen: Change = lambda record: record.questions[-1].reopen()  # noqa: E731
            yield blocking(self.store.change_all, [(p.record, reopen) for p in refused])
            raise InvalidAnswerError(
                self._say("error.refused_answer", problem=explain(error))
            ) from None
        except Exception as error:
            if is_refused_request(error):  # so no sweep sends it again
                yield from self._rest((yield from self.view()))
            raise
        if run.failure:
            raise run.failure
        # An earlier answer's trouble is no fault of those just given, which have taken effect.
        if reasons := [why for key, why in run.obstacles.items() if not deliver or key in deliver]:
            raise could_not_run(reasons[0], self.store.language)
        if finished := upstream.finished_state(self.agent, output, self._saver.written):
            return ThreadView(GraphState(self.agent, finished), self.store, {})  # with no read
        view = yield from self.view()
        for pause in view.unanswered:  # some serializers drop a question's schema
            schema = self._saver.schemas.get(str(pause.question.interrupt_id))
            if schema and not pause.question.schema:
                pause.question.schema = schema
                yield blocking(self.store.save, deepcopy(pause.record), None)
        return view

    # Ending it

    def end(self, view: ThreadView, saying: AIMessage | None = None) -> Steps[ThreadView]:
        return (yield from self._finish((yield from self.close(view, saying))))

    def close(self, view: ThreadView, saying: AIMessage | None = None) -> Steps[ThreadView]:
        """Give every open call a result, and leave nothing scheduled."""
        if not (view.is_idle or view.is_closing):
            yield from self._intend("cancel", view.top.checkpoint_id)
        for record in (each for each in view.current_records if each.version):
            if not record.undelivered or record.undelivered.delivery_id in view.delivery_ids:
                yield blocking(self.store.change, record, CallRecord.cancel)
        # An answer that was given beside these calls took them for done.
        is_unfounded = view.open_calls and view.top.values.get("structured_response") is not None
        if view.open_calls:  # they pass through the middleware, which answers and audits them
            view = yield from self._run_graph(view, goal="close")
        view = yield from self._end_steps(view)
        if is_unfounded and upstream.tool_node(self.agent):
            yield self._update(view.top, {"structured_response": None}, upstream.TOOLS_NODE)
            view = yield from self._end_steps((yield from self.view()))
        # The results are for calls that no task stood for.
        if said := [*endings.cancelled_results(view.top), *filter(None, [saying])]:
            yield self._update(view.top, {"messages": said}, START)
            view = yield from self._end_steps((yield from self.view()))
        return view

    def drop(self, view: ThreadView, message_id: str | None) -> Steps[ThreadView]:
        """Drop a message of the user's, and all that came after it."""
        first = dropped_from(view, message_id)[0].id
        if view.delivery_ids and not view.is_closing:  # staff's decision is no turn of the user's
            view = yield from self.proceed(view)
        dropped = dropped_from(view, first)
        yield blocking(refuse_past_an_effect, view, dropped)
        yield from self._intend("rewind", first)
        turns = {message.id for message in dropped}
        for record in self.store.matching(lambda each: each.undelivered and each.turn in turns):
            yield blocking(self.store.change, record, CallRecord.abandon)
        view = yield from self.close(view)
        yield from self._leave_behind(view)
        removals = [RemoveMessage(str(message.id)) for message in removed_from(view, first)]
        yield self._update(view.top, {"messages": removals}, START)
        return (yield from self._finish((yield from self._end_steps((yield from self.view())))))

    def _erase(self, view: ThreadView) -> Steps[None]:
        for record in self.store.matching(lambda record: record.is_live and record.for_staff):
            record = yield blocking(self.store.change, record, CallRecord.cancel)
            yield from self._require_all_sent((yield from endings.told_without_a_run(record, view)))
        yield blocking(self.store.read, sql.READ_TO_NOTIFY)
        said = [m.id for m in view.top.messages if m.id and isinstance(m, HumanMessage)]
        yield blocking(self.store.receive, said)
        yield blocking(self.store.save_row)  # which fails if the lock is lost
        yield either(self.store.saver.delete_thread, self.store.saver.adelete_thread, self.id)
        yield blocking(self.store.erase)

    def _end_steps(self, view: ThreadView) -> Steps[ThreadView]:
        saver = self._saver
        while state := next((each for each in view.top.walk() if each.snapshot.tasks), None):
            config = state.snapshot.config
            for task_id, writes in endings.last_writes(state).items():
                yield either(saver.put_writes, saver.aput_writes, config, writes, task_id)
            yield self._update(state, None, END)  # applies the writes of the finished tasks
            view = yield from self.view()
        return view

    def _say(self, key: str, **values: object) -> str:
        return say(key, self.store.language, **values)

    def _config(self, closing: bool, **extra: Any) -> RunnableConfig:
        return thread_config(self.id, **extra, **({CLOSING_KEY: True} if closing else {}))

    def _update(self, state: GraphState, values: Any, as_node: str, closing: bool = True) -> Wait:
        self._saver.spare.clear()
        config = self._config(closing, checkpoint_ns=state.namespace)
        return either(self.agent.update_state, self.agent.aupdate_state, config, values, as_node)


def _is_unreadable(error: Exception) -> bool:
    """Whether reading a thread failed for what it holds, and not for how or when it was read."""
    is_known = isinstance(error, errors.AgentKitError) or is_an_outage(error)
    return isinstance(error, errors.HistoryLostError) or not is_known


def _require_it_to_merge(channel: Any, key: str, state: Mapping[str, Any], value: Any) -> None:
    """LangGraph stores the input first, so a reducer that raised would do so at every read."""
    try:
        if isinstance(channel, BinaryOperatorAggregate):
            trial = channel.from_checkpoint(state[key]) if key in state else channel
            deepcopy(trial).update([deepcopy(value)])
    except Exception as error:
        raise errors.AgentConfigError(
            f"The reducer of state key {key!r} raised {type(error).__name__} for the value given, "
            "so nothing was sent. Give a value of the type that the key is declared with."
        ) from error


def refuse_if_with_staff(view: ThreadView) -> None:
    if waiting := view.with_staff:
        name = waiting[0].call.name
        raise NotAllowedError(say("error.with_staff", view.store.language, name=name))


def _match(view: ThreadView, answers: Answers) -> list[tuple[Pause, Answer]]:
    if not answers or not all(isinstance(answer, Answer) for answer in answers):
        raise InvalidAnswerError(
            "resume() takes one or more answers made by pending calls, as in "
            "resume(call.approve()) or resume(*answers)."
        )
    pauses, language = {pause.id: pause for pause in view.unanswered}, view.store.language
    reviews = (record.for_staff for record in list(view.store.records.values()))
    with_staff = {key: q for q in reviews if q and q.is_open for key in (q.id, q.current_id)}
    by_id: dict[str, Answer] = {}
    for answer in answers:
        if review := with_staff.get(answer.id):
            raise NotAllowedError(say("error.for_staff", language, name=review.asked["name"]))
        if answer.id not in pauses:
            raise StaleAnswerError(say("error.not_open", language, id=shorten(repr(answer.id), 80)))
        if by_id.setdefault(answer.id, answer) != answer:
            name = pauses[answer.id].call.name
            raise InvalidAnswerError(say("error.two_answers", language, name=name))
    return [(pauses[answer.id], answer) for answer in by_id.values()]
