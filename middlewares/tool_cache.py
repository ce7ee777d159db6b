"""Reuse the results of tools that only read."""

import hashlib
import json
import logging
import math
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, Literal

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.cache.base import BaseCache, FullKey
from langgraph.cache.memory import InMemoryCache
from langgraph.errors import GraphInterrupt

from ._call_record import CallRecord
from ._messages import message_in
from ._options import caller_id, is_plain_function, read_tool_names, require, seconds
from ._stand_in_tool import StandInTool
from ._steps import Steps, ToolResult, Wait, WrapsToolCalls, pass_on
from ._text import plain
from .client_tool import client_definition

logger = logging.getLogger("agentkit")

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
        require(
            scope in ("thread", "everyone") or is_plain_function(scope, takes=1),
            "ToolCacheMiddleware's scope",
            "'thread', 'everyone' or a function of the context, not an async one",
        )
        require(
            isinstance(cache, BaseCache | None),
            "ToolCacheMiddleware's cache",
            "a LangGraph cache, such as langgraph.cache.sqlite.SqliteCache(path='cache.db')",
        )
        self._ttl, self._scope = math.ceil(ttl), scope
        self._cache: BaseCache[Any] = InMemoryCache() if cache is None else cache

    def _around_tool(self, request: ToolCallRequest) -> Steps[ToolResult]:
        tool = request.tool
        if tool is None or tool.name not in self._tool_names or client_definition(request):
            return pass_on(request)
        record = CallRecord.of(request)
        if record.closing or record.has_started:
            return pass_on(request)
        return self._cached(request, tool, record)

    def _cached(self, request: ToolCallRequest, tool: BaseTool, record: CallRecord) -> Steps[Any]:
        if (owner := (yield Wait(partial(self._owner, request)))) is None:
            return (yield request)
        args = request.tool_call["args"]
        key, paused = _key(tool, owner, args), (("agentkit_paused",), record.execution.task_id)
        found = yield from _unless_broken(partial(self._cache.get, [key, paused]))
        if paused in found:  # its result will depend on someone's answer
            return (yield request)
        if key in found:
            record.cache_has_it = True
            answer = partial(_hit, record, args, tool, found[key])
            request = request.override(tool=StandInTool.of(tool, answer))
        try:
            result = yield request
        except GraphInterrupt:
            if record.executed_args is not None:
                yield from self._store(paused, True, _SECONDS_TO_REMEMBER_A_PAUSE)
            raise
        output, ending = record.output, message_in(result, record.call["id"])
        if output and ending and output.status == ending.status == "success":
            stored = {"content": output.content, "artifact": output.artifact}
            yield from self._store(_key(tool, owner, record.executed_args), stored, self._ttl)
        return result

    def _owner(self, request: ToolCallRequest) -> list[str] | None:
        if callable(self._scope):
            return ["id", caller_id(self._scope, request.runtime.context, f"{self.name}'s scope")]
        if self._scope == "everyone":
            return []
        thread_id = request.runtime.config.get("configurable", {}).get("thread_id")
        return None if thread_id is None else ["thread", str(thread_id)]

    def _store(self, key: FullKey, value: Any, ttl: int) -> Steps[None]:
        yield from _unless_broken(partial(self._cache.set, {key: (value, ttl)}))


def _key(tool: BaseTool, owner: list[str], args: Any) -> FullKey:
    text = json.dumps([owner, plain(args)], sort_keys=True)
    return ("agentkit_tool", tool.name), hashlib.sha256(text.encode()).hexdigest()


def _unless_broken(use_cache: Callable[[], Any]) -> Steps[Any]:
    # The sync methods, on a thread: LangGraph's Redis cache blocks in its async ones.
    try:
        return (yield Wait(use_cache))
    except Exception as error:
        logger.warning("The tool cache failed with %s; going on without.", type(error).__name__)
        return {}


def _hit(
    record: CallRecord, args: dict[str, Any], tool: BaseTool, stored: dict[str, Any], call: Any
) -> ToolMessage | None:
    """The stored result, unless middleware further in has changed the arguments."""
    if not isinstance(call, dict) or call.get("type") != "tool_call":
        return None
    # By now LangGraph has added the injected arguments, which a Pydantic schema leaves out.
    shown: Any = getattr(tool.tool_call_schema, "model_fields", call["args"])
    if {key: value for key, value in call["args"].items() if key in args or key in shown} != args:
        return None
    record.vet(tool.name, args)
    record.status = "cached"
    return record.sign(ToolMessage(**stored, tool_call_id=call["id"], name=tool.name))
