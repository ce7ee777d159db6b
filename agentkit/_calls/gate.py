"""Hold a call to its record: as its task begins, and on the tool itself, inside every wrapper."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast
from uuid import UUID
from weakref import WeakSet, WeakValueDictionary

from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.runnables.config import run_in_executor
from langchain_core.tools import BaseTool
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.runtime import ExecutionInfo, get_runtime

from agentkit import _upstream as upstream
from agentkit._calls.arguments import Parameters
from agentkit._calls.call import Abort, Call, Origin, current_run
from agentkit._calls.execution import Execution, take_stored_decision
from agentkit._calls.plain_run import PlainRun
from agentkit._errors import AgentConfigError, HookMistakeError, OutcomeUnknownError
from agentkit._ledger.record import DECISION_KEY, CallRecord
from agentkit._ledger.store import ThreadStore
from agentkit._messages import ToolResult
from agentkit._steps import Steps, arun, blocking, pass_on, run, users_loop
from agentkit._upstream import TaskResult

guarded_tool_nodes: WeakSet[Any] = WeakSet()
"""Those whose outermost wrapper is known to hold each call to its record."""


class WrapsToolCalls(AgentMiddleware[Any, Any, Any]):
    """Serves `wrap_tool_call` and its async twin from `_around_tool`, behind the call's gate."""

    def _around_tool(self, request: ToolCallRequest) -> Steps[ToolResult]:
        gate = Gate.of(request)
        return gate.through(request) if gate.call.has_history else pass_on(request)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Any) -> ToolResult:
        require_both_forms(self, "wrap_tool_call", "awrap_tool_call")
        return run(Gate.of(request).enter(self, request), handler)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Any) -> ToolResult:
        require_both_forms(self, "awrap_tool_call", "wrap_tool_call")
        return await arun(Gate.of(request).enter(self, request), handler)


def inherits_hook(middleware: AgentMiddleware[Any, Any, Any], base: type, hook: str) -> bool:
    """Whether both forms of a hook are those of `base`, with nothing put around them."""
    return all(
        getattr(getattr(middleware, form), "__func__", None) is getattr(base, form)
        for form in (hook, f"a{hook}")
    )


def _was_given_to_the_pack(answer: dict[str, Any]) -> object:
    return answer.get(DECISION_KEY, {}).get("question", {}).get("middleware")


def require_both_forms(middleware: object, form: str, other: str) -> None:
    """Or a check that a subclass has put in one form of a hook would be skipped in the other."""
    kinds = type(middleware).__mro__
    lacking = [each for each in kinds if other in vars(each) and form not in vars(each)]
    if len(lacking) > sum(form in vars(each) and other not in vars(each) for each in kinds):
        raise HookMistakeError(
            f"{lacking[0].__name__} overrides {other} but not {form}, which this run calls, so its "
            "code would be skipped. Override both."
        )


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
        call.is_direct = getattr(request.tool, "return_direct", False)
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
            if users_loop.get() and request.tool and upstream.is_async_only(request.tool):
                request = self.put_on(request)
            result = yield from layer._around_tool(request)
            if call.status == "unknown" and call.record.attempt and not call.record.unknown:
                yield blocking(call.change, CallRecord.give_up)
        except TaskResult as early:
            result = self._result_in(early)
        except OutcomeUnknownError as error:  # from a tool that no layer has put the gate on
            ungated = Execution(call, call.proposed["name"], Parameters(request.tool))
            result = yield from ungated.end(None, error)
        except Abort as abort:
            raise abort.args[0] from None
        finally:
            self._is_entered = False
            if plain_run:
                yield blocking(plain_run.lock.release)
        return call.for_the_model(result)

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
        if call.has_run and call.record.is_started and call.record.attempt:
            return call.result_of(call.record.attempt)  # a wrapper has given up waiting for it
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
        if upstream.is_async_only(tool) and (loop := users_loop.get()):
            work = self._ainvoke(tool, input, config, **kwargs)
            return asyncio.run_coroutine_threadsafe(work, loop).result()
        if upstream.is_async_only(tool) and self.call.is_owed:
            why = "Its tool is async only, so use the async methods: arecover() or asweep()."
            self.call.postpone(AgentConfigError, why)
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
            result = yield (
                upstream.showing_handled_errors(tool, execution.handled_errors.append),
                given,
            )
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
