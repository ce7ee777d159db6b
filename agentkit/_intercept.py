"""Run code around a middleware's hooks without touching the middleware."""

from collections.abc import Callable, Collection
from functools import wraps
from typing import Any, Protocol

from agentkit._steps import Steps, arun, run
from agentkit._upstream import Middleware, defines

NODE_HOOKS = ("before_agent", "before_model", "after_model", "after_agent")
WRAP_HOOKS = ("wrap_model_call", "wrap_tool_call")
HOOKS = (*NODE_HOOKS, *WRAP_HOOKS)


class HookCall(Protocol):
    """One call of a hook. In each generator, the one `yield` makes the real call."""

    def around_hook(self) -> Steps[Any]: ...

    def around_handler(self, request: Any) -> Steps[Any]: ...


def intercepted(
    middleware: Middleware, hooks: Collection[str], begin: Callable[[str, Any], HookCall]
) -> dict[str, Any]:
    """Wrapped forms of `hooks`, by method name. `begin` gets the hook and its state or request."""
    return {
        method: _intercept(getattr(middleware, method), hook, method != hook, begin)
        for hook in hooks
        for method in (hook, f"a{hook}")
        if defines(middleware, method)
    }


def _intercept(
    method: Any, hook: str, is_async: bool, begin: Callable[[str, Any], HookCall]
) -> Callable[..., Any]:
    drive: Any = arun if is_async else run

    # LangGraph reads the signature, which `wraps` keeps, to choose the keyword arguments.
    @wraps(method)
    def call(subject: Any, *args: Any, **kwargs: Any) -> Any:
        hook_call = begin(hook, subject)
        if hook in WRAP_HOOKS:
            (handler,) = args
            args = (lambda request: drive(hook_call.around_handler(request), handler),)
        return drive(hook_call.around_hook(), lambda _: method(subject, *args, **kwargs))

    @wraps(method)
    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    return acall if is_async else call
