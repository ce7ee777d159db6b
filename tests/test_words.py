"""Users and reviewers read English or Chinese, and nothing that is meant for the model."""

import re
from datetime import timedelta
from pathlib import Path

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from agentkit import Conversation, Inbox, InvalidAnswerError, NotAllowedError, StaleAnswerError
from agentkit import middlewares as pack
from agentkit._text import TABLE
from agentkit.hitl import ask_in_terminal
from agentkit.testing import Clock, ScriptedModel, tool_call
from tests.server.site import PAY, WEATHER, serve
from tests.server.support import body, cancelled, post, resolved, user
from tests.support import build, get_weather, payments

ROOT = Path(__file__).parents[1]
CHINESE = re.compile(r"[\u4e00-\u9fff]")
# Sections, or keys of one, that are looked up by a status, a decision or another name in the data.
BY_NAME = {"unit", "decision", "script"} | {name for name in TABLE if "_" in name}
COMPUTED = {
    "guard": "per_run per_thread model_calls_per_run",
    "card": "reject respond rejectLabel respondLabel rejectNow respondNow comma",
    "inbox": "waiting unknown history approve edit reject respond expiredNote withdrawnNote "
    "by decision name since until",
}


def used(files, pattern):
    return {
        key for file in ROOT.glob(files) for key in re.findall(pattern, file.read_text("utf-8"))
    }


def test_each_text_has_both_languages_with_the_same_placeholders():
    for section in TABLE.values():
        for key, both in section.items():
            assert list(both) == ["en", "zh"], key
            english, chinese = (set(re.findall(r"\{\w[^}]*\}", text)) for text in both.values())
            assert english == chinese, key
            assert CHINESE.search(both["zh"]) or not re.search("[a-z]", both["zh"].split("{")[0])
            assert not CHINESE.search(both["en"]), key


def test_each_key_is_used_and_each_use_has_a_key():
    in_python = rf"""["']((?:{"|".join(TABLE)})\.(?!html)\w+)["']"""
    uses = used("agentkit/**/*.py", in_python) | used("middlewares/**/*.py", in_python)
    for section, files, pattern in [
        ("card", "agentkit/server/page/*.js", r"(?<![-/])\bwords\.(\w+)"),
        ("inbox", "agentkit/server/page/*.js", r"\bsay\.(\w+)"),
        ("chat", "agentkit/demo/page/*", r'(?:(?<![-/])\bwords\.|data-words=")(\w+)'),
    ]:
        uses |= {f"{section}.{key}" for key in used(files, pattern)}
    uses |= {f"{section}.{key}" for section, keys in COMPUTED.items() for key in keys.split()}
    assert uses == {f"{name}.{key}" for name in TABLE.keys() - BY_NAME for key in TABLE[name]}
    read = used("agentkit/*/page/*.js", r'translated\("(\w+)"\)')
    assert read == {name for name in TABLE if name.startswith(("card", "inbox", "chat"))}


BROKEN = AIMessage("", invalid_tool_calls=[{"name": "get_weather", "args": "{", "id": "1"}])
MISCOPIED = tool_call("get_weather", city="[MOBILE_000000]")
GUARDS = {
    "本轮已用": (WEATHER, lambda: [pack.TokenBudgetMiddleware(per_run=1)]),
    "本次对话已用": (WEATHER, lambda: [pack.TokenBudgetMiddleware(per_thread=1)]),
    "次数已达上限": (WEATHER, lambda: [pack.TokenBudgetMiddleware(model_calls_per_run=1)]),
    "每 2 小时 1 次": (WEATHER, lambda: [pack.RateLimitMiddleware("1 per 2 hours")]),
    "格式有误": (BROKEN, lambda: [pack.ToolCallRepairMiddleware()]),
    "占位符": (
        MISCOPIED,
        lambda: [HumanInTheLoopMiddleware({"get_weather": True}), pack.PIIRedactionMiddleware()],
    ),
}


@pytest.mark.parametrize("expected", GUARDS)
def test_a_guards_reply_is_stored_in_the_threads_language(talk, expected):
    reply, guards = GUARDS[expected]
    agent = build(ScriptedModel([reply], repeat=True), *guards(), tools=[get_weather])
    text = talk(agent, language="zh").send("天气").text
    assert expected in text
    assert not re.search("[a-z]", text.replace("token", ""))
    assert Conversation(agent, "t").read().text == text


def test_the_model_is_refused_in_english():
    model = ScriptedModel([WEATHER, WEATHER, "好。"])
    agent = build(model, pack.RateLimitMiddleware("1/hour", calls="tools"), tools=[get_weather])
    Conversation(agent, "t", language="zh").send("天气")
    assert "the rate limit of 1 per 1 hour" in model.prompts[-1][-1].text


def test_a_run_that_staff_start_speaks_the_users_language():
    pay, _ = payments()
    guards = [
        pack.TokenBudgetMiddleware(model_calls_per_run=1),
        pack.ApprovalMiddleware({"pay": {"reviewers": ["staff"]}}),
    ]
    agent = build([PAY], *guards, tools=[pay])
    chat = Conversation(agent, "t", user="zhang", language="zh")
    (call,) = chat.send("付款").pending
    with pytest.raises(NotAllowedError, match="须由工作人员审核"):
        chat.resume(call.approve())
    with pytest.raises(NotAllowedError, match="正在等待工作人员审核"):
        chat.send("好了吗")
    inbox = Inbox(agent, roles=lambda name: ["staff"])
    (review,) = inbox.pending()
    assert review.description == "此操作需要批准后才能执行"
    inbox.decide(review.approve(by="li"))
    assert chat.read().text.startswith("已停止")


def test_an_approval_at_a_terminal_and_its_errors(monkeypatch, capsys):
    pay, paid = payments()
    agent = build([PAY, "好。"], pack.ApprovalMiddleware("pay"), tools=[pay])
    chat = Conversation(agent, "t", language="zh")
    (call,) = chat.send("付款").pending
    with pytest.raises(InvalidAnswerError, match="答复无效"):
        chat.resume(call.edit({"amount": "many"}))
    monkeypatch.setattr("builtins.input", lambda prompt: print(prompt) or "批准")
    chat.resume(answer := ask_in_terminal(call, language="zh"))
    assert capsys.readouterr().out.splitlines() == [
        '需要批准："pay"',
        "  | 此操作需要批准后才能执行",
        '  | {"amount": 5, "note": ""}',
        "y = 批准, e = 修改, n = 拒绝, s = 回复: ",
    ]
    with pytest.raises(StaleAnswerError, match="已经处理或关闭"):
        chat.resume(answer)
    assert paid == [5]


def chinese_client(replies, *middleware, tools=(), **options):
    client = serve(build(replies, *middleware, tools=[payments()[0], *tools]), **options)
    client.headers["accept-language"] = "zh-CN,zh;q=0.9,en;q=0.8"
    return lambda *messages, **more: post(client, body(*messages, tools=[], **more))


def results_in(events):
    return [message["content"] for message in events.messages if message["role"] == "tool"]


def test_the_routes_errors_warnings_and_results():
    send = chinese_client([TimeoutError(), PAY, "好。"], pack.ApprovalMiddleware("pay"))
    assert send(user("付款"))[-1]["message"] == "处理失败，可以重试。"
    (asked,) = send().outcome["interrupts"]
    assert asked["message"].startswith("此操作需要批准")
    assert "还在等待答复" in send(user("好了吗"))[-1]["message"]
    wrong = resolved(asked, approved=True, editedArgs={"amount": "many"})
    assert "答复无效" in send(resume=[wrong])[-1]["message"]
    no = resolved(asked, approved=False)
    assert results_in(send(resume=[no])) == ["此操作未获批准，没有执行。"]
    assert "这次答复没有生效" in send(resume=[no]).of("CUSTOM")[0]["value"]


def test_the_route_tells_of_a_refused_attachment():
    photo = {"type": "image", "source": {"type": "data", "value": "aGk=", "mimeType": "image/png"}}
    shown = [each["content"] for each in chinese_client(["好。"])(user([photo])).messages]
    assert shown == ["（一个未能发送的附件）", "有附件未能发送：这里只能发送文字。", "好。"]


def test_the_route_words_a_cancelled_and_an_expired_call():
    rule = {"pay": {"expires_after": timedelta(minutes=1)}}
    send = chinese_client([PAY, PAY, "好。"], pack.ApprovalMiddleware(rule))
    (asked,) = send(user("付款")).outcome["interrupts"]
    send(user("再付一次"), resume=[cancelled(asked)])
    with Clock() as clock:
        clock.advance(timedelta(minutes=2))
        shown = results_in(send())
    assert shown == [
        "此操作在执行前已取消。",
        "此操作在期限内无人批准，已过期，没有执行。",
    ]


def test_what_the_budget_tells_the_model_is_not_shown_even_with_errors():
    @tool
    def think() -> str:
        """Ask another model."""
        return ScriptedModel(["嗯"]).invoke("?").text

    budget = pack.TokenBudgetMiddleware(per_run=1)
    events = chinese_client([tool_call("think")], budget, tools=[think], expose_errors=True)(
        user("想")
    )
    assert results_in(events) == ["此操作因用量达到上限而中止，可能已完成一部分。"]
    assert "cut short" not in str(events)
