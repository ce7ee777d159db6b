"""Hold a call to its record: as its task begins, and on the tool itself, inside every wrapper."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, cast
from uuid import UUID
from weakref import WeakSet, WeakValueDictionary

from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.messages import ToolMessage
from langchain_core.runnables.config import run_in_executor
from langchain_core.tools import BaseTool
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.runtime import ExecutionInfo, get_runtime
from langgraph.types import interrupt

from agentkit import _errors as errors
from agentkit import _marks as marks
from agentkit import _upstream as upstream
from agentkit._calls.answers import require_its_ledger
from agentkit._calls.arguments import Arguments, InvalidArguments, Parameters
from agentkit._calls.call import Abort, Call, Check, Origin, current_run
from agentkit._calls.plain_run import PlainRun
from agentkit._errors import AgentConfigError, OutcomeUnknownError, logger
from agentkit._ledger.record import DECISION_KEY, Attempt, CallRecord, Question, digest
from agentkit._ledger.store import ThreadStore
from agentkit._messages import ToolResult, message_in
from agentkit._steps import Steps, arun, blocking, pass_on, run
from agentkit._text import describe, plain, shorten
from agentkit._upstream import TaskResult

NOT_AS_REVIEWED = "This call was denied: staff have not approved it with these arguments."
_MAX_ERROR_CHARACTERS = 2_000
_WHERE = "works inside a tool or wrap_tool_call, while an agent runs"

guarded_tool_nodes: WeakSet[Any] = WeakSet()
"""Those whose outermost wrapper is known to hold each call to its record."""


class WrapsToolCalls(AgentMiddleware[Any, Any, Any]):
    """Serves `wrap_tool_call` and its async twin from `_around_tool`, behind the call's gate."""

    def _around_tool(self, request: ToolCallRequest) -> Steps[ToolResult]:
        gate = Gate.of(request)
        return gate.through(request) if gate.call.has_history else pass_on(request)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Any) -> ToolResult:
        return run(Gate.of(request).enter(self, request), handler)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Any) -> ToolResult:
        return await arun(Gate.of(request).enter(self, request), handler)


def inherits_hook(middleware: AgentMiddleware[Any, Any, Any], base: type, hook: str) -> bool:
    """Whether both forms of a hook are those of `base`, with nothing put around them."""
    return all(
        getattr(getattr(middleware, form), "__func__", None) is getattr(base, form)
        for form in (hook, f"a{hook}")
    )


class Execution:
    """One start of a call's tool: the last word before it, and the note of how it ended."""

    def __init__(self, call: Call, name: str, parameters: Parameters) -> None:
        self._call, self._name, self._parameters = call, name, parameters
        self.arguments = Arguments(call.proposed["args"], call.proposed["args"])
        self.is_valid = True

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
        for check in () if call.in_browser and call.started_earlier else call.checks:
            if refusal := (yield blocking(check, self._name, self.arguments.for_rules())):
                return refusal  # type: ignore[no-any-return]
        if call.cached and (hit := call.cached(self.arguments)):
            call.status = "cached"
            return call.sign(hit)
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
        if call.run:
            call.run.attempts_under_way.add(call.record.key)

    def end(self, result: Any, error: BaseException | None) -> Steps[Any]:
        """Returns the result as it was stored."""
        call = self._call
        if not self.is_valid and (error or getattr(result, "status", None) == "error"):
            call.has_run, call.executed_args = False, None  # LangChain refused the arguments
        if isinstance(result, ToolMessage) and self._name == call.proposed["name"]:
            call.output = result.model_copy()  # wrappers may rewrite the original
        if call.decisions and call.has_run and (message := message_in(result, call.proposed["id"])):
            message.response_metadata[marks.APPROVED] = True
        if call.record.attempt is None and not isinstance(error, OutcomeUnknownError):
            return result
        attempt = copy(call.record.attempt) or Attempt(status="started", args=self.arguments.shown)
        if isinstance(error, OutcomeUnknownError):
            attempt["status"] = "unknown"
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
        return call.result_of(attempt) if is_unknown else attempt.get("result")

    def _end_attempt(self, attempt: Attempt, is_unknown: bool) -> None:
        """Never raises: the result must reach the checkpoint."""
        call = self._call

        def end(record: CallRecord) -> None:
            record.attempt = attempt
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
    text = str(message.text).encode(errors="replace").decode()
    yield ToolMessage(text, **message.model_dump(include={"tool_call_id", "name", "status"}))


def take_stored_decision(is_wanted: Callable[[Any], object] = bool) -> Any:
    """The next answer that LangGraph would replay to `interrupt()`, if that is a decision."""
    match upstream.replayed_answers()[1]:
        case [{"type": "approve" | "edit" | "reject" | "respond"} as answer, *_]:
            return interrupt(None) if is_wanted(answer) else None
    return None


def _was_given_to_the_pack(answer: dict[str, Any]) -> object:
    return answer.get(DECISION_KEY, {}).get("question", {}).get("middleware")


class ToolWatcher(BaseCallbackHandler):
    """Catches a wrapper that goes round the gate, with a copy of the tool that it has elsewhere."""

    raise_error = True
    ignore_chain = ignore_llm = ignore_chat_model = ignore_retriever = True

    def __init__(self) -> None:
        self._running: dict[UUID, Execution] = {}

    def find(self, metadata: dict[str, Any] | None) -> tuple[Call, BaseTool | None] | None:
        """The call that an event comes from, and its tool."""
        raise NotImplementedError

    def on_tool_start(self, serialized: Any, *_: Any, run_id: UUID, **kwargs: Any) -> None:
        if (found := self.find(kwargs.get("metadata"))) is None:
            return
        (call, tool), name = found, serialized["name"]
        if name == call.proposed["name"] or kwargs.get("tool_call_id") == call.proposed["id"]:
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


class Gate(ToolWatcher):
    """The way to one call's tool. The pack's tool wrappers call the next handler through it."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.call = call
        self._tool: BaseTool | None = None
        self._copy: BaseTool | None = None
        self._is_entered = self._is_on = False
        self._passing = 0

    @classmethod
    def of(cls, request: ToolCallRequest) -> "Gate":
        gate = request.gate if isinstance(request, _GatedRequest) else gate_of_task(request)
        assert gate is not None
        return gate

    def enter(self, layer: WrapsToolCalls, request: ToolCallRequest) -> Steps[ToolResult]:
        """The outermost of the pack's layers reads the record, and stops an unanswered call."""
        if self._is_entered:
            return (yield from layer._around_tool(request))
        call, plain_run = self.call, None
        if getattr(request.tool, "return_direct", False):
            call.model_node = upstream.model_turn_start(call.channels)
        # Where no layer notes new replies, an old call can only be in a resumed run's first step.
        may_be_old = hasattr(layer, "_notes_new_replies") or upstream.is_resuming()
        if call.run and call.closing:
            call.run.control.request_drain()  # or a nested graph would go on to its model
        self._is_entered = True
        try:
            if call.store and not call.run and may_be_old and not call.origin.is_new:
                yield from (plain_run := PlainRun(call, call.store)).begin()
            yield from call.stay_paused()
            while call.stored.answers and take_stored_decision(_was_given_to_the_pack):
                pass  # format 2 kept them there, where another layer would take them
            result = yield from layer._around_tool(request)
            if call.status == "unknown" and call.record.attempt and not call.record.unknown:
                yield blocking(call.change, CallRecord.give_up)
            return result
        except TaskResult as early:
            return self._result_in(early)
        except OutcomeUnknownError as error:  # from a tool that no layer has put the gate on
            ungated = Execution(call, call.proposed["name"], Parameters(request.tool))
            return cast("ToolResult", (yield from ungated.end(None, error)))
        except Abort as abort:
            raise abort.args[0] from None
        finally:
            self._is_entered = False
            if plain_run:
                yield blocking(plain_run.lock.release)

    def through(self, request: ToolCallRequest) -> Steps[ToolResult]:
        call, name = self.call, request.tool_call["name"]
        if call.is_over and call.asker_is_gone and (ending := call.ending()):
            return ending  # a wrapper that the approval shielded might do the deed itself
        try:
            result: ToolResult = yield self.put_on(request)
            if self._tool is None and upstream.unknown_tool_error(result, name):
                if ending := call.ending():
                    return ending
                if call.decisions or (call.paused_midway and not call.has_result):
                    yield from call.reopen("the agent has no tool of that name")
        except TaskResult as early:
            return self._result_in(early)
        except Exception as error:
            # Nothing may ask about a call that is over, and no wrapper's fault may keep one open.
            is_moot = call.closing or (call.is_over and isinstance(error, GraphInterrupt))
            if is_moot and not isinstance(error, Abort) and (ending := call.ending()):
                return ending
            raise
        return result

    def _result_in(self, early: TaskResult) -> ToolResult:
        if early.task.task_id != self.call.task.task_id:
            raise early
        return cast("ToolResult", early.result)

    def put_on(self, request: ToolCallRequest) -> ToolCallRequest:
        if isinstance(request, _GatedRequest):
            return request
        if not self._is_on:
            self._is_on = True
            _listen(request.runtime.config.get("callbacks"), self)
            if self.call.run:
                self.call.run.gated_tasks.add(self.call.task.task_id)
        return _GatedRequest(request.tool_call, request.tool, request.state, request.runtime, self)

    def around(self, tool: BaseTool) -> BaseTool:
        if tool is not self._copy:
            if getattr(vars(tool).get("invoke"), "func", None) == self._invoke:  # a copy of ours
                tool = upstream.overlaid(tool)
                for method in upstream.WAYS_IN:
                    del vars(tool)[method]
            invoke, ainvoke = partial(self._invoke, tool), partial(self._ainvoke, tool)
            ways = (invoke, ainvoke, lambda i, **_: invoke(i), lambda i, **_: ainvoke(i))
            self._copy = upstream.overlaid(tool, **dict(zip(upstream.WAYS_IN, ways, strict=True)))
            self._tool = tool
        assert self._copy is not None
        return self._copy

    @property
    def ignore_agent(self) -> bool:
        """LangChain's switch for tool events, which would otherwise cost an async run a thread."""
        return self._passing > 0

    def find(self, metadata: dict[str, Any] | None) -> tuple[Call, BaseTool | None] | None:
        return (self.call, self._tool) if self._is_on else None

    def _invoke(self, tool: BaseTool, /, input: Any, config: Any = None, **kwargs: Any) -> Any:
        return run(self._pass(tool, input), lambda go: go[0].invoke(go[1], config, **kwargs))

    async def _ainvoke(self, tool: Any, /, input: Any, config: Any = None, **kwargs: Any) -> Any:
        # On a thread it can outlive a cancelled run, and must still be recorded.
        if upstream.runs_on_a_thread(tool):
            return await run_in_executor(config, self._invoke, tool, input, config, **kwargs)
        steps = self._pass(tool, input)
        return await arun(steps, lambda go: go[0].ainvoke(go[1], config, **kwargs))

    def _pass(self, tool: BaseTool, given: Any) -> Steps[Any]:
        is_call = isinstance(given, dict) and given.get("type") == "tool_call"
        sent = given["args"] if is_call else given
        if not isinstance(sent, dict):
            sent = {next(iter(tool.args), "input"): sent}
        parameters = Parameters(tool, sent)
        execution = Execution(self.call, tool.name, parameters)
        if result := (yield from execution.begin(sent)):
            if is_call:
                return result
            raise TaskResult(self.call.task, result)  # its caller expects bare content
        if execution.is_valid:
            tool, args = parameters.bind(execution.arguments)
            given = {**given, "args": args} if is_call else args
        self._passing += 1
        try:
            result = yield tool, given
        except BaseException as error:
            if stand_in := (yield from execution.end(None, error)):
                return stand_in
            raise
        finally:
            self._passing -= 1
        return (yield from execution.end(result, None))


@dataclass
class _GatedRequest(ToolCallRequest):
    """Keeps the gate on whatever tool a wrapper further in puts into the request."""

    gate: Gate

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("tool", "gate") and hasattr(self, "gate") and self.tool is not None:
            vars(self)["tool"] = self.gate.around(self.tool)


upstream.may_stop_tasks(Gate)

# By the `id` of a task's ExecutionInfo. The task's callback manager keeps each one alive.
_gates: WeakValueDictionary[int, Gate] = WeakValueDictionary()


def gate_of_task(request: ToolCallRequest | None = None) -> Gate | None:
    """The gate of the running task, or `None` if that is not an agent's tool call."""
    task: ExecutionInfo | None = get_runtime().execution_info
    if gate := _gates.get(id(task)):
        return gate
    calls = upstream.own_tool_call() or ([request.tool_call] if request else [])
    if task is None or not calls:
        return None
    channels, run = upstream.running_channels(), current_run()
    origin = Origin.of(task.thread_id, channels["messages"].get(), calls)
    store, saver = run.store if run else None, upstream.running_saver()
    if not run and saver and task.thread_id is not None:
        ledger, agent = ledger_in(channels), upstream.running_agent_name()
        store = ThreadStore(ledger, saver, str(task.thread_id), agent)
    call = Call(task, origin, run, store)
    call.channels = channels
    gate = _gates[id(task)] = Gate(call)
    _listen(get_config().get("callbacks"), gate)
    return gate


def ledger_in(*channels: Mapping[str, Any]) -> Any:
    """The one that an agent's `ApprovalMiddleware` was given, if any."""
    layers = (layer for each in channels for layer in upstream.layers_in(each).values())
    return next(filter(None, (getattr(layer, "_ledger", None) for layer in layers)), None)


def _listen(manager: object, gate: Gate) -> None:
    if isinstance(manager, BaseCallbackManager) and gate not in manager.handlers:
        manager.handlers = [gate, *manager.handlers]  # first, so that no tracer is left mid-span


class CurrentCall:
    """What `current_call()` returns."""

    def __init__(self, task: ExecutionInfo, gate: Gate | None) -> None:
        self._task, self._gate = task, gate

    @property
    def idempotency_key(self) -> str:
        """32 hex digits: the same on every attempt at this call, and no other call's."""
        if self._gate:
            return self._gate.call.record.idempotency_key
        # A graph of the user's own may run several calls in one task.
        key = f"{self._task.task_id}/{upstream.tool_call_id_in_tool()}"
        return digest(str(self._task.thread_id), key)[:32]

    @property
    def resumed(self) -> bool:
        """Whether an earlier run let this call past this point, so that a quota counts it once."""
        (used, ahead), call = upstream.replayed_answers(), self._gate.call if self._gate else None
        has_unnamed_answer = upstream.unnamed_answer() is not None
        if ahead or (has_unnamed_answer and not (call and call.took_unnamed_answer)):
            return True
        if call is None:
            return False
        if not call.has_history:  # which a plain run reads only at the pack's first layer
            prefix, ids = call.origin.question_prefix, upstream.answers_by_id()
            return any(each.startswith(prefix) for each in ids) or (call.paused_midway and not used)
        if call.is_over or call.attempted_earlier or (call.started_earlier and not used):
            return True
        return bool(not call.has_run and call.approval and call.approval.id not in call.honoured)

    @property
    def cached(self) -> bool:
        """Whether a cache further out holds its result."""
        return self._in_agent().call.cached is not None

    def refuse(
        self, reason: str, *, status: Literal["refused", "denied"] = "refused"
    ) -> ToolResult:
        """The result that a hook returns to stop the call. The audit records it in any order.

        Args:
            reason: What the model reads.
            status: The audit's word for it: `"refused"` for a limit, `"denied"` for a permission.
        """
        if status not in ("refused", "denied"):
            raise AgentConfigError(f"refuse() takes the status 'refused' or 'denied': {status!r}.")
        return self._in_agent().call.refuse(status, str(reason))

    def guard(self, request: ToolCallRequest, check: Check) -> ToolCallRequest:
        """The request to pass on, to have the call judged as its tool is about to start.

        Args:
            request: The request that the hook was given.
            check: `check(tool_name, args)` gets the values that the tool will get, after any
                edit. It returns `refuse(...)` or `None`. Async runs call it on a thread.
        """
        gate = self._in_agent()
        gate.call.checks.append(check)
        return gate.put_on(request)

    def _in_agent(self) -> Gate:
        if self._gate is None:
            raise AgentConfigError(f"This part of current_call() {_WHERE}.")
        return self._gate


def current_call() -> CurrentCall:
    """The tool call that is running, inside a tool or inside `wrap_tool_call`.

    Example:
        ```python
        def quota(request):
            call = current_call()
            if not call.resumed and not take_one(request.runtime.context.user):
                return call.refuse("Today's quota is used up.")
            return (yield request)
        ```
    """
    try:
        task, gate = get_runtime().execution_info, gate_of_task()
    except (RuntimeError, AttributeError, KeyError):
        task = gate = None
    if task is None or not (gate or upstream.tool_call_id_in_tool()):
        raise AgentConfigError(f"current_call() {_WHERE}.")
    return CurrentCall(task, gate)
