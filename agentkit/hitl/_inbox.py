"""Where staff decide, and where nothing waits for ever."""

from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime, timedelta
from typing import Any

from agentkit._ledger import Ledger
from agentkit._options import accepts, require
from agentkit._steps import arun, run
from agentkit._upstream import Graph
from agentkit.hitl._conversation import checked_saver
from agentkit.hitl._desk import Desk
from agentkit.hitl._reviews import InboxEvent, Review, UnknownCall
from agentkit.hitl._types import Answer


class Inbox:
    """The reviews and unknown outcomes of all of one agent's threads. Make one in each process.

    Call `sweep()` every few seconds. Methods that start with `a` are async twins. Each function
    that you pass may be async.

    Args:
        agent: The agent that the threads run. Agents that share a ledger need different `name`s.
        ledger: The ledger that their `Conversation`s use.
        roles: `roles(name)` returns the roles that a person holds now.
        context: `context(user)` returns the runtime context for a run on that user's thread.
        notify: `notify(event)` is given each `InboxEvent` by `sweep()`, at least once.
        remind_every: How often `notify` is reminded of what is still open. `None` is never.
        wait_for_user: How long a detached review's outcome waits for a question that the user
            has open. Then that question is cancelled.

    Example:
        ```python
        inbox = Inbox(agent, ledger=ledger, roles={"li": ["staff"]}.get)
        for call in inbox.pending(by="li"):
            inbox.decide(call.approve(by="li"))
        inbox.sweep()
        ```
    """

    def __init__(
        self,
        agent: Graph,
        *,
        ledger: Ledger,
        roles: Callable[[str], Iterable[str] | Awaitable[Iterable[str] | None] | None],
        context: Callable[[Any], Any] | None = None,
        notify: Callable[[InboxEvent], Any] | None = None,
        remind_every: timedelta | None = timedelta(hours=4),
        wait_for_user: timedelta = timedelta(minutes=5),
    ) -> None:
        require(isinstance(ledger, Ledger), "Inbox's ledger", 'a Ledger("sqlite:///ledger.db")')
        checked_saver(agent, ledger)
        for option, given in {"roles": roles, "context": context, "notify": notify}.items():
            is_left_out = given is None and option != "roles"
            is_function = callable(given) and accepts(given, 1)
            require(is_left_out or is_function, f"Inbox's {option}", "a function of one argument")
        is_period = isinstance(remind_every, timedelta) and remind_every > timedelta()
        require(is_period or remind_every is None, "Inbox's remind_every", "a timedelta or None")
        require(isinstance(wait_for_user, timedelta), "Inbox's wait_for_user", "a timedelta")
        self._desk = Desk(agent, ledger, roles, context, notify, remind_every, wait_for_user)

    def pending(
        self, by: str | None = None, *, after: Review | None = None, limit: int = 100
    ) -> list[Review]:
        """The open reviews, oldest first.

        Args:
            by: Only those in which this person can fill a seat.
            after: The last one of the previous page.
            limit: The size of a page, up to 1,000.
        """
        return run(self._desk.pending(by, after, limit))

    def decide(self, answer: Answer) -> Review:
        """Store one person's decision, and return the review as it then stands.

        The decision that closes a review runs its thread. If that is busy or fails, `sweep()` does.

        Args:
            answer: Made by a pending review, as in `call.approve(by="li")`.

        Raises:
            NotAllowedError: This person may not decide it.
            StaleAnswerError: It has been closed or edited, or this person has approved it already.
            InvalidAnswerError: The answer does not fit, or the agent cannot carry it out.
        """
        return run(self._desk.decide(answer))

    def sweep(self) -> None:
        """Close what has expired, deliver what is owed, recover dead runs, and notify.

        Many workers may do so at once. A thread that fails is logged, and tried again later.
        """
        run(self._desk.sweep())

    def unknown(self, *, after: UnknownCall | None = None, limit: int = 100) -> list[UnknownCall]:
        """The approved calls whose outcome is unknown, oldest first.

        Args:
            after: The last one of the previous page.
            limit: The size of a page, up to 1,000.
        """
        return run(self._desk.unknown(after, limit))

    def resolve(self, id: str, *, happened: bool, by: str, result: Any = None) -> None:
        """Record what the outside system says of an unknown outcome, and tell the model.

        Args:
            id: That of the `UnknownCall`.
            happened: Whether the call took effect.
            by: Someone who could have filled one of its seats.
            result: Text or JSON for the model, such as a receipt.
        """
        run(self._desk.resolve(id, happened, by, result))

    def history(
        self,
        by: str | None = None,
        name: str | None = None,
        since: datetime | None = None,
        *,
        after: Review | None = None,
        limit: int = 100,
    ) -> list[Review]:
        """The closed reviews with their decisions and outcomes, newest first.

        Args:
            by: Only those in which this person decided.
            name: Only those of this tool.
            since: Only those closed at this time or later. With no zone, it is local time.
            after: The last one of the previous page.
            limit: The size of a page, up to 1,000.
        """
        return run(self._desk.history(by, name, since, after, limit))

    async def apending(
        self, by: str | None = None, *, after: Review | None = None, limit: int = 100
    ) -> list[Review]:
        """`pending`, for async code."""
        return await arun(self._desk.pending(by, after, limit))

    async def adecide(self, answer: Answer) -> Review:
        """`decide`, for async code."""
        return await arun(self._desk.decide(answer))

    async def asweep(self) -> None:
        """`sweep`, for async code."""
        await arun(self._desk.sweep())

    async def aunknown(
        self, *, after: UnknownCall | None = None, limit: int = 100
    ) -> list[UnknownCall]:
        """`unknown`, for async code."""
        return await arun(self._desk.unknown(after, limit))

    async def aresolve(self, id: str, *, happened: bool, by: str, result: Any = None) -> None:
        """`resolve`, for async code."""
        await arun(self._desk.resolve(id, happened, by, result))

    async def ahistory(
        self,
        by: str | None = None,
        name: str | None = None,
        since: datetime | None = None,
        *,
        after: Review | None = None,
        limit: int = 100,
    ) -> list[Review]:
        """`history`, for async code."""
        return await arun(self._desk.history(by, name, since, after, limit))
