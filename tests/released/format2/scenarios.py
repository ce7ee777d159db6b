"""How each stored thread came about. A thread is named `scenario.agent`, then any other way."""

from contextlib import suppress
from functools import partial

from agentkit import OutcomeUnknownError
from agentkit.testing import Clock
from tests.released.format2.office import DAY, USER

THREADS = {}
"""In the order of play. Each has its play, its agent, its way and its user."""

BOTH = ("paused", "detached")
WAYS = ("ledger", "no_ledger", "invoke")


def scenario(*agents, ways=("ledger",), user=USER, name=None):
    def register(play):
        for agent in agents:
            for way in ways:
                parts = [name or play.__name__, agent, *([] if way == "ledger" else [way])]
                THREADS[".".join(parts)] = play, agent, way, user if way == "ledger" else None
        return play

    return register


def _raises(error, at):
    def reach(point):
        if point == at:
            raise error

    return reach


def _ask_days_ago(writer):
    with Clock() as clock:
        clock.advance(-2 * DAY)
        writer.ask("只付款")


# A sweep acts on all the threads of its agent, so the scenarios that have one come first.


@scenario(*BOTH)
def expired(writer):
    _ask_days_ago(writer)
    writer.sweep()


@scenario(*BOTH)
def announced(writer):
    writer.ask("只付款")
    writer.sweep()


@scenario("paused")
def announcement_failed(writer):
    writer.ask("只付款")
    writer.sweep(notify_fails=True)


@scenario("user")
def failed_twice(writer):
    failed(writer)
    writer.sweep(_raises(TimeoutError(), "model"))


# The user's own questions, with a ledger and without.


@scenario("user", "workflow", "deadline", ways=WAYS)
def asked(writer):
    assert len(writer.ask("付款")) == 2


scenario("user", user=None, name="anonymous")(asked)


@scenario("sub_agent", ways=WAYS)
def delegated(writer):
    writer.ask("转交只付款")


@scenario("short_deadline", ways=WAYS, name="overdue")
def soon_overdue(writer):
    """A plain invoke goes by the real time, whatever `Clock` says."""
    assert writer.ask("只付款")


@scenario("two_layers", ways=WAYS)
def edited_once(writer):
    writer.answer(writer.ask("只付款")[0].edit({"amount": 3}, by=USER))


@scenario("per_call", "code", ways=WAYS)
def approved_once(writer):
    writer.answer(writer.ask("只付款")[0].approve(by=USER))


@scenario("browser", ways=WAYS)
def approved_call(writer):
    writer.answer(writer.ask("只定位")[0].approve(by=USER))


@scenario("remembers")
def remembered(writer):
    writer.answer(writer.ask("只付款")[0].approve(by=USER, remember=True))


# Open reviews.


@scenario(*BOTH)
def unannounced(writer):
    writer.ask("只付款")


@scenario(*BOTH, "staff_workflow", "staff_sub_agent", "encrypted")
def half_approved(writer):
    writer.ask("转交大额" if writer.setup["agent"] == "staff_sub_agent" else "大额")
    writer.decide(writer.review().approve(by="wang"))


@scenario(*BOTH)
def edited(writer):
    """The edit voids Wang's approval, and fills the manager's seat."""
    half_approved(writer)
    writer.decide(writer.review().edit({"amount": 9000}, by="chen"))


@scenario("staff_layers")
def between_layers(writer):
    approved(writer)


# Closed reviews.


@scenario(*BOTH)
def approved(writer):
    writer.ask("只付款")
    writer.decide(writer.review().approve(by="wang"))


@scenario(*BOTH)
def rejected(writer):
    writer.ask("只付款")
    writer.decide(writer.review().reject("太贵", by="wang"))


@scenario(*BOTH)
def withdrawn(writer):
    half_approved(writer)
    with writer.open() as thread:
        thread.chat.cancel()


@scenario("staff_layers")
def passed_on(writer):
    approved(writer)
    writer.decide(writer.review().approve(by="chen"))


# What a sweep owes.


@scenario(*BOTH)
def approved_while_busy(writer):
    writer.ask("只付款")
    with writer.busy():
        writer.decide(writer.review().approve(by="wang"))


@scenario(*BOTH)
def rejected_while_busy(writer):
    writer.ask("只付款")
    with writer.busy():
        writer.decide(writer.review().reject("太贵", by="wang"))


@scenario("detached")
def approved_behind_a_question(writer):
    writer.ask("只付款")
    writer.send("只定位")
    writer.decide(writer.review().approve(by="wang"))


@scenario(*BOTH)
def overdue(writer):
    _ask_days_ago(writer)


def _decision_killed(at, writer):
    writer.ask("只付款")
    answer = writer.review().approve(by="wang")
    writer.kill(at, lambda thread: thread.inbox.decide(answer))


for _name, _at, _agents in [
    ("killed_after_messages", "after put", ["detached"]),
    ("killed_before_tool", "before the tool", BOTH),
    ("killed_inside_tool", "inside the tool", [*BOTH, "paused_safe", "detached_safe"]),
    ("killed_after_tool", "after the tool", BOTH),
    ("killed_before_reply", "model", BOTH),
]:
    scenario(*_agents, name=_name)(partial(_decision_killed, _at))


def _answer_killed(at, writer, *, rejects=False):
    pay, locate = writer.ask("付款")
    answer = pay.reject("太贵", by=USER) if rejects else pay.approve(by=USER)
    writer.kill(at, lambda thread: thread.chat.resume(answer, locate.result("上海")))


scenario("user", name="killed_after_approval")(partial(_answer_killed, "accepted"))
scenario("user", name="killed_after_rejection")(partial(_answer_killed, "accepted", rejects=True))
scenario("user", "user_safe", name="killed_inside_tool")(partial(_answer_killed, "inside the tool"))
scenario("user", name="killed_after_tool")(partial(_answer_killed, "after the tool"))


def _cancel_killed(at, writer):
    writer.ask("付款" if writer.setup["agent"] == "user" else "只付款")
    writer.kill(at, lambda thread: thread.chat.cancel())


scenario("user", name="killed_as_cancel_began")(partial(_cancel_killed, "accepted"))
scenario(*BOTH, name="killed_as_cancel_began")(partial(_cancel_killed, "review closed"))
scenario("user", name="killed_during_cancel")(partial(_cancel_killed, "after put_writes"))
scenario("user", "detached", name="killed_late_in_cancel")(partial(_cancel_killed, "after put"))


@scenario("user")
def failed(writer):
    with writer.open(_raises(TimeoutError(), "model")) as thread, suppress(TimeoutError):
        thread.chat.send("你好")


@scenario("user")
def tool_raised(writer):
    pay, locate = writer.ask("付款")
    declines = _raises(ConnectionError("银行拒绝"), "inside the tool")
    with writer.open(declines) as thread, suppress(ConnectionError):
        thread.chat.resume(pay.approve(by=USER), locate.result("上海"))


# Unknown outcomes.


@scenario("paused", "user")
def unknown(writer):
    kill = _answer_killed if writer.setup["agent"] == "user" else _decision_killed
    kill("inside the tool", writer)
    with writer.open() as thread:
        thread.chat.recover()


@scenario("detached", name="unknown")
def bank_was_silent(writer):
    writer.ask("只付款")
    with writer.open(_raises(OutcomeUnknownError("银行无响应"), "inside the tool")) as thread:
        thread.inbox.decide(writer.review().approve(by="wang"))


def _resolve(writer):
    with writer.open() as thread:
        (call,) = [call for call in thread.inbox.unknown() if call.thread_id == thread.id]
        thread.inbox.resolve(call.id, happened=True, by="zhao", result="流水号 7")
    writer.notes["resolved"] = call.id


@scenario(*BOTH)
def resolved_while_busy(writer):
    unknown(writer)
    with writer.busy():
        _resolve(writer)


@scenario(*BOTH)
def resolved(writer):
    unknown(writer)
    _resolve(writer)


@scenario("user")
def taken_by_force(writer):
    """On SQLite this leaves a row that names the thread's lock file."""
    writer.ask("付款")
    with writer.busy(), writer.open() as thread:
        thread.chat.cancel(force=True)


# Over AG-UI.


@scenario("summarizes", "forgets")
def page_chatted(writer):
    writer.post("一", "二", "三")


@scenario("user", "detached")
def page_asked(writer):
    writer.post("你好", "只付款")


@scenario("summarizes")
def page_deleted(writer):
    page_chatted(writer)
    with writer.open() as thread:
        thread.chat.delete()
