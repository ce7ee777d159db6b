"""The `ChatTongyi` subclass that `chat_tongyi` returns."""

import warnings
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, closing, suppress
from typing import Any

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import (
    BaseChatModel,
    LangSmithParams,
    LanguageModelInput,
    ModelProfile,
)
from langchain_core.language_models.chat_models import agenerate_from_stream, generate_from_stream
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import ConfigDict, Field, PrivateAttr, SecretStr, ValidationError, model_validator
from tenacity import AsyncRetrying, Retrying

from agentkit._errors import AgentConfigError
from agentkit.tongyi._catalog import looks_multimodal, model_profile
from agentkit.tongyi._clients import Clients
from agentkit.tongyi._endpoint import resolve_endpoint
from agentkit.tongyi._errors import QwenConfigError
from agentkit.tongyi._exchange import Exchange, LearnedModelSupport
from agentkit.tongyi._key import KEY_VARIABLE, find_api_key, resolve_key
from agentkit.tongyi._messages import PROVIDER
from agentkit.tongyi._options import (
    SAMPLING,
    check_model_kwargs,
    describe_invalid,
    describe_unknown,
    tool_parameters,
)
from agentkit.tongyi._tokens import count_tokens, encode

with warnings.catch_warnings():
    # Users cannot act on the package's sunset notice; the docs carry it instead.
    warnings.filterwarnings("ignore", "`langchain-community` is being sunset", DeprecationWarning)
    import langchain_community  # noqa: F401
from langchain_community.chat_models.tongyi import ChatTongyi

_CALL_OPTIONS = {
    *SAMPLING,
    *("model", "model_kwargs", "timeout", "response_format"),
    *("tools", "tool_choice", "parallel_tool_calls"),
    # LangChain's own, which it passes along.
    *("stream", "ls_structured_output_format"),
}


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
    _learned: dict[str, LearnedModelSupport] = PrivateAttr(default_factory=dict)
    _needs_valid_call: bool = False

    def __init__(self, **fields: Any) -> None:
        known = {*type(self).model_fields, "model", "api_key", "region"}
        if problem := describe_unknown(fields, known):
            raise AgentConfigError(problem)
        if "model" in fields and "model_name" in fields:
            raise AgentConfigError("chat_tongyi takes the name as model=, not model_name=.")
        # LangChain copies a model by field name, so the key has two spellings.
        given = fields.pop("api_key", None), fields.pop("dashscope_api_key", None)
        fields["api_key"], variables = resolve_key(given[1] if given[0] is None else given[0])
        fields["base_url"], fields["workspace"] = resolve_endpoint(
            fields.get("base_url"), fields.pop("region", None), fields.get("workspace"), variables
        )
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise AgentConfigError(describe_invalid(error)) from None
        check_model_kwargs(self.model_kwargs)

    def __getstate__(self) -> dict[Any, Any]:
        """Leave the key out of a pickle, and note only whether the environment holds it."""
        state = super().__getstate__()
        state["__dict__"] = state["__dict__"] | {"dashscope_api_key": SecretStr("")}
        # The environment's key must not stand in for another account's, or go to that one's host.
        with suppress(AgentConfigError):
            state["finds_key"] = find_api_key() == self.dashscope_api_key.get_secret_value()
        return state

    def __setstate__(self, state: dict[Any, Any]) -> None:
        super().__setstate__(state)
        # A missing key is reported by the first call: an error here would hang a process pool.
        if state.get("finds_key"):
            with suppress(AgentConfigError):
                self.dashscope_api_key = resolve_key(None)[0]

    @model_validator(mode="before")
    @classmethod
    def validate_environment(cls, values: Any) -> Any:  # type: ignore[override]
        """Replace the parent's validator, which marks `streaming=False` as the user's choice."""
        return values

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: dict[str, Any] | str | bool | None = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Offer tools. `tool_choice` is `"auto"`, `"none"`, `"any"` or a tool's name."""
        schemas = [convert_to_openai_tool(tool, strict=strict) for tool in tools]
        return self.bind(tools=schemas, tool_choice=tool_choice, **kwargs)

    def with_structured_output(
        self, schema: dict[str, Any] | type, *, include_raw: bool = False, **kwargs: Any
    ) -> Runnable[LanguageModelInput, Any]:
        """Answer with `schema`, which is offered as a tool that the model must call."""
        model = self.model_copy()
        # LangChain's parser would return None for malformed JSON.
        model._needs_valid_call = not include_raw
        # The parent's version leaves the model free not to use the schema.
        return BaseChatModel.with_structured_output(
            model, schema, include_raw=include_raw, **kwargs
        )

    def get_token_ids(self, text: str) -> list[int]:
        """Tokenize `text` with Qwen's tokenizer."""
        return (self.custom_get_token_ids or encode)(text)

    def get_num_tokens_from_messages(
        self, messages: list[BaseMessage], tools: Sequence[Any] | None = None
    ) -> int:
        """Count tokens as `count_tokens` does."""
        return count_tokens(messages, tools=tools)

    def _resolve_model_profile(self) -> ModelProfile:
        return model_profile(self.model_name)

    @property
    def _identifying_params(self) -> dict[str, Any]:
        names = (*SAMPLING, "parallel_tool_calls", "model_kwargs", "base_url", "workspace")
        return {"model": self.model_name} | {name: getattr(self, name) for name in names}

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        # Summarization trusts a reply's usage only if the providers match.
        return super()._get_ls_params(stop, **kwargs) | {"ls_provider": PROVIDER}

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        return generate_from_stream(self._run(self._plan(messages, stop, kwargs, live=False)))

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        exchange = self._plan(messages, stop, kwargs, live=False)
        return await agenerate_from_stream(self._arun(exchange))

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        return self._run(self._plan(messages, stop, kwargs, live=True))

    def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        return self._arun(self._plan(messages, stop, kwargs, live=True))

    def _run(self, exchange: Exchange) -> Iterator[ChatGenerationChunk]:
        client = self._clients.get((self.base_url, self.workspace))
        while not exchange.done:
            for attempt in Retrying(**exchange.retry_policy):
                with attempt, exchange.handling_errors():
                    with closing(exchange.send(client)) as frames:
                        for frame in frames:
                            yield from exchange.read(frame)
                    yield from exchange.finish()

    async def _arun(self, exchange: Exchange) -> AsyncIterator[ChatGenerationChunk]:
        client = await self._clients.aget((self.base_url, self.workspace))
        while not exchange.done:
            async for attempt in AsyncRetrying(**exchange.retry_policy):
                with attempt, exchange.handling_errors():
                    async with aclosing(await exchange.send(client)) as frames:
                        async for frame in frames:
                            for chunk in exchange.read(frame):
                                yield chunk
                    for chunk in exchange.finish():
                        yield chunk

    def _checked(self, call: dict[str, Any]) -> dict[str, Any]:
        """Return the options that a call sets, held to the rules of the model's own fields."""
        if problem := describe_unknown(call, _CALL_OPTIONS):
            raise QwenConfigError(problem)
        call = {name: value for name, value in call.items() if value is not None}
        for name, value in call.items():
            field = "model_name" if name == "model" else name
            if field in type(self).model_fields:
                try:
                    copy = self.__pydantic_validator__.validate_assignment(
                        self.model_copy(), field, value
                    )
                except ValidationError as error:
                    raise QwenConfigError(describe_invalid(error)) from None
                call[name] = getattr(copy, field)
        return call

    def _plan(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None,
        call: dict[str, Any],
        *,
        live: bool,
    ) -> Exchange:
        if not self.dashscope_api_key:
            raise QwenConfigError(
                "This model was unpickled, and a pickle holds no key. Keep the key in "
                f"{KEY_VARIABLE} in both processes, or call chat_tongyi() in this one."
            )
        call = self._checked(call)
        for_this_call = call.get("model_kwargs", {})
        check_model_kwargs(for_this_call)
        parameters: dict[str, Any] = {}
        for layer in (
            self.model_kwargs,
            {name: getattr(self, name) for name in SAMPLING},
            for_this_call,
            {name: call.get(name) for name in (*SAMPLING, "response_format")} | {"stop": stop},
        ):
            parameters |= {name: value for name, value in layer.items() if value not in (None, [])}
        offered, must_call_tool = tool_parameters(
            call.get("tools") or (),
            call.get("tool_choice"),
            call.get("parallel_tool_calls", self.parallel_tool_calls),
        )
        model = call.get("model", self.model_name)
        return Exchange(
            model=model,
            conversation=messages,
            parameters=offered | parameters,
            must_call_tool=must_call_tool,
            needs_valid_call=self._needs_valid_call,
            key=self.dashscope_api_key,
            timeout=call.get("timeout", self.timeout),
            max_retries=self.max_retries,
            learned=self._learned.setdefault(model, LearnedModelSupport(looks_multimodal(model))),
            # In this format text blocks are numbered from 0 too, and equal numbers are merged.
            first_call_index=1000 if self.output_version == "v1" else 0,
            live=live,
        )
