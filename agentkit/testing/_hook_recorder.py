"""Record the order in which hooks run."""

from dataclasses import dataclass
from typing import Any, cast

from agentkit import create_middleware
from agentkit._intercept import HOOKS, NODE_HOOKS, WRAP_HOOKS, intercepted
from agentkit._steps import Steps, pass_on
from agentkit._upstream import Middleware, StandIn


class HookRecorder:
    """Notes each hook as it runs, in memory, for `assert_hook_order`.

    Attributes:
        events: Such as `"A.before_model"`; a wrap hook gives two, ending `:enter` and `:exit`.

    Example:
        ```python
        recorder = HookRecorder()
        agent = create_agent(model, middleware=[recorder.watch(mine), recorder.probe("inner")])
        ```
    """

    def __init__(self) -> None:
        self.events: list[str] = []

    def watch(self, middleware: Middleware) -> Middleware:
        """A stand-in for `middleware` that records its hooks. The original is not changed."""
        methods = intercepted(
            middleware, HOOKS, lambda hook, _: _RecordedCall(self.events, middleware.name, hook)
        )
        return cast("Middleware", StandIn(middleware, methods, middleware.__class__))

    def probe(self, name: str) -> Middleware:
        """A middleware with all six hooks, which does nothing but record them under `name`."""
        hooks: dict[str, Any] = dict.fromkeys(NODE_HOOKS, lambda state, runtime: None)
        hooks |= dict.fromkeys(WRAP_HOOKS, pass_on)
        return self.watch(create_middleware(name, **hooks))


@dataclass(frozen=True)
class _RecordedCall:
    events: list[str]
    name: str
    hook: str

    def around_hook(self) -> Steps[Any]:
        event, wraps = f"{self.name}.{self.hook}", self.hook in WRAP_HOOKS
        self.events.append(f"{event}:enter" if wraps else event)
        try:
            return (yield)
        finally:
            if wraps:
                self.events.append(f"{event}:exit")

    def around_handler(self, request: Any) -> Steps[Any]:
        return pass_on(request)
