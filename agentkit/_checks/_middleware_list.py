"""Build-time checks of the middleware list: its names, and the tools that rules name."""

from collections import Counter
from collections.abc import Collection, Sequence
from difflib import SequenceMatcher

from langchain.agents import middleware as built_ins
from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware

from agentkit._checks._hooks import is_packs_hook
from agentkit._checks._typos import is_typo
from agentkit._errors import AgentConfigError
from agentkit._intercept import WRAP_HOOKS
from agentkit._upstream import Graph, Middleware, backend_tools, has_hook
from agentkit.middlewares import (
    ApprovalMiddleware,
    ClientToolMiddleware,
    RateLimitMiddleware,
    ToolCacheMiddleware,
)

_WORTH_SUGGESTING = 0.6


def check_names(middleware: Sequence[Middleware]) -> None:
    for each in middleware:
        if not isinstance(each, AgentMiddleware):
            raise AgentConfigError(
                f"The middleware list holds {each!r}, which is not a middleware object. Call a "
                "class, as in AuditMiddleware(), and pass functions to create_middleware()."
            )
    for name, count in Counter(each.name for each in middleware).items():
        if count > 1:
            raise AgentConfigError(
                f"{count} middleware are named {name!r}, and LangChain tells them apart by name. "
                "Merge them into one, or give each a subclass or a `name` of its own."
            )


def _may_bring_tools(middleware: Middleware, hook: str) -> bool:
    """Neither the pack's wrap hooks nor LangChain's do, client tools aside."""
    is_built_in = any(type(middleware) is each for each in vars(built_ins).values())
    return has_hook(middleware, hook) and not is_built_in and not is_packs_hook(middleware, hook)


def check_tool_rules(middleware: Sequence[Middleware], agent: Graph) -> None:
    known = backend_tools(agent).keys()
    # A tool that arrives at run time needs one wrapper to offer it and one to run it.
    more_may_arrive = any(isinstance(each, ClientToolMiddleware) for each in middleware) or all(
        any(_may_bring_tools(each, hook) for each in middleware) for hook in WRAP_HOOKS
    )
    for each in middleware:
        named = tools_named_by(each)
        for name in (name for name in named if name not in known):
            # A tool that has a rule of its own is not what was meant.
            others = [tool for tool in known if tool not in named]
            typos = [tool for tool in others if is_typo(name, tool)]
            if more_may_arrive and not typos:
                continue
            likeness, meant = max(
                ((_likeness(name, tool), tool) for tool in typos or others), default=(0.0, "")
            )
            way_out = (
                f" If {name!r} is a tool that arrives at run time, name it less like {meant!r}, "
                "or pass strict=False."
            )
            hint = f" Did you mean {meant!r}?" if likeness >= _WORTH_SUGGESTING else ""
            raise AgentConfigError(
                f"{each.name} has a rule for {name!r}, but the agent has no such tool, so the rule "
                f"would never apply.{hint} Correct the name or add the tool; the agent's tools are "
                f"{sorted(known)}.{way_out if more_may_arrive else ''}"
            )


def tools_named_by(middleware: Middleware) -> Collection[str]:
    if isinstance(middleware, HumanInTheLoopMiddleware):
        return middleware.interrupt_on
    if isinstance(middleware, ToolCacheMiddleware | RateLimitMiddleware):
        return middleware._tool_names
    return middleware._rules if isinstance(middleware, ApprovalMiddleware) else ()


def _likeness(one: str, other: str) -> float:
    one, other = ("".join(filter(str.isalnum, name.casefold())) for name in (one, other))
    return 1.0 if sorted(one) == sorted(other) else SequenceMatcher(None, one, other).ratio()
