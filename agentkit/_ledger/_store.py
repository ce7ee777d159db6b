"""What a ledger offers for one thread: a lock, and records that stand apart from it."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from agentkit._errors import ThreadBusyError

BAD_URL = "The ledger's URL must look like sqlite:///ledger.db or postgresql://user:password@host/database."
RECEIVED = "received"
REMEMBERED = "remembered"


class Row(NamedTuple):
    """An answer, a cancellation, an attempt, a receipt, a remembered approval or old messages."""

    key: str
    name: str
    status: str
    encoding: str
    value: bytes
    updated_at: datetime


class QuestionRow(NamedTuple):
    """A `question` to the user, a `review` by staff, or an `unknown` outcome for them to settle."""

    thread_id: str
    id: str
    card: str
    kind: str
    agent: str
    user: str | None
    name: str
    status: str
    is_live: bool
    version: int
    asked_at: datetime
    expires_at: datetime | None
    closed_at: datetime | None
    due_at: datetime | None
    notify_at: datetime | None
    encoding: str
    value: bytes


class Lock(Protocol):
    """One caller's hold on a thread, which its death releases. It may block."""

    def try_acquire(self, *, force: bool = False) -> bool:
        """Always false after `release`, which a cancelled task can reach first."""

    def release(self) -> None: ...

    @property
    def is_sure(self) -> bool:
        """Whether `confirm` would return at once."""

    def confirm(self, asked_at: float | None = None) -> None:
        """Raise if the hold was lost by `asked_at` on the monotonic clock, or else by now."""


class ThreadStore(Protocol):
    """Every method may block, and may be called from any thread."""

    @property
    def lock(self) -> Lock: ...

    def read(self, keys: Collection[str]) -> list[Row]: ...

    def scan(self, prefix: str, statuses: Collection[str]) -> list[Row]: ...

    def deleted(self, keys: Collection[str]) -> set[str]:
        """Those of the keys whose receipts were deleted with the thread."""

    def add(self, rows: Sequence[Row], *, replace: bool = False) -> None:
        """Store all of the rows or none, and only while the thread is held."""

    def amend(self, row: Row) -> None:
        """Note how an attempt ended, even if the hold is lost, and only then raise for that."""

    def remove(self, keys: Collection[str]) -> None: ...

    def questions(self, ids: Collection[str]) -> list[QuestionRow]:
        """Those with these ids, and all the live ones that are for staff."""

    def add_questions(self, rows: Sequence[QuestionRow]) -> None:
        """A question that is already there stays as it was asked."""

    def close_questions(self, *, but: Collection[str]) -> None: ...

    def mark_running(
        self, agent: str, user: str | None, due_at: datetime | None, tries: int
    ) -> bool:
        """Leave word of a run, for a sweep to find. Returns whether an earlier one had left its."""

    def marked_user(self) -> str | None:
        """Whose run was cut short, if one was."""

    def tries(self) -> int:
        """How often sweeps have tried to finish the run."""

    def unmark(self) -> None: ...

    def delete_questions(self) -> None: ...

    def delete_all(self, receipts: Collection[str] = ()) -> None:
        """Keeps hashes of its receipts' keys and of those given, so that no tab can replay them."""

    def settle(self) -> None:
        """The run is over, so that nothing will read its answers and attempts again."""


def tombstone(thread_id: str, key: str = "") -> str:
    return hashlib.sha256(ascii(("deleted", thread_id, key)).encode()).hexdigest()


def lost_hold() -> ThreadBusyError:
    return ThreadBusyError("This run no longer holds its thread. Call recover() to continue it.")


class Index(Protocol):
    """One agent's questions across threads. Each query has an index, and each method may block."""

    def get(self, thread_id: str, question_id: str) -> QuestionRow | None: ...

    def by_card(self, card: str) -> QuestionRow | None: ...

    def by_id(self, question_id: str) -> QuestionRow | None: ...

    def open(self, kind: str, after: tuple[datetime, str] | None, limit: int) -> list[QuestionRow]:
        """Oldest first."""

    def closed(
        self,
        by: str | None,
        name: str | None,
        since: datetime | None,
        before: tuple[datetime, str] | None,
        limit: int,
    ) -> list[QuestionRow]:
        """Newest first."""

    def overdue(self, time: datetime) -> list[QuestionRow]:
        """The reviews that are open past their deadline."""

    def of_thread(self, thread_id: str) -> tuple[list[QuestionRow], int]:
        """What it has with staff, and a count that grows with each outcome, an unknown one too."""

    def to_announce(self, time: datetime, limit: int) -> list[QuestionRow]: ...

    def due_threads(self, time: datetime, only: str | None = None) -> dict[str, str | None]:
        """The threads where something is owed, each with its user."""

    def replace(self, row: QuestionRow, votes: Sequence[Mapping[str, Any]] = ()) -> bool:
        """Store the row with its new decisions, unless it has changed since it was read."""
