"""An agent behind the route, in this process."""

from functools import partial

from fastapi import FastAPI
from fastapi.testclient import TestClient
from langchain_core.tools import tool

from agentkit import Conversation
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ClientToolMiddleware
from agentkit.server import agui_router
from agentkit.testing import ScriptedModel, tool_call
from tests.server.support import body, post, user
from tests.support import build, get_weather, payments

PAY, LOCATE = tool_call("pay", amount=5, call_id="p"), tool_call("locate", call_id="l")
WEATHER = tool_call("get_weather", city="北京", call_id="w")


def serve(agent, **options):
    app = FastAPI()
    app.include_router(agui_router(agent, identify=lambda r: r.headers.get("x-user"), **options))
    return TestClient(app)


class Site:
    def __init__(self, replies, *middleware, rules="pay", tools=(), **options):
        pay, self.paid = payments()
        self.model = ScriptedModel(replies)
        pack = AuditMiddleware(), *middleware, ApprovalMiddleware(rules), ClientToolMiddleware()
        self.agent = build(self.model, *pack, tools=[pay, get_weather, *tools])
        self.client = serve(self.agent, **options)
        self.post = partial(post, self.client)

    def pause(self):
        return self.post(body(user("付款"))).outcome["interrupts"]

    @property
    def state(self):
        return Conversation(self.agent, "li/t").recover().state


@tool
def explode() -> str:
    """Fail."""
    raise RuntimeError("secret detail")
