from uuid import uuid4

import pytest

from tests.hitl.bank import Bank


@pytest.fixture(params=["invoke", "ainvoke"])
def mode(request):
    return request.param


@pytest.fixture
def bank(store, mode, tmp_path):
    return Bank(store, mode, tmp_path, uuid4().hex)


@pytest.fixture
def db(store, mode):
    with store.open(mode) as connection:
        yield connection


@pytest.fixture
def durable(db):
    """Makes conversations, each on a new thread, on a real database."""
    return lambda agent: db.chat(agent, uuid4().hex)
