"""A page gets a call to run only when it is its turn, and no other call looks like one."""

import json

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelCallLimitMiddleware
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from agentkit import Conversation, Ledger, create_middleware, current_call
from agentkit.middlewares import TokenBudgetMiddleware, ToolCallRepairMiddleware
from agentkit.testing import tool_call
from tests.server.site import LOCATE, PAY, WEATHER, Site
from tests.server.support import body, resolved, result, user
from tests.support import build

LIBRARY = {"protocolVersion": "1.0"}


def unanswered(events):
    """The calls that a client could run, whether it goes by the stream or by the snapshot."""
    streamed = {e["toolCallId"]: e["toolCallName"] for e in events.of("TOOL_CALL_START")}
    for event in events.of("TOOL_CALL_RESULT"):
        streamed.pop(event["toolCallId"], None)
    answered = {message.get("toolCallId") for message in events.messages}
    calls = [call for message in events.messages for call in message.get("toolCalls", ())]
    return {*streamed.values(), *(c["function"]["name"] for c in calls if c["id"] not in answered)}


def test_a_gated_call_is_sent_once_approved_in_a_new_message_and_as_decided():
    site = Site([["我来定位。", LOCATE], "好。"], rules="locate")
    paused = site.post(body(user("定位")))
    (asked,) = paused.outcome["interrupts"]
    assert (unanswered(paused), unanswered(site.post(body()))) == (set(), set())
    assert "toolCallId" not in asked
    events = site.post(body(resume=[resolved(asked, approved=True, editedArgs={"n": 1})]))
    (start,), (args,) = events.of("TOOL_CALL_START"), events.of("TOOL_CALL_ARGS")
    assert start["parentMessageId"] == events.messages[-1]["id"] != paused.messages[-1]["id"]
    assert json.loads(args["delta"]) == {"n": 1}
    assert site.post(body()).messages == events.messages
    assert site.post(body(*events.messages, result("l", "上海"))).text == "好。"


def test_a_call_that_langchains_approval_held_comes_in_a_new_message_too():
    site = Site([LOCATE, "好。"], HumanInTheLoopMiddleware({"locate": True}))
    paused = site.post(body(user("定位")))
    assert unanswered(paused) == set()
    approval = resolved(paused.outcome["interrupts"][0], decisions=[{"type": "approve"}])
    events = site.post(body(resume=[approval]))
    assert (unanswered(events), events.messages[:-1]) == ({"locate"}, paused.messages)


def test_a_rejected_denied_or_invalid_call_is_never_streamed():
    site = Site([LOCATE, "好。"], rules="locate")
    rejected = site.post(body(resume=[resolved(site.pause()[0], approved=False)]))

    deny = create_middleware("deny", wrap_tool_call=lambda *_: current_call().refuse("不行"))
    denied = Site([LOCATE, "好。"], deny).post(body(user("定位")))
    strict = {"name": "locate", "description": "", "parameters": {"required": ["n"]}}
    invalid = Site([LOCATE, "好。"]).post(body(user("定位"), tools=[strict]))
    for events in (rejected, denied, invalid):
        assert (events.of("TOOL_CALL_START"), unanswered(events), events.text) == (
            [],
            set(),
            "好。",
        )


@pytest.mark.parametrize("call", [LOCATE, WEATHER])
def test_a_discarded_call_does_not_look_pending(call):
    cut = AIMessage("", tool_calls=[call], response_metadata={"finish_reason": "length"})
    events = Site([cut, "好。"], ToolCallRepairMiddleware()).post(body(user("定位")))
    assert (unanswered(events), events.outcome) == (set(), {"type": "success"})


def test_a_call_that_waits_for_staff_does_not_look_pending(tmp_path):
    ledger = Ledger(f"sqlite:///{tmp_path / 'ledger.db'}")
    site = Site([PAY], rules={"pay": {"reviewers": ["staff"]}}, ledger=ledger)
    for events in (site.post(body(user("付款"))), site.post(body())):
        assert (unanswered(events), events.outcome) == (set(), {"type": "success"})
        assert "Waiting for review" in events.messages[-1]["content"]


def test_a_library_gets_its_call_after_the_approval_beside_it():
    site = Site([[PAY, LOCATE], "好。"])
    paused = site.post(body(user("付款"), **LIBRARY))
    assert unanswered(paused) == {"pay"}
    approval = resolved(paused.outcome["interrupts"][0], approved=True)
    events = site.post(body(resume=[approval], **LIBRARY))
    assert (unanswered(events), events.outcome["pendingToolCallIds"]) == ({"locate"}, ["l"])
    assert events.messages[-1]["id"] not in [message["id"] for message in paused.messages]


def test_a_library_is_asked_again_where_another_client_gets_an_error():
    site = Site([PAY, "好。"])
    (asked,) = site.pause()
    invalid = body(resume=[resolved(asked, approved=True, editedArgs={"amount": "多"})], **LIBRARY)
    for request, code in [
        (invalid, "invalid_answer"),
        (body(user("喂"), **LIBRARY), "interrupt_open"),
    ]:
        (again,) = site.post(request).outcome["interrupts"]
        assert (again["id"], again["metadata"]["error"]["code"]) == (asked["id"], code)
    assert site.paid == []


@pytest.mark.parametrize(
    ("rule", "fields"),
    [
        ({"allowed_decisions": ["approve", "reject"]}, ["approved", "reason"]),
        ({"allowed_decisions": ["approve", "edit"]}, ["approved", "editedArgs"]),
        ({"allowed_decisions": ["approve"], "remember": True}, ["approved", "remember"]),
    ],
)
def test_an_approval_advertises_only_what_it_allows(rule, fields):
    (asked,) = Site([PAY], rules={"pay": rule}).pause()
    assert list(asked["responseSchema"]["properties"]) == fields


@pytest.mark.parametrize(
    "guard", [TokenBudgetMiddleware(model_calls_per_run=1), ModelCallLimitMiddleware(run_limit=1)]
)
def test_a_run_that_a_guard_ends_is_cancelled(guard):
    site = Site([WEATHER, "晴。"], guard)
    assert site.post(body(user("天气"))).outcome == {"type": "cancelled"}
    assert site.post(body(user("继续"))).outcome == {"type": "success"}


@pytest.mark.parametrize("streams", [False, True])
def test_a_conversation_inside_a_tool_is_not_streamed(streams):
    inner = Conversation(build(["内部的话"]), "li/t")

    @tool
    def consult() -> str:
        """Ask another agent."""
        heard = list(inner.stream_send("问")) if streams else [inner.send("问"), None]
        return str(len(heard) > 1)

    events = Site([tool_call("consult"), "好。"], tools=[consult]).post(body(user("问")))
    assert (events.text, events.messages[2]["content"]) == ("好。", "True")


@pytest.mark.parametrize(
    ("content", "error", "read"),
    [
        ("上海", "信号中断", "Error: 信号中断\nResult: 上海"),
        ("", "信号中断", "Error: 信号中断"),
        ("信号中断", "信号中断", "Error: 信号中断"),
        ("信号中断", "", "Error: 信号中断"),
    ],
)
def test_the_model_reads_both_the_error_and_the_content_of_a_result(content, error, read):
    site = Site([LOCATE, "好。"])
    site.post(body(user("定位")))
    assert site.post(body(result("l", content) | {"error": error})).text == "好。"
    heard = site.model.prompts[-1][-1]
    assert (heard.text, heard.status) == (read, "error")
