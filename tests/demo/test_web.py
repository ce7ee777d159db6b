"""The web demo's server, with no browser."""

from fastapi.testclient import TestClient
from langgraph.checkpoint.memory import InMemorySaver

from agentkit import Inbox, Ledger
from agentkit.demo import _assistant, _web
from agentkit.testing import FakeDashScope, tool_call
from agentkit.tongyi import chat_tongyi
from tests.server.support import body, post, user


def test_on_qwen_a_refund_reaches_staff_and_its_outcome_the_page(tmp_path):
    refund = tool_call("refund", order="A-1024", yuan=80, reason="破损")
    ledger = Ledger(f"sqlite:///{tmp_path / 'ledger.db'}")
    with FakeDashScope([refund, "已提交。", "已退款。"], api_key="sk-demo") as service:
        model = chat_tongyi(api_key="sk-demo", base_url=service.base_url)
        agent = _assistant.build_assistant(model, InMemorySaver(), on_the_web=True)
        client = TestClient(_web.build_app(agent, ledger), base_url="http://127.0.0.1")
        assert post(client, body(user("退80"))).text == "已提交。"
        inbox = Inbox(agent, ledger=ledger, roles=_assistant.STAFF.get)
        assert inbox.decide(inbox.pending("li")[0].approve(by="li")).outcome == "ok"
        assert post(client, body()).messages[-1]["content"] == "已退款。"
    ledger.close()
