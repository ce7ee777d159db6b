"""Read and check the arguments of `ApprovalMiddleware`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeAlias, TypedDict, cast, get_args

from langchain.agents.middleware import ToolCallRequest
from langchain.agents.middleware.human_in_the_loop import DecisionType
from langchain_core.tools import BaseTool

from ..._errors import AgentConfigError
from ..._options import is_plain_function

MAX_SEATS = 20

DECISIONS: tuple[DecisionType, ...] = get_args(DecisionType)


class ApprovalRule(TypedDict, total=False):
    """How `ApprovalMiddleware` treats one tool. Every key is optional.

    Attributes:
        allowed_decisions: Any of `approve`, `edit`, `reject` and `respond`. Default: all.
        description: Text for the reviewer, or a function `(tool_call, state, runtime)` for it.
        when: Ask only if this returns true, or raises. It sees the values that the tool will get.
        expires_after: A deadline, counted from when the model proposed the call.
        safe_to_repeat: The tool may run again after a crash, a retry or a pause of its own.
        reviewers: Roles, or a function of the request that returns them. Each is a seat, which a
            different person must fill through `Inbox`.
        detach: With `reviewers`, the conversation goes on while the review waits.
        remember: Allows `approve(remember=True)`, after which this thread is not asked again.
    """

    allowed_decisions: Sequence[DecisionType]
    description: str | Callable[..., str]
    when: Callable[[ToolCallRequest], bool]
    expires_after: timedelta
    safe_to_repeat: bool
    reviewers: Sequence[str] | Callable[[ToolCallRequest], Sequence[str]]
    detach: bool
    remember: bool


ApprovalTarget: TypeAlias = str | BaseTool | Mapping[str, ApprovalRule | bool]


_OPTIONS: dict[str, tuple[Callable[[Any], object], str]] = {
    "allowed_decisions": (
        lambda v: isinstance(v, list | tuple) and v and all(d in DECISIONS for d in v),
        f"a non-empty list drawn from {list(DECISIONS)}",
    ),
    "description": (lambda v: isinstance(v, str) or is_plain_function(v), "text or a function"),
    "when": (is_plain_function, "a function of the tool call request, not an async one"),
    "expires_after": (
        lambda v: isinstance(v, timedelta) and v > timedelta(0),
        "a positive timedelta, such as timedelta(minutes=10)",
    ),
    "reviewers": (
        lambda v: are_seats(v) or is_plain_function(v, takes=1),
        f"a list of 1 to {MAX_SEATS} roles such as ['staff'], or a plain function that returns one",
    ),
    **dict.fromkeys(
        ("safe_to_repeat", "detach", "remember"), (lambda v: isinstance(v, bool), "True or False")
    ),
}


def are_seats(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and 0 < len(value) <= MAX_SEATS
    return is_list and all(isinstance(role, str) and role for role in value)


def read_rules(targets: Iterable[ApprovalTarget]) -> dict[str, ApprovalRule]:
    given: dict[str, ApprovalRule | bool] = {}
    for target in targets:
        name = target.name if isinstance(target, BaseTool) else target
        named = {name: True} if isinstance(name, str) else name
        if not isinstance(named, Mapping) or not all(isinstance(key, str) for key in named):
            raise AgentConfigError(
                f"ApprovalMiddleware takes tool names, tools or a dict of rules by name, not "
                f"{target!r}. For a list of names write ApprovalMiddleware(*names)."
            )
        if twice := sorted(given.keys() & named.keys()):
            raise AgentConfigError(f"ApprovalMiddleware has two rules for {twice[0]!r}. Keep one.")
        given.update(named)
    if not given:
        raise AgentConfigError(
            "ApprovalMiddleware() would guard nothing. Name the tools that need approval, as in "
            "ApprovalMiddleware('send_email')."
        )
    return {name: _checked(name, rule) for name, rule in given.items() if rule is not False}


def _checked(name: str, rule: object) -> ApprovalRule:
    if rule is True:
        return {}
    culprit = f"The approval rule for {name!r}"
    if not isinstance(rule, Mapping):
        raise AgentConfigError(f"{culprit} must be True, False or a dict of {list(_OPTIONS)}.")
    for option, value in rule.items():
        if option not in _OPTIONS:
            raise AgentConfigError(f"{culprit} has no option {option!r}. Use {list(_OPTIONS)}.")
        is_valid, expected = _OPTIONS[option]
        if not is_valid(value):
            raise AgentConfigError(f"{culprit} has {option}={value!r}. It must be {expected}.")
    if rule.get("detach") and "reviewers" not in rule:
        raise AgentConfigError(f"{culprit} has `detach`, which needs `reviewers`. Add them.")
    if rule.get("remember") and "reviewers" in rule:
        raise AgentConfigError(f"{culprit} has both `remember` and `reviewers`. Keep one.")
    return cast("ApprovalRule", dict(rule))
