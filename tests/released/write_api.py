"""Write data/format2-api.json. An earlier form of this script wrote data/api.json.

Run it only with a checkout of the released commit as `agentkit`:
`python -m tests.released.write_api`.
"""

import dataclasses
import inspect
import json
from importlib import import_module
from typing import Generic

import langchain.agents

import agentkit.testing
from tests.released import api
from tests.released.dumps import DATA
from tests.released.format2.surface import routes
from tests.released.format2.write_threads import check_release

PACKAGES = ["agentkit"] + [
    f"agentkit.{name}" for name in ("hitl", "middlewares", "server", "testing", "tongyi")
]
_PROTOCOLS = {"__call__", "__enter__", "__exit__", "_repr_html_"}
# Enough to make the classes whose attributes show only on an instance.
_ARGUMENTS = {"FakeDashScope": [], "HookRecorder": [], "ScriptedModel": [["好。"]]}
_OPTIONS = {
    "create_agent": {
        name: p.default
        for name, p in inspect.signature(langchain.agents.create_agent).parameters.items()
        if name != "model"
    }
    | {"strict": False},
    "approval rule": {
        "allowed_decisions": ["approve", "edit", "reject", "respond"],
        "description": "付款",
        "when": True,
        "expires_after": 1,
        "safe_to_repeat": True,
    },
    "approval rule, remembered": {"remember": True},
    "approval rule, for staff": {
        "reviewers": ["staff", "manager"],
        "detach": True,
    },
    "chat_tongyi": {
        "top_p": 0.5,
        "seed": 1,
        "stop": ["。"],
        "thinking_budget": 100,
        "parallel_tool_calls": False,
        "model_kwargs": {"top_k": 5},
        "profile": {"max_input_tokens": 1000},
        "cache": False,
        "rate_limiter": None,
    },
    "ScriptedModel": {"repeat": True, "model_name": "other"},
}


def _is_ours(cls):
    return cls.__module__.startswith("agentkit")


def describe_class(cls, exported):
    if issubclass(cls, dict):  # a TypedDict
        return {"keys": sorted(cls.__annotations__)}
    ours = [each for each in cls.__mro__ if _is_ours(each)]
    foreign = {base for each in ours for base in each.__bases__ if not _is_ours(base)}
    bases = [exported[base] for base in ours[1:] if base in exported]
    bases += [f"{b.__module__}:{b.__name__}" for b in foreign - {object, Generic}]
    names = {name for each in ours for name in (*vars(each), *inspect.get_annotations(each))}
    described = {"bases": sorted(bases)}
    if (arguments := _ARGUMENTS.get(cls.__name__)) is not None:
        described["made_with"] = arguments
        if not hasattr(cls, "model_fields"):  # or LangChain's own fields would be pinned too
            names |= vars(cls(*arguments)).keys()
    names = sorted(n for n in names - {"model_config", "model_post_init"} if _is_public(n))
    methods = [name for name in names if _is_a_method(getattr(cls, name, None))]
    if not issubclass(cls, Exception):
        described["parameters"] = api.parameters(cls.__init__)
    if dataclasses.is_dataclass(cls):
        described["fields"] = [field.name for field in dataclasses.fields(cls)]
    described["methods"] = {name: api.parameters(getattr(cls, name)) for name in methods}
    described["attributes"] = [n for n in names if n not in methods + described.get("fields", [])]
    return described


def _is_a_method(value):
    return inspect.isroutine(value) and callable(value)  # a cached_property is only the first


def _is_public(name):
    return name in _PROTOCOLS or not name.startswith("_")


def main():
    check_release()
    found = {
        f"{package}:{name}": getattr(module, name)
        for package in PACKAGES
        for module in [import_module(package)]
        for name in module.__all__
    }
    exported = {value: path for path, value in found.items()}
    plugins = map(import_module, agentkit.testing.pytest_plugins)
    snapshot = {
        "names": {
            path: describe_class(value, exported)
            if isinstance(value, type)
            else {"parameters": api.parameters(value)}
            for path, value in found.items()
        },
        "options": _OPTIONS,
        "demo_flags": api.demo_flags(),
        "routes": routes(),
        "fixtures": [
            name
            for plugin in plugins
            for name, value in vars(plugin).items()
            if type(value).__name__ == "FixtureFunctionDefinition"
        ],
    }
    text = json.dumps(snapshot, ensure_ascii=False, indent=1)
    (DATA / "format2-api.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
