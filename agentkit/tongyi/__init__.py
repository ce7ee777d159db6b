"""Qwen models on Alibaba Cloud's DashScope service.

The SDK is slow to import, so it loads on the first call of either function.
"""

from typing import Any

from langchain_core.language_models import BaseChatModel
from pydantic import SecretStr

from agentkit.tongyi._settings import find_api_key as find_api_key
from agentkit.tongyi._tokens import count_tokens

__all__ = ["chat_tongyi", "count_tokens"]


def chat_tongyi(
    model: str = "qwen-max",
    *,
    api_key: str | SecretStr | None = None,
    base_url: str | None = None,
    region: str | None = None,
    workspace: str | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
    enable_thinking: bool | None = None,
    timeout: float = 300,
    max_retries: int = 2,
    **options: Any,
) -> BaseChatModel:
    """Make a `ChatTongyi` that streams, reports usage and raises typed errors.

    Args:
        model: The model's name on DashScope.
        api_key: Defaults to `DASHSCOPE_API_KEY` in the environment, then in the nearest
            `.env` at or above the working directory.
        base_url: The root of the native API, such as `https://HOST/api/v1`.
        region: The region that issued the key, such as `"ap-southeast-1"`. Beijing if unset.
        workspace: A Model Studio workspace id, to use that workspace's own host.
        temperature: From 0 up to, but not including, 2.
        max_tokens: The most tokens in one reply.
        enable_thinking: Turns thinking mode on or off. If unset, the model decides.
        timeout: Seconds of silence from the service before a call fails.
        max_retries: Further attempts after throttling or a server fault.
        **options: `top_p`, `seed`, `stop`, `thinking_budget`, `parallel_tool_calls`,
            `model_kwargs` (other DashScope parameters, sent as given), and the fields of every
            LangChain chat model, such as `profile`, `cache` and `rate_limiter`.

    Returns:
        An instance of a `ChatTongyi` subclass.

    Raises:
        AgentConfigError: There is no key, or an argument is unknown or out of range.

    Example:
        ```python
        agent = create_agent(chat_tongyi("qwen-plus", temperature=0), tools=[get_weather])
        agent.invoke({"messages": "北京今天天气怎么样？"})
        ```
    """
    given = {name: value for name, value in locals().items() if name != "options"}
    from agentkit.tongyi._model import ChatQwen

    return ChatQwen(**given, **options)
