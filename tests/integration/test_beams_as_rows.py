"""Beams get what plain rows get: adapters, an FP8 cache, a layer's sliding window, mRoPE."""

from unittest import mock

import pytest

from tests.harness import Request, models, oracle, tree, variants

from .test_beam_inputs import steps_by_request
from .test_mixed_widths import record_passes

SMALL = {"max_beam_width": 4, "max_batch_size": 4, "cuda_graph_config": {"batch_sizes": [4]}}


def mixed(prompts, max_tokens=12):
    """The longest prompt crosses a block's edge."""
    return [
        Request(prompt, width, max_tokens=max_tokens, end_id=-1)
        for prompt, width in zip(prompts, (3, 1, 4), strict=True)
    ]


PROMPTS = [models.prompt(seed, length) for seed, length in enumerate((5, 9, 27))]


def test_each_beam_gets_its_requests_adapter(trtllm_host, engines):
    batch, numbers = mixed(PROMPTS), [1, None, 2]
    for graphs in (SMALL["cuda_graph_config"], None):
        engine = engines.get(trtllm_host, **SMALL | variants.LORA | {"cuda_graph_config": graphs})
        answers = variants.generate_with_adapters(engine, batch, numbers)
        for request, number, answer in zip(batch, numbers, answers, strict=True):
            oracle.assert_matches(variants.merged(number) if number else "llama", [request], [answer])


def test_an_fp8_cache(trtllm_host, engines):
    batch = mixed(PROMPTS)
    for request, answer in zip(
        batch, engines.get(trtllm_host, **SMALL, **variants.FP8).generate(batch), strict=True
    ):
        oracle.assert_same(answer, oracle.expected("llama", request, past_key_values=variants.Fp8Cache()))


def test_beams_outgrow_a_layers_sliding_window(trtllm_host, engines):
    batch = mixed(PROMPTS, max_tokens=3 * variants.WINDOW)
    engine = engines.get(trtllm_host, variants.sliding(), **SMALL, **variants.SLIDING)
    oracle.assert_matches(variants.sliding(), batch, engine.generate(batch))


def test_each_beam_gets_its_requests_mrope_positions(trtllm_host, engines):
    batch = mixed([variants.image_prompt(side, side) for side in (2, 3, 4)])
    engine = engines.get(trtllm_host, variants.qwen2_vl(), **SMALL)
    answers = engine.generate(batch)
    assert not engine.call(steps_by_request)
    assert [answer.tokens for answer in answers] == list(map(variants.expected_with_image, batch))


def model_inputs(llm, requests):
    """What the model is given in each generation pass, but for the tokens and the blocks."""
    engine, seen = llm._executor.engine.model_engine, []
    prepare = engine._prepare_inputs

    def prepare_inputs(*args):
        inputs, gather_ids = prepare(*args)
        metadata = inputs["attn_metadata"]
        if not metadata.num_contexts:
            tensors = (inputs["position_ids"], metadata.seq_lens, metadata.kv_lens_cuda_runtime)
            tensors += (metadata.prompt_lens_cuda_runtime, metadata.host_request_types_runtime)
            rest = sorted(inputs), inputs["input_ids"].shape, metadata.beam_width, metadata.cache_indirection
            seen.append((*(tensor.tolist() for tensor in tensors), *rest, metadata.is_cuda_graph))
        return inputs, gather_ids

    with mock.patch.object(engine, "_prepare_inputs", prepare_inputs):
        record_passes(llm, requests)
    return seen


@pytest.mark.parametrize("overlap", [True, False], ids=["overlap", "no_overlap"])
def test_the_model_cannot_tell_beams_from_plain_requests(trtllm_host, engines, overlap):
    """So what the stand-in can't run, such as quantised weights, serves beams as it serves plain requests."""
    engine = engines.get(trtllm_host, **({} if overlap else {"disable_overlap_scheduler": True}))
    fields = {"max_tokens": 9, "ignore_eos": True}
    beams = engine.call(model_inputs, [Request(PROMPTS[2], 5, **fields)])
    assert len(beams) == 8 + overlap * tree.passes_after_the_last(trtllm_host)
    assert beams == engine.call(model_inputs, [Request(PROMPTS[2], **fields)] * 5)
