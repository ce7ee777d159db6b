"""Every call that was valid against either release still binds. Additions are allowed."""

import dataclasses
import json
from importlib import import_module
from pkgutil import resolve_name

import pytest

from tests.released import api
from tests.released.dumps import DATA
from tests.released.format2.surface import routes

RELEASES = {
    release: json.loads((DATA / file).read_text(encoding="utf-8"))
    for release, file in {"format1": "api.json", "format2": "format2-api.json"}.items()
}
each_release = pytest.mark.parametrize("released", RELEASES.values(), ids=RELEASES)


def each_of(section):
    return [
        pytest.param(key, value, id=f"{release}-{key}")
        for release, snapshot in RELEASES.items()
        for key, value in snapshot[section].items()
    ]


@pytest.mark.parametrize(("path", "was"), each_of("names"))
def test_a_public_name_is_used_as_before(path, was):
    (package, name), value = path.split(":"), resolve_name(path)
    assert name in import_module(package).__all__
    if "parameters" in was:
        api.check_binds(was["parameters"], value.__init__ if "bases" in was else value)
    for base in was.get("bases", ()):
        assert issubclass(value, resolve_name(base))
    for method, parameters in was.get("methods", {}).items():
        api.check_binds(parameters, getattr(value, method))
    holder = value(*was["made_with"]) if "made_with" in was else value
    assert set(was.get("attributes", ())) <= set(dir(holder))
    if "fields" in was:
        assert set(was["fields"]) <= {field.name for field in dataclasses.fields(value)}
    if "keys" in was:
        assert set(was["keys"]) <= value.__annotations__.keys()


@pytest.mark.parametrize(("taker", "options"), each_of("options"))
def test_options_that_no_signature_shows_are_still_taken(taker, options):
    api.TAKES_OPTIONS[taker.partition(",")[0]](**options)


@each_release
def test_the_demo_keeps_its_flags(released):
    assert released["demo_flags"].items() <= api.demo_flags().items()


@each_release
def test_the_routes_keep_their_paths(released):
    assert set(released["routes"]) <= set(routes())


@each_release
def test_the_fixtures_are_used_as_before(released, request):
    given = {name: request.getfixturevalue(name) for name in released["fixtures"]}
    model = given["scripted_model"](["好。"], repeat=True)
    agent = given["make_agent"](replies=model, middleware=[given["hook_recorder"].probe("A")])
    assert given["make_conversation"](agent=agent, context=None).send("你好").text == "好。"
    assert given["make_conversation"](["好。"], tools=[]).send("你好").text == "好。"
    assert given["fake_dashscope"](["好。"], api_key="test").requests == []


@pytest.mark.parametrize(
    ("before", "after", "binds"),
    [
        (lambda a, b=1: 0, lambda a, b=1, c=2, *, d=3: 0, True),
        (lambda a, **more: 0, lambda a, *, b=1, **more: 0, True),
        (lambda *, a: 0, lambda a=1: 0, True),
        (lambda a, /: 0, lambda b: 0, True),
        (lambda a: 0, lambda b: 0, False),
        (lambda a: 0, lambda a, *, b: 0, False),
        (lambda a: 0, lambda *, a: 0, False),
        (lambda a: 0, lambda a, /: 0, False),
        (lambda a=1: 0, lambda a: 0, False),
        (lambda a=1, b=2: 0, lambda b=2, a=1: 0, False),
        (lambda *names: 0, lambda name=1: 0, False),
        (lambda **more: 0, lambda: 0, False),
    ],
)
def test_the_comparison_tells_additions_from_breaks(before, after, binds):
    if binds:
        api.check_binds(api.parameters(before), after)
    else:
        with pytest.raises(TypeError):
            api.check_binds(api.parameters(before), after)
