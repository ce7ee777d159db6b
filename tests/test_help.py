"""`help()` on every public name says what it is and what it takes."""

import inspect
import re
from importlib import import_module

import pytest
from langchain.agents.middleware import AgentMiddleware
from langchain_core.language_models import BaseChatModel

PACKAGES = ["", ".hitl", ".middlewares", ".server", ".testing", ".tongyi"]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (import_module(f"agentkit{package}") for package in PACKAGES)
    for name in module.__all__
}
# What these declare, LangChain documents.
INHERITED = {*dir(AgentMiddleware), *dir(BaseChatModel), *BaseChatModel.model_fields}


def members(kind):
    for name, member in inspect.getmembers_static(kind):
        function = getattr(member, "fget", member)
        is_ours = inspect.isfunction(function) and function.__module__.startswith("agentkit")
        overrides = name in INHERITED and issubclass(kind, AgentMiddleware | BaseChatModel)
        if is_ours and not name.startswith("_") and not overrides:
            yield name, function


def unexplained(value, text):
    try:
        names = set(inspect.signature(value).parameters) - {"self"}
    except (TypeError, ValueError):  # a constant, an exception or a TypedDict
        return []
    if isinstance(value, type) and issubclass(value, BaseChatModel):
        names -= INHERITED
    return sorted(name for name in names if not re.search(rf"\b{name}\b", text))


@pytest.mark.parametrize("path", PUBLIC)
def test_help_names_every_argument(path):
    value = PUBLIC[path]
    assert value.__doc__
    gaps = {path: unexplained(value, value.__doc__)}
    for name, method in members(value) if isinstance(value, type) else ():
        assert method.__doc__, name
        text = method.__doc__
        # A twin may refer to the method that it mirrors.
        original = name.removeprefix("a").removeprefix("stream_")
        if original != name and re.search(rf"`(stream_)?{original}`", text):
            text += getattr(value, original).__doc__
        gaps[name] = unexplained(method, text + value.__doc__)
    assert {name: missing for name, missing in gaps.items() if missing} == {}


@pytest.mark.parametrize("name", ["pending", "decide", "sweep", "unknown", "resolve", "history"])
def test_an_inboxs_twins_show_their_true_signature(name):
    method, twin = (getattr(PUBLIC["agentkit.Inbox"], each) for each in (name, f"a{name}"))
    assert inspect.signature(twin) == inspect.signature(method)
    assert "Generator" not in str(inspect.signature(method))
    assert (twin.__qualname__, inspect.iscoroutinefunction(twin)) == (f"Inbox.a{name}", True)
