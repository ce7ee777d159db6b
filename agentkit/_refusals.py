"""Tell what a model's provider has refused, and would refuse again."""

import re

from langchain_core.exceptions import ContextOverflowError, ModelError, ModelInvalidRequestError

from agentkit._errors import AgentConfigError
from agentkit._upstream import came_from_a_tool

# Gemini answers a wrong key with a 400, as Anthropic does an empty account.
_ACCOUNT = r"(?i)API_KEY_INVALID|API key (not valid|not found|expired)|credit balance is too low"


def is_refused_request(error: BaseException) -> bool:
    """Whether the provider refused what it was sent, and would again. No outage or key is that."""
    if came_from_a_tool(error) or re.search(_ACCOUNT, str(error)):
        return False
    if isinstance(error, ModelError):
        is_about_the_request = isinstance(error, ModelInvalidRequestError | ContextOverflowError)
        return is_about_the_request and not isinstance(error, AgentConfigError)
    return getattr(error, "status_code", None) in (400, 413, 415, 422)


_THOUGHTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_COMPLAINT = re.compile(r"thought.?signature|thinking\W+blocks?\b|reasoning_content", re.IGNORECASE)


def is_signed_thought(block: object) -> bool:
    """In a provider's own shape or in LangChain's standard one."""
    if not isinstance(block, dict):
        return False
    kind = block.get("type")
    if kind == "non_standard":
        return is_signed_thought(block.get("value"))
    if kind not in _THOUGHTS:
        return False
    holders = (each for each in (block, block.get("extras"), block.get(kind)) if type(each) is dict)
    return kind == "redacted_thinking" or any(each.get("signature") for each in holders)


def is_about_signatures(error: BaseException) -> bool:
    """Whether a request was refused for a signed thought that is missing or no longer fits."""
    return is_refused_request(error) and bool(_COMPLAINT.search(str(error)))
