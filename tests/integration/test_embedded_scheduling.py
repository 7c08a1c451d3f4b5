"""The embedded host's scheduler and cache."""

import pytest
import torch

from tensorrt_llm_ext.embedded import KvCacheConfig, RequestError
from tensorrt_llm_ext.prompts import mixed_prompt
from tests.harness import models, oracle
from tests.harness.models import prompt
from tests.harness.requests import Request, generate

from .embedded_engines import assert_idle, params, record_passes, start


@pytest.mark.parametrize("model", ["llama", "qwen2", "gpt2"])
def test_mixed_widths_and_lengths_equal_transformers(model):
    requests = [
        Request(prompt(w, 3 + 37 * (w % 3) ** 3), w, max_tokens=10 + 3 * w) for w in (1, 4, 2, 1, 8, 5, 4)
    ]
    oracle.assert_matches(model, requests, generate(start(model), requests))


def test_widths_share_passes_and_beams_share_their_prompt(llm, monkeypatch):
    passes = record_passes(llm, monkeypatch)
    results = [llm.generate_async(prompt(w, 100), params(w, max_tokens=6, ignore_eos=True)) for w in (1, 8)]
    next(results[0])
    assert [sum(len(span.tokens) for span in spans) for spans in passes] == [200] + [9] * 5
    assert max(len(span.cells) for spans in passes for span in spans) <= 100 + 8 * 5


def test_overflow_in_one_requests_cache_reaches_no_other():
    llm = start()
    with torch.no_grad():
        llm._engine._model.module.get_input_embeddings().weight[399] = torch.nan
    good = [Request([5, 6], max_tokens=4), Request([5, 6], 2, max_tokens=4)]
    requests = [Request([399] * 9), Request([399] * 9, 2), Request(prompt(1, 30), max_tokens=4), *good]
    answers = generate(llm, requests)
    assert all("NaN" in answer.error for answer in answers[:2])
    oracle.assert_matches("llama", requests[2:], answers[2:])


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_the_engine_outlives_a_failed_pass(llm, monkeypatch, error):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch, pytest.raises(RequestError if error is MemoryError else error):
        patch.setattr(llm._engine._model.module.model.norm, "forward", fail)
        llm.generate([1, 2], params(2))
    requests = [Request(prompt(2), 3, max_tokens=5)]
    oracle.assert_matches("llama", requests, generate(llm, requests))


@pytest.mark.parametrize("chunked", [False, True])
def test_requests_wait_for_a_small_cache(chunked, monkeypatch):
    budget = 16 if chunked else 64
    llm = start(
        kv_cache_config=KvCacheConfig(max_tokens=150),
        max_batch_size=3,
        max_num_tokens=budget,
        enable_chunked_prefill=chunked,
    )
    passes = record_passes(llm, monkeypatch)
    requests = [
        Request(prompt(i, 60 - 7 * i), w, max_tokens=9) for i, w in enumerate((8, 1, 4, 4, 1, 2, 8, 1))
    ]
    oracle.assert_matches("llama", requests, generate(llm, requests))
    assert max(sum(len(span.tokens) for span in spans) for spans in passes) <= budget
    assert max(map(len, passes)) == 3
    assert max(len(store) for store in llm._engine.cache._stores.values()) <= 150
    assert_idle(llm)


def test_what_never_fits_is_refused_and_the_window_ends_a_request():
    llm = start(kv_cache_config={"max_tokens": 100}, max_num_tokens=64, max_seq_len=70)
    with pytest.raises(RequestError, match=r"needs 132 tokens.*holds 100.*kv_cache_config\.max_tokens"):
        llm.generate_async(prompt(0, 60), params(8, max_tokens=10))
    with pytest.raises(RequestError, match=r"65 tokens, more than max_num_tokens 64.*enable_chunked_prefill"):
        llm.generate_async(prompt(0, 65))
    for width, max_tokens in ((1, 10**9), (4, 10**9), (1, None)):
        answers = generate(llm, [Request(prompt(0, 60), width, max_tokens=max_tokens)])
        oracle.assert_matches("llama", [Request(prompt(0, 60), width, max_tokens=10)], answers)
    assert llm.generate(prompt(0, 60), params(8, max_tokens=None)).outputs[0].length == 6


def test_a_wide_request_that_fills_each_pass_holds_up_no_other():
    llm = start(max_num_tokens=8)
    wide = llm.generate_async(prompt(1), params(8, max_tokens=240, ignore_eos=True))
    llm.generate(prompt(2), params(max_tokens=4))
    wide.abort()
    assert wide.result().outputs[0].length <= 5
    with pytest.raises(RequestError, match="width 8 is above max_num_tokens 7"):
        start(max_num_tokens=7).generate([1], params(8))


def test_embedding_rows_survive_chunking_beside_other_requests():
    llm = start(max_num_tokens=5, enable_chunked_prefill=True)
    ids, table = prompt(5, 14), models.model("llama").get_input_embeddings().weight
    mixed = mixed_prompt(ids[:2], table[ids[2:11]], ids[11:])
    answers = generate(llm, [Request(ids, max_tokens=6), *(Request(mixed, w, max_tokens=6) for w in (1, 3))])
    oracle.assert_matches("llama", [Request(ids, w, max_tokens=6) for w in (1, 1, 3)], answers)
    echoed = llm.generate(mixed, params(max_tokens=1, exclude_input_from_output=False)).outputs[0]
    assert echoed.text == llm.tokenizer.decode(ids[:2] + ids[11:] + echoed.token_ids[14:])
