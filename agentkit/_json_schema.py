"""Check JSON Schemas, and values against them, at a bounded cost. Nothing is fetched.

`jsonschema` is slow to import, so the functions import it. Being Python, it can be stopped
halfway, which a native validator cannot.
"""

import re
import time
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from agentkit._errors import FieldError, field_error
from agentkit._text import shorten

# True in the schema of a tool that runs in a page. What we cannot judge is then left to the page.
IN_PAGE = "x-agentkit-in-page"

Found = list[tuple[str, FieldError]]

_SCHEMA_SECONDS, _VALUE_SECONDS, _MATCH_SECONDS = 0.5, 1.0, 0.25
_MAX_PROBLEMS = 5
_MAX_LISTED = 2_000_000
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
# Without the u flag these are plain letters, which their author cannot have meant.
_MISREAD = re.compile(r"\\[pPu]\{|\\[AZz]")


def object_of(required: dict[str, Any], **optional: Any) -> dict[str, Any]:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def mismatches(schema: dict[str, Any], value: Any, *, quote_values: bool = True) -> list[str]:
    """The first few ways in which a value breaks a schema."""
    return [text for text, _ in field_mismatches(schema, value, quote_values=quote_values)]


def field_mismatches(schema: dict[str, Any], value: Any, *, quote_values: bool = False) -> Found:
    """The same, each also by its field. A schema that cannot be applied passes nothing."""
    found: Found = []
    try:
        for error in islice(_Check(schema, _VALUE_SECONDS).errors(schema, value), _MAX_PROBLEMS):
            field = _by_field(error)
            text = shorten(error.message, 300) if quote_values else field["message"]
            found.append((f"{shorten(error.json_path, 300)}: {text}", field))
    except Exception as error:  # it loops, takes too long, or has a pattern that is not ECMA-262
        if not schema.get(IN_PAGE):
            why = f"the tool's schema could not be applied ({type(error).__name__})"
            return [(why, field_error([], why))]
    return found


def _by_field(error: Any) -> FieldError:
    """Without the value, which may be secret."""
    path, rule, wanted = list(error.absolute_path), error.validator, error.validator_value
    if rule == "required":  # reported on the object, and names the key only in its text
        path += [name for name in wanted if error.message.startswith(f"{name!r} ")][:1]
    quotes_only_keys = rule in ("required", "additionalProperties")
    message = error.message if quotes_only_keys else f"must meet {rule}={wanted!r}"
    return field_error(path, shorten(message, 300), str(rule))


def schema_problem(schema: dict[str, Any]) -> str | None:
    """What is surely wrong with a page's schema. Its patterns are read only when they are used."""
    from referencing import Registry
    from referencing.jsonschema import DRAFT202012

    if not isinstance(schema.get("$schema", ""), str):
        return "$schema must be text"
    try:
        check = _Check(schema, _SCHEMA_SECONDS)
        if error := next(check.errors(check.dialect.META_SCHEMA, schema), None):
            return shorten(f"{error.json_path}: {error.message}", 300)
        root = DRAFT202012.detect(schema).create_resource(schema)
        return next(check.bad_references(root, Registry().resolver_with_root(root)), None)
    except TimeoutError:
        return None
    except Exception as error:  # what the metaschema lets through
        return shorten(str(error), 300)


@lru_cache(maxsize=16)  # one can take megabytes
def _compiled(pattern: str) -> Any:
    """As JavaScript reads it: with the u flag, or else without, as `/users/{id}` needs."""
    import corvus_regex_ecma262 as ecma

    is_unicode = ecma.is_valid(pattern, "u") or _MISREAD.search(pattern)
    return ecma.compile(pattern, "u" if is_unicode else "", timeout=_MATCH_SECONDS)


class _Check:
    """One use of `jsonschema`, which raises `TimeoutError` once it has cost too much.

    A method named for a keyword replaces the stock one, which uses `re` or cannot be stopped.
    """

    def __init__(self, schema: dict[str, Any], seconds: float) -> None:
        from jsonschema import Draft202012Validator, ValidationError, validators

        self.dialect: Any = validators.validator_for(schema, default=Draft202012Validator)
        self._stock, self._error = self.dialect.VALIDATORS, ValidationError
        self._has_key_patterns = "'patternProperties':" in repr(schema)
        own = {name: getattr(self, name) for name in self._stock if hasattr(self, name)}
        self._validator = validators.extend(self.dialect, own)  # type: ignore[no-untyped-call]
        # This thread's CPU time, so that a busy server gives the same answers.
        self._deadline = time.thread_time() + seconds
        self._listed = self._listed_per_step = 0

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
            return stock_is_valid(validator, value)

        def evolve(validator: Any, **changes: Any) -> Any:
            self._step()
            return attrs.evolve(validator, **changes)  # the stock one changes class at a $schema

        bounded.descend, bounded.is_valid, bounded.evolve = descend, is_valid, evolve
        return bounded(schema, registry=Registry()).iter_errors(value)

    def bad_references(self, resource: Any, resolver: Any) -> Iterator[str]:
        from referencing.exceptions import Unresolvable

        self._step()
        contents = resource.contents if isinstance(resource.contents, dict) else {}
        for target in (contents[keyword] for keyword in _REFERENCES if keyword in contents):
            culprit = f"the reference {shorten(repr(target), 100)}"
            if not str(target).startswith("#"):
                yield f"{culprit} points outside the schema; move its target into $defs"
            try:
                resolver.lookup(target)
            except Unresolvable:
                yield f"{culprit} points at nothing"
        for part in resource.subresources():
            yield from self.bad_references(part, resolver.in_subresource(part))

    def _step(self) -> None:
        self._listed += self._listed_per_step
        if self._listed > _MAX_LISTED or time.thread_time() > self._deadline:
            raise TimeoutError

    def _matches(self, pattern: str, text: str) -> bool:
        self._step()
        return bool(_compiled(pattern).test(text))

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
        if wanted and isinstance(value, list) and len(set(map(_canonical, value))) < len(value):
            yield self._error(f"{value!r} has non-unique elements")

    def multipleOf(self, validator: Any, unit: Any, value: Any, schema: Any) -> Any:
        # As written, 19.99 is 1,999 cents; as floats it is not.
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(unit)):
            yield from self._stock["multipleOf"](validator, unit, value, schema)


def _canonical(value: Any) -> str:
    """The same text for values that JSON Schema calls equal, such as 1 and 1.0."""
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{k!r}:{_canonical(v)}" for k, v in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_canonical, value)) + "]"
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
