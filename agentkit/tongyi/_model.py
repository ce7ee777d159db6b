"""The `ChatTongyi` subclass that `chat_tongyi` returns, and the requests that it makes."""

import asyncio
import re
import time
import warnings
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager, suppress
from dataclasses import dataclass
from random import random
from typing import Any

import httpx
from dashscope.errors import DashScopeError
from langchain_core.exceptions import OutputParserException
from langchain_core.language_models import BaseChatModel, LangSmithParams, ModelProfile
from langchain_core.language_models.chat_models import agenerate_from_stream, generate_from_stream
from langchain_core.messages import AIMessageChunk, BaseMessage, HumanMessage, UsageMetadata
from langchain_core.messages.ai import add_usage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import ConfigDict, Field, PrivateAttr, SecretStr, ValidationError, model_validator

from agentkit._errors import AgentConfigError
from agentkit._text import explain
from agentkit.tongyi import _errors as errors
from agentkit.tongyi import _settings as settings
from agentkit.tongyi._clients import Clients
from agentkit.tongyi._messages import PROVIDER, has_images, just_sent, logger, to_wire
from agentkit.tongyi._reply import Reply
from agentkit.tongyi._tokens import count_tokens, encode

with warnings.catch_warnings():
    # Users cannot act on the package's sunset notice; the docs carry it instead.
    warnings.filterwarnings("ignore", "`langchain-community` is being sunset", DeprecationWarning)
    import langchain_community  # noqa: F401
from langchain_community.chat_models.tongyi import ChatTongyi

# Fields of the model that are sent as DashScope parameters of the same name.
_THINKING = {"enable_thinking", "thinking_budget"}
_PARAMETERS = {"temperature", "top_p", "max_tokens", "seed", "stop", *_THINKING}
# The fields that one call may set, and its other options.
_CALL_FIELDS = {*_PARAMETERS, "model", "model_kwargs", "timeout", "parallel_tool_calls"}
_CALL_OPTIONS = {"tools", "tool_choice", "response_format"}
_LANGCHAINS_OPTIONS = {"run_manager", "stream", "ls_structured_output_format"}
_LONGEST_WAIT = 60
_REMINDER = "Give your answer by calling one of these tools, not as text: {names}."
# How the service says that the model takes no images, and that it cannot use one of them.
_TAKES_NO_IMAGES = re.compile(r"url error|Unexpected item type in content")
_BAD_IMAGE = re.compile(r"\b(image|media|multimodal|data-uri|file format|provided URL)\b", re.I)


@dataclass
class _Learned:
    """What the service has shown about one model, kept to spare the next call a refusal."""

    multimodal: bool
    takes_forced_choice: bool = True
    refused_images: bool = False


class ChatQwen(ChatTongyi):
    """`ChatTongyi` on the SDK's per-instance clients. See `chat_tongyi` for the arguments."""

    model_config = ConfigDict(hide_input_in_errors=True)

    model_name: str = Field(default="qwen-max", alias="model", min_length=1)
    dashscope_api_key: SecretStr = Field(alias="api_key", exclude=True, repr=False)
    base_url: str
    workspace: str | None = None
    temperature: float | None = Field(default=None, ge=0, lt=2)
    # The parent's default of 0.8 would override each model's own.
    top_p: float | None = Field(default=None, gt=0, le=1)  # type: ignore[assignment]
    max_tokens: int | None = Field(default=None, gt=0)
    seed: int | None = None
    stop: list[str] | str | None = None
    enable_thinking: bool | None = None
    thinking_budget: int | None = Field(default=None, gt=0)
    parallel_tool_calls: bool = True
    timeout: float = Field(default=300, gt=0)
    max_retries: int = Field(default=2, ge=0)
    client: None = Field(default=None, exclude=True, repr=False)

    _clients: Clients = PrivateAttr(default_factory=Clients)
    _learned: dict[str, _Learned] = PrivateAttr(default_factory=dict)
    _needs_valid_call: bool = False

    def __init__(self, **fields: Any) -> None:
        settings.check_names(fields, {*type(self).model_fields, "model", "api_key", "region"})
        if "model" in fields and "model_name" in fields:
            raise AgentConfigError("chat_tongyi takes the name as model=, not model_name=.")
        # LangChain copies a model by field name, so the key has two spellings.
        key, copied = fields.pop("api_key", None), fields.pop("dashscope_api_key", None)
        fields["api_key"], variables = settings.resolve_key(copied if key is None else key)
        fields["base_url"], fields["workspace"] = settings.resolve_endpoint(
            fields.get("base_url"), fields.pop("region", None), fields.get("workspace"), variables
        )
        with _naming_bad_arguments():
            super().__init__(**fields)
        settings.check_model_kwargs(self.model_kwargs)

    def __getstate__(self) -> dict[Any, Any]:
        """Leave the key out of a pickle, and note only whether the environment holds it."""
        state = super().__getstate__()
        state["__dict__"] = state["__dict__"] | {"dashscope_api_key": SecretStr("")}
        # The environment's key must not stand in for another account's, or go to that one's host.
        with suppress(AgentConfigError):
            state["finds_key"] = settings.resolve_key(None)[0] == self.dashscope_api_key
        return state

    def __setstate__(self, state: dict[Any, Any]) -> None:
        super().__setstate__(state)
        # A missing key is reported by the first call: an error here would hang a process pool.
        if state.get("finds_key"):
            with suppress(AgentConfigError):
                self.dashscope_api_key = settings.resolve_key(None)[0]

    @model_validator(mode="before")
    @classmethod
    def validate_environment(cls, values: Any) -> Any:  # type: ignore[override]
        """Replace the parent's validator, which marks `streaming=False` as the user's choice."""
        return values

    def bind_tools(self, tools: Sequence[Any], *, tool_choice: Any = None, **rest: Any) -> Any:
        """Offer tools. `tool_choice` is `"auto"`, `"none"`, `"any"` or a tool's name."""
        strict = rest.pop("strict", None)
        schemas = [convert_to_openai_tool(tool, strict=strict) for tool in tools]
        return self.bind(tools=schemas, tool_choice=tool_choice, **rest)

    def with_structured_output(self, schema: Any, *, include_raw: bool = False, **rest: Any) -> Any:
        """Answer with `schema`, which is offered as a tool that the model must call."""
        model = self.model_copy()
        # LangChain's parser would return None for malformed JSON.
        model._needs_valid_call = not include_raw
        # The parent's version leaves the model free not to use the schema.
        return BaseChatModel.with_structured_output(model, schema, include_raw=include_raw, **rest)

    def get_token_ids(self, text: str) -> list[int]:
        """Tokenize `text` with Qwen's tokenizer."""
        return (self.custom_get_token_ids or encode)(text)

    def get_num_tokens_from_messages(self, messages: list[BaseMessage], tools: Any = None) -> int:
        """Count tokens as `count_tokens` does."""
        return count_tokens(messages, tools=tools)

    def _resolve_model_profile(self) -> ModelProfile:
        return settings.model_profile(self.model_name)

    @property
    def _identifying_params(self) -> dict[str, Any]:
        names = {*_PARAMETERS, "parallel_tool_calls", "model_kwargs", "base_url", "workspace"}
        return {"model": self.model_name} | {name: getattr(self, name) for name in sorted(names)}

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        # Summarization trusts a reply's usage only if the providers match.
        return super()._get_ls_params(stop, **kwargs) | {"ls_provider": PROVIDER}

    def _generate(self, messages: list[BaseMessage], *_: Any, **options: Any) -> ChatResult:
        return generate_from_stream(_Exchange(self, messages, options, live=False).run())

    async def _agenerate(self, messages: list[BaseMessage], *_: Any, **options: Any) -> ChatResult:
        return await agenerate_from_stream(_Exchange(self, messages, options, live=False).arun())

    def _stream(self, messages: list[BaseMessage], *_: Any, **options: Any) -> Iterator[Any]:
        return _Exchange(self, messages, options, live=True).run()

    def _astream(self, messages: list[BaseMessage], *_: Any, **options: Any) -> AsyncIterator[Any]:
        return _Exchange(self, messages, options, live=True).arun()

    def _with_options(self, options: dict[str, Any]) -> tuple["ChatQwen", dict[str, Any]]:
        """Return a copy with one call's options, checked as fields are, and its parameters."""
        if not self.dashscope_api_key:
            raise AgentConfigError(
                "This model was unpickled, and a pickle holds no key. Keep the key in "
                f"{settings.KEY_VARIABLE} in both processes, or call chat_tongyi() in this one."
            )
        settings.check_names(options, _CALL_FIELDS | _CALL_OPTIONS | _LANGCHAINS_OPTIONS)
        given = {name for name in _CALL_FIELDS if options.get(name) is not None}
        copy = self.model_copy(update={"model_kwargs": {}})
        with _naming_bad_arguments():
            for name in given:
                field = "model_name" if name == "model" else name
                self.__pydantic_validator__.validate_assignment(copy, field, options[name])
        settings.check_model_kwargs(copy.model_kwargs)
        of_model = self.model_kwargs, self.model_dump(include=_PARAMETERS)
        of_call = copy.model_kwargs, copy.model_dump(include=_PARAMETERS & given)
        layers = (*of_model, *of_call, {"response_format": options.get("response_format")})
        return copy, {k: v for layer in layers for k, v in layer.items() if v not in (None, [])}


@contextmanager
def _naming_bad_arguments() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise AgentConfigError(f"Invalid argument for chat_tongyi. {explain(error)}.") from None


class _Exchange:
    """One model call. It takes several requests if one is retried, rerouted or needs a reminder.

    If it is `live`, the caller sees chunks as they come, which rules out sending again after one.
    """

    def __init__(
        self, model: ChatQwen, messages: list[BaseMessage], options: Any, live: bool
    ) -> None:
        try:
            self._model, self._parameters = model._with_options(options)
            self._required_tools = self._offer_tools(options)
        except AgentConfigError as error:
            raise errors.QwenConfigError(str(error)) from None
        self._conversation, self._live = messages, live
        name = self._model.model_name
        self._learned = model._learned.setdefault(name, _Learned(settings.looks_multimodal(name)))
        self._usage: UsageMetadata | None = None
        self._reminder: list[dict[str, Any]] = []
        self._retries, self._pause = 0, 0.0
        self._done = self._rerouted = self._forced = False
        self._messages = to_wire(messages)
        self._multimodal = self._learned.multimodal or has_images(self._messages)
        # On the multimodal path, a refusal may have been about that one request.
        if self._learned.refused_images and not self._learned.multimodal:
            self._leave_out_images(just_sent(messages))

    def run(self) -> Iterator[ChatGenerationChunk]:
        client = self._model._clients.get((self._model.base_url, self._model.workspace))
        while not self._done:
            time.sleep(self._pause)
            with self._handling_errors(), closing(self._send(client)) as frames:
                for frame in frames:
                    yield from self._read(frame)
                yield from self._finish()

    async def arun(self) -> AsyncIterator[ChatGenerationChunk]:
        client = await self._model._clients.aget((self._model.base_url, self._model.workspace))
        while not self._done:
            await asyncio.sleep(self._pause)
            with self._handling_errors():
                async with aclosing(await self._send(client)) as frames:
                    async for frame in frames:
                        for chunk in self._read(frame):
                            yield chunk
                for chunk in self._finish():
                    yield chunk

    def _offer_tools(self, options: dict[str, Any]) -> list[str]:
        """Add the tools to the parameters, and return those of which the model must call one."""
        tools, choice, required = options.get("tools") or (), options.get("tool_choice"), []
        if isinstance(choice, Mapping):
            choice = choice.get("function", {}).get("name", choice)
        if choice not in (None, False, "auto", "none"):
            names = [tool["function"]["name"] for tool in tools]
            required = [name for name in names if choice in (name, True, "any", "required")]
            tools = [tool for tool in tools if tool["function"]["name"] in required]
            if not tools:
                raise AgentConfigError(
                    f'tool_choice={choice!r} matches no bound tool. Use "auto", "none", "any" or '
                    f"one of {names}."
                )
        if tools:
            self._parameters["tools"] = list(tools)
            self._parameters.setdefault("parallel_tool_calls", self._model.parallel_tool_calls)
            if choice == "none":
                self._parameters["tool_choice"] = "none"
        return required

    def _send(self, client: Any) -> Any:
        """Start a request: returns a stream, or an awaitable of one from an async client."""
        # In the v1 format text blocks are numbered from 0 too, and equal numbers are merged.
        self._reply = Reply(first_slot=1000 if self._model.output_version == "v1" else 0)
        self._pause = 0
        # The service can force one named tool, but not "any of these".
        thinks, has_one = self._parameters.get("enable_thinking"), len(self._required_tools) == 1
        self._forced = has_one and self._learned.takes_forced_choice and not thinks
        choice = {"type": "function", "function": {"name": "".join(self._required_tools)}}
        resource = client.multimodal.chat if self._multimodal else client.chat.completions
        # Always a stream, since thinking and omni models refuse anything else.
        return resource.create(
            model=self._model.model_name,
            messages=self._messages + self._reminder,
            stream=True,
            tool_choice=choice if self._forced else None,
            parameters=self._parameters,
            api_key=self._model.dashscope_api_key.get_secret_value(),
            timeout=self._model.timeout,
        )

    def _read(self, frame: Any) -> list[ChatGenerationChunk]:
        chunks = self._reply.read(frame)
        return [ChatGenerationChunk(message=chunk) for chunk in chunks] if self._live else []

    def _finish(self) -> list[ChatGenerationChunk]:
        """Return the chunks left after a stream's end, and decide whether the call is done."""
        reply, name = self._reply, self._model.model_name
        chunks = ([] if self._live else reply.chunks) + reply.close()
        self._learned.multimodal = self._multimodal
        if reply.usage:
            self._usage = add_usage(self._usage, reply.usage)
        if self._model._needs_valid_call and (broken := reply.broken_calls()):
            raise OutputParserException(
                f"The structured output of {name} is not valid JSON; try again.",
                llm_output="\n".join(call.arguments for call in broken),
            )
        self._done = bool(reply.calls) or not self._required_tools
        if self._done:
            last = AIMessageChunk(content="", usage_metadata=self._usage, chunk_position="last")
            last.response_metadata = {"model_name": name, **reply.metadata}
            chunks.append(last)
        else:
            self._remind()
        return [ChatGenerationChunk(message=chunk) for chunk in chunks]

    def _remind(self) -> None:
        names = ", ".join(self._required_tools)
        if self._reply.metadata["finish_reason"] == "length":
            raise errors.QwenIncompleteStreamError(
                f"The reply reached its token limit before calling {names}. Raise max_tokens."
            )
        if self._reminder:
            raise errors.QwenRefusalError(
                f"{self._model.model_name} had to call one of {names}, but twice answered in text. "
                "Say in the prompt which tool gives the answer, or use another model."
            )
        answer = sum(self._reply.chunks, AIMessageChunk(content=""))
        self._reminder = to_wire([answer, HumanMessage(_REMINDER.format(names=names))])

    @contextmanager
    def _handling_errors(self) -> Iterator[None]:
        """Raise typed errors, unless a changed or a later request can avoid them."""
        try:
            yield
        except (DashScopeError, httpx.RequestError, ValidationError) as failure:
            # Any other validation error is about the request, not about a frame.
            if isinstance(failure, ValidationError) and failure.title != "ChatCompletionChunk":
                raise
            error = errors.typed_error(failure, self._model.dashscope_api_key)
            error.request_id = error.request_id or self._reply.metadata["request_id"]
            is_final = error is failure or (self._live and self._reply.chunks)
            if is_final or not (self._adapt_to(error) or self._retry_after(error)):
                try:
                    raise error from None
                finally:
                    # The original could hold the key, and `from None` only hides it.
                    error.__context__ = None

    def _retry_after(self, error: DashScopeError) -> bool:
        """The SDK's retries are off: they take an unpaid bill for a throttle."""
        is_passing = isinstance(error, errors.QwenRateLimitError | errors.QwenAPIError)
        if not is_passing or self._retries == self._model.max_retries:
            return False
        asked, backoff = error.headers.get("retry-after", ""), min(2**self._retries, 8)
        self._pause = min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else backoff + random()
        self._retries += 1
        logger.info("Trying again in %.1f s after %s", self._pause, error)
        return True

    def _adapt_to(self, error: DashScopeError) -> bool:
        if has_images(self._messages) and _TAKES_NO_IMAGES.search(error.message):
            self._learned.refused_images = True
            newest = just_sent(self._conversation)
            if not has_images(self._messages[newest:]):
                return self._leave_out_images(newest)
            error.message += (
                f" (The messages hold an image, which {self._model.model_name} does not seem to "
                "accept. Use a model that takes images, such as qwen3.7-plus.)"
            )
        # "url error" is how the service says that the model lives on its other path.
        elif "url error" in error.message and not self._rerouted:
            self._rerouted, self._multimodal = True, not self._multimodal
            return True
        elif isinstance(error, errors.QwenInvalidRequestError) and _BAD_IMAGE.search(error.message):
            # The service does not say which one. An expired link is likelier in an earlier turn.
            asked = [n for n, m in enumerate(self._conversation) if isinstance(m, HumanMessage)]
            ends = (*asked[-1:], just_sent(self._conversation))
            return any(self._leave_out_images(end) for end in ends)
        # Some models think by default, and thinking rules out a forced choice.
        elif "tool_choice" in error.message and self._forced:
            self._learned.takes_forced_choice = False
            return True
        return False

    def _leave_out_images(self, end: int) -> bool:
        """Send notices for the images before a position, and tell whether there were any."""
        if not has_images(self._messages[:end]):
            return False
        self._messages = to_wire(self._conversation, images_from=end)
        self._multimodal = self._learned.multimodal or has_images(self._messages)
        return True
