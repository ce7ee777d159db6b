"""Hold a call to its record: as its task begins, and on the tool itself, inside every wrapper."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, TypeAlias, cast
from uuid import UUID
from weakref import WeakSet, WeakValueDictionary

from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
from langchain.tools import ToolRuntime
from langchain_core.callbacks import BaseCallbackManager
from langchain_core.messages import ToolCall
from langchain_core.runnables.config import run_in_executor
from langchain_core.tools import BaseTool
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.runtime import ExecutionInfo, get_runtime

from agentkit import _upstream as upstream
from agentkit._calls.arguments import Parameters
from agentkit._calls.call import Abort, Call, Origin, current_run
from agentkit._calls.execution import Execution, ToolWatcher, take_stored_decision
from agentkit._calls.handoffs import held_back
from agentkit._calls.plain_run import PlainRun
from agentkit._errors import (
    AgentConfigError,
    HookMistakeError,
    NotAllowedError,
    OutcomeUnknownError,
)
from agentkit._ledger.record import DECISION_KEY, CallRecord
from agentkit._ledger.store import ThreadStore
from agentkit._messages import ToolResult, handoff_in, message_in, result_for
from agentkit._steps import Steps, Wait, arun, blocking, pass_on, relay, run, users_loop
from agentkit._upstream import TaskResult

ToolHook: TypeAlias = Callable[[ToolCallRequest], Steps[Any]]

guarded_tool_nodes: WeakSet[Any] = WeakSet()
"""Those whose outermost wrapper is known to hold each call to its record."""


class WrapsToolCalls(upstream.Markable):
    """Serves `wrap_tool_call` and its async twin from `_around_tool`, behind the call's gate."""

    _governs_sub_agents = _is_around_the_model = False

    def _around_tool(self, request: ToolCallRequest) -> Steps[ToolResult]:
        gate = Gate.of(request)
        return gate.through(request) if gate.call.has_history else pass_on(request)

    def _govern_sub_agents(self) -> None:
        self._governs_sub_agents = True
        self._mark(_outside_the_rules)

    def _named_tools(self) -> Collection[str]:
        return ()

    def _tool_turn(self, request: ToolCallRequest) -> Steps[ToolResult]:
        return Gate.of(request).enter(self, request)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Any) -> ToolResult:
        require_both_forms(type(self).__mro__, "wrap_tool_call", "awrap_tool_call")
        return run(self._tool_turn(request), handler)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Any) -> ToolResult:
        require_both_forms(type(self).__mro__, "awrap_tool_call", "wrap_tool_call")
        return await arun(self._tool_turn(request), handler)


def inherits_hook(middleware: AgentMiddleware[Any, Any, Any], base: type, hook: str) -> bool:
    """Whether both forms of a hook are those of `base`, with nothing put around them."""
    return all(
        getattr(getattr(middleware, form), "__func__", None) is getattr(base, form)
        for form in (hook, f"a{hook}")
    )


def _was_given_to_the_pack(answer: dict[str, Any]) -> object:
    return answer.get(DECISION_KEY, {}).get("question", {}).get("middleware")


@lru_cache(maxsize=1024)
def require_both_forms(kinds: tuple[type, ...], form: str, other: str) -> None:
    """Or a check that a subclass has put in one form of a hook would be skipped in the other."""
    lacking = [each for each in kinds if other in vars(each) and form not in vars(each)]
    if len(lacking) > sum(form in vars(each) and other not in vars(each) for each in kinds):
        raise HookMistakeError(
            f"{lacking[0].__name__} overrides {other} but not {form}, which this run calls, so its "
            "code would be skipped. Override both."
        )


class Gate(ToolWatcher):
    """The way to one call's tool. The pack's tool wrappers call the next handler through it."""

    def __init__(self, call: Call, outer: "Gate | None" = None) -> None:
        super().__init__()
        self.call, self.inner_calls = call, InnerCalls(self)
        self.further_out: list[Gate] = [*outer.further_out, outer] if outer else []
        """The gates of the calls inside whose tools this one is made, the outermost first."""
        self.hooks: dict[ToolHook, ToolCallRequest] = {}
        """For the calls inside this one, each with the request that its layer was given."""
        self.tool_names: set[str] = set()
        """Those that the hooks are for. A sub-agent's other tools are its own business."""
        self.silent_tools: set[str] = set(outer.silent_tools if outer else ())
        """Those with rules whose start no callback would hear of."""
        self.inherited = outer.hooks_for(call.proposed["name"]) if outer else {}
        call.is_governed = bool(self.inherited)
        self._agent = upstream.running_agent_name()
        is_unnamed = outer and self._agent == outer._agent
        call.agent = outer.call.proposed["name"] if outer and is_unnamed else self._agent
        self._tool: BaseTool | None = None
        self._copy: BaseTool | None = None
        self.is_entered = self._is_on = self._has_a_pause_inside = False
        self._passing = 0

    @classmethod
    def of(cls, request: ToolCallRequest) -> "Gate":
        gate = request.gate if isinstance(request, _GatedRequest) else gate_of_task(request)
        assert gate is not None
        return gate

    def govern(self, hook: ToolHook, request: ToolCallRequest, names: Iterable[str] = ()) -> None:
        if not self.is_entered:  # no layer of the pack is further out
            self.inner_calls.begin(request)
        self.hooks[hook] = request
        self.tool_names.update(names, (tool.name for tool in request.runtime.tools))

    def govern_by(self, layer: WrapsToolCalls, request: ToolCallRequest) -> None:
        self.govern(layer._around_tool, request, named := layer._named_tools())
        tools = (t for t in request.runtime.tools if not named or t.name in named)
        self.silent_tools |= {t.name for t in tools if not upstream.fires_callbacks(t)}

    def hooks_for(self, name: str) -> dict[ToolHook, ToolCallRequest]:
        """The outermost first."""
        gates = (gate for gate in (*self.further_out, self) if name in gate.tool_names)
        return {hook: request for gate in gates for hook, request in gate.hooks.items()}

    def enter(self, layer: WrapsToolCalls, request: ToolCallRequest) -> Steps[ToolResult]:
        """The outermost of the pack's layers reads the record, and stops an unanswered call."""
        if self.is_entered:
            return cast("ToolResult", (yield from self._through_layer(layer, request)))
        call, plain_run = self.call, None
        call.is_direct = getattr(request.tool, "return_direct", False)
        # Where no layer notes new replies, an old call can only be in a resumed run's first step.
        may_be_old = layer._is_around_the_model or upstream.is_resuming()
        if call.run and call.closing:
            call.run.control.request_drain()  # or a nested graph would go on to its model
        self.is_entered = True
        try:
            if call.store and not call.run and may_be_old and not call.origin.is_new:
                yield from (plain_run := PlainRun(call, call.store)).begin()
            yield from call.stay_paused()
            while call.stored.answers and take_stored_decision(_was_given_to_the_pack):
                pass  # format 2 kept them there, where another layer would take them
            if users_loop.get() and request.tool and upstream.is_async_only(request.tool):
                request = self.put_on(request)
            if not call.is_fixed:
                self.inner_calls.begin(request)
            hooks = list(self.inherited.items())
            result = yield from self._through_hooks(hooks, layer, request)
            if call.status == "unknown" and call.record.attempt and not call.record.unknown:
                yield blocking(call.change, CallRecord.give_up)
        except TaskResult as early:
            result = self._result_in(early)
        except OutcomeUnknownError as error:  # from a tool that no layer has put the gate on
            ungated = Execution(call, call.proposed["name"], Parameters(request.tool))
            result = yield from ungated.end(None, error)
        except Abort as abort:
            raise abort.args[0] from None
        except GraphInterrupt:
            if call.is_governed and call.can_pause and call.run is self.further_out[-1].call.run:
                self.further_out[-1]._has_a_pause_inside = True
            raise
        finally:
            self.is_entered = False
            if plain_run:
                yield blocking(plain_run.lock.release)
        if self._has_a_pause_inside and call.status is None:
            raise HookMistakeError(
                f"The tool {call.proposed['name']!r} swallowed its sub-agent's question. Put "
                "`except GraphBubbleUp: raise` (from langgraph.errors) before `except Exception`."
            )
        return call.for_the_model(result)

    def _through_hooks(self, hooks: list[Any], layer: WrapsToolCalls, request: Any) -> Steps[Any]:
        """Each sees the state and the context of the agent that it was written for."""
        if not hooks:
            return self._through_layer(layer, request)
        request = self.put_on(request)
        (hook, theirs), *rest = hooks

        def carry_out(step: Any) -> Steps[Any]:
            if isinstance(step, Wait):
                return pass_on(step)
            passed = request.override(tool_call=step.tool_call, tool=step.tool)
            return self._through_hooks(rest, layer, passed)

        ids = {"tool_call_id": request.tool_call["id"], "execution_info": self.call.task}
        runtime = replace(theirs.runtime, **ids)
        seen = _GatedRequest(request.tool_call, request.tool, theirs.state, runtime, self)
        return relay(hook(seen), carry_out)

    def _through_layer(self, layer: WrapsToolCalls, request: ToolCallRequest) -> Steps[Any]:
        if layer._around_tool in self.inherited:  # the same object, which must count a call once
            return (yield from self.through(request))
        if layer._governs_sub_agents:
            self.govern_by(layer, request)
        result = yield from layer._around_tool(request)
        # Only a layer that is around the model too can take a handoff up again.
        handoff = layer._is_around_the_model and handoff_in(result)
        return held_back(handoff, self.call) if handoff else result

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
        return call.true_to_its_attempt(handoff_in(result) or result)

    def _result_in(self, early: TaskResult) -> ToolResult:
        if early.task.task_id != self.call.task.task_id:
            raise early
        return cast("ToolResult", early.result)

    def put_on(self, request: ToolCallRequest) -> ToolCallRequest:
        if isinstance(request, _GatedRequest):
            return request
        if not self._is_on and not self.call.is_fixed:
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
            tool = upstream.showing_handled_errors(tool, execution.handled_errors.append)
            return (yield from execution.around(pass_on((tool, given))))
        finally:
            self._passing -= 1


@dataclass
class _GatedRequest(ToolCallRequest):
    """Keeps the gate on whatever tool a wrapper further in puts into the request."""

    gate: Gate

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("tool", "gate") and hasattr(self, "gate") and self.tool is not None:
            vars(self)["tool"] = self.gate.around(self.tool)


class InnerCalls(upstream.TaskStopper):
    """Brings the calls that are made inside a tool to a gate, if their own agent has none.

    From a callback it can pause or refuse a call, but not change it.
    """

    ignore_llm = ignore_chat_model = ignore_retriever = True

    def __init__(self, gate: Gate) -> None:
        super().__init__()
        self.gate = gate
        self._manager: Any = None
        self._under_way: dict[UUID, tuple[Gate, Steps[Any]]] = {}

    def begin(self, request: ToolCallRequest) -> None:
        """Take the place of the one further out, whose hooks its gate also has."""
        self._request = request
        tools, self._manager = (c.get("callbacks") for c in (request.runtime.config, get_config()))
        if isinstance(tools, BaseCallbackManager):
            if outer := upstream.handed_down(tools, InnerCalls):
                tools.remove_handler(outer)
            tools.add_handler(self)
            self._manager.add_handler(self)  # for an agent that a wrapper runs

    @property
    def ignore_agent(self) -> bool:
        """The call's own tool, or one that middleware invokes itself, is no inner call."""
        running = upstream.running_task()
        return bool(running and running[1] is self._manager)

    @property
    def ignore_chain(self) -> bool:
        return not self.gate.silent_tools

    def on_chain_start(self, serialized: Any, inputs: Any, **event: Any) -> None:
        if (call := upstream.lone_call(inputs)) and call["name"] in self.gate.silent_tools:
            raise HookMistakeError(
                f"A sub-agent's call to {call['name']!r} did not run: that tool overrides "
                "`invoke`, so its rules cannot follow it there. Override `_run` instead."
            )

    def on_tool_start(self, serialized: Any, *_: Any, run_id: UUID, **event: Any) -> None:
        name, call_id = serialized["name"], event.get("tool_call_id")
        args = event.get("inputs") or {}
        gate = gate_of_task() if upstream.running_task() else None
        is_its_own = gate and gate.call.is_started_by(name, call_id)
        if gate and is_its_own:
            is_bound = gate.inherited or gate.call.has_history or upstream.is_resuming()
            if gate.is_entered or not is_bound:
                return
        elif self.gate.hooks_for(name):  # a tool invokes it by hand
            proposed = ToolCall(name=name, args=args, id=call_id or str(run_id))
            call = Call(self.gate.call.task, Origin(str(run_id), proposed), None, None)
            call.can_pause, gate = False, Gate(call, self.gate)
        else:
            return
        # A callback is not given the tool. The agent's own of that name will do, if it is alike.
        theirs = next(iter(gate.inherited.values()), None) or self._request
        alike = {(t.name, t.description): t for t in theirs.runtime.tools}
        tool = alike.get((name, serialized["description"]))
        gate.call.is_fixed = True
        sent = gate.call.proposed | {"args": args}
        request = ToolCallRequest(sent, tool, theirs.state, theirs.runtime)
        steps = relay(gate.enter(_NO_LAYER, request), partial(self._start, gate, request))
        self._under_way[run_id] = gate, steps
        if result := self._go_on(run_id, partial(next, steps)):
            if is_its_own:
                raise TaskResult(gate.call.task, result)
            raise NotAllowedError(f"{name}: {message_in(result, ...).text}")  # type: ignore[union-attr]

    def _start(self, gate: Gate, request: ToolCallRequest, step: Any) -> Steps[Any]:
        """Stands still at its one `yield` while the tool runs."""
        if isinstance(step, Wait):
            return step.blocking()
        execution = Execution(gate.call, request.tool_call["name"], Parameters(request.tool))
        if result := run(execution.begin(request.tool_call["args"], as_sent=True)):
            return result
        try:
            output = yield
        except BaseException as error:
            if stand_in := run(execution.end(None, error)):
                return stand_in
            raise
        is_a_result = message_in(output, ...)
        output = output if is_a_result else result_for(gate.call.proposed, str(output), "success")
        return run(execution.end(output, None))

    def _go_on(self, run_id: UUID, advance: Callable[[], Any]) -> Any:
        """Returns the call's result, once it has one."""
        token = _standing_in.set(self._under_way[run_id][0])
        try:
            return advance()
        except StopIteration as done:
            return done.value
        finally:
            _standing_in.reset(token)

    def on_tool_end(self, output: Any, *, run_id: UUID, **event: Any) -> None:
        if under_way := self._under_way.get(run_id):
            self._go_on(run_id, partial(under_way[1].send, output))

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **event: Any) -> None:
        if under_way := self._under_way.get(run_id):
            gate, steps = under_way
            result = self._go_on(run_id, partial(steps.throw, error))
            if result and gate.call.task is not self.gate.call.task:
                raise TaskResult(gate.call.task, result)


class _HooksCalls(InnerCalls):
    """For an agent that a hook runs, where the layers with rules are not around it.

    No audit is around it either, so nobody is asked there: a call that needs approval raises.
    """

    def __init__(self, layers: list[WrapsToolCalls], task: ExecutionInfo) -> None:
        upstream.TaskStopper.__init__(self)
        self._layers, self._task, self._under_way = layers, task, {}
        self._in_the_hook = copy_context()

    @property
    def ignore_agent(self) -> bool:
        """The hook's own code may invoke any tool."""
        running = upstream.running_task()
        return bool(running and running[0] is self._task)

    @property
    def run_inline(self) -> bool:  # type: ignore[override]
        """Or each token of the hook's own model would cost an async run a task."""
        return self.ignore_agent

    @cached_property
    def gate(self) -> Gate:  # type: ignore[override]
        """Not before it is needed, as most hooks start only a model."""
        return self._in_the_hook.copy().run(self._new_gate)

    def _new_gate(self) -> Gate:
        runtime, outer, node = get_runtime(), enclosing_gate(), upstream.running_node()
        origin = Origin(self._task.task_id, ToolCall(name=node, args={}, id=None))
        gate = Gate(Call(self._task, origin, current_run(), outer and outer.call.store), outer)
        gate.call.can_pause, gate.is_entered = False, True
        state = {k: c.get() for k, c in upstream.running_channels().items() if c.is_available()}
        given = runtime.context, get_config(), runtime.stream_writer, None, runtime.store
        tools = upstream.running_tools()
        self._request = ToolCallRequest(origin.call, None, state, ToolRuntime(state, *given, tools))
        for layer in self._layers:
            gate.govern_by(layer, self._request)
        return gate


def _outside_the_rules() -> _HooksCalls | None:
    """LangChain asks this as each run starts, and hands the answer down to all inside that."""
    if (running := upstream.running_task()) is None:
        return None
    marked = upstream.layers_in(upstream.running_channels()).values()
    layers = [each for each in marked if getattr(each, "_governs_sub_agents", False)]
    around = [hook for gate in _gates_around() for hook in gate.hooks] if layers else []
    missing = [each for each in layers if each._around_tool not in around]
    return _HooksCalls(missing, running[0]) if missing else None


_NO_LAYER = WrapsToolCalls()
# For hooks that run in a callback, where the task's own call may be another.
_standing_in: ContextVar[Gate | None] = ContextVar("agentkit_gate", default=None)


# By the `id` of a task's ExecutionInfo. The task's callback manager keeps each one alive.
_gates: WeakValueDictionary[int, Gate] = WeakValueDictionary()


def gate_of_task(request: ToolCallRequest | None = None) -> Gate | None:
    """The gate of the running task, or `None` if that is not an agent's tool call."""
    if gate := _standing_in.get():
        return gate
    task: ExecutionInfo | None = get_runtime().execution_info
    if gate := _gates.get(id(task)):
        return gate
    calls = upstream.own_tool_call() or ([request.tool_call] if request else [])
    if task is None or not calls:
        return None
    channels, run = upstream.running_channels(), current_run()
    origin, outer = Origin.of(task.thread_id, channels["messages"].get(), calls), enclosing_gate()
    call = Call(task, origin, run, store_of_task(task, outer.call.store if outer else None))
    call.channels, call.top_checkpoint_id = channels, upstream.top_checkpoint_id()
    if outer and not run:  # a pause reaches the caller only through the checkpoints that they share
        is_part = call.top_checkpoint_id == outer.call.top_checkpoint_id
        call.can_pause = is_part and bool(call.store) == bool(outer.call.store)
    call.can_pause &= not outer or outer.call.can_pause
    gate = _gates[id(task)] = Gate(call, outer)
    _listen(get_config().get("callbacks"), gate)
    return gate


def enclosing_gate() -> Gate | None:
    """That of the nearest tool call that this code runs inside."""
    running = upstream.running_task()
    inner_calls = running and upstream.handed_down(running[1], InnerCalls)
    return inner_calls.gate if inner_calls else None


def _gates_around() -> list[Gate]:
    return [*gate.further_out, gate] if (gate := enclosing_gate()) else []


def current_tenant() -> str | None:
    """That of the thread, or of the one whose tool has started this run on another."""
    runs = [current_run(), *(each.call.run for each in reversed(_gates_around()))]
    return next((run.store.tenant for run in runs if run and run.store.tenant), None)


def store_of_task(task: ExecutionInfo, outer: ThreadStore | None = None) -> ThreadStore | None:
    if run := current_run():
        return run.store
    if not (saver := upstream.running_saver()) or task.thread_id is None:
        return None
    ledger, agent = ledger_in(upstream.running_channels()), upstream.running_agent_name()
    if outer and outer.thread_id == str(task.thread_id):
        ledger, agent = outer.ledger or ledger, outer.agent
    return ThreadStore(ledger, saver, str(task.thread_id), agent or "LangGraph")


def ledger_in(*channels: Mapping[str, Any]) -> Any:
    """The one that an agent's `ApprovalMiddleware` was given, if any."""
    layers = (layer for each in channels for layer in upstream.layers_in(each).values())
    return next(filter(None, (getattr(layer, "_ledger", None) for layer in layers)), None)


def _listen(manager: object, gate: Gate) -> None:
    if isinstance(manager, BaseCallbackManager) and gate not in manager.handlers:
        manager.handlers = [gate, *manager.handlers]  # first, so that no tracer is left mid-span
