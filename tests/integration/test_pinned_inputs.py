"""Under the overlap scheduler the host prepares a pass while the GPU may not have begun the one before."""

import pytest
import torch

from tests.harness import Request, models, oracle
from tests.harness.requests import generate

from .engine_state import executor_of

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="only a real GPU can fall behind")


def turnover(widths):
    """More requests than slots, so that a row of the batch changes hands from pass to pass."""
    return [
        Request(models.prompt(400 + seed, 3 + 3 * seed), width, max_tokens=2 + seed % 4, ignore_eos=True)
        for seed, width in enumerate(widths * (12 // len(widths)))
    ]


def generate_on_a_lagging_gpu(llm, requests):
    engine = executor_of(llm).model_engine
    prepare = engine._prepare_inputs

    def held_up(*args, **kwargs):
        torch.cuda._sleep(200_000_000)  # about 0.1 s, as when another process has the GPU
        return prepare(*args, **kwargs)

    engine._prepare_inputs = held_up
    try:
        return generate(llm, requests)
    finally:
        del engine._prepare_inputs


@needs_gpu
@pytest.mark.parametrize("widths", [[1], [1, 2, 8]], ids=str)
def test_each_pass_keeps_its_own_inputs(trtllm_host, engines, widths):
    engine, requests = engines.get(trtllm_host, max_beam_width=max(widths)), turnover(widths)
    oracle.assert_matches("llama", requests, engine.call(generate_on_a_lagging_gpu, requests))


@needs_gpu
def test_upstream_alone_mixes_them_up(trtllm_host, engines):
    engine, requests = engines.get(trtllm_host, overlay=False, max_beam_width=1), turnover([1])
    answers = engine.call(generate_on_a_lagging_gpu, requests)
    engine.discard()  # its cache now holds wrong values
    right = [oracle.expected_tokens("llama", request) for request in requests]
    assert any(answer.error or answer.tokens != tokens for answer, tokens in zip(answers, right, strict=True))


def generate_and_note_the_order(llm, requests):
    """The answers, and rank 0's waits, refills and records in the order in which they came."""
    executor, events = executor_of(llm), []
    state, cache = executor.ext, executor.kv_cache_manager
    if is_native := not hasattr(cache, "copy_batch_block_offsets"):  # attention asks it, in several parts
        cache = cache.impl
    event, refill = state.inputs_sent, cache.copy_batch_block_offsets

    class Noting:
        def synchronize(self):
            events.append("wait")
            event.synchronize()

        def record(self):
            events.append("record")
            event.record()

    def note_and_refill(*args):
        if not (is_native and events[-1:] == ["refill"]):
            events.append("refill")
        refill(*args)

    state.inputs_sent, cache.copy_batch_block_offsets = Noting(), note_and_refill
    try:
        return generate(llm, requests), events
    finally:
        state.inputs_sent = event
        del cache.copy_batch_block_offsets


@pytest.mark.covers("pinned_inputs")
def test_every_refill_waits_for_the_last_copies_on_several_ranks(trtllm_host, engines, ranks):
    requests = turnover([1, 2, 8])
    answers, events = engines.get(trtllm_host, **ranks).call(generate_and_note_the_order, requests)
    oracle.assert_matches("llama", requests, answers)
    assert events[:30] == ["wait", "refill", "record"] * 10
