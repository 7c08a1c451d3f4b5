import pytest

from .embedded_engines import assert_idle, start


@pytest.fixture(scope="module")
def shared_llm():
    with start() as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    """An embedded host that the module's tests share, and must leave idle."""
    yield shared_llm
    assert_idle(shared_llm)
