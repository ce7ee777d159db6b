"""What is assumed of LangChain and LangGraph though their docs do not promise it.

Each assumption has a test in tests/test_upstream.py, so that no upgrade breaks one in silence.
"""

import logging
import re
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache, partial
from inspect import signature
from itertools import count
from traceback import walk_stack
from types import SimpleNamespace, new_class
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, NotRequired, Self, TypeAlias, TypeVar

from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware
from langchain.agents.middleware.types import OmitFromSchema
from langchain.tools import InjectedState, InjectedStore, ToolRuntime
from langchain_core import messages as lc
from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.messages import BaseMessage, HumanMessage, ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId, StructuredTool, Tool
from langchain_core.tools.base import ToolException, get_all_basemodel_annotations
from langchain_core.tracers.context import register_configure_hook
from langgraph.channels import UntrackedValue
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.base.id import UUID
from langgraph.checkpoint.memory import InMemorySaver, PersistentDict
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME
from langgraph.config import get_config
from langgraph.constants import CONFIG_KEY_CHECKPOINTER, TASKS
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.pregel import Pregel
from langgraph.runtime import ExecutionInfo
from langgraph.types import Command, Interrupt, PregelTask, StateSnapshot
from typing_extensions import TypedDict

from agentkit._text import LANGUAGES, say

# How `create_agent` names and wires the nodes of its graph.


Graph: TypeAlias = Pregel[Any, Any, Any, Any]

MODEL_NODE = "model"
TOOLS_NODE = "tools"
# Declared by LangChain's HumanInTheLoopMiddleware, so it shows that an agent has one.
LANGCHAIN_APPROVAL_KEY = "hitl_edited_tool_calls"
_HOOK_NODES = (".before_agent", ".before_model", ".after_model", ".after_agent")


def tool_node(graph: object) -> object | None:
    """The same object in every copy of the graph."""
    node = graph.nodes.get(TOOLS_NODE) if isinstance(graph, Pregel) else None
    return node.bound if node else None


def backend_tools(graph: object) -> Mapping[str, BaseTool]:
    return getattr(tool_node(graph), "tools_by_name", {})


def with_subgraphs(graph: Graph) -> list[Any]:
    return [graph, *(inner for _, inner in graph.get_subgraphs(recurse=True))]


def is_an_agent(graph: Graph) -> bool:
    """Whether `create_agent` made it, so that a reply in the model's name reaches its tools."""
    metadata = (graph.config or {}).get("metadata", {})
    return metadata.get("ls_integration") == "langchain_create_agent"


def input_keys(graph: Any) -> set[str]:
    return set(graph.builder.schemas[graph.builder.input_schema])


def is_hook_node(name: str) -> bool:
    return name.endswith(_HOOK_NODES)


def comes_before_tools(name: str) -> bool:
    return name == MODEL_NODE or name.endswith(".after_model")


def is_inside_a_tool(namespaces: Iterable[str]) -> bool:
    return any(outer.partition(":")[0] == TOOLS_NODE for outer in namespaces)


def model_turn_start(channels: Iterable[str]) -> str:
    """Where to send a call that would end the run, so that the model replies."""
    nodes = [name.removeprefix("branch:to:") for name in channels]
    return next((name for name in nodes if name.endswith(".before_model")), MODEL_NODE)


def model_turn_end(graph: Graph) -> str:
    """The last node before the tools. `after_model` hooks run from the last listed to the first."""
    return next((name for name in graph.nodes if name.endswith(".after_model")), MODEL_NODE)


OUTPUT_ONLY = OmitFromSchema(output=False)
PRIVATE = OmitFromSchema()


def latest(_: Any, new: Any) -> Any:
    """A reducer under which parallel writes are no error."""
    return new


class _Mark(UntrackedValue[bool]):
    """It is never written, so every run can share the one object."""

    layer: Any = None

    def copy(self) -> Self:
        return self

    def from_checkpoint(self, checkpoint: Any) -> Self:
        return self


class Markable(AgentMiddleware[Any, Any, Any]):
    """Once marked, it can be found among its graph's channels, by a key that is never written."""

    _finders: tuple[Callable[[], BaseCallbackHandler | None], ...] | None = None

    def _mark(self, *finders: Callable[[], BaseCallbackHandler | None]) -> None:
        """`finders` are added to every run, to look for it."""
        self._finders = finders

    if not TYPE_CHECKING:  # or mypy would allow any attribute

        def __getattribute__(self, name: str) -> Any:
            """Added as the schema is read, so that no subclass, copy or pickle can lose it."""
            value = object.__getattribute__(self, name)
            return _marked(self, value) if name == "state_schema" else value


def _marked(layer: Markable, schema: type) -> type:
    if layer._finders is None:
        return schema
    for find in layer._finders:
        add_to_every_run(find)
    channel = _Mark(bool)
    channel.layer = layer
    keys = {f"agentkit[{id(layer)}]": NotRequired[Annotated[bool, PRIVATE, channel]]}
    return new_class(schema.__name__, (schema, TypedDict("Marked", keys)))  # type: ignore[operator]


def merged_schema(schemas: Sequence[type]) -> type:
    """As `create_agent` merges them: a key's last declaration wins."""
    hints = (typing.get_type_hints(each, include_extras=True) for each in schemas)
    return TypedDict("Merged", {key: hint for each in hints for key, hint in each.items()})  # type: ignore


def layers_in(channels: Mapping[str, Any]) -> dict[str, Any]:
    """The middleware that have marked a graph, by name."""
    return {each.layer.name: each.layer for each in channels.values() if type(each) is _Mark}


def came_from_a_tool(error: BaseException) -> bool:
    """LangGraph notes on an error each task that it passes through, the innermost first."""
    notes = (note for note in getattr(error, "__notes__", ()) if note.startswith("During task"))
    return next(notes, "").startswith(f"During task with name '{TOOLS_NODE}'")


def refuses_checkpoints(error: AttributeError) -> bool:
    """How a nested graph with `checkpointer=False` fails under `durability="sync"`."""
    return error.name == "_put_checkpoint_fut"


# LangChain looks for a middleware's hooks on its `__class__`, and calls them on the object.


Middleware: TypeAlias = AgentMiddleware[Any, Any, Any]


NODE_HOOKS = ("before_agent", "before_model", "after_model", "after_agent")
WRAP_HOOKS = ("wrap_model_call", "wrap_tool_call")
HOOKS = (*NODE_HOOKS, *WRAP_HOOKS)


def defines(middleware: Middleware, method: str) -> bool:
    return getattr(middleware.__class__, method) is not getattr(AgentMiddleware, method)


def has_hook(middleware: Middleware, hook: str) -> bool:
    return defines(middleware, hook) or defines(middleware, f"a{hook}")


def declared_jumps(function: object) -> list[Any] | None:
    return getattr(function, "__can_jump_to__", None)


def jump_targets(middleware: Middleware, hook: str) -> Collection[str]:
    forms = (getattr(middleware.__class__, method) for method in (hook, f"a{hook}"))
    return next(filter(None, map(declared_jumps, forms)), ())


def add_hooks(middleware: Middleware, hooks: Mapping[str, Any]) -> None:
    """Give one object hooks that the rest of its class lacks."""
    kind = type(middleware)
    middleware.__class__ = type(kind.__name__, (kind,), dict(hooks))


class StandIn:
    """Passes for a middleware in every way, but for the methods that it is given."""

    def __init__(self, middleware: Middleware, methods: dict[str, Any], shown_class: type) -> None:
        vars(self).update(methods, _stand_in=(middleware, shown_class))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return typing.cast("type", self._stand_in[1])

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_stand_in"][0], name)


# How LangChain fills in a tool's arguments, checks them and reports the run.


T = TypeVar("T")
_Stopper = TypeVar("_Stopper", bound="TaskStopper")

# The fields that stand for a function's *args and **kwargs.
VARIADIC = frozenset({"args", "kwargs"})
# The methods by which a tool is started.
WAYS_IN = ("invoke", "ainvoke", "run", "arun")


def overlaid(original: T, **methods: Any) -> T:
    """A copy with some methods replaced. It keeps its class, so `isinstance` still holds."""
    twin = copy(original)
    vars(twin).update(methods)
    return twin


def fires_callbacks(tool: BaseTool) -> bool:
    """Whether `on_tool_start` is sure to come before the tool's own code."""
    stock = [getattr(kind, way) for kind in (BaseTool, StructuredTool, Tool) for way in WAYS_IN]
    return all(getattr(getattr(tool, way), "__func__", None) in stock for way in WAYS_IN)


def runs_on_a_thread(tool: BaseTool) -> bool:
    return type(tool) in (StructuredTool, Tool) and getattr(tool, "coroutine", None) is None


def is_async_only(tool: BaseTool) -> bool:
    return isinstance(tool, StructuredTool | Tool) and tool.func is None


def showing_handled_errors(tool: BaseTool, show: Callable[[Exception], object]) -> BaseTool:
    """A tool with `handle_tool_error`, as MCP's have, shows nobody the error behind its result."""
    handler = tool.handle_tool_error

    def handle(error: ToolException) -> Any:
        show(error)
        return handler(error) if callable(handler) else str(error if handler is True else handler)

    return overlaid(tool, handle_tool_error=handle) if handler else tool


def with_validator(tool: BaseTool, validate: Callable[[dict[str, Any]], Any]) -> BaseTool:
    """A copy of a tool with a Pydantic schema that lets `validate` read its input."""
    schema: Any = tool.args_schema
    read = staticmethod(validate)
    members = {"model_validate": read, "parse_obj": read, "__module__": __name__}
    return tool.model_copy(update={"args_schema": type(schema.__name__, (schema,), members)})


def past_langchain(tool: BaseTool, values: dict[str, Any]) -> tuple[BaseTool, dict[str, Any]]:
    """A tool and its input, such that its code also gets the values that LangChain would drop."""
    if dropped := {name: value for name, value in values.items() if is_dropped(tool, name)}:
        ways = ("func", "coroutine") if isinstance(tool, StructuredTool) else ("_run", "_arun")
        code = {way: partial(each, **dropped) for way in ways if (each := getattr(tool, way))}
        tool = overlaid(tool, **code)
    return tool, {name: value for name, value in values.items() if name != "self"}


def is_dropped(tool: BaseTool, name: str) -> bool:
    """LangChain passes on what the schema's `model_dump` names, less what `_run` takes itself."""
    if name == "self" or (name in ("config", "run_manager") and isinstance(tool, StructuredTool)):
        return True
    if (fields := getattr(schema := tool.args_schema, "model_fields", None)) is None:
        return False
    by_alias = getattr(schema, "model_config", {}).get("serialize_by_alias")
    return name not in fields or bool(fields[name].exclude or by_alias)


def injected_parameters(tool: BaseTool) -> Mapping[str, Any]:
    """The parameters that no model fills in, each with what marks it."""
    schema = tool.args_schema if isinstance(tool.args_schema, type) else None
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None)
    try:
        return _injected(schema, function or type(tool)._run, not function)
    except TypeError:  # a callable object need not be hashable
        return _injected(schema, None, False)


@lru_cache(maxsize=1024)
def _injected(schema: Any, function: Any, is_method: bool) -> Mapping[str, Any]:
    hints: dict[str, Any] = {}
    with suppress(NameError, TypeError):
        hints |= typing.get_type_hints(function, include_extras=True)
    # LangChain overwrites these with objects of its own, whatever the schema says.
    own = [name for name, hint in hints.items() if hint is RunnableConfig]
    with suppress(TypeError, ValueError):
        takes = signature(function).parameters
        own += takes.keys() & {"run_manager" if is_method else "callbacks"}
    hints |= get_all_basemodel_annotations(schema) if schema else {}
    hints |= dict.fromkeys(own, InjectedToolArg)
    marks = {name: ToolRuntime if name == "runtime" else _mark(h) for name, h in hints.items()}
    return {name: mark for name, mark in marks.items() if mark}


def _mark(hint: Any) -> Any:
    for part in (typing.get_origin(hint) or hint, *typing.get_args(hint)):
        kind = typing.get_origin(part) or (part if isinstance(part, type) else type(part))
        if isinstance(kind, type) and issubclass(kind, ToolRuntime):
            return ToolRuntime
        if isinstance(kind, type) and issubclass(kind, InjectedToolArg):
            return part
    return None


def injected_values(tool: BaseTool, runtime: ToolRuntime[Any, Any]) -> dict[str, Any]:
    """What LangGraph will add to the arguments, for validators that read it."""
    values: dict[str, Any] = {}
    for name, mark in injected_parameters(tool).items():
        kind = mark if isinstance(mark, type) else type(mark)
        if issubclass(kind, InjectedState):
            key = getattr(mark, "field", None)
            values[name] = runtime.state.get(key) if key else runtime.state
        else:
            known: Any = {InjectedStore: runtime.store, InjectedToolCallId: runtime.tool_call_id}
            values[name] = runtime if kind is ToolRuntime else known.get(kind)
    return values


# What a running LangGraph task can learn of itself, and how it is ended from a callback.


_UUID_EPOCH = datetime(1582, 10, 15, tzinfo=UTC)


def scheduled_at(task: ExecutionInfo) -> datetime:
    """The same on every replay: a checkpoint's id is a UUIDv6, which holds its time."""
    return _UUID_EPOCH + timedelta(microseconds=UUID(task.checkpoint_id).time // 10)


def pause(questions: Sequence[Interrupt]) -> NoReturn:
    """Pause the task as `interrupt()` does, but take none of its stored answers."""
    raise GraphInterrupt(questions)


def replayed_answers() -> tuple[list[Any], list[Any]]:
    """The task's stored answers: those that `interrupt()` has returned, and those still to come."""
    conf = get_config()["configurable"]
    pad, writes = conf["__pregel_scratchpad"], conf["__pregel_send"].__self__
    used = max((len(value) for channel, value in writes if channel == RESUME), default=0)
    return pad.resume[:used], pad.resume[used:]


def answers_by_id() -> Mapping[str, Any]:
    """What `Command(resume={id: answer})` has brought to this run."""
    return get_config()["configurable"].get("__pregel_resume_map") or {}


def unnamed_answer(*, take: bool = False) -> Any:
    """What `Command(resume=answer)` has brought. Only one task can take it."""
    return get_config()["configurable"]["__pregel_scratchpad"].get_null_resume(take)


def erase_unnamed_answer() -> tuple[Any, "Writes", str]:
    """The arguments of `put_writes`. Or it stays stored, and answers the next question too."""
    return config_at("", top_checkpoint_id()), [(RESUME, None)], _NO_TASK


def config_at(namespace: str, checkpoint_id: str | None) -> Any:
    """Names a checkpoint of the running thread."""
    place = {"checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
    return {"configurable": {"thread_id": get_config()["configurable"]["thread_id"], **place}}


def is_resuming() -> bool:
    """Whether this is the first step of a run that goes on from a stored checkpoint."""
    return bool(get_config()["configurable"].get("__pregel_resuming"))


def top_checkpoint_id() -> str | None:
    """`None` in a callback that runs before its task."""
    return running_config().get("configurable", {}).get("checkpoint_map", {}).get("")  # type: ignore[no-any-return]


def running_config() -> Any:
    """Empty in a hook that is called by hand."""
    return var_child_runnable_config.get() or {}


def running_task() -> tuple[ExecutionInfo, BaseCallbackManager] | None:
    """With the callback manager that what starts now will inherit from."""
    config = running_config()
    task = getattr(config.get("configurable", {}).get("__pregel_runtime"), "execution_info", None)
    manager = config.get("callbacks")
    return (task, manager) if task and isinstance(manager, BaseCallbackManager) else None


def running_namespaces() -> list[str]:
    """Those of the tasks around the running one, the outermost first, and then its own."""
    return str(get_config()["configurable"].get("checkpoint_ns", "")).split("|")


def running_node() -> str:
    return str(get_config()["metadata"]["langgraph_node"])


def running_saver() -> Any:
    return get_config()["configurable"].get(CONFIG_KEY_CHECKPOINTER)


def running_agent_name() -> str | None:
    """An agent with no name has that of the one around it."""
    return typing.cast("str | None", running_config().get("metadata", {}).get("lc_agent_name"))


def running_channels() -> Mapping[str, Any]:
    return typing.cast("Mapping[str, Any]", get_config()["configurable"]["__pregel_read"].args[1])


def running_tools() -> list[BaseTool]:
    """Those of the agent whose task is running."""
    loop = get_config()["configurable"]["__pregel_call"].keywords["schedule_task"].__self__
    node = getattr(loop.nodes.get(TOOLS_NODE), "bound", None)
    return list(getattr(node, "tools_by_name", {}).values())


def own_tool_call() -> list[ToolCall]:
    """The calls of this step up to the running task's, if it has one. An agent's tasks do."""
    match get_config().get("metadata", {}).get("langgraph_path"):
        case ["__pregel_push", int(index), *_]:
            return calls_up_to(running_channels()[TASKS].get(), index)
    return []


def calls_up_to(sends: Sequence[Any], index: int) -> list[ToolCall]:
    calls = [lone_call(send.arg) for send in sends[: index + 1]]
    return list(filter(None, calls)) if calls and calls[-1] else []


def tool_call_id_in_tool() -> str | None:
    return get_config().get("metadata", {}).get("lc_tool_call_id")


def lone_call(task_input: Any) -> ToolCall | None:
    match task_input:
        case [{"type": "tool_call"}]:
            return typing.cast("ToolCall", task_input[0])
    return None


def task_of_event(metadata: Mapping[str, Any] | None) -> ExecutionInfo | None:
    """The task of the tools node that a callback event comes from."""
    if not metadata or metadata.get("langgraph_node") != TOOLS_NODE:
        return None
    namespace = metadata["langgraph_checkpoint_ns"]
    return ExecutionInfo("", namespace, namespace.rpartition(":")[2], metadata.get("thread_id"))


def graph_namespace(task: ExecutionInfo) -> str:
    return task.checkpoint_ns.rpartition("|")[0]


class TaskResult(ParentCommand):
    """Ends a task of the tools node with a result, from anywhere inside it. Retries let it by."""

    def __init__(self, task: ExecutionInfo, result: Any) -> None:
        command = result if isinstance(result, Command) else Command(update={"messages": result})
        super().__init__(replace(command, graph=command.graph or task.checkpoint_ns))
        self.task, self.result = task, result


class TaskStopper(BaseCallbackHandler):
    """LangChain logs all that a callback raises, which here is no fault and holds users' data."""

    raise_error = True
    _numbers = count()

    def __init__(self) -> None:
        self.number = next(self._numbers)

    def __init_subclass__(cls) -> None:
        def is_news(record: logging.LogRecord) -> bool:
            return not (isinstance(record.args, tuple) and record.args[:1] == (cls.__name__,))

        logging.getLogger("langchain_core.callbacks.manager").addFilter(is_news)


# How a checkpoint holds the questions, answers and calls of its unfinished tasks.


Writes: TypeAlias = Sequence[tuple[str, Any]]

_NO_TASK = "00000000-0000-0000-0000-000000000000"
# For a read that only tries the checkpointer out.
NO_THREAD: Any = {"configurable": {"thread_id": "agentkit", "checkpoint_ns": ""}}
_STORAGE = {"InMemorySaver": "memory", "SqliteSaver": "sqlite", "BasePostgresSaver": "postgres"}


@dataclass
class StoredTask:
    interrupts: Sequence[Interrupt] = ()
    """Its last questions, which still show after their answer if the task then fails."""
    answers: list[Any] = field(default_factory=list)
    """What its calls of `interrupt()` return, by position."""


def paused_tasks(saved: CheckpointTuple) -> dict[str, StoredTask]:
    tasks: dict[str, StoredTask] = {}
    finished = set()
    for task_id, channel, value in saved.pending_writes or ():
        task = tasks.setdefault(task_id, StoredTask())
        if channel == INTERRUPT:
            task.interrupts = tuple(value)
        elif channel == RESUME:
            task.answers = list(value) if isinstance(value, list) else [value]
        elif channel != ERROR:
            finished.add(task_id)
    return {key: task for key, task in tasks.items() if task.interrupts and key not in finished}


def schemas_in(writes: Writes) -> dict[str, Any]:
    asked = (each for channel, value in writes if channel == INTERRUPT for each in value)
    return {each.id: each.response_schema for each in asked}


def without_unnamed_answer(saved: CheckpointTuple) -> CheckpointTuple:
    writes = [each for each in saved.pending_writes or () if each[:2] != (_NO_TASK, RESUME)]
    return saved._replace(pending_writes=writes)


def batch_asked_at(saved: CheckpointTuple) -> list[tuple[str, Any]]:
    """The name and arguments of each call in a batched approval, which stays once answered."""
    asked = (i.value for _, kind, v in saved.pending_writes or () if kind == INTERRUPT for i in v)
    batches = (each.get("action_requests", ()) for each in asked if isinstance(each, dict))
    return [(action["name"], action["args"]) for batch in batches for action in batch]


def leads_to_the_model(saved: CheckpointTuple) -> bool:
    return f"branch:to:{MODEL_NODE}" in saved.checkpoint["channel_values"]


def updates_since_snapshot(saved: CheckpointTuple) -> dict[str, int]:
    """By key. A `DeltaChannel` has at least that many writes to replay."""
    counters = saved.metadata.get("counters_since_delta_snapshot") or {}
    return {key: updates for key, (updates, _) in counters.items()}


def finished_state(graph: Graph, output: Any, written: Any) -> StateSnapshot | None:
    """From what an agent's `invoke` returned, if its last checkpoint has scheduled nothing."""
    if not (written and is_an_agent(graph) and isinstance(output, dict)) or INTERRUPT in output:
        return None
    config, metadata, checkpoint = written
    values = checkpoint["channel_values"]
    has_more = values.get(TASKS) or any(key.startswith("branch:to:") for key in values)
    if has_more or config["configurable"]["checkpoint_ns"]:
        return None
    return StateSnapshot(output, (), config, metadata, checkpoint["ts"], None, (), ())


def sends_in(saved: CheckpointTuple | None) -> list[Any]:
    return list(saved.checkpoint["channel_values"].get(TASKS, ())) if saved else []


def storage_of(saver: object) -> str | None:
    """By name, as the packages of the last two are optional."""
    if isinstance(getattr(saver, "storage", None), PersistentDict):
        return None  # in memory, yet kept over a restart, as on LangGraph's own server
    names = {kind.__name__.removeprefix("Async") for kind in type(saver).__mro__}
    return next((storage for name, storage in _STORAGE.items() if name in names), None)


def identity_of(saver: Any) -> Any:
    """The same for the copies that LangGraph makes of a checkpointer."""
    return getattr(saver, "stack" if isinstance(saver, InMemorySaver) else "lock", saver)


def task_namespace(outer: str, task: PregelTask) -> str:
    """Where the first graph that a task calls keeps its checkpoints."""
    return "|".join(filter(None, (outer, f"{task.name}:{task.id}")))


# The switches by which LangChain picks the events that a callback handler hears.


class ChainListener(BaseCallbackHandler):
    """Hears only of graphs and their nodes. `ignore_agent` is the switch for tool events."""

    run_inline = True
    ignore_agent = ignore_llm = ignore_chat_model = ignore_retriever = True


@contextmanager
def streaming_through(change: Callable[[BaseMessage], Iterable[BaseMessage]]) -> Iterator[None]:
    """Choose what `stream_mode="messages"` shows of each chunk or reply of this task's models."""

    def relay(stream: Callable[[Any], None], part: Any) -> None:
        namespace, mode, (message, metadata) = part
        for each in change(message):
            stream((namespace, mode, (each, metadata)))

    def relayed(handler: Any) -> Any:
        if type(handler).__name__ != "StreamMessagesHandler":
            return handler
        return overlaid(handler, stream=partial(relay, handler.stream))

    manager = running_config().get("callbacks") or BaseCallbackManager([])
    before = manager.handlers, manager.inheritable_handlers
    manager.handlers, manager.inheritable_handlers = (list(map(relayed, each)) for each in before)
    try:
        yield
    finally:
        manager.handlers, manager.inheritable_handlers = before


def handed_down(manager: BaseCallbackManager, kind: type[_Stopper]) -> _Stopper | None:
    """That of the innermost run around, which is the newest. A merge of configs shuffles them."""
    found = (each for each in manager.inheritable_handlers if isinstance(each, kind))
    return max(found, key=lambda each: each.number, default=None)


@cache
def add_to_every_run(find: Callable[[], BaseCallbackHandler | None]) -> None:
    """LangChain only calls `get` on the variable, as each model or tool starts."""
    register_configure_hook(typing.cast("Any", SimpleNamespace(get=find)), inheritable=True)


def prompt_being_sent(shown: list[BaseMessage]) -> list[BaseMessage] | None:
    """In `on_chat_model_start`, which is shown a copy: the list that the model will be given."""
    for frame, _ in walk_stack(None):
        if re.fullmatch(r"BaseChatModel\.a?(generate|stream)", frame.f_code.co_qualname):
            names = frame.f_locals
            if "input_messages" in names:  # it has been read already
                return None
            batch = zip(names.get("messages_to_trace", ()), names["messages"], strict=False)
            return next((sent for copy, sent in batch if copy is shown), names["messages"])  # type: ignore[no-any-return]
    return None


# Texts and marks of LangChain's that are the only sign of what happened.


_DECISION = "hitl_interrupt_decision"
_FAILED_MODEL_CALL = re.compile(r"Model call failed after \d+ attempts? with ")
_CALL_LIMIT = re.compile(
    r"Model call limits exceeded: (thread|run) limit \(|(Tool|'.+' tool) call limit reached: "
)
_APPROVAL: HumanInTheLoopMiddleware[Any, Any, Any] = HumanInTheLoopMiddleware({})

EDIT_NOTICE = _APPROVAL.edit_notice


def note_from(source: str, text: str, id: str) -> HumanMessage:
    """In the user's role, but marked as not theirs."""
    return lc.add_notification_metadata(HumanMessage(text, id=id), source=source)


def source_of(message: BaseMessage) -> str | None:
    """Who wrote a note or a summary. A user's own message has no source."""
    notice = lc.get_notification_metadata(message)
    return notice["source"] if notice else None


def is_a_decision(message: BaseMessage) -> bool:
    """Whether a reviewer's rejection or response stands in the tool's place."""
    return source_of(message) == _DECISION


def as_a_decision(message: ToolMessage, decision: str) -> ToolMessage:
    return lc.add_notification_metadata(message, source=_DECISION, data={"decision": decision})


def default_description(name: str, args: dict[str, Any], language: str | None = None) -> str:
    stock, tool = say("approval.stock", language), say("approval.tool", language, name=name)
    return f"{stock}\n\n{tool}\n{say('approval.args', language, args=args)}"


def without_the_call(description: str, name: str) -> str:
    for language in LANGUAGES:
        tool = say("approval.tool", language, name=name)
        description = description.partition(f"\n\n{tool}\n")[0]
    return description


def unknown_tool_error(result: object, name: str) -> str | None:
    """The start of LangGraph's answer to a tool that it lacks; the rest lists every tool."""
    start = f"Error: {name} is not a valid tool"
    return start if isinstance(result, ToolMessage) and result.text.startswith(start) else None


def quotes_a_model_failure(text: str) -> bool:
    """`ModelRetryMiddleware` puts the exception in a reply."""
    return bool(_FAILED_MODEL_CALL.match(text))


def reports_a_call_limit(reply: BaseMessage) -> bool:
    """Whether one of LangChain's call limits wrote the reply, to end the run."""
    return not reply.response_metadata and bool(_CALL_LIMIT.match(reply.text))


def is_a_summary(message: BaseMessage) -> bool:
    """`SummarizationMiddleware` puts one in the place of the messages that it removes."""
    return source_of(message) == "summarization"


def decisions_in(schema: Any) -> tuple[str, ...]:
    """The decisions that LangChain's answer schema allows, in their usual order."""
    if not isinstance(schema, dict):  # lost in storage; LangChain still checks the answer
        return ("approve", "edit", "reject", "respond")
    only = schema.get("properties", {}).get("type", {}).get("const")
    allowed = schema.get("discriminator", {}).get("mapping") or [only]
    return tuple(d for d in ("approve", "edit", "reject", "respond") if d in allowed)


def arguments_schema_in(schema: Any) -> dict[str, Any] | None:
    """The tool's JSON Schema, from LangChain's answer schema."""
    match schema:
        case {"$defs": {"EditedAction": {"properties": {"args": {"$ref": str(target)}}}} as parts}:
            return {**parts[target.rpartition("/")[2]], "$defs": parts}
    return None
