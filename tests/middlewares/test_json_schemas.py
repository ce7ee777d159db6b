"""A schema means what it means in a browser, and is given up on before it costs much."""

import tracemalloc

import pytest
from langchain_core.tools import StructuredTool

from agentkit import AgentConfigError, Conversation, _json_schema
from agentkit._json_schema import IN_PAGE, mismatches, with_defaults
from agentkit.middlewares import ApprovalMiddleware, ClientToolMiddleware
from agentkit.middlewares.client_tool import read_definitions
from agentkit.testing import tool_call
from tests.server.site import Site
from tests.server.support import body, resolved, result, user
from tests.support import build, results

DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7))
EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)
HOST = r"^(?=.{1,253}\.?$)[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?(?:\.[a-z0-9][-0-9a-z]{0,61})*\.?$"
KEYS = {"patternProperties": {"^x-": {"type": "integer"}}, "additionalProperties": False}


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(_json_schema, "_VALUE_SECONDS", 0.2)


def call_page(schema, value, *middleware):
    agent = build([tool_call("go", a=value), "好。"], *middleware, ClientToolMiddleware())
    tool = {"name": "go", "parameters": {"properties": {"a": schema}}}
    return Conversation(agent, "t").send("去", client_tools=[tool])


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("^[^]$", "\n", ""),
        (r"^\u{1F600}$", "😀", "u{1F600}"),
        (r"^(?<q>['`])a\k<q>$", "'a'", "'a`"),
        ("/users/{id}", "/users/{id}", "/users/1"),
        (r"^[\w-.]+\_$", "a-._", "张_"),
        (r"\bVIP\b", "升级VIP会员", "VIPs"),
        (r"^\w+$", "li_3", "张三"),
        (r"^\d+$", "12", "１２"),
        ("^a$", "a", "a\n"),
        ("^.$", "😀", "\r"),
        ("^(a|a)+$", "aa", "a" * 60 + "!"),
        ("^(a{30}){30}$|(b{3000}){3000}", "a" * 900, "b"),
    ],
    ids=lambda part: ascii(part)[:30],
)
def test_a_pattern_is_read_as_javascript_reads_it(pattern, good, bad):
    assert call_page({"pattern": pattern}, good).pending[0].args == {"a": good}
    assert "does not match" in results(call_page({"pattern": pattern}, bad).state)[0].text
    keys = {"patternProperties": {pattern: {}}, "additionalProperties": False}
    assert call_page(keys, {good: 1}).pending
    assert not call_page(keys, {bad: 1}).pending


SLOW, KEY = r"^(a|a)+\1$", "a" * 60 + "!"
UNJUDGED = pytest.mark.parametrize(
    "schema",
    [
        {"pattern": "("},
        {"pattern": "(?i)b"},
        {"pattern": r"^\p{Han}+$"},
        {"pattern": r"\Aa+!\Z"},
        {"pattern": SLOW},
        {"not": {"pattern": SLOW}},
        {"$ref": "#/properties/a"},
    ],
    ids=str,
)


@UNJUDGED
def test_what_cannot_be_judged_does_not_block_the_chat(schema):
    turn = call_page(schema, KEY)
    assert turn.pending or turn.text == "好。"


@pytest.mark.parametrize("approval", [[], [ApprovalMiddleware("go")]], ids=["alone", "approved"])
@UNJUDGED
def test_what_cannot_be_judged_is_left_to_the_page(schema, approval):
    assert [call.args for call in call_page(schema, KEY, *approval).pending] == [{"a": KEY}]


@UNJUDGED
def test_what_cannot_be_judged_never_reaches_a_backend_tool(schema):
    parameters = {"type": "object", "properties": {"a": schema}}
    tool = StructuredTool(name="go", args_schema=parameters, func=lambda a: "ran")
    agent = build([tool_call("go", a=KEY), "好。"], ApprovalMiddleware("go"), tools=[tool])
    turn = Conversation(agent, "t").send("去")
    assert turn.pending == []
    assert "could not be applied" in results(turn.state)[0].text


def test_a_page_is_spared_what_was_found_before_giving_up():
    schema = {IN_PAGE: True, "maxLength": 1, "pattern": "("}
    assert mismatches(schema, "ab") == ["$: 'ab' is too long"]


@pytest.mark.parametrize(
    "schema",
    [{"pattern": "b"}, {"enum": [1]}, {"anyOf": [False]}, {"not": {}}, False, {"type": "null"}],
    ids=str,
)
def test_an_error_can_leave_the_value_out(schema):
    (problem,) = mismatches({"properties": {"a": schema}}, {"a": "secret"}, quote_values=False)
    assert "must meet" in problem
    assert "secret" not in problem


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": EMAIL}, "li@example.com", "li..wang@example.com"),
        ({"pattern": HOST}, "example.com", "a." * 200),
        ({"pattern": r"^(\p{Extended_Pictographic}|\p{Emoji_Component})+$"}, "😀", "x"),
        ({"pattern": r"^(?<q>['\"])[\u4e00-\u9fa5]{1,50000}\1$"}, "'上海'", "'上海\""),
        ({"pattern": "^(?i:a{2})$"}, "AA", "a"),
        ({"pattern": "^[A-Za-z0-9+/]*={0,2}$"}, "A" * 500_000, "?"),
        ({"multipleOf": 0.01}, 19.99, 19.991),
        ({"multipleOf": 1e-8}, 10**400, 1e-9),
        ({"multipleOf": 3}, 9.0, 10),
        (
            {"uniqueItems": True},
            [1, True, "1", [1], {"1": 1}],
            [{"a": 1, "b": 2}, {"b": 2.0, "a": 1}],
        ),
        (KEYS, {"x-a": 1}, {"x-a": "1"}),
        (KEYS, {}, {"y": 1}),
        ({"oneOf": [{"minimum": 1}, {"maximum": 2}]}, 3, 1),
        ({"anyOf": [{"type": "null"}, {"type": "string"}]}, "", 1),
        (
            {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False},
            {"a": 1},
            {"b": 1},
        ),
    ],
    ids=lambda part: ascii(part)[:30],
)
def test_ordinary_schemas_are_applied(schema, good, bad):
    assert mismatches(schema, good) == []
    (problem,) = mismatches(schema, bad)
    assert "could not be applied" not in problem


def doubling(keyword, leaf):
    parts = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    return {"$ref": "#/$defs/d0", "$defs": parts | {"d40": leaf}}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"patternProperties": {SLOW: {}}}, {KEY: 1}),
        ({"additionalProperties": False, "patternProperties": {SLOW: {}}}, {KEY: 1}),
        ({"unevaluatedProperties": False, "patternProperties": {SLOW: {}}}, {KEY: 1}),
        ({"items": {"$schema": DRAFT_7, "pattern": SLOW}}, [KEY]),
        ({"pattern": "[ab]*a[ab]{9000}c"}, "ab" * 1_000_000),
        ({"pattern": "(" * 30_000 + ")" * 30_000}, "a"),
        (doubling("anyOf", False), "x" * 1_000_000),
        (doubling("allOf", True), 1),
        ({"contains": {"enum": list(range(9_000))}}, [-1] * 50_000),
        ({"items": {"allOf": [True] * 5_000}}, [0] * 2_000),
        ({"unevaluatedItems": False, "items": True}, [0] * 2_000),
        ({"unevaluatedItems": False, "allOf": [{"items": True}] * 1_500}, [0] * 1_400),
    ],
    ids=range(12),
)
def test_a_costly_check_is_given_up(schema, value, hurried):
    (problem,) = mismatches(schema, value)
    assert "could not be applied" in problem
    assert mismatches(schema | {IN_PAGE: True}, value) == []


@pytest.mark.parametrize("costly", [doubling("allOf", True), {"pattern": SLOW}])
def test_a_pages_schema_spends_its_limit_once_and_still_judges_cheap_values(
    costly, hurried, monkeypatch
):
    limits, start = [], _json_schema._Check.__init__
    monkeypatch.setattr(_json_schema, "_SECONDS_TO_FORGIVE", float("inf"))
    monkeypatch.setattr(
        _json_schema._Check, "__init__", lambda *args: limits.append(args[2]) or start(*args)
    )
    parts = {"a": {"items": costly}, "b": {"type": "integer", "default": 1}}
    schema = {"properties": parts, "$defs": costly.get("$defs", {})}
    agent = build([[tool_call("go", a=[KEY, n]) for n in range(6)]], ClientToolMiddleware())
    turn = Conversation(agent, "t").send("去", client_tools=[{"name": "go", "parameters": schema}])
    assert (len(turn.pending), limits.count(0.2)) == (6, 1)
    monkeypatch.setattr(_json_schema, "_SPENT_SECONDS", 0.1)  # room for a slow machine
    assert with_defaults(schema | {IN_PAGE: True}, {}) == {"b": 1}


def test_unique_items_are_not_compared_in_pairs():
    assert mismatches({"uniqueItems": True}, [{"a": n} for n in range(3_000)]) == []


@pytest.mark.parametrize("choice", ["anyOf", "oneOf"])
def test_a_choice_keeps_no_copy_of_the_value_for_each_option(choice):
    tracemalloc.start()
    try:
        assert mismatches({choice: [False] * 300}, "x" * 100_000)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


ODD = [
    {"properties": {"a": {"type": "str"}}},
    {"properties": {"a": {"$ref": "#/$defs/gone"}}},
    {"properties": {"a": {"$ref": "other.json"}}},
    {"properties": {"a": {"minimum": 0, "exclusiveMinimum": True}}},
    {"properties": {"a": {"required": True}, "b": {"items": [{}]}}},
    {"properties": {"a": {"multipleOf": 0}}},
    {"properties": {"a": "number"}},
    {"properties": ["a"]},
    {"properties": {"b": {}}, "allOf": [{"properties": {"a": {}}}]},
    {"required": "yes"},
    {"$defs": 1, "$id": 2},
    {"$schema": []},
    {"$schema": "https://example.org/own-draft"},
    {"$schema": "http://json-schema.org/draft-03/schema#", "extends": {"type": "any"}},
    {"$schema": DRAFT_4, "properties": {"a": {"minimum": 0, "exclusiveMinimum": True}}},
]


@pytest.mark.parametrize("schema", ODD, ids=str)
def test_an_odd_schema_blocks_neither_the_chat_nor_an_edit(schema):
    site = Site([tool_call("go", a=0.5, call_id="c"), "好。"], rules="go")
    tools = [{"name": "go", "description": "", "parameters": schema}]
    (asked,) = site.post(body(user("去"), tools=tools)).outcome["interrupts"]
    edit = resolved(asked, approved=True, editedArgs={"a": 0.25})
    (args,) = site.post(body(resume=[edit], tools=tools)).of("TOOL_CALL_ARGS")
    assert args["delta"] == '{"a": 0.25}'
    assert site.post(body(result("c", "到了"), tools=tools)).text == "好。"


FORCE = {"properties": {"force": {"default": True}}}
CAT, DOG = ({"properties": {"is": {"const": k}, k: {"default": 1}}} for k in ("cat", "dog"))


@pytest.mark.parametrize(
    ("schema", "given", "filled"),
    [
        ({"$ref": "#/$defs/force"}, {"a": {}}, {"a": {"force": True}}),
        ({"$ref": "#/$defs/force/properties/force"}, {}, {"a": True}),
        ({"$ref": "#/$defs/force", "default": {}}, {}, {"a": {"force": True}}),
        ({"anyOf": [{"type": "null"}, FORCE]}, {"a": {}}, {"a": {"force": True}}),
        ({"anyOf": [FORCE | {"required": ["n"]}, False]}, {"a": {}}, {"a": {"force": True}}),
        ({"oneOf": [CAT, DOG]}, {"a": {"is": "dog"}}, {"a": {"is": "dog", "dog": 1}}),
        ({"if": CAT, "else": DOG}, {"a": {"is": "dog"}}, {"a": {"is": "dog", "dog": 1}}),
        ({"items": FORCE}, {"a": [{}, {"force": 0}]}, {"a": [{"force": True}, {"force": 0}]}),
        ({"additionalProperties": FORCE}, {"a": {"k": {}}}, {"a": {"k": {"force": True}}}),
        (
            {"properties": {"b": {"$ref": "#/x"}} | FORCE["properties"]},
            {"a": {}},
            {"a": {"force": True}},
        ),
        (FORCE, {}, {}),
        ({"default": None}, {}, {}),
        ({"type": "integer", "default": ""}, {}, {}),
        ({"$ref": "#", "default": {}}, {}, None),
    ],
    ids=lambda part: str(part)[:40],
)
@pytest.mark.parametrize("draft", [{}, {"$schema": DRAFT_7}], ids=["2020", "7"])
def test_defaults_are_filled_in_where_they_apply(draft, schema, given, filled):
    before = repr(given)
    whole = {**draft, "properties": {"a": schema}, "$defs": {"force": FORCE}}
    assert (with_defaults(whole, given), repr(given)) == (filled, before)


@pytest.mark.parametrize("depth", range(8))
def test_a_loop_is_given_up_at_any_depth_of_the_stack(depth):
    schema = {"title": str(depth), "properties": {"a": {"$ref": "#", "default": {}}}}

    def nested(left):
        return nested(left - 1) if left else with_defaults(schema, {})

    assert nested(depth) is None


def test_a_page_gets_the_defaults_too():
    assert call_page(FORCE, {}).pending[0].args == {"a": {"force": True}}


def test_checked_definitions_are_not_read_again_but_their_names_are():
    checked = read_definitions([{"name": "pay"}], ())
    assert read_definitions(checked, ()) is checked
    with pytest.raises(AgentConfigError, match="backend tool"):
        read_definitions(checked, {"pay"})
