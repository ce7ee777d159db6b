"""LangChain's tutorial with the pack added: its `create_agent`, its `ChatTongyi`, its `Command`."""

import asyncio
import json
import re
import warnings

import dashscope
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

import agentkit.middlewares as pack
from agentkit import InvalidAnswerError
from agentkit.testing import tool_call
from tests.support import entries, on_thread, payments, pick, results

with warnings.catch_warnings(action="ignore"):  # the package's sunset notice
    from langchain_community.chat_models.tongyi import ChatTongyi

QUESTION = {"messages": [{"role": "user", "content": "给13912345678付5元"}]}
PAY = tool_call("pay", amount=5)
APPROVE = {"type": "approve"}
PACK = {
    "audit": pack.AuditMiddleware,
    "trace": lambda: pack.HookTraceMiddleware("A"),
    "repair": pack.ToolCallRepairMiddleware,
    "budget": lambda: pack.TokenBudgetMiddleware(per_run=50_000),
    "rate limit": lambda: pack.RateLimitMiddleware("20/minute"),
    "pii": pack.PIIRedactionMiddleware,
    "policy": lambda: pack.ToolPolicyMiddleware(lambda name, caller: name == "pay"),
    "client tools": pack.ClientToolMiddleware,
    "cache": lambda: pack.ToolCacheMiddleware("pay"),
}


class Lesson:
    """An agent that can pay, and one way to run it."""

    def __init__(self, mode, server, middleware, checkpointer, config):
        self.mode, self.server, self.config = mode, server, config
        pay, self.paid = payments()
        self.model = ChatTongyi(model="qwen-max", api_key="sk-test", streaming="stream" in mode)
        self.agent = create_agent(
            self.model,
            [pay],
            system_prompt="你是出纳。",
            middleware=middleware,
            checkpointer=checkpointer,
        )

    def run(self, given):
        """The final state, with any `__interrupt__`."""

        async def drain(parts):
            return [part async for part in parts]

        method = getattr(self.agent, self.mode)
        if "stream" not in self.mode:
            result = method(given, self.config)
            return asyncio.run(result) if self.mode == "ainvoke" else result
        parts = method(given, self.config, stream_mode=["messages", "values"])
        parts = asyncio.run(drain(parts)) if self.mode == "astream" else list(parts)
        states = [state for kind, state in parts if kind == "values"]
        questions = [each for state in states for each in state.get("__interrupt__", ())]
        return states[-1] | ({"__interrupt__": questions} if questions else {})

    def decide(self, *decisions):
        return self.run(Command(resume={"decisions": list(decisions)}))


@pytest.fixture
def lesson(mode, fake_dashscope, monkeypatch):
    def make(*middleware, replies=(PAY, "付好了。"), saves=True, thread_id="1"):
        server = fake_dashscope(replies)
        monkeypatch.setattr(dashscope, "base_http_api_url", server.base_url)
        config = on_thread(thread_id) if thread_id else None
        return Lesson(mode, server, middleware, InMemorySaver() if saves else None, config)

    return make


def texts(state):
    return [message.text for message in state["messages"][2:]]


@pytest.mark.parametrize("name", PACK)
def test_each_middleware_works_with_no_checkpointer_or_thread(lesson, name):
    it = lesson(PACK[name](), saves=False, thread_id=None)
    assert texts(it.run(QUESTION)) == ["已付5", "付好了。"]
    assert it.paid == [5]
    assert [request.stream for request in it.server.requests] == ["stream" in it.mode] * 2


@pytest.mark.parametrize(
    "approval",
    [HumanInTheLoopMiddleware, pack.ApprovalMiddleware],
    ids=lambda kind: kind.__name__,
)
def test_the_whole_pack_goes_through_the_tutorials_approval(lesson, approval):
    it = lesson(*(make() for make in PACK.values()), approval({"pay": True}))
    assert len(it.run(QUESTION)["__interrupt__"]) == 1
    assert it.paid == []
    state = it.decide(APPROVE)
    assert (texts(state), it.paid) == (["已付5", "付好了。"], [5])
    assert [pick(entry, "name", "status") for entry in entries(state)] == [("pay", "ok")]
    assert state["last_hook"] == "A.after_agent"
    assert "13912345678" not in str([request.messages for request in it.server.requests])
    it.decide(APPROVE)  # the cell is run again
    assert it.paid == [5]


@pytest.mark.parametrize(
    ("decision", "paid", "told"),
    [
        ({"type": "edit", "edited_action": {"name": "pay", "args": {"amount": 3}}}, [3], "已付3"),
        ({"type": "reject", "message": "太贵"}, [], "太贵"),
        ({"type": "respond", "message": "我付过了"}, [], "我付过了"),
    ],
    ids=["edit", "reject", "respond"],
)
def test_the_other_decisions_reach_the_model(lesson, decision, paid, told):
    it = lesson(pack.ApprovalMiddleware("pay"))
    it.run(QUESTION)
    it.decide(decision)
    assert it.paid == paid
    assert told in it.server.requests[-1].messages[-1]["content"]


def test_a_wrong_answer_gets_an_error_whose_example_works(lesson):
    it = lesson(pack.ApprovalMiddleware("pay"))
    it.run(QUESTION)
    for wrong in (True, False, "yes", [APPROVE], {"type": "accept"}, {"decisions": ["approve"]}):
        with pytest.raises(InvalidAnswerError, match=r"^Invalid answer for 'pay'") as caught:
            it.run(Command(resume=wrong))
    assert it.paid == []
    it.run(Command(resume=json.loads(re.search(r"\{.*\}", str(caught.value))[0])))
    assert it.paid == [5]


def test_two_questions_are_answered_by_id_and_a_list_of_two_loses_nothing(lesson):
    both = [PAY, tool_call("pay", amount=6)]
    it = lesson(pack.ApprovalMiddleware("pay"), replies=[both, "付了一笔。"])
    # Stock ChatTongyi raises IndexError on a second streamed call, unless it is sent only deltas.
    it.model.model_kwargs["incremental_output"] = it.model.streaming
    ids = {each.value["args"]["amount"]: each.id for each in it.run(QUESTION)["__interrupt__"]}
    with pytest.raises(RuntimeError, match="specify the interrupt id"):
        it.decide(APPROVE, APPROVE)
    assert it.paid == []
    answers = {ids[5]: {"decisions": [{"type": "reject"}]}, ids[6]: {"decisions": [APPROVE]}}
    assert texts(it.run(Command(resume=answers)))[1:] == ["已付6", "付了一笔。"]
    assert it.paid == [6]


def test_with_no_checkpointer_nothing_is_paid_and_the_error_names_it(lesson):
    it = lesson(pack.ApprovalMiddleware("pay"), saves=False)
    it.run(QUESTION)
    with pytest.raises(RuntimeError, match="without checkpointer"):
        it.decide(APPROVE)
    assert it.paid == []


def test_with_no_thread_id_the_error_names_it(lesson):
    with pytest.raises(ValueError, match="thread_id"):
        lesson(pack.ApprovalMiddleware("pay"), thread_id=None).run(QUESTION)


def test_a_thread_id_may_be_a_number(lesson):
    it = lesson(pack.AuditMiddleware(), pack.ApprovalMiddleware("pay"), thread_id=1)
    it.run(QUESTION)
    assert texts(it.decide(APPROVE)) == ["已付5", "付好了。"]


def test_a_browser_tool_says_how_to_answer_it(lesson):
    it = lesson(pack.ClientToolMiddleware(), replies=[tool_call("locate"), "你在上海。"])
    it.run({"messages": "我在哪？", "client_tools": [{"name": "locate"}]})
    with pytest.raises(InvalidAnswerError, match=r'\{"result": value\}'):
        it.run(Command(resume="上海"))
    assert texts(it.run(Command(resume={"result": "上海"}))) == ["上海", "你在上海。"]


def test_a_placeholder_reaches_the_tool_as_the_real_value(lesson):
    def pays_the_placeholder(request):
        (placeholder,) = re.findall(r"\[MOBILE_\w+\]", request.messages[-1]["content"])
        return tool_call("pay", amount=5, note=placeholder)

    stack = pack.AuditMiddleware(), pack.PIIRedactionMiddleware()
    it = lesson(*stack, replies=[pays_the_placeholder, "付好了。"])
    assert entries(it.run(QUESTION))[0]["executed_args"]["note"] == "13912345678"
    assert "13912345678" not in str(it.server.requests[-1].messages)


@pytest.mark.parametrize(
    "guard",
    [
        lambda: pack.RateLimitMiddleware("1/minute"),
        lambda: pack.TokenBudgetMiddleware(model_calls_per_run=1),
    ],
    ids=["rate limit", "budget"],
)
def test_a_limit_ends_the_run_with_a_message(lesson, guard):
    it = lesson(guard())
    ending = it.run(QUESTION)["messages"][-1]
    assert ending.response_metadata["agentkit"]["status"] == "refused"
    assert (len(it.server.requests), it.paid) == (1, [5])


def test_the_cache_answers_a_repeat_and_the_policy_denies(lesson):
    it = lesson(PACK["cache"](), replies=[PAY, PAY, "好。"])
    assert [result.text for result in results(it.run(QUESTION))] == ["已付5"] * 2
    assert it.paid == [5]
    it = lesson(pack.ToolPolicyMiddleware(lambda name, caller: False))
    assert "denied" in results(it.run(QUESTION))[0].text
    assert it.paid == []


def test_the_audit_and_the_budget_count_the_usage_that_qwen_reports(lesson):
    usage = {"input_tokens": 900, "output_tokens": 100, "total_tokens": 1000}
    it = lesson(
        PACK["audit"](), PACK["budget"](), replies=[AIMessage("好。", usage_metadata=usage)]
    )
    state = it.run(QUESTION)
    assert entries(state, "model")[0]["usage"]["total_tokens"] == state["run_tokens"] == 1000


@pytest.mark.parametrize("slip", [{"messages": "yes"}, {"messages": [], "decisions": [APPROVE]}])
def test_a_message_sent_in_place_of_the_answer_runs_nothing_and_spoils_nothing(lesson, slip):
    it = lesson(pack.ApprovalMiddleware("pay"), replies=[PAY, "还没付。"])
    it.run(QUESTION)
    assert (it.run(slip)["messages"][-1].text, it.paid) == ("还没付。", [])
