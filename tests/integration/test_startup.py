"""Engines that upstream's warm-up or memory estimate can't start."""

import pytest

from tests.harness import hosts, models, oracle
from tests.harness.processes import EngineError
from tests.harness.requests import Request

from .engine_state import assert_served, executor_of
from .test_mixed_widths import record_passes

PADDED = {"batch_sizes": [1, 4, 8], "enable_padding": True}
FEW_TOKENS = {"max_beam_width": 4, "max_batch_size": 8, "max_num_tokens": 16, "cuda_graph_config": PADDED}
SMALL_CACHE = {"max_beam_width": 4, "max_seq_len": 128, "kv_cache_config": {"max_tokens": 512}}
#: Eight blocks of cache: not one for each beam.
VERY_WIDE = {"max_beam_width": 16, "max_seq_len": 256, "kv_cache_config": {"max_tokens": 256}}


def crowd(widths):
    return [Request(models.prompt(seed), width, max_tokens=6) for seed, width in enumerate(widths)]


def graph_rows(llm):
    return sorted(key[0] for key in executor_of(llm).model_engine.cuda_graph_runner.graphs)


def test_more_beams_than_max_num_tokens_start_and_serve(trtllm_host, engines):
    engine = engines.get(trtllm_host, **FEW_TOKENS)
    assert_served(engine, crowd([4] * 6 + [1, 2]))
    assert engine.call(graph_rows) == [1, 4, 8, 16]


def test_a_small_cache_starts_and_serves(host, engines):
    assert_served(engines.get(host, **SMALL_CACHE), crowd([4, 4, 1, 4, 3, 4]))


def test_a_small_cache_gets_every_graph_that_it_can_hold(trtllm_host, engines):
    assert engines.get(trtllm_host, **SMALL_CACHE).call(graph_rows) == [*range(1, 9), 12, 16]


def test_no_batch_is_padded_up_to_a_graph_that_was_captured_for_shorter_requests(trtllm_host, engines):
    engine = engines.get(trtllm_host, **SMALL_CACHE, cuda_graph_config=PADDED)
    # The graph of 16 rows leaves 32 positions for the longest request, and that of 8 leaves all 128.
    for prompt_len, widths, in_graphs in ((20, [3, 3, 3], True), (60, [3, 3, 3], False), (100, [3, 3], True)):
        requests = [Request(models.prompt(9, prompt_len), widths[0], max_tokens=3), *crowd(widths[1:])]
        answers, passes = engine.call(record_passes, requests)
        oracle.assert_matches("llama", requests, answers)
        assert passes[1] == [0, widths, 1, in_graphs]


@pytest.mark.covers("startup")
def test_a_small_cache_starts_on_several_ranks(trtllm_host, engines, ranks):
    longest = Request(models.prompt(9, 120), max_tokens=8, ignore_eos=True)
    assert_served(
        engines.get(trtllm_host, **SMALL_CACHE, **ranks, cuda_graph_config={}),
        [*crowd([4, 4, 1, 4, 3]), longest],
    )


def test_a_wide_engine_leaves_a_narrow_request_the_whole_cache(host, engines):
    longest = Request(models.prompt(1, 250), max_tokens=6, ignore_eos=True)
    assert_served(engines.get(host, **VERY_WIDE), [longest, *crowd([7, 1])])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(FEW_TOKENS, "max_num_tokens"), (SMALL_CACHE, "exceeds the KV cache"), (VERY_WIDE, "Impossible to fit")],
    ids=["few_tokens", "small_cache", "very_wide"],
)
def test_upstream_fails_to_start(trtllm_host, engines, arguments, message):
    engine = engines.get(trtllm_host, overlay=False, sampler_type="TorchSampler", **arguments)
    with pytest.raises(EngineError, match=message):
        engine.generate([])


def test_without_the_patch_a_wide_engine_cuts_a_narrow_request(trtllm_host, engines):
    arguments = {"max_seq_len": 256, "kv_cache_config": {"max_tokens": 1024}, "cuda_graph_config": None}
    engine = engines.get(trtllm_host, disable=("startup",), max_num_tokens=90, **arguments)
    requests = [Request(models.prompt(1, 90), max_tokens=20, ignore_eos=True)]
    if hosts.before_1_3():  # it cuts deeper, below the length of its own warm-up
        with pytest.raises(EngineError, match=r"maximum supported length \(64\)"):
            engine.generate(requests)
    else:
        assert len(engine.generate(requests)[0].tokens[0]) == 6


def what_the_estimate_held(llm, model, arguments):
    """Starts a second engine, and notes its graphs and padding while memory is measured and afterwards."""
    from unittest import mock

    from tensorrt_llm._torch.pyexecutor._util import KvCacheCreator

    def holdings(executor):
        runner = executor.model_engine.cuda_graph_runner
        return sorted(key[0] for key in runner.graphs), runner.padding_dummy_request is not None

    seen, measure = [], KvCacheCreator.configure_kv_cache_capacity

    def watch(creator, executor):
        seen.append(holdings(executor))
        measure(creator, executor)

    with mock.patch.object(KvCacheCreator, "configure_kv_cache_capacity", watch):
        second = type(llm)(model, **arguments)
    with second:
        return [*seen, holdings(executor_of(second))]


def test_graphs_and_padding_are_there_when_memory_is_measured(trtllm_host, engines):
    # Few tokens and a short window give the estimate the smallest cache that upstream ever makes for it.
    arguments = {"max_beam_width": 8, "max_batch_size": 8, "max_num_tokens": 64, "max_seq_len": 40}
    arguments |= {"cuda_graph_config": PADDED, "kv_cache_config": {"max_tokens": 8192}}
    during, after = engines.get(trtllm_host).call(what_the_estimate_held, models.path("llama"), arguments)
    assert during == after == ([1, 4, *range(8, 65, 8)], True)
