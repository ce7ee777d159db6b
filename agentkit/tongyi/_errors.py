"""Turns the SDK's failures into LangChain's typed model errors.

Each is also a `DashScopeError`, which gives it `code`, `status_code` and `request_id`. A class's
`hint` is added to the message of a failure.
"""

import re

import httpx
from dashscope.errors import APIConnectionError, APITimeoutError, DashScopeError
from langchain_core import exceptions
from pydantic import SecretStr

from agentkit._errors import AgentConfigError


class QwenAuthenticationError(DashScopeError, exceptions.ModelAuthenticationError):
    """The key is wrong, or from another region."""

    hint = "Check the key, and that region= names the region that issued it."


class QwenPermissionDeniedError(DashScopeError, exceptions.ModelPermissionDeniedError):
    """The account may not use this model, or is unpaid."""

    hint = "Check the account's bills and access, and if the model is retired."


class QwenInvalidRequestError(DashScopeError, exceptions.ModelInvalidRequestError):
    """The request is malformed, or was stopped by moderation."""


class QwenConfigError(QwenInvalidRequestError, AgentConfigError):
    """A call has a wrong option. As a model error it passes through `ModelRetryMiddleware`."""


class QwenContextOverflowError(QwenInvalidRequestError, exceptions.ContextOverflowError):
    """The input is too long."""


class QwenNotFoundError(DashScopeError, exceptions.ModelNotFoundError):
    """There is no such model."""

    hint = "Check the model's name, if it is retired, the region, and base_url's ending, /api/v1."


class QwenRateLimitError(DashScopeError, exceptions.ModelRateLimitError):
    """The account is throttled."""


class QwenAPIError(DashScopeError, exceptions.ModelAPIError):
    """The service failed."""


class QwenConnectionError(DashScopeError, exceptions.ModelConnectionError):
    """The service cannot be reached."""

    hint = "Check the network, any proxy and base_url."


class QwenTimeoutError(DashScopeError, exceptions.ModelTimeoutError):
    """The service went silent."""

    hint = "Try again, or raise timeout=."


class QwenIncompleteStreamError(DashScopeError, exceptions.IncompleteStreamError):
    """The reply stopped short."""

    hint = "The reply is incomplete; try again."


class QwenRefusalError(DashScopeError, exceptions.ModelRefusalError):
    """The model would not make a tool call that was required."""


# The code decides before the status, which is 200 for an error inside a stream.
# The first row with a part of the code wins.
_BY_CODE: tuple[tuple[tuple[str, ...], type[DashScopeError]], ...] = (
    (("InvalidParameter", "DataInspectionFailed"), QwenInvalidRequestError),
    (("InvalidApiKey",), QwenAuthenticationError),
    (("AccessDenied", "Arrearage", "FreeTierOnly"), QwenPermissionDeniedError),
    # These come as 429, but waiting does not pay a bill.
    (("BillOverdue", "CommodityNotPurchased", "BudgetLimitExceeded"), QwenPermissionDeniedError),
    (("ModelNotFound", "Model.NotExist", "WorkSpaceNotFound"), QwenNotFoundError),
    (("Throttling", "LimitRequests", "ResourceExhausted", "ServiceOverloaded"), QwenRateLimitError),
    (("InternalError", "SystemError", "TimeOut", "Timeout", "Unavailable"), QwenAPIError),
    (("ModelServingError", "ModelServiceFailed"), QwenAPIError),
)
_BLAMES_THE_REQUEST = re.compile(r"Invalid|BadRequest|Unsupported|Blocked|Infringement")
_BY_STATUS: dict[int | None, type[DashScopeError]] = {
    401: QwenAuthenticationError,
    403: QwenPermissionDeniedError,
    404: QwenNotFoundError,
    408: QwenTimeoutError,
    429: QwenRateLimitError,
}


def typed_error(error: Exception, key: SecretStr) -> DashScopeError:
    """Return the model error for a failure, with the key removed in case it was echoed."""
    if isinstance(error, DashScopeError) and isinstance(error, exceptions.ModelError):
        return error
    kind = _classify(error)
    source = error if isinstance(error, DashScopeError) else DashScopeError(repr(error))
    message = str(source.message).replace(key.get_secret_value(), "***")
    return kind(
        f"{message} ({kind.hint})" if hasattr(kind, "hint") else message,
        code=source.code,
        status_code=source.status_code,
        request_id=source.request_id,
        headers={name: value for name, value in source.headers.items() if name == "retry-after"},
    )


def _classify(error: Exception) -> type[DashScopeError]:
    if isinstance(error, APITimeoutError | httpx.TimeoutException):
        return QwenTimeoutError
    # Once a stream is open the SDK lets httpx's errors through.
    if isinstance(error, httpx.NetworkError | httpx.ProtocolError):
        return QwenIncompleteStreamError
    # This includes an answer that is no stream at all, such as a proxy's login page.
    if isinstance(error, APIConnectionError | httpx.TransportError):
        return QwenConnectionError
    # A broken frame has no status.
    if not isinstance(error, DashScopeError) or error.status_code is None:
        return QwenIncompleteStreamError
    if "Range of input length" in str(error):
        return QwenContextOverflowError
    if "Model not exist" in str(error):
        return QwenNotFoundError
    # It has the code of a throttle.
    if "Free allocated quota exceeded" in str(error):
        return QwenPermissionDeniedError
    for parts, kind in _BY_CODE:
        if any(part in str(error.code) for part in parts):
            return kind
    # With neither a status nor a code that blames the request, it must not be taken as refused.
    is_unexplained = error.status_code == 200 and not _BLAMES_THE_REQUEST.search(str(error.code))
    if error.status_code >= 500 or is_unexplained:
        return QwenAPIError
    return _BY_STATUS.get(error.status_code, QwenInvalidRequestError)
