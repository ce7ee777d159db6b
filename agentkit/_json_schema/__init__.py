"""Check JSON that comes from outside."""

from typing import Any

from agentkit._errors import FieldError


def mismatches(schema: dict[str, Any], value: Any, *, quote_values: bool = True) -> list[str]:
    """The first few ways in which a value breaks a schema."""
    from agentkit._json_schema._check import check_value

    return [text for text, _ in check_value(schema, value, quote_values=quote_values)]


def field_mismatches(schema: dict[str, Any], value: Any) -> list[tuple[str, FieldError]]:
    """The same without the values, each also by its field."""
    from agentkit._json_schema._check import check_value

    return check_value(schema, value, quote_values=False)


def schema_problem(schema: dict[str, Any]) -> str | None:
    """What is wrong with a schema, if anything. Raises `TimeoutError` if it is too intricate."""
    from agentkit._json_schema._check import check_schema

    return check_schema(schema)
