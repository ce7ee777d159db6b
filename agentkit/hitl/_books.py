"""Keep one thread's cases true to its state. Whoever holds the thread does this. It may block."""

import threading
from collections.abc import Callable, Collection
from datetime import datetime
from typing import Any

from agentkit._calls.call import Call, idempotency_key
from agentkit._calls.run import Attempt
from agentkit._clock import now
from agentkit._errors import NotAllowedError
from agentkit.hitl._answers import arguments_schema
from agentkit.hitl._case import Case
from agentkit.hitl._cases import Cases
from agentkit.hitl._delivery import new_call_id
from agentkit.hitl._records import Records
from agentkit.hitl._settlement import Settlement, is_final
from agentkit.hitl._view import ThreadView


class Books:
    def __init__(self, records: Records, cases: Cases | None) -> None:
        self.records, self._all_cases = records, cases
        self.has_ledger = cases is not None
        self.is_marked = False
        self.needs_balancing = False
        """Whether a crash, a case or an attempt may have left more to do than an ordinary turn."""
        self._asked: set[str] = set()
        self._guard = threading.Lock()  # parallel calls may ask for the same review

    def mark(self, tries: int = 0, next_try: datetime | None = None) -> None:
        """Before the thread is changed, so that a sweep finds it if this worker dies."""
        records, due_at = self.records, next_try if tries else now()
        self.needs_balancing |= records.store.mark_running(
            records.agent, records.user, due_at, tries
        )
        self.is_marked = True

    def unmark(self) -> None:
        self.records.store.unmark()
        self.is_marked = False

    def see(self, view: ThreadView) -> None:
        self._asked |= {question.id for question in view.approvals}
        self.needs_balancing |= bool(view.cases or view.staff_questions)

    def finish(self, view: ThreadView, *, stays_marked: bool) -> None:
        """After a run that nothing cut short."""
        if self.needs_balancing:
            self.balance(view)
        else:
            self._note_questions(view, closes=bool(self._asked - {q.id for q in view.approvals}))
        if not view.top.snapshot.tasks:
            self.records.store.settle()
        if (self.is_marked or self.needs_balancing) and not stays_marked:
            self.unmark()

    def refuse_if_in_doubt(self, view: ThreadView) -> None:
        self.balance(view)
        attempts = self._unfinished_attempts()
        resolved = {c.id for c in self.records.cases(attempts) if c.status == "resolved"}
        for case_id, (_, attempt) in attempts.items():
            is_only_paused = attempt["status"] == "paused" and not is_final(attempt, view)
            if case_id not in resolved and not is_only_paused:
                raise NotAllowedError(
                    f"The outcome of a call to {attempt['name']!r} on this thread is unknown, so "
                    "nothing was deleted. Call recover(), then Inbox.resolve() if it still is."
                )

    def balance(self, view: ThreadView, delivered: Collection[str] = ()) -> list[Case]:
        """Bring every record up to date. Returns the cases that are still to be delivered."""
        self._note_questions(view, closes=True)
        if not self.has_ledger:
            return []
        self._note_reviews(view)
        self._note_unknown(view)
        return self._settle(view, delivered)

    def take_back(self, view: ThreadView, question_ids: Collection[str]) -> None:
        """Reopen questions whose answers could not be carried out."""
        self.records.withdraw(question_ids)
        for case in (case for case in view.cases if case.id in question_ids):
            self._change(case, Case.reopen)

    def withdraw_unseen(self, turns: Collection[str | None]) -> None:
        """The detached reviews of turns that are being dropped, so that nothing is delivered."""

        def drop(case: Case) -> None:
            if case.is_open or (case.is_owed and case.status == "approved"):
                case.close("withdrawn")
            case.outcome, case.is_live, case.due_at = case.outcome or "not_run", False, None

        for case in self.records.cases():
            if case.kind == "review" and case.is_detached and case.turn in turns:
                self._change(case, drop)

    def times_asked(self, view: ThreadView) -> list[datetime]:
        """When each open approval was put."""
        ids = [question.id for question in view.approvals]
        return [row.asked_at for row in self.records.store.questions(ids) if row.id in ids]

    def postpone(self, case: Case, until: datetime | None) -> None:
        self._change(case, lambda case: setattr(case, "due_at", until))

    def name_its_call(self, case: Case) -> Case:
        return self._change(
            case, lambda case: setattr(case, "call_id", case.call_id or new_call_id())
        )

    def send_for_review(
        self, question_id: str, question: dict[str, Any], schema: Any, call: Call
    ) -> Case:
        """Open a detached review, or find the one that the same call already has."""
        with self._guard:
            for case in self.records.cases():
                may_join = case.is_detached and case.id not in question["follows"]
                if may_join and case.kind == "review" and case.is_about(question):
                    return case
            case = self._new_review(question_id, question, schema)
            case.attempt_key = f"review-{question_id}"
            case.proposed = {key: call.proposed[key] for key in ("name", "args")}
            case.earlier_decisions = [each.stored() for each in call.decisions if each.question]
            self._add(case)
            return case

    def _note_reviews(self, view: ThreadView) -> None:
        for question in view.questions:
            if question.is_for_staff and not question.is_on_record:
                value, schema = question.interrupt.value, question.interrupt.response_schema
                case = self._new_review(question.id, value, schema)
                case.step = view.top.checkpoint_id
                self._add(case)

    def withdraw(self, *, detached: bool) -> None:
        for case in self.records.cases():
            if case.kind == "review" and case.is_detached == detached:
                self._change(case, Case.close_unanswered)

    def _unfinished_attempts(self) -> dict[str, tuple[str, Attempt]]:
        """Each with its key, under the id that its case has if its outcome is unknown."""
        attempts = self.records.unfinished_attempts().items()
        return {idempotency_key(self.records.thread_id, key): (key, a) for key, a in attempts}

    def _note_unknown(self, view: ThreadView) -> None:
        attempts = self._unfinished_attempts()
        cases = self.records.cases(attempts) if attempts else []
        for case_id, (key, attempt) in attempts.items():
            if is_final(attempt, view) and all(case.id != case_id for case in cases):
                case = self.records.new_case(
                    case_id,
                    kind="unknown",
                    question={"name": attempt["name"], "args": attempt["args"]},
                    attempt_key=key,
                    seats=attempt.get("reviewers", []),
                )
                case.user = next((c.user for c in cases if c.attempt_key == key), case.user)
                self._add(case)

    def _settle(self, view: ThreadView, delivered: Collection[str]) -> list[Case]:
        cases = self.records.cases()
        attempts = self.records.attempts([case.attempt_key for case in cases]) if cases else {}
        passed_on = {earlier for case in cases for earlier in case.question.get("follows", ())}
        unknown = {case.attempt_key: case for case in cases if case.kind == "unknown"}
        settled = []
        for case in sorted(cases, key=lambda case: case.kind):  # a review before its unknown
            settlement = Settlement(
                view,
                attempts.get(case.attempt_key),
                was_delivered=case.id in delivered,
                is_passed_on=case.id in passed_on,
                unknown=unknown.get(case.attempt_key),
            )
            settled.append(self._change(case, settlement.apply))
        return [case for case in settled if case.is_owed and case.is_detached]

    def _new_review(self, case_id: str, question: dict[str, Any], schema: Any) -> Case:
        deadline = question["expires_at"]
        case = self.records.new_case(
            case_id,
            kind="review",
            question=question,
            attempt_key=question["attempt_key"],
            seats=question["reviewers"],
            given_args=question.get("given_args"),
            args_schema=arguments_schema(schema),
            votes=[vote | {"carried": True} for vote in question["votes"]],
            expires_at=datetime.fromisoformat(deadline) if deadline else None,
        )
        case.user = question["user"]  # after a crash, someone else may be holding the thread
        return case

    def _note_questions(self, view: ThreadView, *, closes: bool) -> None:
        self.records.note_asked(view.questions)
        if closes:
            self.records.store.close_questions(but=[question.id for question in view.approvals])

    def _change(self, case: Case, change: Callable[[Case], object]) -> Case:
        assert self._all_cases is not None  # no case is made without a ledger
        self.records.store.lock.confirm()  # or the case may be newer than this caller's view
        return self._all_cases.change(case, change)

    def _add(self, case: Case) -> None:
        self.records.add_case(case.open())
