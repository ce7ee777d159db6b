"""Read and change cases. No thread's lock is needed, so a decision never waits for a run."""

import logging
from collections.abc import Callable, Iterable
from copy import deepcopy
from datetime import datetime
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from agentkit._errors import StaleAnswerError
from agentkit._ledger import Index, QuestionRow
from agentkit.hitl._case import Case

logger = logging.getLogger("agentkit")


class Cases:
    def __init__(self, index: Index, serde: SerializerProtocol) -> None:
        self.index, self._serde = index, serde

    def read(self, row: QuestionRow) -> Case:
        return Case.read(row, self._serde)

    def readable(self, rows: Iterable[QuestionRow]) -> list[Case]:
        """For a sweep, which one spoilt row must not stop."""
        cases = []
        for row in rows:
            try:
                cases.append(self.read(row))
            except Exception:
                logger.exception("A review on thread %r cannot be read.", row.thread_id)
        return cases

    def get(self, thread_id: str, case_id: str) -> Case | None:
        row = self.index.get(thread_id, case_id)
        return self.read(row) if row and row.kind != "question" else None

    def by_card(self, card: object) -> Case | None:
        is_an_id = isinstance(card, str) and card.isascii() and card.isalnum()
        row = self.index.by_card(str(card)) if is_an_id else None
        return self.read(row) if row else None

    def by_id(self, case_id: str) -> Case | None:
        row = self.index.by_id(case_id) if case_id.isascii() and case_id.isalnum() else None
        return self.read(row) if row else None

    def of_thread(self, thread_id: str) -> tuple[list[Case], int]:
        rows, outcomes = self.index.of_thread(thread_id)
        return list(map(self.read, rows)), outcomes

    def change(self, case: Case, change: Callable[[Case], object]) -> Case:
        """Apply `change` to the case, and anew if someone else got there first."""
        while True:
            change(changed := deepcopy(case))
            if changed == case:
                return changed
            votes = [] if changed.votes == case.votes else list(map(_indexed, changed.votes))
            if self.index.replace(changed.row(self._serde), votes):
                changed.version += 1
                return changed
            if (stored := self.get(case.thread_id, case.id)) is None:
                raise StaleAnswerError(f"The call to {case.name!r} was deleted with its thread.")
            case = stored


def _indexed(vote: dict[str, Any]) -> dict[str, Any]:
    time = datetime.fromisoformat(vote["time"])
    return {"reviewer": vote["by"], "decision": vote["decision"], "decided_at": time}
