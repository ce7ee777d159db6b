"""A page's schema is applied as written, or refused before it costs much."""

import time
import tracemalloc
from uuid import uuid4

import pytest

from agentkit import AgentConfigError
from agentkit._json_schema import _check, mismatches, schema_problem
from agentkit.middlewares.client_tool import _definitions, read_definitions

DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7))
EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)
HOST = r"^(?=.{1,253}\.?$)[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?(?:\.[a-z0-9][-0-9a-z]{0,61})*\.?$"
KEYS = {"patternProperties": {"^x-": {"type": "integer"}}, "additionalProperties": False}
GAVE_UP = ["the tool's schema could not be applied (TimeoutError)"]


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(_check, "_MAX_SECONDS", 0.2)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": EMAIL}, "li@example.com", "li..wang@example.com"),
        ({"pattern": HOST}, "example.com", "a." * 200),
        ({"pattern": r"^(\p{Extended_Pictographic}|\p{Emoji_Component})+$"}, "😀", "x"),
        ({"pattern": r"^(?<q>['\"])[\u4e00-\u9fa5]{1,50000}\1$"}, "'上海'", "'上海\""),
        ({"pattern": r"(?xi) ^ a{2} $ # a comment ("}, "AA", "a"),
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
    assert schema_problem(schema) is None
    assert mismatches(schema, good) == []
    (problem,) = mismatches(schema, bad)
    assert "could not be applied" not in problem


@pytest.mark.parametrize(
    ("pattern", "complaint"),
    [
        ("(a{300}){300}", "10,000 parts"),
        ("(" * 15 + "a" + ")+" * 15, "10,000 parts"),
        ("(?x)(a{3 0 0}) # \n {300}", "10,000 parts"),
        ("(?fi)" + "[\0-\uffff]" * 60, "10,000 parts"),
        ("(?:aa)[a]" * 101, "300 plain characters"),
    ],
    ids=range(5),
)
def test_a_pattern_too_large_to_compile_is_refused_new_or_stored(pattern, complaint):
    assert complaint in schema_problem({"pattern": pattern})
    assert complaint in schema_problem({"patternProperties": {pattern: {}}})
    assert "could not be applied" in mismatches({"pattern": pattern}, "a")[0]


SLOW, KEY = "^(a|a)+$", "a" * 24 + "!"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"patternProperties": {SLOW: {}}}, {KEY: 1}),
        ({"additionalProperties": False, "patternProperties": {SLOW: {}}}, {KEY: 1}),
        ({"unevaluatedProperties": False, "patternProperties": {SLOW: {}}}, {KEY: 1}),
        ({"items": {"$schema": DRAFT_7, "pattern": SLOW}}, [KEY]),
        ({"pattern": "^[acegikmoqsuwy]"}, "a" * 1_000_000),
        ({"items": {"allOf": [True] * 5_000}}, [0] * 2_000),
        ({"unevaluatedItems": False, "items": True}, [0] * 2_000),
        ({"unevaluatedItems": False, "allOf": [{"items": True}] * 1_500}, [0] * 1_400),
    ],
    ids=range(8),
)
def test_a_costly_check_is_given_up(schema, value, hurried):
    started = time.thread_time()
    assert mismatches(schema, value) == GAVE_UP
    assert time.thread_time() - started < 1


def test_unique_items_are_not_compared_in_pairs():
    started = time.thread_time()
    assert mismatches({"uniqueItems": True}, [{"a": n} for n in range(3_000)]) == []
    assert time.thread_time() - started < 1


@pytest.mark.parametrize("choice", ["anyOf", "oneOf"])
def test_a_choice_keeps_no_copy_of_the_value_for_each_option(choice):
    tracemalloc.start()
    try:
        assert mismatches({choice: [False] * 300}, "x" * 100_000)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "schema",
    [{"$schema": DRAFT_4, "enum": ["", *range(4_000)]}, {"not": {"allOf": [{}] * 15_000}}],
    ids=["enum", "subschemas"],
)
def test_a_schema_that_is_slow_to_check_is_refused(schema, hurried):
    started = time.thread_time()
    with pytest.raises(AgentConfigError, match=r"'slow'.*too long to check"):
        read_definitions([{"name": "slow", "parameters": schema}], ())
    assert time.thread_time() - started < 1


def test_so_are_schemas_that_are_slow_together(monkeypatch):
    monkeypatch.setattr(_definitions, "MAX_SECONDS", 0.05)
    schema = {"title": uuid4().hex, "allOf": [{}] * 100}
    with pytest.raises(AgentConfigError, match="Send fewer"):
        read_definitions([{"name": f"t{n}", "parameters": schema} for n in range(100)], ())


def test_checked_definitions_are_not_read_again_but_their_names_are():
    checked = read_definitions([{"name": "pay"}], ())
    assert read_definitions(checked, ()) is checked
    with pytest.raises(AgentConfigError, match="backend tool"):
        read_definitions(checked, {"pay"})
