"""Ask the deployed agent about a call under review, without running its thread."""

from dataclasses import is_dataclass
from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolCall
from pydantic import BaseModel

from agentkit._calls.arguments import Arguments, InvalidArguments, Parameters, check_json_arguments
from agentkit._state import approval_layer
from agentkit._upstream import Graph, backend_tools, injected_values
from agentkit.hitl._case import Case
from agentkit.hitl._view import ThreadView
from agentkit.middlewares.approval import seats_today


class DeployedRule:
    """A sub-agent inside a tool cannot be seen from here. Its own layer checks before it runs."""

    def __init__(self, case: Case, view: ThreadView, context: Any) -> None:
        question = next((q for q in view.questions if q.id == case.id), None)
        level = question.level if question else view.top
        is_seen = question.is_own_call if question else case.is_detached
        tools = backend_tools(level.graph) if is_seen else {}
        self._tool = tools.get(case.name)
        self._is_gone = is_seen and not self._tool and case.question.get("is_listed")
        self._layer: Any = is_seen and approval_layer(level.graph, case.question["middleware"])
        self._runtime: ToolRuntime[Any, Any] = ToolRuntime(
            state=dict(level.values),
            context=_as_a_run_has_it(view.top.graph, context),
            config={"configurable": {"thread_id": case.thread_id}},
            stream_writer=lambda _: None,
            tool_call_id=case.question["tool_call_id"],
            store=view.top.graph.store,
            tools=list(tools.values()),
        )

    def arguments(self, case: Case, edit: dict[str, Any] | None) -> Arguments | None:
        """The values that would run, if its tool can be seen. Raises `InvalidArguments`."""
        if self._is_gone:
            raise InvalidArguments("the agent has no tool of that name")
        if self._tool is None:
            if edit is not None and case.args_schema:
                check_json_arguments(case.args_schema, edit, case.args)
            return None
        parameters = Parameters(self._tool, injected_values(self._tool, self._runtime))
        if case.given_args is None:
            return parameters.check(case.args if edit is None else edit)
        if edit is None:
            return parameters.restore(case.given_args, case.args)
        return parameters.edit(case.given_args, case.args, edit)

    def seats(self, case: Case, arguments: Arguments | None, *, if_asked: bool) -> list[str]:
        """The rule's seats, if it can be seen. With `if_asked`, none unless `when` holds."""
        if not self._layer:
            return []
        args = arguments.for_rules() if arguments else case.args
        call = ToolCall(name=case.name, args=args, id=self._runtime.tool_call_id, type="tool_call")
        request = ToolCallRequest(call, self._tool, self._runtime.state, self._runtime)
        return seats_today(self._layer, request, if_asked=if_asked)


def _as_a_run_has_it(graph: Graph, context: Any) -> Any:
    schema: Any = graph.context_schema
    is_a_class = isinstance(schema, type) and (
        is_dataclass(schema) or issubclass(schema, BaseModel)
    )
    return schema(**context) if is_a_class and isinstance(context, dict) else context
