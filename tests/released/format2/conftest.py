from contextlib import ExitStack
from types import SimpleNamespace

import pytest

pytest.register_assert_rewrite("tests.released.format2.copies")

from tests.released.format2.copies import SETTINGS, StoredThread, load, read  # noqa: E402
from tests.released.format2.threads import at_time  # noqa: E402


@pytest.fixture(params=SETTINGS[:2])
def release(request, tmp_path_factory):
    """`open(name)` loads one thread, and `connect()` the whole database. Call one, once."""
    database, mode = request.param.split("-")
    dump = read(database)

    def copy(name=None, **options):
        if database == "sqlite":
            return load(dump, tmp_path_factory.mktemp("copy"), name, **options)
        return load(dump, request.getfixturevalue("scratch_postgres"), name, **options)

    def connect(name=None, **options):
        return stack.enter_context(copy(name, **options).open(mode))

    def open_one(name, **options):
        thread = StoredThread(connect(name), dump["threads"][name], **options)
        if not thread.ledger:  # or this process would remember its questions in the next test
            stack.callback(thread.chat.delete)
        return thread

    with ExitStack() as stack:
        clock = stack.enter_context(at_time(dump["read_at"]))
        yield SimpleNamespace(open=open_one, connect=connect, copy=copy, dump=dump, clock=clock)
