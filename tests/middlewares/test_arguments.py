"""The condition, the reviewer, the policy, the audit and the tool all have one set of arguments."""

import random
from collections import deque
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import date
from itertools import count
from typing import Annotated
from uuid import UUID, uuid4

import pytest
from fastmcp import Client, FastMCP
from langchain.agents import create_agent
from langchain.mcp import as_langchain_tool
from langchain.tools import InjectedState, ToolRuntime
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool, Tool, tool
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    create_model,
    model_validator,
)

from agentkit import Conversation, InvalidAnswerError
from agentkit._calls.call import Call
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ToolPolicyMiddleware
from agentkit.testing import tool_call
from tests.support import build, entries, pick, results


class Watched:
    """An agent with one gated tool, and what each party saw of its arguments."""

    def __init__(self, talk, schema, args, *, asks=lambda args: True):
        self.when, self.policy, self.got = [], [], []

        def when(request):
            self.when.append(request.tool_call["args"])
            return asks(request.tool_call["args"])

        def act(**given):
            self.got.append(given)
            return "好了"

        stack = [
            AuditMiddleware(),
            ToolPolicyMiddleware(
                lambda *_: True, allow_args=lambda _, a, __: not self.policy.append(a)
            ),
            ApprovalMiddleware({"act": {"when": when}}),
        ]
        tools = [StructuredTool(name="act", description="Act.", args_schema=schema, func=act)]
        self.chat = talk(build([tool_call("act", args), "好。"], *stack, tools=tools))
        self.turn = self.chat.send("办")

    def decide(self, decision, *args):
        self.turn = self.chat.resume(getattr(self.turn.pending[0], decision)(*args))
        return entries(self.turn.state)[0]["executed_args"]


serial = count()


class Transfer(BaseModel):
    fen: Annotated[int, Field(le=1_000), AfterValidator(lambda yuan: yuan * 100)]
    reference: UUID = Field(default_factory=uuid4)
    number: Annotated[int, AfterValidator(lambda _: next(serial))] = 0
    dry_run: bool = True


@pytest.mark.parametrize("asks", [True, False])
def test_validators_and_default_factories_give_everyone_the_same_values(talk, asks):
    args = {"fen": "50", "number": 0, "dry_run": "false"}
    seen = Watched(talk, Transfer, args, asks=lambda args: asks and not args["dry_run"])
    if asks:
        shown = seen.turn.pending[0].args
        assert seen.decide("approve") == shown
    (got,) = seen.got
    assert pick(got, "fen", "dry_run") == (5_000, False)
    assert seen.when == seen.policy == [got]
    assert entries(seen.turn.state)[0]["executed_args"] == got | {
        "reference": str(got["reference"])
    }


@pytest.mark.parametrize(("change", "fen"), [({"dry_run": False}, 5_000), ({"fen": "300"}, 300)])
def test_an_edit_gives_the_values_that_run(talk, change, fen):
    seen = Watched(talk, Transfer, {"fen": 50})
    shown = seen.turn.pending[0].args
    assert seen.decide("edit", shown | change) == shown | change | {"fen": fen}
    assert pick(seen.got[0], "fen", "reference") == (fen, UUID(shown["reference"]))


def test_a_validator_may_tidy_an_edit_but_neither_changes_nor_misses_it(talk):
    class Mail(BaseModel):
        to: Annotated[str, AfterValidator(lambda to: to.strip().lower())]
        copies: Annotated[int, AfterValidator(lambda copies: min(copies, 3))]

    seen = Watched(talk, Mail, {"to": "a@example.org", "copies": 1})
    with pytest.raises(InvalidAnswerError, match="copies: the tool would change"):
        seen.decide("edit", {"to": "a@example.org", "copies": 99})
    seen.decide("edit", {"to": " B@example.org ", "copies": 2})
    assert seen.got == [{"to": "b@example.org", "copies": 2}]


class Line(BaseModel):
    day: date
    key: UUID = Field(default_factory=uuid4)


class Order(BaseModel):
    lines: list[Line]
    tags: set[str] = set("甲乙丙丁")
    token: SecretStr = SecretStr("hunter2")
    everyone: bool = True


def test_nested_values_keep_their_types_and_defaults_and_a_secret_stays_hidden(talk):
    seen = Watched(talk, Order, {"lines": [{"day": "2026-01-02"}]})
    shown = seen.turn.pending[0].args
    seen.decide("approve")
    (got,) = seen.got
    assert got["lines"] == [Line(day=date(2026, 1, 2), key=shown["lines"][0]["key"])]
    assert (got["token"].get_secret_value(), got["tags"]) == ("hunter2", set(shown["tags"]))
    assert "hunter2" not in repr([shown, seen.turn.state["audit"]])


JSON_SCHEMA = {"type": "object", "properties": {"amount": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("schema", "args", "complaint"),
    [
        (Order, {"lines": [], "every_one": False}, "no argument 'every_one'"),
        (Order, {"lines": [{"day": "2026-01-02", "kye": 1}]}, "no argument 'kye'"),
        (Transfer, {"fen": "lots"}, "fen: Input should be a valid integer"),
        (JSON_SCHEMA, {"amount": "lots"}, "amount"),
        (JSON_SCHEMA, {"amuont": 1}, "no argument 'amuont'"),
    ],
)
def test_a_bad_argument_goes_back_to_the_model_before_anyone_is_asked(
    talk, schema, args, complaint
):
    seen = Watched(talk, schema, args)
    assert (seen.turn.pending, seen.when, seen.got) == ([], [], [])
    assert complaint in results(seen.turn.state)[0].text
    assert pick(entries(seen.turn.state)[0], "status", "executed_args") == ("error", None)


def test_injected_arguments_reach_the_tool_and_no_one_else(talk):
    @tool
    def pay(
        fen: Annotated[int, AfterValidator(lambda yuan: yuan * 100)],
        runtime: ToolRuntime,
        messages: Annotated[list, InjectedState("messages")],
        call_id: Annotated[str, InjectedToolCallId],
    ) -> str:
        """Pay."""
        return f"{fen} {messages[0].text} {call_id} {runtime.tool_call_id}"

    script = [tool_call("pay", {"fen": 5, "messages": ["伪造"]}, call_id="c"), "好。"]
    chat = talk(build(script, AuditMiddleware(), ApprovalMiddleware("pay"), tools=[pay]))
    (call,) = chat.send("付款").pending
    (entry,) = entries(chat.resume(call.approve()).state)
    assert (call.args, entry["executed_args"]) == ({"fen": 500}, {"fen": 500})
    assert entry["result"] == "500 付款 c c"


class Counter(BaseTool):
    name: str = "act"
    description: str = "Count."
    total: int = 0

    def _run(self, step: int, times: int = 2) -> str:
        self.total += step * times
        return str(self.total)


def test_tools_with_no_schema_are_gated_and_keep_their_own_state(talk):
    counter, echo = Counter(), Tool("echo", lambda text: text, "Echo.")
    script = [[tool_call("act", step="3"), tool_call("echo", {"__arg1": "喂"})], "好。"]
    chat = talk(build(script, ApprovalMiddleware("act", "echo"), tools=[counter, echo]))
    pending = chat.send("办").pending
    assert [call.args for call in pending] == [{"step": 3, "times": 2}, {"__arg1": "喂"}]
    state = chat.resume(*(call.approve() for call in pending)).state
    assert ([m.text for m in results(state)], counter.total) == (["6", "喂"], 6)


def test_an_argument_named_config_reaches_the_tool(talk):
    @tool
    def restart(
        runtime: ToolRuntime, settings: RunnableConfig, callbacks=None, config: str = "production"
    ) -> str:
        """Restart."""
        return f"{config} {runtime.tool_call_id} {settings['configurable']['thread_id']}"

    script = [tool_call("restart", {"config": "staging"}, call_id="c"), "好。"]
    chat = talk(build(script, ApprovalMiddleware("restart"), tools=[restart]))
    (call,) = chat.send("重启").pending
    assert call.args == {"config": "staging"}
    assert results(chat.resume(call.approve()).state)[0].text == "staging c t"


def test_an_argument_that_would_be_dropped_stops_a_call_that_nothing_can_bind():
    @tool
    def restart(config: str = "production") -> str:
        """Restart."""
        raise AssertionError(config)

    script = [tool_call("restart", {"config": "staging"}), "好。"]
    agent = build(script, ApprovalMiddleware("restart"), tools=[restart])
    (call,) = Conversation(agent, "t").send("重启").pending
    bare = build(script, tools=[restart], factory=create_agent, checkpointer=agent.checkpointer)
    with pytest.raises(InvalidAnswerError, match="restore its approval"):
        Conversation(bare, "t").resume(call.approve())


class Changes(BaseModel):
    name: str | None = None
    phone: str | None = None
    key: UUID = Field(default_factory=uuid4)
    pin: SecretStr | None = None


class Update(BaseModel):
    one: Changes = Changes(name="甲")
    many: list[Changes] = []


@pytest.mark.parametrize("given", [{}, {"one": {"name": "甲", "pin": "1234"}}])
def test_an_edit_changes_only_what_was_changed(talk, given):
    seen = Watched(talk, Update, given | {"many": [{"name": "丙"}, {"phone": None}]})
    args = seen.turn.pending[0].args
    edit = {"one": args["one"] | {"name": "乙"}, "many": args["many"][1:]}
    assert seen.decide("edit", edit) == edit
    (got,) = seen.got
    pin = {"pin": SecretStr("1234")} if given else {}
    assert got["one"].model_dump(exclude_unset=True) == {"name": "乙", **pin}
    assert [each.model_dump(exclude_unset=True) for each in got["many"]] == [{"phone": None}]


A, B, NEW = {"name": "甲", "phone": None}, {"name": "乙", "pin": SecretStr("2")}, {"name": "新"}


@pytest.mark.parametrize(
    ("edit", "rows"),
    [
        (lambda a, b: [NEW, a, b], [NEW, A, B]),
        (lambda a, b: [b, a], [B, A]),
        (lambda a, b: [b | NEW], [B | NEW]),
        (lambda a, b: [a | NEW, b | NEW], [A | NEW, B | NEW]),
        (lambda a, b: [NEW, a, b | {"phone": "1"}], [NEW, A, B | {"phone": "1"}]),
    ],
)
def test_a_row_keeps_its_unset_fields_and_its_secret_wherever_it_moves(edit, rows):
    seen = Watched(in_thread, Update, {"many": [A, B | {"pin": "2"}]})
    seen.decide("edit", {"many": edit(*seen.turn.pending[0].args["many"])})
    assert [each.model_dump(exclude_unset=True) for each in seen.got[0]["many"]] == rows


class Letter(BaseModel, frozen=True):
    bcc: str = Field("", exclude=True)


@dataclass(frozen=True, slots=True)
class Parcel:
    letter: Letter
    pin: SecretStr | None = None
    key: UUID = field(default_factory=uuid4)


@pytest.mark.parametrize("kind", [tuple[Letter, ...], deque[Letter], Parcel])
def test_an_excluded_field_is_shown_in_any_container(kind):
    given = {"letter": {"bcc": "乙"}} if kind is Parcel else [{"bcc": "乙"}]
    seen = Watched(in_thread, create_model("Post", post=(kind, ...)), {"post": given})
    shown = seen.turn.pending[0].args
    assert "乙" in repr(shown)
    assert seen.decide("approve") == shown


@pytest.mark.parametrize("bcc", [None, "丙"])
def test_a_dataclass_keeps_the_default_that_was_shown_and_its_secret(bcc):
    given = {"post": [{"letter": {"bcc": "乙"}, "pin": "1234"}]}
    seen = Watched(in_thread, create_model("Post", post=(tuple[Parcel], ...)), given)
    (shown,) = seen.turn.pending[0].args["post"]
    with pytest.raises(InvalidAnswerError, match="no argument 'leter'"):
        seen.decide("edit", {"post": [shown | {"leter": {}}]})
    seen.decide(*("edit", {"post": [shown | {"letter": {"bcc": bcc}}]}) if bcc else ["approve"])
    parcel = Parcel(Letter(bcc=bcc or "乙"), SecretStr("1234"), UUID(shown["key"]))
    assert seen.got == [{"post": (parcel,)}]


@pytest.mark.parametrize("schema", [create_model("Any", v=(object, ...)), {"type": "object"}])
@pytest.mark.parametrize(("old", "new"), [(1, True), ({"a": [False]}, {"a": [0]})])
def test_an_edit_tells_true_from_one(schema, old, new):
    seen = Watched(in_thread, schema, {"v": old})
    assert repr([seen.decide("edit", {"v": new})]) == repr(seen.got) == repr([{"v": new}])


@pytest.mark.parametrize(("amount", "runs"), [(5, True), ("500", False)])
def test_a_policy_is_not_left_to_judge_what_breaks_a_json_schema(talk, amount, runs):
    got = []
    pay = StructuredTool(name="pay", args_schema=JSON_SCHEMA, func=lambda **args: got.append(args))
    policy = ToolPolicyMiddleware(lambda *_: True, allow_args=lambda _, a, __: a["amount"] != 500)
    agent = build([tool_call("pay", amount=amount), "好。"], policy, tools=[pay])
    (result,) = results(talk(agent).send("付款").state)
    assert (bool(got), "Invalid arguments for pay: $.amount" in result.text) == (runs, not runs)


def test_an_approval_sets_no_field_that_was_unset(talk):
    seen = Watched(talk, Update, {"one": {"name": "甲"}})
    seen.decide("approve")
    assert seen.got[0]["one"].model_fields_set == {"name"}


def test_a_validator_finds_unset_what_neither_the_model_nor_the_editor_set(talk):
    class Either(BaseModel):
        name: str = ""
        phone: str = ""

        @model_validator(mode="after")
        def only_one(self):
            assert len(self.model_fields_set) == 1
            return self

    seen = Watched(talk, Either, {"name": "甲"})
    seen.decide("edit", seen.turn.pending[0].args | {"name": "乙"})
    assert seen.got == [{"name": "乙", "phone": ""}]


class Trip(BaseModel):
    town: str = Field(alias="city")
    days: int = 1


@pytest.mark.parametrize("written", ["city", "town"])
@pytest.mark.parametrize(
    ("change", "ran"),
    [({"days": 2}, ("北京", 2)), ({"town": "上海"}, ("上海", 1)), ({"city": "上海"}, ("上海", 1))],
)
def test_a_field_goes_by_its_name_or_its_alias(written, change, ran):
    seen = Watched(in_thread, Trip, {written: "北京"})
    seen.decide("edit", seen.turn.pending[0].args | change)
    assert pick(seen.got[0], "town", "days") == ran


def in_thread(agent):
    return Conversation(agent, "t")


class Options(BaseModel):
    recursive: bool = True
    owner: str | None = None


async def test_an_mcp_tools_defaults_are_seen_and_its_nulls_stay_unset():
    server, got = FastMCP("files"), []

    @server.tool
    def delete(options: Options | None, permanent: bool = True, config: str = "production") -> str:
        got.append((options.model_dump(exclude_unset=True), permanent, config))
        return "删了"

    async with Client(server) as client:
        tools = [await as_langchain_tool(each, client) for each in await client.list_tools()]
        rule = {"when": lambda request: request.tool_call["args"].get("permanent", False)}
        script = [tool_call("delete", {"options": {}, "config": "staging"}), "好。"]
        chat = in_thread(build(script, ApprovalMiddleware({"delete": rule}), tools=tools))
        (call,) = (await chat.asend("删")).pending
        assert call.args == {"options": {"recursive": True}, "permanent": True, "config": "staging"}
        await chat.aresume(call.edit(call.args | {"permanent": False}))
    assert got == [({"recursive": True}, False, "staging")]


@pytest.mark.parametrize("is_older", [True, False])
def test_a_default_that_was_not_shown_stops_all_but_an_older_question(is_older, monkeypatch):
    schema, ask = deepcopy(JSON_SCHEMA), Call.ask

    def as_before(call, question):
        del question.asked["has_defaults"]
        return ask(call, question)

    if is_older:
        monkeypatch.setattr(Call, "ask", as_before)
    seen = Watched(in_thread, schema, {"amount": 1})
    schema["properties"]["permanent"] = {"default": True}
    with nullcontext() if is_older else pytest.raises(InvalidAnswerError, match="never saw"):
        seen.decide("approve")
    assert seen.got == [{"amount": 1}] * is_older


NAMES = ["config", "run_manager", "callbacks", "args", "kwargs", "self", "func", "type", "a", "b"]


def some_model(rng, depth=0):
    """A model, and a function that makes up an input for it."""
    fields, makers = {}, {}
    for name in rng.sample(NAMES, rng.randint(1, 4)):
        kind, make = int, lambda: rng.randrange(100)
        if depth < 2 and rng.random() < 0.4:
            kind, make = some_model(rng, depth + 1)
            if rng.random() < 0.4:
                kind, make = list[kind], lambda one=make: [one() for _ in range(rng.randrange(3))]
        options = {"alias": f"{name}Alias"} if rng.random() < 0.3 else {}
        if kind is int:
            options |= rng.choice([{}, {"default": 7}, {"default_factory": lambda: next(serial)}])
        elif rng.random() < 0.4:
            kind, options["default"] = kind | None, None
        fields[name] = kind, Field(**options, exclude=rng.random() < 0.1)
        makers[options.get("alias", name)] = make, fields[name][1].is_required()

    def make_input():
        return {k: make() for k, (make, needed) in makers.items() if needed or rng.random() < 0.5}

    config = ConfigDict(serialize_by_alias=rng.random() < 0.2)
    return create_model(f"Model{next(serial)}", __config__=config, **fields), make_input


def some_edit(rng, value):
    if isinstance(value, dict):
        return {name: some_edit(rng, part) for name, part in value.items()}
    if isinstance(value, list):
        return [some_edit(rng, item) for item in value[: rng.choice([1, 9])]]
    return value + 1_000_000 if value is not None and rng.random() < 0.3 else value


def as_json(value, *, only_set=False):
    if isinstance(value, BaseModel):
        value = {k: v for k, v in value if not only_set or k in value.model_fields_set}
    if isinstance(value, dict):
        return {name: as_json(part, only_set=only_set) for name, part in value.items()}
    return (
        [as_json(each, only_set=only_set) for each in value] if isinstance(value, list) else value
    )


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, part in parts for k, v in leaves(part, (*path, key)).items()}


@pytest.mark.parametrize("is_json", [False, True], ids=["pydantic", "json"])
@pytest.mark.parametrize("seed", range(30))
def test_the_tool_gets_what_was_shown_or_nothing_runs(seed, is_json):
    rng = random.Random(seed)
    model, make_input = some_model(rng)
    given = make_input()
    seen = Watched(in_thread, model.model_json_schema() if is_json else model, given)
    if not is_json and "self" in model.model_fields:  # LangChain cannot pass it on
        assert (seen.turn.pending, seen.got) == ([], [])
        return
    shown = seen.turn.pending[0].args
    decided = some_edit(rng, shown) if seed % 3 else shown
    audited = seen.decide("edit", decided) if seed % 3 else seen.decide("approve")
    assert as_json(seen.got) == seen.policy == [decided] == [audited]
    assert seen.when[0] == shown
    if not is_json:
        was_set = leaves(as_json(model(**given), only_set=True)).keys()
        changed = {path for path, leaf in leaves(decided).items() if leaves(shown)[path] != leaf}
        is_set = leaves(as_json(seen.got[0], only_set=True))
        assert {path for path in is_set if len(path) > 1} <= was_set | changed
