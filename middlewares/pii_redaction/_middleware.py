"""Keep personal data from the model, and from no one else."""

import secrets
from functools import partial
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import (
    AgentState,
    ExtendedModelResponse,
    LLMToolSelectorMiddleware,
    ModelCallResult,
    ModelRequest,
    ModelResponse,
)
from langgraph.types import Command

from ..._model_calls import WrapsModelCalls
from ..._options import is_plain_function, require
from ..._placement import Placement, Placements
from ..._state import PRIVATE, latest
from ..._steps import Steps, Wait
from ..._upstream import is_dynamic_prompt
from ._detection import detect_pii
from ._placeholders import Detector, Placeholders, rewrite_data, rewrite_message
from ._thoughts import rewrite_unsigned, signed_thoughts, with_thoughts_as_written

# In a reply's response_metadata: the values that were put back into it, by placeholder.
_RESTORED_KEY = "agentkit_pii"
# Beside it, unless version 0.1.0 stored the reply: its signed thoughts are as they came.
_INTACT_KEY = "agentkit_pii_intact"


class PIIRedactionState(AgentState[Any]):
    pii_salt: NotRequired[Annotated[str, PRIVATE, latest]]


class PIIRedactionMiddleware(WrapsModelCalls):
    """Shows the model placeholders such as `[MOBILE_3f9a1c]`, and restores them in its reply.

    State, tools, reviewers and the final answer have the real values. Streamed tokens are the
    model's own, and so show the placeholders.

    Args:
        detector: A function from text to LangChain's `PIIMatch`es.

    Example:
        ```python
        create_agent(model, [send_sms], middleware=[PIIRedactionMiddleware()])
        ```
    """

    state_schema = PIIRedactionState
    placement: Placements = (
        Placement(after=is_dynamic_prompt, because="personal data in its prompt reaches the model"),
        Placement(
            before=LLMToolSelectorMiddleware,
            because="{other} sends its own model the values that {self} hides",
        ),
    )

    def __init__(self, *, detector: Detector = detect_pii) -> None:
        option = "PIIRedactionMiddleware's detector"
        require(is_plain_function(detector, takes=1), option, "a function like detect_pii")
        self._detector = detector

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelCallResult[Any]]:
        # Unsalted, a placeholder could be matched against a list of all phone numbers.
        stored = request.state.get("pii_salt")
        salt = str(stored or secrets.token_hex(16))
        placeholders = Placeholders(salt, self._detector)
        response = yield (yield Wait(partial(_redacted, request, placeholders)))
        update: Command[Any] | None = None if stored else Command(update={"pii_salt": salt})
        return ExtendedModelResponse(_restored(response, placeholders), update)


def _redacted(request: ModelRequest[Any], placeholders: Placeholders) -> ModelRequest[Any]:
    system, messages = request.system_message, []
    if system:
        rewrite_message(system, placeholders.learn)
    for message in request.messages:
        if _RESTORED_KEY in message.response_metadata:
            # The message that a restored value came from may have been trimmed since.
            metadata = dict(message.response_metadata)
            placeholders.learn_restored(restored := metadata.pop(_RESTORED_KEY))
            if not metadata.pop(_INTACT_KEY, False):
                message = with_thoughts_as_written(message, restored)
            message = message.model_copy(update={"response_metadata": metadata})
        messages.append(rewrite_unsigned(message, placeholders.learn))
    if placeholders.needed:
        system = system and rewrite_message(system, placeholders.hide)
        messages = [rewrite_unsigned(message, placeholders.hide) for message in messages]
    return request.override(system_message=system, messages=messages)


def _restored(response: ModelResponse[Any], placeholders: Placeholders) -> ModelResponse[Any]:
    messages = []
    for original in response.result:
        used: dict[str, str] = {}
        message = rewrite_unsigned(original, partial(placeholders.restore, used=used))
        if used:
            message.response_metadata = {**message.response_metadata, _RESTORED_KEY: used}
            if signed_thoughts(message):
                message.response_metadata[_INTACT_KEY] = True
        messages.append(message)
    structured = rewrite_data(response.structured_response, partial(placeholders.restore, used={}))
    return ModelResponse(messages, structured)
