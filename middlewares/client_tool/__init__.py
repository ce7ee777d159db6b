"""Tools that run in the browser."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from traceback import walk_tb
from typing import Annotated, Any, NotRequired, Self

from langchain.agents.middleware import AgentState, ModelRequest, ToolCallRequest
from langchain.agents.structured_output import AutoStrategy, ToolStrategy
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.channels import LastValue

from ..._calls.call import Call, current_run
from ..._calls.gate import Gate, WrapsToolCalls
from ..._errors import AgentConfigError, HookMistakeError, logger
from ..._json_schema import IN_PAGE, mismatches
from ..._messages import ToolResult, error_message, with_call_ids
from ..._model_calls import (
    ModelSteps,
    WrapsModelCalls,
    past_abandoned_pauses,
    permitted,
    tool_name,
    with_state,
)
from ..._refusals import is_about_signatures, is_refused_request
from ..._steps import Steps, arun, blocking, pass_on, run
from ..._upstream import Graph, backend_tools
from ._definitions import Definition as Definition
from ._definitions import name_clash
from ._definitions import read_definitions as read_definitions


class JustDeclared(list[Definition]):
    """The tools in force during the run that declared some. It is checkpointed as a plain list."""

    def __init__(self, tools: Iterable[Definition] = (), refusal: str | None = None) -> None:
        super().__init__(tools)
        self.refusal = refusal


class ClientToolsChannel(LastValue[Any]):
    """Checks definitions as they are written, which takes no graph step.

    Raising here would break `get_state`, which replays the write. So a refused write leaves the
    old tools in place, and the middleware raises the refusal before the model is called.
    """

    backend_names: Collection[str] = ()

    def copy(self) -> Self:
        return self.from_checkpoint(self.checkpoint())

    def from_checkpoint(self, checkpoint: Any) -> Self:
        other = super().from_checkpoint(checkpoint)
        other.backend_names = self.backend_names
        return other

    def update(self, values: Sequence[Any]) -> bool:
        if not values or values[-1] is None:
            return False
        try:
            self.value = JustDeclared(read_definitions(values[-1], self.backend_names))
        except AgentConfigError as refusal:
            self.value = JustDeclared(self.get() if self.is_available() else (), str(refusal))
        return True


def reserve_backend_names(agent: Graph) -> None:
    """Have the agent refuse a client tool with a backend tool's name before storing it."""
    if isinstance(channel := agent.channels.get("client_tools"), ClientToolsChannel):
        channel.backend_names = frozenset(backend_tools(agent))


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

    def _around_model(self, request: ModelRequest[Any]) -> ModelSteps:
        declared, conversation = request.state.get("client_tools"), current_run()
        replacement = conversation.client_tools if conversation else None
        request, update = past_abandoned_pauses(request), {}
        if declared is not None and replacement not in (None, declared):
            declared = update["client_tools"] = replacement
        offered = yield from permitted(_offered(declared, request) if declared is not None else [])
        response = yield from _offering(request, offered) if offered else pass_on(request)
        return with_state(with_call_ids(response), update)

    def _around_tool(self, request: ToolCallRequest) -> Steps[ToolResult]:
        if not (tool := browser_tool(request)):
            return super()._around_tool(request)
        gate = Gate.of(request)
        gate.call.in_browser = True
        # Going through the handler lets inner middleware treat it like any other tool.
        return gate.through(request.override(tool=tool))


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
            schema = each["parameters"] | {IN_PAGE: True}
            return _ClientTool(name=name, description=each["description"], args_schema=schema)
    return None


_ANSWER_SCHEMA = {
    "type": "object",
    "properties": {"result": {}, "error": {"type": "string"}},
    "anyOf": [{"required": ["result"]}, {"required": ["error"]}],
}


class _ClientTool(BaseTool):
    args_schema: dict[str, Any]
    call: Any = None

    def _run(self, /, **args: Any) -> ToolMessage:
        return run(self._result(args))

    async def _arun(self, /, **args: Any) -> ToolMessage:
        return await arun(self._result(args))

    def _result(self, args: dict[str, Any]) -> Steps[ToolMessage]:
        call: Call = self.call
        call_id, question = call.proposed["id"], call.client_question
        if question:
            answer = question.answer
        elif problems := (yield blocking(mismatches, self.args_schema, args)):
            call.has_run, call.executed_args = False, None
            answer = {"error": f"Invalid arguments for {self.name}: {'; '.join(problems)}"}
        else:
            asked = {"client_tool_call": {"id": call_id, "name": self.name, "args": args}}
            yield from call.ask(call.question("client_tool", asked, schema=_ANSWER_SCHEMA))
        if "error" in answer:
            partly = f"\nResult: {answer['result']}" if "result" in answer else ""
            # Not every provider passes on a message's status, so the text says it too.
            return error_message(call.proposed, f"Error: {answer['error']}{partly}")
        return ToolMessage(answer["result"], tool_call_id=call_id, name=self.name)


# Go on without the client tools that a provider will not take.


_MOST_TOOLS = 128  # at OpenAI
_NAMED_TRIES = 3
_ABOUT_TOOLS = re.compile(r"\b(tools?|functions?|schema)(\b|_)", re.IGNORECASE)
# Anthropic and Gemini give a tool's place in the list, not its name.
_PLACE = re.compile(r"(?:\btools\.|function_declarations\[)(\d+)")


def _offering(request: ModelRequest[Any], offered: list[Any]) -> Steps[Any]:
    """Call the model with the client tools, and with fewer of them each time that it refuses."""
    declared, first_error = offered, None
    for tries in range(_NAMED_TRIES + 2):
        try:
            response = yield request.override(tools=[*request.tools, *offered])
        except Exception as error:
            if not (is_unconvertible := _is_unconvertible(error)) and not is_refused_request(error):
                raise
            first_error = first_error or error
            is_about_tools = is_unconvertible or _ABOUT_TOOLS.search(str(error))
            if not offered or not is_about_tools or is_about_signatures(error):
                raise error if offered else first_error from None
            is_last = tries >= _NAMED_TRIES
            offered = [] if is_last else _fewer(offered, len(request.tools), str(error))
        else:
            break
    if left_out := [tool_name(tool) for tool in declared if tool not in offered]:
        logger.warning("The provider refused the client tools %s; going on without.", left_out)
    return response


def _is_unconvertible(error: Exception) -> bool:
    """Gemini's integration fails, with any kind of error, on an `enum` of numbers or a bad $ref."""
    functions = (frame.f_code.co_name for frame, _ in walk_tb(error.__traceback__))
    return "convert_to_genai_function_declarations" in functions


def _fewer(offered: list[Any], backend: int, complaint: str) -> list[Any]:
    if len(offered) > (room := max(_MOST_TOOLS - backend, 0)):
        return offered[:room]
    quoted = set(re.findall(r"""['"`\[]([\w-]+)['"`\]]""", complaint))
    places = {int(place) - backend for place in _PLACE.findall(complaint)}
    others = [t for n, t in enumerate(offered) if tool_name(t) not in quoted and n not in places]
    return others if len(others) < len(offered) else []
