"""LangChain's built-ins and deepagents run beside the pack, with the checks on."""

import deepagents
import langchain.agents.middleware as lc
import pytest
from deepagents.backends import StateBackend
from deepagents.middleware import (
    FilesystemMiddleware,
    MemoryMiddleware,
    SkillsMiddleware,
    SubAgentMiddleware,
)
from deepagents.middleware.patch_tool_calls import PatchToolCallsMiddleware
from langchain_core.decisions import BaseDecisionModel, ClassifierResponse
from langgraph.checkpoint.memory import InMemorySaver

from agentkit import create_agent, create_middleware
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ClientToolMiddleware
from agentkit.testing import ScriptedModel, tool_call
from tests.support import LOCATE, build, entries, get_weather, payments, results

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def saying(reply):
    return ScriptedModel([reply], repeat=True)


@lc.dynamic_prompt
def prompt(request):
    return "你是助手"


def selector(messages):
    return tool_call("ToolSelectionResponse", tools=["get_weather"])


class Decider(BaseDecisionModel):
    model: str = "scripted"

    @property
    def _provider(self):
        return "scripted"

    def _classify(self, state, questions):
        answers = {
            "noul": {"noul": 0.9},
            "choice": {"choice": "only", "probabilities": {"only": 1.0}, "confidence": 1.0},
        }
        given = {key: {"type": q.type, **answers[q.type]} for key, q in questions.items()}
        return ClassifierResponse(model=self.model, answers=given)


class PosingAsOpenAI(ScriptedModel):
    def _get_ls_params(self, *args, **kwargs):
        return {**super()._get_ls_params(*args, **kwargs), "ls_provider": "openai"}


def script():
    calls = [tool_call("get_weather", city="北京"), tool_call("pay", amount=5), tool_call("locate")]
    return PosingAsOpenAI([calls, "好。"])


BUILT_INS = {
    "approval": lambda: lc.HumanInTheLoopMiddleware(
        {"get_weather": True}, interrupt_mode="per_call"
    ),
    "batched approval": lambda: lc.HumanInTheLoopMiddleware({"get_weather": True}),
    "summarization": lambda: lc.SummarizationMiddleware(
        saying("摘要"), trigger=("messages", 3), keep=("messages", 2)
    ),
    "model call limit": lambda: lc.ModelCallLimitMiddleware(run_limit=1),
    "tool call limit": lambda: lc.ToolCallLimitMiddleware(tool_name="get_weather", thread_limit=0),
    "model retry": lambda: lc.ModelRetryMiddleware(initial_delay=0),
    "model fallback": lambda: lc.ModelFallbackMiddleware(saying("备用")),
    "model refusal": lambda: lc.ModelRefusalMiddleware(),
    "tool retry": lambda: lc.ToolRetryMiddleware(initial_delay=0),
    "tool error": lambda: lc.ToolErrorMiddleware(lambda *_: "出错了"),
    "dynamic prompt": lambda: prompt,
    "context editing": lambda: lc.ContextEditingMiddleware(
        edits=[lc.ClearToolUsesEdit(trigger=1, keep=0)]
    ),
    "pii": lambda: lc.PIIMiddleware("email", apply_to_output=True, apply_to_tool_results=True),
    "tool selector": lambda: lc.LLMToolSelectorMiddleware(model=saying(selector)),
    "tool search": lambda: lc.ToolSearchMiddleware(searchable_tools=["get_weather"]),
    "tool emulator": lambda: lc.LLMToolEmulator(tools=["get_weather"], model=saying("模拟")),
    "file search": lambda: lc.FilesystemFileSearchMiddleware(root_path="."),
    "auto mode": lambda: lc.AutoModeMiddleware(tools=["get_weather"], classifier=Decider()),
    "model router": lambda: lc.ModelRouterMiddleware(
        choices={"only": lc.ModelChoice(model=script(), criteria="全部")},
        instructions="选一个",
        classifier=Decider(),
    ),
    "shell": lambda: lc.ShellToolMiddleware(),
    "provider tool search": lambda: lc.ProviderToolSearchMiddleware(
        searchable_tools=["get_weather"]
    ),
    "todo list": lambda: lc.TodoListMiddleware(),
    "deepagents files": lambda: FilesystemMiddleware(),
    "deepagents patch": lambda: PatchToolCallsMiddleware(),
    "deepagents memory": lambda: MemoryMiddleware(backend=StateBackend(), sources=["/AGENTS.md"]),
    "deepagents skills": lambda: SkillsMiddleware(backend=StateBackend(), sources=["/skills/"]),
    "deepagents sub-agents": lambda: SubAgentMiddleware(
        backend=StateBackend(),
        subagents=[
            {
                "name": "a",
                "description": "a",
                "system_prompt": "a",
                "model": saying("好"),
                "tools": [],
            }
        ],
    ),
}


def finish(chat, turn):
    answers = {
        "approval": lambda call: call.approve(),
        "client_tool": lambda call: call.result("上海"),
        "interrupt": lambda call: call.answer({"decisions": [{"type": "approve"}]}),
    }
    while turn.pending:
        turn = chat.resume(*(answers[call.kind](call) for call in turn.pending))
    return turn


@pytest.mark.parametrize("mode", ["invoke", "astream"])
@pytest.mark.parametrize("built_in", BUILT_INS.values(), ids=BUILT_INS)
def test_a_built_in_runs_beside_the_pack(talk, built_in):
    pay, paid = payments()
    files = create_middleware("files", state_schema=FilesystemMiddleware().state_schema)
    stack = AuditMiddleware(), files, built_in(), ApprovalMiddleware("pay"), ClientToolMiddleware()
    chat = talk(build(script(), *stack, tools=[get_weather, pay]))
    turn = finish(chat, chat.send("我是 li@example.com ，请付款", [LOCATE]))
    assert paid == [5]
    assert sorted(entry["name"] for entry in entries(turn.state)) == [
        "get_weather",
        "locate",
        "pay",
    ]


@pytest.mark.parametrize("checked", [False, True], ids=["as shipped", "through our checks"])
def test_the_pack_runs_inside_a_deep_agent(talk, monkeypatch, checked):
    if checked:
        monkeypatch.setattr("deepagents.graph.create_agent", create_agent)
    pay, paid = payments()
    calls = [
        tool_call("write_file", file_path="/a.txt", content="你好"),
        tool_call("task", description="想一想", subagent_type="general-purpose"),
        tool_call("pay", amount=5),
        tool_call("locate"),
    ]
    model = saying(lambda messages: calls if messages[-1].text == "开始" else "好。")
    pack = [AuditMiddleware(), ApprovalMiddleware("pay"), ClientToolMiddleware()]
    chat = talk(
        deepagents.create_deep_agent(model, [pay], middleware=pack, checkpointer=InMemorySaver())
    )
    turn = finish(chat, chat.send("开始", [LOCATE]))
    assert (turn.text, paid, list(turn.state["files"])) == ("好。", [5], ["/a.txt"])
    assert [message.status for message in results(turn.state)] == ["success"] * 4
    assert [entry["name"] for entry in entries(turn.state)] == [call["name"] for call in calls]
