"""What fits waits for room; what never can is refused at once, by name."""

import re
import time
from unittest import mock

import pytest

from tests.harness import models, oracle
from tests.harness.requests import Request, answer_of, generate, sampling_params

from .engine_state import assert_idle, assert_served, counting, executor_of, loop_error
from .odd_models import WINDOW, sliding_model  # noqa: F401

#: Twenty blocks of 32 tokens.
TIGHT = {"max_seq_len": 256, "kv_cache_config": {"max_tokens": 640}}
PLAIN = Request(models.prompt(0), max_tokens=4)
BEAMS = Request(models.prompt(1), 3, max_tokens=4)


def long(seed, prompt_len, width, max_tokens=5):
    return Request(models.prompt(seed, prompt_len), width, max_tokens=max_tokens, ignore_eos=True)


def long_prompts():
    """They need the cache several times over. Some end on a block's edge, and some share a prefix."""
    shapes = [(128, 8), (250, 1), (192, 4), (218, 8), (129, 3), (224, 2), (160, 5), (233, 1)]
    return [long(index % 3, prompt_len, width) for index, (prompt_len, width) in enumerate(shapes)]


def assert_refused(engine, request, words, model="llama"):
    """The requests on either side of it are served."""
    before, refused, after = engine.generate([PLAIN, request, PLAIN])
    assert re.search(words, refused.error or ""), refused
    oracle.assert_matches(model, [PLAIN, PLAIN], [before, after])


def stalls(llm, requests, passes=300):
    """Whether the event loop goes round that many times with requests in it and nothing to run."""
    executor = executor_of(llm)
    with mock.patch.object(executor, "_schedule", wraps=executor._schedule) as schedule:
        for request in requests:
            llm.generate_async(request.prompt, sampling_params(llm, **request.fields))
        while schedule.call_count < passes and executor.worker_thread.is_alive():
            time.sleep(0.05)
    return len(executor.active_requests) == len(requests) and executor.num_scheduled_requests == 0


def without_admission(engines, host, function, requests, **arguments):
    """Runs `function` on an engine that it leaves broken."""
    engine = engines.get(host, disable=("admission", "launch_guards"), cuda_graph_config=None, **arguments)
    try:
        return engine.call(function, requests)
    finally:
        engine.discard()


@pytest.mark.parametrize("reuse", [False, True], ids=["no_reuse", "reuse"])
@pytest.mark.parametrize("chunked", [False, True], ids=["whole", "chunked"])
def test_long_prompts_of_mixed_widths_wait_for_room(host, engines, chunked, reuse):
    cache = TIGHT["kv_cache_config"] | ({} if reuse else {"enable_block_reuse": False})
    chunks = {"enable_chunked_prefill": True, "max_num_tokens": 96} if chunked else {}
    assert_served(engines.get(host, max_seq_len=256, kv_cache_config=cache, **chunks), long_prompts())


@pytest.mark.covers("admission")
def test_several_ranks_queue_and_refuse_alike(trtllm_host, engines, ranks):
    engine = engines.get(trtllm_host, **TIGHT, enable_chunked_prefill=True, max_num_tokens=96, **ranks)
    assert_refused(engine, long(0, 20, 8, 100), "KV cache")
    assert_served(engine, long_prompts())
    for _ in range(2):  # the second time, reuse turns the first chunk into the last
        assert_served(engine, [long(7, 160, 3)])


#: Upstream counts 9 blocks for each; with reuse each takes 16, as its beams have a last prompt block apiece.
UNDERCOUNTED = [long(seed, 32, 8, 30) for seed in range(2)]
LARGER = {"max_seq_len": 64, "kv_cache_config": {"max_tokens": 26 * 32}}


def test_beams_whose_prompt_fills_its_last_block_get_their_blocks(trtllm_host, engines):
    assert_served(engines.get(trtllm_host, **LARGER), UNDERCOUNTED)


def test_without_the_patch_they_end_the_loop(trtllm_host, engines):
    (error,) = without_admission(engines, trtllm_host, loop_error, UNDERCOUNTED, **LARGER)
    assert "No free blocks" in error


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (long(0, 300, 1), "300 tokens.*max_seq_len 256"),
        (long(0, 300, 4), "300 tokens.*max_seq_len 256"),
        (long(0, 20, 8, 100), r"needs \d+ tokens of KV cache.*holds 640.*kv_cache_config.max_tokens"),
    ],
    ids=["prompt", "beam_prompt", "cache"],
)
def test_what_can_never_fit_is_refused_by_name(host, engines, request_, words):
    engine = engines.get(host, **TIGHT)
    with counting(host, engine, "refusals", lambda count: count == 1):
        assert_refused(engine, request_, words)
    assert_idle(engine)


def test_a_prompt_beyond_max_seq_len_is_refused_with_chunked_prefill(host, engines):
    engine = engines.get(host, **TIGHT, enable_chunked_prefill=True, max_num_tokens=96)
    assert_refused(engine, long(0, 300, 1), "300 tokens.*max_seq_len 256")


FEW_TOKENS = {"max_num_tokens": 7, "enable_chunked_prefill": True, "max_batch_size": 2}


def test_a_width_above_max_num_tokens_is_refused(host, engines):
    assert_refused(engines.get(host, **FEW_TOKENS), long(0, 3, 8), "width 8.*max_num_tokens 7")


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (long(0, 8, 1), "8 tokens.*max_num_tokens to 32"),
        (Request([1], n=3, temperature=1.0, max_tokens=2), "3 sequences.*max_batch_size"),
    ],
    ids=["no_chunk_fits", "more_samples_than_slots"],
)
def test_what_no_pass_could_hold_is_refused(trtllm_host, engines, request_, words):
    assert_refused(engines.get(trtllm_host, **FEW_TOKENS), request_, words)


def test_without_the_patch_such_a_request_blocks_the_queue(trtllm_host, engines):
    arguments = FEW_TOKENS | {"max_num_tokens": 31, "max_seq_len": 64, "max_beam_width": 1}
    assert without_admission(engines, trtllm_host, stalls, [long(0, 40, 1)], **arguments)


@pytest.mark.parametrize("width", [1, 4])
def test_max_tokens_past_the_window_finishes_with_length(host, engines, width):
    (answer,) = engines.get(host, **TIGHT).generate([long(0, 250, width, 1000)])
    count = len(answer.tokens[0])
    assert count in (6, 7)  # under the overlap scheduler upstream allows a plain request one more
    oracle.assert_matches("llama", [long(0, 250, width, count)], [answer])
    assert {output.finish_reason for output in answer.outputs} == {"length"}


def test_without_max_tokens_beams_run_as_far_as_the_cache_allows(host, engines):
    (answer,) = engines.get(host, **TIGHT).generate([long(0, 20, 8, None)])
    count = len(answer.tokens[0])
    assert count >= 44
    oracle.assert_matches("llama", [long(0, 20, 8, count)], [answer])


def pads(llm):
    return executor_of(llm).model_engine.cuda_graph_runner.padding_dummy_request is not None


@pytest.mark.parametrize(
    ("width", "max_seq_len", "cache", "hog"),
    [(1, 512, 256, long(0, 250, 1, 6)), (2, 96, 192, long(0, 7, 2, 80))],
    ids=["plain", "beams"],
)
def test_padding_gives_way_to_a_request_that_needs_the_whole_cache(
    trtllm_host, engines, width, max_seq_len, cache, hog
):
    graphs = {"batch_sizes": [2], "enable_padding": True}
    arguments = {"max_seq_len": max_seq_len, "kv_cache_config": {"max_tokens": cache}}
    engine = engines.get(trtllm_host, max_beam_width=width, cuda_graph_config=graphs, **arguments)
    small = [long(seed, 7, 1) for seed in range(3)]
    assert_served(engine, [*small, hog, *small])
    assert_served(engine, small)
    assert engine.call(pads)


GREEDY_POLICY = {"scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"}, "max_beam_width": 4}
GREEDY_POLICY |= {"max_seq_len": 64, "kv_cache_config": {"max_tokens": 96 * 4}}
#: All start together under that policy, and then each beam asks for a second block.
GROWING = [long(seed, 28, width, 10) for seed, width in enumerate([1, 4, 1, 4, 2, 1])]


def test_beams_are_never_paused_under_max_utilization(trtllm_host, engines):
    assert_served(engines.get(trtllm_host, **GREEDY_POLICY), GROWING)


def pauses(llm, requests):
    executor, paused = executor_of(llm), []
    pause = executor._pause_requests
    executor._pause_requests = lambda batch: (paused.extend(batch), pause(batch))
    try:
        return generate(llm, requests), len(paused)
    finally:
        del executor._pause_requests


def test_plain_requests_are_still_paused_under_max_utilization(trtllm_host, engines):
    requests = [long(seed, 28, 1, 20) for seed in range(8)]
    answers, paused = engines.get(trtllm_host, **GREEDY_POLICY).call(pauses, requests)
    assert paused > 0
    assert [answer.tokens for answer in answers] == [oracle.expected_tokens("llama", one) for one in requests]


def test_beams_stay_within_the_window_of_a_cache_that_drops_blocks(trtllm_host, engines, sliding_model):  # noqa: F811
    cache = {"max_attention_window": [WINDOW, 160]}
    engine = engines.get(trtllm_host, sliding_model, attn_backend="TRTLLM", kv_cache_config=cache)
    assert_refused(engine, long(0, 40, 3, 9), f"sliding attention window of {WINDOW}", sliding_model)
    served = [long(0, 40, 3, 8), long(1, 40, 1, 50)]
    oracle.assert_matches(sliding_model, served, engine.generate(served))


def test_beams_are_refused_on_another_attention_backend(trtllm_host, engines):
    cache = {"tokens_per_block": 256}  # it uses one block a request, and 1.2.0rc1 doesn't see to that
    engine = engines.get(trtllm_host, attn_backend="VANILLA", cuda_graph_config=None, kv_cache_config=cache)
    assert_refused(engine, BEAMS, "attention backend VanillaAttention")


def what_bars_beams(llm):
    from tensorrt_llm._torch.pyexecutor.mamba_cache_manager import MambaHybridCacheManager

    from tensorrt_llm_ext.seams.features import what_bars_beams

    executor = executor_of(llm)
    caches = executor.kv_cache_manager, object.__new__(MambaHybridCacheManager)
    return [what_bars_beams(executor.model_engine, cache) for cache in caches]


def test_a_recurrent_cache_bars_beams(trtllm_host, engines):
    usual, hybrid = engines.get(trtllm_host).call(what_bars_beams)
    assert usual is None
    assert "recurrent, hybrid" in hybrid


def generate_as_if(llm, feature, requests):
    """The stand-in has no kernels for these, so only admission is shown such an engine."""
    import dataclasses

    from tensorrt_llm_ext.seams.features import what_bars_beams

    executor = executor_of(llm)
    config, cache = executor.model_engine.model.model_config.pretrained_config, executor.kv_cache_manager
    with_scales = cache.kv_cache_pool_pointers[..., None].repeat(1, 1, 2)
    with {
        "latent attention": mock.patch.multiple(config, create=True, kv_lora_rank=8, qk_rope_head_dim=8),
        "FP4 KV cache": mock.patch.object(cache, "kv_cache_pool_pointers", with_scales),
        "connector": mock.patch.object(executor.model_engine.llm_args, "kv_connector_config", object()),
    }[feature]:
        bar = what_bars_beams(executor.model_engine, cache)
    with mock.patch.object(
        executor.ext, "capacity", dataclasses.replace(executor.ext.capacity, bars_beams=bar)
    ):
        return generate(llm, requests)


@pytest.mark.parametrize("feature", ["latent attention", "FP4 KV cache", "connector"])
def test_beams_are_refused_where_they_could_not_inherit(trtllm_host, engines, feature):
    refused, served = engines.get(trtllm_host).call(generate_as_if, feature, [BEAMS, PLAIN])
    assert feature in refused.error
    oracle.assert_matches("llama", [PLAIN], [served])


ONE_SLOT = {"max_batch_size": 1, "max_beam_width": 4}
RUNNING = [long(seed, 7, 2, 40) for seed in range(2)]
QUEUED = [BEAMS, Request([1, 2], max_tokens=4, logprobs=1, prompt_logprobs=1)]


def abort_in_the_queue(llm, wait):
    futures = [llm.generate_async(one.prompt, sampling_params(llm, **one.fields)) for one in RUNNING + QUEUED]
    for future in futures[len(RUNNING) :]:
        future.abort()
    served = [answer_of(future) for future in futures[: len(RUNNING)]]
    served += generate(llm, [PLAIN])  # queued behind them, so answered after them
    aborted = futures[len(RUNNING) :]
    return served, [answer_of(future) if wait else future.queue.empty() for future in aborted]


def assert_aborts_are_answered(engine):
    served, aborted = engine.call(abort_in_the_queue, True)
    oracle.assert_matches("llama", [*RUNNING, PLAIN], served)
    for answer in aborted:
        assert not any(answer.tokens)
        assert {output.finish_reason for output in answer.outputs} == {"cancelled"}
    assert_idle(engine)


def test_a_request_aborted_in_the_queue_is_answered(host, engines):
    assert_aborts_are_answered(engines.get(host, **ONE_SLOT))


@pytest.mark.covers("queued_aborts")
def test_several_ranks_answer_it_too(trtllm_host, engines, ranks):
    assert_aborts_are_answered(engines.get(trtllm_host, **ONE_SLOT, **ranks))


def test_without_the_patch_it_is_never_answered(trtllm_host, engines):
    engine = engines.get(trtllm_host, disable=("queued_aborts",), **ONE_SLOT)
    _, unanswered = engine.call(abort_in_the_queue, False)
    assert unanswered == [True, True]


def test_a_refused_request_is_forgotten(trtllm_host, engines):
    def kept_results(llm):
        return len(llm._executor._results)

    engine = engines.get(trtllm_host)
    before = engine.call(kept_results)
    assert all(answer.error for answer in engine.generate([long(0, 200, 1, 4), Request([1], 9)]))
    assert engine.call(kept_results) <= before
