"""Chooses the host that a model talks to."""

import re
from collections.abc import Mapping

from agentkit._errors import AgentConfigError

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


def resolve_endpoint(
    base_url: str | None, region: str | None, workspace: str | None, variables: Mapping[str, str]
) -> tuple[str, str | None]:
    """Return the API's root URL and the workspace. Arguments win over variables."""
    if base_url and region:
        raise AgentConfigError("base_url and region both choose the host. Pass only one of them.")
    if not base_url and not region:
        base_url = variables.get("DASHSCOPE_BASE_URL") or variables.get("DASHSCOPE_HTTP_BASE_URL")
    workspace = workspace or variables.get("DASHSCOPE_WORKSPACE")
    if workspace and not (
        isinstance(workspace, str) and re.fullmatch(r"[A-Za-z0-9_-]+", workspace)
    ):
        raise AgentConfigError(
            f"workspace {workspace!r} is not a workspace id. Copy the id, not the name, from the "
            "Model Studio console."
        )
    if base_url:
        return _checked_url(base_url), workspace
    region = region or variables.get("DASHSCOPE_REGION", "cn-beijing")
    return f"https://{_host(region, workspace)}/api/v1", workspace


def _host(region: str, workspace: str | None) -> str:
    if region not in _SHARED_HOSTS:
        raise AgentConfigError(f"Unknown region {region!r}. Use one of {', '.join(_SHARED_HOSTS)}.")
    if workspace:
        return f"{workspace}.{region}.maas.aliyuncs.com"
    if host := _SHARED_HOSTS[region]:
        return host
    raise AgentConfigError(f"Region {region!r} has no shared host. Pass workspace= as well.")


def _checked_url(url: object) -> str:
    # Not quoted back: a URL can hold a password, and a key can be passed here by mistake.
    if not isinstance(url, str) or not _URL.fullmatch(url):
        raise AgentConfigError(
            "base_url (or DASHSCOPE_BASE_URL) must look like https://HOST/api/v1, with no "
            "password or query."
        )
    if "/compatible-mode" in url:
        raise AgentConfigError(
            "base_url (or DASHSCOPE_BASE_URL) names the OpenAI-compatible API, but chat_tongyi "
            "speaks the native one. Replace /compatible-mode/v1 with /api/v1."
        )
    return url.rstrip("/")
