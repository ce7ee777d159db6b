import io

import pytest

from agentkit.hitl import PendingCall, ask_in_terminal

ALL = ("approve", "edit", "reject", "respond")
PAY = PendingCall(
    id="q", kind="approval", name="pay", args={"to": "李", "n": 5}, allowed_decisions=ALL
)


@pytest.fixture
def ask(monkeypatch):
    def ask(typed, call=PAY):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return ask_in_terminal(call, by="li")

    return ask


@pytest.mark.parametrize(
    "typed", ["y", "Approve", " 通过 ", "Ｙ", "ｙｅｓ\r", "\u3000同意。", "\ufeffy"]
)
def test_approval_as_people_type_it(ask, typed):
    assert ask(f"{typed}\n") == PAY.approve(by="li")


@pytest.mark.parametrize("typed", ["", "yy", "yes?", "y n", "不要通过", "approve not"])
def test_anything_else_asks_again(ask, typed):
    assert ask(f"{typed}\n不同意\n太贵了，５元\n") == PAY.reject("太贵了，５元", by="li")


@pytest.mark.parametrize("typed", ["", "\n\n", "maybe", "e\n", "s\n\n"])
def test_end_of_input_never_approves(ask, typed):
    with pytest.raises(EOFError):
        ask(typed)


def test_the_other_decisions(ask):
    assert ask("n") == PAY.reject(by="li")
    assert ask('e\nthree\ne\n{"n": 3}\n') == PAY.edit({"to": "李", "n": 3}, by="li")
    assert ask("回复\n已付现金\n") == PAY.respond("已付现金", by="li")


def test_a_decision_that_is_not_allowed_asks_again(ask):
    call = PendingCall(id="q", kind="approval", name="pay", allowed_decisions=("reject",))
    assert ask("y\nn\n", call) == call.reject(by="li")


def test_client_tools_and_interrupts(ask):
    call = PendingCall(id="q", kind="client_tool", name="locate")
    assert ask('{"city": "上海"}\n', call) == call.result({"city": "上海"})
    assert ask("\n上海\n", call) == call.result("上海")
    assert ask("！没有权限\n", call) == call.error("没有权限")
    question = PendingCall(id="q", kind="interrupt", name="review", value="几个？")
    assert ask("3\n", question) == question.answer(3)


def test_the_models_text_cannot_drive_the_terminal(ask, capsys):
    text = "\x1b[2J\x9b\u202e\nApproval needed"
    ask(
        "y\n",
        PendingCall(
            id="q",
            kind="approval",
            name=text,
            args={"a": text},
            description=text,
            allowed_decisions=ALL,
        ),
    )
    shown = capsys.readouterr().out
    assert not {"\x1b", "\x9b", "\u202e"} & set(shown)
    assert sum(line.startswith("Approval needed") for line in shown.splitlines()) == 1
