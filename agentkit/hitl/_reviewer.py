"""An inbox as one person may see it, for a server that shows it to them."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from agentkit._calls.decisions import is_same_person
from agentkit._steps import Steps
from agentkit.hitl._case import Case
from agentkit.hitl._desk import Desk
from agentkit.hitl._inbox import Inbox
from agentkit.hitl._view import ThreadView
from agentkit.hitl._voting import can_approve

Place = tuple[datetime, str]
"""In a list: the time that it is ordered by, and the card."""


def desk_of(inbox: Inbox) -> Desk:
    return inbox._desk


@dataclass(frozen=True)
class Reviewer:
    """The methods that return cases block."""

    desk: Desk
    name: str
    roles: Collection[str]

    def may_see(self, case: Case) -> bool:
        if not case.seats:  # the unknown outcome of a call that its user approved
            return True
        # An edit that sheds a seat does not hide the review from those who were asked.
        seats = {*case.seats, *case.question.get("reviewers", ())}
        return not is_same_person(self.name, case.user) and not seats.isdisjoint(self.roles)

    def can_decide(self, case: Case) -> bool:
        return case.is_open and not case.is_overdue and can_approve(case, self.name, self.roles)

    def find(self, kind: str, case_id: str) -> Case | None:
        case = self.desk.cases.by_id(case_id)
        return case if case and case.kind == kind and self.may_see(case) else None

    def pending(self, after: Place | None, limit: int) -> list[Case]:
        return self.desk.open_cases("review", after, limit, self.can_decide)

    def unknown(self, after: Place | None, limit: int) -> list[Case]:
        return self.desk.open_cases("unknown", after, limit, self.may_see)

    def history(
        self,
        by: str | None,
        name: str | None,
        since: datetime | None,
        before: Place | None,
        limit: int,
    ) -> list[Case]:
        cases = self.desk.cases
        read = partial(cases.index.closed, by, name, since)
        page: list[Case] = []
        while len(page) < limit and (rows := read(before, max(limit, 100))):
            page += filter(self.may_see, cases.readable(rows))
            assert rows[-1].closed_at is not None
            before = rows[-1].closed_at, rows[-1].card
        return page[:limit]

    def thread_of(self, case: Case) -> Steps[ThreadView]:
        """It takes no lock, so a run in progress neither holds it up nor is held up."""
        return self.desk.thread(case.thread_id, case.user).view()
