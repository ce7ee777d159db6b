"""Which tools a caller has."""

import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

from langchain.agents.middleware import ModelCallResult, ModelRequest, ToolCallRequest
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from pydantic import BaseModel, create_model

from ._call_record import CallRecord, Denied
from ._offered_tools import offering_only, permitted
from ._options import is_plain_function, require
from ._steps import Steps, ToolResult, Wait, WrapsModelCalls, WrapsToolCalls

logger = logging.getLogger("agentkit")

_NOT_THIS_TOOL = "This call was denied: the caller may not use this tool."
_NOT_THESE_ARGUMENTS = "This call was denied: the caller may not use these arguments."


class ToolPolicyMiddleware(WrapsModelCalls, WrapsToolCalls):
    """Hides from the model the tools that a caller may not use, and denies calls to them.

    A rule that raises denies. Async runs call the rules on a thread.

    Args:
        allow: `allow(tool_name, context)` says whether the caller has the tool.
        allow_args: `allow_args(tool_name, args, context)` judges a call as its tool is about to
            start, so after any edit, and with the tool's defaults and types applied.

    Example:
        ```python
        ToolPolicyMiddleware(
            lambda name, context: name != "pay" or context.role == "finance",
            allow_args=lambda name, args, context: name != "pay" or args["amount"] <= 500,
        )
        ```
    """

    def __init__(
        self,
        allow: Callable[[str, Any], bool],
        *,
        allow_args: Callable[[str, dict[str, Any], Any], bool] | None = None,
    ) -> None:
        require(
            is_plain_function(allow, takes=2),
            "ToolPolicyMiddleware's allow",
            "a function of (tool_name, context), not an async one",
        )
        require(
            allow_args is None or is_plain_function(allow_args, takes=3),
            "ToolPolicyMiddleware's allow_args",
            "a function of (tool_name, args, context), not an async one",
        )
        self._allow, self._allow_args = allow, allow_args

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelCallResult[Any]]:
        with offering_only(lambda name: _holds(self._allow, name, request.runtime.context)):
            tools = yield from permitted(request.tools)
            response: ModelCallResult[Any] = yield request.override(tools=tools)
        return response

    def _around_tool(self, request: ToolCallRequest) -> Steps[ToolResult]:
        record, name = CallRecord.of(request), request.tool_call["name"]
        has_tool = partial(_holds, self._allow, name, request.runtime.context)
        # A resumed call goes on to meet its answer or its recorded result. The veto still holds.
        if not record.admitted_before and not (yield Wait(has_tool)):
            return record.refuse("denied", _NOT_THIS_TOOL)
        record.add_veto(partial(self._veto, request))
        try:
            result: ToolResult = yield request
        except Denied as denial:
            return record.refuse("denied", str(denial))
        unknown = f"Error: {name} is not a valid tool"
        if not request.tool and isinstance(result, ToolMessage) and result.text.startswith(unknown):
            result.content = f"{unknown}."  # LangGraph goes on to list every tool, hidden or not
        return result

    def _veto(self, request: ToolCallRequest, name: str, args: dict[str, Any]) -> None:
        context = request.runtime.context
        if not _holds(self._allow, name, context):
            raise Denied(_NOT_THIS_TOOL)
        if self._allow_args is None:
            return
        tools = (request.tool, *request.runtime.tools)
        tool = next((tool for tool in tools if tool and tool.name == name), None)
        if not _holds(self._allow_args, name, _as_the_tool_reads(args, tool), context):
            raise Denied(_NOT_THESE_ARGUMENTS)


def _holds(rule: Callable[..., object], name: str, *rest: Any) -> bool:
    try:
        verdict = rule(name, *rest)
        if inspect.isawaitable(verdict):  # which would count as true
            raise TypeError
        return bool(verdict)
    except Exception as error:
        logger.warning("A tool policy rule raised %s for %r; denied.", type(error).__name__, name)
        return False


def _as_the_tool_reads(args: dict[str, Any], tool: BaseTool | None) -> dict[str, Any]:
    full: Any = tool and tool.args_schema
    shown = tool and tool.tool_call_schema
    if isinstance(shown, type) and issubclass(shown, BaseModel):
        # Only the full schema has the tool's validators, but one may need an injected argument.
        for schema in (_without_injected(full, shown), shown):
            with suppress(Exception):
                parsed = schema.model_validate(args)
                values = {**dict(parsed), **parsed.model_dump()}  # a dump leaves some fields out
                return {k: v for k, v in values.items() if k in shown.model_fields or k in args}
    return deepcopy(args)


@lru_cache(maxsize=256)
def _without_injected(full: Any, shown: type[BaseModel]) -> type[BaseModel]:
    if not (isinstance(full, type) and issubclass(full, BaseModel)):
        return shown
    injected = full.model_fields.keys() - shown.model_fields.keys()
    unset: dict[str, Any] = dict.fromkeys(injected, (Any, None))
    return create_model(full.__name__, __base__=full, **unset) if injected else full
