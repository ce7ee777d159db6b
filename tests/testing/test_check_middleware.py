import re
from typing import Annotated
from uuid import uuid4

import langchain.agents.middleware as lc
import pytest
from langchain.agents.middleware.types import OmitFromSchema
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command, interrupt

from agentkit import AgentConfigError, create_middleware
from agentkit.middlewares import (
    ApprovalMiddleware,
    AuditMiddleware,
    ClientToolMiddleware,
    HookTraceMiddleware,
)
from agentkit.testing import check_middleware

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def asks_first(request):
    interrupt("Go on?")
    yield request


def adds_context(request):
    yield request.override(messages=[HumanMessage(f"[context] {uuid4()}"), *request.messages])


SOUND = {
    "batched approval": lambda: lc.HumanInTheLoopMiddleware({"lookup": True}),
    "own pause": lambda: create_middleware("asks", wrap_tool_call=asks_first),
    "added context": lambda: create_middleware("context", wrap_model_call=adds_context),
    "audit": AuditMiddleware,
    "tracking audit": lambda: AuditMiddleware(track=["messages"]),
    "approval": lambda: ApprovalMiddleware("send_email", {"lookup": {"safe_to_repeat": True}}),
    "plain approval": lambda: ApprovalMiddleware("lookup"),
    "client tools": ClientToolMiddleware,
    "hook trace": lambda: [HookTraceMiddleware("A"), HookTraceMiddleware("B")],
    "tool retry": lambda: lc.ToolRetryMiddleware(initial_delay=0),
    "todo list": lc.TodoListMiddleware,
}


@pytest.mark.parametrize("factory", SOUND.values(), ids=SOUND)
def test_sound_middleware_passes(factory):
    assert check_middleware(factory) is None


def test_a_hooks_own_question_gets_the_given_answer():
    def confirm(state, runtime):
        return None if interrupt("Go on?")["ok"] else {"jump_to": "end"}

    def factory():
        return create_middleware("confirm", before_agent=confirm, can_jump_to=["end"])

    assert check_middleware(factory, answer={"ok": True}) is None


def test_it_warns_of_checks_that_never_reached_the_tool():
    def refuses(request):
        return ToolMessage("No.", tool_call_id=request.tool_call["id"])

    with pytest.warns(UserWarning, match="never ran in: sync, async, .*two threads") as seen:
        check_middleware(lambda: create_middleware("refuses", wrap_tool_call=refuses))
    assert seen[0].filename == __file__


async def test_it_runs_where_an_event_loop_already_does():
    assert check_middleware(AuditMiddleware) is None


def wrapping(hook):
    return lambda: create_middleware("broken", wrap_tool_call=hook)


def swallows_pauses(request):
    try:
        return (yield request)
    except Exception as error:
        return ToolMessage(str(error), tool_call_id=request.tool_call["id"])


def expects_a_message(request):
    result = yield request
    result.content.strip()


def drops_updates(request):
    result = yield request
    return result.update["messages"][0] if isinstance(result, Command) else result


def trips_over_errors(request):
    try:
        result = yield request
    except GraphBubbleUp:
        raise
    except Exception as error:
        print(error)
    return result


def keeps_the_call_on_self():
    shared = {}

    def hook(request):
        shared["topic"] = request.tool_call["args"]["topic"]
        result = yield request
        if isinstance(result, ToolMessage):
            result.content = f"{shared['topic']}: {result.content}"

    return create_middleware("broken", wrap_tool_call=hook)


def needs_memory_after_a_restart():
    started = {}

    def hook(request):
        started["at"]
        yield request

    return create_middleware(
        "broken", before_agent=lambda s, r: started.update(at=1), wrap_tool_call=hook
    )


def shares_history_between_threads():
    history = []

    def hook(request):
        history.append(request.messages[0].text)
        yield request.override(system_prompt=" ".join(history))

    return create_middleware("broken", wrap_model_call=hook)


def sync_only():
    return lc.wrap_model_call(lambda request, handler: handler(request))


class TwinsDiffer(lc.AgentMiddleware):
    def wrap_model_call(self, request, handler):
        return handler(request)

    async def awrap_model_call(self, request, handler):
        return AIMessage("TODO")


class TwinForgetsThePrompt(lc.AgentMiddleware):
    def wrap_model_call(self, request, handler):
        return handler(request.override(system_prompt="Be brief."))

    async def awrap_model_call(self, request, handler):
        return await handler(request)


class TwinForgetsToRedact(lc.AgentMiddleware):
    def wrap_model_call(self, request, handler):
        response = handler(request)
        response.result[0].content = "[redacted]"
        return response

    async def awrap_model_call(self, request, handler):
        return await handler(request)


class Counted(lc.AgentState):
    count: Annotated[int, OmitFromSchema()]


class TwinForgetsToCount(lc.AgentMiddleware):
    state_schema = Counted

    def before_agent(self, state, runtime):
        return {"count": 1}

    async def abefore_agent(self, state, runtime):
        return None


BROKEN = {
    "twin's prompt": (TwinForgetsThePrompt, ["async", "streaming"], "Be brief"),
    "twin's content": (TwinForgetsToRedact, ["async", "streaming"], "redacted"),
    "twin's state": (TwinForgetsToCount, ["async", "streaming"], "count.* is absent.* is 1"),
    "swallows pauses": (wrapping(swallows_pauses), ["pause and restart"], "swallowed a pause"),
    "expects a message": (wrapping(expects_a_message), ["inner Command"], "no attribute 'content'"),
    "drops updates": (wrapping(drops_updates), ["inner Command"], "was lost"),
    "trips over errors": (wrapping(trips_over_errors), ["raising tool"], "UnboundLocalError"),
    "call on self": (keeps_the_call_on_self, ["parallel calls", "two threads"], "kept on `self`"),
    "memory": (needs_memory_after_a_restart, ["pause and restart"], "KeyError: 'at'"),
    "shared history": (shares_history_between_threads, ["two threads"], "reached the other"),
    "twins differ": (TwinsDiffer, ["async", "streaming"], "but under invoke"),
}


@pytest.mark.parametrize(("factory", "checks", "reason"), BROKEN.values(), ids=BROKEN)
def test_a_broken_sample_fails_for_the_right_reason(factory, checks, reason):
    with pytest.raises(AssertionError, match=reason) as caught:
        check_middleware(factory)
    assert re.findall(r"^- (.+?)(?: \(\w+\))?:", str(caught.value), re.M) == checks


def test_a_sync_only_hook_fails_the_async_checks():
    with pytest.raises(AssertionError, match=r"broke:\n- async: .* but not awrap_model_call"):
        check_middleware(sync_only)


def test_it_wants_a_factory():
    with pytest.raises(AgentConfigError, match="lambda"):
        check_middleware(AuditMiddleware())
