"""A thread of an agent, and the safe way to pause and resume it."""

import re
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias, cast
from uuid import UUID, uuid4

from langchain_core.messages import BaseMessage, MessageLikeRepresentation, convert_to_messages
from langgraph.checkpoint.base import BaseCheckpointSaver

from agentkit._calls.gate import ledger_in
from agentkit._errors import AgentConfigError
from agentkit._ledger import Ledger, checked_ledger
from agentkit._ledger.store import Caller
from agentkit._options import require
from agentkit._steps import Steps, async_twin, blocking, stepwise
from agentkit._text import LANGUAGES, did_you_mean
from agentkit._upstream import Graph, backend_tools, input_keys, with_subgraphs
from agentkit.hitl._running import astream, holding, stream
from agentkit.hitl._thread import Thread
from agentkit.hitl._types import Answer, PendingCall, Turn
from agentkit.middlewares.client_tool import Definition, read_definitions

_MAX_THREAD_ID_CHARACTERS = 512
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_NOT_STATE = {"messages", "client_tools", "audit"}
State: TypeAlias = Mapping[str, Any] | None
Messages: TypeAlias = str | BaseMessage | Sequence[MessageLikeRepresentation]
ClientTools: TypeAlias = Sequence[Mapping[str, Any]] | None


Stream: TypeAlias = Generator[BaseMessage | Turn | Any, None, None]
AsyncStream: TypeAlias = AsyncGenerator[BaseMessage | Turn | Any, None]


class Conversation:
    """One thread of an agent. It keeps nothing between calls, so any process can make its own.

    Methods that start with `a` are async twins. The `stream_` methods yield the model's
    `AIMessageChunk`s and the tools' `ToolMessage`s as they come, and last of all the `Turn`. With
    `progress=True` they also yield what tools give their stream writer.
    While one caller runs a thread, others get `ThreadBusyError`.

    Args:
        agent: A compiled graph with a checkpointer: an agent, or a workflow around one.
        thread_id: Names the thread in the checkpointer.
        ledger: Where calls are recorded. Default: in the checkpointer's own database.
        context: The runtime context of each run.
        user: Whose thread it is, from their first use of it. Any other gets `NotAllowedError`.
            With none, the caller is the application itself. A rule with `reviewers` needs a
            user, and never lets them decide.
        tenant: The company or workspace that the thread belongs to, from its first use. A caller
            with another, or with a `user` and none, gets `NotAllowedError`.
        language: `"en"` or `"zh"`, for agentkit's own texts. Default: the thread's, or English.

    Example:
        ```python
        chat = Conversation(agent, "thread-1", user="li")
        turn = chat.send("给张三发一封邮件")
        turn = chat.resume(turn.pending[0].approve(by="li"))
        print(turn.text)
        ```
    """

    def __init__(
        self,
        agent: Graph,
        thread_id: str,
        *,
        ledger: Ledger | None = None,
        context: Any = None,
        user: str | None = None,
        tenant: str | None = None,
        language: Literal["en", "zh"] | None = None,
    ) -> None:
        ledger, name = ledger_of(agent, ledger), checked_thread_id(thread_id)
        require(language in (None, *LANGUAGES), "Conversation's language", '"en" or "zh"')
        user, tenant = checked_name(user, "user"), checked_name(tenant, "tenant")
        self._agent = agent
        self._open = partial(Thread, agent, name, ledger, context, Caller(user, tenant, language))

    @stepwise
    def send(
        self, text_or_messages: Messages, client_tools: ClientTools = None, *, state: State = None
    ) -> Steps[Turn]:
        """Run the agent on a new message, first cancelling anything that is still open.

        Args:
            text_or_messages: The user's text, a message, or a list of messages.
            client_tools: Replaces the thread's client tools; `[]` removes them, `None` keeps them.
            state: Other input keys of the agent, to go in with the message.

        Raises:
            NotAllowedError: The run is paused for review by staff. Nothing was changed.
        """
        return holding(*self._send(text_or_messages, client_tools, state))

    @stepwise
    def pending(self) -> Steps[list[PendingCall]]:
        """The open questions, in the model's call order. This only reads."""
        return (yield from self._open().read()).pending

    @stepwise
    def read(self) -> Steps[Turn]:
        """The thread as it stands. This runs nothing and takes no lock."""
        return self._open().read()

    @stepwise
    def resume(self, *answers: Answer) -> Steps[Turn]:
        """Answer some or all of the open questions, and run on.

        Args:
            *answers: Each made by a `PendingCall`, as in `call.approve(by="li")`.

        Raises:
            StaleAnswerError: A question is not open, or is past its deadline.
            InvalidAnswerError: An answer does not fit its question. None was used.
            NotAllowedError: A question is for staff, who decide through `Inbox`.
        """
        return holding(thread := self._open(), thread.resume(answers))

    @stepwise
    def cancel(self, *, force: bool = False) -> Steps[Turn]:
        """Close the open calls, withdraw open reviews and end the run, with no model call.

        Args:
            force: Take the thread from a caller that still holds it, as after a hung tool. An
                approved call that is running becomes unknown, and the old run can do no more.
        """
        return holding(thread := self._open(), thread.cancel(force=force))

    @stepwise
    def withdraw(self, review_id: str) -> Steps[Turn]:
        """Withdraw one review, approved or not, and leave all else that is open.

        Args:
            review_id: That of a `Review`, or the `id` of a pending call that has `reviewers`.

        Raises:
            StaleAnswerError: Its call has started, or the review has ended in another way.
        """
        return holding(thread := self._open(), thread.withdraw(review_id))

    @stepwise
    def recover(self) -> Steps[Turn]:
        """Continue a run that a crash or an error cut short. On any other thread it only reads."""
        return holding(thread := self._open(), thread.recover())

    @stepwise
    def rewind(self, message_id: str | None = None) -> Steps[Turn]:
        """Drop a message of the user's and all after it, with no model call.

        What is open is cancelled, and the reviews of those turns are withdrawn. The audit stays.

        Args:
            message_id: The first message to drop. By default it is the user's last.

        Raises:
            NotAllowedError: An approved call has run since then, or may have.
        """
        return holding(thread := self._open(), thread.rewind(message_id))

    @stepwise
    def delete(self, *, force: bool = False) -> Steps[None]:
        """Erase the thread's checkpoints and records. Only hashes of its message ids stay.

        Args:
            force: Erase even what cannot be read, as after its key was retired. Nobody is told of a
                review or an unknown outcome that was in that part.

        Raises:
            NotAllowedError: The outcome of one of its calls is unknown, or it cannot be read.
        """
        return holding(thread := self._open(), thread.delete(force=force))

    @stepwise
    def remembered(self) -> Steps[list[str]]:
        """The tools that `approve(remember=True)` lets run unasked on this thread."""
        return self._open().remembered()

    @stepwise
    def forget(self, name: str | None = None) -> Steps[None]:
        """Ask again before the tool `name`, or before any, though an approval was remembered."""
        return holding(thread := self._open(), thread.forget(name))

    asend = async_twin(send)
    apending = async_twin(pending)
    aread = async_twin(read)
    aresume = async_twin(resume)
    acancel = async_twin(cancel)
    awithdraw = async_twin(withdraw)
    arecover = async_twin(recover)
    arewind = async_twin(rewind)
    adelete = async_twin(delete)
    aremembered = async_twin(remembered)
    aforget = async_twin(forget)

    def stream_send(
        self,
        text_or_messages: Messages,
        client_tools: ClientTools = None,
        *,
        state: State = None,
        progress: bool = False,
    ) -> Stream:
        """`send`, yielding chunks and tool results as they come, and then the `Turn`."""
        return stream(*self._send(text_or_messages, client_tools, state, progress))

    def stream_resume(self, *answers: Answer, progress: bool = False) -> Stream:
        """`resume`, yielding chunks and tool results as they come, and then the `Turn`."""
        return stream(thread := self._streaming(progress), thread.resume(answers))

    def stream_recover(self, *, progress: bool = False) -> Stream:
        """`recover`, yielding chunks and tool results as they come, and then the `Turn`."""
        return stream(thread := self._streaming(progress), thread.recover())

    def astream_send(
        self,
        text_or_messages: Messages,
        client_tools: ClientTools = None,
        *,
        state: State = None,
        progress: bool = False,
    ) -> AsyncStream:
        """`stream_send`, for `async for`."""
        return astream(*self._send(text_or_messages, client_tools, state, progress))

    def astream_resume(self, *answers: Answer, progress: bool = False) -> AsyncStream:
        """`stream_resume`, for `async for`."""
        return astream(thread := self._streaming(progress), thread.resume(answers))

    def astream_recover(self, *, progress: bool = False) -> AsyncStream:
        """`stream_recover`, for `async for`."""
        return astream(thread := self._streaming(progress), thread.recover())

    def _send(
        self, messages: Messages, client_tools: ClientTools, state: State, progress: bool = False
    ) -> tuple[Thread, Steps[Turn]]:
        thread = self._streaming(progress)
        return thread, thread.send(graph_input(self._agent, messages, client_tools, state))

    def _streaming(self, progress: bool) -> Thread:
        thread = self._open()
        thread.as_progress = (lambda written: written) if progress else None
        return thread


def checked_name(name: object, role: str) -> str | None:
    is_a_name = isinstance(name, str) and name.strip() and not _UNSTORABLE.search(name)
    require(name is None or is_a_name, role, "a name, as text with no NUL or half an emoji")
    return cast("str | None", name)


def checked_state(agent: Graph, state: object) -> dict[str, Any]:
    """LangGraph would drop a key that it does not take, in silence."""
    require(isinstance(state, Mapping), "state", "a dict of the agent's input keys")
    given, takes = dict(cast("Mapping[str, Any]", state)), input_keys(agent) - _NOT_STATE
    if unknown := sorted(map(str, given.keys() - takes)):
        raise AgentConfigError(
            f"The agent takes no input key {unknown[0]!r}.{did_you_mean(unknown[0], takes)} "
            f"Declare it in its state_schema; it takes {sorted(takes)}."
        )
    return given


def checked_thread_id(thread_id: object) -> str:
    name = str(thread_id) if isinstance(thread_id, str | int | UUID) else ""
    expected = f"text of 1 to {_MAX_THREAD_ID_CHARACTERS} characters, none NUL or half an emoji"
    is_an_id = 0 < len(name) <= _MAX_THREAD_ID_CHARACTERS and not _UNSTORABLE.search(name)
    require(is_an_id, "thread_id", expected)
    return name


def ledger_of(agent: Graph, given: Ledger | None) -> Ledger | None:
    """`None` stands for the one beside the checkpointer, which the agent must have."""
    if not isinstance(getattr(agent, "checkpointer", None), BaseCheckpointSaver):
        raise AgentConfigError(
            "A Conversation needs an agent with a checkpointer, where a pause is kept. Pass "
            "checkpointer=InMemorySaver(), or a SQLite or PostgreSQL one, to create_agent."
        )
    return checked_ledger(given) or ledger_in(*(each.channels for each in with_subgraphs(agent)))


def graph_input(
    agent: Graph, given: Messages, client_tools: ClientTools, state: State
) -> Steps[dict[str, Any]]:
    # A tuple is LangChain's (role, text) form of one message.
    is_one = isinstance(given, str | BaseMessage | Mapping) or not isinstance(given, Iterable)
    is_pair = isinstance(given, tuple) and all(isinstance(part, str) for part in given)
    listed: Any = [given] if is_one or is_pair else given
    try:
        messages = convert_to_messages(listed)
    except (ValueError, NotImplementedError) as error:
        why = str(error).partition("\n")[0][:200]
        raise AgentConfigError(f"send() takes text, a message or a list of them: {why}") from None
    if not messages or (isinstance(given, str) and not given.strip()):
        raise AgentConfigError("send() got an empty message. To go on without one, call recover().")
    # A turn is known by its message's id before the graph would give it one.
    messages = [m if m.id else m.model_copy(update={"id": str(uuid4())}) for m in messages]
    keys = {"messages": messages, **({} if state is None else checked_state(agent, state))}
    if client_tools is not None:
        definitions = yield blocking(checked_client_tools, agent, client_tools)
        keys |= {"client_tools": definitions} if "client_tools" in agent.channels else {}
    return keys


def checked_client_tools(agent: Graph, client_tools: object) -> list[Definition]:
    graphs = with_subgraphs(agent)
    definitions = read_definitions(client_tools, {n for g in graphs for n in backend_tools(g)})
    if definitions and "client_tools" not in agent.channels:
        raise AgentConfigError(
            "This agent takes no client tools. Add ClientToolMiddleware() to its middleware; a "
            "workflow around it needs a `client_tools` state key too."
        )
    return definitions
