"""Under tensor and pipeline parallelism the ranks stay in step, and the answers are `transformers`'."""

import re
import time

import pytest
import torch

from tests.harness import Request, answer_of, models, oracle, sampling_params, tree
from tests.harness.ranks import on_every_rank
from tests.harness.requests import generate

from . import embedding_prompts
from . import processor_samples as samples
from .parallel.watch import assert_ranks_agree, free_blocks, watched
from .test_beam_search import logits_along

#: Prompts go in chunks, and not all beams fit in one pass.
TIGHT = {"max_num_tokens": 16, "enable_chunked_prefill": True, "kv_cache_config": {"tokens_per_block": 8}}


def mixed_requests(max_tokens):
    # More than there are slots, so that slots are used again.
    return [
        Request(models.prompt(seed, 3 + 4 * seed), width, max_tokens=max_tokens + seed % 4, ignore_eos=True)
        for seed, width in enumerate([1, 8, 3, 3, 2, 1, 8, 5, 3, 1])
    ]


def generate_in_step(engine, requests):
    answers, steps = engine.call(watched, generate, requests)
    assert_ranks_agree(steps)
    return answers, steps[0]


@pytest.mark.covers("worker_startup", "beam_sampler", "mixed_widths")
def test_mixed_widths(trtllm_host, engines, ranks):
    requests = mixed_requests(12)
    answers, steps = generate_in_step(engines.get(trtllm_host, **ranks), requests)
    oracle.assert_matches("llama", requests, answers)
    assert {width for step in steps for width in step.widths} == {1, 2, 3, 5, 8}
    assert max(len(set(step.widths)) for step in steps) > 2


@pytest.mark.covers("beam_sampler")
def test_hypotheses_that_end_early(trtllm_host, engines, ranks):
    stops = {"stop_token_ids": list(range(1, 25)), "max_tokens": 20}
    requests = [
        Request(models.prompt(1), 4, **stops),
        Request(models.prompt(2), 4, length_penalty=1.0, early_stopping=0, logprobs=2, **stops),
        Request(models.prompt(3), 3, length_penalty=2.0, early_stopping=2, **stops),
        Request(models.prompt(4), 2, max_tokens=1),
        Request(models.prompt(5), **stops),
    ]
    answers, _ = generate_in_step(engines.get(trtllm_host, **ranks), requests)
    oracle.assert_matches("llama", requests, answers)
    assert "stop" in {output.finish_reason for output in answers[0].outputs}


@pytest.mark.parametrize("ranks", ["pp2"], indirect=True)
def test_the_message_does_not_grow_with_the_length(trtllm_host, engines, ranks):
    request = Request(models.prompt(0), 8, max_tokens=100, ignore_eos=True)
    answers, steps = generate_in_step(engines.get(trtllm_host, **ranks), [request])
    oracle.assert_matches("llama", [request], answers)
    assert len(steps) == 100
    assert len({step.message_bytes for step in steps}) == 1
    assert steps[0].message_bytes < 1024


def test_requested_logits(trtllm_host, engines, ranks):
    asked = {"max_tokens": 5, "return_generation_logits": True, "return_context_logits": True}
    # Prompts of its own: upstream returns no context logits for what it finds in the prefix cache.
    requests = [Request(models.prompt(seed), width, **asked) for seed, width in enumerate((3, 1, 2), 7100)]
    answers, _ = generate_in_step(engines.get(trtllm_host, **ranks), requests)
    oracle.assert_matches("llama", requests, answers)
    for request, answer in zip(requests, answers, strict=True):
        for output in answer.outputs:
            with torch.inference_mode():
                right = models.model("llama")(torch.tensor([request.prompt + output.token_ids])).logits[0]
            length = len(request.prompt)
            torch.testing.assert_close(answer.context_logits, right[:length], atol=1e-3, rtol=0)
            torch.testing.assert_close(output.generation_logits, right[length - 1 : -1], atol=1e-3, rtol=0)


def test_plain_logprobs_beside_a_request_without(trtllm_host, engines, ranks):
    requests = [Request(models.prompt(seed), max_tokens=4, logprobs=k) for seed, k in enumerate((2, None, 3))]
    answers, _ = generate_in_step(engines.get(trtllm_host, **ranks), requests)
    oracle.assert_matches("llama", requests, answers)
    for request, answer in zip(requests[::2], answers[::2], strict=True):
        scores = logits_along(request.prompt, answer.tokens[0]).log_softmax(dim=1)
        values, tokens = (part.tolist() for part in scores.topk(request.fields["logprobs"]))
        right = [
            pytest.approx(dict(zip(*row, strict=True)), abs=1e-3) for row in zip(tokens, values, strict=True)
        ]
        assert answer.outputs[0].logprobs == right


def abort_some(llm, doomed, others):
    """Aborts each doomed request a little later than the one before, while the others run or wait."""
    futures = [
        llm.generate_async(request.prompt, sampling_params(llm, **request.fields))
        for request in doomed + others
    ]
    for future in futures[: len(doomed)]:
        future.abort()
        time.sleep(0.08)
    return [answer_of(future) for future in futures]


def check_aborts(engine):
    doomed = [
        Request(models.prompt(seed, 30), width, max_tokens=128, ignore_eos=True)
        for seed, width in enumerate((4, 3, 1, 8, 3))
    ]
    others = mixed_requests(6)
    before = engine.call(lambda _: on_every_rank(free_blocks))
    answers, steps = engine.call(watched, abort_some, doomed, others)
    assert_ranks_agree(steps)
    for answer in answers[: len(doomed)]:
        assert answer.error is None
        assert {output.finish_reason for output in answer.outputs} == {"cancelled"}
    oracle.assert_matches("llama", others, answers[len(doomed) :])
    assert engine.call(lambda _: on_every_rank(free_blocks)) == before


def test_aborts(trtllm_host, engines, ranks):
    check_aborts(engines.get(trtllm_host, **ranks))


def test_a_refused_request_leaves_the_ranks_in_step(trtllm_host, engines, ranks):
    good = mixed_requests(4)[:3]
    bad = [Request([1, 2], 9), Request([1, models.VOCAB_SIZE + 5], 2)]
    answers, _ = generate_in_step(engines.get(trtllm_host, **ranks), bad + good)
    assert "max_beam_width 8" in answers[0].error
    assert "range" in answers[1].error
    oracle.assert_matches("llama", good, answers[2:])


@pytest.mark.covers("skipped_steps", "mixed_widths")
def test_chunked_prefill_and_requests_that_sit_out_passes(trtllm_host, engines, ranks):
    requests = mixed_requests(6) + [Request(models.prompt(seed), 8, max_tokens=6) for seed in range(3)]
    answers, steps = generate_in_step(engines.get(trtllm_host, **ranks, **TIGHT), requests)
    oracle.assert_matches("llama", requests, answers)
    assert any(step.left_out for step in steps)


def repeated(engine, *widths):
    """The prompt takes two chunks at first, and one once its blocks are in the cache."""
    fields = {"max_tokens": 6, "return_generation_logits": True}
    requests = [Request(models.prompt(99, 20), width, **fields) for width in widths]
    answers = [engine.generate([request])[0] for request in requests]
    oracle.assert_matches("llama", requests, answers)
    return [answer.outputs[0].generation_logits for answer in answers]


@pytest.mark.covers("pipeline_reuse")
def test_a_prompt_that_block_reuse_shortens_to_one_chunk(trtllm_host, engines, ranks):
    first, again, _ = repeated(engines.get(trtllm_host, **ranks, **TIGHT), 1, 1, 3)
    torch.testing.assert_close(again, first, atol=1e-3, rtol=0)


def test_aborts_during_chunked_prefill(trtllm_host, engines, ranks):
    check_aborts(engines.get(trtllm_host, **ranks, **TIGHT))


@pytest.mark.parametrize("ranks", ["pp2"], indirect=True)
def test_upstream_takes_the_first_step_of_such_a_prompt_twice(trtllm_host, engines, ranks):
    if not tree.lists_last_chunks(trtllm_host):
        pytest.skip("this TensorRT-LLM keeps no list of last chunks")
    small = {"max_beam_width": 1, "max_seq_len": 32, "cuda_graph_config": None}
    engine = engines.get(trtllm_host, disable=["pipeline_reuse", "beam_sampler"], **ranks, **TIGHT, **small)
    first, again = repeated(engine, 1, 1)
    torch.testing.assert_close(again[1:6], first[:5], atol=1e-3, rtol=0)  # each row is one place late


@pytest.mark.parametrize("ranks", ["tp2pp2"], indirect=True)
def test_everything_at_once_on_four_ranks(trtllm_host, engines, ranks):
    def with_processor(processor):
        return [
            Request(models.prompt(width, 20), width, max_tokens=6, logits_processor=processor)
            for width in (1, 3)
        ]

    served = [*mixed_requests(4)[:5], *embedding_prompts.crowd(0)[::2]]
    # Ranks 2 and 3 sample. The first of them masks, and the second adds noise that must not count.
    masked = with_processor(samples.history_mask) + with_processor(samples.MaskOnRanks([2]))
    failing = with_processor(samples.Raises([3]))
    guided = [Request([5, 6], width, max_tokens=8, guided_decoding={"regex": "[0-9]{3}"}) for width in (1, 4)]
    sampled = Request([7, 8], max_tokens=6, ignore_eos=True, n=2, temperature=1.5, top_k=50)

    engine = engines.get(trtllm_host, **ranks, **TIGHT)
    answers, _ = generate_in_step(engine, [*failing, *masked, *served, *guided, sampled])
    answers = iter(answers)
    for _ in failing:
        assert "no such rhyme" in next(answers).error
    for request in masked:
        oracle.assert_same(next(answers), oracle.expected("llama", request, **samples.HISTORY_MASK), request)
    for request in served:
        oracle.assert_same(next(answers), embedding_prompts.expected("llama", request), request.fields)
    for _ in guided:
        assert all(re.fullmatch("[0-9]{3}", output.text) for output in next(answers).outputs)
    assert [len(tokens) for tokens in next(answers).tokens] == [6, 6]
    check_aborts(engine)
