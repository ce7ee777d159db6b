"""Reuse the results of tools that only read."""

import hashlib
import json
import math
import re
import sched
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from enum import Enum
from typing import Any, Literal

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.cache.base import BaseCache, FullKey
from langgraph.cache.memory import InMemoryCache
from langgraph.errors import GraphInterrupt

from .._calls.arguments import Parameters
from .._calls.gate import Gate, WrapsToolCalls, current_tenant
from .._errors import logger
from .._messages import message_in
from .._options import caller_id, read_tool_names, require, require_function, seconds
from .._steps import Steps, blocking
from .._text import plain
from .._upstream import injected_parameters
from .client_tool import browser_tool

_SECONDS_TO_REMEMBER_A_PAUSE = 30 * 24 * 3600
# What changes as a thread runs, and says nothing of who is calling.
_RUNNING_CONFIG = ("__pregel_", "__agentkit_", "checkpoint_", "lc_tool_call_id", "run_id")
_RUNNING_STATE = re.compile(
    r"messages|jump_to|remaining_steps|audit(_round|_tracked)?|hook_(count|trace)|last_hook"
    r"|token_run_\w+|(run|thread)_(tokens|(model|tool)_call_count)|hitl_edited_tool_calls"
)


class ToolCacheMiddleware(WrapsToolCalls):
    """Answers a repeated call to one of the named backend tools with its earlier result.

    A hit takes the place of the tool alone, so all other middleware still judges the call,
    wherever it is in the list.

    Args:
        *tool_names: Tools or their names.
        ttl: How long a result is kept: a `timedelta` or seconds, rounded up to whole ones.
        scope: Who shares results: one caller in one `"thread"`, `"everyone"`, or the callers for
            whose context a function returns the same id.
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
        self._expiries = sched.scheduler(time.time)

    def _around_tool(self, request: ToolCallRequest) -> Steps[Any]:
        tool, gate = request.tool, Gate.of(request)
        if tool is None or tool.name not in self._tool_names or browser_tool(request):
            return (yield request)
        call = gate.call
        yield blocking(self._expiries.run, blocking=False)
        may_hit = not (call.is_over or call.started_earlier)
        if not may_hit or (owner := (yield blocking(self._caller, request, tool))) is None:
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

    def _caller(self, request: ToolCallRequest, tool: BaseTool) -> list[str] | None:
        """Calls share results only if this is the same. `None` shares with nobody."""
        tenant = ["tenant", name] if (name := current_tenant()) else []
        if callable(self._scope):
            caller = caller_id(self._scope, request.runtime.context, f"{self.name}'s scope")
            return [*tenant, "id", caller]
        if self._scope == "everyone":
            return tenant
        try:
            known = _known_of_the_caller(request, tool)
            dump = BaseCache.serde.dumps_typed(_in_full(known))[1]
            return known and [*tenant, "thread", dump.hex()]
        except (TypeError, RecursionError):
            logger.warning("%s cannot compare this run's context. Give it a scope.", self.name)
            return None

    def _store(self, key: FullKey, value: Any, ttl: int) -> Steps[None]:
        yield from _unless_broken(self._cache.set, {key: (value, ttl)})
        if isinstance(self._cache, InMemoryCache):  # it frees a value only when asked for it
            self._expiries.enter(ttl, 0, self._cache.get, ([key],))


def _known_of_the_caller(request: ToolCallRequest, tool: BaseTool) -> Any:
    """All by which a tool could tell one caller from another, or `None` if that is not known."""
    runtime, call = request.runtime, Gate.of(request).call
    is_given_more = injected_parameters(tool)
    if call.task.thread_id is None or (is_given_more and runtime.store is not None):
        return None
    config = {k: v for k, v in runtime.config["metadata"].items() if not k.startswith("langgraph_")}
    config |= runtime.config["configurable"]
    state = request.state if is_given_more else {}
    return [
        request.state["messages"][0].id,  # a thread's id may be used again
        call.store and call.store.user,
        runtime.context,
        {key: config[key] for key in sorted(config) if not key.startswith(_RUNNING_CONFIG)},
        {key: value for key, value in state.items() if not _RUNNING_STATE.fullmatch(key)},
    ]


def _in_full(value: Any) -> Any:
    """Each object with all its attributes, as a dump leaves out private and excluded ones."""
    attributes = None if isinstance(value, Enum) else object.__getstate__(value)
    if isinstance(value, dict | list | tuple | set | frozenset | deque):
        value = list(map(_in_full, value.items() if isinstance(value, dict) else value))
    return [value, attributes and _in_full(attributes)]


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
