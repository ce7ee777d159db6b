"""The advised stack under an OpenTelemetry instrumentation, by the recipe in docs/stack.md."""

import pytest
from langchain_core.tools import tool
from openinference.instrumentation.langchain import LangChainInstrumentor
from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agentkit import Conversation, InvalidAnswerError
from agentkit.testing import tool_call
from tests.manual import ROOT, defined_in, examples_in
from tests.support import LOCATE, build, get_weather, payments


class Starts(SpanProcessor):
    def __init__(self):
        self.spans = []

    def on_start(self, span, parent_context=None):
        self.spans.append(span)


@pytest.fixture
def advised(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the example's sink writes a file
    names = {}
    exec(examples_in(ROOT / "docs/stack.md")[0], names)
    return names


@pytest.fixture
def closed_spans(advised, caplog):
    """Gives the spans so far, having checked that none is left open."""
    exporter, starts = InMemorySpanExporter(), Starts()
    provider = defined_in("stack.md", "trace_to")["trace_to"](exporter)
    provider.add_span_processor(starts)

    def spans():
        provider.force_flush()
        assert [span.name for span in starts.spans if span.end_time is None] == []
        assert len(exporter.get_finished_spans()) == len(starts.spans) > 0
        assert [r.message for r in caplog.records if "callback" in r.message] == []
        return exporter.get_finished_spans()

    yield spans
    LangChainInstrumentor().uninstrument()
    provider.shutdown()


def tools_in(spans):
    return sorted(s.name for s in spans if s.attributes["openinference.span.kind"] == "TOOL")


def test_every_span_closes_through_pauses_answers_and_refusals(advised, closed_spans, talk):
    pay, paid = payments()
    weather = tool_call("get_weather", city="北京")
    calls = [weather, tool_call("locate"), *(tool_call("pay", amount=n) for n in (1, 2, 3))]
    script = [calls, weather, "好。"]
    agent = build(script, *advised["stack"], tools=[get_weather, pay])
    chat = talk(agent, context=advised["Caller"]("li", "finance"))

    in_page, first, second, third = chat.send("办", [LOCATE]).pending
    assert tools_in(closed_spans()).count("pay") == 0
    with pytest.raises(InvalidAnswerError):
        chat.resume(second.edit({"amount": "许多"}))
    chat.resume(in_page.result("上海"), first.approve())
    closed_spans()
    assert chat.resume(second.edit({"amount": 20}), third.reject()).text == "好。"
    assert tools_in(closed_spans()).count("pay") == len(paid) == 2
    assert [span.name for span in closed_spans() if not span.status.is_ok] == []


def test_every_span_closes_when_a_call_is_denied_cancelled_or_fails(advised, closed_spans, talk):
    @tool
    def pay(amount: int) -> str:
        """Pay."""
        raise ConnectionError

    agent = build([tool_call("pay", amount=1), "好。"], *advised["stack"], tools=[pay])
    sales, finance = (advised["Caller"]("li", role) for role in ("sales", "finance"))
    assert talk(agent, "denied", context=sales).send("付").text == "好。"
    cancelled, failing = (talk(agent, name, context=finance) for name in ("cancelled", "failing"))
    cancelled.send("付")
    cancelled.cancel()
    assert tools_in(closed_spans()) == []
    failing.resume(failing.send("付").pending[0].approve())
    assert tools_in(closed_spans()) == ["pay"]


def test_every_span_closes_when_a_stream_is_left(advised, closed_spans):
    agent = build(["一句很长的回答。"], *advised["stack"])
    stream = Conversation(agent, "t", context=advised["Caller"]("li", "sales")).stream_send("说")
    next(stream)
    stream.close()
    assert "ScriptedModel" in [span.name for span in closed_spans()]
