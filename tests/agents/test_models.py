"""The budget counts every model in the run, and none reads what is hidden."""

import re
from contextlib import suppress
from uuid import uuid4

import langchain.agents.middleware as lc
import pytest
from langchain_core.language_models import FakeListLLM
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

import agentkit.middlewares as pack
from agentkit import AgentConfigError, AgentKitError, create_middleware
from agentkit.testing import ScriptedModel, tool_call
from tests.agents.teams import FACTORIES, KINDS, as_tool, replying, team
from tests.support import Chat, Plain, build, get_weather, payments

pytestmark = pytest.mark.parametrize("mode", ["invoke", "astream"])
kinds = pytest.mark.parametrize("kind", KINDS)
factories = pytest.mark.parametrize("factory", FACTORIES.values(), ids=FACTORIES)
NUMBER = "13912345678"


def costing(tokens, *calls, text="好。"):
    usage = {"input_tokens": tokens, "output_tokens": 0, "total_tokens": tokens}
    return lambda _: AIMessage(
        text, tool_calls=[c | {"id": uuid4().hex} for c in calls], usage_metadata=usage
    )


def echo(prompt):
    return prompt[-1].text


@kinds
@pytest.mark.parametrize("own", [[], [pack.TokenBudgetMiddleware(per_run=10**6)]], ids=["", "own"])
def test_each_token_of_parallel_sub_agents_counts_once(talk, kind, own):
    budget = pack.TokenBudgetMiddleware(per_run=10**6)
    chat = talk(team(kind, [budget], [payments()[0]], inner=own, tokens=100)[0])
    for turn in (1, 2):
        state = chat.send("付 1;付 2").state
        assert (state["run_tokens"], state["thread_tokens"]) == (420, 420 * turn)


@kinds
@pytest.mark.parametrize("way", [Chat, Plain])
def test_what_a_sub_agent_used_before_a_pause_counts_after_a_restart(mode, sqlite_store, kind, way):
    pay, thread_id = payments()[0], uuid4().hex

    def after_a_restart(act):
        stack = [pack.TokenBudgetMiddleware(per_run=10**6), pack.ApprovalMiddleware("pay")]
        with sqlite_store.open(mode) as db:
            agent, _ = team(kind, stack, [pay], tokens=100, saver=db.saver)
            return act(way(mode, agent, thread_id, **({"wait": db.wait} if db.wait else {})))

    (call,) = after_a_restart(lambda chat: chat.send("付 1")).pending
    assert after_a_restart(lambda chat: chat.resume(call.approve())).state["run_tokens"] == 220


@factories
@pytest.mark.parametrize("in_one_call", [False, True])
def test_a_spent_budget_stops_the_next_sub_agent(talk, factory, in_one_call):
    clerk = ScriptedModel([costing(50_000)], repeat=True)
    once = as_tool(factory(clerk, []))

    @tool
    def delegate(text: str) -> str:
        """Delegate."""
        return str([once.invoke({"text": text}) for _ in range(5 if in_one_call else 1)])

    model = ScriptedModel([costing(10, tool_call("delegate", text="做"))], repeat=True)
    budget = pack.TokenBudgetMiddleware(per_run=1_000)
    turn = talk(build(model, budget, tools=[delegate], factory=factory)).send("做五次")
    assert (len(clerk.prompts), turn.state["run_tokens"]) == (1, 50_010)
    assert turn.text.startswith("Stopped")


def test_a_loop_in_a_sub_agent_counts_towards_the_model_calls(talk):
    clerk = ScriptedModel([lambda _: tool_call("get_weather", city="北京")], repeat=True)
    delegate = as_tool(build(clerk, tools=[get_weather], checkpointer=None))
    budget = pack.TokenBudgetMiddleware(model_calls_per_run=4)
    turn = talk(build([tool_call("delegate", text="做")], budget, tools=[delegate])).send("做")
    assert (len(clerk.prompts), "4 model calls" in turn.text) == (3, True)


@factories
def test_the_summarizer_counts(talk, factory):
    summarizer = ScriptedModel([costing(700)], repeat=True)
    summarize = lc.SummarizationMiddleware(
        summarizer, trigger=("messages", 3), keep=("messages", 1)
    )
    model, budget = (
        ScriptedModel([costing(10)], repeat=True),
        pack.TokenBudgetMiddleware(per_run=9_000),
    )
    chat = talk(build(model, budget, summarize, factory=factory))
    chat.send("一")
    state = chat.send("二").state
    assert (state["run_tokens"], state["thread_tokens"]) == (710, 720)


@factories
@pytest.mark.parametrize("way", [Chat, Plain])
@pytest.mark.parametrize("place", ["outside", "inside", "inside, with restarts"])
def test_a_turn_that_fails_counts(mode, factory, way, place):
    def spoil(request):
        if (yield request).result[0].text == "好。":
            raise ValueError

    def deploy(saver=None):
        stack = [
            pack.TokenBudgetMiddleware(per_thread=1_000),
            create_middleware("s", wrap_model_call=spoil),
        ]
        options = {"checkpointer": saver} if saver else {}
        return build(model, *stack[:: -1 if place == "outside" else 1], factory=factory, **options)

    model = ScriptedModel([costing(600)], repeat=True)
    agent = deploy()
    for _ in range(5):
        agent = deploy(agent.checkpointer) if "restarts" in place else agent
        with suppress(ValueError):
            text = way(mode, agent, "t").send("你好").text
    assert (len(model.prompts), "has used 1,200 tokens" in text) == (2, True)


@kinds
def test_a_sub_agent_reads_placeholders_and_its_tools_get_the_values(talk, kind):
    sent = []

    @tool
    def sms(to: str) -> str:
        """Send a text."""
        sent.append(to)
        return f"已发给{to}，抄送13800138000"

    act = lambda text: [tool_call("sms", to=text.split()[1])]  # noqa: E731
    agent, clerk = team(kind, [pack.PIIRedactionMiddleware()], [sms], act=act, depth=2)
    turn = talk(agent).send(f"通知 {NUMBER}")
    assert (sent, turn.text) == ([NUMBER], f"已发给{NUMBER}，抄送13800138000")
    assert "[MOBILE_" in str(clerk.prompts)
    assert not {NUMBER, "13800138000"} & set(re.findall(r"\d{11}", str(clerk.prompts)))


def test_a_placeholder_that_a_sub_agent_miscopies_reaches_no_tool(talk):
    act = lambda text: [tool_call("get_weather", city="[MOBILE_000000]")]  # noqa: E731
    agent, _ = team("langchain", [pack.PIIRedactionMiddleware()], [get_weather], act=act)
    with pytest.raises(AgentKitError, match="miscopied MOBILE_000000"):
        talk(agent).send(f"通知 {NUMBER}")


@factories
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("trusted", [[], ["scripted"]])
def test_the_summarizer_reads_placeholders_unless_it_is_trusted(talk, factory, order, trusted):
    summarizer, model = ScriptedModel([echo], repeat=True), ScriptedModel(["好。"], repeat=True)
    stack = [
        pack.PIIRedactionMiddleware(trusted_models=trusted),
        lc.SummarizationMiddleware(summarizer, trigger=("messages", 3), keep=("messages", 1)),
    ]
    chat = talk(build(model, *stack[::order], factory=factory))
    chat.send(f"我是{NUMBER}")
    summary = chat.send("继续").state["messages"][0].text
    assert (NUMBER in str(summarizer.prompts), NUMBER in summary) == (bool(trusted), True)
    assert NUMBER not in str(model.prompts)


@factories
@pytest.mark.parametrize("order", [1, -1])
def test_so_do_a_selector_and_the_model_behind_a_dynamic_prompt(talk, factory, order):
    selector = ScriptedModel([tool_call("ToolSelectionResponse", tools=["get_weather"])])
    model = ScriptedModel([lambda prompt: prompt[0].text])
    stack = [
        pack.PIIRedactionMiddleware(),
        lc.LLMToolSelectorMiddleware(model=selector),
        lc.dynamic_prompt(lambda request: "客户是13800138000"),
    ]
    turn = talk(build(model, *stack[::order], tools=[get_weather], factory=factory)).send(NUMBER)
    assert not re.search(f"{NUMBER}|13800138000", str([selector.prompts, model.prompts]))
    assert [m.text for m in turn.state["messages"]] == [NUMBER, "客户是13800138000"]


@factories
@pytest.mark.parametrize(
    "caller", ["a tool", "a tool with callbacks", "a stream", "an agent in a hook"]
)
def test_so_does_any_other_model(talk, factory, caller):
    inner = ScriptedModel([echo])

    def ask(*_):
        if caller == "an agent in a hook":
            factory(inner, []).invoke({"messages": NUMBER})
        elif caller == "a stream":
            list(inner.stream(NUMBER))
        else:
            assert (
                inner.invoke(NUMBER, {"callbacks": []} if "callbacks" in caller else None).text
                == NUMBER
            )

    @tool
    def work() -> str:
        """Work."""
        return str(None if "hook" in caller else ask())

    hooks = [create_middleware("h", before_agent=ask)] if "hook" in caller else []
    stack = [*hooks, pack.PIIRedactionMiddleware()]
    talk(build([tool_call("work"), "好。"], *stack, tools=[work], factory=factory)).send("做")
    assert inner.prompts[0][0].text.startswith("[MOBILE_")


def test_a_model_whose_prompt_cannot_be_changed_is_not_called(talk):
    model = FakeListLLM(responses=["一", "二"])

    @tool
    def work() -> str:
        """Work."""
        return model.invoke(NUMBER)

    with pytest.raises(AgentConfigError, match="trusted_models"):
        talk(build([tool_call("work")], pack.PIIRedactionMiddleware(), tools=[work])).send("做")
    assert model.i == 0


def test_an_agent_without_these_layers_is_left_alone(talk):
    pack.PIIRedactionMiddleware()
    model = replying(lambda text: [])
    talk(build(model)).send(NUMBER)
    assert model.prompts[0][-1].text == NUMBER


def test_a_spent_budget_lets_an_approved_tool_finish(talk):
    @tool
    def pay(amount: int) -> str:
        """Pay, and have a model word the receipt."""
        return ScriptedModel(["收据"]).invoke("写收据").text

    stack = pack.TokenBudgetMiddleware(per_run=100), pack.ApprovalMiddleware("pay")
    chat = talk(build([costing(500, tool_call("pay", amount=5))], *stack, tools=[pay]))
    assert chat.resume(chat.send("付款").pending[0].approve()).state["messages"][2].text == "收据"


def test_a_value_that_only_its_context_gave_away_stays_hidden_from_a_sub_agent(talk):
    def names(text):
        return [
            {"type": "name", "start": m.start(1), "end": m.end(1)}
            for m in re.finditer("我叫(..)", text)
        ]

    clerk = ScriptedModel(["好。"])
    replies = [
        lambda prompt: tool_call("delegate", text=prompt[-1].text.removeprefix("我叫")),
        "好。",
    ]
    delegate = as_tool(build(clerk, checkpointer=None))
    talk(build(replies, pack.PIIRedactionMiddleware(detector=names), tools=[delegate])).send(
        "我叫张三"
    )
    assert clerk.prompts[0][0].text.startswith("[NAME_")
