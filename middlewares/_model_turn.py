"""What the pack's middleware gives back from a model turn."""

from typing import Any, TypeAlias

from langchain.agents.middleware import ExtendedModelResponse, ModelCallResult, ModelResponse
from langgraph.types import Command

from .._steps import Steps

ModelSteps: TypeAlias = Steps[ModelCallResult[Any]]


def with_state(response: ModelResponse[Any], update: dict[str, Any]) -> ModelCallResult[Any]:
    """A model's response plus a state update, which may be empty."""
    return ExtendedModelResponse(response, Command(update=update) if update else None)
