"""Which tools a caller has."""

import inspect
from collections.abc import Callable
from typing import Any

from langchain.agents.middleware import ModelRequest, ToolCallRequest

from .._calls.current_call import current_call
from .._calls.gate import WrapsToolCalls
from .._errors import logger
from .._messages import ToolResult
from .._model_calls import WrapsModelCalls, offering_only, permitted
from .._options import Placement, Placements, require_function
from .._refusals import is_an_outage
from .._steps import Steps, blocking
from .._text import traceback_of
from .._upstream import unknown_tool_error
from .approval import ApprovalMiddleware

_SECONDS_TO_WAIT = 10
_NOT_THIS_TOOL = "This call was denied: the caller may not use this tool."
_NOT_THESE_ARGUMENTS = "This call was denied: the caller may not use these arguments."


_BEFORE_APPROVAL = Placement(
    before=ApprovalMiddleware, because="people are asked to approve tools that the caller lacks"
)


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

    placement: Placements = (_BEFORE_APPROVAL,)

    def __init__(
        self,
        allow: Callable[[str, Any], bool],
        *,
        allow_args: Callable[[str, dict[str, Any], Any], bool] | None = None,
    ) -> None:
        option = "ToolPolicyMiddleware's allow"
        require_function(allow, option, "tool_name", "context")
        if allow_args is not None:
            require_function(allow_args, f"{option}_args", "tool_name", "args", "context")
        self._allow, self._allow_args = allow, allow_args
        self._govern_sub_agents()

    def _around_model(self, request: ModelRequest[Any]) -> Steps[Any]:
        context = request.runtime.context
        with offering_only(lambda name: _verdict(self._allow, name, context) is True):
            tools = yield from permitted(request.tools)
            return (yield request.override(tools=tools))

    def _around_tool(self, request: ToolCallRequest) -> Steps[Any]:
        call, name, context = current_call(), request.tool_call["name"], request.runtime.context

        def judge(reason: str, rule: Callable[..., object], *given: Any) -> ToolResult | None:
            verdict = _verdict(rule, *given, context)
            if isinstance(verdict, Exception) and is_an_outage(verdict):
                call.postpone("Its policy cannot be asked just now.", _SECONDS_TO_WAIT)
            return None if verdict is True else call.refuse(reason, status="denied")

        def check(name: str, args: dict[str, Any]) -> ToolResult | None:
            if (denial := judge(_NOT_THIS_TOOL, self._allow, name)) or not self._allow_args:
                return denial
            return judge(_NOT_THESE_ARGUMENTS, self._allow_args, name, args)

        # A resumed call goes on to meet its answer or its recorded result. The check still holds.
        denial = not call.resumed and (yield blocking(judge, _NOT_THIS_TOOL, self._allow, name))
        if denial:
            return denial
        result = yield call.guard(request, check)
        if not request.tool and (error := unknown_tool_error(result, name)):
            result.content = f"{error}."  # without the list of every tool, hidden or not
        return result


def _verdict(rule: Callable[..., object], name: str, *rest: Any) -> bool | Exception:
    try:
        verdict = rule(name, *rest)
        if inspect.isawaitable(verdict):  # which would count as true
            raise TypeError("A policy's rule must not be async.")
        return bool(verdict)
    except Exception as error:
        fix = " This run has no context: pass context= to every run." if rest[-1] is None else ""
        trace = traceback_of(error)
        logger.warning("A tool policy rule raised for %r; denied.%s\n%s", name, fix, trace)
        return error
