"""Run code around a middleware's hooks without touching the middleware."""

from collections.abc import Callable, Collection
from functools import wraps
from typing import Any, Protocol, TypeAlias, cast

from langchain.agents.middleware import AgentMiddleware

from agentkit.middlewares._steps import Steps, arun, run

Middleware: TypeAlias = AgentMiddleware[Any, Any, Any]

NODE_HOOKS = ("before_agent", "before_model", "after_model", "after_agent")
WRAP_HOOKS = ("wrap_model_call", "wrap_tool_call")
HOOKS = (*NODE_HOOKS, *WRAP_HOOKS)


class HookCall(Protocol):
    """One call of a hook. In each generator, the one `yield` makes the real call."""

    def around_hook(self) -> Steps[Any]: ...

    def around_handler(self, request: Any) -> Steps[Any]: ...


def defines(middleware: Middleware, method: str) -> bool:
    """As LangChain decides it: on the class."""
    return getattr(middleware.__class__, method) is not getattr(AgentMiddleware, method)


def has_hook(middleware: Middleware, hook: str) -> bool:
    return defines(middleware, hook) or defines(middleware, f"a{hook}")


def jump_targets(middleware: Middleware, hook: str) -> Collection[str]:
    forms = (getattr(middleware.__class__, method) for method in (hook, f"a{hook}"))
    return next((form.__can_jump_to__ for form in forms if hasattr(form, "__can_jump_to__")), ())


class StandIn:
    """Passes for a middleware in every way, but for the methods that it is given."""

    def __init__(self, middleware: Middleware, methods: dict[str, Any], shown_class: type) -> None:
        vars(self).update(methods, _stand_in=(middleware, shown_class))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return cast("type", self._stand_in[1])

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_stand_in"][0], name)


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
