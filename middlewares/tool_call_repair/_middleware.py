"""Keep broken tool calls and refused messages from ending a run or spoiling a thread."""

from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import (
    AgentState,
    ExtendedModelResponse,
    ModelCallResult,
    ModelRequest,
    ModelResponse,
)
from langchain_core.messages import (
    AIMessage,
    AnyMessage,
)
from langgraph.types import Command

from ..._messages import with_call_ids
from ..._model_calls import (
    WrapsModelCalls,
    is_about_signatures,
    is_refused_request,
    refuse_model_call,
    tool_name,
    watching,
)
from ..._options import is_count, require
from ..._placement import Placement, Placements
from ..._state import PRIVATE, latest
from ..._steps import Steps
from ..audit import AuditMiddleware
from ..token_budget import TokenBudgetMiddleware
from ._history import mended_history
from ._refusals import suspects, with_notices, with_signed_thoughts
from ._replies import AS_TEXT, StreamedCalls, correction, fault_in, is_a_call_as_text


class ToolCallRepairState(AgentState[Any]):
    refused_message_ids: NotRequired[Annotated[list[str], PRIVATE, latest]]


class ToolCallRepairMiddleware(WrapsModelCalls):
    """Asks again after a reply whose calls are all malformed, or that the length limit cut off.

    It also mends the history that the model sees, though not the stored one: a call with no result
    gets one that says its outcome is unknown, and a result with no call is left out. A message
    that the provider refused becomes a notice, from the user's next message on.

    Args:
        max_retries: How often to ask again, before ending the run with a message.

    Example:
        ```python
        create_agent(model, tools, middleware=[AuditMiddleware(), ToolCallRepairMiddleware()])
        ```
    """

    state_schema = ToolCallRepairState
    # Of a handler that is called again, LangChain keeps only the last state update.
    placement: Placements = (
        Placement(
            after=(AuditMiddleware, TokenBudgetMiddleware),
            because="it would miss the replies that are asked for again",
            required=True,
        ),
    )

    def __init__(self, *, max_retries: int = 2) -> None:
        option = "ToolCallRepairMiddleware's max_retries"
        require(is_count(max_retries, least=0), option, "a whole number, 0 or more")
        self._max_retries = max_retries

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelCallResult[Any]]:
        history = mended_history(request.messages)
        state: Any = request.state
        known = set(state.get("refused_message_ids") or ())
        untried = (each for each in suspects(history) if each - known)
        thoughts: set[str] = set()
        more: set[str] = set()
        while True:
            aside = known | thoughts | more
            try:
                response = yield from self._ask(request, with_notices(history, aside))
            except Exception as error:
                if not is_refused_request(error):
                    raise
                if is_about_signatures(error):  # no message of the user's is to blame
                    if thoughts or not (thoughts := with_signed_thoughts(history) - known):
                        raise
                elif not (more := next(untried, set())):
                    raise  # the last error, which names what is still wrong: a tool, perhaps
            else:
                update: Command[Any] = Command(update={"refused_message_ids": sorted(aside)})
                return response if aside == known else ExtendedModelResponse(response, update)

    def _ask(
        self, request: ModelRequest[Any], messages: list[AnyMessage]
    ) -> Steps[ModelResponse[Any]]:
        # A structured response is JSON by design.
        tools = () if request.response_format else [tool_name(tool) for tool in request.tools]
        for tries_left in reversed(range(self._max_retries + 1)):
            with watching(streamed := StreamedCalls()):
                response: ModelResponse[Any] = yield request.override(messages=messages)
            reply = next((m for m in response.result if isinstance(m, AIMessage)), None)
            fault = reply and fault_in(reply, streamed)
            # If the model insists, the text may be what the user asked for.
            if reply and not fault and tries_left and is_a_call_as_text(reply, tools):
                fault = AS_TEXT
            if reply is None or not fault:
                return with_call_ids(response)
            messages = [*messages, *correction(reply, fault)]
        return refuse_model_call(
            request, f"Stopped: the model's reply {fault}, so none of its calls ran."
        )
