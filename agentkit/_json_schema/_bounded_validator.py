"""A JSON Schema validator whose time and memory no schema or value can run away with."""

import json
import time
from collections.abc import Iterator
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import attrs
from jsonschema import ValidationError, validators
from referencing import Registry

from agentkit._json_schema._patterns import search

Errors = Iterator[ValidationError]

_MAX_NOTED = 2_000_000


class Budget:
    """Counts this thread's CPU time, so that a busy server gives the same answers."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.thread_time() + seconds
        self.noted = self.noted_per_step = 0

    def step(self) -> None:
        self.noted += self.noted_per_step
        if self.noted > _MAX_NOTED or time.thread_time() > self._deadline:
            raise TimeoutError


def bounded_errors(dialect: Any, schema: dict[str, Any], value: Any, budget: Budget) -> Errors:
    """Raises `TimeoutError` once the budget is spent."""
    keywords = _Keywords(dialect.VALIDATORS, budget, _has_key(schema, "patternProperties"))
    own = {name: getattr(keywords, name, None) for name in dialect.VALIDATORS}
    bounded = validators.extend(dialect, {k: v for k, v in own.items() if v})  # type: ignore[no-untyped-call]
    stock_descend = bounded.descend

    def descend(*args: Any, **options: Any) -> Any:
        budget.step()
        return stock_descend(*args, **options)

    def evolve(validator: Any, **changes: Any) -> Any:
        budget.step()
        return attrs.evolve(validator, **changes)  # the stock one leaves this class at a $schema

    bounded.descend, bounded.evolve = descend, evolve
    errors: Errors = bounded(schema, registry=Registry()).iter_errors(value)
    return errors


class _Keywords:
    """In place of those of jsonschema's that use `re`, hoard memory or take quadratic time."""

    def __init__(self, stock: dict[str, Any], budget: Budget, has_key_patterns: bool) -> None:
        self._stock, self._budget, self._has_key_patterns = stock, budget, has_key_patterns

    def _search(self, pattern: str, text: str) -> bool:
        self._budget.step()
        return search(pattern, text)

    def pattern(self, _: Any, pattern: str, value: Any, __: Any) -> Errors:
        if isinstance(value, str) and not self._search(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def patternProperties(self, validator: Any, patterns: Any, value: Any, _: Any) -> Errors:
        for pattern, part in patterns.items() if isinstance(value, dict) else ():
            for key in (key for key in value if self._search(pattern, key)):
                yield from validator.descend(value[key], part, path=key)

    def additionalProperties(self, validator: Any, rule: Any, value: Any, schema: Any) -> Any:
        if isinstance(value, dict):
            for pattern in schema.get("patternProperties", ()):
                value = {k: v for k, v in value.items() if not self._search(pattern, k)}
        named = {"properties": schema.get("properties", {})}
        return self._stock["additionalProperties"](validator, rule, value, named)

    def unevaluatedProperties(self, *args: Any) -> Errors:
        if not self._has_key_patterns:  # which it would match with `re`
            yield from self._noting("unevaluatedProperties", *args)

    def unevaluatedItems(self, *args: Any) -> Errors:
        return self._noting("unevaluatedItems", *args)

    def _noting(self, name: str, validator: Any, rule: Any, value: Any, schema: Any) -> Errors:
        """These list the value's entries once for each subschema, then search that list."""
        width = len(value) if isinstance(value, dict | list) else 0
        if width * width > _MAX_NOTED:
            raise TimeoutError
        self._budget.noted_per_step += width
        errors = list(self._stock[name](validator, rule, value, schema))
        self._budget.noted_per_step -= width
        yield from errors

    def anyOf(self, validator: Any, *args: Any) -> Any:
        return self._stock["anyOf"](_forgetful(validator), *args)

    def oneOf(self, validator: Any, *args: Any) -> Any:
        return self._stock["oneOf"](_forgetful(validator), *args)

    def type(self, validator: Any, *args: Any) -> Any:
        return self._stock["type"](_forgetful(validator), *args)  # draft 3 spells anyOf this way

    def uniqueItems(self, _: Any, wanted: Any, value: Any, __: Any) -> Errors:
        if wanted and isinstance(value, list) and len(set(map(_canonical, value))) < len(value):
            yield ValidationError(f"{value!r} has non-unique elements")

    def multipleOf(self, validator: Any, unit: Any, value: Any, schema: Any) -> Errors:
        # As written, 19.99 is 1,999 cents; as floats it is not.
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(unit)):
            yield from self._stock["multipleOf"](validator, unit, value, schema)


def _forgetful(validator: Any) -> Any:
    """Or a choice keeps every error of every option, each with a copy of the value."""
    failed = [ValidationError("")]

    def descend(*args: Any, **options: Any) -> list[ValidationError]:
        return failed if next(validator.descend(*args, **options), None) else []

    return SimpleNamespace(descend=descend, evolve=validator.evolve, is_type=validator.is_type)


def _canonical(value: Any) -> str:
    """The same text for values that JSON Schema calls equal, such as 1 and 1.0."""
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{k!r}:{_canonical(v)}" for k, v in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_canonical, value)) + "]"
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _has_key(schema: dict[str, Any], key: str) -> bool:
    return f'"{key}":' in json.dumps(schema, default=repr, skipkeys=True)
