import langchain.agents
import pytest
from langchain.agents.middleware import ModelRetryMiddleware, SummarizationMiddleware
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.messages.tool import invalid_tool_call
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from agentkit import (
    AgentConfigError,
    Conversation,
    LimitExceededError,
    create_agent,
    create_middleware,
)
from agentkit.middlewares import (
    ApprovalMiddleware,
    AuditMiddleware,
    TokenBudgetMiddleware,
    ToolCallRepairMiddleware,
)
from agentkit.testing import FakeDashScope, ScriptedModel, tool_call
from agentkit.tongyi import count_tokens
from tests.support import Chat, Plain, build, entries, get_weather, on_thread, pick

USAGE = {"input_tokens": 70, "output_tokens": 30, "total_tokens": 100}
WEATHER = [tool_call("get_weather", call_id="call_1", city="北京")]
CALLING = AIMessage("", tool_calls=WEATHER, usage_metadata=USAGE)
ANSWER = AIMessage("好。", usage_metadata=USAGE)


def used(state):
    return pick(state, "run_tokens", "thread_tokens")


def test_a_looping_run_ends_at_its_budget_and_the_next_starts_afresh(talk):
    model = ScriptedModel([CALLING], repeat=True)
    stack = [AuditMiddleware(), TokenBudgetMiddleware(per_run=250)]
    chat = talk(build(model, *stack, tools=[get_weather]))
    turn = chat.send("天气")
    assert turn.text == "Stopped: this run has used 300 tokens, and its budget is 250."
    assert [e["status"] for e in entries(turn.state, "model")] == ["ok", "ok", "ok", "refused"]
    assert used(chat.send("再来").state) == (300, 600)


def test_a_threads_budget_spans_runs_and_input_cannot_reset_it():
    model = ScriptedModel([ANSWER], repeat=True)
    agent = build(model, TokenBudgetMiddleware(per_thread=200))
    for _ in range(3):
        state = agent.invoke({"messages": "你好", "thread_tokens": 0}, on_thread())
    assert (len(model.prompts), used(state)) == (2, (0, 200))
    assert "this thread has used 200" in state["messages"][-1].text
    assert Conversation(agent, "other").send("你好").text == "好。"


def test_a_run_lasts_through_pauses_and_restarts(talk):
    saver = InMemorySaver()

    def restarted():
        stack = [TokenBudgetMiddleware(per_run=200), ApprovalMiddleware("get_weather")]
        return talk(build([CALLING] * 3, *stack, tools=[get_weather], checkpointer=saver))

    turn = restarted().send("天气")
    for _ in range(2):
        turn = restarted().resume(turn.pending[0].approve())
    assert (turn.pending, turn.state["run_tokens"]) == ([], turn.state["thread_tokens"])


def test_a_hook_that_speaks_as_the_user_does_not_start_a_new_run():
    def again(state, runtime):
        if state["messages"][-1].text == "好。":
            return {"messages": [HumanMessage("再试")], "jump_to": "model"}
        return None

    nagging = create_middleware("nag", after_model=again, can_jump_to=["model"])
    agent = build([ANSWER] * 3, TokenBudgetMiddleware(per_run=200), nagging)
    assert used(Conversation(agent, "t").send("你好").state) == (200, 200)


@tool
def look(runtime: ToolRuntime) -> Command:
    """Take a screenshot."""
    result = ToolMessage("见下图", tool_call_id=runtime.tool_call_id)
    return Command(update={"messages": [result, {"role": "user", "content": "截图"}]})


def reminds(state, runtime):
    return {"messages": [HumanMessage("请简短")]}


@pytest.mark.parametrize("driver", [Chat, Plain])
@pytest.mark.parametrize(
    ("called", "decision", "hooks"),
    [
        (["look"], "approve", []),
        (["get_weather", "look"], "reject", []),
        (["get_weather"], "approve", [create_middleware("remind", before_model=reminds)]),
    ],
)
def test_what_is_added_in_the_users_role_around_a_pause_starts_no_run(
    mode, driver, called, decision, hooks
):
    calls = [tool_call(name, {} if name == "look" else {"city": "北京"}) for name in called]
    model = ScriptedModel([calls], repeat=True)
    stack = ApprovalMiddleware(called[0]), TokenBudgetMiddleware(model_calls_per_run=3), *hooks
    stack = stack[::-1] if hooks else stack
    chat = driver(mode, build(model, *stack, tools=[look, get_weather]), "t")
    for runs in (1, 2):
        turn = chat.send("看")
        for _ in range(3):
            turn = chat.resume(getattr(turn.pending[0], decision)())
        assert (len(model.prompts), turn.pending) == (3 * runs, [])


def test_a_spent_budget_stays_spent_when_the_run_is_recovered():
    model = ScriptedModel([tool_call("look")], repeat=True)
    budget = TokenBudgetMiddleware(model_calls_per_run=2, on_limit="raise")
    chat = Conversation(build(model, budget, tools=[look]), "t")
    for go in (lambda: chat.send("看"), chat.recover):
        with pytest.raises(LimitExceededError):
            go()
    assert len(model.prompts) == 2


def test_a_tool_that_failed_under_a_budget_runs_when_the_run_is_recovered(talk):
    outcomes = [OSError("断网"), None]

    @tool
    def fetch() -> str:
        """Fetch."""
        if error := outcomes.pop(0):
            raise error
        return "到手"

    script, budget = [tool_call("fetch"), "好。"], TokenBudgetMiddleware(per_run=10**6)
    chat = talk(build(script, budget, tools=[fetch]))
    with pytest.raises(OSError, match="断网"):
        chat.send("取")
    assert [message.text for message in chat.recover().state["messages"][2:]] == ["到手", "好。"]


@pytest.mark.filterwarnings("ignore:`langchain-community` is being sunset")
@pytest.mark.parametrize("streaming", [False, True])
def test_the_audit_and_the_budget_count_what_stock_chat_tongyi_reports(
    talk, streaming, monkeypatch
):
    from langchain_community.chat_models import ChatTongyi

    usage = {"input_tokens": 900, "output_tokens": 100, "total_tokens": 1_000}
    with FakeDashScope([AIMessage("今天天气很好。", usage_metadata=usage)]) as server:
        monkeypatch.setattr("dashscope.base_http_api_url", server.base_url)
        model = ChatTongyi(model="qwen-max", api_key="test", streaming=streaming)
        stack = AuditMiddleware(), TokenBudgetMiddleware(per_run=5_000)
        state = talk(build(model, *stack, factory=langchain.agents.create_agent)).send("你好").state
    assert (state["audit"][0]["usage"], state["run_tokens"]) == (usage, 1_000)


def test_a_hook_that_replies_before_the_model_does_not_join_runs_into_one():
    greet = create_middleware("greet", before_agent=lambda *_: {"messages": [AIMessage("稍等")]})
    model = ScriptedModel([ANSWER], repeat=True)
    chat = Conversation(build(model, TokenBudgetMiddleware(per_run=150), greet), "t")
    assert [used(chat.send("你好").state) for _ in range(3)] == [(100, n) for n in (100, 200, 300)]


def test_a_summary_written_after_a_resume_does_not_start_a_new_run():
    summarizer = ScriptedModel(["摘要"], repeat=True)
    stack = [
        TokenBudgetMiddleware(model_calls_per_run=2),
        SummarizationMiddleware(summarizer, trigger=("messages", 3), keep=("messages", 2)),
        ApprovalMiddleware("get_weather"),
    ]
    chat = Conversation(build([CALLING] * 3, *stack, tools=[get_weather]), "t")
    turn = chat.send("天气")
    for _ in range(2):
        turn = chat.resume(turn.pending[0].approve())
    assert summarizer.prompts
    assert (turn.pending, turn.state["run_tokens"]) == ([], turn.state["thread_tokens"])


def test_retry_outside_the_budget_gets_a_warning():
    with pytest.warns(UserWarning, match="its errors are retried"):
        build(["好。"], ModelRetryMiddleware(), TokenBudgetMiddleware(per_run=200))


def test_raising_leaves_a_usable_thread(talk):
    budget = TokenBudgetMiddleware(per_run=100, on_limit="raise")
    chat = talk(build([CALLING, ANSWER], budget, tools=[get_weather]))
    with pytest.raises(LimitExceededError, match="used 100 tokens"):
        chat.send("天气")
    assert chat.send("继续").text == "好。"


def test_replies_that_were_asked_for_again_count():
    cut = CALLING.model_copy(update={"response_metadata": {"finish_reason": "length"}})
    agent = build([cut, ANSWER], TokenBudgetMiddleware(per_run=900), ToolCallRepairMiddleware())
    assert used(Conversation(agent, "t").send("天气").state) == (200, 200)


@pytest.mark.parametrize(
    "text", ["请帮我查一下北京明天的天气。" * 50, "What is the weather like? " * 50]
)
def test_a_model_that_reports_no_usage_is_charged_no_less_than_qwen_counts(text):
    model = FakeListChatModel(responses=[text])
    agent = create_agent(model, middleware=[TokenBudgetMiddleware(per_run=10)])
    state = agent.invoke({"messages": text})
    real = count_tokens(state["messages"])
    assert real <= state["run_tokens"] <= 2.5 * real


def test_malformed_calls_are_charged_when_no_usage_is_reported():
    broken = invalid_tool_call(name="get_weather", args="{" + "字" * 3_000, id="bad")
    reply = AIMessage("", invalid_tool_calls=[broken], usage_metadata=dict.fromkeys(USAGE, 0))
    turn = Conversation(build([reply], TokenBudgetMiddleware(per_run=10)), "t").send("天气")
    assert turn.state["run_tokens"] > 3_000


@pytest.mark.parametrize(
    "options", [{}, {"per_run": 0}, {"per_thread": "1k"}, {"per_run": 5, "on_limit": "stop"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(AgentConfigError, match=list(options or ["per_run"])[-1]):
        TokenBudgetMiddleware(**options)
