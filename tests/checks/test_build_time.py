import operator
import warnings
from typing import Annotated, NotRequired

import pytest
from langchain.agents.middleware import AgentState, HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain.agents.middleware.types import OmitFromSchema
from langchain_core.tools import StructuredTool
from typing_extensions import ReadOnly, TypedDict

from agentkit import AgentConfigError, create_agent, create_middleware
from agentkit.middlewares import ApprovalMiddleware, AuditMiddleware, ClientToolMiddleware
from tests.support import get_weather, pass_on

APPROVALS = [
    ApprovalMiddleware,
    lambda *names: HumanInTheLoopMiddleware(dict.fromkeys(names, True)),
]
DYNAMIC = [
    ClientToolMiddleware(),
    create_middleware("mcp", wrap_model_call=pass_on, wrap_tool_call=pass_on),
]


@pytest.fixture
def assemble(make_agent):
    return lambda *middleware, **options: make_agent(
        [], tools=[get_weather], middleware=middleware, **options
    )


@pytest.mark.parametrize("approval", APPROVALS)
def test_a_rule_for_a_missing_tool_is_refused(assemble, approval):
    with pytest.raises(
        AgentConfigError, match=r"Middleware has a rule for 'weather'.*Did you mean 'get_weather'"
    ):
        assemble(approval("weather"))
    with pytest.raises(AgentConfigError, match=r"rule for 'pay'.*apply\. Correct"):
        assemble(approval("pay"), ToolRetryMiddleware())
    assemble(approval("pay"), strict=False)


@pytest.mark.parametrize("approval", APPROVALS)
@pytest.mark.parametrize("dynamic", DYNAMIC)
def test_where_tools_can_arrive_only_a_near_miss_is_refused(assemble, approval, dynamic):
    assemble(approval("locate"), dynamic)
    assemble(approval("get_weather", "set_weather"), dynamic)
    for typo in ("get_wether", "getWeather", "get_weahter"):
        with pytest.raises(AgentConfigError, match="Did you mean 'get_weather'"):
            assemble(approval(typo), dynamic)


def rule_beside(make_agent, rule, backend_tool):
    tool = StructuredTool.from_function(lambda: "", name=backend_tool, description="")
    middleware = [ApprovalMiddleware(rule), ClientToolMiddleware()]
    return make_agent([], tools=[tool], middleware=middleware)


@pytest.mark.parametrize(
    ("rule", "backend_tool"),
    [
        ("set_order", "get_order"),
        ("unsubscribe", "subscribe"),
        ("eur_to_usd", "usd_to_eur"),
        ("disable_notifications", "enable_notifications"),
        ("upload_file_v2", "upload_file_v1"),
    ],
)
def test_a_client_tool_may_be_named_much_like_a_backend_tool(make_agent, rule, backend_tool):
    assert "tools" in rule_beside(make_agent, rule, backend_tool).nodes


@pytest.mark.parametrize(
    "typo",
    ["send_emial", "sendEmail", "send_emails", "send_mail", "sand_email", "email_send", "sendemal"],
)
def test_a_typo_is_refused_with_a_way_out_for_a_real_client_tool(make_agent, typo):
    with pytest.raises(AgentConfigError, match=r"Did you mean 'send_email'.*'send_email': False"):
        rule_beside(make_agent, typo, "send_email")


class Merging(AgentState):
    items: NotRequired[Annotated[list, OmitFromSchema(), operator.add]]


class WrongOrder(AgentState):
    items: NotRequired[Annotated[list, operator.add, OmitFromSchema()]]


class Plain(AgentState):
    items: list


class Overriding(Merging):
    items: list


def declaring(schema):
    return create_middleware(f"Has{schema.__name__}", state_schema=schema)


def test_a_reducer_that_is_not_last_is_refused(assemble):
    with pytest.raises(
        AgentConfigError, match=r"'items'.*HasWrongOrder.*Annotated\[type, marker, add\]"
    ):
        assemble(declaring(WrongOrder))


@pytest.mark.parametrize(
    "hint",
    [
        Annotated[list, operator.add] | None,
        NotRequired[Annotated[list, operator.add] | None],
        Annotated[NotRequired[Annotated[list, operator.add]], OmitFromSchema()],
        ReadOnly[Annotated[list, operator.add]],
    ],
)
def test_a_reducer_inside_another_type_is_refused(assemble, hint):
    middleware = declaring(TypedDict("Buried", {"items": hint}))
    assert type(assemble(middleware, strict=False).channels["items"]).__name__ == "LastValue"
    with pytest.raises(AgentConfigError, match=r"'items'.*HasBuried.*outermost"):
        assemble(middleware)


def test_a_key_declared_again_without_its_reducer_is_refused(assemble):
    with pytest.raises(AgentConfigError, match=r"'items'.*HasMerging.*then Plain.*HasPlain"):
        assemble(declaring(Merging), declaring(Plain))
    with pytest.raises(AgentConfigError, match=r"then Plain \(the state_schema of create_agent\)"):
        assemble(declaring(Merging), state_schema=Plain)
    with pytest.raises(AgentConfigError, match=r"Merging.*then Overriding"):
        assemble(declaring(Overriding))
    assemble(declaring(Plain), declaring(Merging))


def test_duplicate_names_and_non_middleware_are_refused(assemble):
    with pytest.raises(AgentConfigError, match="2 middleware are named 'AuditMiddleware'"):
        assemble(AuditMiddleware(), AuditMiddleware())
    with pytest.raises(AgentConfigError, match="not a middleware object"):
        assemble(AuditMiddleware)


@pytest.mark.parametrize("outer", [ApprovalMiddleware("get_weather"), ToolRetryMiddleware()])
def test_an_audit_behind_middleware_that_answers_calls_draws_a_warning(scripted_model, outer):
    with pytest.warns(UserWarning, match="List AuditMiddleware first") as seen:
        create_agent(scripted_model([]), [get_weather], middleware=[outer, AuditMiddleware()])
    assert seen[0].filename == __file__


def test_batched_approval_behind_a_jump_to_tools_draws_a_warning(assemble):
    jumper = create_middleware(
        "jumper", after_model=lambda state, runtime: None, can_jump_to=["tools"]
    )
    batched = HumanInTheLoopMiddleware({"get_weather": True})
    with pytest.warns(UserWarning, match=r"jumper.after_model can jump to 'tools'"):
        assemble(batched, jumper)
    with warnings.catch_warnings(action="error"):
        assemble(jumper, batched)
        assemble(
            ClientToolMiddleware(), AuditMiddleware(), ApprovalMiddleware("get_weather"), jumper
        )
