"""Whatever is done to a thread, CompactState shows what ordinary state shows."""

import itertools
from contextlib import ExitStack, suppress
from uuid import uuid4

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.messages import HumanMessage, RemoveMessage
from langchain_core.tools import tool

from agentkit import CompactState
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ClientToolMiddleware
from agentkit.testing import ScriptedModel, tool_call
from tests.properties import explore
from tests.support import LOCATE, MODES, Crash, build, get_weather, on_thread, pick

POSITIONS = st.integers(0, 50)


def readable(values):
    """A state less its random ids and its times."""
    messages = [
        (m.type, m.text, getattr(m, "tool_calls", None), getattr(m, "tool_call_id", None))
        for m in values.get("messages", ())
    ]
    audit = [
        (*pick(entry, "kind", "status", "name"), entry.get("executed_args"), entry.get("result"))
        for entry in values.get("audit", ())
    ]
    return messages, audit


class Twin:
    def __init__(self, db, agent, thread_id):
        self.db, self.agent, self.config = db, agent, on_thread(thread_id)
        self.chat = db.chat(agent, thread_id)

    def do(self, method, *args, **kwargs):
        if self.db.wait:
            return self.db.wait(getattr(self.agent, f"a{method}")(*args, **kwargs))
        return getattr(self.agent, method)(*args, **kwargs)

    def history(self):
        async def collect():
            return [each async for each in self.agent.aget_state_history(self.config)]

        if self.db.wait:
            return self.db.wait(collect())
        return list(self.agent.get_state_history(self.config))

    def messages(self):
        return self.do("get_state", self.config).values["messages"]


class Twins(RuleBasedStateMachine):
    def __init__(self, store):
        super().__init__()
        self.store, self.connections = store, ExitStack()
        self.threads, self.numbers = (uuid4().hex, uuid4().hex), itertools.count(1)
        self.plans, self.crashing, self.pending = {}, False, []

    @initialize(mode=st.sampled_from(MODES), switched=st.booleans())
    def start(self, mode, switched):
        self.restart(mode, None if switched else CompactState)
        self.send(["get_weather", "pay", "locate"])
        self.restart(mode)

    @rule(mode=st.sampled_from(MODES))
    def restart(self, mode, schema=CompactState):
        @tool
        def pay(amount: int) -> str:
            """Pay."""
            if self.crashing:
                raise Crash
            return f"已付{amount}"

        def agent(state_schema):
            model = ScriptedModel([lambda p: self.plans.get(p[-1].text) or "好。"], repeat=True)
            summarizer = ScriptedModel(["摘要"], repeat=True)
            return build(
                model,
                AuditMiddleware(),
                SummarizationMiddleware(summarizer, trigger=("messages", 12), keep=("messages", 3)),
                ApprovalMiddleware("pay"),
                ClientToolMiddleware(),
                tools=[pay, get_weather],
                checkpointer=db.saver,
                state_schema=state_schema,
            )

        self.connections.close()
        db = self.connections.enter_context(self.store.open(mode))
        self.twins = [
            Twin(db, agent(s), t) for s, t in zip((None, schema), self.threads, strict=True)
        ]

    @rule(names=st.lists(st.sampled_from(["pay", "locate", "get_weather"]), max_size=3))
    def send(self, names):
        text = f"第{next(self.numbers)}问"
        args = {"pay": {"amount": 5}, "get_weather": {"city": text}}
        self.plans[text] = [
            tool_call(name, args.get(name), call_id=f"c{next(self.numbers)}") for name in names
        ]
        for twin in self.twins:
            twin.chat.send(text, [LOCATE])

    @precondition(lambda self: self.pending)
    @rule(position=POSITIONS, crash=st.booleans(), then=st.sampled_from(["recover", "cancel"]))
    def answer(self, position, crash, then):
        for twin in self.twins:
            call = twin.chat.pending()[position % len(self.pending)]
            self.crashing = crash
            with suppress(Crash):
                twin.chat.resume(call.approve() if call.kind == "approval" else call.result(1))
            self.crashing = False
            getattr(twin.chat, then)()

    @rule()
    def invoke_with_bare_text(self):
        for twin in self.twins:
            twin.chat.cancel()
            twin.do("invoke", {"messages": "再说一遍"}, twin.config)

    @rule(position=POSITIONS, remove=st.booleans())
    def change_a_message(self, position, remove):
        for twin in self.twins:
            twin.chat.cancel()
            if said := [m for m in twin.messages()[:-1] if m.type == "human"]:
                target = said[position % len(said)].id
                change = RemoveMessage(target) if remove else HumanMessage("改过了", id=target)
                twin.do("update_state", twin.config, {"messages": [change]}, "__start__")
                twin.chat.cancel()

    @rule(position=POSITIONS, how=st.sampled_from(["replay", "ask", "edit"]))
    def travel_back(self, position, how):
        for twin in self.twins:
            wanted = ("model",) if how == "replay" else ()
            if not (stops := [each for each in twin.history() if each.next == wanted]):
                return
            then = stops[position % len(stops)].config
            update = {"messages": [HumanMessage("换个问法")]}
            if how == "edit":
                then = twin.do("update_state", then, update, "__start__")
            twin.do("invoke", update if how == "ask" else None, then)

    @rule()
    def read_the_whole_history(self):
        ordinary, compact = ([readable(s.values) for s in t.history()] for t in self.twins)
        assert compact == ordinary

    @invariant()
    def both_show_the_same(self):
        ordinary, compact = (readable(t.do("get_state", t.config).values) for t in self.twins)
        assert compact == ordinary
        self.pending, compact = ([c.tool_call_id for c in t.chat.pending()] for t in self.twins)
        assert compact == self.pending

    def teardown(self):
        self.connections.close()


@pytest.mark.slow
def test_compact_state_shows_what_ordinary_state_shows(store, monkeypatch):
    # So that short threads have snapshots too.
    monkeypatch.setattr("agentkit._compact_state._FEWEST_UPDATES_PER_SNAPSHOT", 7)
    explore(lambda: Twins(store), examples=10, steps=12)
