"""A response's schema is about the values. It may refuse a placeholder, or spoil one."""

from typing import Any

from langchain.agents.middleware import ModelResponse
from langchain.agents.structured_output import StructuredOutputValidationError, ToolStrategy
from pydantic import TypeAdapter, ValidationError

from ..._messages import error_message, result_for
from ..._text import explain, json_or


def validated(response: ModelResponse[Any], wanted: Any, failure: Any) -> ModelResponse[Any]:
    """Validate a restored reply again. `failure` is what LangChain raised for its placeholders."""
    reply: Any = response.result[0]
    schema = wanted if isinstance(wanted, type | dict) else getattr(wanted, "schema", wanted)
    kinds: dict[str, Any] = {spec.name: spec.schema for spec in ToolStrategy(schema).schema_specs}
    calls = [call for call in reply.tool_calls if call["name"] in kinds]
    is_native = not reply.tool_calls and type(response.structured_response) in (schema, dict)
    name = calls[0]["name"] if calls else next(iter(kinds))
    if isinstance(kinds[name], dict) or not (len(calls) == 1 or is_native or failure):
        return response  # LangChain checks no JSON Schema, and takes no two answers
    data = calls[0]["args"] if calls else json_or(reply.text, None)
    try:
        value: Any = TypeAdapter(kinds[name]).validate_python(data)
    except ValidationError as error:
        if failure or not calls:
            raise StructuredOutputValidationError(name, ValueError(explain(error)), reply) from None
        return ModelResponse([reply, error_message(calls[0], f"Error: {explain(error)}")])
    said = getattr(wanted, "tool_message_content", None) or f"Returning structured response: {data}"
    return ModelResponse([reply, *(result_for(call, said, "success") for call in calls)], value)
