"""Any sequence of sends, answers, repeats, cancels, crashes and restarts keeps the books true."""

import itertools
from collections import Counter
from contextlib import ExitStack, suppress
from uuid import uuid4

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from langchain_core.tools import tool

from agentkit import StaleAnswerError
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ClientToolMiddleware
from agentkit.testing import ScriptedModel, tool_call
from tests.properties import explore
from tests.support import LOCATE, MODES, Crash, build, entries, get_weather, results


class Pauses(RuleBasedStateMachine):
    def __init__(self, store):
        super().__init__()
        self.store, self.thread_id, self.connections = store, uuid4().hex, ExitStack()
        self.amounts = itertools.count(1)
        self.planned, self.given, self.paid, self.approved = [], [], [], set()
        self.turn, self.crashing = None, False

    @initialize(mode=st.sampled_from(MODES))
    def start(self, mode):
        self.restart(mode)
        self.send(["pay", "locate", "pay"], "same")

    @rule(mode=st.sampled_from(MODES))
    def restart(self, mode):
        @tool
        def pay(amount: int) -> str:
            """Pay."""
            self.paid.append(amount)
            if self.crashing:
                raise Crash
            return f"已付{amount}"

        def reply(prompt):
            return self.planned if prompt[-1].type == "human" and self.planned else "好。"

        self.connections.close()
        db = self.connections.enter_context(self.store.open(mode))
        pack = AuditMiddleware(), ApprovalMiddleware("pay"), ClientToolMiddleware()
        model = ScriptedModel([reply], repeat=True)  # refuses an invalid history
        self.chat = db.chat(
            build(model, *pack, tools=[pay, get_weather], checkpointer=db.saver), self.thread_id
        )

    @rule(
        names=st.lists(st.sampled_from(["pay", "pay", "locate", "get_weather"]), max_size=3),
        call_id=st.sampled_from([None, "same"]),
    )
    def send(self, names, call_id):
        def args(name):
            return {"pay": {"amount": next(self.amounts)}, "get_weather": {"city": "北京"}}.get(
                name
            )

        self.planned = [tool_call(name, args(name), call_id=call_id) for name in names]
        self.turn = self.chat.send("你好", [LOCATE])

    @precondition(lambda self: self.turn.pending)
    @rule(data=st.data(), decision=st.sampled_from(["approve", "edit", "reject", "crash"]))
    def answer(self, data, decision):
        call = data.draw(
            st.sampled_from(range(len(self.turn.pending))).map(self.turn.pending.__getitem__)
        )
        if call.kind == "client_tool":
            answer = call.result("上海")
        elif decision == "reject":
            answer = call.reject()
        else:
            amount = next(self.amounts) if decision == "edit" else call.args["amount"]
            answer = call.edit({"amount": amount}) if decision == "edit" else call.approve()
            self.approved.add(amount)
        self.given.append(answer)
        self.crashing = decision == "crash"
        with suppress(Crash):
            self.chat.resume(answer)
        self.crashing = False
        self.turn = getattr(
            self.chat, data.draw(st.sampled_from(["recover", "recover", "cancel"]))
        )()

    @precondition(lambda self: self.given)
    @rule(position=st.integers(0, 9))
    def repeat(self, position):
        with pytest.raises(StaleAnswerError):
            self.chat.resume(self.given[position % len(self.given)])

    @rule()
    def cancel(self):
        self.turn = self.chat.cancel()
        assert self.turn.pending == []

    @invariant()
    def each_approval_has_one_effect_and_nothing_else_has_any(self):
        assert sorted(self.paid) == sorted(self.approved)

    @invariant()
    def the_audit_equals_the_effects(self):
        ran = [e["executed_args"] for e in entries(self.turn.state) if e["name"] == "pay"]
        assert sorted(args["amount"] for args in ran if args) == sorted(self.paid)

    @invariant()
    def every_call_is_pending_or_has_one_result_and_one_entry(self):
        state, pending = self.turn.state, self.chat.pending()
        made = [call["id"] for m in state["messages"] if m.type == "ai" for call in m.tool_calls]
        closed = Counter(message.tool_call_id for message in results(state))
        assert Counter(made) == closed + Counter(call.tool_call_id for call in pending)
        assert closed == Counter(entry["tool_call_id"] for entry in entries(state))

    def teardown(self):
        self.connections.close()


@pytest.mark.slow
def test_the_books_stay_true(store):
    explore(lambda: Pauses(store), examples=20, steps=15)
