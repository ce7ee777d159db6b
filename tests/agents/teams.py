"""Agents inside agents. Their models go by the prompt alone, so they work across a restart."""

from uuid import uuid4

import langchain.agents
from deepagents import create_deep_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver

from agentkit import create_agent
from agentkit.testing import ScriptedModel, tool_call

FACTORIES = {"ours": create_agent, "langchain": langchain.agents.create_agent}
KINDS = [*FACTORIES, "deepagents"]


def replying(act, tokens=None):
    """Makes the calls that `act` finds in the user's text, and then reports their results."""

    def reply(prompt):
        results = [
            m.text
            for m in prompt[max(n for n, m in enumerate(prompt) if m.type == "human") :]
            if m.type == "tool"
        ]
        calls = [] if results else [c | {"id": uuid4().hex} for c in act(prompt[-1].text)]
        usage = tokens and {"input_tokens": tokens, "output_tokens": 0, "total_tokens": tokens}
        return AIMessage(
            "" if calls else " ".join(results) or "好。", tool_calls=calls, usage_metadata=usage
        )

    return ScriptedModel([reply], repeat=True)


def paying(text):
    return [tool_call("pay", amount=int(word)) for word in text.split()[1:]]


def as_tool(agent, name="delegate", config=None):
    def run(text: str) -> str:
        return agent.invoke({"messages": text}, config)["messages"][-1].text

    async def arun(text: str) -> str:
        return (await agent.ainvoke({"messages": text}, config))["messages"][-1].text

    return StructuredTool.from_function(run, arun, name=name, description="Delegate.")


def team(
    kind,
    middleware,
    tools,
    *,
    inner=(),
    inner_tools=None,
    act=paying,
    tokens=None,
    saver=None,
    depth=1,
    top="ours",
):
    """A supervisor that hands the user's text down to a clerk. Each part after a ";" goes apart."""
    saver, clerks_tools = saver or InMemorySaver(), tools if inner_tools is None else inner_tools
    clerk = replying(act, tokens)
    if kind == "deepagents":
        model = replying(
            lambda text: [
                tool_call("task", description=each, subagent_type="clerk")
                for each in text.split(";")
            ],
            tokens and 10,
        )
        spec = {"name": "clerk", "description": "Pays.", "system_prompt": "Pay.", "model": clerk}
        spec |= {"tools": clerks_tools, "middleware": list(inner)}
        agent = create_deep_agent(
            model, tools, middleware=middleware, subagents=[spec], checkpointer=saver, name="boss"
        )
        return agent, clerk
    model = replying(
        lambda text: [tool_call("delegate", text=each) for each in text.split(";")], tokens and 10
    )
    below = FACTORIES[kind](clerk, clerks_tools, middleware=list(inner), name="clerk")
    for _ in range(depth - 1):
        below = FACTORIES[kind](model, [as_tool(below)], name="manager")
    agent = FACTORIES[top](
        model, [*tools, as_tool(below)], middleware=middleware, checkpointer=saver, name="boss"
    )
    return agent, clerk
