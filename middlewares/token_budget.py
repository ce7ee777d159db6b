"""A limit on the tokens that a run and a thread may use, and on a run's model calls."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, pairwise
from typing import Annotated, Any, Literal, NotRequired, TypedDict, cast

from langchain.agents import middleware as built_ins
from langchain.agents.middleware import AgentState, ModelRequest, ToolCallRequest
from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages
from langgraph.channels import UntrackedValue
from langgraph.types import Command

from .. import _marks as marks
from .. import _upstream as upstream
from .._calls.call import CUT_SHORT, current_language
from .._calls.gate import Gate, WrapsToolCalls, gate_of_task, store_of_task
from .._calls.inner_models import ModelCall, model_scope
from .._errors import LimitExceededError
from .._messages import ToolResult, readable, users_messages
from .._model_calls import ModelSteps, WrapsModelCalls, refuse_model_call, with_state
from .._options import Placement, Placements, is_count, require
from .._steps import Steps, blocking
from .._text import say, to_json
from .._upstream import OUTPUT_ONLY, PRIVATE, latest
from .audit import REFUSES_MODEL_CALLS, reported_usage

# A token for each Chinese character and for three of English: more than tokenizers count.
_BYTES_PER_TOKEN = 3
_MOST_THREADS = 10_000
_TOPIC = "tokens"
_COUNTERS = {
    "per_thread": "thread_tokens",
    "per_run": "run_tokens",
    "model_calls_per_run": "token_run_model_calls",
}


class _Usage(TypedDict):
    thread_tokens: int
    run_tokens: int
    token_run_model_calls: int
    token_run_message_id: str | None


class _Tally(UntrackedValue[None]):
    """What one invocation has used. As a channel it is new for each, and all its tasks share it."""

    def __init__(self, typ: Any, guard: bool = False) -> None:
        super().__init__(typ, guard)
        self.before: _Usage | None = None
        self.place: tuple[Any, str] = (None, "")
        """Its thread, and its graph there."""
        self.spent: list[int] = []
        """The tokens of each reply. Parallel calls can append to a list, but not add to a sum."""
        self.calls: list[None] = []

    def usage(self) -> _Usage:
        assert self.before
        return self.before | {
            "thread_tokens": self.before["thread_tokens"] + sum(self.spent),
            "run_tokens": self.before["run_tokens"] + sum(self.spent),
            "token_run_model_calls": self.before["token_run_model_calls"] + len(self.calls),
        }


class TokenBudgetState(AgentState[Any]):
    run_tokens: NotRequired[Annotated[int, OUTPUT_ONLY, latest]]
    thread_tokens: NotRequired[Annotated[int, OUTPUT_ONLY, latest]]
    token_run_model_calls: NotRequired[Annotated[int, PRIVATE, latest]]
    token_run_message_id: NotRequired[Annotated[str | None, PRIVATE, latest]]
    token_tally: NotRequired[Annotated[None, PRIVATE, _Tally]]


class _Spent(LimitExceededError):
    """Stops a model inside a tool."""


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

    state_schema: type[Any] = TokenBudgetState
    placement: Placements = (
        REFUSES_MODEL_CALLS,
        Placement(
            before=(built_ins.ModelRetryMiddleware, built_ins.ModelFallbackMiddleware),
            because="its errors are retried, and each try counts as a turn",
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
        given = zip(_COUNTERS, (per_thread, per_run, model_calls_per_run), strict=True)
        self._limits = {option: limit for option, limit in given if limit is not None}
        who = "TokenBudgetMiddleware"
        require(self._limits, who, "given per_run, per_thread or both, or model_calls_per_run")
        for option, limit in self._limits.items():
            require(is_count(limit, least=1), f"{who}'s {option}", "a whole number above zero")
        require(on_limit in ("end", "raise"), f"{who}'s on_limit", "'end' or 'raise'")
        self._raises = on_limit == "raise"
        self._unsaved: dict[tuple[Any, str], tuple[int, _Usage]] = {}
        """Usage that state lacks, with the total that state had. `_keep` never learns that a
        wrapper further out has failed, and a write to the ledger for each reply would be slow."""
        self._mark(model_scope)

    def _around_any_model(self, call: ModelCall) -> Steps[None]:
        tally: _Tally = call.channels["token_tally"]
        if call.node == upstream.TOOLS_NODE:  # any other is part of a turn, which counts once
            # A tool with an approval rule may be past its deed, and must get to say so.
            gate = gate_of_task() if upstream.running_task() else None
            has_effects = gate and gate.call.has_effects
            if tally.before and not has_effects and (reason := self._reason(tally, "en")):
                raise _Spent(reason)
            tally.calls.append(None)
        reply = yield call.messages
        usage = reported_usage(reply) or {}
        parts = usage.get("input_tokens", 0) + usage.get("output_tokens", 0)
        reported = max(usage.get("total_tokens", 0), parts)
        tally.spent.append(reported or _estimate([*call.messages, reply], call.tools))
        if tally.before and tally.place[0] is not None:
            saved = call.channels["thread_tokens"].get()
            self._unsaved.pop(tally.place, None)
            self._unsaved[tally.place] = saved, tally.usage()
            for oldest in list(islice(self._unsaved, max(len(self._unsaved) - _MOST_THREADS, 0))):
                self._unsaved.pop(oldest, None)

    def _around_model(self, request: ModelRequest[Any]) -> ModelSteps:
        tally = yield from self._tally(request)
        said_id, _ = _latest_from_the_user(request.state["messages"])
        # A message that a hook has added starts no run.
        tally.before["token_run_message_id"] = said_id or tally.before["token_run_message_id"]
        if reason := self._reason(tally, current_language()):
            if self._raises:
                raise LimitExceededError(reason)
            return with_state(refuse_model_call(request, reason), dict(tally.usage()))
        replies = len(tally.spent)
        try:
            response = yield request
        except Exception:
            if len(tally.spent) > replies:
                tally.calls.append(None)
            yield from self._keep(tally, request)
            raise
        tally.calls.append(None)
        return with_state(response, dict(tally.usage()))

    def _around_tool(self, request: ToolCallRequest) -> Steps[ToolResult]:
        tally = yield from self._tally(request)
        replies = len(tally.spent)
        try:
            result = yield from super()._around_tool(request)
        except _Spent as error:
            if self._raises:
                reason = self._reason(tally, current_language())
                raise LimitExceededError(reason or str(error)) from None
            return Gate.of(request).call.close("error", f"{error} {CUT_SHORT}")
        finally:
            if len(tally.spent) > replies:
                yield from self._keep(tally, request)
        if isinstance(result, list):
            return cast("ToolResult", list(map(_with_no_say_in_the_count, result)))
        return cast("ToolResult", _with_no_say_in_the_count(result))

    def _reason(self, tally: _Tally, language: str | None) -> str | None:
        usage: Any = tally.usage()
        for option, limit in self._limits.items():
            if (used := usage[_COUNTERS[option]]) >= limit:
                return say(f"guard.{option}", language, used=used, limit=limit)
        return None

    def _tally(self, request: Any) -> Steps[Any]:
        """At its first use in an invocation it learns what was used before."""
        tally, state = upstream.running_channels()["token_tally"], request.state
        if tally.before:
            return tally
        task, saved = request.runtime.execution_info, state.get("thread_tokens", 0)
        tally.place = task.thread_id, upstream.graph_namespace(task)
        said_id, is_answered = _latest_from_the_user(state["messages"])
        was_cut_short = upstream.is_resuming() or _follows_no_reply(state["messages"], said_id)
        notes = [self._unsaved.get(tally.place)] if saved or was_cut_short else []
        if was_cut_short and (store := store_of_task(task)):
            notes.append((yield blocking(store.notes, _TOPIC)).get(tally.place[1]))
        unsaved = [note[1] for note in notes if note and note[0] == saved]
        stored = {key: state.get(key, 0) for key in _Usage.__annotations__}
        before: Any = dict(max(unsaved, key=lambda each: each["thread_tokens"], default=stored))
        # A hook or an earlier node may have replied to a message that is new to the model.
        is_news = said_id not in (None, before["token_run_message_id"])
        if is_news or not (is_answered or unsaved):
            before |= {"run_tokens": 0, "token_run_model_calls": 0}
        before["token_run_message_id"] = said_id or state.get("token_run_message_id")
        tally.before = before
        return tally

    def _keep(self, tally: _Tally, request: Any) -> Steps[None]:
        """A task that pauses or fails saves no state, so the ledger keeps what it has used."""
        if tally.spent and (store := store_of_task(request.runtime.execution_info)):
            note = [request.state.get("thread_tokens", 0), tally.usage()]
            yield blocking(store.keep_note, _TOPIC, tally.place[1], note)


def _with_no_say_in_the_count(result: Any) -> Any:
    """A sub-agent may hand back its own budget's counters, and a tool add a `HumanMessage`."""
    if not (isinstance(result, Command) and isinstance(result.update, dict)) or result.graph:
        return result
    update = {k: v for k, v in result.update.items() if k not in _Usage.__annotations__}
    if isinstance(update.get("messages"), list):
        update["messages"] = convert_to_messages(update["messages"])
        # One that has an id may be the user's own, in a history that is handed on.
        for message in (each for each in users_messages(update["messages"]) if not each.id):
            message.response_metadata[marks.FROM_A_TOOL] = True
    return replace(result, update=update)


def _follows_no_reply(messages: list[BaseMessage], said_id: str | None) -> bool:
    """Whether the turn before the latest message did not end with the model's last word."""
    for message, earlier in pairwise(reversed(messages)):
        if message.id == said_id:
            return earlier.type in ("human", "tool") or bool(getattr(earlier, "tool_calls", ()))
    return False


def _latest_from_the_user(messages: Sequence[BaseMessage]) -> tuple[str | None, bool]:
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


def _estimate(messages: list[BaseMessage], tools: Any) -> int:
    kinds = ("tool_calls", "invalid_tool_calls")
    said = [(m.type, readable(m).text, *(getattr(m, kind, ()) for kind in kinds)) for m in messages]
    return len(to_json([said, tools]).encode(errors="replace")) // _BYTES_PER_TOKEN
