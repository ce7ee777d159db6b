"""Any sequence of plain answers, repeats, crashes, deploys, updates and replays pays as decided."""

import itertools
from contextlib import ExitStack, suppress
from uuid import uuid4

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from langchain_core.tools import tool

from agentkit.testing import tool_call
from tests.hitl.deploys import SHAPES, Deploy
from tests.properties import explore
from tests.support import MODES, Crash

LAYERS = st.lists(st.sampled_from(["Manager", "Finance"]), unique=True).map(tuple)
# Under LangChain's own create_agent, the guarantees need one of the pack's layers.
DEPLOYS = st.builds(Deploy, LAYERS, st.booleans(), st.booleans()).filter(
    lambda deploy: deploy.layers or not deploy.stock
)


class PlainRuns(RuleBasedStateMachine):
    def __init__(self, store):
        super().__init__()
        self.store, self.thread_id, self.connections = store, uuid4().hex, ExitStack()
        self.numbers, self.crashing, self.faults = itertools.count(1), False, []
        self.planned, self.given, self.paid, self.pending = [], [], set(), []
        self.allowed = {}
        """The amount that each bill may be paid with now, or None."""

    @initialize(mode=st.sampled_from(MODES), shape=st.sampled_from(SHAPES))
    def start(self, mode, shape):
        self.shape = shape
        self.send(mode)

    @rule(mode=st.sampled_from(MODES), deploy=DEPLOYS, asks=st.booleans())
    def restart(self, mode, deploy, asks):
        @tool
        def pay(bill: int, amount: int) -> str:
            """Pay."""
            if bill in self.paid or self.allowed[bill] != amount:
                self.faults.append((bill, amount))
            self.paid.add(bill)
            if self.crashing:
                raise Crash
            return f"已付{amount}"

        self.connections.close()
        db = self.connections.enter_context(self.store.open(mode))
        agent = deploy.build(self.shape, db.saver, [pay], self.take_planned, lambda _: asks)
        self.plain = db.plain(agent, self.thread_id)

    def take_planned(self):
        planned, self.planned = self.planned, []
        return planned

    @precondition(lambda self: not self.pending)
    @rule(mode=st.sampled_from(MODES))
    def send(self, mode):
        self.restart(mode, Deploy(("Manager",)), asks=True)
        bills = dict.fromkeys(itertools.islice(self.numbers, 2))
        self.allowed |= bills
        self.planned = [tool_call("pay", bill=bill, amount=bill) for bill in bills]
        self.pending = self.plain.send("付款").pending

    def go(self, method, *args):
        with suppress(Crash):
            getattr(self.plain, method)(*args)
        self.crashing = False
        self.pending = self.plain.recover().pending

    @precondition(lambda self: self.pending)
    @rule(position=st.integers(0, 1), kind=st.sampled_from(["approve", "edit", "reject", "crash"]))
    def answer(self, position, kind):
        call = sorted(self.pending, key=lambda each: each.args["bill"])[
            position % len(self.pending)
        ]
        amount = next(self.numbers) if kind == "edit" else call.args["amount"]
        self.allowed[call.args["bill"]] = None if kind == "reject" else amount
        answers = {"edit": call.edit(call.args | {"amount": amount}), "reject": call.reject()}
        self.given.append(call)
        self.crashing = kind == "crash"
        self.go("resume", answers.get(kind, call.approve()))
        assert call.id not in [each.id for each in self.pending]

    @precondition(lambda self: self.given)
    @rule(position=st.integers(0, 9))
    def click_again(self, position):
        self.go("resume", self.given[position % len(self.given)].approve())

    @precondition(lambda self: self.pending and self.shape == "agent")
    @rule()
    def update_state(self):
        before = {call.id for call in self.pending}
        self.go("update", {"messages": []})
        assert before <= {call.id for call in self.pending}

    @precondition(lambda self: not self.pending and self.shape == "agent")
    @rule(position=st.integers(0, 9))
    def replay(self, position):
        paused = [snapshot for snapshot in self.plain.history() if "tools" in snapshot.next]
        self.go("run", None, paused[position % len(paused)].config)
        assert self.pending == []

    @invariant()
    def only_what_was_decided_runs_and_once(self):
        assert self.faults == []

    @invariant()
    def no_approval_is_lost(self):
        waiting = {call.args["bill"] for call in self.pending}
        assert {bill for bill, amount in self.allowed.items() if amount} <= self.paid | waiting

    def teardown(self):
        self.connections.close()


@pytest.mark.slow
def test_plain_runs_pay_as_decided(store):
    explore(lambda: PlainRuns(store), examples=15, steps=12)
