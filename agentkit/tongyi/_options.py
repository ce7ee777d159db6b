"""Checks the options of a model and of a call."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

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
# These have arguments of their own, or would change the shape of the reply.
_RESERVED = (
    "api_key",
    "incremental_output",
    "n",
    "result_format",
    "stream",
    "tools",
    "tool_choice",
)


def describe_unknown(names: Iterable[str], known: Collection[str]) -> str | None:
    """Explain the first of `names` that is not known, or return `None` if all are."""
    for name in names:
        if name not in known:
            guess = "".join(f" Did you mean {m!r}?" for m in get_close_matches(name, known, n=1))
            return (
                f"Unknown argument {name!r} for chat_tongyi.{guess} To send a DashScope parameter "
                f"as it is, pass model_kwargs={{{name!r}: ...}}."
            )
    return None


def check_model_kwargs(model_kwargs: Mapping[str, Any]) -> None:
    """Refuse the parameters that only the model itself may set."""
    for name in _RESERVED:
        if name in model_kwargs:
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
