"""A moving window of calls, kept by the `limits` library."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, cast

from limits import parse_many
from limits.errors import ConfigurationError, StorageError
from limits.storage import Storage, storage_from_string
from limits.strategies import MovingWindowRateLimiter

from ..._errors import AgentConfigError, AgentKitError, missing_extra
from ..._options import require

_SECONDS_TO_KEEP_A_TURN = 30 * 24 * 3600
_SHORTEST_DELAY = 0.01
_REDIS: dict[str, Any] = {"socket_timeout": 10, "socket_connect_timeout": 10}


class Window:
    """Every method may block."""

    def __init__(self, limit: str, url: str) -> None:
        try:
            (self.limit,) = parse_many(limit)
        except ValueError:
            raise AgentConfigError(
                f"RateLimitMiddleware cannot read the limit {limit!r}. Give one such as "
                "'10/minute' or '100 per 2 hours'; for several, list several middleware."
            ) from None
        require(self.limit.amount > 0, "RateLimitMiddleware's limit", "at least one call")
        self._storage = _open(url)
        self._limiter = MovingWindowRateLimiter(self._storage)

    def take_turn(self, task: str, caller: str) -> float:
        """Count a call and return 0, or else the seconds until there may be room for it."""
        with _reporting_faults():
            if self._storage.get(f"agentkit/{task}"):
                self._storage.clear(f"agentkit/{task}")
                return 0
            if self._limiter.hit(self.limit, "agentkit", caller):
                return 0
            opens = self._limiter.get_window_stats(self.limit, "agentkit", caller).reset_time
        return max(opens - time.time(), 0) + _SHORTEST_DELAY

    def keep_turn(self, task: str) -> None:
        """Let a paused call come back uncounted."""
        with _reporting_faults():
            self._storage.incr(f"agentkit/{task}", _SECONDS_TO_KEEP_A_TURN)


def _open(url: str) -> Storage:
    # No error here repeats the URL, which may hold a password.
    expected = "RateLimitMiddleware's storage must be memory:// or a URL such as redis://host:6379."
    if not isinstance(url, str) or not url.startswith(("memory://", "redis")):
        raise AgentConfigError(expected)
    on_redis = url.startswith("redis")
    if on_redis and not find_spec("redis"):
        raise missing_extra("A rate limit on Redis", "redis")
    try:
        storage = storage_from_string(url, wrap_exceptions=True, **(_REDIS if on_redis else {}))
    except (ConfigurationError, ValueError):
        raise AgentConfigError(expected) from None
    return cast("Storage", storage)


@contextmanager
def _reporting_faults() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        raise AgentKitError(
            f"The rate limit's storage failed: {error.storage_error} No call passes until it works."
        ) from error
