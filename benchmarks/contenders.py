"""The agents that cost.py compares, on a model that takes no time."""

import asyncio
import operator
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated, Any
from uuid import uuid4

import aiosqlite
import langchain.agents
from langchain.agents.middleware import AgentMiddleware, AgentState, SummarizationMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

import agentkit
import agentkit.middlewares as pack

USAGE = {"input_tokens": 100, "output_tokens": 20, "total_tokens": 120}
_numbers = count()


class InstantModel(BaseChatModel):
    """Calls the tool that the user names, then answers. Any work here would flatter the ratios."""

    @property
    def _llm_type(self) -> str:
        return "instant"

    def bind_tools(self, tools: Any, **kwargs: Any) -> Any:
        return self

    def _generate(self, messages: Any, *args: Any, **kwargs: Any) -> ChatResult:
        if messages[-1].type == "human":
            name, order = messages[-1].text.split()[:2]
            call = {"name": name, "args": {"order": order}, "id": f"call_{uuid4().hex[:24]}"}
            reply = AIMessage("", tool_calls=[call], usage_metadata=USAGE)
        else:
            reply = AIMessage("查到了：订单已经发货，预计明天下午送达。", usage_metadata=USAGE)
        return ChatResult(generations=[ChatGeneration(message=reply)])


class InstantSummary(InstantModel):
    def _generate(self, messages: Any, *args: Any, **kwargs: Any) -> ChatResult:
        reply = AIMessage("顾客查了几个订单，都已经发货。")
        return ChatResult(generations=[ChatGeneration(message=reply)])


@tool
def look_up(order: str) -> str:
    """Look up an order."""
    return f"订单{order}已发货，预计明天下午送达。"


@tool
def refund(order: str) -> str:
    """Refund an order."""
    return f"订单{order}已退款。"


def ask(tool_name: str) -> list[HumanMessage]:
    return [HumanMessage(f"{tool_name} A{next(_numbers)} 请帮我处理一下这个订单。")]


def page_tools(how_many: int) -> list[dict[str, Any]]:
    fields = {"target": {"type": "string"}, "times": {"type": "integer", "minimum": 1}}
    schema = {"type": "object", "properties": fields, "required": ["target"]}
    return [
        {"name": f"page_{n}", "description": f"Does thing {n} on the page.", "parameters": schema}
        for n in range(how_many)
    ]


@dataclass
class Contender:
    """An agent on a SQLite file of its own."""

    folder: Path
    middleware: Sequence[Any] = ()
    stock: bool = False
    first_input: dict[str, Any] = field(default_factory=dict)
    every_input: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.database = sqlite3.connect(self.folder / f"{uuid4()}.db", check_same_thread=False)
        create = langchain.agents.create_agent if self.stock else agentkit.create_agent
        self.agent = create(
            InstantModel(),
            [look_up, refund],
            middleware=self.middleware,
            checkpointer=SqliteSaver(self.database),
            **self.options,
        )
        self.start_thread()

    def start_thread(self) -> None:
        self.config = {"configurable": {"thread_id": uuid4().hex}}
        self._turns = 0

    def turn(self) -> None:
        extra = {**self.every_input, **({} if self._turns else self.first_input)}
        state = self.agent.invoke({"messages": ask("look_up"), **extra}, self.config)
        self._turns += 1
        if len(state["messages"]) != 4 * self._turns:
            raise RuntimeError("A turn did not add its four messages.")

    def megabytes(self) -> float:
        return self._number("PRAGMA page_count") * self._number("PRAGMA page_size") / 1e6

    def checkpoints(self) -> int:
        return self._number("SELECT count(*) FROM checkpoints")

    def _number(self, query: str) -> int:
        return self.database.execute(query).fetchone()[0]


class Summarized:
    """One thread that is summarized at 80 messages, and can take each turn sync or async.

    With `audit`, the options of its audit, it is the main three and `CompactState` in a
    `Conversation`. Without, it is bare LangChain that saves each step as a `Conversation` does.
    """

    def __init__(self, folder: Path, loop: asyncio.Runner, audit: dict[str, Any] | None) -> None:
        self.turns, self._loop, path = 0, loop, folder / f"{uuid4()}.db"
        self._is_bare = audit is None

        async def async_saver() -> AsyncSqliteSaver:
            return AsyncSqliteSaver(await aiosqlite.connect(path))

        def agent(saver: Any) -> Any:
            stack = [SummarizationMiddleware(InstantSummary(), trigger=("messages", 80))]
            create = langchain.agents.create_agent
            if audit is not None:
                stack = [*main_three(**audit), *stack]
                create = partial(agentkit.create_agent, state_schema=agentkit.CompactState)
            return create(InstantModel(), [look_up, refund], middleware=stack, checkpointer=saver)

        self._agent = agent(SqliteSaver(sqlite3.connect(path, check_same_thread=False)))
        self._async_agent = agent(loop.run(async_saver()))

    def turn(self, is_async: bool = False) -> None:
        agent, said = self._async_agent if is_async else self._agent, ask("look_up")
        if not self._is_bare:
            chat = agentkit.Conversation(agent, "thread")
            declared = None if self.turns else page_tools(2)
            result = (chat.asend if is_async else chat.send)(said, declared)
        else:
            invoke, config = agent.ainvoke if is_async else agent.invoke, {"thread_id": "thread"}
            result = invoke({"messages": said}, {"configurable": config}, durability="sync")
        if is_async:
            result = self._loop.get_loop().run_until_complete(result)
        messages = (result if self._is_bare else result.state)["messages"]
        self.turns += 1
        if not min(4 * self.turns, 20) <= len(messages) <= 84 or messages[-2].type != "tool":
            raise RuntimeError("A turn did not call its tool, or was not summarized.")

    def close(self) -> None:
        self._agent.checkpointer.conn.close()
        self._loop.run(self._async_agent.checkpointer.conn.close())


def main_three(**audit: Any) -> list[Any]:
    return [
        pack.AuditMiddleware(**audit),
        pack.ApprovalMiddleware("refund"),
        pack.ClientToolMiddleware(),
    ]


def whole_pack() -> list[Any]:
    return [
        pack.AuditMiddleware(),
        pack.TokenBudgetMiddleware(per_run=10**6),
        pack.RateLimitMiddleware("1000000/second"),
        pack.ToolPolicyMiddleware(lambda *_: True),
        pack.PIIRedactionMiddleware(),
        pack.ClientToolMiddleware(),
        pack.ApprovalMiddleware("refund"),
        pack.ToolCacheMiddleware("look_up"),
        pack.ToolCallRepairMiddleware(),
    ]


class _Trail(AgentState):
    trail: Annotated[list[dict[str, Any]], operator.add]


class NodeAudit(AgentMiddleware):
    """The usual way to write an audit: node hooks note each model call and each tool result."""

    state_schema = _Trail

    def before_model(self, state: Any, runtime: Any) -> Any:
        last = state["messages"][-1]
        if last.type != "tool":
            return None
        (call,) = state["messages"][-2].tool_calls
        return self._note("tool", name=last.name, args=call["args"], result=last.text)

    def after_model(self, state: Any, runtime: Any) -> Any:
        return self._note("model", usage=state["messages"][-1].usage_metadata)

    def _note(self, kind: str, **details: Any) -> Any:
        stamp = {"id": str(uuid4()), "time": datetime.now(UTC).isoformat(), "kind": kind}
        return {"trail": [{**stamp, "status": "ok", **details}]}


class UsersOwn(AgentMiddleware):
    """Hooks that do nothing, for the checks of `create_agent` to watch."""

    def before_model(self, state: Any, runtime: Any) -> None:
        return None

    def wrap_model_call(self, request: Any, handler: Any) -> Any:
        return handler(request)

    def wrap_tool_call(self, request: Any, handler: Any) -> Any:
        return handler(request)
