"""Tell the model that what ran is not what it asked for."""

from dataclasses import replace
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.types import Command

from ..._calls.call import Call
from ..._messages import EDIT_KEY
from ..._text import plain, to_json
from ..._upstream import EDIT_NOTICE


def with_edit_notice(result: Any, call: Call, args: dict[str, Any]) -> Any:
    if isinstance(result, Command) and isinstance(result.update, dict):
        messages = with_edit_notice(result.update.get("messages"), call, args)
        return (
            replace(result, update=result.update | {"messages": messages}) if messages else result
        )
    if isinstance(result, list):
        return [with_edit_notice(part, call, args) for part in result]
    is_its_own = isinstance(result, ToolMessage) and result.tool_call_id == call.proposed["id"]
    if not is_its_own or result.text.startswith(str(EDIT_NOTICE)):  # a later edit has said it
        return result
    ran = f"Executed instead: {call.proposed['name']} with arguments {to_json(args)}."
    notice, content = f"{EDIT_NOTICE} {ran}\n\nTool response:", result.content
    if isinstance(content, str):
        content = f"{notice}\n{content}"
    else:
        content = [{"type": "text", "text": notice}, *content]
    marks = result.response_metadata | {EDIT_KEY: plain(args)}
    return result.model_copy(update={"content": content, "response_metadata": marks})
