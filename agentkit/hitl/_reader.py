"""Read where a thread stands, from its checkpoints and its records."""

from functools import partial
from typing import Any, cast

from langchain_core.runnables import RunnableConfig

from agentkit._clock import now
from agentkit._steps import Steps, Wait, either
from agentkit._upstream import Graph, scheduled_calls, task_namespace
from agentkit.hitl._question import Level, Question
from agentkit.hitl._records import Accepted, Records
from agentkit.hitl._view import ThreadView, questions_of

# In the metadata of the checkpoints that a cancellation writes.
CLOSING_KEY = "agentkit_closing"


def thread_config(thread_id: str, **extra: Any) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id, **extra}}


def read_view(agent: Graph, records: Records) -> Steps[ThreadView]:
    config = thread_config(records.thread_id)
    top = Level(agent, (yield either(agent.get_state, agent.aget_state, config, subgraphs=True)))
    if not top.snapshot.tasks:
        return ThreadView(top, [], {})
    questions = questions_of(top, (yield from _sub_agent_calls(top, records.thread_id)))
    return cast("ThreadView", (yield Wait(partial(with_records, top, questions, records))))


def with_records(top: Level, questions: list[Question], records: Records) -> ThreadView:
    questions, cases = records.identify(questions)
    for_users = [question.id for question in questions if not question.is_for_staff]
    accepted, is_closing = records.accepted(for_users, top.checkpoint_id)
    for case in cases:
        if not case.is_open and any(q.id == case.id and q.is_for_staff for q in questions):
            accepted[case.id] = Accepted(case.decision().answer, case.closed_at or now(), case)
            is_closing |= case.status == "withdrawn"
    is_closing |= CLOSING_KEY in (top.snapshot.metadata or {})
    return ThreadView(top, questions, accepted, is_closing, cases)


def _sub_agent_calls(top: Level, thread_id: str) -> Steps[list[str | None]]:
    """The call ids of sub-agents that ask several questions, which arrive in any order."""
    saver: Any = top.graph.checkpointer
    call_ids = []
    for level in top.walk():
        for task in level.open_tasks:
            if task.state is None and len(task.interrupts) > 1:
                config = thread_config(
                    thread_id, checkpoint_ns=task_namespace(level.namespace, task)
                )
                saved = yield either(saver.get_tuple, saver.aget_tuple, config)
                call_ids += [call["id"] for call in scheduled_calls(saved)]
    return call_ids
