"""An audit trail in declared state."""

import logging
import operator
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from functools import partial, wraps
from types import new_class
from typing import Annotated, Any, NotRequired

from langchain.agents import middleware as built_ins
from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    ModelRequest,
    Runtime,
    ToolCallRequest,
)
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.errors import GraphBubbleUp, is_invalid_resume
from langgraph.types import Command

from ..._calls.call import Call, current_run
from ..._calls.gate import Gate, WrapsToolCalls
from ..._errors import AgentConfigError
from ..._messages import (
    OUTCOME_KEY,
    ToolResult,
    latest_calls,
    message_in,
    with_call_ids,
    with_update,
)
from ..._model_calls import WrapsModelCalls, refusal_in, watching
from ..._options import is_count, is_plain_function, require
from ..._placement import Placement, Placements
from ..._state import OUTPUT_ONLY, PRIVATE
from ..._steps import Steps, Wait, arun, either, run
from ..._text import plain
from ..._upstream import add_hooks, is_a_decision, marking
from .._model_turn import ModelSteps, with_state
from ..approval import ApprovalMiddleware
from ..tool_policy import ToolPolicyMiddleware
from ._entries import (
    Entry,
    Mask,
    ModelCalls,
    Stopwatch,
    append_entries,
    bound_of,
    last_round,
    merge_rounds,
    tool_details,
)

logger = logging.getLogger("agentkit")


# What the audit misses behind other layers. Those that refuse model calls say so themselves.
# Only these are known to. A wrapper of the user's own may well only watch.
_ANSWER_TOOL_CALLS = (
    ApprovalMiddleware,
    ToolPolicyMiddleware,
    built_ins.AutoModeMiddleware,
    built_ins.HumanInTheLoopMiddleware,
    built_ins.LLMToolEmulator,
    built_ins.PIIMiddleware,
    built_ins.ToolErrorMiddleware,
    built_ins.ToolRetryMiddleware,
    built_ins.ToolSearchMiddleware,
)

_PLACEMENT = (
    Placement(
        before=_ANSWER_TOOL_CALLS,
        because="calls that {other} answers are recorded late, and some only as unknown",
    ),
    Placement(
        before=(built_ins.ModelRetryMiddleware, built_ins.ModelFallbackMiddleware),
        because="failed model calls reach its sink but not its trail",
    ),
)


class AuditState(AgentState[Any]):
    """Agent state with the `audit` trail, which input cannot write."""

    audit: NotRequired[Annotated[list[Entry], OUTPUT_ONLY, append_entries]]


class _WorkingState(AuditState):
    """What `track` and `keep` need besides the trail."""

    audit_tracked: NotRequired[Annotated[dict[str, Any], PRIVATE, operator.or_]]
    audit_round: NotRequired[Annotated[dict[str, Any], PRIVATE, merge_rounds]]


class AuditMiddleware(WrapsModelCalls, WrapsToolCalls):
    """Records every model call and tool call in `state["audit"]`. List it first.

    Args:
        track: State keys whose changes are recorded too.
        mask: Argument names whose values are recorded as `***`.
        sink: Called with each entry, including a failure that ends the run and so never
            reaches state. Async runs call it on a thread.
        keep: How many of the latest entries stay in state. Default: all. The sink still gets all.

    Example:
        ```python
        audit = AuditMiddleware(mask=["password"], sink=JsonLinesSink("audit.jsonl"))
        result = create_agent(model, tools, middleware=[audit]).invoke({"messages": "你好"})
        print(audit_table(result["audit"]))
        ```
    """

    state_schema: type[Any] = AuditState
    placement: Placements = _PLACEMENT

    def __init__(
        self,
        *,
        track: Collection[str] = (),
        mask: Collection[str] = (),
        sink: Callable[[Entry], object] | None = None,
        keep: int | None = None,
    ) -> None:
        for option, names in (("track", track), ("mask", mask)):
            is_list = isinstance(names, Collection) and not isinstance(names, str)
            if not is_list or not all(isinstance(name, str) for name in names):
                raise AgentConfigError(f"AuditMiddleware takes a list of names as {option}=[…].")
        if {"audit", "audit_tracked", "audit_round"} & set(track):
            raise AgentConfigError("AuditMiddleware cannot track itself. Take 'audit' off track.")
        if sink is not None and not is_plain_function(sink):
            raise AgentConfigError(
                "AuditMiddleware's sink must be a plain function of one entry, not an async one. "
                "For a file, pass JsonLinesSink(path)."
            )
        is_a_bound = keep is None or is_count(keep, least=1)
        require(is_a_bound, "AuditMiddleware's keep", "a number of entries, 1 or more")
        self._track, self._mask, self._sink, self._keep = tuple(track), Mask(mask), sink, keep
        if track or keep:
            own = self.state_schema  # a subclass may have declared keys of its own
            self.state_schema = new_class(own.__name__, (_WorkingState, own))
        if track:
            add_hooks(self, _checking_at_the_end(type(self)))
        if sink or mask or keep:
            self.state_schema = marking(self, self.state_schema)

    def _around_model(self, request: ModelRequest[Any]) -> ModelSteps:
        calls = ModelCalls(self._mask)
        try:
            with watching(calls):
                response = with_call_ids((yield request))
        except Exception as error:
            if not _is_pause(error):
                calls.note_failure(error)
            yield from self._publish(calls.entries)
            raise
        if refusal := refusal_in(response):
            calls.note_refusal(refusal)
        if calls.entries:
            calls.entries[-1]["tool_call_ids"] = _open_call_ids(response.result)
        update = self._catch_up(request.state, request.runtime)
        update["audit"] += calls.entries
        yield from self._record(update, request.state)
        return with_state(response, update)

    def _around_tool(self, request: ToolCallRequest) -> Steps[ToolResult]:
        gate, stopwatch = Gate.of(request), Stopwatch()
        call, call_id = gate.call, request.tool_call["id"]
        entry = partial(self._entry, call, stopwatch)

        try:
            result = yield from gate.through(request)
        except Exception as error:
            if not _is_pause(error):
                yield from self._publish([entry(error)])
            raise
        # Parallel calls all see the same state, so one of them reports its changes.
        update: dict[str, Any] = {"audit": []}
        if self._track and _open_call_ids(request.state["messages"])[:1] == [call_id]:
            update = self._changes(request.state, call.task.checkpoint_id)
        update["audit"].append(entry(message_in(result, call.proposed["id"])))
        yield from self._record(update, request.state)
        if isinstance(result, Command) and result.graph == Command.PARENT:
            # A hand-off leaves this agent's state behind, so the trail goes with it.
            update = {"audit": [*request.state.get("audit", ()), *update["audit"]]}
        return with_update(result, update)

    def _entry(self, call: Call, stopwatch: Stopwatch, ending: Any) -> Entry:
        details = tool_details(call.proposed, call.outcome(), ending, self._mask)
        return stopwatch.entry(call.origin.place, "tool", **details)

    def _after_agent(self, own_hook: Wait, state: Any, runtime: Runtime[Any]) -> Steps[Any]:
        own = yield own_hook
        update = self._catch_up(state, runtime)
        yield from self._record(update, state)
        if not update["audit"]:
            return own
        return with_update(own if isinstance(own, Command) else Command(update=own), update)

    def _catch_up(self, state: Mapping[str, Any], runtime: Runtime[Any]) -> dict[str, Any]:
        checkpoint_id = runtime.execution_info.checkpoint_id if runtime.execution_info else ""
        update = self._changes(state, checkpoint_id)
        update["audit"][:0] = self._unseen_calls(state)
        return update

    def _changes(self, state: Mapping[str, Any], checkpoint_id: str) -> dict[str, Any]:
        before = state.get("audit_tracked") or {}
        now = {key: plain(state.get(key)) for key in self._track}
        changed = {key: value for key, value in now.items() if (key, value) not in before.items()}
        entries = [
            Stopwatch().entry(
                f"{checkpoint_id}:{key}",
                "state",
                "ok",
                key=key,
                before=self._mask.data({key: before.get(key)})[key],
                after=self._mask.data({key: value})[key],
            )
            for key, value in changed.items()
            # A key with a reducer starts out as 0 or [], which is no change.
            if key in before or value
        ]
        return {"audit": entries, "audit_tracked": changed} if changed else {"audit": []}

    def _unseen_calls(self, state: Mapping[str, Any]) -> list[Entry]:
        """Entries for the last reply's calls that were answered without coming through here."""
        if (reply := last_round(state)) is None:
            return []
        seen = Counter(map(tuple, reply["recorded"].values()))
        conversation = current_run()
        made = [*reply["tool_call_ids"], *(conversation.delivery_ids if conversation else ())]
        if not made:
            return []
        # Look past the replies that a hook has added since, as a call limit does.
        messages = [m for m in state["messages"] if not isinstance(m, AIMessage) or m.tool_calls]
        entries = []
        for position, (call, result) in enumerate(latest_calls(messages)):
            # Only what the model is known to have asked for: history can be made up.
            if result is None or call["id"] not in made:
                continue
            key = (call["id"] or "", call["name"])
            seen[key] -= 1
            if seen[key] < 0:
                outcome = result.response_metadata.get(OUTCOME_KEY) or _outcome_of_stranger(result)
                details = tool_details(call, outcome, result, self._mask)
                entries.append(Stopwatch().entry(f"{reply['id']}:{position}", "tool", **details))
        return entries

    def _record(self, update: dict[str, Any], state: Mapping[str, Any]) -> Steps[None]:
        new, trail = update["audit"], state.get("audit")
        opens_a_round = bool(new) and new[-1]["kind"] == "model"
        # A round begun with no bound ends so: calls that ended before a pause left no note.
        if self._keep and new and (opens_a_round or not trail or bound_of(trail)):
            for entry in new:
                entry["keep"] = self._keep
            # These entries may push out the reply, which `_unseen_calls` has yet to read.
            if not opens_a_round and (noted := last_round(state, new)):
                update["audit_round"] = noted
        yield from self._publish(new)

    def _publish(self, entries: list[Entry]) -> Steps[None]:
        if (sink := self._sink) is None:
            return
        for entry in entries:
            try:
                yield Wait(partial(sink, deepcopy(entry)))
            except Exception:
                # Failing the run here would lose the result of a tool that has already run.
                logger.exception("The audit sink failed on entry %s.", entry["id"])


# The place of a guard that answers in the model's stead.
REFUSES_MODEL_CALLS = Placement(
    after=AuditMiddleware, because="it would miss the refused model calls", required=True
)


def entries_outside_a_run(
    layer: AuditMiddleware | None, call: Call, result: ToolMessage, state: Mapping[str, Any]
) -> Steps[list[Entry]]:
    """For a result that is written straight to state. `layer` is the one with options, if any."""
    layer = layer or AuditMiddleware()
    update = {"audit": [layer._entry(call, Stopwatch(thread_id=call.record.thread_id), result)]}
    yield from layer._record(update, state)
    return update["audit"]


def _is_pause(error: Exception) -> bool:
    return isinstance(error, GraphBubbleUp) or is_invalid_resume(error)


def _open_call_ids(messages: Sequence[BaseMessage]) -> list[str | None]:
    return [call["id"] for call, result in latest_calls(messages) if not result]


def _outcome_of_stranger(result: Any) -> dict[str, Any]:
    """What a result written by other middleware tells us. Whether the tool ran, it may not."""
    if is_a_decision(result):
        rejected = result.status == "error"
        decision, status = ("reject", "rejected") if rejected else ("respond", "responded")
        decisions = [{"by": None, "decision": decision, "time": None}]
        return {"status": status, "decision": decision, "decisions": decisions}
    return {"status": "unknown"}


def _checking_at_the_end(base: type[AuditMiddleware]) -> dict[str, Any]:
    """An `after_agent`, which only tracking needs. It runs a subclass's own first."""
    has_twin = base.aafter_agent is not AgentMiddleware.aafter_agent

    @wraps(base.after_agent)
    def after_agent(self: AuditMiddleware, state: Any, runtime: Runtime[Any], **more: Any) -> Any:
        own_hook = Wait(partial(base.after_agent, self, state, runtime, **more))
        return run(self._after_agent(own_hook, state, runtime))

    @wraps(base.aafter_agent if has_twin else base.after_agent)
    async def twin(self: AuditMiddleware, state: Any, runtime: Runtime[Any], **more: Any) -> Any:
        hooks = either(base.after_agent, base.aafter_agent, self, state, runtime, **more)
        own_hook = hooks if has_twin else Wait(hooks.blocking)
        return await arun(self._after_agent(own_hook, state, runtime))

    return {"after_agent": after_agent, "aafter_agent": twin}
