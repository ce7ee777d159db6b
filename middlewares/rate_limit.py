"""Calls per period, for each caller, in a moving window that the `limits` library keeps."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any, Literal

from langchain.agents.middleware import ModelRequest, ModelResponse, ToolCallRequest
from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt

from .. import _options as options
from .. import _upstream as upstream
from .._calls.call import current_language
from .._calls.current_call import current_call
from .._calls.gate import WrapsToolCalls, current_tenant
from .._errors import AgentConfigError, AgentKitError, missing_extra
from .._messages import ToolResult, has_acted
from .._model_calls import ModelSteps, WrapsModelCalls, refuse_model_call
from .._options import Placement, Placements, read_tool_names, require, seconds
from .._steps import Steps, blocking, either, pass_on
from .._text import say
from .audit import REFUSES_MODEL_CALLS, AuditMiddleware

_SECONDS_TO_KEEP_A_TURN = 30 * 24 * 3600
_SECONDS_TO_WAIT = 10
_SHORTEST_DELAY = 0.01
_REDIS: dict[str, Any] = {"socket_timeout": 10, "socket_connect_timeout": 10}
_ON_TOOLS = Placement(
    after=AuditMiddleware,
    because="calls that {self} answers are recorded late, and some only as unknown",
)


class RateLimitMiddleware(WrapsModelCalls, WrapsToolCalls):
    """Limits model calls or tool calls in a moving window. A resumed call counts once.

    A refused tool call gives the model an error. A refused model call ends the run with a message.

    Args:
        limit: Such as `"10/minute"` or `"100 per 2 hours"`.
        calls: What is counted: `"model"`, all `"tools"`, or a list of tools or their names.
        key: A function from the context to the caller's id. Without it, all share one count.
        max_wait: How long a call may wait for its turn: a `timedelta` or seconds.
        storage: A `redis://` URL shares the counts among workers (extra: `redis`).
        name: Keeps this limit's counts apart from those of an equal one.

    Example:
        ```python
        RateLimitMiddleware("20/minute", key=lambda context: context.user, max_wait=5)
        ```
    """

    def __init__(
        self,
        limit: str,
        *,
        calls: Literal["model", "tools"] | Sequence[str | BaseTool] = "model",
        key: Callable[[Any], object] | None = None,
        max_wait: float | timedelta = 0,
        storage: str = "memory://",
        name: str | None = None,
    ) -> None:
        import limits  # slow to import

        option = "RateLimitMiddleware's calls"
        is_list = isinstance(calls, list | tuple)
        require(is_list or calls in ("model", "tools"), option, "'model', 'tools' or a list")
        if key is not None:
            options.require_function(key, "RateLimitMiddleware's key", "context")
        self._tool_names = read_tool_names(calls, option) if is_list else frozenset()
        self._counts_model = calls == "model"
        if not self._counts_model:
            self._govern_sub_agents()
        self._key, self._max_wait = key, seconds(max_wait, "RateLimitMiddleware's max_wait")
        try:
            (self._limit,) = limits.parse_many(limit)
        except ValueError:
            raise AgentConfigError(
                f"RateLimitMiddleware cannot read the limit {limit!r}. Give one such as "
                "'10/minute' or '100 per 2 hours'; for several, list several middleware."
            ) from None
        require(self._limit.amount > 0, "RateLimitMiddleware's limit", "at least one call")
        self._storage = _open(storage)
        self._window = limits.strategies.MovingWindowRateLimiter(self._storage)
        require(isinstance(name, str | None), "RateLimitMiddleware's name", "text")
        counted, each = ", ".join(sorted(self._tool_names)) or calls, " for each key" if key else ""
        self._name = name or f"{type(self).__name__}[{counted} {self._limit}{each}]"

    @property
    def name(self) -> str:
        return self._name

    @cached_property
    def placement(self) -> Placements:
        """After the audit; for a limit on the model, that is required."""
        return (REFUSES_MODEL_CALLS if self._counts_model else _ON_TOOLS,)

    def _named_tools(self) -> Collection[str]:
        return self._tool_names

    def _around_model(self, request: ModelRequest[Any]) -> ModelSteps:
        if self._counts_model:
            return self._limited(request, partial(self._end_the_run, request))
        return pass_on(request)

    def _around_tool(self, request: ToolCallRequest) -> Steps[ToolResult]:
        options.refuse_misspelt_rule(self.name, self._tool_names, request)
        named = not self._tool_names or request.tool_call["name"] in self._tool_names
        call = current_call()
        if self._counts_model or not named or call.resumed or call.cached:
            return pass_on(request)
        return self._limited(request, self._stop_the_call)

    def _limited(self, request: Any, refusal: Callable[[int], Any]) -> Steps[Any]:
        task = f"agentkit/{self.name}/{request.runtime.execution_info.task_id}"
        deadline = time.monotonic() + self._max_wait
        while delay := (yield from _on_storage(self._take_turn, task, request.runtime.context)):
            if time.monotonic() + delay > deadline:
                return refusal(math.ceil(delay))
            yield either(time.sleep, asyncio.sleep, delay)
        try:
            return (yield request)
        except GraphInterrupt:
            # A paused call comes back uncounted.
            yield from _on_storage(self._storage.incr, task, _SECONDS_TO_KEEP_A_TURN)
            raise

    def _take_turn(self, task: str, context: Any) -> float:
        """Count a call and return 0, or else the seconds until there may be room for it."""
        caller = options.caller_id(self._key, context, f"{self.name}'s key") if self._key else ""
        tenant = self._key and current_tenant()
        space = f"agentkit{tenant!r}" if tenant else "agentkit"
        count = self._limit, space, f"{self.name}/{caller}"
        if self._storage.get(task):
            self._storage.clear(task)
            return 0
        if self._window.hit(*count):
            return 0
        opens = self._window.get_window_stats(*count).reset_time
        return max(opens - time.time(), 0) + _SHORTEST_DELAY

    def _reason(self, language: str | None) -> str:
        limit, unit = self._limit, say(f"unit.{self._limit.GRANULARITY.name}", language)
        return say("guard.rate", language, amount=limit.amount, count=limit.multiples, unit=unit)

    def _stop_the_call(self, wait: int) -> ToolResult:
        reason = self._reason("en")  # for the model
        current_call().postpone(f"It waits {wait} s, as {reason}.", wait)
        return current_call().refuse(say("guard.rate_refused", "en", reason=reason, wait=wait))

    def _end_the_run(self, request: ModelRequest[Any], wait: int) -> ModelResponse[Any]:
        key = "guard.rate_stopped" if has_acted(request.state["messages"]) else "guard.rate_refused"
        language = current_language()
        text = say(key, language, reason=self._reason(language), wait=wait)
        return refuse_model_call(request, text)


def _on_storage(work: Callable[..., Any], *args: Any) -> Steps[Any]:
    from limits.errors import StorageError

    try:
        return (yield blocking(work, *args))
    except StorageError as error:
        if upstream.running_node() == upstream.TOOLS_NODE:
            current_call().postpone("The rate limit's storage has failed.", _SECONDS_TO_WAIT)
        raise AgentKitError(
            f"The rate limit's storage failed: {error.storage_error} No call passes until it works."
        ) from error


def _open(url: str) -> Any:
    from limits.errors import ConfigurationError
    from limits.storage import storage_from_string

    # No error here repeats the URL, which may hold a password.
    expected = "RateLimitMiddleware's storage must be memory:// or a URL such as redis://host:6379."
    if not isinstance(url, str) or not url.startswith(("memory://", "redis")):
        raise AgentConfigError(expected)
    on_redis = url.startswith("redis")
    if on_redis and not find_spec("redis"):
        raise missing_extra("A rate limit on Redis", "redis")
    try:
        return storage_from_string(url, wrap_exceptions=True, **(_REDIS if on_redis else {}))
    except (ConfigurationError, ValueError):
        raise AgentConfigError(expected) from None
