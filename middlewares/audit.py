"""An audit trail in declared state."""

import json
import operator
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial, reduce, wraps
from itertools import chain
from types import new_class
from typing import Annotated, Any, NotRequired, TypeAlias, TypedDict
from uuid import UUID, uuid4

from langchain.agents import middleware as built_ins
from langchain.agents.middleware import AgentState, ModelRequest, Runtime, ToolCallRequest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage
from langchain_core.outputs import LLMResult
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp, is_invalid_resume
from langgraph.types import Command

from .. import _marks as marks
from .. import _upstream as upstream
from .._calls.call import Call, current_run
from .._calls.gate import Gate, WrapsToolCalls
from .._errors import AgentConfigError, LimitExceededError, logger
from .._ledger.store import ThreadStore
from .._messages import (
    ToolResult,
    handoff_in,
    latest_calls,
    message_in,
    signed_status,
    with_call_ids,
    with_update,
)
from .._model_calls import ModelSteps, WrapsModelCalls, refusal_in, watching, with_state
from .._options import Placement, Placements, is_count, is_plain_function, read_names, require
from .._steps import Steps, Wait, arun, blocking, either, run
from .._text import describe, plain, shorten, to_json
from .._upstream import OUTPUT_ONLY, PRIVATE, add_hooks, is_a_decision
from .approval import ApprovalMiddleware
from .tool_policy import ToolPolicyMiddleware

# Entries, which are plain JSON dicts, masked and bounded; and how they add up to a trail.


Entry: TypeAlias = dict[str, Any]
State: TypeAlias = Mapping[str, Any]

MAX_TEXT_CHARACTERS = 1_000
MASKED = "***"
# On an entry in the trail, until the sink has taken it.
_UNSENT = "unsent"
# Shorter values are masked as arguments, but would match all over ordinary text.
_MIN_SECRET_CHARACTERS = 3
_MAX_FAILED_PARSES = 20  # each can read the whole text
_id_of = operator.itemgetter("id")


def _thread_id() -> str | None:
    thread_id = get_config()["configurable"].get("thread_id")
    return None if thread_id is None else str(thread_id)


def _store() -> ThreadStore | None:
    """A plain run has no user."""
    return conversation.store if (conversation := current_run()) else None


@dataclass(frozen=True)
class Stopwatch:
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    thread_id: str | None = field(default_factory=_thread_id)
    agent: str | None = field(default_factory=upstream.running_agent_name)
    store: ThreadStore | None = field(default_factory=_store)
    _counter: float = field(default_factory=time.perf_counter)

    def entry(self, entry_id: str, kind: str, status: str, **details: Any) -> Entry:
        return {
            "id": entry_id,
            "time": self.started.isoformat(timespec="milliseconds"),
            "thread_id": self.thread_id,
            "user": self.store and self.store.user,
            "tenant": self.store and self.store.tenant,
            "agent": self.agent,
            "kind": kind,
            "status": status,
            "duration_ms": round((time.perf_counter() - self._counter) * 1000, 1),
            **details,
        }


class Mask:
    """Hides the values under certain keys, at any depth and in any letter case."""

    def __init__(self, keys: Collection[str]) -> None:
        self._keys = {key.casefold() for key in keys}

    def data(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {k: MASKED if self._hides(k) else self.data(v) for k, v in value.items()}
        return [self.data(part) for part in value] if isinstance(value, list) else value

    def text(self, text: str, args: Any = None) -> str:
        """Bound a result or an error, less the masked values in it or in the call's `args`."""
        if self._keys:
            secrets = set(self._secrets([args, text], hidden=False))
            # Errors quote values with repr(), and LangChain's note on an edit as ASCII JSON.
            forms = {secret for secret in secrets if len(secret) >= _MIN_SECRET_CHARACTERS}
            for _ in range(2):  # JSON inside a content block is quoted twice
                forms |= {quote(f)[1:-1] for f in forms for quote in (repr, json.dumps, to_json)}
            if forms:
                longest_first = sorted(forms, key=len, reverse=True)
                text = re.sub("|".join(map(re.escape, longest_first)), MASKED, text)
        return shorten(text, MAX_TEXT_CHARACTERS)

    def _hides(self, key: str) -> bool:
        return key.casefold() in self._keys

    def _secrets(self, value: Any, *, hidden: bool) -> Iterator[str]:
        if isinstance(value, dict):
            for key, part in value.items():
                yield from self._secrets(part, hidden=hidden or self._hides(key))
        elif isinstance(value, list):
            for part in value:
                yield from self._secrets(part, hidden=hidden)
        elif hidden and not isinstance(value, bool | None):
            yield str(value)
        elif isinstance(value, str):
            yield from self._secrets(list(_json_in(value)), hidden=False)


def _json_in(text: str) -> Iterator[Any]:
    """The JSON objects in a text, such as one after "Error: " or after the note on an edit."""
    end = failures = 0
    for start in (found.start() for found in re.finditer(r'\{\s*"', text)):
        if start >= end and failures < _MAX_FAILED_PARSES:
            try:
                value, end = json.JSONDecoder().raw_decode(text, start)
            except (ValueError, RecursionError):
                failures += 1
            else:
                yield value


def tool_details(call: ToolCall, outcome: dict[str, Any], ending: Any, mask: Mask) -> Entry:
    """A tool entry's fields, from a `Call.outcome()` and the message or error that ended it."""
    if isinstance(ending, ToolMessage):
        failed = ending.status == "error"
        text = ending.content if isinstance(ending.content, str) else to_json(ending.content)
    else:
        failed, text = ending is not None, describe(ending) if ending else ""
    args, executed_args = plain(call["args"]), outcome.get("executed_args")
    text = mask.text(text, [args, executed_args])
    return {
        "status": outcome.get("status") or ("error" if failed else "ok"),
        "name": call["name"],
        "tool_call_id": call["id"],
        "args": mask.data(args),
        "executed_args": mask.data(executed_args),
        "decision": outcome.get("decision"),
        "by": outcome.get("by"),
        "decisions": outcome.get("decisions", []),
        **{key: outcome[key] for key in outcome.keys() & {"review_id"}},
        "result": None if failed else text,
        "error": text if failed else None,
    }


def reported_usage(reply: Any) -> dict[str, Any] | None:
    """In the form of `usage_metadata`. Older integrations report only their provider's own."""
    if usage := getattr(reply, "usage_metadata", None):
        return dict(usage)
    if not (own := reply and reply.response_metadata.get("token_usage")):
        return None
    read = own.get("input_tokens") or own.get("prompt_tokens") or 0
    written = own.get("output_tokens") or own.get("completion_tokens") or 0
    total = own.get("total_tokens") or read + written
    return {"input_tokens": read, "output_tokens": written, "total_tokens": total}


class ModelCalls(BaseCallbackHandler):
    """Notes each call that really reaches a model, through retries and fallbacks."""

    run_inline = True

    def __init__(self, mask: Mask) -> None:
        self.entries: list[Entry] = []
        self._mask = mask
        self._running: dict[UUID, tuple[Stopwatch, str | None]] = {}
        self._step = Stopwatch()
        self._last_error: BaseException | None = None

    def note_failure(self, error: Exception) -> None:
        """Note an error that ends the step, unless a model call has just reported it."""
        if isinstance(error, LimitExceededError):
            self.note_refusal(str(error))
        elif error is not self._last_error:
            self._note_error(self._step, None, error)

    def note_refusal(self, reason: str) -> None:
        self._note(Stopwatch(), None, "refused", error=reason)

    def on_chat_model_start(self, serialized: Any, *_: Any, run_id: UUID, **kwargs: Any) -> None:
        name = (kwargs.get("metadata") or {}).get("ls_model_name") or serialized.get("name")
        self._running[run_id] = (Stopwatch(), name)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        if running := self._running.pop(run_id, None):
            reply = getattr(response.generations[0][0], "message", None)
            self._note(*running, "ok", usage=plain(reported_usage(reply)))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if running := self._running.pop(run_id, None):
            self._note_error(*running, error)

    def _note_error(self, stopwatch: Stopwatch, name: str | None, error: BaseException) -> None:
        self._last_error = error
        self._note(stopwatch, name, "error", error=self._mask.text(describe(error)))

    def _note(self, stopwatch: Stopwatch, name: str | None, status: str, **ending: Any) -> None:
        details = {"name": name, "usage": None, "tool_call_ids": [], "error": None, **ending}
        self.entries.append(stopwatch.entry(str(uuid4()), "model", status, **details))


def append_entries(trail: list[Entry], new: list[Entry]) -> list[Entry]:
    """Append, skipping ids already there: a nested agent hands back its whole trail.

    The newest entry's `keep` bounds the result. It travels in the data so that every schema and
    workflow honours it, and so that a replay gives the same trail after the option has changed.
    An unsent entry outlasts the bound, until it is written again without its mark.
    """
    keep, ids = bound_of(new), set(map(_id_of, new))
    if not keep and len(ids) == len(new) and ids.isdisjoint(map(_id_of, trail)):
        return [*trail, *new]  # the usual write, which need not index a long trail
    known = {entry["id"]: entry for entry in trail}
    sent = {entry["id"]: entry for entry in new if _UNSENT not in entry}
    if keep:
        # What comes before a known entry was here too, and has been dropped.
        new = new[max((n for n, entry in enumerate(new) if entry["id"] in known), default=0) :]
    for entry in new:
        known.setdefault(entry["id"], entry)
    longer = [sent.get(key, entry) if _UNSENT in entry else entry for key, entry in known.items()]
    return [*(e for e in longer[:-keep] if _UNSENT in e), *longer[-keep:]] if keep else longer


def append_writes(trail: list[Entry], writes: Sequence[list[Entry]]) -> list[Entry]:
    """`append_entries` for each write in turn. Those that drop nothing can go in as one."""
    if not any(map(bound_of, writes)):
        return append_entries(trail, list(chain.from_iterable(writes)))
    return reduce(append_entries, writes, trail)


def bound_of(entries: Sequence[Entry]) -> int | None:
    return entries[-1].get("keep") if entries else None


class Round(TypedDict):
    """The model's last reply, and the calls that have been recorded since."""

    id: str
    tool_call_ids: list[str]
    recorded: dict[str, list[str]]
    """Each call's id and name, by the id of its entry."""


def last_round(state: State, new: Iterable[Entry] = ()) -> Round | None:
    """From the trail, or from `audit_round` if the trail has dropped that reply."""
    recorded: dict[str, list[str]] = {}
    trail = state.get("audit", [])
    # What lies past the bound is unsent, with gaps between.
    for entry in reversed([*trail[-(bound_of(trail) or 0) :], *new]):
        if entry["kind"] == "model":
            return Round(id=entry["id"], tool_call_ids=entry["tool_call_ids"], recorded=recorded)
        if entry["kind"] == "tool":
            recorded[entry["id"]] = [entry["tool_call_id"], entry["name"]]
    noted: Round | None = state.get("audit_round")
    return {**noted, "recorded": noted["recorded"] | recorded} if noted else None


def merge_rounds(old: Round, new: Round) -> Round:
    """Parallel calls each add their own entry to the same round."""
    is_same = old and old["id"] == new["id"]
    return {**new, "recorded": old["recorded"] | new["recorded"]} if is_same else new


# The middleware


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
        self._track, self._mask, self._sink, self._keep = tuple(track), Mask(mask), sink, keep
        self._masked_names = sorted(mask)  # for notifications too
        self._held: dict[str, Entry] = {}
        """What the sink has missed and no checkpoint holds."""
        if track or keep:
            own = self.state_schema  # a subclass may have declared keys of its own
            self.state_schema = new_class(own.__name__, (_WorkingState, own))
        if track:
            add_hooks(self, _checking_at_the_end(type(self)))
        if sink or mask or keep:
            self._mark()

    def _around_model(self, request: ModelRequest[Any]) -> ModelSteps:
        calls = ModelCalls(self._mask)
        try:
            with watching(calls):
                response = with_call_ids((yield request))
        except Exception as error:
            if not _is_pause(error):
                calls.note_failure(error)
            yield from self._publish(calls.entries, is_stored=False)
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
        call.sinks.append(self._sink)
        gate.govern(partial(self._around_inner_tool, call, inner), request)

        try:
            result = yield from gate.through(request)
        except Exception as error:
            if not _is_pause(error):
                yield from self._publish([entry(error)], is_stored=False)
            raise
        # Parallel calls all see the same state, so one of them reports its changes.
        update: dict[str, Any] = {"audit": []}
        if self._track and _open_call_ids(request.state["messages"])[:1] == [call_id]:
            update = self._changes(request.state, call.task.checkpoint_id)
        update["audit"].append(entry(message_in(result, call.proposed["id"])))
        if call.store and call.may_have_run_before:
            inner = (yield blocking(call.store.notes, call.origin.key)) | inner
        inside = sorted(inner.values(), key=lambda each: each["time"])
        inside = append_entries(inside, (yield from self._resend(inside)))
        yield from self._record(update, request.state)
        update["audit"][:0] = inside
        if handoff_in(result):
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
                entry |= {"status": so_far, _UNSENT: True}
            elif self._sink not in call.sinks:
                yield from self._publish([entry], is_stored=True)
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
        details = tool_details(call.proposed, _after(batched, call.outcome()), ending, self._mask)
        return replace(stopwatch, agent=call.agent).entry(call.origin.key, "tool", **details)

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
                details = tool_details(call, outcome := _outcome_of(result), result, self._mask)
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
        resent = yield from self._resend(trail if trail and opens_a_round and self._sink else [])
        yield from self._publish(new, is_stored=bool(new and new[0]["thread_id"]))
        new[:0] = resent

    def _resend(self, trail: list[Entry]) -> Steps[list[Entry]]:
        """Returns the unsent entries that the sink has now taken, without their marks."""
        sent = []
        for entry in (dict(each) for each in trail if _UNSENT in each):
            del entry[_UNSENT]
            if (yield from self._send(entry)):
                sent.append(entry)
            elif _UNSENT in trail[-1]:  # the sink is down, and not just refusing this one
                break
        return sent

    def _publish(self, entries: list[Entry], *, is_stored: bool) -> Steps[None]:
        for key in list(self._held):
            if (held := self._held.pop(key, None)) and not (yield from self._send(held)):
                self._held[key] = held
                break
        for entry in entries:
            if (yield from self._send(entry)):
                self._held.pop(entry["id"], None)  # an earlier try must not get the last word
            elif is_stored:
                entry[_UNSENT] = True
            else:
                self._held[entry["id"]] = _copy(entry)

    def _send(self, entry: Entry) -> Steps[bool]:
        try:
            if self._sink is not None:
                yield blocking(self._sink, _copy(entry))
        except Exception:
            # Failing the run here would lose the result of a tool that has already run.
            logger.exception("The audit sink failed on entry %s, which is kept.", entry["id"])
            return False
        return True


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
    unsent = [entry for entry in state.get("audit", ()) if _UNSENT in entry]
    return len((yield from _audit_among(layers)._resend(unsent))) == len(unsent)


def _audit_among(layers: Any) -> AuditMiddleware:
    return next((each for each in layers if isinstance(each, AuditMiddleware)), AuditMiddleware())


def _copy(value: Any) -> Any:
    """Of plain JSON, on which `deepcopy` is slow."""
    if isinstance(value, dict):
        return {key: _copy(part) for key, part in value.items()}
    return [_copy(part) for part in value] if isinstance(value, list) else value


def _is_pause(error: Exception) -> bool:
    return isinstance(error, GraphBubbleUp) or is_invalid_resume(error)


def _open_call_ids(messages: Sequence[BaseMessage]) -> list[str | None]:
    return [call["id"] for call, result in latest_calls(messages) if not result]


def _outcome_of(result: Any) -> Any:
    """What a result written further out tells us. Whether the tool ran, a stranger's may not."""
    if is_a_decision(result) and marks.OUTCOME not in result.response_metadata:
        rejected = result.status == "error"
        decision, status = ("reject", "rejected") if rejected else ("respond", "responded")
        return _after(decision, {"status": status})
    return result.response_metadata.get(marks.OUTCOME) or {"status": "unknown"}


def _after(decision: str, outcome: dict[str, Any]) -> dict[str, Any]:
    """An outcome with a decision that LangChain's layer took first. That names nobody."""
    if not decision:
        return outcome
    vote, later = {"by": None, "decision": decision, "time": None}, outcome.get("decision")
    speaks = not later or (later, decision) == ("approve", "edit")
    return outcome | (vote if speaks else {}) | {"decisions": [vote, *outcome.get("decisions", ())]}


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
