"""Reuse the results of tools that only read."""

import hashlib
import json
import math
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.cache.base import BaseCache, FullKey
from langgraph.cache.memory import InMemoryCache
from langgraph.errors import GraphInterrupt

from .._calls.arguments import Parameters
from .._calls.gate import Gate, WrapsToolCalls
from .._errors import logger
from .._messages import message_in
from .._options import caller_id, read_tool_names, require, require_function, seconds
from .._steps import Steps, blocking
from .._text import plain
from .client_tool import browser_tool

_SECONDS_TO_REMEMBER_A_PAUSE = 30 * 24 * 3600


class ToolCacheMiddleware(WrapsToolCalls):
    """Answers a repeated call to one of the named backend tools with its earlier result.

    A hit takes the place of the tool alone, so all other middleware still judges the call,
    wherever it is in the list.

    Args:
        *tool_names: Tools or their names.
        ttl: How long a result is kept: a `timedelta` or seconds, rounded up to whole ones.
        scope: Who shares results: one `"thread"`, `"everyone"`, or the callers for whose context
            a function returns the same id.
        cache: Any LangGraph cache. The default is in memory.

    Example:
        ```python
        ToolCacheMiddleware("get_weather", ttl=600, scope=lambda context: context.user)
        ```
    """

    def __init__(
        self,
        *tool_names: str | BaseTool,
        ttl: float | timedelta = 300,
        scope: Literal["thread", "everyone"] | Callable[[Any], object] = "thread",
        cache: BaseCache[Any] | None = None,
    ) -> None:
        self._tool_names = read_tool_names(tool_names, "ToolCacheMiddleware's arguments")
        ttl = seconds(ttl, "ToolCacheMiddleware's ttl")
        require(0 < ttl < 10**10, "ToolCacheMiddleware's ttl", "above zero and finite")
        if scope not in ("thread", "everyone"):
            option = "Unless it is 'thread' or 'everyone', ToolCacheMiddleware's scope"
            require_function(scope, option, "context")
        example = "a LangGraph cache, such as langgraph.cache.sqlite.SqliteCache(path='cache.db')"
        require(isinstance(cache, BaseCache | None), "ToolCacheMiddleware's cache", example)
        self._ttl, self._scope = math.ceil(ttl), scope
        self._cache: BaseCache[Any] = InMemoryCache() if cache is None else cache

    def _around_tool(self, request: ToolCallRequest) -> Steps[Any]:
        tool, gate = request.tool, Gate.of(request)
        if tool is None or tool.name not in self._tool_names or browser_tool(request):
            return (yield request)
        call = gate.call
        may_hit = not (call.is_over or call.started_earlier)
        if not may_hit or (owner := (yield blocking(self._owner, request))) is None:
            return (yield request)
        args = call.read(Parameters(tool), request.tool_call["args"])[0].shown
        key, paused = _key(tool, owner, args), (("agentkit_paused",), call.task.task_id)
        found = yield from _unless_broken(self._cache.get, [key, paused])
        if paused in found:  # its result will depend on someone's answer
            return (yield request)
        if key in found:
            hit = ToolMessage(**found[key], tool_call_id=request.tool_call["id"], name=tool.name)
            # Middleware further in may yet change the arguments.
            call.cached = lambda final: hit if final.shown == args else None
        try:
            result = yield from gate.through(request)
        except GraphInterrupt:
            if call.has_run:
                yield from self._store(paused, True, _SECONDS_TO_REMEMBER_A_PAUSE)
            raise
        output, ending = call.output, message_in(result, call.proposed["id"])
        if output and ending and output.status == ending.status == "success":
            stored = {"content": output.content, "artifact": output.artifact}
            yield from self._store(_key(tool, owner, call.executed_args), stored, self._ttl)
        return result

    def _owner(self, request: ToolCallRequest) -> list[str] | None:
        if callable(self._scope):
            return ["id", caller_id(self._scope, request.runtime.context, f"{self.name}'s scope")]
        if self._scope == "everyone":
            return []
        thread_id = request.runtime.config.get("configurable", {}).get("thread_id")
        return None if thread_id is None else ["thread", str(thread_id)]

    def _store(self, key: FullKey, value: Any, ttl: int) -> Steps[None]:
        yield from _unless_broken(self._cache.set, {key: (value, ttl)})


def _key(tool: BaseTool, owner: list[str], args: Any) -> FullKey:
    text = json.dumps([owner, plain(args)], sort_keys=True)
    return ("agentkit_tool", tool.name), hashlib.sha256(text.encode()).hexdigest()


def _unless_broken(method: Callable[[Any], Any], given: Any) -> Steps[Any]:
    # The sync methods, on a thread: LangGraph's Redis cache blocks in its async ones.
    try:
        return (yield blocking(method, given))
    except Exception as error:
        logger.warning("The tool cache failed with %s; going on without.", type(error).__name__)
        return {}
