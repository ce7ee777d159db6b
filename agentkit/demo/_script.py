"""What the demo's model says when there is no key."""

import re

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from agentkit import _marks as marks
from agentkit._messages import signed_status, users_messages
from agentkit._text import TABLE
from agentkit.testing import FixedReply, tool_call

_ENGLISH, _CHINESE = ({k: v[each] for k, v in TABLE["script"].items()} for each in ("en", "zh"))
_TO = "zhangsan@example.com"
_ORDER = re.compile(r"(?i)(?:(?<![a-z])([a-z])-|(?:order|订单号?)\W{0,3})(\d+)")
_NUMBER = r"(?<![\d.-])(\d[\d,]{0,11}(?:\.\d+)?|\.\d+)"
# A number with a unit goes before one without.
_AMOUNTS = (rf"(?i){_NUMBER}\s*(?:yuan|rmb|元|块)", rf"[¥￥]\s*{_NUMBER}", _NUMBER)


def terminal_reply(prompt: list[BaseMessage]) -> FixedReply:
    results = {m.name: m for m in prompt if isinstance(m, ToolMessage)}
    if email := results.get("send_email"):
        outcome = _report(prompt, email, _CHINESE)
        return f"你那边的时间是 {results['get_local_time'].text}。{outcome}"
    search, clock = tool_call("search_customer", name="张三"), tool_call("get_local_time")
    send = tool_call("send_email", to=_TO, subject=_CHINESE["subject"], body=_CHINESE["body"])
    return ["好的，我来处理。", search, clock, send]


def web_reply(prompt: list[BaseMessage]) -> FixedReply:
    """It answers in the user's language."""
    text = users_messages(prompt)[-1].text
    words = _CHINESE if re.search(r"[\u4e00-\u9fff]", text) else _ENGLISH
    if isinstance(prompt[-1], ToolMessage):
        return _report(prompt, prompt[-1], words)
    amounts = [found for each in _AMOUNTS for found in re.findall(each, _ORDER.sub(" ", text))]
    if re.search(r"(?i)refund|退", text) and amounts:
        letter, number = next(iter(_ORDER.findall(text)), ("A", "1024"))
        order, yuan = f"{letter.upper() or 'A'}-{number}", float(amounts[0].replace(",", ""))
        return tool_call("refund", order=order, yuan=yuan, reason=text[:200])
    if re.search(r"(?i)mail|邮件", text):
        return [
            words["on it"],
            tool_call("search_customer", name="张三"),
            tool_call("pin_note", text=text[:200]),
            tool_call("set_accent_color", color="#0f766e"),
            tool_call("send_email", to=_TO, subject=words["subject"], body=words["body"]),
        ]
    return words["help"]


def _report(prompt: list[BaseMessage], result: ToolMessage, words: dict[str, str]) -> str:
    # An unknown outcome has error status too, but the call may have taken effect.
    status = signed_status(result) or ("ok", "error")[result.status == "error"]
    call = next(m for m in reversed(prompt) if isinstance(m, AIMessage)).tool_calls[-1]
    yuan = result.response_metadata.get(marks.EDITED, call["args"]).get("yuan", 0)
    said = words.get(f"{call['name']} {status}") or words.get(call["name"], words["help"])
    return said.format(yuan=f"{yuan:,.2f}".removesuffix(".00"))
