"""Upstream alone on the stand-in: LoRA, an FP8 cache, a sliding window and mRoPE give the right tokens."""

import pytest

from tests.harness import hosts, models, oracle, variants
from tests.harness.requests import Request

from .test_standin_engine import EAGER, PADDED_GRAPHS, assert_exact, plain_engine

pytestmark = pytest.mark.skipif(hosts.why_absent("source") is not None, reason="needs upstream's source")


def plain(prompt, width=1):
    return Request(prompt, width, max_tokens=10, end_id=-1)


def test_each_request_gets_its_own_adapter_in_prefill_and_under_graphs(engines):
    batch, numbers = [plain(models.prompt(0, 40))] * 3, [2, None, 1]
    names = [variants.merged(number) if number else "llama" for number in numbers]
    expected = [oracle.expected_tokens(name, batch[0]) for name in names]
    assert len(set(map(str, expected))) == 3
    engine = plain_engine(engines, **variants.LORA, **PADDED_GRAPHS)
    for _ in range(2):  # the second run reuses blocks, but not another adapter's
        answers = variants.generate_with_adapters(engine, batch, numbers)
        assert [answer.tokens for answer in answers] == expected


def test_native_beams_trip_loras_check_of_rows(engines):
    engine = plain_engine(engines, width=2, **variants.LORA, **EAGER)
    (answer,) = variants.generate_with_adapters(engine, [plain(models.prompt(0), 2)], [1])
    assert "lora tokens 1 input tokens 2" in answer.error


def test_an_fp8_cache_rounds_keys_and_values(engines):
    batch = [plain(models.prompt(length, length)) for length in (5, 37)]
    expected = [oracle.expected_tokens("llama", r, past_key_values=variants.Fp8Cache()) for r in batch]
    assert expected != [oracle.expected_tokens("llama", request) for request in batch]
    engine = plain_engine(engines, **variants.FP8, **PADDED_GRAPHS)
    for _ in range(2):
        assert [answer.tokens for answer in engine.generate(batch)] == expected


def test_a_sliding_window_over_a_full_cache(engines):
    engine = plain_engine(engines, variants.sliding(), **variants.SLIDING, **PADDED_GRAPHS)
    assert engine.call(lambda llm: llm._executor.engine.kv_cache_manager.max_attention_window_vec) >= [160]
    assert_exact(engine, variants.sliding(), max_tokens=24)


def test_mrope_gives_each_row_its_own_positions(engines):
    batch = [plain(variants.image_prompt(side, side)) for side in (2, 4, 3)]
    engine = plain_engine(engines, variants.qwen2_vl(), **PADDED_GRAPHS)
    assert [answer.tokens for answer in engine.generate(batch)] == list(
        map(variants.expected_with_image, batch)
    )


def test_native_float32_prefill_ignores_reused_tokens(engines):
    engine = plain_engine(engines, env={"STANDIN_NATIVE_FLOAT32": "1"}, **EAGER)
    request = plain(models.prompt(0, 40))
    (first,), (second,) = engine.generate([request]), engine.generate([request])
    assert first.tokens == oracle.expected_tokens("llama", request)
    assert second.cached_tokens >= 32 and second.tokens != first.tokens
