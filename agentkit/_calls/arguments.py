"""One reading of a call's arguments, which rules and reviewers see and the tool gets."""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property, lru_cache
from typing import Any

from langchain_core.tools import BaseTool
from langchain_core.utils.pydantic import get_fields, model_json_schema
from pydantic import BaseModel, TypeAdapter, create_model

from agentkit._errors import FieldError, field_error, pydantic_field_errors
from agentkit._json_schema import IN_PAGE, canonical, field_mismatches, mismatches, with_defaults
from agentkit._steps import Steps, blocking
from agentkit._text import explain, plain
from agentkit._upstream import (
    VARIADIC,
    injected_parameters,
    is_dropped,
    past_langchain,
    with_validator,
)

# The keywords by which a JSON Schema may take more names than its `properties`.
_MORE_NAMES = ("additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf", "if")


class InvalidArguments(ValueError):
    """Its text names no value, as one may be secret."""

    def __init__(self, text: str, fields: Iterable[FieldError] = ()) -> None:
        super().__init__(text)
        self.fields = list(fields)


@dataclass(frozen=True)
class Arguments:
    given: dict[str, Any]
    """As the model or an editor wrote them."""
    values: dict[str, Any]
    """As the tool gets them, with its types, validators and defaults applied."""
    lacks_defaults: bool = False
    """Filling them in was given up, so no rule can tell what the tool will do."""

    @cached_property
    def shown(self) -> dict[str, Any]:
        """The values as JSON, for people and for the record."""
        return {name: _shown(value) for name, value in self.values.items()}

    def for_rules(self) -> dict[str, Any]:
        """A copy of the values, with nested models as dicts."""
        return {name: _unpacked(value, lambda leaf: leaf) for name, value in self.values.items()}


class Parameters:
    """What a tool takes. With no tool, or no schema, arguments stay as they are given."""

    def __init__(self, tool: BaseTool | None, injected: Mapping[str, Any] | None = None) -> None:
        self.tool = tool
        self._hidden = injected_parameters(tool) if tool else {}
        self.injected = {k: v for k, v in (injected or {}).items() if k in self._hidden}
        schema: Any = tool and (tool.args_schema or tool.tool_call_schema)
        self._json_schema = schema if isinstance(schema, dict) else None
        self.is_json = self._json_schema is not None
        self._model: Any = None
        is_declared = getattr(tool, "args_schema", None)
        if isinstance(schema, type) and (is_declared or not VARIADIC & get_fields(schema).keys()):
            self._model = _taking_anything_for(schema, frozenset(self._hidden))

    def steps(self, reading: Callable[[], Any]) -> Steps[Any]:
        """Do a reading off the event loop if it may be slow, as a page's JSON Schema can be."""
        return (yield blocking(reading)) if self._json_schema else reading()

    def json_schema(self) -> dict[str, Any]:
        shown: Any = self.tool.tool_call_schema if self.tool and self._model else None
        with suppress(Exception):  # not every type has a schema
            if shown and issubclass(shown, BaseModel):
                schema = dict(shown.model_json_schema(by_alias=False))  # as the values are shown
                for name, part in schema["properties"].items():  # LangChain drops their titles
                    if title := get_fields(self._model)[name].title:
                        part["title"] = title
                return schema
            return self._json_schema or dict(model_json_schema(shown))
        return {"type": "object"}

    def visible(self, args: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in args.items() if name not in self._hidden}

    def read(self, args: Mapping[str, Any], *, strict: bool = False) -> Arguments:
        """As leniently as the tool itself reads them, unless it is for `check`."""
        given = self.visible(args)
        if self._model is None:
            values = with_defaults(self._json_schema, given) if self._json_schema else given
            if values is None and strict and not (self._json_schema or {}).get(IN_PAGE):
                raise InvalidArguments("the defaults in the tool's schema could not be applied")
            return Arguments(given, self.visible(values or given), values is None)
        data = given | {k: v for k, v in self.injected.items() if k in get_fields(self._model)}
        try:
            parsed = _validate(self._model, data, by_name=strict)
        except ValueError as error:
            if not hasattr(error, "errors"):
                raise
            raise InvalidArguments(explain(error), pydantic_field_errors(error)) from None  # type: ignore[arg-type]
        unused = {name for name in VARIADIC - given.keys() if getattr(parsed, name, None) is None}
        return Arguments(given, self.visible({k: v for k, v in parsed if k not in unused}))

    def misfits(self, given: dict[str, Any]) -> str:
        """How they break a JSON Schema, which LangChain does not enforce as it does a model."""
        schema = self._json_schema
        return "; ".join(mismatches(schema, given, quote_values=False)) if schema else ""

    def check(self, args: Mapping[str, Any]) -> Arguments:
        """Also refuses an unknown name, which the tool would drop and then run on a default.

        A field goes by its alias or by its name, which is what LangChain offers the model.
        """
        given = self.visible(args)
        if self._json_schema:
            check_json_arguments(self._json_schema, given, {})
        elif self._model and not _takes_extras(self._model):
            _check_names(given, [name for name in _names(self._model) if name not in self._hidden])
        arguments = self.read(given, strict=True)
        if self._model and "self" in arguments.values:
            raise InvalidArguments("LangChain cannot pass on a field named 'self'; rename it")
        for nested, model in _models_in(self._by_name(given, arguments.values), arguments.values):
            if isinstance(model, BaseModel) and not _takes_extras(type(model)):
                _check_names(nested, _names(type(model)))
        return arguments

    def restore(self, given: dict[str, Any], shown: dict[str, Any]) -> Arguments:
        """The values that were shown, though a validator or a default gives others by now."""
        values = (checked := self.check(given)).values
        arguments = Arguments(given, self._set_to(values, shown), checked.lacks_defaults)
        for name in sorted(arguments.shown.keys() | shown.keys()):
            if name not in shown:
                raise InvalidArguments(f"it now also takes {name!r}, which the reviewer never saw")
            if name not in values or not _same(arguments.shown[name], shown[name]):
                raise InvalidArguments(f"it can no longer be given {name!r} as that was shown")
        return arguments

    def edit(self, given: dict[str, Any], shown: dict[str, Any], edit: dict[str, Any]) -> Arguments:
        """An editor writes the values that the tool gets, so no validator may convert them."""
        before: dict[str, Any] = {}
        with suppress(InvalidArguments):  # the tool has changed, which the edit may make up for
            before = self.check(given).values
        given, edit = self._by_name(given, before), self._by_name(edit, before)
        kept = {name for name in edit.keys() & shown.keys() if _same(edit[name], shown[name])}
        written = _rewritten(given, shown, edit, before)
        read = (checked := self.check(written)).values
        sources = {id(model): source for source, model in _models_in(written, read)}
        for wanted, model in _models_in(edit, read):  # a `default_factory` has given others
            if is_dataclass(model):
                _check_names(wanted, _parts(model))
            was_set = getattr(model, "model_fields_set", sources.get(id(model), ()))
            _assign(model, {k: v for k, v in wanted.items() if k not in was_set})
        values = self._set_to(read, edit)
        for name in (k for k in read if k not in kept and not _same(read[k], values[k])):
            if _is_same_text(read[name], values[name]):
                values[name] = read[name]
            elif self._reads_back(read, name):  # a bound or a correction, which must not be skipped
                why = "the tool would change this value"
                raise InvalidArguments(f"{name}: {why}", [field_error([name], why)])
        return Arguments(written, values, checked.lacks_defaults)

    def bind(self, arguments: Arguments) -> tuple[BaseTool, dict[str, Any]]:
        """The tool and the input to invoke it with, so that it gets exactly these values."""
        assert self.tool is not None
        schema, values = self.tool.args_schema, arguments.values
        if not isinstance(schema, type) or self._reads_back(values):
            return past_langchain(self.tool, values | self.injected)

        def validate(data: dict[str, Any]) -> Any:
            injected = {k: v for k, v in data.items() if k in self._hidden}
            parsed = _validate(schema, arguments.given | injected, by_name=True)
            vars(parsed).update((k, v) for k, v in values.items() if k in vars(parsed))
            return parsed

        return past_langchain(with_validator(self.tool, validate), values | self.injected)

    def arrive_unaided(self, sent: Mapping[str, Any], arguments: Arguments) -> bool:
        """Whether the tool would get these arguments from `sent`, without `bind`."""
        if self.tool and any(is_dropped(self.tool, name) for name in arguments.values):
            return False
        return (plain(sent) if self._json_schema else self.read(sent).shown) == arguments.shown

    def _by_name(self, args: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
        """A copy with no aliases, in the models that `values` has in the same places."""
        args = _renamed(_unpacked(args, lambda leaf: leaf), self._model) if self._model else args
        for nested, model in _models_in(args, values):
            _renamed(nested, type(model))
        return args

    def _reads_back(self, values: dict[str, Any], name: str | None = None) -> bool:
        try:
            again = self.read(values).values
            return bool(again == values if name is None else again[name] == values[name])
        except Exception:
            return False

    def _set_to(self, values: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
        return _fields_set_to(values, wanted, get_fields(self._model) if self._model else {})


def check_json_arguments(schema: Any, args: dict[str, Any], kept: dict[str, Any]) -> None:
    """Leaves out the arguments that have their value in `kept`."""
    properties = found if isinstance(found := schema.get("properties"), dict) else {}
    if properties and not any(map(schema.get, _MORE_NAMES)):
        _check_names(args, list(properties))
    if unchanged := {k: True for k in args.keys() & kept.keys() if _same(args[k], kept[k])}:
        schema = {**schema, "properties": properties | unchanged}
    if problems := field_mismatches(schema, args):
        texts, fields = zip(*problems, strict=True)
        raise InvalidArguments("; ".join(texts), fields)


def _validate(model: Any, data: dict[str, Any], by_name: bool) -> Any:
    if issubclass(model, BaseModel):
        return model.model_validate(data, by_name=by_name or None)
    return model.parse_obj(data)  # Pydantic 1


@lru_cache(maxsize=1024)
def _taking_anything_for(model: type, injected: frozenset[str]) -> type:
    optional: dict[str, Any] = dict.fromkeys(injected & get_fields(model).keys(), (Any, None))
    if optional and issubclass(model, BaseModel):
        return create_model(model.__name__, __base__=model, **optional)
    return model


def _takes_extras(model: type) -> bool:
    return getattr(model, "model_config", {}).get("extra") == "allow"


def _names(model: type) -> dict[str, str]:
    """Each name and alias that it takes, with the name of its field."""
    names = {name: name for name in get_fields(model)}
    for name, field in get_fields(model).items():
        alias = getattr(field, "validation_alias", field.alias)
        names = {str(each): name for each in getattr(alias, "choices", [alias]) if each} | names
    return names


def _renamed(args: dict[str, Any], model: type) -> dict[str, Any]:
    for alias, name in _names(model).items() if issubclass(model, BaseModel) else ():
        if alias != name and alias in args:
            args[name] = args.pop(alias)
    return args


def _rewritten(given: Any, shown: Any, edit: Any, value: Any) -> Any:
    """`given`, changed only where `edit` differs from `shown`, so that what was unset stays so."""
    if isinstance(edit, dict) and isinstance(shown, dict):
        if not isinstance(given, dict) or given.keys() - shown.keys():  # a default, or reshaped
            was_set = getattr(value, "model_fields_set", shown)
            given = {name: part for name, part in shown.items() if name in was_set}
        parts = _parts(value)
        return {
            k: given[k] if is_kept else _rewritten(given.get(k), shown.get(k), v, parts.get(k))
            for k, v in edit.items()
            if not (is_kept := k in shown and _same(shown[k], v)) or k in given
        }
    if isinstance(edit, list) and isinstance(shown, list) and isinstance(value, list | tuple):
        if not isinstance(given, list) or len(given) != len(shown):
            given = [None] * len(shown)
        return [
            item if n is None else _rewritten(given[n], shown[n], item, value[n])
            for item, n in zip(edit, _origins(edit, shown[: len(value)]), strict=True)
        ]
    return edit


def _origins(edit: list[Any], shown: list[Any]) -> Iterator[int | None]:
    """Where each item was: found by its content, or else the most like it of those now gone."""
    texts, old = list(map(canonical, edit)), list(map(canonical, shown))
    places, left = {text: n for n, text in enumerate(old)}, set(texts)
    gone = {n: _traits(shown[n]) for n, text in enumerate(old) if text not in left}
    for n, text in enumerate(texts):
        if old[n : n + 1] == [text] or (n in gone and text not in places and len(old) == len(edit)):
            yield n  # kept or changed where it stands
        elif text in places:
            yield places[text]
        else:
            traits = _traits(edit[n])
            yield max(gone, key=lambda m: (len(gone[m] & traits), -abs(m - n)), default=None)


def _traits(item: Any) -> set[str]:
    return set(map(canonical, _parts(item).items()))


def _check_names(args: Mapping[str, Any], known: Collection[str]) -> None:
    if unknown := args.keys() - known:
        takes = ", ".join(known) or "none"
        raise InvalidArguments(f"it has no argument {min(unknown)!r}; it takes {takes}")


def _parts(value: Any) -> dict[Any, Any]:
    """Those of a dict, a model or a dataclass, with the fields that a dump would exclude."""
    if is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    return dict(value) if isinstance(value, BaseModel | dict) else {}


def _models_in(given: Any, value: Any) -> Iterator[tuple[dict[str, Any], Any]]:
    if isinstance(given, dict):
        if is_dataclass(value) or (isinstance(value, BaseModel) and not hasattr(value, "root")):
            yield given, value
        for name, part in _parts(value).items():
            yield from _models_in(given.get(name), part)
    elif isinstance(given, list) and isinstance(value, list | tuple):
        for pair in zip(given, value, strict=False):
            yield from _models_in(*pair)


def _unpacked(value: Any, leaf: Callable[[Any], Any]) -> Any:
    if isinstance(value, BaseModel) and hasattr(value, "root"):
        return _unpacked(value.root, leaf)
    if isinstance(value, BaseModel | dict):
        return {leaf(key): _unpacked(part, leaf) for key, part in dict(value).items()}
    return [_unpacked(part, leaf) for part in value] if isinstance(value, list) else leaf(value)


def _shown(value: Any) -> Any:
    """The same in every process, so with sets in order and with no memory address."""

    def leaf(part: Any) -> Any:
        if type(part) in (str, int, bool):
            return part
        if is_dataclass(type(part)):
            return _shown(_parts(part))
        if isinstance(part, tuple | deque):
            return _shown(list(part))
        if isinstance(part, set | frozenset):
            return sorted(_shown(list(part)), key=repr)
        shown = plain(part)
        is_repr = isinstance(shown, str) and not isinstance(part, str)
        return re.sub(r" at 0x\w+", "", shown) if is_repr else shown

    return value if type(value) in (str, int, bool) else plain(_unpacked(value, leaf))


def _same(one: Any, other: Any) -> bool:
    """As they are shown, where true is not 1."""
    if one is other:
        return True
    one, other = _shown(one), _shown(other)
    return one == other and (repr(one) == repr(other) or canonical(one) == canonical(other))


def _assign(model: Any, wanted: dict[str, Any]) -> Any:
    """Past its validators, and with no field counted as set."""
    own = vars(model) if isinstance(model, BaseModel) else _parts(model)
    for name, part in _fields_set_to(own, wanted, getattr(type(model), "model_fields", {})).items():
        object.__setattr__(model, name, part)
    return model


def _fields_set_to(values: dict[Any, Any], wanted: dict[str, Any], fields: Any) -> dict[Any, Any]:
    kinds = {key: getattr(fields.get(key), "annotation", None) for key in values if key in wanted}
    return values | {key: _set_to(values[key], wanted[key], kind) for key, kind in kinds.items()}


def _set_to(value: Any, wanted: Any, kind: Any = None) -> Any:
    """`wanted` in the types of `value`, with no validator run; or `value`, if that cannot be."""
    if _same(value, wanted):
        return value
    if (isinstance(value, BaseModel) or is_dataclass(type(value))) and isinstance(wanted, dict):
        return _assign(copy(value), wanted)
    if isinstance(value, dict) and isinstance(wanted, dict) and wanted.keys() <= value.keys():
        return _fields_set_to(value, wanted, {})
    if type(value) in (list, tuple) and isinstance(wanted, list) and len(value) == len(wanted):
        return type(value)(map(_set_to, value, wanted))
    with suppress(Exception):
        return TypeAdapter(kind or type(value)).validate_python(wanted)
    return value


def _is_same_text(one: Any, other: Any) -> bool:
    """But for letter case and spaces, which a validator may tidy."""
    folded = ["".join(str(_shown(each)).casefold().split()) for each in (one, other)]
    return folded[0] == folded[1]
