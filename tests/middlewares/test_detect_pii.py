import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain.agents.middleware import PIIMiddleware

from agentkit import Conversation
from agentkit.middlewares import detect_pii
from agentkit.testing import ScriptedModel
from tests.support import build

VALUES = {
    "email": [
        "wang@example.org",
        "Li.Lei+tag@mail.example.com.cn",
        "13912345678@163.com",
        "o'neil@example.org",
        "ｗａｎｇ＠ｅｘａｍｐｌｅ．ｏｒｇ",
    ],
    "mobile": [
        "13912345678",
        "139 1234 5678",
        "139-1234-5678",
        "139.1234.5678",
        "1391 2345 678",
        "+86 139 1234 5678",
        "+8613912345678",
        "0086-13912345678",
        "（+86）13912345678",
        "１３９１２３４５６７８",
        "139\u30001234\u30005678",
    ],
    "credit_card": [
        "4111111111111111",
        "4111 1111 1111 1111",
        "5555-5555-5555-4444",
        "3782 822463 10005",
        "6205500000000000004",
        "6205 5000 0000 0000 004",
    ],
    "resident_id": [
        "11010519491231002X",
        "11010519491231002x",
        "110105 19491231 002X",
        "110105-1949-12-31-002X",
        "1101 0519 4912 3100 2X",
        "440524188001010014",
    ],
    "ip": ["192.0.2.17", "192.000.002.017", "2001:db8::1", "fe80::1ff:fe23:4567:890a"],
}
SURROUNDINGS = [
    "{}",
    "号码是{}谢谢",
    "号码：{}，请回电。",
    "Use {}.",
    "Use '{}', please",
    "（{}）",
    "id:{}\n",
    "see...{}...",
    "2026-12-25 {} 100元",
]


def found(text):
    matches = detect_pii(text)
    assert all(text[m["start"] : m["end"]] == m["value"] for m in matches)
    return [(m["type"], m["value"]) for m in matches]


@pytest.mark.parametrize("kind", VALUES)
def test_a_value_is_found_as_people_type_it_with_none_of_the_sentence(kind):
    for value in VALUES[kind]:
        for around in SURROUNDINGS:
            assert found(around.format(value)) == [(kind, value)], around


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("13912345678 13812345678/13712345678", ["13912345678", "13812345678", "13712345678"]),
        ("1.13912345678\n2.13812345678", ["13912345678", "13812345678"]),
        ("tel13912345678", ["13912345678"]),
        ("4111 1111 1111 1111 12/28", ["4111 1111 1111 1111"]),
        ("4111111111111111 5555555555554444", ["4111111111111111", "5555555555554444"]),
        ("http://192.0.2.17:8080/路径", ["192.0.2.17"]),
        ("Mail wang@example.org.Thanks", ["wang@example.org"]),
        (json.dumps("电话13912345678\nwang@example.org"), ["13912345678", "wang@example.org"]),
    ],
)
def test_neighbours_are_told_apart(text, values):
    assert [value for _, value in found(text)] == values


@pytest.mark.parametrize(
    "text",
    [
        "卡号4111111111111112",
        "110105194912310021",
        "订单号20261225139123456780",
        "时间戳1798226400000和1798226400",
        "12345678901",
        "3.14159265358 0.13912345678 0.4111111111111111",
        "版本v1.2.3.4和1.2.3.4.5和999.1.1.1",
        "12:30:45 2026:12:25 aa:bb:cc:dd:ee:ff std::vector items[1::2]",
        "logo@2x.png react@18.2.0 @张三",
        "13 14 15 16 17 18 19 20 21",
        "0000000000000000",
        "9f3a13912345678b7c",
    ],
)
def test_ordinary_numbers_are_left_alone(text):
    assert found(text) == []


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"1 -.@:X中\\", *(v[0] for v in VALUES.values())])).map("".join))
def test_matches_are_in_order_and_never_overlap(text):
    found(text)
    edges = [edge for m in detect_pii(text) for edge in (m["start"], m["end"])]
    assert edges == sorted(edges)


@pytest.mark.parametrize("unit", ["a", "a.", "@a.", "a@", "1", "1 ", "111 ", "1.", "2001:g", "+86"])
def test_a_value_is_found_after_a_long_near_miss(unit):
    # A pattern that backtracked over the whole text would not finish.
    assert found(f"{unit * 100_000}，电话13912345678") == [("mobile", "13912345678")]


def test_it_fits_langchains_own_middleware():
    model = ScriptedModel(["好。"])
    Conversation(build(model, PIIMiddleware("pii", detector=detect_pii)), "t").send(
        "邮箱是wang@example.org谢谢，电话13912345678请回电"
    )
    assert model.prompts[0][0].text == "邮箱是[REDACTED_EMAIL]谢谢，电话[REDACTED_MOBILE]请回电"
