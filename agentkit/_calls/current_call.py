"""What users' own tools and middleware can learn of the running call, and do to it."""

from typing import Literal

from langchain.agents.middleware import ToolCallRequest
from langgraph.runtime import ExecutionInfo, get_runtime

from agentkit import _upstream as upstream
from agentkit._calls.call import Check
from agentkit._calls.gate import Gate, ToolHook, gate_of_task
from agentkit._calls.inner_models import ModelHook, model_scope
from agentkit._errors import AgentConfigError, LimitExceededError
from agentkit._ledger.record import digest
from agentkit._messages import ToolResult

_WHERE = "works inside a tool or wrap_tool_call, while an agent runs"


class CurrentCall:
    """What `current_call()` returns."""

    def __init__(self, task: ExecutionInfo, gate: Gate | None) -> None:
        self._task, self._gate = task, gate

    @property
    def idempotency_key(self) -> str:
        """32 hex digits: the same on every attempt at this call, and no other call's."""
        if self._gate:
            return self._gate.call.record.idempotency_key
        # A graph of the user's own may run several calls in one task.
        key = f"{self._task.task_id}/{upstream.tool_call_id_in_tool()}"
        return digest(str(self._task.thread_id), key)[:32]

    @property
    def resumed(self) -> bool:
        """Whether an earlier run let this call past this point, so that a quota counts it once."""
        (used, ahead), call = upstream.replayed_answers(), self._gate.call if self._gate else None
        has_unnamed_answer = upstream.unnamed_answer() is not None
        if ahead or (has_unnamed_answer and not (call and call.took_unnamed_answer)):
            return True
        if call is None:
            return False
        if not call.has_history:  # which a plain run reads only at the pack's first layer
            prefix, ids = call.origin.question_prefix, upstream.answers_by_id()
            return any(each.startswith(prefix) for each in ids) or (call.paused_midway and not used)
        if call.is_over or call.attempted_earlier or (call.started_earlier and not used):
            return True
        return bool(not call.has_run and call.approval and call.approval.id not in call.honoured)

    @property
    def cached(self) -> bool:
        """Whether a cache further out holds its result."""
        return self._in_agent().call.cached is not None

    def refuse(
        self, reason: str, *, status: Literal["refused", "denied"] = "refused"
    ) -> ToolResult:
        """The result that a hook returns to stop the call. The audit records it in any order.

        Args:
            reason: What the model reads.
            status: The audit's word for it: `"refused"` for a limit, `"denied"` for a permission.
        """
        if status not in ("refused", "denied"):
            raise AgentConfigError(f"refuse() takes the status 'refused' or 'denied': {status!r}.")
        return self._in_agent().call.refuse(status, str(reason))

    def postpone(self, reason: str, retry_in: float) -> None:
        """Keep an approved call owed while an obstacle lasts. For any other call it just returns.

        The run ends with `LimitExceededError`, and `recover()` or a sweep runs the call later.

        Args:
            reason: For the error's text.
            retry_in: The seconds until a sweep tries again.
        """
        if (call := self._in_agent().call).is_owed:
            call.postpone(LimitExceededError, reason, retry_in)

    def guard(self, request: ToolCallRequest, check: Check) -> ToolCallRequest:
        """The request to pass on, to have the call judged as its tool is about to start.

        Args:
            request: The request that the hook was given.
            check: `check(tool_name, args)` gets the values that the tool will get, after any
                edit. It returns `refuse(...)` or `None`. Async runs call it on a thread.
        """
        gate = self._in_agent()
        gate.call.checks.append(check)
        return gate.put_on(request)

    def govern(
        self,
        request: ToolCallRequest,
        *,
        tools: ToolHook | None = None,
        models: ModelHook | None = None,
    ) -> None:
        """Have hooks see what happens inside this call, in sub-agents at any depth too.

        Args:
            request: The request that the hook was given.
            tools: A generator like `create_middleware`'s `wrap_tool_call`, for each inner call to
                a tool that this agent has.
            models: A generator that is given each inner model call, with its `name` and
                `messages`. `yield messages` sends those and gives the reply.
        """
        if tools:
            self._in_agent().govern(tools, request)
        if models:
            upstream.add_to_every_run(model_scope)
            model_scope(models)

    def _in_agent(self) -> Gate:
        if self._gate is None:
            raise AgentConfigError(f"This part of current_call() {_WHERE}.")
        return self._gate


def current_call() -> CurrentCall:
    """The tool call that is running, inside a tool or inside `wrap_tool_call`.

    Example:
        ```python
        def quota(request):
            call = current_call()
            if not call.resumed and not take_one(request.runtime.context.user):
                return call.refuse("Today's quota is used up.")
            return (yield request)
        ```
    """
    try:
        gate = gate_of_task()
        task = gate.call.task if gate else get_runtime().execution_info
    except (RuntimeError, AttributeError, KeyError):
        task = gate = None
    if task is None or not (gate or upstream.tool_call_id_in_tool()):
        raise AgentConfigError(f"current_call() {_WHERE}.")
    return CurrentCall(task, gate)
