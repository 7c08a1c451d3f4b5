import gc
import os

import pytest

# Waiting for a core that another worker has, torch's threads would spin.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest.register_assert_rewrite(
    "tests.harness", "tests.integration.embedded_engines", "tests.unittest.moving_beams"
)

from tests.harness import hosts  # noqa: E402
from tests.harness.engines import EnginePool  # noqa: E402
from tests.standin.importer import RARE_COLLECTIONS  # noqa: E402

gc.set_threshold(*RARE_COLLECTIONS)

pytest_plugins = [
    "tests.harness.fork",
    "tests.harness.order",
    "tests.harness.summary",
    "tests.harness.waives",
]

RANKS = {
    "tp2": {"tensor_parallel_size": 2},
    "pp2": {"pipeline_parallel_size": 2},
    "tp2pp2": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
}
DEFAULT_RANKS = ("tp2", "pp2")


def pytest_configure(config):
    config.addinivalue_line("markers", "covers(*patches): the patches that this test shows on several ranks")
    config.addinivalue_line("markers", "on_tensorrt_llm: set on every test that takes a host of that kind")
    config.addinivalue_line("markers", "mpi: runs on several ranks, as does every test that takes `ranks`")


def pytest_itemcollected(item):
    if "ranks" in getattr(item, "fixturenames", ()):
        item.add_marker("mpi")
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if params.get("host", params.get("trtllm_host")) in hosts.TRTLLM_HOSTS:
        item.add_marker("on_tensorrt_llm")


def pytest_generate_tests(metafunc):
    """`host` runs a test on every host that is present, and `trtllm_host` on those that run TensorRT-LLM."""
    chosen = metafunc.config.getoption("host") or hosts.DEFAULT_HOSTS
    for name, candidates in (("host", hosts.HOSTS), ("trtllm_host", hosts.TRTLLM_HOSTS)):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, [host for host in hosts.present(candidates) if host in chosen])


@pytest.fixture(scope="session")
def engines():
    pool = EnginePool()
    yield pool
    pool.close()


@pytest.fixture(autouse=True)
def _pause_unused_engines(engines):
    yield
    engines.pause_unused()


@pytest.fixture(params=DEFAULT_RANKS)
def ranks(request):
    """`LLM(...)` arguments for TP2, then PP2. For four ranks: parametrise it indirectly with "tp2pp2"."""
    return RANKS[request.param]
