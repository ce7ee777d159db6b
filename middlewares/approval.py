"""Human approval of tool calls."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, TypeAlias, TypedDict, cast, get_args

from langchain.agents.middleware import ModelRequest, ToolCallRequest
from langchain.agents.middleware.human_in_the_loop import DecisionType
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
from langchain_core.tools import BaseTool
from langgraph.runtime import get_runtime

from .. import _marks as marks
from .. import _upstream as upstream
from .._calls.arguments import Arguments, InvalidArguments, Parameters
from .._calls.call import CANCELLED_UNRUN, EXPIRED, Call, Run, current_language
from .._calls.execution import NOT_AS_REVIEWED, take_stored_decision
from .._calls.gate import Gate, WrapsToolCalls
from .._errors import AgentConfigError, HookMistakeError, logger
from .._json_schema import object_of
from .._ledger import Ledger, checked_ledger, sql
from .._ledger.record import DECISION_KEY, CallRecord, Question, empty_seats, move_clock
from .._messages import ToolResult, message_in, readable, with_call_ids
from .._model_calls import ModelSteps, WrapsModelCalls, past_abandoned_pauses
from .._options import is_plain_function, refuse_misspelt_rule, refuse_patterns
from .._refusals import is_about_signatures
from .._steps import Steps, blocking
from .._text import plain, to_json, traceback_of
from .client_tool import browser_tool

MAX_SEATS = 20

DECISIONS: tuple[DecisionType, ...] = get_args(DecisionType)


class ApprovalRule(TypedDict, total=False):
    """How `ApprovalMiddleware` treats one tool. Every key is optional.

    Attributes:
        allowed_decisions: Any of `approve`, `edit`, `reject` and `respond`. Default: all.
        description: Text for the reviewer, or a function `(tool_call, state, runtime)` for it.
        when: Ask unless this returns false; `None` or an error asks. It sees the final values.
        expires_after: A deadline, counted from when the model proposed the call.
        safe_to_repeat: The tool may run again after a crash, a retry or a pause of its own.
        reviewers: Roles, or a function of the request that returns them. Each is a seat, which a
            different person must fill through `Inbox`.
        detach: With `reviewers`, the conversation goes on while the review waits.
        remember: Allows `approve(remember=True)`, after which this thread is not asked again.
    """

    allowed_decisions: Sequence[DecisionType]
    description: str | Callable[..., str]
    when: Callable[[ToolCallRequest], bool]
    expires_after: timedelta
    safe_to_repeat: bool
    reviewers: Sequence[str] | Callable[[ToolCallRequest], Sequence[str]]
    detach: bool
    remember: bool


ApprovalTarget: TypeAlias = str | BaseTool | Mapping[str, ApprovalRule | bool]


_OPTIONS: dict[str, tuple[Callable[[Any], object], str]] = {
    "allowed_decisions": (
        lambda v: isinstance(v, list | tuple) and v and all(d in DECISIONS for d in v),
        f"a non-empty list drawn from {list(DECISIONS)}",
    ),
    "description": (lambda v: isinstance(v, str) or is_plain_function(v), "text or a function"),
    "when": (is_plain_function, "a function of the tool call request, not an async one"),
    "expires_after": (
        lambda v: isinstance(v, timedelta) and v > timedelta(0),
        "a positive timedelta, such as timedelta(minutes=10)",
    ),
    "reviewers": (
        lambda v: _are_seats(v) or is_plain_function(v, takes=1),
        f"a list of 1 to {MAX_SEATS} roles such as ['staff'], or a plain function that returns one",
    ),
    **dict.fromkeys(
        ("safe_to_repeat", "detach", "remember"), (lambda v: isinstance(v, bool), "True or False")
    ),
}


def _are_seats(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and 0 < len(value) <= MAX_SEATS
    return is_list and all(isinstance(role, str) and role for role in value)


def _read_rules(targets: Iterable[ApprovalTarget]) -> dict[str, ApprovalRule | bool]:
    given: dict[str, ApprovalRule | bool] = {}
    for target in targets:
        name = target.name if isinstance(target, BaseTool) else target
        named = {name: True} if isinstance(name, str) else name
        if not isinstance(named, Mapping) or not all(isinstance(key, str) for key in named):
            raise AgentConfigError(
                f"ApprovalMiddleware takes tool names, tools or a dict of rules by name, not "
                f"{target!r}. For a list of names write ApprovalMiddleware(*names)."
            )
        if twice := sorted(given.keys() & named.keys()):
            raise AgentConfigError(f"ApprovalMiddleware has two rules for {twice[0]!r}. Keep one.")
        given.update(named)
    if not given:
        raise AgentConfigError(
            "ApprovalMiddleware() would guard nothing. Name the tools that need approval, as in "
            "ApprovalMiddleware('send_email')."
        )
    refuse_patterns(given, "ApprovalMiddleware")
    return given


def _checked(name: str, rule: object) -> ApprovalRule:
    if rule is True:
        return {}
    culprit = f"The approval rule for {name!r}"
    if not isinstance(rule, Mapping):
        raise AgentConfigError(f"{culprit} must be True, False or a dict of {list(_OPTIONS)}.")
    for option, value in rule.items():
        if option not in _OPTIONS:
            raise AgentConfigError(f"{culprit} has no option {option!r}. Use {list(_OPTIONS)}.")
        is_valid, expected = _OPTIONS[option]
        if not is_valid(value):
            raise AgentConfigError(f"{culprit} has {option}={value!r}. It must be {expected}.")
    if rule.get("detach") and "reviewers" not in rule:
        raise AgentConfigError(f"{culprit} has `detach`, which needs `reviewers`. Add them.")
    if rule.get("remember") and "reviewers" in rule:
        raise AgentConfigError(f"{culprit} has both `remember` and `reviewers`. Keep one.")
    return cast("ApprovalRule", dict(rule))


class ApprovalMiddleware(WrapsModelCalls, WrapsToolCalls):
    """Pauses before the named tools until a person approves, edits, rejects or responds.

    It speaks the `per_call` protocol of LangChain's `HumanInTheLoopMiddleware`, and takes no graph
    step. What runs is what was shown, at most once for each approval.

    Args:
        *tool_names: Tool names, tools, or dicts of `ApprovalRule`s by name.
        ledger: Where calls are recorded. Default: in the checkpointer's own database, which
            only the memory, SQLite and PostgreSQL checkpointers allow.

    Example:
        ```python
        ApprovalMiddleware(
            "send_email",
            {"pay": {"when": lambda request: request.tool_call["args"]["amount"] > 100}},
        )
        ```
    """

    def __init__(self, *tool_names: ApprovalTarget, ledger: Ledger | None = None) -> None:
        given, self._ledger = _read_rules(tool_names), checked_ledger(ledger)
        self._exempt = {name for name, rule in given.items() if rule is False}
        self._rules = {
            name: _checked(name, given[name]) for name in given if name not in self._exempt
        }
        self._govern_sub_agents()

    def _named_tools(self) -> Collection[str]:
        return self._rules.keys()

    def _around_model(self, request: ModelRequest[Any]) -> ModelSteps:
        request = past_abandoned_pauses(request)
        try:
            return with_call_ids((yield request))
        except Exception as error:
            if not (messages := is_about_signatures(error) and _with_turn_ended(request.messages)):
                raise
        return with_call_ids((yield request.override(messages=messages)))

    def _around_tool(self, request: ToolCallRequest) -> Steps[Any]:
        gate = Gate.of(request)
        call, rule = gate.call, self._rules.get(request.tool_call["name"])
        if rule is not None:
            call.has_effects |= not rule.get("safe_to_repeat")
        elif not call.has_history and request.tool_call["name"] not in self._exempt:
            refuse_misspelt_rule(self.name, self._rules, request)
        if rule is not None and (result := (yield from self._consult(rule, call, request))):
            return result
        if any("reviewers" in each for each in self._rules.values()):
            call.checks.append(partial(self._require_staff, call, request))
        if refusal := call.refusal():
            return refusal
        # No wrapper further in gets a call that approval stands before, once that is over.
        is_shielded = (rule is not None or call.approval) and not call.started_earlier
        if call.is_over and is_shielded and (ending := call.ending()):
            return ending
        if decision := self._decision_on(call):
            return (yield from self._carry_out(request, decision))
        return (yield from gate.through(request))

    def _decision_on(self, call: Call) -> Question | None:
        return next((each for each in reversed(call.decisions) if each.asker == self.name), None)

    def _consult(self, rule: ApprovalRule, call: Call, request: ToolCallRequest) -> Steps[Any]:
        """Pauses, or adds a decision to the record. Returns the result, if the call ends here."""
        name, earlier = request.tool_call["name"], self._decision_on(call)
        has_run = (call.has_result or call.record.attempt) and not call.older_answers
        # A decision stands though the rule has changed since, unless today's calls for staff.
        if (earlier and "reviewers" not in rule) or has_run or call.is_refused:
            return None
        try:
            arguments = yield from _arguments_of(call, request)
        except InvalidArguments as error:
            return call.close("error", f"Error: Invalid arguments for {name}: {error}")
        judged = _with_args(request, arguments.for_rules())
        if not (arguments.lacks_defaults or _applies(rule, judged)):
            return None
        question = self._question(rule, request, arguments)
        if not earlier and _take_older_answer(call, question):
            return None
        if call.has_result or call.record.attempt or (call.is_over and call.started_earlier):
            return None
        if call.is_over:
            return call.close("cancelled", CANCELLED_UNRUN)
        seats = _seats_for(rule, judged)
        votes = _staffs_votes(earlier, arguments.shown)
        if votes and not empty_seats(seats, votes):
            return None
        if rule.get("remember") and (yield blocking(self._recall, call, question)):
            return None
        if question.is_overdue:
            return call.close("expired", EXPIRED)
        is_inherited = self._around_tool in Gate.of(request).inherited
        if is_inherited:
            _require_a_sound_question(question, request, arguments)
        question.asked["ledger"] = yield blocking(lambda: call.store and call.store.ledger_id())
        if seats:
            detach = rule.get("detach", False) and not is_inherited  # a sub-agent waits instead
            run = _require_an_inbox(call, request, detach=detach)
            is_listed = any(tool.name == name for tool in request.runtime.tools)
            question.asked |= {"attempt_key": call.record.key, "is_listed": is_listed}
            question.address_to_staff(seats, votes)
            if detach:
                return call.sent_for_review((yield blocking(_detach, question, call, run)))
        return (yield from call.ask(question))

    def _question(self, rule: ApprovalRule, request: ToolCallRequest, read: Arguments) -> Question:
        """It holds all that the answer depends on, as that stands today."""
        name, args, parameters = request.tool_call["name"], read.shown, _parameters_of(request)
        stock = upstream.default_description(name, args, current_language())
        description = rule.get("description", stock)
        if callable(description):
            shown = {**request.tool_call, "args": read.for_rules()}
            description = description(shown, request.state, get_runtime())
        call, period = Gate.of(request).call, rule.get("expires_after")
        allowed = [each for each in DECISIONS if each in rule.get("allowed_decisions", DECISIONS)]
        if call.is_fixed and "edit" in allowed:
            allowed.remove("edit")
        proposed_at = upstream.scheduled_at(call.task) + move_clock()
        asked = {
            "type": "tool_approval",
            "tool_call_id": request.tool_call["id"],
            "name": name,
            "args": args,
            # With the tool still to be put in by a wrapper further in, nothing is validated yet.
            **({"given_args": read.given} if parameters.tool else {}),
            **({"has_defaults": True} if parameters.is_json else {}),
            "description": description,
            "allowed_decisions": allowed,
            "task_id": call.task.task_id,
            "middleware": self.name,
            "expires_at": period and (proposed_at + period).isoformat(),
            **({"remember": True} if rule.get("remember") else {}),
            **({"is_governed": True} if call.is_governed else {}),
        }
        return call.question("approval", asked, schema=_answer_schema(asked, parameters))

    def _recall(self, call: Call, question: Question) -> bool:
        """Answer it as the thread's user has before, if they said to. It may block."""
        if call.run is None:  # where a crash may lose the reply, and so repeat the call
            return False
        call.run.store.read(sql.READ_REMEMBERED)
        records = call.run.store.matching(lambda record: record.name == question.asked["name"])
        for earlier in (each for record in records for each in record.questions):
            if earlier.is_remembered and earlier.asker == self.name:
                question.votes = [earlier.votes[-1] | {"remembered": True}]
                question.close("approved")
                call.record.questions.append(question)
                return True
        return False

    def _require_staff(self, call: Call, request: ToolCallRequest, name: str, args: Any) -> Any:
        """At the tool, in case middleware further in has changed the call."""
        final = request.override(tool_call={**request.tool_call, "name": name, "args": args})
        if call.attempted_earlier or not (seats := seats_today(self, final, if_asked=True)):
            return None
        shown = call.arguments.shown if call.arguments else {}
        if not empty_seats(seats, _staffs_votes(self._decision_on(call), shown)):
            return None
        return call.refuse("denied", NOT_AS_REVIEWED)

    def _carry_out(self, request: ToolCallRequest, decision: Question) -> Steps[ToolResult]:
        call = (gate := Gate.of(request)).call
        if decision.is_positional and decision.id not in call.honoured:
            take_stored_decision()  # or the next `interrupt()` would
        call.honoured.append(decision.id)
        # Layers may have changed places, and no earlier decision may undo a later one.
        latest = [each for each in call.decisions if each.id in call.honoured][-1]
        request = _to_the_tool_shown(request, latest.asked["name"])
        if decision.id == call.honoured[0]:
            rule = self._rules.get(request.tool_call["name"], {})
            call.safe_to_repeat = rule.get("safe_to_repeat", False)
        if (attempt := call.record.attempt) and call.ending():
            args, call.status = attempt["args"], None
        else:
            call.arguments = yield from call.arguments_for(latest, _parameters_of(request))
            args = call.arguments.shown
        result = yield from gate.through(_with_args(request, args))
        is_edited = decision.edit is not None and call.status in (None, "cached")
        if is_edited and (message := message_in(result, call.proposed["id"])):
            _add_edit_notice(message, call.proposed["name"], args)
        return result


def _applies(rule: ApprovalRule, request: ToolCallRequest) -> bool:
    """A condition that cannot tell must not let the call through."""
    try:
        verdict = rule["when"](request) if "when" in rule else True
        return verdict is None or bool(verdict)
    except Exception as error:
        text = "The `when` condition for %r raised; asking for approval.\n%s"
        logger.warning(text, request.tool_call["name"], traceback_of(error))
        return True


def seats_today(layer: ApprovalMiddleware, request: ToolCallRequest, if_asked: bool) -> list[str]:
    """The seats that a layer's rule gives a call. With `if_asked`, none unless `when` holds."""
    rule = layer._rules.get(request.tool_call["name"], {})
    is_needed = "reviewers" in rule and (not if_asked or _applies(rule, request))
    return _seats_for(rule, request) if is_needed else []


def _seats_for(rule: ApprovalRule, request: ToolCallRequest) -> list[str]:
    """A rule without `reviewers` has no seats."""
    if (seats := rule.get("reviewers")) is None:
        return []
    culprit = f"The `reviewers` function for {request.tool_call['name']!r}"
    try:
        seats = seats(request) if callable(seats) else seats
    except Exception as error:
        raise HookMistakeError(f"{culprit} raised {type(error).__name__}. Nothing ran.") from error
    if not _are_seats(seats):
        raise HookMistakeError(
            f"{culprit} must return a list of 1 to {MAX_SEATS} roles. Nothing ran. To let a call "
            "through with no review, use `when`."
        )
    return [str.__str__(role) for role in seats]


def _staffs_votes(decision: Question | None, args: Any) -> list[dict[str, Any]]:
    """The approvals that staff have given to exactly these arguments."""
    return decision.approvals if decision and decision.seats and decision.args == args else []


def _require_a_sound_question(question: Question, request: Any, read: Arguments) -> None:
    """For a sub-agent's call, under the rule of an agent further out."""
    gate, sent = Gate.of(request), request.tool_call["args"]
    call, outer_calls = gate.call, (each.call for each in reversed(gate.further_out))
    # A pause in here would have to start their tools again.
    single_attempts = [c for c in outer_calls if c.record.attempt and not c.safe_to_repeat]
    has_its_own = question.asker in upstream.layers_in(call.channels)
    can_approve = "approve" in question.allowed_decisions
    if not (call.can_pause or has_its_own):
        fix = (
            "nothing can pause where it was made. Make it from a sub-agent that create_agent "
            "built, run inside a tool, with no thread_id or checkpointer=False of its own"
        )
    elif single_attempts and not has_its_own:
        name = single_attempts[0].proposed["name"]
        fix = f"its answer would start the approved {name!r} again. Give that rule 'safe_to_repeat'"
    elif call.is_fixed and not (can_approve and _parameters_of(request).arrive_unaided(sent, read)):
        fix = "its sub-agent cannot be given the values shown. Add AuditMiddleware() to that"
    else:
        return
    name = call.proposed["name"]
    raise HookMistakeError(f"The call to {name!r} needs approval, and did not run: {fix}.")


def _require_an_inbox(call: Call, request: ToolCallRequest, *, detach: bool) -> Run:
    if call.run is None:
        lacks = "works only through a Conversation, not a plain invoke"
    elif call.run.store.database.is_stand_in:
        lacks = 'needs a ledger beside this checkpointer: pass ledger=Ledger("sqlite:///ledger.db")'
    elif call.run.store.user is None:
        lacks = "needs to know who asks: pass user= to Conversation"
    elif browser_tool(request):
        lacks = "cannot guard a browser tool, which the user's page runs: make it a backend tool"
    elif detach and upstream.graph_namespace(call.task):
        lacks = "cannot be detached inside a workflow or a sub-agent: take `detach` off"
    else:
        return call.run
    name = request.tool_call["name"]
    raise HookMistakeError(f"The call to {name!r} did not run. A rule with `reviewers` {lacks}.")


def _detach(question: Question, call: Call, run: Run) -> CallRecord:
    """Open the review, or find the one that the same call already has. It may block."""

    def is_the_same_call(record: CallRecord) -> bool:
        if not record.is_live or record.key == call.record.key or record.name != asked["name"]:
            return False
        # A default may be new each time, so it is enough that the model wrote the same.
        return any(
            asked["args"] == args or asked.get("given_args", asked["args"]) == given
            for review in record.questions
            if review.delivery_id and review.kind == "review"
            for args, given in [*review.earlier_args, [review.args, review.given_args]]
        )

    asked = question.detach().asked
    with run.joining:
        if same := run.store.matching(is_the_same_call):
            # On record, or a rule that has changed by its next replay would let it run.
            joined = Question(id=question.id, kind="approval", asked=asked, status="joined")
            call.change(lambda record: record.questions.append(joined))
            return same[0]
        call.change(lambda record: record.ask(question))
        return call.record


def _take_older_answer(call: Call, question: Question) -> bool:
    """Put on record a decision that an older format kept only by its position."""
    is_left = len(upstream.replayed_answers()[0]) < len(call.older_answers)
    if not (answer := is_left and take_stored_decision(lambda each: DECISION_KEY not in each)):
        return False
    question.asked.pop("given_args", None)  # it showed them as the model wrote them
    question.asked_at, question.is_positional = "", True
    question.accept(answer)
    call.record.questions.insert(len(call.honoured), question)
    call.honoured.append(question.id)
    if not call.record.version:
        call.record.key = call.task.task_id  # which its idempotency key was made from
    return True


def _answer_schema(question: dict[str, Any], parameters: Parameters) -> dict[str, Any]:
    text, args = {"type": "string"}, dict(parameters.json_schema())
    definitions = args.pop("$defs", {})
    edit = object_of({"name": {"const": question["name"]}, "args": args})
    needs = {"edit": {"edited_action": edit}, "respond": {"message": text}}
    forms = [
        object_of({"type": {"const": kind}, **needs.get(kind, {})}, message=text, by=text)
        for kind in question["allowed_decisions"]
    ]
    return {"oneOf": forms, **({"$defs": definitions} if definitions else {})}


def _arguments_of(call: Call, request: ToolCallRequest) -> Steps[Any]:
    """What the tool would get as things stand."""
    parameters, args = _parameters_of(request), request.tool_call["args"]
    last = next((q for q in reversed(call.decisions) if q.asker or q.edit is not None), None)
    if last and not last.asker and (call.approval or args == last.asked["args"]):
        # LangChain's layer is yet to come.
        return (yield from call.arguments_for(last, parameters))
    if call.approval and call.approval.id not in call.honoured:  # its layer is further in, or gone
        return (yield from call.final_arguments(call.approval, parameters))
    if not call.arguments or args not in (call.arguments.given, call.arguments.shown):
        call.arguments = yield from parameters.steps(partial(parameters.check, args))
    return call.arguments


def _parameters_of(request: ToolCallRequest) -> Parameters:
    tool = request.tool or browser_tool(request)
    return Parameters(tool, upstream.injected_values(tool, request.runtime) if tool else None)


def _with_args(request: ToolCallRequest, args: dict[str, Any]) -> ToolCallRequest:
    return request.override(tool_call={**request.tool_call, "args": args})


def _to_the_tool_shown(request: ToolCallRequest, name: str) -> ToolCallRequest:
    """A call to the tool that the reviewer saw, whatever an outer wrapper picks this time."""
    if name == request.tool_call["name"]:
        return request
    tool: Any = next((tool for tool in request.runtime.tools if tool.name == name), None)
    return request.override(tool=tool, tool_call={**request.tool_call, "name": name})


def _add_edit_notice(result: ToolMessage, name: str, args: dict[str, Any]) -> None:
    """Tell the model that what ran is not what it asked for."""
    if result.text.startswith(str(upstream.EDIT_NOTICE)):  # a later edit has said it
        return
    ran = f"Executed instead: {name} with arguments {to_json(args)}."
    notice, content = f"{upstream.EDIT_NOTICE} {ran}\n\nTool response:", readable(result).content
    if isinstance(content, str):
        result.content = f"{notice}\n{content}"
    else:
        result.content = [{"type": "text", "text": notice}, *content]
    result.response_metadata[marks.EDITED] = plain(args)


def _with_turn_ended(messages: list[AnyMessage]) -> list[AnyMessage] | None:
    """Get a review's call, which no model has signed, past a provider that wants signatures.

    They are checked only in the turn that is under way, so the prompt ends that after the result.
    """
    for n in reversed(range(len(messages))):
        if isinstance(messages[n], HumanMessage):
            break
        if isinstance(messages[n], AIMessage) and marks.DELIVERY in messages[n].response_metadata:
            ending = AIMessage("I have the result."), HumanMessage("Go on, and tell the user.")
            return [*messages[: n + 2], *ending, *messages[n + 2 :]]
    return None
