"""Fuzz requests and schemas: python -m tests.server.fuzz [times as many examples]

It runs in a process of its own, which on Linux may grow by 200 MB and no more.
"""

import json
import logging
import re
import sys
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from agentkit._json_schema import mismatches, with_defaults
from agentkit.server._http import load_json
from agentkit.testing import tool_call
from tests.server.site import Site
from tests.server.support import body, resolved, user

one_of = st.sampled_from
keys = one_of(["a", "b", "aa", "a" * 40 + "!"])
texts = keys | st.lists(one_of([*'a"\\,{\0😀', "\ud83d", "\ude00", "ud83d"]), max_size=6).map(
    "".join
)
numbers = one_of([0, 1, 1.0, 2, -1, 0.01, 19.99, 1e308, 5e-324, 2**64, 10**400])
values = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
patterns = st.recursive(
    one_of(["a", "a|a", ".", "[^b]", r"\p{L}", "^", "$", r"\1", "(?R)", "(?i)", "a" * 250]),
    lambda inner: st.builds(
        "{}{}{}){}".format,
        inner | st.just(""),
        one_of(["(", "(?:", "(?=", "(?!", "(?<="]),
        inner,
        one_of(["", "*", "+", "{30}", "{3000}", "{0,3000}"]),
    ),
    max_leaves=5,
)


def schemas(**leaves):
    def around(inner):
        several = st.lists(inner, min_size=1, max_size=3)
        single = ["not", "if", "then", "items", "contains", "additionalProperties"]
        return merged(
            **dict.fromkeys([*single, "unevaluatedItems"], inner),
            **dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], several),
            properties=st.dictionaries(keys, inner, max_size=2),
            patternProperties=st.dictionaries(leaves["pattern"], inner, max_size=2),
        )

    leaf = merged(
        type=one_of(["object", "array", "string", "integer"]),
        enum=st.lists(values, min_size=1, max_size=3),
        required=st.lists(keys, max_size=2, unique=True),
        minimum=numbers,
        **leaves,
    )
    return st.recursive(st.booleans() | leaf, around, max_leaves=5)


def merged(**fields):
    pair = st.one_of(*(st.tuples(st.just(name), value) for name, value in fields.items()))
    return st.lists(pair, min_size=1, max_size=3).map(dict)


tame = schemas(pattern=one_of(["^a+$", "b", "^(?!aa)"]))
wild = schemas(
    pattern=patterns,
    multipleOf=numbers,
    uniqueItems=st.booleans(),
    unevaluatedProperties=st.booleans(),
    **{"$ref": one_of(["#", "#/properties/a", "#/not"]), "$id": texts, "$schema": texts},
)
messages = st.builds(
    dict,
    id=keys | texts,
    role=one_of(["user", "tool", "assistant"]),
    toolCallId=st.just("c"),
    content=texts | st.lists(st.builds(dict, type=st.just("text"), text=texts)) | values,
)
oddities = merged(
    messages=st.lists(messages, max_size=3),
    **dict.fromkeys(["state", "forwardedProps", "context", "resume", "tools", "runId"], values),
)


def reads_json_as_python_does(value, escaped):
    data = json.dumps(value, ensure_ascii=escaped).encode(errors="surrogatepass")
    mended = json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace")
    assert load_json(data) == json.loads(mended)


def judges_as_jsonschema_does(schema, value):
    schema = {"allOf": [schema]}
    assert (not mismatches(schema, value)) == Draft202012Validator(schema).is_valid(value)


def applies_any_schema(schema, value):
    schema = {"allOf": [schema]}
    assert "MemoryError" not in str(mismatches(schema, value))
    with_defaults({"properties": {"a": schema, "b": {"default": 1}}}, {"a": value})


def survives_any_request(schema, edit, odd):
    site = Site([tool_call("locate", call_id="c"), *["好。"] * 4], rules="locate")
    tools = [{"name": "locate", "description": "", "parameters": {"properties": {"a": schema}}}]

    def send(request):
        headers = {"x-user": "li", "content-type": "application/json"}
        response = site.client.post("/agent", content=json.dumps(request), headers=headers)
        assert response.status_code in (200, 400, 413, 422)
        last = json.loads(response.text.split("data: ")[-1])
        assert last.get("code") != "run_failed"
        return last.get("outcome", {}).get("interrupts", [])

    for asked in send(body(user("去"), tools=tools)):
        send(body(resume=[resolved(asked, approved=True, editedArgs={"a": edit})], tools=tools))
    send(body(tools=tools) | odd)


def cap_memory():
    if sys.platform == "linux":
        import resource

        used = int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        resource.setrlimit(resource.RLIMIT_DATA, (used + 200_000_000,) * 2)


def fuzz(check, examples, *inputs):
    seeded = settings(
        max_examples=examples * int(sys.argv[1] if sys.argv[1:] else 1),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    seeded(given(*inputs)(check))()


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    survives_any_request({}, 1, {})  # so that imports and threads are not counted
    cap_memory()
    fuzz(reads_json_as_python_does, 300, values, st.booleans())
    fuzz(judges_as_jsonschema_does, 300, tame, values)
    fuzz(applies_any_schema, 200, wild, values)
    fuzz(applies_any_schema, 150, st.builds(dict, pattern=patterns), keys)
    fuzz(survives_any_request, 50, wild, values, oddities)
