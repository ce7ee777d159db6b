"""Fresh copies of what the release stored, opened with the version under test."""

import pytest
from langgraph.types import Command

from agentkit.hitl import Answer
from tests.released import dumps
from tests.released.copies import as_released
from tests.released.format2.threads import Thread
from tests.released.threads import describe_state
from tests.stores import Store
from tests.support import entries

# Each scenario has plain state in one database, and compact state in the other.
SETTINGS = ["sqlite-astream", "postgres-invoke", "sqlite-stream", "postgres-ainvoke"]


def cases(names, *, both=False, start=0):
    """Run a test on each of these threads, in one database or in both. The settings take turns."""
    step = 2 if both else 1
    pairs = [
        (name, SETTINGS[(start + n * step + k) % 4])
        for n, name in enumerate(names)
        for k in range(step)
    ]
    return pytest.mark.parametrize(("name", "release"), pairs, indirect=["release"])


def read(database):
    return dumps.read(f"format2-{database}")


def load(dump, place, name=None, *, migrated=False):
    """Load one thread, or all, into a folder or a PostgreSQL database.

    With `migrated`, the tables are as the release left those of format 1, and not as it made them.
    """
    only = name and dump["threads"][name]["stored_under"]
    schema = {"schema": dump["migrated_schema"]} if migrated else {}
    if "database" not in dump:
        dumps.load_sqlite(place / "checkpoints.db", dump["checkpoints"], only)
        dumps.load_sqlite(place / "ledger.db", dump["ledger"] | schema, only)
        return Store(str(place / "checkpoints.db"), f"sqlite:///{place / 'ledger.db'}")
    dumps.load_postgres(place, dump["database"] | schema, only)
    store = Store(place, place)
    with store.open() as connection:
        connection.saver.setup()  # a later LangGraph may have migrations of its own
    return store


def assert_all_is_shown(connection, dump):
    listed = {}
    for name, notes in dump["threads"].items():
        thread, agent = StoredThread(connection, notes), notes["setup"]["agent"]
        if agent not in listed:
            listed[agent], then = thread.listed(), dump["inboxes"][agent]
            assert as_released(listed[agent], then) == then, agent
        assert as_released(thread.shown(listed[agent]), notes["shown"]) == notes["shown"], name


class StoredThread(Thread):
    """`notes` holds what the release showed of the thread, and all that the application saw."""

    def __init__(self, connection, notes, **options):
        super().__init__(connection, notes["setup"], **options)
        self.notes = notes

    def decide(self, decision, by, question=-1, **details):
        """Made from the stored id alone, as by a page that stayed open through the upgrade."""
        asked = [call["id"] for call in self.notes["asked"] if call["kind"] == "approval"]
        return Answer(asked[question], "approval", {"type": decision, "by": by, **details})

    def answers(self, decision, by, **details):
        """One for each question that the release showed as pending."""
        values = {
            "approval": {"type": decision, "by": by, **details},
            "client_tool": {"result": "上海"},
            "interrupt": "1234",
        }
        pending = self.notes["shown"]["pending"]
        return [Answer(call["id"], call["kind"], values[call["kind"]]) for call in pending]

    def plain_resume(self, decision, by):
        """Answers for the graph itself, by the ids of its interrupts."""
        ids, answers = self.notes["interrupts"], self.answers(decision, by)
        if len(ids) == 1:  # a call's later question may show under another id than its interrupt's
            return Command(resume={ids[0]: answers[0].value})
        return Command(resume={answer.id: answer.value for answer in answers})

    def audit(self, name="pay"):
        """The last entry of a call. A sub-agent's entries reach only the sink."""
        trail = entries(self.state()) + entries({"audit": self.sunk})
        return [entry for entry in trail if entry["name"] == name][-1]

    def assert_unchanged(self):
        assert as_released(self.shown(), self.notes["shown"]) == self.notes["shown"]
        assert (self.paid, self.model.prompts) == ([], [])

    def assert_over(self):
        """The run has ended, and what was stored is still there, once and in order."""
        assert (self.chat.pending(), self.snapshot().next) == ([], ())
        now = describe_state(self.state())
        for key in ("messages", "audit"):
            then, by_id = self.notes["shown"]["state"][key], {item["id"]: item for item in now[key]}
            assert len(by_id) == len(now[key])
            assert as_released([by_id.get(item["id"]) for item in then], then) == then
            # The results of calls that ran side by side have no fixed order among themselves.
            ordered = [item["id"] for item in then if "tool_call_id" not in item]
            assert [name for name in by_id if name in ordered] == ordered
        calls = [call["id"] for each in now["messages"] for call in each.get("tool_calls", ())]
        answered = [each["tool_call_id"] for each in now["messages"] if each["type"] == "tool"]
        assert sorted(calls) == sorted(answered)


def who(decisions):
    return [(each["by"], each["decision"]) for each in decisions]
