"""The errors that agentkit raises on purpose, and its logger. Import the errors from `agentkit`."""

import logging
from collections.abc import Iterable
from typing import Any, TypedDict

logger = logging.getLogger("agentkit")

_MAX_ERRORS = 20
# Pydantic's names for the rules that JSON Schema also has.
_KEYWORDS = {
    "missing": "required",
    "greater_than": "exclusiveMinimum",
    "greater_than_equal": "minimum",
    "less_than": "exclusiveMaximum",
    "less_than_equal": "maximum",
    "string_too_short": "minLength",
    "string_too_long": "maxLength",
    "string_pattern_mismatch": "pattern",
    **dict.fromkeys(("enum", "literal_error"), "enum"),
    **dict.fromkeys(("int_parsing", "int_from_float", "int_type", "float_parsing"), "type"),
}


class FieldError(TypedDict):
    path: list[str | int]
    message: str
    rule: str | None


def field_error(path: Iterable[str | int], message: str, rule: str | None = None) -> FieldError:
    return {"path": list(path), "message": message, "rule": rule}


def pydantic_field_errors(error: Any) -> list[FieldError]:
    return [
        field_error(e["loc"], e["msg"].removeprefix("Value error, "), _KEYWORDS.get(e["type"]))
        for e in error.errors()[:_MAX_ERRORS]
    ]


class AgentKitError(Exception):
    """Base class of agentkit's errors.

    Attributes:
        retry_in: Set if an approved call has met a passing obstacle: the seconds to wait before
            `recover()` runs it.
    """

    retry_in: float | None = None


class AgentConfigError(AgentKitError, ValueError):
    """An agent, a middleware, a model or a client tool is set up wrongly."""


class HookMistakeError(AgentConfigError):
    """Found as a hook runs. agentkit's `create_agent` lets no retry or fallback hide it."""


class InvalidAnswerError(AgentKitError, ValueError):
    """An answer does not fit its question, which stays open.

    Args:
        args: The message.
        fields: For each argument that was refused, its `path`, a `message`, and the JSON Schema
            keyword that it broke as `rule`, or `None`. The values are left out.
    """

    def __init__(self, *args: object, fields: Iterable[FieldError] = ()) -> None:
        super().__init__(*args)
        self.fields = list(fields)


class StaleAnswerError(AgentKitError):
    """An answer names a question that is not open on this thread."""


class ThreadBusyError(AgentKitError):
    """Another caller is running this thread. Nothing was changed; try again."""


class NotAllowedError(AgentKitError):
    """This person may not do that, or not while a review or an unknown outcome is open."""


class OutcomeUnknownError(AgentKitError):
    """For a tool to raise when its effect may have happened, as after a timeout."""


class LimitExceededError(AgentKitError):
    """A guard ended the run, where it could not or was told not to end it with a message."""


def missing_extra(feature: str, extra: str) -> ImportError:
    return ImportError(
        f"{feature} needs agentkit's {extra!r} extra. If you installed from git, run: "
        f'pip install "agentkit-middleware[{extra}] @ git+<its URL>". In a clone, run: '
        f'pip install ".[{extra}]"'
    )


class HistoryLostError(AgentConfigError):
    """A `CompactState` thread has been pruned."""


def history_lost(key: str) -> HistoryLostError:
    return HistoryLostError(
        f"This thread's {key!r} cannot be rebuilt: CompactState needs its earlier checkpoints, and "
        "they are gone. Restore them, or call its Conversation's delete(force=True). If you prune, "
        "or the checkpointer keeps only the latest, do not use CompactState."
    )
