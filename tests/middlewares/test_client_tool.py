import json
import socket
from functools import reduce

import langchain.agents
import pytest
from langchain.agents.middleware import wrap_tool_call
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from agentkit import AgentConfigError, Conversation, InvalidAnswerError
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ClientToolMiddleware
from agentkit.testing import ScriptedModel, tool_call
from tests.support import LOCATE, build, entries, get_weather, on_thread, pick, results

SCHEMA = LOCATE["inputSchema"]
STORED = {"name": "locate", "description": "定位", "parameters": SCHEMA}


def with_schema(**schema):
    return {"name": "locate", "inputSchema": {"type": "object", **schema}}


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), 1)


def start(args=None, definition=LOCATE):
    model = ScriptedModel([tool_call("locate", args), "好。"])
    chat = Conversation(build(model, AuditMiddleware(), ClientToolMiddleware()), "t")
    return chat, chat.send("定位", client_tools=[definition]), model


def offered(model):
    return [tool["name"] for tool in model.offered_tools[-1]]


@pytest.mark.parametrize("definition", [LOCATE, STORED, {"type": "function", "function": STORED}])
def test_mcp_ag_ui_and_openai_definitions_are_the_same_tool(definition):
    _, turn, model = start(definition=definition)
    assert turn.state["client_tools"] == model.offered_tools[0] == [STORED]


def test_tools_stay_until_replaced_and_never_reach_another_thread(talk):
    model = ScriptedModel(["好。"], repeat=True)
    agent = build(model, ClientToolMiddleware())
    seen = []
    for thread, tools in [
        ("a", [LOCATE]),
        ("b", None),
        ("a", None),
        ("a", [{"name": "x"}]),
        ("a", []),
    ]:
        talk(agent, thread).send("你好", client_tools=tools)
        seen.append(offered(model))
    assert seen == [["locate"], [], ["locate"], ["x"], []]


BAD = {
    "not a list": (LOCATE, "must be a list"),
    "not a dict": (["locate"], r"client_tools\[0\] must be a dict"),
    "no name": ([{"description": "x"}], "has the name None"),
    "chinese name": ([{"name": "定位"}], "ASCII letters"),
    "name with a line break": ([{"name": "locate\n"}], "ASCII letters"),
    "long name": ([{"name": "x" * 65}], "1 to 64"),
    "description": ([{"name": "x", "description": 3}], "text as its description"),
    "duplicate": ([LOCATE, LOCATE], "'locate' is declared twice"),
    "backend name": ([{"name": "get_weather"}], "name of a backend tool"),
    "not an object": ([with_schema(type="array")], '"type": "object"'),
    "two schemas": ([{**LOCATE, "parameters": {"type": "object"}}], "two different schemas"),
    "nan": ([with_schema(default=float("nan"))], "is not JSON"),
    "count": ([{"name": f"t{n}"} for n in range(257)], "limit is 256"),
    "size": ([{"name": "x", "description": "长" * 30_000}], "65,536 bytes"),
    "total": ([{"name": f"t{n}", "description": "x" * 60_000} for n in range(20)], "together"),
    "depth": ([with_schema(default=nested(40))], "32 levels"),
}


@pytest.mark.parametrize("plain", [False, True], ids=["conversation", "plain"])
@pytest.mark.parametrize(("tools", "complaint"), BAD.values(), ids=BAD)
def test_a_bad_definition_is_refused_and_the_old_ones_stay(tools, complaint, plain):
    model = ScriptedModel(["好。"], repeat=True)
    agent = build(model, ClientToolMiddleware(), tools=[get_weather])
    chat = Conversation(agent, "t")
    chat.send("一", client_tools=[LOCATE])
    with pytest.raises(AgentConfigError, match=complaint):
        if plain:
            agent.invoke({"messages": "二", "client_tools": tools}, on_thread())
        else:
            chat.send("二", client_tools=tools)
    assert len(model.prompts) == 1
    assert agent.get_state(on_thread()).values["client_tools"] == [STORED]
    agent.invoke({"messages": "三"}, on_thread())
    assert offered(model) == ["get_weather", "locate"]


def test_a_bad_definition_leaves_a_pause_open():
    chat, turn, _ = start()
    with pytest.raises(AgentConfigError):
        chat.send("再来", client_tools=[{"name": "坏"}])
    assert chat.pending() == turn.pending != []


def test_in_a_stock_agent_a_backend_tool_keeps_its_name():
    model = ScriptedModel([tool_call("get_weather", city="北京"), "好。"])
    stock = langchain.agents.create_agent
    agent = build(model, ClientToolMiddleware(), tools=[get_weather], factory=stock)
    with pytest.raises(AgentConfigError, match="name of a backend tool"):
        agent.invoke({"messages": "一", "client_tools": [{"name": "get_weather"}]}, on_thread())
    assert results(agent.invoke({"messages": "二"}, on_thread()))[0].text == "北京晴"
    assert offered(model) == ["get_weather"]


def test_a_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        remote = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"}
        assert start({"a": 1}, with_schema(properties={"a": remote}))[1].pending
        hidden = with_schema(examples=[remote], properties={"a": {"$ref": "#/examples/0"}})
        start({"a": 1}, hidden)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("schema", "args", "complaint"),
    [
        (SCHEMA, {"precise": "yes"}, "$.precise: 'yes' is not of type 'boolean'"),
        ({"required": ["city"]}, {}, "'city' is a required property"),
        ({"properties": {"a": {"pattern": r"^\p{sc=Han}+$"}}}, {"a": "x"}, "does not match"),
        ({"properties": {"a": {"pattern": "^(a|a)+$"}}}, {"a": "a" * 60 + "!"}, "does not match"),
    ],
)
def test_on_a_mismatch_the_model_gets_an_error_and_the_browser_nothing(schema, args, complaint):
    _, turn, model = start(args, with_schema(**schema))
    assert turn.pending == []
    assert model.prompts[-1][-1].status == "error"
    assert complaint in model.prompts[-1][-1].text
    assert pick(entries(turn.state)[0], "status", "executed_args") == ("error", None)


def test_the_browser_gets_what_the_model_sent_and_the_defaults():
    names = ["self", "config", "callbacks", "run_manager", "runtime", "args", "$ref", "中文"]
    args = {**dict.fromkeys(names, "值"), "n": 1.0, "nothing": None}
    properties = {"$ref": {"type": "string"}, "zoom": {"default": 3, "maximum": 10**20}}
    chat, turn, _ = start(args, with_schema(properties=properties))
    args["zoom"] = 3
    assert json.dumps(turn.pending[0].args) == json.dumps(args)
    assert entries(chat.resume(turn.pending[0].result(1)).state)[0]["executed_args"] == args


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "null"),
        ({}, "{}"),
        ([], "[]"),
        (False, "false"),
        (0, "0"),
        ("", '""'),
        ("上海", "上海"),
        ({"城市": ["上海"]}, '{"城市": ["上海"]}'),
        ({"error": "only data"}, '{"error": "only data"}'),
        ([{"type": "text", "text": "a"}], '[{"type": "text", "text": "a"}]'),
        (10**30, "1" + "0" * 30),
        ("half \ud83d", "half \\ud83d"),
    ],
    ids=ascii,
)
def test_any_json_value_reaches_the_model(value, text):
    chat, turn, model = start()
    chat.resume(turn.pending[0].result(value))
    assert (model.prompts[-1][-1].content, model.prompts[-1][-1].status) == (text, "success")


def test_an_error_reaches_the_model_as_an_error():
    chat, turn, model = start()
    chat.resume(turn.pending[0].error("用户拒绝定位"))
    assert (model.prompts[-1][-1].text, model.prompts[-1][-1].status) == (
        "Error: 用户拒绝定位",
        "error",
    )


def test_an_error_may_come_with_a_partial_result():
    model = ScriptedModel([tool_call("locate"), "好。"])
    agent = build(model, ClientToolMiddleware())
    agent.invoke({"messages": "定位", "client_tools": [LOCATE]}, on_thread())
    answer = {"error": "信号中断", "result": {"city": "上海"}}
    agent.invoke(Command(resume=answer), on_thread())
    assert model.prompts[-1][-1].text == 'Error: 信号中断\nResult: {"city": "上海"}'


@pytest.mark.parametrize(
    ("value", "complaint"),
    [("x" * (2**20 + 1), "1,048,576 bytes"), (nested(5_000), "100 levels"), ({1}, "not JSON")],
    ids=["size", "depth", "set"],
)
def test_a_result_past_the_limits_is_refused_and_can_be_replaced(value, complaint):
    chat, turn, _ = start()
    with pytest.raises(InvalidAnswerError, match=complaint):
        chat.resume(turn.pending[0].result(value))
    assert chat.resume(turn.pending[0].result('"' * 2**20)).text == "好。"


def test_plain_langgraph_calls_work_across_a_rebuilt_stock_agent():
    saver, replies = InMemorySaver(), [tool_call("locate", precise=True, call_id="c1"), "好。"]

    def invoke(given):
        stock = langchain.agents.create_agent
        agent = build(replies, ClientToolMiddleware(), checkpointer=saver, factory=stock)
        return agent.invoke(given, on_thread())

    (pause,) = invoke({"messages": "定位", "client_tools": [LOCATE]})["__interrupt__"]
    assert pause.value == {
        "client_tool_call": {"id": "c1", "name": "locate", "args": {"precise": True}}
    }
    with pytest.raises(InvalidAnswerError, match="result"):
        invoke(Command(resume={pause.id: "上海"}))
    assert results(invoke(Command(resume={pause.id: {"result": None}})))[0].text == "null"


@pytest.mark.parametrize("order", [1, -1])
def test_other_middleware_sees_the_call_in_either_order(order):
    @wrap_tool_call
    def prefix(request, handler):
        result = handler(request)
        return result.model_copy(update={"content": f"{request.tool_call['name']}: {result.text}"})

    chat = Conversation(
        build([tool_call("locate"), "好。"], *[prefix, ClientToolMiddleware()][::order]), "t"
    )
    turn = chat.resume(chat.send("定位", [LOCATE]).pending[0].result("上海"))
    assert results(turn.state)[0].text == "locate: 上海"


@pytest.mark.parametrize("order", [1, -1])
def test_a_client_tool_can_need_approval_in_either_order(talk, order):
    definition = with_schema(
        properties={"zoom": {"$ref": "#/$defs/zoom"}}, **{"$defs": {"zoom": {"type": "integer"}}}
    )
    pack = [ApprovalMiddleware("locate"), ClientToolMiddleware()][::order]
    chat = talk(build([tool_call("locate", zoom=1), "好。"], AuditMiddleware(), *pack))
    (approval,) = chat.send("定位", [definition]).pending
    with pytest.raises(InvalidAnswerError, match="zoom"):
        chat.resume(approval.edit({"zoom": "near"}))
    (call,) = chat.resume(approval.edit({"zoom": 2}, by="li")).pending
    assert (call.kind, call.args) == ("client_tool", {"zoom": 2})
    assert call.id != approval.id
    (entry,) = entries(chat.resume(call.result("上海")).state)
    assert pick(entry, "args", "executed_args", "decision", "by") == (
        {"zoom": 1},
        {"zoom": 2},
        "edit",
        "li",
    )


def test_client_tools_with_no_middleware_for_them_are_refused():
    with pytest.raises(AgentConfigError, match="Add ClientToolMiddleware"):
        Conversation(build(["好。"]), "t").send("你好", [LOCATE])


def test_arguments_may_have_any_name(talk):
    args = {"func": 1, "self": 2, "config": 3, "run_manager": 4}
    call = {"name": "locate", "args": args, "id": "1"}
    chat = talk(build([call], ClientToolMiddleware()))
    assert chat.send("我在哪？", [LOCATE]).pending[0].args == args


def test_a_client_tool_cannot_take_the_name_of_the_structured_response(talk):
    schema = {"title": "locate", "type": "object", "properties": {}}
    chat = talk(build(["好。"], ClientToolMiddleware(), response_format=schema))
    with pytest.raises(AgentConfigError, match="Rename the client tool"):
        chat.send("我在哪？", [LOCATE])
