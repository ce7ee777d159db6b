"""Let middleware govern every model that a task calls: in hooks, in tools and in sub-agents."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias
from uuid import UUID
from weakref import WeakValueDictionary

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.outputs import LLMResult
from langgraph.runtime import ExecutionInfo

from agentkit import _upstream as upstream
from agentkit._errors import HookMistakeError
from agentkit._steps import Steps


@dataclass(frozen=True)
class ModelCall:
    """What a hook is told. It yields the messages to send, and may return another reply."""

    name: str | None
    messages: list[BaseMessage]
    tools: Any
    node: str
    """The node of the governing agent in which the call is made, however deep."""
    channels: Mapping[str, Any]
    """Those of the governing agent."""


ModelHook: TypeAlias = Callable[[ModelCall], Steps[BaseMessage | None]]


class ModelScope(upstream.TaskStopper):
    """One task's hooks. LangChain hands it down to all that runs inside the task."""

    run_inline = True
    ignore_agent = ignore_chain = ignore_retriever = True

    def __init__(self, task: ExecutionInfo, hooks: list[ModelHook], outer: Self | None) -> None:
        super().__init__()
        self._task = task  # so that no other gets its `id`
        self.hooks, self._node = hooks, upstream.running_node()
        self._channels = upstream.running_channels()
        self._scopes: list[ModelScope] = [*(outer._scopes if outer else ()), self]
        self._running: dict[UUID, list[Steps[Any]]] = {}

    def on_chat_model_start(self, serialized: Any, messages: Any, **event: Any) -> None:
        self._start(serialized, messages[0], upstream.prompt_being_sent(messages[0]), **event)

    def on_llm_start(self, serialized: Any, prompts: list[str], **event: Any) -> None:
        self._start(serialized, [HumanMessage(text) for text in prompts], None, **event)

    def _start(
        self, serialized: Any, shown: Any, prompt: Any, *, run_id: UUID, **event: Any
    ) -> None:
        name = (event.get("metadata") or {}).get("ls_model_name") or serialized.get("name")
        tools = (event.get("invocation_params") or {}).get("tools")
        # A caller with callbacks of its own leaves only the innermost scope.
        for scope in (each for each in self._scopes if run_id not in each._running):
            started = scope._running[run_id] = []
            for hook in scope.hooks:
                given = list(prompt or shown)
                steps = hook(ModelCall(name, given, tools, scope._node, scope._channels))
                started.append(steps)
                if (changed := next(steps, given)) != given:
                    if prompt is None:
                        raise HookMistakeError(
                            f"The model {name!r} was not called: middleware must change what it "
                            "reads, and cannot. Use a chat model, or name this one in "
                            "PIIRedactionMiddleware(trusted_models=[…])."
                        )
                    prompt[:] = changed

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **event: Any) -> None:
        generation: Any = response.generations[0][0]
        started = [steps for scope in self._scopes for steps in scope._running.pop(run_id, ())]
        for steps in reversed(started):
            try:
                steps.send(getattr(generation, "message", None) or AIMessage(generation.text))
            except StopIteration as done:
                if done.value and hasattr(generation, "message"):
                    generation.message = done.value

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **event: Any) -> None:
        self._running.pop(run_id, None)


# By the `id` of a task's ExecutionInfo. The task's callback manager keeps each one alive.
_scopes: WeakValueDictionary[int, ModelScope] = WeakValueDictionary()


def model_scope(*more: ModelHook) -> ModelScope | None:
    """The innermost around the running task, which gets one if it has hooks of its own.

    It is added to every run, as no wrap hook is around a node hook's model, such as a summarizer.
    """
    if (running := upstream.running_task()) is None:
        return None
    task, manager = running
    if (scope := _scopes.get(id(task))) is None:
        layers = upstream.layers_in(upstream.running_channels()).values()
        hooks = [each._around_any_model for each in layers if hasattr(each, "_around_any_model")]
        outer = upstream.handed_down(manager, ModelScope)
        if not (hooks or more):
            return outer
        scope = _scopes[id(task)] = ModelScope(task, hooks, outer)
        manager.add_handler(scope)
    scope.hooks += more
    return scope
