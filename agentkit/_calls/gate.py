"""Stand on the tool itself, inside every wrapper, so that nothing gets round the record."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias
from uuid import UUID
from weakref import WeakValueDictionary

from langchain.agents.middleware import (
    AgentMiddleware,
    ToolCallRequest,
)
from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.runnables.config import run_in_executor
from langchain_core.tools import BaseTool
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.runtime import ExecutionInfo, get_runtime
from langgraph.types import interrupt

from agentkit._calls.arguments import Arguments, InvalidArguments, Parameters
from agentkit._calls.call import Call, Check, idempotency_key
from agentkit._calls.decisions import Decision
from agentkit._calls.run import Attempt, current_run
from agentkit._errors import AgentConfigError, OutcomeUnknownError
from agentkit._messages import APPROVED_KEY, ToolResult, message_in
from agentkit._steps import Steps, Wait, arun, run
from agentkit._text import describe, shorten
from agentkit._upstream import (
    WAYS_IN,
    TaskResult,
    may_stop_tasks,
    overlaid,
    own_tool_call,
    pause,
    replayed_answers,
    runs_on_a_thread,
    tool_call_id_in_tool,
    unknown_tool_error,
)

logger = logging.getLogger("agentkit")

_MAX_ERROR_CHARACTERS = 2_000
NOT_AS_REVIEWED = "This call was denied: staff have not approved it with these arguments."


class Execution:
    """One start of a call's tool."""

    def __init__(self, call: Call, name: str, parameters: Parameters) -> None:
        self._call, self._name, self._parameters = call, name, parameters
        self.arguments = Arguments({}, {})
        self.is_valid = True

    def begin(self, sent: Mapping[str, Any], *, as_sent: bool = False) -> Steps[ToolResult | None]:
        """Returns the result that stands in the tool's place, or else notes the tool's start.

        With `as_sent`, the caller cannot give the tool any other arguments.
        """
        call = self._call
        if ending := call.ending():
            return ending
        sent = self._parameters.visible(sent)
        orphaned_edit = self._skip_orphaned_decisions()
        if call.approval:
            self.arguments = yield from self._as_decided(call.approval, sent, as_sent)
        elif orphaned_edit and as_sent:
            call.reopen("the layer that would apply its edit is gone")
        else:
            self.arguments = self._as_sent(orphaned_edit or sent)
        call.arguments = self.arguments
        if staffs := call.staff_decision:
            approved = yield from decided_arguments(call, staffs, self._parameters)
            if approved.shown != self.arguments.shown:
                return call.refuse("denied", NOT_AS_REVIEWED)
        # A call that the browser has been given has run, whatever a rule says today.
        for check in () if call.in_browser and call.started_earlier else call.checks:
            if refusal := (yield Wait(partial(check, self._name, self.arguments.for_rules()))):
                return refusal  # type: ignore[no-any-return]
        if call.cached and (hit := call.cached(self.arguments)):
            call.status = "cached"
            return call.sign(hit)
        if call.approval and not call.in_browser:
            yield from self._start_attempt()
        if call.run:
            yield from call.run.confirm_hold()
        call.has_run, call.status, call.executed_args = True, None, self.arguments.shown
        return None

    def end(self, result: Any, error: BaseException | None) -> Steps[Any]:
        """Returns the result as it was stored."""
        call, attempt = self._call, self._call.history.attempt
        if not self.is_valid and (error or getattr(result, "status", None) == "error"):
            call.has_run, call.executed_args = False, None  # LangChain refused the arguments
        if isinstance(result, ToolMessage) and self._name == call.proposed["name"]:
            call.output = result.model_copy()  # wrappers may rewrite the original
        if call.decisions and call.has_run and (message := message_in(result, call.proposed["id"])):
            message.response_metadata[APPROVED_KEY] = True
        if attempt is None and isinstance(error, OutcomeUnknownError):
            return call.result_of(
                Attempt(status="unknown", name=self._name, args=self.arguments.shown)
            )
        if attempt is None:
            return result
        if isinstance(error, OutcomeUnknownError):
            attempt["status"] = "unknown"
        elif error is None:
            attempt.update({"status": "finished", "result": result})
        elif isinstance(error, GraphInterrupt):
            attempt["status"] = "paused"
        elif isinstance(error, Exception) and not isinstance(error, GraphBubbleUp):
            text = shorten(describe(error), _MAX_ERROR_CHARACTERS)
            attempt.update({"status": "failed", "error": text})
        if call.run:
            yield Wait(partial(call.run.end_attempt, call.key, attempt))
        if attempt["status"] == "paused" and not call.safe_to_repeat:
            logger.warning(
                "The approved tool %r paused itself, and resuming would run it again from the "
                "top. If that is harmless, give its approval rule 'safe_to_repeat': True.",
                self._name,
            )
            return call.result_of(attempt)
        return call.result_of(attempt) if attempt["status"] == "unknown" else attempt.get("result")

    def _start_attempt(self) -> Steps[None]:
        call = self._call
        attempt = Attempt(status="started", name=self._name, args=self.arguments.shown)
        attempt["safe_to_repeat"] = call.safe_to_repeat
        if (staffs := call.staff_decision) and staffs.question:
            attempt["reviewers"] = staffs.question["reviewers"]
        earlier, call.history.attempt = call.history.attempt, attempt  # before any other thread
        try:
            if call.run:
                yield Wait(partial(call.run.start_attempt, call.key, attempt, first=not earlier))
        except Exception:
            call.history.attempt = earlier
            raise

    def _as_sent(self, sent: dict[str, Any]) -> Arguments:
        if self._call.arguments and sent == self._call.arguments.given:
            return self._call.arguments
        try:
            return self._parameters.read(sent)
        except Exception:  # the tool reports it in its own way
            self.is_valid = False
            return Arguments(sent, sent)

    def _as_decided(self, approval: Decision, sent: dict[str, Any], as_sent: bool) -> Steps[Any]:
        call = self._call
        if approval.question and approval.question["name"] != self._name:
            call.reopen(f"other middleware turns it into a call to {self._name!r}")
        arguments = yield from final_arguments(call, approval, self._parameters)
        last = call.decisions[-1]
        if not last.asker and last.shown and not self._agree(last.shown, arguments):
            call.reopen("its reviewers approved different arguments")
        if as_sent:
            with suppress(InvalidArguments):
                if self._parameters.read(sent).shown == arguments.shown:
                    return arguments
            call.reopen("nothing here can give the tool those arguments; restore its approval")
        if approval in call.honoured and not self._agree(sent, arguments):
            call.reopen("middleware after the approval changes its arguments; list that first")
        return arguments

    def _agree(self, args: dict[str, Any], arguments: Arguments) -> bool:
        with suppress(InvalidArguments):
            same = (arguments.given, arguments.shown)
            return args in same or self._parameters.read(args).shown == arguments.shown
        return False

    def _skip_orphaned_decisions(self) -> dict[str, Any] | None:
        """Or the tool's own `interrupt()` would take one. Returns the last edit among them."""
        edit = None
        if any(not decision.asker for decision in self._call.decisions):
            while orphan := Decision.stored_in(next(iter(replayed_answers()[1]), None)):
                interrupt(None)
                edit = orphan.answer["edited_action"]["args"] if orphan.kind == "edit" else edit
        return edit


def final_arguments(call: Call, approval: Decision, parameters: Parameters) -> Steps[Arguments]:
    """Those of the pack's last approval, unless LangChain's own layer has since taken an edit."""
    later = call.decisions[call.decisions.index(approval) + 1 :]
    last = next((each for each in reversed(later) if each.kind == "edit"), approval)
    return decided_arguments(call, last, parameters)


def decided_arguments(call: Call, decision: Decision, parameters: Parameters) -> Steps[Arguments]:
    def read() -> Arguments:
        arguments, attempt = decision.arguments(parameters), call.history.attempt
        if attempt and decision.edited and decision is call.approval:
            return parameters.restore(arguments.given, attempt["args"])  # with the same defaults
        return arguments

    try:
        return (yield from parameters.steps(read))
    except InvalidArguments as error:
        call.reopen(str(error))


class ToolWatcher(BaseCallbackHandler):
    """Catches a wrapper that goes round the gate, with a copy of the tool that it has elsewhere."""

    raise_error = True
    ignore_chain = ignore_llm = ignore_chat_model = ignore_retriever = True

    def __init__(self) -> None:
        self._running: dict[UUID, Execution] = {}

    def find(self, metadata: dict[str, Any] | None) -> tuple[Call, BaseTool | None] | None:
        """The call that an event comes from, and its tool."""
        raise NotImplementedError

    def on_tool_start(
        self, serialized: dict[str, Any], input_str: str, *, run_id: UUID, **kwargs: Any
    ) -> None:
        if (found := self.find(kwargs.get("metadata"))) is None:
            return
        (call, tool), name = found, serialized["name"]
        if name == call.proposed["name"] or kwargs.get("tool_call_id") == call.proposed["id"]:
            execution = Execution(
                call, name, Parameters(tool if tool and tool.name == name else None)
            )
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
        self._passing = 0

    @classmethod
    def of(cls, request: ToolCallRequest) -> "Gate":
        gate = request.gate if isinstance(request, _GatedRequest) else gate_of_task(request)
        assert gate is not None
        return gate

    def through(self, request: ToolCallRequest) -> Steps[ToolResult]:
        call, history = self.call, self.call.history
        if history.is_waiting and not call.is_over:
            pause(history.questions)
        if history.asker_is_gone and call.is_over and (ending := call.ending()):
            return ending  # a wrapper that the approval shielded might do the deed itself
        try:
            result: ToolResult = yield self.put_on(request)
        except TaskResult as early:
            if early.task.task_id != call.task.task_id:
                raise
            result = early.result
        except GraphInterrupt:
            if call.is_over and (ending := call.ending()):
                return ending
            raise
        if self._tool is None and unknown_tool_error(result, request.tool_call["name"]):
            if ending := call.ending():
                return ending
            if call.decisions or (history.stopped_at == "midway" and not history.has_result):
                call.reopen("the agent has no tool of that name")
        return result

    def put_on(self, request: ToolCallRequest) -> ToolCallRequest:
        if isinstance(request, _GatedRequest):
            return request
        if not self.call.history.is_watched:
            self.call.history.is_watched = True
            _listen(request.runtime.config.get("callbacks"), self)
        return _GatedRequest(request.tool_call, request.tool, request.state, request.runtime, self)

    def around(self, tool: BaseTool) -> BaseTool:
        if tool is not self._copy:
            if getattr(vars(tool).get("invoke"), "func", None) == self._invoke:  # a copy of ours
                tool = overlaid(tool)
                for method in WAYS_IN:
                    del vars(tool)[method]
            invoke, ainvoke = partial(self._invoke, tool), partial(self._ainvoke, tool)
            ways = (invoke, ainvoke, lambda i, **_: invoke(i), lambda i, **_: ainvoke(i))
            self._tool, self._copy = tool, overlaid(tool, **dict(zip(WAYS_IN, ways, strict=True)))
        assert self._copy is not None
        return self._copy

    @property
    def ignore_agent(self) -> bool:
        """LangChain's switch for tool events, which would otherwise cost an async run a thread."""
        return self._passing > 0

    def find(self, metadata: dict[str, Any] | None) -> tuple[Call, BaseTool | None] | None:
        return (self.call, self._tool) if self.call.history.is_watched else None

    def _invoke(self, tool: BaseTool, /, input: Any, config: Any = None, **kwargs: Any) -> Any:
        return run(self._pass(tool, input), lambda go: go[0].invoke(go[1], config, **kwargs))

    async def _ainvoke(
        self, tool: BaseTool, /, input: Any, config: Any = None, **kwargs: Any
    ) -> Any:
        if runs_on_a_thread(tool):  # where it can outlive a cancelled run, and still be recorded
            return await run_in_executor(config, self._invoke, tool, input, config, **kwargs)
        return await arun(
            self._pass(tool, input), lambda go: go[0].ainvoke(go[1], config, **kwargs)
        )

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


may_stop_tasks(Gate)
# By the `id` of a task's ExecutionInfo. The task's callback manager keeps each one alive.
_gates: WeakValueDictionary[int, Gate] = WeakValueDictionary()


def gate_of_task(request: ToolCallRequest | None = None) -> Gate | None:
    """The gate of the running task, or `None` if that is not an agent's tool call."""
    task: ExecutionInfo | None = get_runtime().execution_info
    if gate := _gates.get(id(task)):
        return gate
    proposed: ToolCall | None = own_tool_call() or (request.tool_call if request else None)
    if task is None or proposed is None:
        return None
    gate = _gates[id(task)] = Gate(Call(task, proposed, current_run()))
    _listen(get_config().get("callbacks"), gate)
    return gate


def _listen(manager: object, gate: Gate) -> None:
    if isinstance(manager, BaseCallbackManager) and gate not in manager.handlers:
        manager.handlers = [gate, *manager.handlers]  # first, so that no tracer is left mid-span


ToolHandler: TypeAlias = Callable[[ToolCallRequest], ToolResult]
AsyncToolHandler: TypeAlias = Callable[[ToolCallRequest], Awaitable[ToolResult]]


class WrapsToolCalls(AgentMiddleware[Any, Any, Any]):
    """Serves `wrap_tool_call` and its async twin from `_around_tool`."""

    def _around_tool(self, request: ToolCallRequest) -> Steps[ToolResult]:
        raise NotImplementedError

    def wrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> ToolResult:
        return run(self._around_tool(request), handler)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: AsyncToolHandler
    ) -> ToolResult:
        return await arun(self._around_tool(request), handler)


def inherits_hook(middleware: AgentMiddleware[Any, Any, Any], base: type, hook: str) -> bool:
    """Whether both forms of a hook are those of `base`, with nothing put around them."""
    return all(
        getattr(getattr(middleware, form), "__func__", None) is getattr(base, form)
        for form in (hook, f"a{hook}")
    )


_WHERE = "works inside a tool or wrap_tool_call, while an agent runs"


class CurrentCall:
    """What `current_call()` returns."""

    def __init__(self, task: ExecutionInfo, gate: Gate | None) -> None:
        self._task, self._gate = task, gate

    @property
    def idempotency_key(self) -> str:
        """32 hex digits: the same on every attempt at this call, and no other call's."""
        # A graph of the user's own may run several calls in one task.
        key = (
            self._gate.call.key if self._gate else f"{self._task.task_id}/{tool_call_id_in_tool()}"
        )
        return idempotency_key(self._task.thread_id, key)

    @property
    def resumed(self) -> bool:
        """Whether an earlier run let this call past this point, so that a quota counts it once."""
        used, ahead = replayed_answers()
        if ahead or self._gate is None:
            return bool(ahead)
        call = self._gate.call
        if call.is_over or call.attempted_earlier or (call.started_earlier and not used):
            return True
        return not call.has_run and call.approval not in (None, *call.honoured)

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
    if task is None or not (gate or tool_call_id_in_tool()):
        raise AgentConfigError(f"current_call() {_WHERE}.")
    return CurrentCall(task, gate)
