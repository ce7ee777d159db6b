"""What agentkit assumes of LangChain and LangGraph, checked on those libraries alone.

A failure here after an upgrade names the assumption that no longer holds.
"""

import asyncio
import inspect
import operator
import re
import threading
from copy import copy
from datetime import UTC, datetime, timedelta
from functools import wraps
from typing import Annotated, Any, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    ModelRetryMiddleware,
    SummarizationMiddleware,
    ToolCallLimitMiddleware,
    ToolRetryMiddleware,
    after_agent,
    after_model,
    before_agent,
    before_model,
    wrap_model_call,
    wrap_tool_call,
)
from langchain.tools import InjectedState, InjectedStore, ToolRuntime
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeListChatModel, GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool, ToolException, tool
from langchain_core.utils.pydantic import get_fields
from langgraph.channels import BinaryOperatorAggregate, DeltaChannel, LastValue, UntrackedValue
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.config import get_config
from langgraph.graph import END, START, StateGraph
from langgraph.runtime import get_runtime
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Interrupt, interrupt
from pydantic import Field, create_model

from agentkit import _upstream as up
from agentkit.testing import ScriptedModel

THREAD = {"configurable": {"thread_id": "t"}}
HELLO = {"messages": "你好"}


class Model(GenericFakeChatModel):
    disable_streaming: bool = True

    def bind_tools(self, tools, **options):
        return self.bind(tools=[each.name for each in tools])


@tool
def pay(amount: int) -> str:
    """Pay."""
    return f"paid {amount}"


def paying(body, **options):
    """A `pay` tool that runs `body`."""
    return tool("pay", description="Pay.", args_schema=pay.args_schema, **options)(
        lambda amount: body() or "paid"
    )


def call(number=0):
    return {"name": "pay", "args": {"amount": number}, "id": f"c{number}", "type": "tool_call"}


def agent(*middleware, tools=(pay,), calls=1, **options):
    replies = [AIMessage("", tool_calls=[call(n) for n in range(calls)]), "done"]
    options.setdefault("checkpointer", InMemorySaver())
    return create_agent(Model(messages=iter(replies)), tools, middleware=middleware, **options)


def run(graph, given=HELLO, **config):
    return graph.invoke(given, {**THREAD, **config}, durability="sync")


def resume(graph, value):
    return run(graph, Command(resume=value))


def result_of(state):
    return next(m for m in state["messages"] if isinstance(m, ToolMessage))


def latest(graph):
    return graph.checkpointer.get_tuple(THREAD)


def paused_task(graph):
    (task,) = up.paused_tasks(latest(graph)).values()
    return task


def seen_in_task(look, **options):
    """What `look(request)` returns in each task of the tools node."""
    seen = []

    @wrap_tool_call
    def looking(request, handler):
        seen.append(look(request))
        return handler(request)

    run(agent(looking, **options))
    return seen


def workflow(node):
    graph = StateGraph(AgentState).add_node("inner", node).add_edge(START, "inner")
    return graph.compile(checkpointer=InMemorySaver())


def approving(allowed=("approve", "edit", "reject", "respond"), mode="per_call"):
    rules = {"pay": {"allowed_decisions": list(allowed)}}
    return agent(HumanInTheLoopMiddleware(rules, interrupt_mode=mode))


def idle(decorator, name):
    return decorator(name=name)(lambda state, runtime: None)


def fail(*_):
    raise ValueError("no")


class Events(BaseCallbackHandler):
    run_inline = True

    def __init__(self):
        self.tools, self.tasks, self.models = [], [], []

    def on_tool_start(self, serialized, input_str, **details):
        self.tools.append({**details, "name": serialized["name"]})

    def on_chain_start(self, serialized, inputs, **details):
        if details.get("name") == up.TOOLS_NODE:
            self.tasks.append({**details, "inputs": inputs})

    def on_chat_model_start(self, serialized, messages, **details):
        self.models.append(details)


class TestGraphs:
    def test_nodes_are_named_for_their_hooks(self):
        hooks = before_agent, before_model, after_model, after_agent
        graph = agent(*(idle(hook, name) for hook, name in zip(hooks, "abcd", strict=True)))
        others = {name for name in graph.nodes if not up.is_hook_node(name)}
        assert (len(graph.nodes), others) == (7, {START, "model", up.TOOLS_NODE})
        assert set(filter(up.comes_before_tools, graph.nodes)) == {"model", "c.after_model"}

    def test_copies_share_the_tool_node_which_lists_the_tools(self):
        graph = agent()
        assert up.tool_node(graph.with_config(tags=["x"])) is up.tool_node(graph) is not None
        assert up.backend_tools(graph) == {"pay": pay}

    def test_a_graph_used_as_a_node_is_bound_as_it_is(self):
        inner = agent(checkpointer=None)
        assert workflow(inner).nodes["inner"].bound is inner

    def test_only_langchains_approval_declares_its_key(self):
        assert up.LANGCHAIN_APPROVAL_KEY in approving().channels.keys() - agent().channels.keys()

    @pytest.mark.parametrize("names", ["", "ab"])
    def test_a_return_direct_call_can_be_sent_on_to_the_model(self, names):
        @wrap_tool_call
        def refuse(request, handler):
            message = ToolMessage("no", name="pay", tool_call_id="c0", status="error")
            return Command(update={"messages": [message]}, goto=up.model_turn_start(graph.channels))

        hooks = [idle(before_model, name) for name in names]
        graph = agent(refuse, *hooks, tools=[paying(fail, return_direct=True)])
        steps = [name for update in graph.stream(HELLO, THREAD) for name in update]
        turn = [*(f"{name}.before_model" for name in names), "model"]
        assert steps == [*turn, "tools", *turn]

    def test_a_handled_error_can_be_seen_and_is_handled_as_before(self):
        def refuse() -> str:
            """Refuse."""
            raise ToolException("no")

        for handler in (True, "text", lambda error: f"{error}!"):
            original, seen = StructuredTool.from_function(refuse, handle_tool_error=handler), []
            assert up.showing_handled_errors(original, seen.append).invoke({}) == original.invoke(
                {}
            )
            assert list(map(str, seen)) == ["no"]

    def test_a_tool_with_no_function_cannot_run_sync(self):
        async def wait() -> str:
            """Wait."""

        waiting = StructuredTool.from_function(coroutine=wait)
        assert up.is_async_only(waiting)
        with pytest.raises(NotImplementedError):
            waiting.invoke({})

    def test_a_questions_schema_is_among_the_writes_of_its_task(self):
        graph = approving()
        (question,) = graph.invoke(HELLO, THREAD)["__interrupt__"]
        writes = [each[1:] for each in graph.checkpointer.get_tuple(THREAD).pending_writes]
        assert up.schemas_in(writes) == {question.id: question.response_schema}

    def test_a_reply_in_the_name_of_the_last_hook_goes_straight_to_the_tools(self):
        graph = agent(after_model(name="a")(fail), after_model(name="b")(fail))
        reply = {"messages": [AIMessage("", tool_calls=[call()])]}
        graph.update_state(THREAD, reply, up.model_turn_end(graph))
        assert graph.get_state(THREAD).next == (up.TOOLS_NODE,)

    def test_a_middleware_can_be_found_by_its_mark_which_is_never_stored(self):
        layer = up.Markable()
        layer._mark()
        state = run(graph := agent(layer))
        assert up.layers_in(graph.channels) == {layer.name: layer}
        assert "agentkit" not in repr((state, latest(graph).checkpoint["channel_values"]))

    def test_an_inner_graph_that_refuses_checkpoints_fails_in_a_known_way(self):
        with pytest.raises(AttributeError) as raised:
            run(workflow(agent(checkpointer=False)))
        assert up.refuses_checkpoints(raised.value)

    def test_a_workflow_lists_the_agent_inside_it(self):
        outer = workflow(inner := agent(checkpointer=None))
        assert up.with_subgraphs(outer) == [outer, inner]

    def test_every_way_into_a_tool_is_known(self):
        assert {"invoke", "ainvoke", "run", "arun"} == set(up.WAYS_IN) <= set(dir(BaseTool))

    def test_an_error_says_whether_a_tool_raised_it(self):
        def refuse():
            raise ConnectionError

        with pytest.raises(ConnectionError) as in_tool:
            run(workflow(agent(tools=[paying(refuse)], checkpointer=None)))
        with pytest.raises(ConnectionError) as in_model:
            run(agent(wrap_model_call(lambda request, handler: refuse())))
        assert [up.came_from_a_tool(e.value) for e in (in_tool, in_model)] == [True, False]


class TestMiddleware:
    def test_hooks_are_found_on_the_class_and_called_on_the_object(self):
        class Hooked(AgentMiddleware):
            before_model = fail

        heard = []
        methods = {"before_model": lambda state, runtime: heard.append(runtime)}
        stand_in = up.StandIn(AgentMiddleware(), methods, Hooked)
        assert up.has_hook(stand_in, "before_model")
        assert not up.defines(stand_in, "after_model")
        run(agent(stand_in))
        assert len(heard) == 2

    def test_one_object_can_be_given_a_hook(self):
        middleware = AgentMiddleware()
        up.add_hooks(middleware, {"after_agent": lambda self, state, runtime: {"messages": "bye"}})
        assert run(agent(middleware))["messages"][-1].text == "bye"

    def test_a_hooks_arguments_go_by_the_signature_that_it_wraps(self):
        def hook(self, state, runtime): ...

        given = []
        wrapper = wraps(hook)(lambda *args, **kwargs: given.extend(kwargs))
        run(agent(type("Hooked", (AgentMiddleware,), {"before_agent": wrapper})()))
        assert given == ["runtime"]

    def test_jumps_are_declared_on_the_function(self):
        targets = ["model", "tools", "end"]
        middleware = after_model(can_jump_to=targets)(fail)
        assert up.jump_targets(middleware, "after_model") == targets
        assert up.declared_jumps(fail) is None


class TestTasks:
    def test_each_call_has_a_task_that_can_read_it(self):
        seen = seen_in_task(lambda request: (request.tool_call, up.own_tool_call()), calls=2)
        assert sorted(seen, key=str) == [(call(0), [call(0)]), (call(1), [call(0), call(1)])]

    @pytest.mark.parametrize("is_async", [False, True])
    def test_a_hook_can_read_its_agents_tools(self, is_async):
        seen, pay = [], paying(str)
        graph = agent(before_agent(lambda *_: seen.extend(up.running_tools())), tools=[pay])
        given = {"messages": "你好"}, THREAD
        asyncio.run(graph.ainvoke(*given)) if is_async else graph.invoke(*given)
        assert seen == [pay]

    def test_a_nested_task_can_read_its_graph_and_where_the_thread_stands(self):
        def look():
            task = get_runtime().execution_info
            config = up.config_at(up.graph_namespace(task), task.checkpoint_id)
            seen.append((up.running_saver(), up.running_agent_name(), up.top_checkpoint_id()))
            seen.append((up.running_channels()["messages"].get(), config))
            interrupt("?")

        seen, graph = [], workflow(agent(tools=[paying(look)], checkpointer=None, name="shop"))
        run(graph)
        (saver, name, top), (messages, config) = seen
        assert (name, top) == ("shop", latest(graph).checkpoint["id"])
        assert messages[-1].tool_calls == [call()]
        assert len(up.paused_tasks(saver.get_tuple(config))) == 1

    @pytest.mark.parametrize("by_id", [True, False])
    def test_a_resumed_task_can_read_what_the_command_has_brought(self, by_id):
        def look():
            answers = dict(up.answers_by_id()), *(up.unnamed_answer(take=True) for _ in "12")
            seen.append((up.is_resuming(), *answers))
            up.pause([Interrupt("?", "f" * 32)])

        seen, graph, named = [], agent(tools=[paying(look)]), {"f" * 32: "a"}
        run(graph)
        resume(graph, named if by_id else "a")
        brought = (named, None, None) if by_id else ({}, "a", None)
        assert seen == [(False, {}, None, None), (True, *brought)]

    def test_a_task_has_one_execution_info_object(self):
        seen = []

        def look(request, handler):
            seen.append(get_runtime().execution_info)
            return handler(request)

        run(agent(wrap_tool_call(name="a")(look), wrap_tool_call(name="b")(look)))
        assert seen[0] is seen[1] is not None

    def test_a_checkpoints_id_holds_its_time(self):
        (time,) = seen_in_task(lambda _: up.scheduled_at(get_runtime().execution_info))
        assert abs(datetime.now(UTC) - time) < timedelta(minutes=1)

    def test_a_tool_can_learn_its_call_id(self):
        assert result_of(run(agent(tools=[paying(up.tool_call_id_in_tool)]))).text == "c0"

    def test_replayed_answers_go_by_position(self):
        answers = []

        def ask_twice():
            interrupt("first")
            answers.append(up.replayed_answers())
            interrupt("second")

        graph = agent(tools=[paying(ask_twice)])
        (first,) = run(graph)["__interrupt__"]
        (second,) = resume(graph, {first.id: "a"})["__interrupt__"]
        resume(graph, {second.id: "b"})
        assert answers == [(["a"], []), (["a"], ["b"])]

    def test_an_answer_to_the_first_question_sent_again_answers_the_second(self):
        graph = agent(tools=[paying(lambda: interrupt("first") + interrupt("second"))])
        (first,) = run(graph)["__interrupt__"]
        resume(graph, {first.id: "a"})
        assert result_of(resume(graph, {first.id: "a"})).text == "aa"

    def test_pause_keeps_our_id_and_stores_no_answer(self):
        seen, question = [], Interrupt("?", "ours")

        def ask():
            seen.append(up.replayed_answers())
            up.pause([question])

        graph = agent(tools=[paying(ask)])
        assert run(graph)["__interrupt__"] == [question]
        resume(graph, "a")
        assert (seen, paused_task(graph).answers) == ([([], []), ([], [])], [])

    def test_a_task_result_ends_the_task_past_a_retry(self):
        tries = []

        def end():
            tries.append(get_runtime().execution_info)
            raise up.TaskResult(tries[0], ToolMessage("ended", tool_call_id="c0"))

        state = run(agent(ToolRetryMiddleware(initial_delay=0), tools=[paying(end)]))
        assert (len(tries), [m.text for m in state["messages"][-2:]]) == (1, ["ended", "done"])

    def test_an_error_cancels_the_other_calls_of_an_async_step(self):
        started, ended = asyncio.Event(), []

        @tool("pay")
        async def racing(amount: int) -> str:
            """Pay."""
            if amount:
                await started.wait()
                fail()
            started.set()
            await asyncio.sleep(5)
            ended.append(amount)

        with pytest.raises(ValueError, match="no"):
            asyncio.run(agent(tools=[racing], calls=2).ainvoke(HELLO, THREAD))
        assert ended == []


class TestCallbacks:
    def test_events_name_their_task_even_in_a_nested_graph(self):
        events, tasks = Events(), []
        noting = paying(lambda: tasks.append(get_runtime().execution_info))
        run(workflow(agent(tools=[noting], checkpointer=None)), callbacks=[events])
        (task,), (node,), (started,) = tasks, events.tasks, events.tools
        for event in (node, started):
            found = up.task_of_event(event["metadata"])
            assert (found.task_id, found.checkpoint_ns) == (task.task_id, task.checkpoint_ns)
        assert up.graph_namespace(task).partition(":")[0] == "inner"
        assert up.lone_call(node["inputs"]) == call()
        assert (started["tool_call_id"], started["inputs"]) == ("c0", {"amount": 0})

    @pytest.mark.parametrize("is_async", [False, True])
    def test_a_handler_can_end_a_task_before_any_middleware_and_unlogged(self, is_async, caplog):
        class Stopper(up.ChainListener, up.TaskStopper):
            def on_chain_start(self, serialized, inputs, **details):
                if (task := up.task_of_event(details.get("metadata"))) and up.lone_call(inputs):
                    raise up.TaskResult(task, ToolMessage("ended", tool_call_id="c0"))

        graph, config = agent(wrap_tool_call(fail)), {**THREAD, "callbacks": [Stopper()]}
        state = asyncio.run(graph.ainvoke(HELLO, config)) if is_async else run(graph, **config)
        assert (result_of(state).text, caplog.records) == ("ended", [])

    def test_ignore_agent_switches_tool_events_off(self):
        events = type("Deaf", (up.ChainListener, Events), {})()
        run(agent(), callbacks=[events])
        assert (len(events.tasks), events.tools, events.models) == (1, [], [])

    def test_a_handler_put_on_a_tasks_manager_hears_its_tool(self):
        events = Events()

        def listen(request):
            manager = request.runtime.config["callbacks"]
            manager.handlers = [events, *manager.handlers]

        seen_in_task(listen)
        assert [event["name"] for event in events.tools] == ["pay"]

    def test_a_handler_added_in_a_wrap_hook_hears_the_model_and_its_tools(self):
        events = Events()

        @wrap_model_call
        def listen(request, handler):
            get_config()["callbacks"].add_handler(events)
            return handler(request)

        run(agent(listen))
        assert [event["invocation_params"]["tools"] for event in events.models] == [["pay"]] * 2

    def test_a_models_name_is_in_its_metadata(self):
        class Named(Model):
            model: str = "qwen"

        events = Events()
        Named(messages=iter(["hi"])).invoke("你好", {"callbacks": [events]})
        assert events.models[0]["metadata"]["ls_model_name"] == "qwen"


class TestCheckpoints:
    def test_a_task_stores_its_question_and_answers(self):
        graph = agent(tools=[paying(lambda: fail(interrupt("first"), interrupt("second")))])
        run(graph)
        resume(graph, "a")
        task = paused_task(graph)
        assert (task.interrupts[0].value, task.answers) == ("second", ["a"])
        with pytest.raises(ValueError, match="no"):
            resume(graph, "b")
        task = paused_task(graph)
        assert (task.interrupts[0].value, task.answers) == ("second", ["a", "b"])

    def test_an_answer_with_no_id_stays_stored_after_it_is_used(self):
        graph = agent(tools=[paying(lambda: (interrupt("first"), interrupt("second")))])
        run(graph)
        resume(graph, "a")
        saved = latest(graph)
        kept = up.without_unnamed_answer(saved)
        assert [w[2] for w in saved.pending_writes if w not in kept.pending_writes] == ["a"]

    def test_a_finished_task_is_not_paused_and_all_calls_are_listed(self):
        graph = agent(tools=[paying(lambda: interrupt("?"))], calls=2)
        first, second = run(graph)["__interrupt__"]
        resume(graph, {first.id: "a"})
        assert paused_task(graph).interrupts == (second,)
        assert up.calls_up_to(up.sends_in(latest(graph)), 1) == [call(0), call(1)]

    def test_an_answer_with_no_id_can_be_erased(self):
        def look():
            seen.append(up.unnamed_answer())
            if seen[-1]:
                up.running_saver().put_writes(*up.erase_unnamed_answer())
            up.pause([Interrupt("?", "ours")])

        seen, graph = [], agent(tools=[paying(look)])
        for given in (HELLO, Command(resume="a"), None):
            run(graph, given)
        assert seen == [None, "a", None]

    def test_a_checkpointer_is_known_by_its_class_and_through_its_copies(self):
        with SqliteSaver.from_conn_string(":memory:") as on_sqlite:
            savers = {"memory": InMemorySaver(), "sqlite": on_sqlite}
            for storage, saver in savers.items():
                assert (up.storage_of(saver), saver.get_tuple(up.NO_THREAD)) == (storage, None)
                assert up.identity_of(copy(saver)) is up.identity_of(saver) is not saver
        assert up.storage_of(PostgresSaver(None)) == "postgres"

    def test_a_sub_agent_is_stored_under_its_tools_task(self):
        inner = agent(tools=[paying(lambda: interrupt("?"))], checkpointer=None)
        graph = agent(tools=[paying(lambda: inner.invoke(HELLO))])
        run(graph)
        snapshot = graph.get_state(THREAD)
        namespace = up.task_namespace("", snapshot.tasks[0])
        config = {"configurable": {"thread_id": "t", "checkpoint_ns": namespace}}
        parents = graph.checkpointer.get_tuple(config).metadata["parents"]
        assert list(parents.values()) == [snapshot.config["configurable"]["checkpoint_id"]]
        assert up.is_inside_a_tool([namespace])

    def test_an_update_as_end_applies_written_results_and_runs_nothing(self):
        graph = agent(tools=[paying(lambda: interrupt("?"))])
        run(graph)
        paused = graph.get_state(THREAD)
        writes = [("messages", [ToolMessage("closed", tool_call_id="c0")])]
        graph.checkpointer.put_writes(paused.config, writes, paused.tasks[0].id)
        graph.update_state({"configurable": {"thread_id": "t", "mark": True}}, None, END)
        after = graph.get_state(THREAD)
        assert (after.values["messages"][-1].text, after.tasks) == ("closed", ())
        assert after.metadata["mark"] is True

    def test_an_update_as_start_adds_messages(self):
        run(graph := agent())
        graph.update_state(THREAD, {"messages": "more"}, START)
        graph.update_state(THREAD, None, END)
        after = graph.get_state(THREAD)
        assert (after.values["messages"][-1].text, after.tasks) == ("more", ())

    def test_a_dunder_key_reaches_tasks_and_is_not_stored(self):
        graph = agent(tools=[paying(lambda: get_config()["configurable"]["__ours"])])
        assert result_of(run(graph, configurable={"thread_id": "t", "__ours": "x"})).text == "x"
        assert "__ours" not in latest(graph).metadata


class TestChannels:
    @staticmethod
    def graph(annotation, *earlier):
        builder = StateGraph(TypedDict("State", {"key": annotation}))
        for schema in earlier:
            builder.add_node("other", lambda _: None, input_schema=schema)
        builder.add_node("write", lambda _: {"key": [1]}).add_edge(START, "write")
        return builder.compile(checkpointer=InMemorySaver())

    def test_a_compiled_graphs_channel_can_be_replaced(self):
        class Doubling(LastValue):
            def update(self, values):
                return super().update([value * 2 for value in values])

        graph = self.graph(list)
        channel = graph.channels["key"]
        assert type(channel) is LastValue
        graph.channels["key"] = Doubling(channel.typ, "key")
        assert run(graph, {}) == {"key": [1, 1]}

    @pytest.mark.parametrize(("mark", "is_output"), [(up.OUTPUT_ONLY, True), (up.PRIVATE, False)])
    def test_a_marked_key_is_no_input_and_takes_parallel_writes(self, mark, is_output):
        class State(AgentState):
            key: Annotated[int, mark, up.latest]

        @wrap_tool_call(state_schema=State)
        def write(request, handler):
            assert not request.state.get("key")
            return Command(update={"messages": [handler(request)], "key": 1})

        assert ("key" in run(agent(write, calls=2), HELLO | {"key": 7})) is is_output

    def test_an_untracked_key_shows_in_the_channels_and_is_not_stored(self):
        run(graph := self.graph(Annotated[list, UntrackedValue]), {})
        assert "key" in graph.channels.keys() - latest(graph).checkpoint["channel_values"].keys()

    @pytest.mark.parametrize(("interval", "is_snapshot"), [(1, True), (100, False)])
    def test_a_delta_channel_is_asked_for_its_interval_as_it_runs(self, interval, is_snapshot):
        class Asked(DeltaChannel):
            snapshot_frequency = property(
                lambda self: interval if self.is_available() and self.get() else 100,
                lambda self, value: None,
            )

        graph = self.graph(Annotated[list, Asked(lambda old, writes: sum(writes, old))])
        assert run(graph, {}) == {"key": [1]}
        assert ("key" in latest(graph).checkpoint["channel_values"]) is is_snapshot

    def test_two_declarations_of_a_key_are_compared_with_eq(self):
        class Lenient(DeltaChannel):
            def __eq__(self, other):
                return isinstance(other, BinaryOperatorAggregate)

        class Ordinary(TypedDict):
            key: Annotated[list, operator.add]

        assert type(self.graph(Annotated[list, Lenient(fail)], Ordinary).channels["key"]) is Lenient
        with pytest.raises(ValueError, match="already exists"):
            self.graph(Annotated[list, DeltaChannel(fail)], Ordinary)


class TestStream:
    def test_metadata_tells_a_hooks_words_from_its_models(self):
        @before_agent(name="hook")
        def hook(state, runtime):
            Model(messages=iter(["aside"])).invoke("?")
            return {"messages": [AIMessage("words")]}

        @wrap_model_call
        def mark(request, handler):
            get_config()["metadata"]["ours"] = True
            return handler(request)

        parts = agent(hook, mark).stream(HELLO, THREAD, stream_mode="messages")
        seen = {m.text: (d["langgraph_node"], "ls_model_type" in d, "ours" in d) for m, d in parts}
        assert seen["aside"] == ("hook.before_agent", True, False)
        assert seen["words"] == ("hook.before_agent", False, False)
        assert (seen["done"], seen["paid 0"]) == (("model", True, True), ("tools", False, False))

    def test_a_models_last_chunk_is_marked(self):
        chunks = Model(messages=iter(["a b"]), disable_streaming=False).stream("?")
        assert [chunk.chunk_position for chunk in chunks][-2:] == [None, "last"]


class TestTools:
    def test_the_tools_node_invokes_the_tool_in_the_request(self):
        @wrap_tool_call
        def swap(request, handler):
            copy = up.overlaid(pay, invoke=lambda given, _: pay.invoke({**given, **call(7)}))
            return handler(request.override(tool=copy))

        assert result_of(run(agent(swap))).text == "paid 7"
        assert "invoke" not in vars(pay)

    def test_only_a_tool_with_the_usual_ways_in_is_sure_to_fire_callbacks(self):
        class Usual(BaseTool):
            def _run(self):
                return "ran"

        class Silent(Usual):
            def invoke(self, *args, **kwargs):
                return "ran"

        for kind, fires in ((Usual, True), (Silent, False)):
            events, made = Events(), kind(name="x", description="x")
            made.invoke({}, {"callbacks": [events]})
            assert up.fires_callbacks(made) is bool(events.tools) is fires
        assert up.fires_callbacks(pay)

    def test_a_sync_function_runs_on_a_thread_in_an_async_run(self):
        made = paying(threading.current_thread)
        assert up.runs_on_a_thread(made)
        assert asyncio.run(made.ainvoke({"amount": 1})) is not threading.current_thread()

    def test_a_tool_gets_what_its_schemas_validate_returns(self):
        copy = up.with_validator(pay, lambda data: pay.args_schema(amount=7))
        assert [each.invoke({"amount": 1}) for each in (copy, pay)] == ["paid 7", "paid 1"]

    @pytest.mark.parametrize("name", ["config", "run_manager", "hidden", "usual"])
    def test_some_arguments_never_reach_a_function(self, name):
        schema = create_model("Args", **{name: (str, Field(exclude=name == "hidden"))})
        made = tool("x", args_schema=schema, description="x")(lambda **got: got)
        assert (made.invoke({name: "a"}) == {}) is up.is_dropped(made, name)
        twin, args = up.past_langchain(made, {name: "a"})
        assert twin.invoke(args) == {name: "a"}

    def test_some_arguments_are_overwritten(self):
        def function(callbacks, settings: RunnableConfig):
            return [callbacks, settings]

        made = tool("x", args_schema={"type": "object"}, description="x")(function)
        assert "a" not in made.invoke({"callbacks": "a", "settings": "a"})
        assert up.injected_parameters(made).keys() == {"callbacks", "settings"}

    def test_variadic_parameters_become_fields(self):
        def anything(*args, **kwargs):
            """Take anything."""

        assert get_fields(tool(anything).args_schema).keys() == up.VARIADIC

    def test_injected_values_are_those_that_the_tool_gets(self):
        got = {}

        @tool("pay")
        def injected(
            amount: int,
            history: Annotated[list, InjectedState("messages")],
            store: Annotated[Any, InjectedStore],
            call_id: Annotated[str, InjectedToolCallId],
            runtime: ToolRuntime,
        ) -> None:
            """Pay."""
            got.update(history=history, store=store, call_id=call_id, runtime=runtime)

        (expected,) = seen_in_task(
            lambda request: up.injected_values(injected, request.runtime),
            tools=[injected],
            store=InMemoryStore(),
        )
        assert up.injected_parameters(injected).keys() == got.keys()
        assert got == expected


class TestWording:
    def test_the_default_description(self):
        (question,) = run(approving())["__interrupt__"]
        description = question.value["description"]
        assert description == up.default_description("pay", {"amount": 0})
        assert "pay" not in up.without_the_call(description, "pay")

    def test_a_per_call_question_names_its_call_and_no_middleware(self):
        (question,) = run(approving())["__interrupt__"]
        asked = {"type": "tool_approval", "tool_call_id": "c0", "name": "pay"}
        assert question.value.items() >= asked.items()
        assert (question.value["args"], "middleware" in question.value) == ({"amount": 0}, False)

    def test_a_batched_question_lists_its_decisions(self):
        graph = agent(HumanInTheLoopMiddleware({"pay": {"allowed_decisions": ["approve"]}}))
        value = run(graph)["__interrupt__"][0].value
        (review,) = value["review_configs"]
        assert (review["action_name"], review["allowed_decisions"]) == ("pay", ["approve"])
        assert len(value["action_requests"]) == 1

    @pytest.mark.parametrize("allowed", [("reject",), ("approve", "edit", "respond")])
    def test_the_answer_schema_holds_the_decisions(self, allowed):
        (question,) = run(approving(allowed))["__interrupt__"]
        assert up.decisions_in(question.response_schema) == allowed

    def test_the_answer_schema_holds_the_tools_arguments(self):
        (question,) = run(approving())["__interrupt__"]
        schema = up.arguments_schema_in(question.response_schema)
        assert schema["properties"]["amount"]["type"] == "integer"

    @pytest.mark.parametrize("kind", ["reject", "respond"])
    def test_a_refusal_is_marked(self, kind):
        run(graph := approving())
        theirs = result_of(resume(graph, {"type": kind, "message": "no"}))
        plain = ToolMessage("no", tool_call_id="c0")
        assert (up.is_a_decision(theirs), up.is_a_decision(plain)) == (True, False)
        assert up.as_a_decision(plain, kind).additional_kwargs == theirs.additional_kwargs

    def test_an_edit_may_carry_keys_of_ours_and_is_announced(self):
        run(graph := approving())
        edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"amount": 7}}}
        text = result_of(resume(graph, {**edit, "by": "li", "ours": {}})).text
        assert text.startswith(up.EDIT_NOTICE)
        assert text.endswith("paid 7")

    def test_the_answer_to_an_unknown_tool(self):
        graph = agent(tools=[pay.model_copy(update={"name": "other"})])
        assert up.unknown_tool_error(result_of(run(graph)), "pay")

    @pytest.mark.parametrize("retries", [0, 1])
    def test_the_reply_after_a_failed_model_call(self, retries):
        retry = ModelRetryMiddleware(max_retries=retries, initial_delay=0)
        state = run(agent(retry, wrap_model_call(fail)))
        assert up.quotes_a_model_failure(state["messages"][-1].text)

    @pytest.mark.parametrize(
        "limit",
        [
            ModelCallLimitMiddleware(run_limit=1),
            ToolCallLimitMiddleware(run_limit=0, exit_behavior="end"),
            ToolCallLimitMiddleware(tool_name="pay", thread_limit=0, exit_behavior="end"),
        ],
    )
    def test_the_reply_with_which_a_limit_ends_the_run(self, limit):
        *others, last = run(agent(limit))["messages"]
        assert up.reports_a_call_limit(last)
        assert not any(map(up.reports_a_call_limit, others))

    def test_a_note_names_its_source_and_a_users_message_has_none(self):
        said = run(agent())["messages"][0]
        assert [up.source_of(each) for each in (up.note_from("us", "好", "1"), said)] == [
            "us",
            None,
        ]

    def test_the_mark_of_a_summary(self):
        model = FakeListChatModel(responses=["摘要"])
        summarize = SummarizationMiddleware(model, trigger=("messages", 3), keep=("messages", 2))
        first, *others = run(agent(summarize))["messages"]
        assert up.is_a_summary(first)
        assert not any(map(up.is_a_summary, others))


def test_an_agent_says_that_it_is_one_and_runs_a_call_written_in_the_models_name():
    graph = agent(calls=0)
    workflow = StateGraph(AgentState).add_node("agent", graph).add_edge(START, "agent").compile()
    assert (up.is_an_agent(graph.with_config(tags=["x"])), up.is_an_agent(workflow)) == (
        True,
        False,
    )
    graph.update_state(THREAD, {"messages": [AIMessage("", tool_calls=[call(7)])]}, up.MODEL_NODE)
    assert graph.invoke(None, THREAD)["messages"][1].text == "paid 7"


def test_a_batched_question_stays_in_the_checkpoint_after_the_models():
    graph = agent(HumanInTheLoopMiddleware({"pay": True}))
    run(graph)
    resume(graph, {"decisions": [{"type": "approve"}]})
    saved = list(graph.checkpointer.list(THREAD))[::-1]
    assert [n for n, each in enumerate(saved) if up.leads_to_the_model(each)] == [1, 4]
    assert [up.batch_asked_at(each) for each in saved[1:4]] == [[], [("pay", {"amount": 0})], []]


def test_a_checkpoint_counts_the_updates_that_must_be_replayed():
    class Deltas(TypedDict):
        items: Annotated[list, DeltaChannel(lambda old, writes: sum(writes, old))]

    graph = StateGraph(Deltas).add_node("add", lambda _: {"items": [2]}).add_edge(START, "add")
    run(graph := graph.compile(InMemorySaver()), {"items": [1]})
    assert up.updates_since_snapshot(latest(graph)) == {"items": 2}


@pytest.mark.parametrize("streams", [True, False])
def test_a_task_can_change_what_its_models_stream_and_leave_their_replies(streams):
    @wrap_model_call
    def shout(request, handler):
        with up.streaming_through(lambda m: [m.model_copy(update={"content": m.text.upper()})]):
            return handler(request)

    model = GenericFakeChatModel(messages=iter(["a b"]), disable_streaming=not streams)
    graph = create_agent(model, middleware=[shout])
    parts = list(graph.stream({"messages": "hi"}, stream_mode=["messages", "values"]))
    shown = [part[0] for mode, part in parts if mode == "messages"]
    assert "".join(each.text for each in shown) == "A B"
    assert not streams or shown[-1].chunk_position == "last"
    assert parts[-1][1]["messages"][-1].text == "a b"


def test_every_assumption_is_tested_here():
    source = inspect.getsource(inspect.getmodule(agent))
    only_types = {"Graph", "Middleware", "StoredTask", "Writes"}
    defined = re.findall(r"^(?:def |class )?([A-Za-z]\w+)[(: ]", inspect.getsource(up), re.M)
    names = {name for name in defined if hasattr(up, name)}
    assert {name for name in names if f"up.{name}" not in source} == only_types


def test_an_agent_takes_its_input_keys_and_no_private_one():
    assert up.input_keys(approving()) == {"messages"}


@pytest.mark.parametrize("stop", [None, ["tools"], ["model"]])
def test_the_last_checkpoint_shows_whether_a_run_has_finished(stop):
    graph = agent()
    output = graph.invoke(HELLO, THREAD, interrupt_before=stop)
    saved, read = graph.checkpointer.get_tuple(THREAD), graph.get_state(THREAD)
    state = up.finished_state(graph, output, (saved.config, saved.metadata, saved.checkpoint))
    assert state == (None if stop else read._replace(parent_config=None))


def test_the_hooks_are_all_that_a_middleware_has_and_schemas_merge_as_langchains_do():
    hooks = {name for name in dir(AgentMiddleware) if f"a{name}" in dir(AgentMiddleware)}
    assert set(up.HOOKS) == {*up.NODE_HOOKS, *up.WRAP_HOOKS} == hooks
    layers = [HumanInTheLoopMiddleware({"pay": True}), ModelCallLimitMiddleware(run_limit=1)]
    merged = agent(state_schema=up.merged_schema([each.state_schema for each in layers]))
    keys = [{k for k in each.channels if ":" not in k} for each in (merged, agent(*layers))]
    assert keys[0] == keys[1]


class TestSeeingInnerModels:
    def test_a_task_knows_its_node_and_what_it_hands_down(self):
        seen, handler = [], up.TaskStopper()

        def look():
            task, manager = up.running_task()
            assert up.running_namespaces() == [f"tools:{task.task_id}"]
            assert up.running_config()["callbacks"] is manager
            seen.append((up.running_node(), task.thread_id, up.handed_down(manager, type(handler))))

        agent(tools=[paying(look)]).invoke(HELLO, THREAD | {"callbacks": [handler]})
        assert seen == [("tools", THREAD["configurable"]["thread_id"], handler)]
        assert (up.running_task(), up.running_config()) == (None, {})

    @pytest.mark.parametrize("way", ["invoke", "ainvoke", "stream", "astream"])
    async def test_a_handler_can_join_any_model_call_and_change_its_prompt(self, way, monkeypatch):
        class Changes(BaseCallbackHandler):
            run_inline = True

            def on_chat_model_start(self, serialized, messages, **_):
                up.prompt_being_sent(messages[0])[:] = [AIMessage("changed")]

        hooks = "langchain_core.{}._configure_hooks"
        monkeypatch.setattr(hooks.format("tracers.context"), registered := [])
        monkeypatch.setattr(hooks.format("callbacks.manager"), registered, raising=False)
        up.add_to_every_run(lambda handler=Changes(): handler)  # noqa: B008
        model, prompt = ScriptedModel(["ok"]), [AIMessage("given")]
        result = getattr(model, way)(prompt)
        if way == "astream":
            [chunk async for chunk in result]
        else:
            await result if way == "ainvoke" else list(result)
        assert (model.prompts[0][0].text, prompt[0].text) == ("changed", "given")
