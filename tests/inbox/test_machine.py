"""Whatever users, staff, time, deploys and crashes do, in any order, the books stay true."""

from collections import Counter
from contextlib import ExitStack, suppress
from datetime import timedelta
from itertools import count, permutations

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from agentkit import NotAllowedError, StaleAnswerError, ThreadBusyError
from agentkit.testing import Clock
from tests.inbox.shop import DAY, Shop, raising
from tests.properties import explore
from tests.support import LOCATE, Crash, entries

RULES = {
    "loose": lambda yuan: ["staff"],
    "usual": lambda yuan: ["staff", "manager"] if yuan > 5000 else ["staff"],
    "tight": lambda yuan: ["staff", "manager"],
}
DEPLOYS = {"name": st.sampled_from(list(RULES)), "detach": st.booleans()}
MISHAPS = st.sampled_from([None, None, "busy", "in_tool", "in_model", "in_saver"])
PEOPLE = st.sampled_from(["li", "wang", "chen", "zhao", "zhang"])


class Refunds(RuleBasedStateMachine):
    def __init__(self, db):
        super().__init__()
        self.shop, self.clock, self.cards, self.numbers = Shop(db), Clock(), [], count(1)
        self.payments_checked, self.decided = 0, []

    @initialize(**DEPLOYS, repeats=st.booleans(), large=st.booleans())
    def open_the_shop(self, name, detach, repeats, large):
        self.repeats = repeats
        self.redeploy(name, detach)
        self.ask([large], None)

    @rule(**DEPLOYS)
    def redeploy(self, name, detach):
        self.seats = seats = RULES[name]
        self.shop.deploy(
            reviewers=lambda request: seats(request.tool_call["args"]["yuan"]),
            detach=detach,
            expires_after=DAY,
            safe_to_repeat=self.repeats,
        )

    @rule(large=st.lists(st.booleans(), min_size=1, max_size=2), mishap=MISHAPS)
    def ask(self, large, mishap):
        text = " ".join(["退", *map(str, map(self.amount, large))])
        self.act(lambda: self.shop.chat.send(text), mishap)

    @rule(text=st.sampled_from(["在吗", "定位"]))
    def chat(self, text):
        self.act(lambda: self.shop.chat.send(text, [LOCATE]))

    @precondition(lambda self: self.cards)
    @rule(by=PEOPLE, age=st.integers(1, 3), mishap=MISHAPS, what=st.sampled_from([*"aaaeEr"]))
    def decide(self, by, age, mishap, what):
        card = self.cards[-age:][0]
        if what in "eE":
            answer = card.edit({"yuan": self.amount(what == "E")}, by=by)
        else:
            answer = card.approve(by=by) if what == "a" else card.reject(by=by)
        self.act(lambda: self.decided.append((self.shop.inbox.decide(answer), by)), mishap)

    @precondition(lambda self: self.shop.inbox.pending("chen"))
    @rule(mishap=MISHAPS)
    def fill_the_seats(self, mishap):
        card = self.shop.inbox.pending("chen")[0]
        for by in ("chen", "li", "wang"):
            self.act(lambda by=by: self.shop.inbox.decide(card.approve(by=by)), mishap)

    @rule(mishap=MISHAPS)
    def cancel(self, mishap):
        self.act(self.shop.chat.cancel, mishap)

    @rule(minutes=st.sampled_from([0, 6, 1500]), mishap=MISHAPS)
    def sweep(self, minutes, mishap):
        self.clock.advance(timedelta(minutes=minutes))
        self.act(self.shop.inbox.sweep, mishap)

    def amount(self, large):
        """No two are alike, so that a payment names its review."""
        return next(self.numbers) + 9000 * large

    def act(self, action, mishap=None):
        shop = self.shop
        with ExitStack() as stack:
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            if mishap == "busy":
                patch.setattr("agentkit._ledger.store._LOCK_WAITS", ())
                stack.enter_context(shop.busy())
            elif mishap == "in_saver":
                put, crash = shop.db.saver.put, raising(Crash, times=99)
                patch.setattr(shop.db.saver, "put", lambda *args: crash() or put(*args))
            elif mishap:
                patch.setattr(shop, mishap, raising(Crash))
            with suppress(Crash, NotAllowedError, StaleAnswerError, ThreadBusyError):
                action()
        self.cards += [card for card in shop.inbox.pending() if card not in self.cards]

    @invariant()
    def each_payment_has_every_seat_filled_for_its_own_amount(self):
        shop = self.shop
        for at in range(self.payments_checked, len(shop.paid)):
            yuan = shop.paid[at]
            review, *_ = (r for r in shop.inbox.history() if r.args["yuan"] == yuan)
            edits = [n for n, each in enumerate(review.decisions) if each["decision"] == "edit"]
            people = {each["by"] for each in review.decisions[max(edits, default=0) :]}
            assert review.status == "approved" and "zhang" not in people
            assert self.can_fill(people, review.reviewers)
            assert yuan in shop.paid[:at] or self.can_fill(people, self.seats(yuan))
        self.payments_checked = len(shop.paid)

    @invariant()
    def nothing_is_paid_twice(self):
        paid = self.shop.paid
        effects = set(zip(paid, self.shop.keys, strict=True)) if self.repeats else paid
        assert len(effects) == len(set(paid)) == len(set(self.shop.keys))

    def can_fill(self, people, seats):
        return any(
            all(seat in self.shop.roles[by] for by, seat in zip(order, seats, strict=True))
            for order in permutations(people, len(seats))
        )

    def teardown(self):
        with self.clock:
            if hasattr(self, "seats"):
                self.check_that_sweeps_settle_everything()

    def check_that_sweeps_settle_everything(self):
        shop = self.shop
        for _ in range(4):
            self.clock.advance(DAY)
            shop.inbox.sweep()
        for call in shop.inbox.unknown():
            shop.inbox.resolve(call.id, happened=call.args["yuan"] in shop.paid, by="chen")
        for _ in range(2):
            self.clock.advance(DAY)
            shop.inbox.sweep()
        history = shop.inbox.history()
        assert shop.inbox.pending() == shop.inbox.unknown() == []
        assert [call for call in shop.chat.pending() if call.kind == "approval"] == []
        assert [r for r in history if r.outcome not in ("ok", "not_run", "passed_on")] == []
        assert Counter(r.args["yuan"] for r in history if r.outcome == "ok") == Counter(
            {*shop.paid}
        )
        ran = [each["executed_args"] for each in entries(shop.state) if each["status"] == "ok"]
        assert {args["yuan"] for args in ran if args} == set(shop.paid)
        assert {r.id for r in history} <= {e.call.id for e in shop.events if e.kind == "closed"}
        for review, by in self.decided:
            assert review.asked_at in [r.asked_at for r in shop.inbox.history(by)]


@pytest.mark.slow
def test_the_books_stay_true(sqlite_store):
    with sqlite_store.open() as db:
        explore(lambda: Refunds(db), examples=25, steps=12)
