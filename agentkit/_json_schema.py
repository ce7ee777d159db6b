"""Apply JSON Schemas to values, at a bounded cost. Nothing is fetched.

`jsonschema` is slow to import, so the functions import it. Being Python, it can be stopped
halfway, which a native validator cannot.
"""

import re
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache, partial, partialmethod
from itertools import islice
from threading import Event, Lock
from typing import Any

from agentkit._errors import FieldError, field_error
from agentkit._text import shorten

# True in the schema of a tool that runs in a page. What we cannot judge is then left to the page.
IN_PAGE = "x-agentkit-in-page"

Found = list[tuple[str, FieldError]]

_VALUE_SECONDS, _MATCH_SECONDS = 1.0, 0.25
# What is left to a page's schema that has run out of time: enough for an ordinary value.
_SPENT_SECONDS, _SECONDS_TO_FORGIVE = 0.02, 600
_MAX_PROBLEMS = 5
_MAX_LISTED = 2_000_000
# Without the u flag these are plain letters, which their author cannot have meant.
_MISREAD = re.compile(r"\\[pPu]\{|\\[AZz]")


def object_of(required: dict[str, Any], **optional: Any) -> dict[str, Any]:
    return {"type": "object", "properties": required | optional, "required": list(required)}


@dataclass(frozen=True)
class _Case:
    """A cache's key. One call's arguments are read several times, which must not add up."""

    text: str
    schema: dict[str, Any] = field(compare=False)
    value: Any = field(compare=False)


@lru_cache(maxsize=256)
def _account(schema: str, period: float) -> tuple[Lock, Event]:
    """Whose turn it is, and whether the schema has run out of time in this period."""
    return Lock(), Event()


@contextmanager
def _time_limit(schema: dict[str, Any]) -> Iterator[float]:
    """Uses of one schema take turns, or parallel calls would each spend the whole limit."""
    lock, is_spent = _account(repr(schema), time.monotonic() // _SECONDS_TO_FORGIVE)
    with lock:
        try:
            yield _SPENT_SECONDS if is_spent.is_set() and schema.get(IN_PAGE) else _VALUE_SECONDS
        except TimeoutError:
            is_spent.set()
            raise


def mismatches(schema: dict[str, Any], value: Any, *, quote_values: bool = True) -> list[str]:
    """The first few ways in which a value breaks a schema."""
    return [text for text, _ in field_mismatches(schema, value, quote_values=quote_values)]


def field_mismatches(schema: dict[str, Any], value: Any, *, quote_values: bool = False) -> Found:
    """The same, each also by its field. A schema that cannot be applied passes nothing."""
    return deepcopy(_mismatches(_Case(repr((schema, value)), schema, value), quote_values))


@lru_cache(maxsize=8)
def _mismatches(case: _Case, quote_values: bool) -> Found:
    schema, value = case.schema, case.value
    found: Found = []
    try:
        with _time_limit(schema) as seconds:
            for error in islice(_Check(schema, seconds).errors(schema, value), _MAX_PROBLEMS):
                entry = _by_field(error)
                text = shorten(error.message, 300) if quote_values else entry["message"]
                found.append((f"{shorten(error.json_path, 300)}: {text}", entry))
    except Exception as error:  # it loops, takes too long, or has a pattern that is not ECMA-262
        if not schema.get(IN_PAGE):
            why = f"the tool's schema could not be applied ({type(error).__name__})"
            return [(why, field_error([], why))]
    return [] if found and schema.get(IN_PAGE) and _is_malformed(schema) else found


def _is_malformed(schema: dict[str, Any]) -> bool:
    """Then we may have misread it, as with draft 4's `exclusiveMinimum` and no `$schema`."""
    with suppress(Exception), _time_limit(schema) as seconds:
        check = _Check(schema, seconds)
        return any(check.errors(check.dialect.META_SCHEMA, schema))
    return True


def with_defaults(schema: dict[str, Any], args: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments and what they leave to the schema's defaults, or `None` if we cannot tell."""
    text = repr((schema, args))
    return deepcopy(_filled(_Case(text, schema, args))) if "'default':" in text else args


@lru_cache(maxsize=8)
def _filled(case: _Case) -> Any:
    with suppress(Exception), _time_limit(schema := case.schema) as seconds:
        deque(_Filling(schema, seconds).errors(schema, value := deepcopy(case.value)), maxlen=0)
        return value
    return None


def _by_field(error: Any) -> FieldError:
    """Without the value, which may be secret."""
    path, rule, wanted = list(error.absolute_path), error.validator, error.validator_value
    if rule == "required":  # reported on the object, and names the key only in its text
        path += [name for name in wanted if error.message.startswith(f"{name!r} ")][:1]
    quotes_only_keys = rule in ("required", "additionalProperties")
    message = error.message if quotes_only_keys else f"must meet {rule}={wanted!r}"
    return field_error(path, shorten(message, 300), str(rule))


@lru_cache(maxsize=16)  # one can take megabytes
def _compiled(pattern: str, seconds: float) -> Any:
    """As JavaScript reads it: with the u flag, or else without, as `/users/{id}` needs."""
    import corvus_regex_ecma262 as ecma

    is_unicode = ecma.is_valid(pattern, "u") or _MISREAD.search(pattern)
    return ecma.compile(pattern, "u" if is_unicode else "", timeout=seconds)


class _Check:
    """One use of `jsonschema`, which raises `TimeoutError` once it has cost too much.

    A method named for a keyword replaces the stock one, which uses `re` or cannot be stopped.
    """

    def __init__(self, schema: dict[str, Any], seconds: float) -> None:
        from jsonschema import Draft202012Validator, ValidationError, validators

        self.dialect: Any = validators.validator_for(schema, default=Draft202012Validator)
        self._stock, self._error = self.dialect.VALIDATORS, ValidationError
        self._has_key_patterns = "'patternProperties':" in repr(schema)
        keywords = (*self._stock, "default")
        own = {name: getattr(self, name) for name in keywords if hasattr(self, name)}
        self._validator = validators.extend(self.dialect, own)  # type: ignore[no-untyped-call]
        # This thread's CPU time, so that a busy server gives the same answers.
        self._deadline = time.thread_time() + seconds
        self._match_seconds = min(seconds, _MATCH_SECONDS)
        self._listed = self._listed_per_step = 0
        self._trials = 0
        """How many subschemas are only being tried on the value, and so may not apply to it."""

    def errors(self, schema: dict[str, Any], value: Any) -> Any:
        import attrs
        from referencing import Registry

        bounded = self._validator
        stock_descend, stock_is_valid = bounded.descend, bounded.is_valid

        def descend(*args: Any, **options: Any) -> Iterator[Any]:
            self._step()
            # A choice keeps the errors of all its options, and each quotes the value.
            for error in islice(stock_descend(*args, **options), _MAX_PROBLEMS):
                if len(error.message) > 300:
                    error.message = shorten(error.message, 250)
                error.args, error.context = (), []
                yield error

        def is_valid(validator: Any, value: Any) -> Any:
            self._step()
            self._trials += 1
            try:
                return stock_is_valid(validator, value)
            finally:
                self._trials -= 1

        def evolve(validator: Any, **changes: Any) -> Any:
            self._step()
            return attrs.evolve(validator, **changes)  # the stock one changes class at a $schema

        bounded.descend, bounded.is_valid, bounded.evolve = descend, is_valid, evolve
        return bounded(schema, registry=Registry()).iter_errors(value)

    def _step(self) -> None:
        self._listed += self._listed_per_step
        if self._listed > _MAX_LISTED or time.thread_time() > self._deadline:
            raise TimeoutError
        # At Python's own limit, the Rust code that looks up references would panic.
        with suppress(ValueError):
            sys._getframe(sys.getrecursionlimit() // 2)
            raise RecursionError

    def _matches(self, pattern: str, text: str) -> bool:
        from corvus_regex_ecma262 import MatchLimitError

        self._step()
        with suppress(MatchLimitError):
            return bool(_compiled(pattern, self._match_seconds).test(text))
        raise TimeoutError

    def pattern(self, _: Any, pattern: str, value: Any, __: Any) -> Iterator[Any]:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield self._error(f"{value!r} does not match {pattern!r}")

    def patternProperties(self, validator: Any, patterns: Any, value: Any, _: Any) -> Any:
        for pattern, part in patterns.items() if isinstance(value, dict) else ():
            for key in filter(partial(self._matches, pattern), value):
                yield from validator.descend(value[key], part, path=key)

    def additionalProperties(self, validator: Any, rule: Any, value: Any, schema: Any) -> Any:
        for pattern in schema.get("patternProperties", ()) if isinstance(value, dict) else ():
            value = {key: part for key, part in value.items() if not self._matches(pattern, key)}
        named = {"properties": schema.get("properties", {})}
        return self._stock["additionalProperties"](validator, rule, value, named)

    def unevaluatedProperties(self, *args: Any) -> Any:
        # The stock one would match the patterns with `re`.
        return () if self._has_key_patterns else self._listing("unevaluatedProperties", *args)

    def unevaluatedItems(self, *args: Any) -> Any:
        return self._listing("unevaluatedItems", *args)

    def _listing(self, name: str, validator: Any, rule: Any, value: Any, schema: Any) -> Any:
        """These list the value's entries once for each subschema, then search that list."""
        width = len(value) if isinstance(value, dict | list) else 0
        if width * width > _MAX_LISTED:
            raise TimeoutError
        self._listed_per_step += width
        errors = list(self._stock[name](validator, rule, value, schema))
        self._listed_per_step -= width
        return errors

    def uniqueItems(self, _: Any, wanted: Any, value: Any, __: Any) -> Iterator[Any]:
        if wanted and isinstance(value, list) and len(set(map(canonical, value))) < len(value):
            yield self._error(f"{value!r} has non-unique elements")

    def multipleOf(self, validator: Any, unit: Any, value: Any, schema: Any) -> Any:
        # As written, 19.99 is 1,999 cents; as floats it is not.
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(unit)):
            yield from self._stock["multipleOf"](validator, unit, value, schema)


class _Absent(deque[Any]):
    """Stands in for a missing property, and collects the defaults of the subschemas it meets.

    It is no list, which would count as a JSON array.
    """


class _Filling(_Check):
    """Fills in defaults wherever a check would go, so through references and choices too."""

    def properties(self, validator: Any, parts: Any, value: Any, schema: Any) -> Any:
        if self._trials or not isinstance(value, dict):
            return self._stock["properties"](validator, parts, value, schema)
        for name, part in parts.items():
            try:
                if name not in value and (default := self._default_of(validator, part)) is not None:
                    self._listed += len(repr(default))  # a large one, in each of many items
                    value[name] = deepcopy(default)
                if name in value:
                    list(validator.descend(value[name], part))
            except (TimeoutError, RecursionError):
                raise
            except Exception:  # one faulty property must not hide the defaults of the others
                continue
        return ()

    def _default_of(self, validator: Any, part: Any) -> Any:
        """A null counts as none: to a tool that updates a record, it would mean "erase this"."""
        if "default" in part:  # old drafts skip it beside a $ref
            default = part["default"]
        else:
            list(validator.descend(absent := _Absent(), part))
            default = next(iter(absent), None)
        return default if validator.evolve(schema=part).is_valid(default) else None

    def default(self, _: Any, default: Any, value: Any, __: Any) -> None:
        if isinstance(value, _Absent) and not self._trials:
            value.append(default)

    def anyOf(
        self, validator: Any, options: Any, value: Any, schema: Any, name: str = "anyOf"
    ) -> Any:
        if self._trials:
            return self._stock[name](validator, options, value, schema)
        # If none fits, the tool may yet make one fit, as by reading "5" as 5.
        fitting = (each for each in options if validator.evolve(schema=each).is_valid(value))
        return self._stock["allOf"](validator, [*islice(fitting, 1)] or options, value, schema)

    oneOf = partialmethod(anyOf, name="oneOf")


def canonical(value: Any) -> str:
    """The same text for values that JSON Schema calls equal, such as 1 and 1.0."""
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{k!r}:{canonical(v)}" for k, v in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(canonical, value)) + "]"
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
