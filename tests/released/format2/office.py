"""An application with staff that stays the same while agentkit is upgraded under it."""

from copy import copy
from dataclasses import dataclass, field
from datetime import timedelta

from langchain.agents.middleware import HumanInTheLoopMiddleware, SummarizationMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

import agentkit.middlewares as pack
from agentkit import CompactState, create_agent, create_middleware, current_call
from agentkit.testing import ScriptedModel, tool_call
from tests.released.cashier import (
    CompactWorkflow,
    PlainWorkflow,
    SecondApproval,
    _forget,
    get_weather,
)

USER = "li"
ROLES = {"wang": ["staff"], "zhao": ["staff"], "chen": ["manager"]}
DAY = timedelta(days=1)


def _seats(request):
    return ["staff", "manager"] if request.tool_call["args"]["amount"] > 5000 else ["staff"]


@dataclass(frozen=True)
class Design:
    rule: dict = field(default_factory=dict)
    guarded: str = "pay"
    then: object = list
    """Makes the layers that follow the first approval."""
    inside: str | None = None
    asks_for_a_code: bool = False
    is_encrypted: bool = False


def _summaries():
    model = ScriptedModel(["摘要"], repeat=True)
    return [SummarizationMiddleware(model, trigger=("messages", 3), keep=("messages", 1))]


_PAUSED = {"reviewers": _seats, "expires_after": DAY}
_DETACHED = _PAUSED | {"detach": True}
_SAFE = {"safe_to_repeat": True}

# By the agent's name. All share one ledger, and most have several threads.
AGENTS = {
    "user": Design(),
    "user_safe": Design(_SAFE),
    "two_layers": Design(then=lambda: [SecondApproval("pay")]),
    "per_call": Design(
        then=lambda: [HumanInTheLoopMiddleware({"pay": True}, interrupt_mode="per_call")]
    ),
    "browser": Design(guarded="locate"),
    "workflow": Design(inside="workflow"),
    "sub_agent": Design(inside="tool"),
    "deadline": Design({"expires_after": 36_500 * DAY}),
    "short_deadline": Design({"expires_after": timedelta(seconds=3)}),
    "code": Design(_SAFE, asks_for_a_code=True),
    "remembers": Design({"remember": True}),
    "summarizes": Design(then=_summaries),
    "forgets": Design(then=lambda: [create_middleware("forget", before_model=_forget)]),
    "paused": Design(_PAUSED),
    "detached": Design(_DETACHED),
    "paused_safe": Design(_PAUSED | _SAFE),
    "detached_safe": Design(_DETACHED | _SAFE),
    "staff_sub_agent": Design(_PAUSED, inside="tool"),
    "staff_workflow": Design(_PAUSED, inside="workflow"),
    "staff_layers": Design(
        _PAUSED, then=lambda: [SecondApproval({"pay": {"reviewers": ["manager"]}})]
    ),
    "encrypted": Design(_DETACHED, is_encrypted=True),
}


class _Backwards:
    def encrypt(self, plaintext):
        return "backwards", plaintext[::-1]

    def decrypt(self, ciphername, ciphertext):
        return ciphertext[::-1]


class Office:
    """One agent. `reach` is told of each point that a run passes, and `when` joins the rule."""

    def __init__(self, name, state, saver, reach=lambda point: None, when=None):
        self.paid, self.keys, self.sunk = [], [], []
        self.model = ScriptedModel([self._reply], repeat=True)
        self._design, self._reach = AGENTS[name], reach
        self._rule = self._design.rule | ({"when": when} if when else {})
        self._schema = CompactState if state == "compact" else None
        if self._design.is_encrypted:
            saver = copy(saver)
            saver.serde = EncryptedSerializer(_Backwards())
        if self._design.inside == "workflow":
            graph = StateGraph(CompactWorkflow if self._schema else PlainWorkflow)
            graph.add_node("agent", self._build(self._pay())).add_edge(START, "agent")
            graph.add_node("sign_off", lambda _: {"messages": [("ai", "流程结束")]})
            self.agent = graph.add_edge("agent", "sign_off").compile(checkpointer=saver, name=name)
        else:
            acts = self._delegate() if self._design.inside == "tool" else self._pay()
            self.agent = self._build(acts, checkpointer=saver, name=name)

    def _reply(self, prompt):
        self._reach("model")
        calls = {
            "付款": [
                tool_call("get_weather", city="北京"),
                tool_call("pay", amount=5),
                tool_call("locate"),
            ],
            "只付款": [tool_call("pay", amount=5)],
            "大额": [tool_call("pay", amount=8000)],
            "只定位": [tool_call("locate")],
            "转交只付款": [tool_call("delegate", text="只付款")],
            "转交大额": [tool_call("delegate", text="大额")],
        }
        return calls.get(prompt[-1].text, "好。")

    def _pay(self):
        @tool
        def pay(amount: int) -> str:
            """Pay."""
            self.keys.append(current_call().idempotency_key)
            if self._design.asks_for_a_code:
                assert interrupt("验证码？") == "1234"
            self.paid.append(amount)
            self._reach("inside the tool")
            return f"已付{amount}"

        return pay

    def _delegate(self):
        inner = self._build(self._pay())

        @tool
        def delegate(text: str) -> str:
            """Ask the cashier."""
            return inner.invoke({"messages": text})["messages"][-2].text

        return delegate

    def _watch(self, request):
        if request.tool_call["name"] != "pay":
            return (yield request)
        self._reach("before the tool")
        result = yield request
        self._reach("after the tool")
        return result

    def _build(self, acts, **options):
        stack = [
            pack.AuditMiddleware(sink=self.sunk.append),
            pack.ApprovalMiddleware({self._design.guarded: self._rule}),
            *self._design.then(),
            create_middleware("watch", wrap_tool_call=self._watch),
            pack.ClientToolMiddleware(),
        ]
        return create_agent(
            self.model, [get_weather, acts], middleware=stack, state_schema=self._schema, **options
        )
