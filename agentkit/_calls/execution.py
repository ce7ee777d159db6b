"""One start of a call's tool: the last word before it, and the note of how it ended."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import Command, interrupt

from agentkit import _errors as errors
from agentkit import _marks as marks
from agentkit import _upstream as upstream
from agentkit._calls.answers import require_its_ledger
from agentkit._calls.arguments import Arguments, InvalidArguments, Parameters
from agentkit._calls.call import Abort, Call
from agentkit._errors import OutcomeUnknownError, logger
from agentkit._ledger.record import Attempt, CallRecord, Question
from agentkit._messages import ToolResult, message_in, readable
from agentkit._refusals import got_no_answer
from agentkit._steps import Steps, blocking, run
from agentkit._text import describe, plain, shorten
from agentkit._upstream import TaskResult

NOT_AS_REVIEWED = "This call was denied: staff have not approved it with these arguments."
_MAX_ERROR_CHARACTERS = 2_000


class Execution:
    def __init__(self, call: Call, name: str, parameters: Parameters) -> None:
        self._call, self._name, self._parameters = call, name, parameters
        self.arguments = Arguments(call.proposed["args"], call.proposed["args"])
        self.is_valid = True
        self.handled_errors: list[Exception] = []

    def begin(self, sent: Mapping[str, Any], *, as_sent: bool = False) -> Steps[ToolResult | None]:
        """Returns the result that stands in the tool's place, or else notes the tool's start.

        With `as_sent`, the caller cannot give the tool any other arguments.
        """
        call = self._call
        if ending := call.ending():
            return ending
        sent = self._parameters.visible(sent)
        orphaned_edit = self._orphaned_edit(sent)
        if call.approval:
            self.arguments = yield from self._as_decided(call.approval, sent, as_sent)
        elif orphaned_edit and as_sent:
            yield from call.reopen("the layer that would apply its edit is gone")
        else:
            read = partial(call.read, self._parameters, orphaned_edit or sent)
            self.arguments, self.is_valid = yield from self._parameters.steps(read)
        call.arguments = self.arguments
        if staffs := call.staff_decision:
            approved = yield from call.arguments_for(staffs, self._parameters)
            if approved.shown != self.arguments.shown:
                return call.refuse("denied", NOT_AS_REVIEWED)
        # A call that the browser has been given has run, whatever a rule says today.
        checks = () if call.in_browser and call.started_earlier else call.checks
        if checks and self.arguments.lacks_defaults:
            return call.refuse("denied", "This call was denied: its defaults cannot be judged.")
        # A server may read "true" as true, which is not what a check would have judged.
        misfits = partial(self._parameters.misfits, self.arguments.given)
        if checks and not call.in_browser and (why := (yield from self._parameters.steps(misfits))):
            return call.refuse("error", f"Error: Invalid arguments for {self._name}: {why}")
        for check in checks:
            if refusal := (yield blocking(check, self._name, self.arguments.for_rules())):
                return refusal  # type: ignore[no-any-return]
        if call.cached and (hit := call.cached(self.arguments)):
            call.status = "cached"
            return call.sign(hit)
        if call.run and (call.approval or call.has_effects) and not call.in_browser:
            call.run.attempts_under_way.add(call.record.key)
        if call.approval and not call.in_browser:
            yield blocking(self._start_attempt, call.approval)
        if call.run:
            yield from call.run.store.confirming_lock()
        call.has_run, call.status, call.executed_args = True, None, self.arguments.shown
        return None

    def _start_attempt(self, approval: Question) -> None:
        call, earlier = self._call, self._call.record.attempt
        attempt = Attempt(status="started", args=self.arguments.shown, turn=call.turn)
        attempt["safe_to_repeat"] = call.safe_to_repeat

        def start(record: CallRecord) -> None:
            if record.attempt != earlier or any(each.is_refusal for each in record.questions):
                raise errors.ThreadBusyError(f"Another caller has just dealt with {self._name!r}.")
            record.attempt = attempt

        try:
            if call.store:
                require_its_ledger(approval, call.store)
            call.change(start)
        except errors.AgentKitError as error:
            raise Abort(error) from None

    def around(self, tool: Steps[Any]) -> Steps[Any]:
        """Carry out the steps that run the tool, and note how they end."""
        try:
            result = yield from tool
        except BaseException as error:
            stand_in = yield from self.end(None, error)
            if stand_in and isinstance(error, Exception):
                return stand_in
            raise
        return (yield from self.end(result, None))

    def end(self, result: Any, error: BaseException | None) -> Steps[Any]:
        """Returns the result as it was stored."""
        call = self._call
        match result:
            case Command(update={"messages": list(messages), **rest}) if call.decisions:
                markable = [message_in(each, ...) or each for each in messages]  # unlike a dict
                result = replace(result, update={**rest, "messages": markable})
        if not self.is_valid and (error or getattr(result, "status", None) == "error"):
            call.has_run, call.executed_args = False, None  # LangChain refused the arguments
        if isinstance(result, ToolMessage) and self._name == call.proposed["name"]:
            call.output = result.model_copy()  # wrappers may rewrite the original
        if call.decisions and call.has_run and (message := message_in(result, call.proposed["id"])):
            message.response_metadata[marks.APPROVED] = True
        has_effects = call.has_effects or call.record.attempt or call.decisions
        failures = [error] if error else self.handled_errors
        is_cut_off = has_effects and any(map(got_no_answer, failures))
        is_unclear = isinstance(error, OutcomeUnknownError)
        if call.record.attempt is None and not (is_unclear or is_cut_off):
            if call.run:
                call.run.attempts_under_way.discard(call.record.key)
            return result
        attempt = copy(call.record.attempt) or Attempt(status="started", args=self.arguments.shown)
        if is_unclear or is_cut_off:
            # One that is safe to repeat stays started, so that a retry or a sweep tries it again.
            attempt["status"] = "started" if call.safe_to_repeat and not is_unclear else "unknown"
        elif error is None:
            attempt.update({"status": "finished", "result": self._storable(result)})
        elif isinstance(error, GraphInterrupt):
            attempt["status"] = "paused"
        elif isinstance(error, Exception) and not isinstance(error, GraphBubbleUp):
            text = shorten(describe(error), _MAX_ERROR_CHARACTERS)
            attempt.update({"status": "failed", "error": text})
        if is_stuck := attempt["status"] == "paused" and not call.safe_to_repeat:
            logger.warning(
                "The approved tool %r paused itself, and resuming would run it again from the "
                "top. If that is harmless, give its approval rule 'safe_to_repeat': True.",
                self._name,
            )
        is_unknown = is_stuck or attempt["status"] == "unknown"
        yield blocking(self._end_attempt, attempt, is_unknown)
        return call.result_of(attempt) if is_unknown else attempt.get("result", result)

    def _end_attempt(self, attempt: Attempt, is_unknown: bool) -> None:
        """Never raises: the result must reach the checkpoint."""
        call = self._call

        def end(record: CallRecord) -> None:
            record.attempt = deepcopy(attempt)  # wrappers go on to rewrite its result
            if is_unknown:
                record.give_up()

        try:
            call.change(end, fenced=False)  # the outcome is true whoever holds the thread by now
        except Exception as error:
            call.record.attempt = attempt
            logger.exception("The outcome of %r could not be recorded.", self._name)
            if call.run:
                call.run.failure = error
                call.run.control.request_drain()
        if call.run:
            call.run.attempts_under_way.discard(call.record.key)

    def _storable(self, result: Any) -> Any:
        for form in _plainer_and_plainer(result) if self._call.store else ():
            with suppress(TypeError, ValueError, OverflowError):
                self._call.store.saver.serde.dumps_typed(form)  # type: ignore[union-attr]
                return form
            logger.warning("Part of what %r returned cannot be stored as it is.", self._name)
        return result

    def _as_decided(self, approval: Question, sent: dict[str, Any], as_sent: bool) -> Steps[Any]:
        call = self._call
        if approval.asked["name"] != self._name:
            yield from call.reopen(f"other middleware turns it into a call to {self._name!r}")
        arguments = yield from call.final_arguments(approval, self._parameters)
        if not (last := call.decisions[-1]).asker and not self._agree(last.args, arguments):
            yield from call.reopen("its reviewers approved different arguments")
        if as_sent:
            with suppress(InvalidArguments):
                if self._parameters.arrive_unaided(sent, arguments):
                    return arguments
            why = "nothing here can give the tool those arguments; restore its approval"
            yield from call.reopen(why)
        if approval.id in call.honoured and not self._agree(sent, arguments):
            why = "middleware after the approval changes its arguments; list that first"
            yield from call.reopen(why)
        return arguments

    def _agree(self, args: dict[str, Any], arguments: Arguments) -> bool:
        with suppress(InvalidArguments):
            same = (arguments.given, arguments.shown)
            return args in same or self._parameters.read(args).shown == arguments.shown
        return False

    def _orphaned_edit(self, sent: dict[str, Any]) -> dict[str, Any] | None:
        """An edit whose layer has not come for it. The tool's own `interrupt()` must not either."""
        call, edit = self._call, None
        by_position = [each for each in call.decisions if each.is_positional]
        is_tools_own = not any(each.asked for each in call.shown)
        for _ in (*by_position, *(() if is_tools_own else call.older_answers)):
            if (answer := take_stored_decision()) and answer["type"] == "edit":
                edit = answer["edited_action"]["args"]
        theirs = (each for each in by_position if each.edit and not each.asker)
        return next((each.edit for each in theirs if each.asked["args"] == sent), edit)


def _plainer_and_plainer(result: Any) -> Iterator[Any]:
    """The last form can always be stored."""
    yield result
    if (message := message_in(result, ...)) is None:
        yield repr(result)
        return
    if message is result:
        yield message.model_copy(update={"artifact": plain(message.artifact)})
    text = str(readable(message).text).encode(errors="replace").decode()
    yield ToolMessage(text, **message.model_dump(include={"tool_call_id", "name", "status"}))


def take_stored_decision(is_wanted: Callable[[Any], object] = bool) -> Any:
    """The next answer that LangGraph would replay to `interrupt()`, if that is a decision."""
    match upstream.replayed_answers()[1]:
        case [{"type": "approve" | "edit" | "reject" | "respond"} as answer, *_]:
            return interrupt(None) if is_wanted(answer) else None
    return None


class ToolWatcher(upstream.TaskStopper):
    """Catches a wrapper that goes round the gate, with a copy of the tool that it has elsewhere."""

    ignore_chain = ignore_llm = ignore_chat_model = ignore_retriever = True

    def __init__(self) -> None:
        super().__init__()
        self._running: dict[UUID, Execution] = {}

    def find(self, metadata: dict[str, Any] | None) -> tuple[Call, BaseTool | None] | None:
        """The call that an event comes from, and its tool."""
        raise NotImplementedError

    def on_tool_start(self, serialized: Any, *_: Any, run_id: UUID, **kwargs: Any) -> None:
        if (found := self.find(kwargs.get("metadata"))) is None:
            return
        (call, tool), name = found, serialized["name"]
        if call.is_started_by(name, kwargs.get("tool_call_id")):
            parameters = Parameters(tool if tool and tool.name == name else None)
            execution = Execution(call, name, parameters)
            if result := run(execution.begin(kwargs.get("inputs") or {}, as_sent=True)):
                raise TaskResult(call.task, result)
            self._running[run_id] = execution

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if execution := self._running.pop(run_id, None):
            run(execution.end(output, None))

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if execution := self._running.pop(run_id, None):
            run(execution.end(None, error))
