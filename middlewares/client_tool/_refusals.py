"""Go on without the client tools that a provider will not take."""

import logging
import re
from typing import Any

from langchain.agents.middleware import ModelRequest
from pydantic import ValidationError

from ..._model_calls import is_about_signatures, is_refused_request, tool_name
from ..._steps import Steps

logger = logging.getLogger("agentkit")

_MOST_TOOLS = 128  # at OpenAI
_NAMED_TRIES = 3
_ABOUT_TOOLS = re.compile(r"\b(tools?|functions?|schema)(\b|_)", re.IGNORECASE)
# Anthropic and Gemini give a tool's place in the list, not its name.
_PLACE = re.compile(r"(?:\btools\.|function_declarations\[)(\d+)")


def offering(request: ModelRequest[Any], offered: list[Any]) -> Steps[Any]:
    """Call the model with the client tools, and with fewer of them each time that it refuses."""
    declared, first_error = offered, None
    for tries in range(_NAMED_TRIES + 2):
        try:
            response = yield request.override(tools=[*request.tools, *offered])
        except Exception as error:
            if not is_refused_request(error) and not _is_unconvertible(error):
                raise
            first_error = first_error or error
            if not offered or not _ABOUT_TOOLS.search(str(error)) or is_about_signatures(error):
                raise error if offered else first_error from None
            offered = (
                _fewer(offered, len(request.tools), str(error)) if tries < _NAMED_TRIES else []
            )
        else:
            break
    if left_out := [tool_name(tool) for tool in declared if tool not in offered]:
        logger.warning(
            "The model's service refused the client tools %s; going on without.", left_out
        )
    return response


def _is_unconvertible(error: Exception) -> bool:
    """Gemini's integration fails on some valid schemas, such as an `enum` of numbers."""
    return isinstance(error, ValidationError) and error.title in ("Schema", "FunctionDeclaration")


def _fewer(offered: list[Any], backend: int, complaint: str) -> list[Any]:
    if len(offered) > (room := max(_MOST_TOOLS - backend, 0)):
        return offered[:room]
    quoted = set(re.findall(r"""['"`\[]([\w-]+)['"`\]]""", complaint))
    places = {int(place) - backend for place in _PLACE.findall(complaint)}
    others = [t for n, t in enumerate(offered) if tool_name(t) not in quoted and n not in places]
    return others if len(others) < len(offered) else []
