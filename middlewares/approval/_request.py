"""Read and change the tool call that a request carries."""

from functools import partial
from typing import Any

from langchain.agents.middleware import ToolCallRequest

from ..._calls.arguments import Arguments, Parameters
from ..._calls.call import Call
from ..._calls.decisions import Decision
from ..._calls.gate import decided_arguments, final_arguments
from ..._steps import Steps
from ..._upstream import injected_values
from ..client_tool import browser_tool


def arguments_of(call: Call, request: ToolCallRequest) -> Steps[Arguments]:
    """What the tool would get as things stand."""
    parameters, args = parameters_of(request), request.tool_call["args"]
    edit = next((d for d in reversed(call.decisions) if d.asker or d.kind == "edit"), None)
    is_langchains = edit and not edit.asker and edit.question
    if edit and is_langchains and (call.approval or args == (edit.question or {})["args"]):
        return (yield from decided_arguments(call, edit, parameters))  # its layer is yet to come
    if call.approval and call.approval not in call.honoured:  # its layer is further in, or gone
        return (yield from final_arguments(call, call.approval, parameters))
    if not call.arguments or args not in (call.arguments.given, call.arguments.shown):
        call.arguments = yield from parameters.steps(partial(parameters.check, args))
    return call.arguments


def parameters_of(request: ToolCallRequest) -> Parameters:
    tool = request.tool or browser_tool(request)
    return Parameters(tool, injected_values(tool, request.runtime) if tool else None)


def with_args(request: ToolCallRequest, args: dict[str, Any]) -> ToolCallRequest:
    return request.override(tool_call={**request.tool_call, "args": args})


def to_the_tool_shown(request: ToolCallRequest, decision: Decision) -> ToolCallRequest:
    """A call to the tool that the reviewer saw, whatever an outer wrapper picks this time."""
    name = (decision.question or {})["name"]
    if name == request.tool_call["name"]:
        return request
    tool: Any = next((tool for tool in request.runtime.tools if tool.name == name), None)
    return request.override(tool=tool, tool_call={**request.tool_call, "name": name})
