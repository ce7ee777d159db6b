"""Check a JSON Schema that a client sent, and check values against it. Nothing is fetched."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import regex
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from agentkit._errors import FieldError, field_error
from agentkit._json_schema._bounded_validator import Budget, bounded_errors
from agentkit._json_schema._patterns import compiled
from agentkit._text import shorten

_MAX_SECONDS = 2.0
_MAX_PROBLEMS = 5
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


def check_schema(schema: dict[str, Any]) -> str | None:
    if not isinstance(schema.get("$schema", ""), str):
        return "$schema must be text"
    budget, formats = Budget(_MAX_SECONDS), FormatChecker([])

    @formats.checks("regex", raises=(regex.error, ValueError))
    def is_pattern(text: object) -> bool:
        budget.step()
        return not isinstance(text, str) or bool(compiled(text))

    try:
        _dialect(schema).check_schema(_metered(schema, budget), format_checker=formats)
        root = Resource.from_contents(schema, default_specification=DRAFT202012)
        return next(_bad_references(root, Registry().resolver_with_root(root), budget), None)
    except SchemaError as error:
        return _explain(error) + (f" ({shorten(str(error.cause), 200)})" if error.cause else "")
    except TimeoutError:
        raise
    except Exception as error:  # what the metaschema lets through
        return shorten(str(error), 300)


def _metered(schema: Any, budget: Budget) -> Any:
    """A copy that spends the budget as it is read, since `check_schema` takes no validator."""

    class Object(dict[str, Any]):
        def __contains__(self, key: object) -> bool:
            budget.step()
            return super().__contains__(key)

    class Array(list[Any]):
        def __iter__(self) -> Iterator[Any]:
            for item in super().__iter__():
                budget.step()
                yield item

    def copy(part: Any) -> Any:
        if isinstance(part, dict):
            return Object({key: copy(value) for key, value in part.items()})
        return Array(map(copy, part)) if isinstance(part, list) else part

    return copy(schema)


def _bad_references(resource: Resource[Any], resolver: Any, budget: Budget) -> Iterator[str]:
    budget.step()
    contents = resource.contents if isinstance(resource.contents, dict) else {}
    for target in (contents[keyword] for keyword in _REFERENCES if keyword in contents):
        culprit = f"the reference {shorten(repr(target), 100)}"
        if not str(target).startswith("#"):
            yield f"{culprit} points outside the schema; move its target into $defs"
            continue
        try:
            resolver.lookup(target)
        except Unresolvable:
            yield f"{culprit} points at nothing"
    for part in resource.subresources():
        yield from _bad_references(part, resolver.in_subresource(part), budget)


def check_value(
    schema: dict[str, Any], value: Any, *, quote_values: bool
) -> list[tuple[str, FieldError]]:
    word = _explain if quote_values else _name_rule
    try:
        errors = bounded_errors(_dialect(schema), schema, value, Budget(_MAX_SECONDS))
        return [(word(error), _by_field(error)) for error in islice(errors, _MAX_PROBLEMS)]
    except Exception as error:  # a schema that loops, or takes too long, passes nothing
        why = f"the tool's schema could not be applied ({type(error).__name__})"
        return [(why, field_error([], why))]


def _dialect(schema: dict[str, Any]) -> Any:
    return validators.validator_for(schema, default=Draft202012Validator)


def _explain(error: ValidationError | SchemaError) -> str:
    return shorten(f"{error.json_path}: {error.message}", 300)


def _name_rule(error: ValidationError) -> str:
    if error.validator in ("required", "additionalProperties"):  # these quote only keys
        return _explain(error)
    return shorten(f"{error.json_path}: must meet {error.validator}={error.validator_value!r}", 300)


def _by_field(error: ValidationError) -> FieldError:
    path: list[Any] = list(error.absolute_path)
    if error.validator == "required":  # reported on the object, and names the key only in its text
        wanted: Any = error.validator_value
        path += [name for name in wanted if error.message.startswith(f"{name!r} ")][:1]
    message = _name_rule(error).removeprefix(f"{error.json_path}: ")
    return field_error(path, message, str(error.validator))
