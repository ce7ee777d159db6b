"""Ask a person at a terminal to answer a pending call."""

import textwrap
import unicodedata
from typing import Literal

from agentkit._options import require
from agentkit._text import LANGUAGES, json_or, printable, say, to_json
from agentkit.hitl._types import Answer, PendingCall, own_description

# The first word of each is the one that the prompt shows.
_WORDS = {
    "approve": ("y", "yes", "approve", "ok", "通过", "同意", "批准", "是", "确认", "通過", "確認"),
    "edit": ("e", "edit", "修改", "编辑", "編輯"),
    "reject": ("n", "no", "reject", "拒绝", "驳回", "否", "不", "不同意", "不通过", "拒絕"),
    "respond": ("s", "respond", "回复", "回覆"),
}


def ask_in_terminal(
    call: PendingCall, *, by: str | None = None, language: Literal["en", "zh"] = "en"
) -> Answer:
    """Show a pending call and read its answer from standard input, asking until it is clear.

    Args:
        call: The question.
        by: Names the reviewer in the audit.
        language: That of the prompts. Answers are understood in both.

    Raises:
        EOFError: Input ended with no answer. The question stays open.

    Example:
        ```python
        while turn.pending:
            turn = chat.resume(*(ask_in_terminal(call, by="li") for call in turn.pending))
        ```
    """
    require(language in LANGUAGES, "ask_in_terminal's language", '"en" or "zh"')
    name, args = to_json(call.name), to_json(call.args)
    if call.kind == "approval":
        _show(say("terminal.approval", language, name=name), own_description(call), args)
        return _decide(call, by, language)
    if call.kind == "interrupt":
        _show(say("terminal.question", language, name=name), to_json(call.value))
        return call.answer(json_or(text := _read_something(say("terminal.answer", language)), text))
    _show(say("terminal.client_tool", language, name=name), args)
    text = _read_something(say("terminal.result", language))
    return call.error(text[1:].strip()) if text[0] in "!！" else call.result(json_or(text, text))


def _show(title: str, *details: str) -> None:
    # The indent keeps a line of the model's text from passing as a line of ours.
    print(printable("\n".join([title, *(textwrap.indent(d, "  | ") for d in details if d)])))


def _decide(call: PendingCall, by: str | None, language: str) -> Answer:
    named = {each: say(f"decision.{each}", language) for each in call.allowed_decisions}
    menu = ", ".join(f"{_WORDS[decision][0]} = {name}" for decision, name in named.items())
    while True:
        typed = unicodedata.normalize("NFKC", _read(f"{menu}: ")).casefold().rstrip(".!。 ")
        match next((d for d in call.allowed_decisions if typed in _WORDS[d]), None):
            case "approve":
                return call.approve(by=by)
            case "reject":
                return call.reject(_reason(language), by=by)
            case "respond":
                return call.respond(_read_something(say("terminal.reply", language)), by=by)
            case "edit":
                changes = json_or(_read(say("terminal.changes", language)))
                if isinstance(changes, dict):
                    return call.edit({**call.args, **changes}, by=by)
                print(say("terminal.not_an_object", language))
            case _:
                print(say("terminal.unclear", language))


def _reason(language: str) -> str | None:
    try:
        return _read(say("terminal.reason", language)) or None
    except EOFError:
        return None


def _read(prompt: str) -> str:
    return input(prompt).lstrip("\ufeff").strip()  # PowerShell pipes start with a byte order mark


def _read_something(prompt: str) -> str:
    while not (text := _read(prompt)):
        pass
    return text
