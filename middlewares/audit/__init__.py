"""An audit trail in declared state."""

import operator
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial, wraps
from types import new_class
from typing import Annotated, Any, NotRequired

from langchain.agents import middleware as built_ins
from langchain.agents.middleware import AgentState, ModelRequest, Runtime, ToolCallRequest
from langchain_core.messages import AIMessage, BaseMessage
from langgraph.errors import GraphBubbleUp, is_invalid_resume
from langgraph.types import Command

from ... import _upstream as upstream
from ..._calls.call import Call, current_run
from ..._calls.gate import Gate, WrapsToolCalls
from ..._errors import AgentConfigError
from ..._messages import (
    ToolResult,
    latest_calls,
    message_in,
    signed_status,
    with_call_ids,
    with_update,
)
from ..._model_calls import ModelSteps, WrapsModelCalls, refusal_in, watching, with_state
from ..._options import Placement, Placements, is_count, is_plain_function, read_names, require
from ..._steps import Steps, Wait, arun, blocking, either, run
from ..._text import plain
from ..._upstream import OUTPUT_ONLY, PRIVATE, add_hooks, marking
from ..approval import ApprovalMiddleware
from ..tool_policy import ToolPolicyMiddleware
from ._entries import Mask as Mask
from ._entries import ModelCalls, Stopwatch, after_decision, outcome_of, tool_details
from ._sink import JsonLinesSink as JsonLinesSink
from ._sink import Outbox
from ._table import audit_table as audit_table
from ._trail import UNSENT, Entry, State, last_round, merge_rounds
from ._trail import append_entries as append_entries
from ._trail import append_writes as append_writes
from ._trail import bound_of as bound_of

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
            reaches state. If it raises, it gets that entry again later. Async runs call it on a
            thread.
        keep: How many of the latest entries stay in state. Default: all. The sink still gets all.

    Example:
        ```python
        audit = AuditMiddleware(mask=["password"], sink=JsonLinesSink("audit.jsonl"))
        result = create_agent(model, tools, middleware=[audit]).invoke({"messages": "你好"})
        print(audit_table(result["audit"]))
        ```
    """

    state_schema: type[Any] = AuditState
    placement: Placements = (
        Placement(
            before=_ANSWER_TOOL_CALLS,
            because="calls that {other} answers are recorded late, and some only as unknown",
        ),
        Placement(
            before=(built_ins.ModelRetryMiddleware, built_ins.ModelFallbackMiddleware),
            because="failed model calls reach its sink but not its trail",
        ),
    )

    def __init__(
        self,
        *,
        track: Collection[str] = (),
        mask: Collection[str] = (),
        sink: Callable[[Entry], object] | None = None,
        keep: int | None = None,
    ) -> None:
        for option, names in (("track", track), ("mask", mask)):
            read_names(names, f"AuditMiddleware's {option}", f"a list of names: {option}=[…]")
        if {"audit", "audit_tracked", "audit_round"} & set(track):
            raise AgentConfigError("AuditMiddleware cannot track itself. Take 'audit' off track.")
        kind = "a plain function of one entry, not async. For a file, pass JsonLinesSink(path)"
        require(sink is None or is_plain_function(sink), "AuditMiddleware's sink", kind)
        is_a_bound = keep is None or is_count(keep, least=1)
        require(is_a_bound, "AuditMiddleware's keep", "a number of entries, 1 or more")
        self._track, self._mask, self._keep = tuple(track), Mask(mask), keep
        self._masked_names = sorted(mask)  # for notifications too
        self._outbox = Outbox(sink)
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
            yield from self._outbox.publish(calls.entries, is_stored=False)
            raise
        if refusal := refusal_in(response):
            calls.note_refusal(refusal)
        if calls.entries:
            # A call that a guard has already refused still gets its entry.
            unsigned = [m for m in response.result if m.type == "ai" or not signed_status(m)]
            calls.entries[-1]["tool_call_ids"] = _open_call_ids(unsigned)
        update = yield from self._catch_up(request.state, request.runtime, *calls.entries)
        return with_state(response, update)

    def _around_tool(self, request: ToolCallRequest) -> Steps[ToolResult]:
        gate = Gate.of(request)
        call, call_id = gate.call, request.tool_call["id"]
        batched = yield from _batched_decision(call, request.state)
        entry = partial(self._entry, call, Stopwatch(), batched=batched)
        inner: dict[str, Entry] = {}
        call.sinks.append(self._outbox.sink)
        gate.govern(partial(self._around_inner_tool, call, inner), request)

        try:
            result = yield from gate.through(request)
        except Exception as error:
            if not _is_pause(error):
                yield from self._outbox.publish([entry(error)], is_stored=False)
            raise
        # Parallel calls all see the same state, so one of them reports its changes.
        update: dict[str, Any] = {"audit": []}
        if self._track and _open_call_ids(request.state["messages"])[:1] == [call_id]:
            update = self._changes(request.state, call.task.checkpoint_id)
        update["audit"].append(entry(message_in(result, call.proposed["id"])))
        if call.store and call.may_have_run_before:
            inner = (yield blocking(call.store.notes, call.origin.key)) | inner
        inside = sorted(inner.values(), key=lambda each: each["time"])
        inside = append_entries(inside, (yield from self._outbox.resend(inside)))
        yield from self._record(update, request.state)
        update["audit"][:0] = inside
        if isinstance(result, Command) and result.graph == Command.PARENT:
            # A hand-off leaves this agent's state behind, so the trail goes with it.
            update = {"audit": [*request.state.get("audit", ()), *update["audit"]]}
        return with_update(result, update)

    def _around_inner_tool(self, outer: Call, inner: dict[str, Entry], request: Any) -> Steps[Any]:
        """A sub-agent's call. The ledger keeps its entry, as a pause discards the outer call's."""
        gate = Gate.of(request)
        call, stopwatch = gate.call, Stopwatch()

        def note(ending: Any, *, so_far: str = "") -> Steps[None]:
            entry = inner[call.origin.key] = self._entry(call, stopwatch, ending)
            if so_far:  # it stands if the outer call ends before this one does
                entry |= {"status": so_far, UNSENT: True}
            elif self._outbox.sink not in call.sinks:
                yield from self._outbox.publish([entry], is_stored=True)
            if outer.store:
                yield blocking(outer.store.keep_note, outer.origin.key, entry["id"], entry)

        if call.has_history:
            yield from note(None, so_far="unknown")
        try:
            result = yield from gate.through(request)
        except Exception as error:
            yield from note(None, so_far="cancelled") if _is_pause(error) else note(error)
            raise
        yield from note(message_in(result, call.proposed["id"]))
        return result

    def _entry(self, call: Call, stopwatch: Stopwatch, ending: Any, batched: str = "") -> Entry:
        outcome = after_decision(batched, call.outcome())
        details = tool_details(call.proposed, outcome, ending, self._mask)
        return stopwatch.entry(call.origin.key, "tool", agent=call.agent, **details)

    def _after_agent(self, own_hook: Wait, state: Any, runtime: Runtime[Any]) -> Steps[Any]:
        own = yield own_hook
        update = yield from self._catch_up(state, runtime)
        if not update["audit"]:
            return own
        return with_update(own if isinstance(own, Command) else Command(update=own), update)

    def _catch_up(self, state: State, runtime: Runtime[Any], *new: Entry) -> Steps[dict[str, Any]]:
        """Record what has happened unseen, and then `new`. Returns the state update."""
        checkpoint_id = runtime.execution_info.checkpoint_id if runtime.execution_info else ""
        update = self._changes(state, checkpoint_id)
        update["audit"] = [*self._unseen_calls(state), *update["audit"], *new]
        yield from self._record(update, state)
        return update

    def _changes(self, state: State, checkpoint_id: str) -> dict[str, Any]:
        before = state.get("audit_tracked") or {}
        now = {key: plain(state.get(key)) for key in self._track}
        changed = {key: value for key, value in now.items() if (key, value) not in before.items()}
        entries = []
        for key, value in changed.items():
            # A key with a reducer starts out as 0 or [], which is no change.
            if key in before or value:
                old, new = (self._mask.data({key: each})[key] for each in (before.get(key), value))
                entry = Stopwatch().entry(f"{checkpoint_id}:{key}", "state", "ok", key=key)
                entries.append(entry | {"before": old, "after": new})
        return {"audit": entries, "audit_tracked": changed} if changed else {"audit": []}

    def _unseen_calls(self, state: State) -> list[Entry]:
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
                details = tool_details(call, outcome := outcome_of(result), result, self._mask)
                entry_id = outcome.get("id") or f"{reply['id']}:{position}"
                entries.append(Stopwatch().entry(entry_id, "tool", **details))
        return entries

    def _record(self, update: dict[str, Any], state: State) -> Steps[None]:
        new, trail = update["audit"], state.get("audit")
        opens_a_round = bool(new) and new[-1]["kind"] == "model"
        # A round begun with no bound ends so: calls that ended before a pause left no note.
        if self._keep and new and (opens_a_round or not trail or bound_of(trail)):
            for entry in new:
                entry["keep"] = self._keep
            # These entries may push out the reply, which `_unseen_calls` has yet to read.
            if not opens_a_round and (noted := last_round(state, new)):
                update["audit_round"] = noted
        # Only at a model call, as parallel tool calls would each send them.
        is_due = opens_a_round and self._outbox.sink
        resent = yield from self._outbox.resend(trail if trail and is_due else [])
        yield from self._outbox.publish(new, is_stored=bool(new and new[0]["thread_id"]))
        new[:0] = resent


# The place of a guard that answers in the model's stead.
REFUSES_MODEL_CALLS = Placement(
    after=AuditMiddleware, because="it would miss the refused model calls", required=True
)


def entries_outside_a_run(layers: Any, call: Call, result: Any, state: Any) -> Steps[list[Entry]]:
    """For a result that is written straight to state. An audit among `layers` gives its options."""
    layer = _audit_among(layers)
    stopwatch = Stopwatch(thread_id=call.record.thread_id, store=call.store)
    update = {"audit": [layer._entry(call, stopwatch, result)]}
    yield from layer._record(update, state)
    return update["audit"]


def send_unsent(layers: Any, state: State) -> Steps[bool]:
    """Returns whether the sink of an audit among `layers` now has all of the trail."""
    unsent = [entry for entry in state.get("audit", ()) if UNSENT in entry]
    return len((yield from _audit_among(layers)._outbox.resend(unsent))) == len(unsent)


def _audit_among(layers: Any) -> AuditMiddleware:
    return next((each for each in layers if isinstance(each, AuditMiddleware)), AuditMiddleware())


def _is_pause(error: Exception) -> bool:
    return isinstance(error, GraphBubbleUp) or is_invalid_resume(error)


def _open_call_ids(messages: Sequence[BaseMessage]) -> list[str | None]:
    return [call["id"] for call, result in latest_calls(messages) if not result]


def _batched_decision(call: Call, state: State) -> Steps[str]:
    """How a call got past LangChain's batched approval. Only its question shows an approval."""
    if (edits := state.get(upstream.LANGCHAIN_APPROVAL_KEY)) is None or not call.store:
        return ""
    if call.proposed["id"] in edits:
        return "edit"
    saver, config = call.store.saver, upstream.config_at(upstream.graph_namespace(call.task), None)
    while config and (saved := (yield either(saver.get_tuple, saver.aget_tuple, config))):
        if (call.proposed["name"], call.proposed["args"]) in upstream.batch_asked_at(saved):
            return "approve"
        config = not upstream.leads_to_the_model(saved) and saved.parent_config
    return ""


def _checking_at_the_end(base: type[AuditMiddleware]) -> dict[str, Any]:
    """An `after_agent`, which only tracking needs. It runs a subclass's own first."""
    has_twin = base.aafter_agent is not built_ins.AgentMiddleware.aafter_agent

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
