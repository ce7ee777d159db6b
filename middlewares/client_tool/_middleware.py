"""Tools that run in the browser."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import (
    AgentState,
    ExtendedModelResponse,
    ModelCallResult,
    ModelRequest,
    ToolCallRequest,
)
from langchain.agents.structured_output import AutoStrategy, ToolStrategy
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.types import Command, interrupt
from pydantic import AfterValidator, WithJsonSchema

from ..._calls.call import Call
from ..._calls.gate import Gate, WrapsToolCalls
from ..._calls.run import current_run
from ..._errors import HookMistakeError
from ..._json_schema import mismatches
from ..._messages import ToolResult, error_message, with_call_ids
from ..._model_calls import WrapsModelCalls, permitted, tool_name
from ..._steps import Steps, pass_on
from ..._text import checked_json
from ..._upstream import interrupt_id
from ._channel import ClientToolsChannel, JustDeclared
from ._definitions import Definition, name_clash
from ._refusals import offering

logger = logging.getLogger("agentkit")


class ClientToolState(AgentState[Any]):
    client_tools: NotRequired[Annotated[list[Definition], ClientToolsChannel]]


class ClientToolMiddleware(WrapsModelCalls, WrapsToolCalls):
    """Offers the model the thread's `client_tools`, and pauses for the client to run them.

    Example:
        ```python
        agent = create_agent(model, middleware=[ClientToolMiddleware()], checkpointer=saver)
        chat = Conversation(agent, "thread-1")
        turn = chat.send("我在哪？", client_tools=[{"name": "locate", "description": "定位"}])
        turn = chat.resume(turn.pending[0].result({"city": "上海"}))
        ```
    """

    state_schema = ClientToolState

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelCallResult[Any]]:
        declared, run = request.state.get("client_tools"), current_run()
        update: Command[Any] | None = None
        if declared is not None and run and run.client_tools not in (None, declared):
            declared = run.client_tools
            update = Command(update={"client_tools": declared})
        offered = yield from permitted(_offered(declared, request) if declared is not None else [])
        response = yield from offering(request, offered) if offered else pass_on(request)
        return ExtendedModelResponse(with_call_ids(response), update)

    def _around_tool(self, request: ToolCallRequest) -> Steps[ToolResult]:
        gate = Gate.of(request)
        if tool := browser_tool(request):
            gate.call.in_browser = True
            request = request.override(tool=tool)
        # Going through the handler lets inner middleware treat it like any other tool.
        return gate.through(request) if tool or gate.call.history.questions else pass_on(request)


def _offered(declared: Any, request: ModelRequest[Any]) -> list[dict[str, Any]]:
    if isinstance(declared, JustDeclared) and declared.refusal:
        raise HookMistakeError(declared.refusal)
    taken = {tool_name(tool) for tool in request.tools} | _output_tool_names(request)
    for name in (definition["name"] for definition in declared if definition["name"] in taken):
        if isinstance(declared, JustDeclared):
            raise HookMistakeError(name_clash(name))
        logger.warning("%s The model is offered the backend tool alone.", name_clash(name))
    # JSON Schema does not need the type, but providers do.
    typed = (d | {"parameters": {"type": "object", **d["parameters"]}} for d in declared)
    return [{"type": "function", "function": d} for d in typed if d["name"] not in taken]


def _output_tool_names(request: ModelRequest[Any]) -> set[str]:
    strategy = request.response_format
    if isinstance(strategy, AutoStrategy):
        strategy = ToolStrategy(strategy.schema)
    return {s.name for s in strategy.schema_specs} if isinstance(strategy, ToolStrategy) else set()


def browser_tool(request: ToolCallRequest) -> BaseTool | None:
    """The client tool behind a call, unless a backend tool has its name."""
    if request.tool is not None:
        return request.tool if isinstance(request.tool, _ClientTool) else None
    tool = declared_tool(request.state, request.tool_call["name"])
    if tool:
        tool.call = Gate.of(request).call
    return tool


def declared_tool(state: Mapping[str, Any], name: str) -> "_ClientTool | None":
    for each in state.get("client_tools") or ():
        if each["name"] == name:
            return _ClientTool(
                name=name, description=each["description"], args_schema=each["parameters"]
            )
    return None


def read_client_answer(answer: object) -> tuple[str, bool]:
    """The text that the model will read and whether it is an error, or a `ValueError`."""
    if not isinstance(answer, dict) or answer.keys() not in ({"result"}, {"error"}):
        raise ValueError('answer with {"result": value} or {"error": text}')
    ((key, value),) = answer.items()
    if key == "error" and not isinstance(value, str):
        raise ValueError("the error must be text")
    try:
        text = checked_json(value)
    except ValueError as error:
        raise ValueError(f"the {key} {error}") from None
    return text, key == "error"


# LangGraph leaves the question open when an answer fails this validation.
_ClientAnswer: Any = Annotated[
    Any,
    AfterValidator(read_client_answer),
    WithJsonSchema(
        {
            "type": "object",
            "properties": {"result": {}, "error": {"type": "string"}},
            "oneOf": [{"required": ["result"]}, {"required": ["error"]}],
        }
    ),
]


class _ClientTool(BaseTool):
    args_schema: dict[str, Any]
    call: Any = None

    def _run(self, /, **args: Any) -> ToolMessage:
        call: Call = self.call
        call_id = call.proposed["id"]
        if not call.history.has_result and (problems := mismatches(self.args_schema, args)):
            call.has_run, call.executed_args = False, None
            text, failed = f"Invalid arguments for {self.name}: {'; '.join(problems)}", True
        else:
            question: dict[str, Any] = {
                "client_tool_call": {"id": call_id, "name": self.name, "args": args}
            }
            # The approval's question had the id that LangGraph gives this one.
            if call.run and call.approval:
                question["question_id"] = interrupt_id(call.task, call.history.answers)
            text, failed = interrupt(question, response_schema=_ClientAnswer)
        if failed:
            # Not every provider passes on a message's status, so the text says it too.
            return error_message(call.proposed, f"Error: {text}")
        return ToolMessage(text, tool_call_id=call_id, name=self.name)

    async def _arun(self, /, **args: Any) -> ToolMessage:
        # LangChain's own version trips over arguments named `func` or `self`.
        return await asyncio.to_thread(lambda: self._run(**args))
