"""One tool call as its task runs: its record, and the result that the record calls for."""

import json
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeAlias, cast
from uuid import NAMESPACE_OID, uuid5
from weakref import WeakValueDictionary

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp
from langgraph.runtime import ExecutionInfo, RunControl
from langgraph.types import Interrupt

from agentkit import _marks as marks
from agentkit import _upstream as upstream
from agentkit._calls.answers import decided_arguments
from agentkit._calls.arguments import Arguments, InvalidArguments, Parameters
from agentkit._errors import AgentKitError, HookMistakeError, InvalidAnswerError
from agentkit._ledger.record import DECISION_KEY, Attempt, CallRecord, Question
from agentkit._ledger.store import Change, ThreadStore
from agentkit._messages import (
    ToolResult,
    error_message,
    message_in,
    result_for,
    turn_of,
    with_update,
)
from agentkit._steps import Steps, T, blocking, either
from agentkit._text import plain, say
from agentkit._upstream import StoredTask, TaskResult

Check: TypeAlias = Callable[[str, dict[str, Any]], ToolResult | None]

RUN_KEY = "__agentkit_run"
# In the metadata of a model call that a wrap hook makes for itself.
ASIDE_KEY = "agentkit_aside"
IN_REVIEW = "in_review"
_ABOUT_A_CALL = ("tool_call_id", "name", "given_args")

CANCELLED_UNRUN = say("result.cancelled", "en")
CANCELLED_OPEN = say("result.cancelled_open", "en")
EXPIRED = say("result.expired", "en")
CUT_SHORT = "This call was cut short, and what it had done by then stands."
_LOST = "The record of this call's review has been lost, so it will not run. It must be asked anew."
_SENT = (
    "This call was sent to staff for review. It has not run. Tell the user so, and do not call it "
    "again: its result will come in a later turn."
)
_REVIEWED = "Staff have reviewed this same call already, so it was not sent or run a second time."
_JOINED = "This same call has gone to staff already. It was not run a second time."
_RAN = "This call ran, but its result could not be passed on. Do not make it a second time."
_NOT_AGAIN = "It was not run again, because one approval allows one attempt."
_UNKNOWN = (
    "The outcome of this call is unknown: {}, and may have taken effect. "
    f"{_NOT_AGAIN} Tell the user that it has to be checked; say neither that it happened nor "
    "that it did not."
)
_WHY_UNKNOWN = {
    "started": "it was cut off as it ran",
    "paused": "it paused midway",
    "unknown": "it got no clear answer",
}
_UNANSWERED = {
    "expired": ("expired", EXPIRED),
    "withdrawn": ("cancelled", CANCELLED_UNRUN),
    "lost": ("cancelled", _LOST),
    "joined": (IN_REVIEW, _JOINED),
}

# By `id`. A reply that is read back from a checkpoint is another object.
_new_replies: WeakValueDictionary[int, AIMessage] = WeakValueDictionary()


def note_new_replies(result: T) -> T:
    """The calls of a reply that has just come have no record, so a plain run need not look."""
    for message in getattr(getattr(result, "model_response", result), "result", ()):
        _new_replies[id(message)] = message
    return result


class Origin(NamedTuple):
    """Where a call comes from. Unlike its task's id, this outlasts `update_state` and a replay."""

    key: str
    call: ToolCall
    place: str = ""
    """Like `key`, but the same after the history before its reply has been trimmed."""
    reply: AIMessage | None = None
    turn: str | None = None

    @classmethod
    def of(cls, thread_id: object, messages: Sequence[Any], calls: Sequence[ToolCall]) -> "Origin":
        """Of the last of `calls`. Providers repeat ids, so its id is only part of what names it."""
        call = calls[-1]
        ours = (n for n in reversed(range(len(messages))) if _proposes(messages[n], call))
        reply = messages[n] if (n := next(ours, None)) is not None else None
        ids = [m.id for m in (messages if n is None else messages[: n + 1])[-2:]]
        parts = plain([call["id"], call["name"], call["args"], calls.count(call)])
        # Half an emoji comes back from a checkpoint as "?".
        what = json.dumps(parts, sort_keys=True, ensure_ascii=False).encode(errors="replace")
        place = uuid5(NAMESPACE_OID, ascii((str(thread_id), ids[-1:], what)))
        # A cached reply keeps its id, so the message before it counts too.
        return cls(str(uuid5(place, ascii(ids))), call, str(place), reply, turn_of(messages))

    @property
    def is_new(self) -> bool:
        return id(self.reply) in _new_replies

    @property
    def delivered_key(self) -> Any:
        """If no model made the call, because it brings a review's ending: its record's key."""
        return self.reply and self.reply.response_metadata.get(marks.DELIVERY)

    @property
    def question_prefix(self) -> str:
        return self.key.replace("-", "")[:28]

    def find(self, store: ThreadStore, task_id: str = "") -> CallRecord | None:
        """Among the records that have been read. Older formats kept a call under its task's id."""
        if self.delivered_key:
            sent = store.matching(lambda r: self.call["id"] in (q.delivery_id for q in r.questions))
            return store.records.get(self.delivered_key) or next(iter(sent), None)
        if (record := store.records.get(self.key) or store.records.get(task_id)) or self.is_new:
            return record
        moved = store.matching(lambda record: record.place == self.place)
        latest = max(moved, key=lambda record: record.checkpoint_id or "", default=None)
        return latest or (self._older(store, task_id) if task_id else None)

    def _older(self, store: ThreadStore, task_id: str) -> CallRecord | None:
        """Its task has changed since format 2, where only its questions said which call it was."""
        about = self.call["id"], self.call["name"], self.call["args"]
        asked = [q for r in store.matching(lambda r: not r.place) for q in r.questions]
        its = [q for q in asked if tuple(map(q.asked.get, _ABOUT_A_CALL)) == about]
        if not its or (last := max(its, key=lambda q: q.asked_at)).asked["task_id"] == task_id:
            return None
        key = last.asked.get("attempt_key", last.asked["task_id"])
        record = store.records.setdefault(key, store.new_record(key, name=about[1], place=None))
        same = (q for q in its if q.asked["task_id"] == last.asked["task_id"])
        record.questions += [q for q in same if not record.question(q.id)]
        return record


def _proposes(message: Any, call: ToolCall) -> bool:
    return any(each["id"] == call["id"] for each in getattr(message, "tool_calls", ()))


@dataclass(kw_only=True)
class Run:
    """What a `Conversation` tells the middleware of its run. A plain run has none."""

    store: ThreadStore
    """It holds the thread's lock, and has read every record that the run can need."""
    turn: str | None
    closing: bool
    """The run exists only to close open calls: no tool may start."""
    paused: Mapping[str, StoredTask]
    """By task id, in every graph whose checkpoint has been read."""
    old_checkpoints: Collection[str]
    delivery_ids: Collection[str | None]
    """The calls that bring a review's ending. No model made them."""
    page_context: str | None = None
    """For the model to see in this run. It is never stored."""
    client_tools: list[Any] | None = None
    """Replaces the thread's client tools at the next model call, once open calls are done."""
    control: RunControl = field(default_factory=RunControl)
    failure: Exception | None = None
    obstacles: dict[str, str] = field(default_factory=dict)
    """Why each answer that was taken back could not be carried out, by its question's id."""
    attempts_under_way: set[str] = field(default_factory=set)
    gated_tasks: set[str] = field(default_factory=set)

    joining: threading.Lock = field(default_factory=threading.Lock)
    """Parallel calls may ask for the same review."""


def current_run() -> Run | None:
    return cast("Run | None", upstream.running_config().get("configurable", {}).get(RUN_KEY))


def current_language() -> str | None:
    return run.store.language if (run := current_run()) else None


def masked_by(layers: Iterable[object]) -> list[str]:
    return [name for layer in layers for name in getattr(layer, "_masked_names", ())]


def mark_model_calls(*, aside: bool) -> None:
    """Tell a `Conversation`'s stream whether this task's next model calls are the answer."""
    if current_run():
        get_config()["metadata"][ASIDE_KEY] = aside


class Abort(GraphBubbleUp):
    """Carries an error past the retries that would hide it. The gate unwraps it."""


class Call:
    """Shared by all the middleware around one call, so that their order does not matter."""

    def __init__(self, task: ExecutionInfo, origin: Origin, run: Run | None, store: Any) -> None:
        self.task, self.origin, self.proposed, self.run = task, origin, origin.call, run
        self.store: ThreadStore | None = store
        """With no checkpointer there is none, and the record lasts as long as the task."""
        self.turn, self.closing = (run.turn, run.closing) if run else (origin.turn, False)
        self.channels: Mapping[str, Any] = {}
        """Those of its agent, which show what middleware that has."""
        self.agent: str | None = None
        self.top_checkpoint_id: str | None = None
        self.is_governed = False
        """Whether an agent further out has rules for it."""
        self.is_fixed = False
        """Whether its agent has no gate, so that nothing can change its arguments."""
        self.can_pause = True
        self.is_held_back = False
        """Whether it is a handoff that waits for the next model turn."""
        self.is_direct = False
        """Whether its tool is `return_direct`."""
        self.has_effects = False
        """Whether an approval rule says so, even if it does not ask about this call."""
        self.honoured: list[str] = []
        """The ids of the decisions whose asker this run has come through."""
        self.arguments: Arguments | None = None
        """The latest reading, kept so that nothing is validated to another value."""
        self.checks: list[Check] = []
        self.sinks: list[object] = []
        """Those that its own agent's audit has given its entry."""
        self.cached: Callable[[Arguments], ToolMessage | None] | None = None
        self.safe_to_repeat = self.in_browser = self.has_run = self.took_unnamed_answer = False
        self.executed_args: dict[str, Any] | None = None
        self.status: str | None = None
        self.output: ToolMessage | None = None
        self.load(run.paused.get(task.task_id) if run else None)

    # Its record

    def load(self, stored: StoredTask | None) -> None:
        """From what the store has read, and from what the checkpoint holds of its task."""
        found = self.store and self.origin.find(self.store, self.task.task_id)
        self.record = deepcopy(found) or self._new_record()
        self.stored = stored or StoredTask()
        self.shown: list[Question] = []
        """The questions at which its task last paused. They may be a sub-agent's."""
        if stored and self.store:
            self._adopt(self.store, stored)
        self.older_answers = [] if self.record.place else self.stored.answers
        """Older formats kept decisions only there, by position."""
        self.attempted_earlier = self.record.attempt is not None
        if self.closing and not self.is_with_staff:
            self.record.cancel()

    def _new_record(self) -> CallRecord:
        return CallRecord(
            thread_id=self.store.thread_id if self.store else str(self.task.thread_id),
            key=self.origin.key,
            name=self.proposed["name"],
            proposed_args=plain(self.proposed["args"]),
            tool_call_id=self.proposed["id"],
            reply_id=self.origin.reply.id if self.origin.reply else None,
            turn=self.turn,
        )

    def _adopt(self, store: ThreadStore, stored: StoredTask) -> None:
        """Add the questions that LangChain's own layer or an older format asked."""
        record = self.record
        self.shown = [store.find_question(each)[1] for each in stored.interrupts]
        carried = (a for a in stored.answers if isinstance(a, dict) and DECISION_KEY in a)
        # Only the ledger can say that staff have decided.
        earlier = [Question.decided_in(a) for a in carried if not a[DECISION_KEY].get("votes")]
        if not record.version and any(each.asker for each in earlier):
            record.key = self.task.task_id  # which an older format made the idempotency key from
        own = (q for q in self.shown if self._is_own(q) and (self.run or not q.is_positional))
        for question in (q for q in (*earlier, *own) if not record.question(q.id)):
            record.questions.append(deepcopy(question))
        record.questions.sort(key=lambda question: question.asked_at)

    def _is_own(self, question: Question) -> bool:
        """Or else a sub-agent inside the call's tool asks it."""
        if "task_id" in (asked := question.asked):
            return asked["task_id"] == self.task.task_id or bool(self.record.question(question.id))
        if question.kind == "client_tool":
            asked = asked["client_tool_call"] | {"tool_call_id": asked["client_tool_call"]["id"]}
        about = asked.get("tool_call_id"), asked.get("name")
        return about == (self.proposed["id"], self.proposed["name"])

    def change(self, change: Change, *, fenced: bool = True) -> None:
        """Change the record, and store it. It may block."""
        if (store := self.store) is None:
            change(self.record)
            return
        if not self.run and not self.record.version:
            store.add_row()

        def stamped(record: CallRecord) -> None:
            change(record)
            record.place = record.place or self.origin.place
            record.masked = masked_by(upstream.layers_in(self.channels).values())
            record.checkpoint_id = upstream.top_checkpoint_id() or record.checkpoint_id

        self.record = deepcopy(store.change(self.record, stamped, fenced=fenced))

    def question(self, kind: str, asked: dict[str, Any], **details: Any) -> Question:
        """Its next one. The id is the same in every run that gets this far."""
        number = len(self.record.questions)
        question_id = f"{self.origin.question_prefix}{number:04x}"
        return Question(id=question_id, kind=kind, asked=asked, **details)

    def ask(self, question: Question) -> Steps[Any]:
        """Put the question on record, and then pause."""
        used, _ = upstream.replayed_answers()

        def ask(record: CallRecord) -> None:
            # LangGraph stores those answers now. Sent again, one would answer the next question.
            for earlier in record.questions if used else ():
                earlier.interrupt_id = None
            record.ask(deepcopy(question))

        yield blocking(self.change, ask)
        yield from self.pause_at(question)

    def pause_at(self, question: Question) -> Steps[NoReturn]:
        yield from self.erase_unnamed_answer()
        if any(each.id == question.id for each in self.shown):
            upstream.pause(self.stored.interrupts)
        upstream.pause([Interrupt(question.asked, question.id, response_schema=question.schema)])

    def erase_unnamed_answer(self) -> Steps[None]:
        if self.store and not self.run and upstream.unnamed_answer() is not None:
            saver = self.store.saver
            yield either(saver.put_writes, saver.aput_writes, *upstream.erase_unnamed_answer())

    def reopen(self, obstacle: str, fields: Any = ()) -> Steps[NoReturn]:
        """Run nothing and take the last answer back, so that it can be given again."""
        reason = f"The call to {self.proposed['name']!r} cannot run as decided: {obstacle}."
        if not self.record.questions:
            raise HookMistakeError(reason)
        yield blocking(self.change, lambda record: record.questions[-1].reopen())
        question = self.record.questions[-1]
        if self.run:
            self.run.obstacles[question.id] = reason
        if question.delivery_id:
            text = f"{reason} It has not run, and is back with staff."
            raise TaskResult(self.task, self.close(IN_REVIEW, text))
        if self.run:
            yield from self.pause_at(question)
        raise Abort(could_not_run(reason, current_language(), fields))

    def read(self, parameters: Parameters, sent: dict[str, Any]) -> tuple[Arguments, bool]:
        """Its arguments as the tool will take them, and whether it will."""
        if self.arguments and sent in (self.arguments.given, self.arguments.shown):
            return self.arguments, True
        try:
            return parameters.read(sent), True
        except Exception:  # the tool reports it in its own way
            return Arguments(sent, sent), False

    def final_arguments(self, approval: Question, parameters: Parameters) -> Steps[Arguments]:
        """Those of the pack's last approval, unless LangChain's layer has since taken an edit."""
        later = self.decisions[self.decisions.index(approval) + 1 :]
        last = next((each for each in reversed(later) if each.edit is not None), approval)
        return self.arguments_for(last, parameters)

    def arguments_for(self, decision: Question, parameters: Parameters) -> Steps[Any]:
        def read() -> Arguments:
            arguments, attempt = decided_arguments(decision, parameters), self.record.attempt
            if attempt and decision.edited and decision == self.approval:
                # With the same defaults as that attempt had.
                return parameters.restore(arguments.given, attempt["args"])
            return arguments

        try:
            return (yield from parameters.steps(read))
        except InvalidArguments as error:
            return (yield from self.reopen(str(error), error.fields))

    # What the record says

    @property
    def delivers(self) -> Question | None:
        """The detached question whose ending this call brings."""
        asked = self.record.questions if self.origin.delivered_key else ()
        return next((each for each in asked if each.delivery_id == self.proposed["id"]), None)

    @property
    def is_with_staff(self) -> bool:
        """Whether it is the proposal of a call that is to run, or has run, as a delivery."""
        reviews = [q for q in self.record.questions if q.delivery_id and q.kind == "review"]
        is_delivery = self.delivers and self.delivers in (*reviews[-1:], self.record.unknown)
        return bool(reviews and not is_delivery)

    @property
    def decisions(self) -> list[Question]:
        if self.delivers and self.delivers.kind == "unknown":
            return [self.delivers]
        asked = (each for each in self.record.questions if each.kind in ("approval", "review"))
        return [each for each in asked if not each.is_open]

    @property
    def approval(self) -> Question | None:
        """The last word given to one of the pack's approval layers."""
        return next((each for each in reversed(self.decisions) if each.asker), None)

    @property
    def staff_decision(self) -> Question | None:
        return next((q for q in reversed(self.decisions) if q.seats or q.is_for_staff), None)

    @property
    def client_question(self) -> Question | None:
        return next((each for each in self.record.questions if each.kind == "client_tool"), None)

    @property
    def has_result(self) -> bool:
        """Whether the browser has answered it."""
        return bool(self.client_question and self.client_question.status == "answered")

    @property
    def has_history(self) -> bool:
        return bool(self.record.questions or self.record.attempt or self.is_over)

    @property
    def is_refused(self) -> bool:
        return self.is_with_staff or any(each.is_refusal for each in self.decisions)

    @property
    def is_left_behind(self) -> bool:
        """An approval lasts until its thread goes on, and a delivery needs its record."""
        is_unused = self.approval and not (self.record.attempt or self.client_question)
        is_stray = self.origin.delivered_key and not self.delivers
        return bool((self.record.is_done and is_unused) or is_stray)

    @property
    def is_over(self) -> bool:
        """Whether its tool may not start, whatever any middleware says."""
        if not (self.record.questions or self.closing or self.origin.delivered_key):
            return False  # as for most calls
        is_withdrawn = self.client_question and self.client_question.is_refusal
        is_closed = self.closing and not self.has_result
        return bool(self.is_refused or self.is_left_behind or is_withdrawn or is_closed)

    @property
    def is_owed(self) -> bool:
        """Whether someone has approved this very call, and it has yet to start."""
        votes = self.approval.votes if self.approval else []
        is_approved = votes and not votes[-1].get("remembered")
        has_started = self.record.attempt or self.client_question
        return bool(is_approved and not has_started and not self.is_over)

    @property
    def paused_midway(self) -> bool:
        at_approval = any("args" in each.asked and self._is_own(each) for each in self.shown)
        return bool(self.client_question or (self.shown and not at_approval))

    @property
    def started_earlier(self) -> bool:
        return self.attempted_earlier or self.paused_midway

    @property
    def may_have_run_before(self) -> bool:
        """Whether its task may have begun in an earlier run, and paused, failed or been killed."""
        if self.run:
            return self.task.checkpoint_id in self.run.old_checkpoints
        return upstream.is_resuming()

    def is_started_by(self, tool_name: str, call_id: str | None) -> bool:
        """For the start of a tool in its task, which a wrapper may have swapped for another."""
        return tool_name == self.proposed["name"] or call_id == self.proposed["id"]

    @property
    def asker_is_gone(self) -> bool:
        if not (last := next(reversed(self.record.questions), None)) or "args" not in last.asked:
            return False
        if last.kind == "unknown":
            return True  # no layer asked it
        if last.asker:
            return last.asker not in upstream.layers_in(self.channels)
        return upstream.LANGCHAIN_APPROVAL_KEY not in self.channels

    def stay_paused(self) -> Steps[None]:
        """An unanswered call goes no further, whatever its rule says today."""
        if self.record.awaited and not self.is_over:
            yield from self.pause_at(self.record.awaited)
        if self.run and not self.is_over and self.shown and all(q.is_open for q in self.shown):
            upstream.pause(self.stored.interrupts)

    # Its result

    def ending(self) -> ToolResult | None:
        """The result that stands in the tool's place, if the tool must not start."""
        if refusal := self.refusal():
            return refusal
        if attempt := self.record.attempt:
            finished_earlier = attempt["status"] == "finished" and not self.has_run
            may_repeat = self.safe_to_repeat and not (self.record.unknown or self.record.is_done)
            if finished_earlier or self.closing or not may_repeat:
                return self.result_of(attempt)
        return self._cancelled() if self.is_over else None

    def refusal(self) -> ToolResult | None:
        """The result of a call that people have refused, left unanswered or taken over."""
        if self.is_with_staff:
            return self.sent_for_review(self.record)
        if (question := next((q for q in self.decisions if q.is_refusal), None)) is None:
            return None
        if self.record.attempt and question.kind != "unknown":
            return self.result_of(self.record.attempt)
        if question.status in _UNANSWERED:
            return self.close(*_UNANSWERED[question.status])
        vote, name = question.votes[-1], self.proposed["name"]
        said, self.status = vote["says"].get("message"), vote["says"].get("status", question.status)
        if self.status == "rejected":
            why = f" with reason: {said}" if said else ". It did not run. Do not try it again."
            who = "Staff" if question.seats else "User"
            said = f"{who} rejected the tool call for `{name}`{why}"
        self.executed_args = question.args if self.status == "ok" else None
        status = "success" if self.status in ("responded", "ok") else "error"
        message = result_for(self.proposed, said, status)
        return self.sign(upstream.as_a_decision(message, vote["decision"]))

    def sent_for_review(self, record: CallRecord) -> ToolResult:
        """`record` is its own, or that of the same call, whose review it joins."""
        review, delivering = record.detached, self.run.delivery_ids if self.run else ()
        is_over = record.attempt or record.is_done or (review and review.delivery_id in delivering)
        message = self.close(IN_REVIEW, _REVIEWED if is_over else _SENT, failed=False)
        if not is_over:
            message.response_metadata[marks.SENT_FOR_REVIEW] = record.key
        return message

    def result_of(self, attempt: Attempt) -> ToolResult:
        self.executed_args = attempt["args"]
        if attempt["status"] == "finished":
            result: ToolResult = deepcopy(attempt["result"])
            return result
        if attempt["status"] == "failed":
            return self.close("error", f"The tool failed: {attempt['error']}\n{_NOT_AGAIN}")
        return self.close("unknown", _UNKNOWN.format(_WHY_UNKNOWN[attempt["status"]]))

    def true_to_its_attempt(self, result: ToolResult) -> ToolResult:
        """A wrapper that gives up on a tool, or fails after it, would invite a repeat."""
        if not (self.has_run and (attempt := self.record.attempt)) or self.status:
            return result
        if attempt["status"] in ("started", "unknown"):
            return self.result_of(attempt)
        own, told = (
            message_in(each, self.proposed["id"]) for each in (attempt.get("result"), result)
        )
        if own and told and (own.status, told.status) == ("success", "error"):
            return self.close("ok", _RAN, failed=False)
        return result

    def _cancelled(self) -> ToolMessage:
        if self.is_left_behind:
            return self.close("cancelled", CANCELLED_UNRUN)
        # An approved tool's start would be on record; that of any other would not.
        args = self.arguments.shown if self.arguments else plain(self.proposed["args"])
        self.executed_args = args
        waited_for = [self.client_question] if self.client_question else self.shown
        was_waiting = waited_for and all(q.status in ("open", "withdrawn") for q in waited_for)
        return self.close("cancelled" if was_waiting else "unknown", CANCELLED_OPEN)

    def refuse(self, status: str, reason: str) -> ToolResult:
        """End the call for a guard, without denying what has already happened to it."""
        if ending := self.ending():
            return ending
        has_paused = self.shown or self.record.questions
        was_cut_off = self.run and self.may_have_run_before and not has_paused
        if self.has_run or self.started_earlier or was_cut_off:
            status, reason = "unknown", f"{reason} An earlier try may have taken effect."
        return self.close(status, reason)

    def postpone(self, kind: type[AgentKitError], obstacle: str, seconds: float = 0) -> NoReturn:
        """End the run with the call still owed."""
        name = self.proposed["name"]
        error = kind(f"The call to {name!r} has not run yet, and stays approved. {obstacle}")
        error.retry_in = seconds
        raise Abort(error)

    def for_the_model(self, result: Any) -> ToolResult:
        """Keep a result that the model cannot have foreseen from ending the run unheard."""
        is_ours = self.status not in (None, "cached")
        is_news = self.is_direct and is_ours and self.status != "responded"
        if self.is_beside_the_answer:
            has_failed = getattr(message_in(result, self.proposed["id"]), "status", "") == "error"
            is_news = is_ours or has_failed or any(q.edit is not None for q in self.decisions)
        if self.closing or not (is_news or self.is_held_back):
            return cast("ToolResult", result)
        if marks.REPLY_OWED in self.channels:
            return with_update(result, {marks.REPLY_OWED: True})
        return with_update(result, {}, goto=upstream.model_turn_start(self.channels))

    @property
    def is_beside_the_answer(self) -> bool:
        """Whether its reply also gave the structured response, which ends the run."""
        answer = self.channels.get("structured_response")
        return bool(answer and answer.is_available() and answer.get() is not None)

    def close(self, status: str, text: str, *, failed: bool = True) -> ToolMessage:
        """End the call in the pack's own words."""
        self.status, message = status, error_message(self.proposed, text)
        message.status = "error" if failed else "success"
        return self.sign(message)

    def sign(self, message: ToolMessage) -> ToolMessage:
        """Put the outcome on a message, for an audit that sits too far in to see it."""
        message.response_metadata[marks.OUTCOME] = self.outcome()
        return message

    def outcome(self) -> dict[str, Any]:
        votes = (vote for each in self.decisions for vote in each.votes if not vote.get("carried"))
        keys = ("by", "decision", "time", "remembered")
        decisions = [{key: vote[key] for key in keys if key in vote} for vote in votes]
        # The last decision that changed the call speaks for it, or else the last approval.
        changes = [each for each in decisions if each["decision"] != "approve"]
        main, staffs = (changes or decisions or [{}])[-1], self.staff_decision
        refused = (q.status for q in self.decisions if q.status in ("rejected", "responded"))
        return {
            "status": self.status or (None if self.record.attempt else next(refused, None)),
            "executed_args": self.executed_args,
            "decision": main.get("decision"),
            "by": main.get("by"),
            "decisions": decisions,
            **({"review_id": staffs.id} if staffs else {}),
            # An audit further out has its entry under this id.
            **({"id": self.origin.key} if self.is_governed else {}),
        }


def could_not_run(reason: str, language: str | None, fields: Any = ()) -> InvalidAnswerError:
    return InvalidAnswerError(say("error.could_not_run", language, reason=reason), fields=fields)
