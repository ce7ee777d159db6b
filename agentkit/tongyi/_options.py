"""Checks the options of a model and of a call."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from agentkit.tongyi._errors import QwenConfigError

# Fields of the model that are sent as DashScope parameters of the same name.
SAMPLING = (
    "temperature",
    "top_p",
    "max_tokens",
    "seed",
    "stop",
    "enable_thinking",
    "thinking_budget",
)
# These are set for each request, or would change the shape of the reply.
_RESERVED = ("incremental_output", "n", "result_format", "stream", "tools", "tool_choice")
# Settings of the connection, which would have no effect as DashScope parameters, and the
# argument that sets each. Stock ChatTongyi takes the last two in `model_kwargs`.
_CONNECTION = {
    name: name for name in ("api_key", "base_url", "region", "workspace", "timeout", "max_retries")
} | {"base_address": "base_url", "request_timeout": "timeout"}


def describe_unknown(names: Iterable[str], known: Collection[str]) -> str | None:
    """Explain the first of `names` that is not known, or return `None` if all are."""
    for name in names:
        if name not in known:
            if name in _CONNECTION:
                return f"{name!r} cannot be set here. Pass {_CONNECTION[name]}= to chat_tongyi()."
            guess = "".join(f" Did you mean {m!r}?" for m in get_close_matches(name, known, n=1))
            return (
                f"Unknown argument {name!r} for chat_tongyi.{guess} To send a DashScope parameter "
                f"as it is, pass model_kwargs={{{name!r}: ...}}."
            )
    return None


def describe_invalid(error: ValidationError) -> str:
    """Explain which arguments are out of range, without quoting their values."""
    problems = "; ".join(f"{e['loc'][0]}: {e['msg']}" for e in error.errors())
    return f"Invalid argument for chat_tongyi. {problems}."


def check_model_kwargs(model_kwargs: Mapping[str, Any]) -> None:
    """Refuse the parameters that only the model itself may set."""
    for name in model_kwargs:
        if name in _CONNECTION:
            raise QwenConfigError(
                f"model_kwargs cannot set {name!r}. Pass {_CONNECTION[name]}= to chat_tongyi()."
            )
        if name in _RESERVED:
            raise QwenConfigError(f"model_kwargs cannot set {name!r}. Remove it from model_kwargs.")


def tool_parameters(
    tools: Sequence[Mapping[str, Any]], choice: Any, parallel: bool
) -> tuple[dict[str, Any], bool]:
    """Return the parameters that offer `tools`, and whether the model must call one."""
    if isinstance(choice, Mapping):
        choice = choice.get("function", {}).get("name", choice)
    optional = choice in (None, False, "auto", "none")
    if not optional:
        names = [tool["function"]["name"] for tool in tools]
        if choice not in (True, "any", "required"):
            tools = [tool for tool in tools if tool["function"]["name"] == choice]
        if not tools:
            raise QwenConfigError(
                f'tool_choice={choice!r} matches no bound tool. Use "auto", "none", "any" or '
                f"one of {names}."
            )
    if not tools:
        return {}, False
    parameters = {"tools": list(tools), "parallel_tool_calls": parallel}
    if choice == "none":
        parameters["tool_choice"] = "none"
    return parameters, not optional
