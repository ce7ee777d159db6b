"""A limit on the tokens that a run and a thread may use, and on a run's model calls."""

from typing import Annotated, Any, Literal, NotRequired
from uuid import UUID

from langchain.agents import middleware as built_ins
from langchain.agents.middleware import AgentState, ModelRequest, ToolCallRequest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages
from langchain_core.outputs import LLMResult
from langgraph.channels import UntrackedValue

from .. import _marks as marks
from .._calls.gate import WrapsToolCalls
from .._errors import LimitExceededError
from .._messages import ToolResult, readable, users_messages
from .._model_calls import ModelSteps, WrapsModelCalls, refuse_model_call, watching, with_state
from .._options import Placement, Placements, is_count, require
from .._steps import Steps
from .._text import to_json
from .._upstream import OUTPUT_ONLY, PRIVATE, latest, write_state
from .audit import REFUSES_MODEL_CALLS, reported_usage

# A token for each Chinese character and for three of English: more than tokenizers count.
_BYTES_PER_TOKEN = 3
_REASONS = {
    "per_thread": "Stopped: this thread has used {used:,} tokens, and its budget is {limit:,}.",
    "per_run": "Stopped: this run has used {used:,} tokens, and its budget is {limit:,}.",
    "model_calls_per_run": "Stopped: this run has reached its limit of {limit:,} model calls.",
}


class TokenBudgetState(AgentState[Any]):
    run_tokens: NotRequired[Annotated[int, OUTPUT_ONLY, latest]]
    thread_tokens: NotRequired[Annotated[int, OUTPUT_ONLY, latest]]
    token_run_model_calls: NotRequired[Annotated[int, PRIVATE, latest]]
    token_run_message_id: NotRequired[Annotated[str | None, PRIVATE, latest]]
    # Never checkpointed, so it is set only once this invocation has carried the run on.
    token_run_is_live: NotRequired[Annotated[bool, PRIVATE, UntrackedValue(bool, guard=False)]]


class TokenBudgetMiddleware(WrapsModelCalls, WrapsToolCalls):
    """Counts reported usage in `run_tokens` and `thread_tokens`, and stops at a budget.

    A run starts with a user's message and lasts through its pauses. The budget is checked before
    each model turn, so the last turn can overshoot it. Unreported usage is estimated.

    Args:
        per_run: The tokens, input and output, that one run may use.
        per_thread: The same for all the runs of a thread.
        model_calls_per_run: The model turns that one run may take; a retried turn counts once.
            LangChain's `ModelCallLimitMiddleware` starts its count again at each pause.
        on_limit: `"end"` the run with a message, or `"raise"` `LimitExceededError`.

    Example:
        ```python
        TokenBudgetMiddleware(per_run=20_000, per_thread=500_000)
        ```
    """

    state_schema = TokenBudgetState
    placement: Placements = (
        REFUSES_MODEL_CALLS,
        Placement(
            before=(built_ins.ModelRetryMiddleware, built_ins.ModelFallbackMiddleware),
            because="it counts only the last try, and its errors are retried",
        ),
    )

    def __init__(
        self,
        *,
        per_run: int | None = None,
        per_thread: int | None = None,
        model_calls_per_run: int | None = None,
        on_limit: Literal["end", "raise"] = "end",
    ) -> None:
        given = zip(_REASONS, (per_thread, per_run, model_calls_per_run), strict=True)
        self._limits = {option: limit for option, limit in given if limit is not None}
        who = "TokenBudgetMiddleware"
        require(self._limits, who, "given per_run, per_thread or both, or model_calls_per_run")
        for option, limit in self._limits.items():
            require(is_count(limit, least=1), f"{who}'s {option}", "a whole number above zero")
        require(on_limit in ("end", "raise"), f"{who}'s on_limit", "'end' or 'raise'")
        self._raises = on_limit == "raise"

    def _around_tool(self, request: ToolCallRequest) -> Steps[ToolResult]:
        # After a pause the tools come first, so what a hook adds after them starts no run.
        said_id, _ = _latest_from_the_user(request.state["messages"])
        if said_id == request.state.get("token_run_message_id"):
            write_state("token_run_is_live", True)
        result = yield from super()._around_tool(request)
        for part in result if isinstance(result, list) else [result]:
            match getattr(part, "update", None):
                case {"messages": list(added)}:
                    added[:] = convert_to_messages(added)
                    # One that has an id may be the user's own, in a history that is handed on.
                    for message in (each for each in users_messages(added) if not each.id):
                        message.response_metadata[marks.FROM_A_TOOL] = True
        return result

    def _around_model(self, request: ModelRequest[Any]) -> ModelSteps:
        state: Any = request.state
        said_id, is_answered = _latest_from_the_user(state["messages"])
        # A hook or an earlier node may have replied to a message that is new to the model.
        is_news = said_id not in (None, state.get("token_run_message_id"))
        is_new_run = not state.get("token_run_is_live") and (is_news or not is_answered)
        thread = state.get("thread_tokens", 0)
        run = 0 if is_new_run else state.get("run_tokens", 0)
        calls = 0 if is_new_run else state.get("token_run_model_calls", 0)
        meter = _Meter()
        used = {"per_thread": thread, "per_run": run, "model_calls_per_run": calls}
        if spent := next((key for key, limit in self._limits.items() if used[key] >= limit), None):
            reason = _REASONS[spent].format(used=used[spent], limit=self._limits[spent])
            if self._raises:
                raise LimitExceededError(reason)
            response = refuse_model_call(request, reason)
        else:
            with watching(meter):
                response = yield request
            calls += 1
        update = {"thread_tokens": thread + meter.tokens, "run_tokens": run + meter.tokens}
        update["token_run_is_live"] = True
        if "model_calls_per_run" in self._limits:
            update["token_run_model_calls"] = calls
        if is_news:
            update["token_run_message_id"] = said_id
        return with_state(response, update)


def _latest_from_the_user(messages: list[BaseMessage]) -> tuple[str | None, bool]:
    """The id of the user's latest message or review's ending, and whether a reply follows it."""
    is_answered = False
    for message in reversed(messages):
        is_answered |= isinstance(message, AIMessage)
        if marks.DELIVERY in message.response_metadata:  # a summary may have taken its note
            return message.id, is_answered
        # LangChain marks the summaries and notices that it writes in the user's role.
        if users_messages([message]) and marks.FROM_A_TOOL not in message.response_metadata:
            return message.id, is_answered
    return None, True


class _Meter(BaseCallbackHandler):
    run_inline = True

    def __init__(self) -> None:
        self.tokens = 0
        self._sent: dict[UUID, tuple[list[BaseMessage], Any]] = {}

    def on_chat_model_start(self, serialized: Any, messages: Any, **kwargs: Any) -> None:
        tools = (kwargs.get("invocation_params") or {}).get("tools")
        self._sent[kwargs["run_id"]] = messages[0], tools

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        if run_id not in self._sent:
            return
        prompt, tools = self._sent.pop(run_id)
        reply: Any = getattr(response.generations[0][0], "message", None)
        usage = reported_usage(response) or {}
        parts = usage.get("input_tokens", 0) + usage.get("output_tokens", 0)
        reported = max(usage.get("total_tokens", 0), parts)
        self.tokens += reported or _estimate([*prompt, reply], tools)


def _estimate(messages: list[BaseMessage], tools: Any) -> int:
    kinds = ("tool_calls", "invalid_tool_calls")
    said = [(m.type, readable(m).text, *(getattr(m, kind, ()) for kind in kinds)) for m in messages]
    return len(to_json([said, tools]).encode(errors="replace")) // _BYTES_PER_TOKEN
