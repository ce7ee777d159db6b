"""Ask a person at a terminal to answer a pending call."""

import textwrap
import unicodedata

from agentkit._text import json_or, printable, to_json
from agentkit.hitl._types import Answer, PendingCall, own_description

# The first word of each is the one that the prompt shows.
_WORDS = {
    "approve": ("y", "yes", "approve", "ok", "通过", "同意", "批准", "是", "确认", "通過", "確認"),
    "edit": ("e", "edit", "修改", "编辑", "編輯"),
    "reject": ("n", "no", "reject", "拒绝", "驳回", "否", "不", "不同意", "不通过", "拒絕"),
    "respond": ("s", "respond", "回复", "回覆"),
}


def ask_in_terminal(call: PendingCall, *, by: str | None = None) -> Answer:
    """Show a pending call and read its answer from standard input, asking until it is clear.

    Raises:
        EOFError: Input ended with no answer. The question stays open.

    Example:
        ```python
        while turn.pending:
            turn = chat.resume(*(ask_in_terminal(call, by="li") for call in turn.pending))
        ```
    """
    if call.kind == "approval":
        _show(f"Approval needed: {to_json(call.name)}", own_description(call), to_json(call.args))
        return _decide(call, by)
    if call.kind == "interrupt":
        _show(f"Question from {to_json(call.name)}", to_json(call.value))
        return call.answer(json_or(text := _read_something("Answer (JSON or text): "), text))
    _show(f"Client tool: {to_json(call.name)}", to_json(call.args))
    text = _read_something("Result (JSON or text; start with ! for an error): ")
    return call.error(text[1:].strip()) if text[0] in "!！" else call.result(json_or(text, text))


def _show(title: str, *details: str) -> None:
    # The indent keeps a line of the model's text from passing as a line of ours.
    print(printable("\n".join([title, *(textwrap.indent(d, "  | ") for d in details if d)])))


def _decide(call: PendingCall, by: str | None) -> Answer:
    menu = ", ".join(f"{_WORDS[decision][0]} = {decision}" for decision in call.allowed_decisions)
    while True:
        typed = unicodedata.normalize("NFKC", _read(f"{menu}: ")).casefold().rstrip(".!。 ")
        match next((d for d in call.allowed_decisions if typed in _WORDS[d]), None):
            case "approve":
                return call.approve(by=by)
            case "reject":
                return call.reject(_reason(), by=by)
            case "respond":
                return call.respond(_read_something("Reply in the tool's place: "), by=by)
            case "edit":
                changes = json_or(_read("Arguments to change, as a JSON object: "))
                if isinstance(changes, dict):
                    return call.edit({**call.args, **changes}, by=by)
                print('That is not a JSON object. An example: {"amount": 5}')
            case _:
                print("Please type one of these.")


def _reason() -> str | None:
    try:
        return _read("Reason (optional): ") or None
    except EOFError:
        return None


def _read(prompt: str) -> str:
    return input(prompt).lstrip("\ufeff").strip()  # PowerShell pipes start with a byte order mark


def _read_something(prompt: str) -> str:
    while not (text := _read(prompt)):
        pass
    return text
