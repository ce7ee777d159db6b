"""Test deadlines, reminders and retries without sleeping."""

from contextlib import AbstractContextManager
from datetime import timedelta

from agentkit._ledger.record import move_clock


class Clock(AbstractContextManager["Clock"]):
    """Moves on the time that `Conversation` and `Inbox` go by, in this process, until it is left.

    Example:
        ```python
        with Clock() as clock:
            clock.advance(timedelta(days=2))
            inbox.sweep()
        ```
    """

    def __init__(self) -> None:
        self._moved = timedelta()

    def advance(self, by: timedelta) -> None:
        """Let time pass.

        Args:
            by: How much.
        """
        move_clock(by)
        self._moved += by

    def __exit__(self, *_: object) -> None:
        self.advance(-self._moved)
