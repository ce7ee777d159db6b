"""Get a review's call, which no model has signed, past a provider that wants signatures.

They are checked only in the turn that is under way, so the prompt ends that turn after the result.
"""

from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage

from ..._messages import DELIVERY_SOURCE
from ..._model_calls import is_about_signatures
from ..._steps import Steps


def despite_unsigned_calls(request: ModelRequest[Any]) -> Steps[Any]:
    try:
        return (yield request)
    except Exception as error:
        messages = is_about_signatures(error) and _with_turn_ended(request.messages)
        if not messages:
            raise
    return (yield request.override(messages=messages))


def _with_turn_ended(messages: list[AnyMessage]) -> list[AnyMessage] | None:
    for n in reversed(range(len(messages))):
        if isinstance(messages[n], HumanMessage):
            break
        if isinstance(messages[n], AIMessage) and DELIVERY_SOURCE in messages[n].response_metadata:
            ending = AIMessage("I have the result."), HumanMessage("Go on, and tell the user.")
            return [*messages[: n + 2], *ending, *messages[n + 2 :]]
    return None
