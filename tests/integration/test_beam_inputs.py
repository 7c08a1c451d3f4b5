"""The model is given the same inputs whether the engine reads every row, a request's first, or none."""

import collections
from unittest import mock

import pytest

from tests.harness import Request, models, oracle, tree

from .engine_state import executor_of
from .test_mixed_widths import record_passes

#: Long enough to take an engine past its first passes, of which some are read in full.
WARM_UP = [Request(models.prompt(0), 2, max_tokens=50, ignore_eos=True)]
#: They end at different steps, cross a block's edge, and leave graphs with and without padding.
FIRST = [
    Request(models.prompt(seed, 20 + 3 * seed), width, max_tokens=10 + 4 * seed, ignore_eos=True)
    for seed, width in enumerate((5, 1, 8, 1, 2))
]
LATE = [Request(models.prompt(9, 11), 3, max_tokens=6, ignore_eos=True)]


def watched(llm):
    """The answers, and for each pass: what the model is given, and the generation rows that upstream read."""
    engine, given, read = llm._executor.engine.model_engine, [], []
    prepare, has_helix = engine._prepare_inputs, type(engine.mapping).has_cp_helix
    calls = collections.Counter()

    def count_row(mapping):  # upstream asks this for each row
        calls["rows"] += 1
        return has_helix(mapping)

    def prepare_inputs(batch, *args):
        calls.clear()
        inputs, gather_ids = prepare(batch, *args)
        metadata = inputs["attn_metadata"]
        padding = sum(row.is_cuda_graph_dummy for row in batch.generation_requests)
        tokens = inputs["input_ids"].tolist()
        tensors = (inputs["position_ids"], metadata.seq_lens, metadata.seq_lens_cuda)
        tensors += (metadata.kv_lens_cuda_runtime, metadata.prompt_lens_cuda_runtime)
        sizes = len(tokens), metadata.num_generations, metadata.num_tokens, metadata.is_cuda_graph
        rest = sorted(inputs), gather_ids, dict(engine.iter_states), inputs["input_ids"].dtype
        given.append((tokens[: len(tokens) - padding], *(each.tolist() for each in tensors), sizes, rest))
        read.append(calls["rows"])
        return inputs, gather_ids

    record_passes(llm, WARM_UP)
    with (
        mock.patch.object(engine, "_prepare_inputs", prepare_inputs),
        mock.patch.object(type(engine.mapping), "has_cp_helix", count_row),
    ):
        answers, _ = record_passes(llm, FIRST, LATE)
    return answers, given, read


@pytest.mark.parametrize("graphs", [{}, {"cuda_graph_config": None}], ids=["graphs", "eager"])
def test_the_inputs_are_those_of_upstream_which_reads_every_row(trtllm_host, engines, graphs):
    _, expected, in_full = engines.get(trtllm_host, disable=["beam_inputs"], **graphs).call(watched)
    answers, given, read = engines.get(trtllm_host, **graphs).call(watched)
    oracle.assert_matches("llama", FIRST + LATE, answers)
    assert given == expected
    once_a_pass = in_full[0]  # the first pass has no generation row
    assert in_full[1] - once_a_pass >= sum(request.fields.get("n", 1) for request in FIRST)
    assert max(read) - once_a_pass <= len(FIRST + LATE) + 1  # the padding has a first row too
    assert graphs or read.count(0) > len(read) / 2


def steps_by_request(llm):
    return executor_of(llm).ext.counts["steps.beam_inputs"]


def test_plain_requests_are_left_to_upstream(trtllm_host, engines):
    engine, plain = engines.get(trtllm_host), [Request(models.prompt(seed)) for seed in range(3)]
    before = engine.call(steps_by_request)
    oracle.assert_matches("llama", plain, engine.generate(plain))
    assert engine.call(steps_by_request) == before


def test_an_engines_first_passes_go_each_way(trtllm_host, engines):
    """So the start-up check also finds a fault in how upstream reads the rows that we seldom leave to it."""
    engine = engines.get(trtllm_host, max_batch_size=1, max_beam_width=2, max_seq_len=64)
    engine.generate([Request(models.prompt(0), 2, max_tokens=10, ignore_eos=True)])
    assert engine.call(steps_by_request) == 6 + tree.passes_after_the_last(trtllm_host)


@pytest.mark.covers("beam_inputs")
def test_on_two_ranks(trtllm_host, engines, ranks):
    engine = engines.get(trtllm_host, **ranks)
    before = engine.call(steps_by_request)
    oracle.assert_matches("llama", FIRST, engine.generate(FIRST))
    # A pipeline has its tokens on the host.
    assert (engine.call(steps_by_request) > before) == (ranks.get("pipeline_parallel_size", 1) == 1)
