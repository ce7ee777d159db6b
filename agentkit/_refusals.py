"""Tell from an error what has happened: a provider's refusal, or a request with no answer."""

import re
from collections.abc import Iterator

from langchain_core.exceptions import ContextOverflowError, ModelError, ModelInvalidRequestError
from langchain_core.messages import BaseMessage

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


def has_signed_thought(message: BaseMessage) -> bool:
    return isinstance(message.content, list) and any(map(is_signed_thought, message.content))


def is_about_signatures(error: BaseException) -> bool:
    """Whether a request was refused for a signed thought that is missing or no longer fits."""
    return is_refused_request(error) and bool(_COMPLAINT.search(str(error)))


# By name, as each client library has classes of its own.
_NO_ANSWER = re.compile(
    r"Time[dD]?[oO]ut|DeadlineExceeded|Disconnect|^(API)?Connection|Client(Connection|Payload)"
    r"|^(Remote)?ProtocolError|^(Read|Write)Error|IncompleteRead|ChunkedEncoding|^EOFError"
    r"|(Closed|Broken)Resource|EndOfStream|CancelledError"
)
_NEVER_SENT = re.compile(r"ConnectionRefused|Connect(Error|Timeout)|PoolTimeout|gaierror")
_SURELY_SENT = re.compile(r"Disconnect|ConnectionReset|Read(Error|Timeout)|RemoteProtocol")
_DATABASE_DOWN = re.compile("^OperationalError")
_LOST = re.compile(r"(?i)connection.*\b(lost|closed|reset)|(lost|closed) (the )?connec|timed out")
# The timeouts of gateways and of Cloudflare, and MCP's closed connection and timeout.
_CODES = (502, 504, 524, -32000, -32001)


def got_no_answer(error: BaseException) -> bool:
    """Whether a request may have arrived though no answer came, as after a timeout."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(got_no_answer, error.exceptions))
    if never_connected(error):
        return False
    causes = list(_with_causes(error))
    holders = [*causes, *(getattr(each, "response", None) for each in causes)]
    codes = (getattr(each, key, 0) for each in holders for key in ("status_code", "status", "code"))
    is_lost = any(_LOST.search(str(each)[:500]) for each in causes)
    return is_lost or _is_named(_NO_ANSWER, error) or any(code in _CODES for code in codes)


def never_connected(error: BaseException) -> bool:
    """A tool's own second try may be refused after its first has been lost."""
    return _is_named(_NEVER_SENT, error) and not _is_named(_SURELY_SENT, error)


def is_an_outage(error: BaseException) -> bool:
    """Whether a server or a database cannot be reached just now."""
    return got_no_answer(error) or never_connected(error) or _is_named(_DATABASE_DOWN, error)


def _is_named(names: re.Pattern[str], error: BaseException) -> bool:
    kinds = (kind for each in _with_causes(error) for kind in type(each).__mro__)
    return any(names.search(kind.__name__) for kind in kinds)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """`raise ... from None` says that the tool knows better than what it caught."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__
