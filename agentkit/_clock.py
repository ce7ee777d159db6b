"""The time that deadlines, reminders and retries go by. Tests can move it on."""

from datetime import UTC, datetime, timedelta

_ahead = timedelta()


def now() -> datetime:
    return datetime.now(UTC) + _ahead


def timestamp(time: datetime | None = None) -> str:
    return (time or now()).isoformat(timespec="milliseconds")


def move_clock(by: timedelta = timedelta()) -> timedelta:
    """Returns how far ahead it then is."""
    global _ahead
    _ahead += by
    return _ahead
