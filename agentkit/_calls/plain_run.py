"""Under a plain `invoke`, do for one call what a `Conversation` does for its whole thread."""

from agentkit import _upstream as upstream
from agentkit._calls.answers import read_answer
from agentkit._calls.call import Call
from agentkit._errors import HookMistakeError, ThreadBusyError
from agentkit._ledger import sql
from agentkit._ledger.record import CallRecord, Question
from agentkit._ledger.store import ThreadStore
from agentkit._steps import Steps, blocking, either


class PlainRun:
    """Reads the call's record, locks it, and enters the answer of `Command(resume=...)` there."""

    def __init__(self, call: Call, store: ThreadStore) -> None:
        self._call, self._store = call, store
        self.lock = store.lock_named(store.thread_id, call.record.key)

    def begin(self) -> Steps[None]:
        call, store, task = self._call, self._store, self._call.task
        keys = [call.origin.key, call.origin.place, task.task_id, str(call.origin.delivered_key)]
        stored = None
        if upstream.is_resuming():
            config = upstream.config_at(upstream.graph_namespace(task), task.checkpoint_id)
            saved = yield either(store.saver.get_tuple, store.saver.aget_tuple, config)
            stored = saved and upstream.paused_tasks(saved).get(task.task_id)
        read = blocking(store.read, sql.READ_KEYS, keys)
        yield read
        call.load(stored)
        if not call.has_history:
            return
        self.lock = store.lock_named(store.thread_id, call.record.key)
        yield from self.lock.acquire(f"The call to {call.proposed['name']!r}")
        if question := call.record.awaited:
            yield from self._answer(question)
        if call.record.attempt:  # another run's, which may be under way or have just ended
            yield read
            is_held = not store.is_free
            yield read  # as its holder may have gone after the first one saw the attempt
            call.load(stored)
            if call.record.is_started and is_held:
                raise ThreadBusyError(f"Thread {store.thread_id!r} is running for another caller.")

    def _answer(self, question: Question) -> Steps[None]:
        call, named = self._call, upstream.answers_by_id()
        ids = [each for each in (question.id, question.interrupt_id) if each in named]
        if question.is_overdue:
            yield blocking(call.change, lambda record: record.questions[-1].expire())
            return
        if ids:
            given = named[str(ids[0])]
        else:
            is_offered = not named and upstream.unnamed_answer() is not None
            is_its = is_offered and (yield blocking(self._is_the_only_question))
            if (given := upstream.unnamed_answer(take=True) if is_its else None) is None:
                return
        call.took_unnamed_answer = not ids
        try:
            if question.is_for_staff:
                raise HookMistakeError(
                    f"The call to {call.proposed['name']!r} did not run. A rule with `reviewers` "
                    "is answered only through Inbox.decide(), not a plain invoke."
                )
            answer = yield blocking(read_answer, question, given, self._store)

            def accept(record: CallRecord) -> None:
                # The first of two answers stands.
                if (latest := record.question(question.id)) and latest.is_open:
                    latest.is_positional |= bool(ids and latest.interrupt_id)
                    latest.accept(answer)

            yield blocking(call.change, accept)
        finally:
            yield from call.erase_unnamed_answer()

    def _is_the_only_question(self) -> bool:
        """LangGraph checks this too, but `update_state` makes it forget what was asked."""
        call = self._call
        if call.shown:
            return True
        self._store.read()
        beside = self._store.matching(lambda each: each.reply_id == call.record.reply_id)
        return sum(bool(each.awaited) for each in beside) == 1
