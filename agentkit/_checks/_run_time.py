"""What is checked while an agent runs: what each hook does, and parallel writes."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from functools import partial, wraps
from typing import Any, NoReturn, cast

from langchain.agents.middleware import AgentMiddleware, ExtendedModelResponse
from langgraph.channels import LastValue
from langgraph.errors import GraphInterrupt, InvalidUpdateError
from langgraph.types import Command

from agentkit import _upstream as upstream
from agentkit._calls.call import mark_model_calls
from agentkit._calls.gate import Gate, require_both_forms
from agentkit._errors import AgentConfigError, HookMistakeError
from agentkit._messages import message_in
from agentkit._model_calls import is_packs_hook
from agentkit._steps import Steps, arun, run
from agentkit._text import did_you_mean
from agentkit._upstream import HOOKS, NODE_HOOKS, Graph, Middleware, StandIn, defines, has_hook

_ABSENT = object()
# How each hook returns a state key.
_RETURNS = dict.fromkeys(NODE_HOOKS, "{%r: ...}") | {
    "wrap_model_call": "ExtendedModelResponse(response, Command(update={%r: ...}))",
    "wrap_tool_call": "Command(update={'messages': [result], %r: ...})",
}


def intercepted(middleware: Middleware, hooks: Collection[str], around: Any) -> dict[str, Any]:
    """Forms of `hooks` that run inside `around`, by method name. The middleware is not changed.

    `around` gets the hook's name and its state or request. Its one `yield` calls the hook. It
    yields a generator function of a request, which a wrap hook's handler runs inside in turn.
    """
    return {
        method: _intercept(middleware, hook, method != hook, around)
        for hook in hooks
        for method in (hook, f"a{hook}")
        if defines(middleware, method)
    }


def _intercept(middleware: Any, hook: str, is_async: bool, around: Any) -> Callable[..., Any]:
    drive: Any = arun if is_async else run
    form, other = (f"a{hook}", hook) if is_async else (hook, f"a{hook}")
    method = getattr(middleware, form)

    # LangGraph reads the signature, which `wraps` keeps, to choose the keyword arguments.
    @wraps(method)
    def call(subject: Any, *args: Any, **kwargs: Any) -> Any:
        def call_hook(around_handler: Any) -> Any:
            if hook in NODE_HOOKS:
                return method(subject, *args, **kwargs)
            require_both_forms(type(middleware).__mro__, form, other)
            return method(subject, lambda request: drive(around_handler(request), *args))

        return drive(around(hook, subject), call_hook)

    @wraps(method)
    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    return acall if is_async else call


def checked(stack: Sequence[Middleware], state_keys: Set[str]) -> list[Middleware]:
    """The list, with stand-ins that check each call of a hook."""
    # With no after_model hook, LangChain obeys a `jump_to` from wrap_model_call.
    model_can_jump = not any(has_hook(each, "after_model") for each in stack)
    return [_stand_in(each, state_keys, model_can_jump) for each in stack]


def _stand_in(middleware: Middleware, keys: Set[str], model_can_jump: bool) -> Middleware:
    # The pack's wrap hooks are tested instead, which spares each call the checks' cost.
    hooks = [h for h in HOOKS if has_hook(middleware, h) and not is_packs_hook(middleware, h)]
    if not hooks:
        return middleware
    new_call = partial(_CheckedCall, middleware, keys, model_can_jump)
    methods = intercepted(middleware, hooks, lambda hook, subject: new_call(hook, subject).run())
    shown_class: type = middleware.__class__
    for hook in hooks:
        if not defines(middleware, hook):
            methods[hook] = _lacking(middleware, hook, f"a{hook}", "invoke and stream")
        elif hook not in NODE_HOOKS and not defines(middleware, f"a{hook}"):
            methods[f"a{hook}"] = _lacking(middleware, f"a{hook}", hook, "ainvoke and astream")
    if absent := [hook for hook in hooks if hook in NODE_HOOKS and not defines(middleware, hook)]:
        # LangChain calls a node hook only if the class has it.
        members = {m: getattr(shown_class, m) for hook in HOOKS for m in (hook, f"a{hook}")}
        members |= {hook: methods[hook] for hook in absent}
        shown_class = type(shown_class.__name__, (AgentMiddleware,), members)
    return cast("Middleware", StandIn(middleware, methods, shown_class))


def _lacking(middleware: Middleware, wanted: str, present: str, calls: str) -> Callable[..., Any]:
    def fail(*args: Any, **kwargs: Any) -> NoReturn:
        raise HookMistakeError(
            f"{middleware.name} defines {present} but not {wanted}, which {calls} need. Define "
            "both, or write the hook once with create_middleware()."
        )

    # LangGraph reads the sync form's signature to call either.
    fail.__signature__ = inspect.signature(getattr(middleware, present))  # type: ignore[attr-defined]
    return fail


class _CheckedCall:
    def __init__(
        self, middleware: Middleware, keys: Set[str], model_can_jump: bool, hook: str, subject: Any
    ) -> None:
        self._middleware, self._hook, self._subject = middleware, hook, subject
        self._state_keys, self._model_can_jump = keys, model_can_jump
        self._state: Mapping[str, Any] = subject if hook in NODE_HOOKS else subject.state
        self._before = dict(self._state)
        # Of the handler's result, as it was before the hook could edit it.
        self._inner_keys: set[str] = set()
        self._owes_message = True
        self._escaping: Exception | None = None

    def _around_handler(self, request: Any) -> Steps[Any]:
        if self._escaping:  # a retry would run the tool again, and to no avail
            raise self._escaping
        assigned = self._assigned()
        self._mark(aside=False)
        try:
            inner = yield request
        except (GraphInterrupt, HookMistakeError) as error:
            self._escaping = error
            raise
        finally:
            self._mark(aside=True)
            # What the tool did to the state is not this hook's doing.
            for key in self._assigned() - assigned:
                self._before[key] = self._state.get(key, _ABSENT)
        self._inner_keys = set(update_in(inner))
        if self._hook == "wrap_tool_call":
            self._owes_message = message_in(inner, self._subject.tool_call["id"]) is not None
        return inner

    def run(self) -> Steps[Any]:
        self._mark(aside=True)
        try:
            result = yield self._around_handler
        except Exception as error:
            if not isinstance(error, GraphInterrupt):
                self._check_nothing_was_swallowed()
            raise
        finally:
            self._mark(aside=False)
        self._check_nothing_was_swallowed()
        update = update_in(result)
        self._check_keys(update)
        self._check_jump(update.get("jump_to"))
        if self._hook == "wrap_tool_call":
            self._check_message(result)
        return result

    def _mark(self, *, aside: bool) -> None:
        if self._hook == "wrap_model_call":
            mark_model_calls(aside=aside)

    def _assigned(self) -> set[str]:
        now, before = self._state, self._before
        keys = now.keys() | before.keys()
        return {key for key in keys if now.get(key, _ABSENT) is not before.get(key, _ABSENT)}

    def _check_nothing_was_swallowed(self) -> None:
        if isinstance(self._escaping, GraphInterrupt):
            # A call that is cancelled or refused has no more questions to ask.
            if self._hook == "wrap_tool_call" and Gate.of(self._subject).call.is_over:
                return
            self._fail(
                "swallowed a pause, so its question would never be asked. Put `except "
                "GraphBubbleUp: raise` (from langgraph.errors) before `except Exception`."
            )
        if self._escaping:
            raise self._escaping

    def _check_keys(self, update: Mapping[str, Any]) -> None:
        known = self._state_keys
        for key in sorted(self._assigned() - update.keys()):
            declare = "" if key in known else ", and declare the key in its state_schema"
            self._fail(
                f"assigned state[{key!r}] in place, which LangGraph does not keep. Return "
                f"{_RETURNS[self._hook] % key} instead{declare}."
            )
        # A key that the tool wrote is not this hook's doing either.
        for key in sorted(update.keys() - known - self._inner_keys, key=str):
            self._fail(
                f"returned the key {key!r}, which no state schema declares, so it would be lost."
                f"{did_you_mean(key, known)} Declare it in a subclass of AgentState, and set that "
                "as the middleware's state_schema."
            )

    def _check_jump(self, target: object) -> None:
        if not target or target in upstream.jump_targets(self._middleware, self._hook):
            return
        if self._hook in NODE_HOOKS:
            if target not in ("model", "tools", "end"):
                self._fail(f"returned jump_to={target!r}. Use 'model', 'tools' or 'end'.")
            self._fail(
                f"returned jump_to={target!r} without declaring it, so it may be ignored. Add "
                f"can_jump_to=[{target!r}] to its decorator, to @hook_config or to "
                "create_middleware()."
            )
        obeyed = self._hook == "wrap_model_call" and self._model_can_jump
        if not obeyed and "jump_to" not in self._inner_keys:
            self._fail(
                f"returned jump_to={target!r}, which would be ignored. Jump from before_model or "
                "after_model, with can_jump_to."
            )

    def _check_message(self, result: Any) -> None:
        call_id = self._subject.tool_call["id"]
        leaves_the_graph = getattr(result, "graph", None)
        if self._owes_message and not leaves_the_graph and not message_in(result, call_id):
            self._fail(
                f"returned no ToolMessage for the call to {self._subject.tool_call['name']!r}, so "
                "the model would never get a result. Return the handler's result, or carry it "
                'along: Command(update={"messages": [result], ...}).'
            )

    def _fail(self, problem: str) -> NoReturn:
        raise HookMistakeError(f"{self._middleware.name}.{self._hook} {problem}")


def update_in(result: Any) -> Mapping[str, Any]:
    if isinstance(result, ExtendedModelResponse):
        result = result.command
    if isinstance(result, Command):
        result = None if result.graph else result.update
    if isinstance(result, list | tuple):
        parts = (dict([p]) if isinstance(p, tuple) else update_in(p) for p in result)
        return {key: value for part in parts for key, value in part.items()}
    return result if isinstance(result, dict) else {}


class ParallelWriteError(AgentConfigError, InvalidUpdateError):
    """Still LangGraph's error, for code that catches that."""


def explain_parallel_writes(agent: Graph, schemas: Mapping[str, str]) -> None:
    """`schemas` says where each state key is declared."""

    class ExplainedLastValue(LastValue[Any]):
        def update(self, values: Sequence[Any]) -> bool:
            if len(values) > 1:
                raise ParallelWriteError(
                    f"{len(values)} parallel tool calls wrote state key {self.key!r}, which has no "
                    f"reducer to merge them. In {schemas[self.key]}, declare it as "
                    f"{self.key}: {_suggestion(values[0])}. The writes are kept: with the "
                    "reducer in place the thread goes on."
                )
            return super().update(values)

    for key in schemas:
        if type(channel := agent.channels.get(key)) is LastValue:
            agent.channels[key] = ExplainedLastValue(channel.typ, key)


def _suggestion(value: object) -> str:
    kind = type(value).__name__
    if isinstance(value, dict | set):
        return f"Annotated[{kind}, operator.or_]"
    if isinstance(value, list | int | float) and not isinstance(value, bool):
        return f"Annotated[{kind}, operator.add], and write only what each call adds"
    return f"Annotated[{kind}, lambda old, new: new]"
