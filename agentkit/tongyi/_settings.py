"""Works out a model's settings: its key, its host, its limits, and which arguments it takes."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from dotenv import dotenv_values, find_dotenv
from langchain_core.language_models import ModelProfile
from pydantic import SecretStr

from agentkit._errors import AgentConfigError
from agentkit._options import require
from agentkit._text import did_you_mean

KEY_VARIABLE = "DASHSCOPE_API_KEY"
# `None`: the region has workspace hosts only. The SDK's own choice is not used because it sends
# those regions, and the US, to Singapore, and lets an environment variable override `region=`.
_SHARED_HOSTS = {
    "cn-beijing": "dashscope.aliyuncs.com",
    "cn-hongkong": "cn-hongkong.dashscope.aliyuncs.com",
    "ap-southeast-1": "dashscope-intl.aliyuncs.com",
    "us-east-1": "dashscope-us.aliyuncs.com",
    "ap-northeast-1": None,
    "eu-central-1": None,
}
_URL = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?(/[^\s?#]*)?")
# The most tokens that a model reads, and that it writes. Together they make its context window.
_LIMITS = {
    **dict.fromkeys(("qwen-plus", "qwen-flash"), (967_232, 32_768)),
    **dict.fromkeys(("qwen3.5-plus", "qwen3.5-flash", "qwen3.6-plus"), (934_464, 65_536)),
    **dict.fromkeys(("qwen3.6-flash", "qwen3.7-max", "qwen3.7-flash"), (934_464, 65_536)),
    **dict.fromkeys(("qwen3.7-plus", "qwen3.8-max", "qwen3.8-flash"), (868_928, 131_072)),
    # Except here: this is the limit that the service's own errors report.
    "qwen-max": (30_720, 8_192),
    # Retired. Without limits, a program that names one could not start and reach its fallback.
    "qwen-turbo": (983_616, 16_384),
    "qwen3-max": (196_608, 65_536),
}
_MULTIMODAL = re.compile(
    r"-vl\b|-omni\b|^qvq|^qwen3\.[5-8]-(plus|flash|\d+b)|^qwen(3\.8-max|3\.7-max-2026-06-08|4-)"
)
# These are set for each request, or would change the shape of the reply.
_RESERVED = ("incremental_output", "n", "result_format", "stream", "tools", "tool_choice")
# Settings of the connection, which would have no effect as DashScope parameters, and the
# argument that sets each. Stock ChatTongyi takes the last two in `model_kwargs`.
_CONNECTION = {
    name: name for name in ("api_key", "base_url", "region", "workspace", "timeout", "max_retries")
} | {"base_address": "base_url", "request_timeout": "timeout"}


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
    if KEY_VARIABLE in environment or not (path := find_dotenv(usecwd=True)):
        return environment
    try:
        # Our values are ASCII, so a comment saved in a legacy code page does no harm.
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            return _dashscope_variables(dotenv_values(stream=file)) | environment
    except OSError as error:
        raise AgentConfigError(
            f"Cannot read {path}: {error.strerror}. Make it readable, or set {KEY_VARIABLE}."
        ) from error


def _dashscope_variables(variables: Mapping[str, str | None]) -> dict[str, str]:
    stripped = {name: (value or "").strip() for name, value in variables.items()}
    return {name: text for name, text in stripped.items() if text and name.startswith("DASHSCOPE_")}


def resolve_endpoint(
    base_url: str | None, region: str | None, workspace: str | None, variables: Mapping[str, str]
) -> tuple[str, str | None]:
    """Return the API's root URL and the workspace. Arguments win over variables."""
    if base_url and region:
        raise AgentConfigError("base_url and region both choose the host. Pass only one of them.")
    if not base_url and not region:
        base_url = variables.get("DASHSCOPE_BASE_URL") or variables.get("DASHSCOPE_HTTP_BASE_URL")
    if workspace := workspace or variables.get("DASHSCOPE_WORKSPACE"):
        is_id = isinstance(workspace, str) and re.fullmatch(r"[A-Za-z0-9_-]+", workspace)
        require(is_id, f"workspace {workspace!r}", "the workspace id in Model Studio, not its name")
    if base_url:
        return _checked_url(base_url), workspace
    region = region or variables.get("DASHSCOPE_REGION", "cn-beijing")
    if region not in _SHARED_HOSTS:
        raise AgentConfigError(f"Unknown region {region!r}. Use one of {', '.join(_SHARED_HOSTS)}.")
    host = f"{workspace}.{region}.maas.aliyuncs.com" if workspace else _SHARED_HOSTS[region]
    if host is None:
        raise AgentConfigError(f"Region {region!r} has no shared host. Pass workspace= as well.")
    return f"https://{host}/api/v1", workspace


def _checked_url(url: str) -> str:
    # Not quoted back: a URL can hold a password, and a key can be passed here by mistake.
    option = "base_url (or DASHSCOPE_BASE_URL)"
    is_url = isinstance(url, str) and _URL.fullmatch(url)
    require(is_url, option, "like https://HOST/api/v1, with no password or query")
    if "/compatible-mode" in url:
        raise AgentConfigError(
            f"{option} names the OpenAI-compatible API, but chat_tongyi speaks the native one. "
            "Replace /compatible-mode/v1 with /api/v1."
        )
    return url.rstrip("/")


def looks_multimodal(model: str) -> bool:
    """Guess whether `model` is served on the multimodal path. A wrong guess costs one request."""
    return _MULTIMODAL.search(model) is not None


def model_profile(model: str) -> ModelProfile:
    """Return the profile of `model`, with token limits only where they are known."""
    # Few models take a JSON schema, so `create_agent` is steered to its tool strategy.
    profile = ModelProfile(tool_calling=True, structured_output=False)
    if looks_multimodal(model):
        profile.update({"image_inputs": True, "image_url_inputs": True})
    # Dated snapshots are left out: their limits can be far below their family's.
    if limits := _LIMITS.get(model.removesuffix("-latest")):
        profile["max_input_tokens"], profile["max_output_tokens"] = limits
    return profile


def check_names(names: Iterable[str], known: Collection[str]) -> None:
    """Refuse an argument that is not known."""
    for name in (name for name in names if name not in known):
        _refuse_connection_setting(name)

        raise AgentConfigError(
            f"Unknown argument {name!r} for chat_tongyi.{did_you_mean(name, known)} To send a "
            f"DashScope parameter as it is, pass model_kwargs={{{name!r}: ...}}."
        )


def check_model_kwargs(names: Iterable[str]) -> None:
    """Refuse the parameters that only the model itself may set."""
    for name in names:
        _refuse_connection_setting(name)
        if name in _RESERVED:
            raise AgentConfigError(f"model_kwargs cannot set {name!r}. Remove it from there.")


def _refuse_connection_setting(name: str) -> None:
    if argument := _CONNECTION.get(name):
        raise AgentConfigError(f"{name!r} cannot be set here. Pass {argument}= to chat_tongyi().")
