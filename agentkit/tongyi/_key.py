"""Finds the API key, and the settings that are kept with it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from dotenv import dotenv_values, find_dotenv
from pydantic import SecretStr

from agentkit._errors import AgentConfigError

KEY_VARIABLE = "DASHSCOPE_API_KEY"


def find_api_key() -> str | None:
    """Return the key from the environment, else from the nearest `.env`, else `None`."""
    return _find_variables().get(KEY_VARIABLE)


def resolve_key(argument: object) -> tuple[SecretStr, Mapping[str, str]]:
    """Return the key to use, and the variables that may say where to send it."""
    key = argument.get_secret_value() if isinstance(argument, SecretStr) else argument
    if key is None:
        variables, source = _find_variables(), KEY_VARIABLE
        key = variables.get(KEY_VARIABLE)
    else:
        variables, source = _dashscope_variables(os.environ), "api_key"
    if key is None:
        raise AgentConfigError(
            f"No DashScope API key was found. Set {KEY_VARIABLE} in the environment or in a "
            ".env file saved as UTF-8 (not UTF-16) in the working directory, or pass api_key=. "
            "OPENAI_API_KEY is never used unasked: if it holds your Qwen key, pass "
            'api_key=os.environ["OPENAI_API_KEY"], after dotenv.load_dotenv() if it is in a .env.'
        )
    # The HTTP library would refuse such a header and quote it whole in its error.
    if not isinstance(key, str) or not re.fullmatch(r"[!-~]+", key.strip()):
        raise AgentConfigError(
            f"{source} is empty, or holds a space, a line break or a character outside ASCII "
            "(such as a Chinese quotation mark). Copy the key again from the Model Studio console."
        )
    return SecretStr(key.strip()), variables


def _find_variables() -> dict[str, str]:
    environment = _dashscope_variables(os.environ)
    # A stray .env must not choose the host for a key that came from elsewhere.
    if KEY_VARIABLE in environment:
        return environment
    return _dashscope_variables(_read_dotenv()) | environment


def _read_dotenv() -> Mapping[str, str | None]:
    path = find_dotenv(usecwd=True)
    if not path:
        return {}
    try:
        # Our values are ASCII, so a comment saved in a legacy code page does no harm.
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            return dotenv_values(stream=file)
    except OSError as error:
        raise AgentConfigError(
            f"Cannot read {path}: {error.strerror}. Make it readable, or set {KEY_VARIABLE}."
        ) from error


def _dashscope_variables(variables: Mapping[str, str | None]) -> dict[str, str]:
    return {
        name: value.strip()
        for name, value in variables.items()
        if name.startswith("DASHSCOPE_") and value and value.strip()
    }
