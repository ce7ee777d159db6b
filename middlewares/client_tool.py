"""Tools that run in the browser."""

import asyncio
import logging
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
from langgraph.errors import GraphInterrupt
from langgraph.types import Command, interrupt
from pydantic import AfterValidator, WithJsonSchema

from ._call_record import CallRecord, call_or_cancel
from ._client_channel import ClientToolsChannel, JustDeclared
from ._client_definitions import Definition, checked_json, name_clash
from ._errors import HookMistakeError
from ._journal import current_journal
from ._messages import error_message, with_call_ids
from ._offered_tools import permitted, tool_name
from ._steps import Steps, ToolResult, WrapsModelCalls, WrapsToolCalls, pass_on

logger = logging.getLogger("agentkit")

MAX_RESULT_BYTES = 1024 * 1024
MAX_RESULT_DEPTH = 100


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
        declared, journal = request.state.get("client_tools"), current_journal()
        update: Command[Any] | None = None
        if declared is not None and journal and journal.client_tools not in (None, declared):
            declared = journal.client_tools
            update = Command(update={"client_tools": declared})
        if declared is not None and (offered := _offered(declared, request)):
            request = request.override(tools=[*request.tools, *(yield from permitted(offered))])
        return ExtendedModelResponse(with_call_ids((yield request)), update)

    def _around_tool(self, request: ToolCallRequest) -> Steps[ToolResult]:
        if (definition := client_definition(request)) is None:
            return pass_on(request)
        record = CallRecord.of(request)
        record.in_browser = True
        tool = _ClientTool(
            name=definition["name"],
            description=definition["description"],
            args_schema=definition["parameters"],
            record=record,
        )
        # Going through the handler lets inner middleware treat this like any other tool.
        return call_or_cancel(request.override(tool=tool), record)


def _offered(declared: Any, request: ModelRequest[Any]) -> list[dict[str, Any]]:
    if isinstance(declared, JustDeclared) and declared.refusal:
        raise HookMistakeError(declared.refusal)
    taken = {tool_name(tool) for tool in request.tools} | _output_tool_names(request)
    for name in (definition["name"] for definition in declared if definition["name"] in taken):
        if isinstance(declared, JustDeclared):
            raise HookMistakeError(name_clash(name))
        logger.warning("%s The model is offered the backend tool alone.", name_clash(name))
    return [{"type": "function", "function": d} for d in declared if d["name"] not in taken]


def _output_tool_names(request: ModelRequest[Any]) -> set[str]:
    strategy = request.response_format
    if isinstance(strategy, AutoStrategy):
        strategy = ToolStrategy(strategy.schema)
    return {s.name for s in strategy.schema_specs} if isinstance(strategy, ToolStrategy) else set()


def client_definition(request: ToolCallRequest) -> Definition | None:
    """The definition behind a call, unless a backend tool has its name."""
    if request.tool is not None and not isinstance(request.tool, _ClientTool):
        return None
    declared = request.state.get("client_tools") or ()
    return next((d for d in declared if d["name"] == request.tool_call["name"]), None)


def read_client_answer(answer: object) -> tuple[str, bool]:
    """The text that the model will read and whether it is an error, or a `ValueError`."""
    if not isinstance(answer, dict) or answer.keys() not in ({"result"}, {"error"}):
        raise ValueError('answer with {"result": value} or {"error": text}')
    ((key, value),) = answer.items()
    if key == "error" and not isinstance(value, str):
        raise ValueError("the error must be text")
    try:
        text = checked_json(value, max_bytes=MAX_RESULT_BYTES, max_depth=MAX_RESULT_DEPTH)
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
    record: CallRecord

    def _run(self, /, **args: Any) -> ToolMessage:
        from ._json_schema import mismatches  # jsonschema is slow to import

        call_id = self.record.call["id"]
        if problems := mismatches(self.args_schema, args):
            text = f"Invalid arguments for {self.name}: {'; '.join(problems)}"
            failed = True
        else:
            text, failed = self._ask({"id": call_id, "name": self.name, "args": args})
        if failed:
            # Not every provider passes on a message's status, so the text says it too.
            return error_message(self.record.call, f"Error: {text}")
        return ToolMessage(text, tool_call_id=call_id, name=self.name)

    async def _arun(self, /, **args: Any) -> ToolMessage:
        # LangChain's own version trips over arguments named `func` or `self`.
        return await asyncio.to_thread(lambda: self._run(**args))

    def _ask(self, call: dict[str, Any]) -> tuple[str, bool]:
        try:
            answer: tuple[str, bool] = interrupt(
                {"client_tool_call": call}, response_schema=_ClientAnswer
            )
        except GraphInterrupt:
            # Only now: a call that has its answer has run, whatever a policy says today.
            if not (self.record.closing or self.record.has_started):
                self.record.vet(self.name, call["args"])
            self.record.executed_args = call["args"]
            raise
        self.record.executed_args = call["args"]
        return answer
