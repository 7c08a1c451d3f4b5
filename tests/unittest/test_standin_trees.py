"""The stand-in follows the tree that it is given. Older ones lie beside the usual one."""

import contextlib

import pytest

from tests.harness import hosts
from tests.harness.engines import EnginePool

from .test_standin_engine import PADDED_GRAPHS, assert_exact


def what_is_bound(llm):
    import tensorrt_llm
    from tensorrt_llm.bindings.internal import batch_manager

    places = {
        "prompt_ignore_length": tensorrt_llm.bindings.executor.SamplingConfig,
        "state_value": batch_manager.LlmRequest,
        "get_unique_primary_pool": batch_manager.KVCacheManager,
        "get_primary_pool_data": batch_manager.KVCacheManager,
        "steady_clock_now": tensorrt_llm.bindings,
        "no_such_name": tensorrt_llm.bindings,
    }
    return tensorrt_llm.__version__, {name for name, owner in places.items() if hasattr(owner, name)}


@pytest.mark.parametrize(
    ("version", "bound"),
    [
        ("1.2.0rc2", {"get_primary_pool_data", "get_unique_primary_pool", "steady_clock_now"}),
        ("1.2.0rc1", {"get_primary_pool_data", "get_unique_primary_pool", "steady_clock_now"}),
        ("1.0.0", {"get_primary_pool_data"}),
    ],
    ids=["1.2.0rc2", "1.2.0rc1", "1.0.0"],
)
def test_upstream_alone_gives_the_tokens_of_transformers(monkeypatch, version, bound):
    root = hosts.source_root().with_name(f"{hosts.source_root().name}-{version}")
    if not root.is_dir():
        pytest.skip(f"needs the source of {version} in {root}")
    monkeypatch.setenv("TRTLLM_SOURCE", str(root))
    chunks = {"enable_chunked_prefill": True, "max_num_tokens": 32}
    with contextlib.closing(EnginePool()) as pool:
        engine = pool.get(
            "source", overlay=False, max_beam_width=1, max_batch_size=4, **chunks, **PADDED_GRAPHS
        )
        assert engine.call(what_is_bound) == (version, bound)
        assert_exact(engine)
