"""Unusual fields and their combinations: served alike on every host, or refused with no harm to others."""

import numpy as np
import pytest
import torch

from tests.harness import Request, models, oracle, tree

from .test_beam_search import likely_tokens, logits_along, straddling_stop_string
from .test_streaming import stream

PROMPT = models.prompt(1)


def test_a_search_of_one_beam_streams_like_a_plain_request(host, engines):
    request = Request(PROMPT, max_tokens=8, use_beam_search=True, logprobs=tree.fewest_logprobs(host))
    (total,), _ = engines.get(host).call(stream, request)
    assert [total["token_ids"]] == oracle.expected_tokens("llama", request)
    assert [list(entries) for entries in total["logprobs"]] == [[token] for token in total["token_ids"]]


@pytest.mark.parametrize(
    "fields", [{"beam_width_array": [2, 4]}, {"beam_width_array": [1], "use_beam_search": True}], ids=str
)
def test_beam_width_array_has_no_effect_at_width_one(host, engines, fields):
    requests = [Request(PROMPT, max_tokens=8, **fields)]
    oracle.assert_matches("llama", requests, engines.get(host).generate(requests))


def test_beam_width_array_with_one_sequence_returned(host, engines):
    request = Request(PROMPT, max_tokens=8, use_beam_search=True, beam_width_array=[4], logprobs=0)
    (total,), _ = engines.get(host).call(stream, request)
    assert total["token_ids"] == oracle.expected_tokens("llama", Request(PROMPT, 4, max_tokens=8))[0]
    assert len(total["logprobs"]) == 8


def test_the_shortest_answers(host, engines):
    one_token, no_room = Request(PROMPT, 3, max_tokens=1), Request(models.prompt(1, 159), 3, max_tokens=9)
    answers = engines.get(host).generate([one_token, no_room])
    oracle.assert_matches("llama", [one_token, Request(no_room.prompt, 3, max_tokens=1)], answers)


@pytest.mark.parametrize("width", [1, 4])
def test_a_stop_string_beside_a_given_end_id(host, engines, width):
    stop = straddling_stop_string(PROMPT) if width > 1 else "my"
    requests = [Request(PROMPT, width, max_tokens=14, stop=stop, **end) for end in ({}, {"end_id": 0})]
    implied, given = engines.get(host).generate(requests)
    assert given.tokens == implied.tokens
    assert stop in [output.stop_reason for output in given.outputs]


def test_a_prompt_in_the_output_is_not_taken_for_generated_text(host, engines):
    tokenizer = models.tokenizer("llama")
    prompt = tokenizer.encode("the quick fox")
    fields = {"max_tokens": 8, "stop": ["quick", "own"], "logprobs": 0, "return_generation_logits": True}
    requests = [Request(prompt, 4, exclude_input_from_output=flag, **fields) for flag in (True, False)]
    without, with_prompt = engines.get(host).generate(requests)
    assert with_prompt.tokens == [prompt + tokens for tokens in without.tokens]
    assert "own" in [output.stop_reason for output in without.outputs]
    for got, right in zip(with_prompt.outputs, without.outputs, strict=True):
        assert got.text == "the quick fox" + right.text
        assert (got.finish_reason, got.stop_reason) == (right.finish_reason, right.stop_reason)
        generated = [next(iter(entries)) for entries in got.logprobs]
        assert generated[: len(right.token_ids)] == right.token_ids
        torch.testing.assert_close(got.generation_logits, logits_along(prompt, generated), atol=1e-3, rtol=0)


def test_values_that_only_the_native_request_would_refuse(host, engines):
    ends = {"max_tokens": 16, "stop_token_ids": likely_tokens(1)[:8], "early_stopping": 0}
    requests = [Request(PROMPT, 4, length_penalty=-0.5, **ends), Request(PROMPT, 4, top_p=0.0, **ends)]
    oracle.assert_matches("llama", requests, engines.get(host).generate(requests))


def test_numpy_integers(host, engines):
    plain = {
        "stop_token_ids": likely_tokens(1)[:3],
        "beam_width_array": [3],
        "early_stopping": 0,
        "end_id": 0,
    }
    in_numpy = {name: np.array(value)[()] for name, value in plain.items() if isinstance(value, int)}
    in_numpy |= {name: list(np.array(value)) for name, value in plain.items() if isinstance(value, list)}
    answers = engines.get(host).generate([Request(PROMPT, np.int64(3), max_tokens=12, **in_numpy)])
    oracle.assert_matches("llama", [Request(PROMPT, 3, max_tokens=12, **plain)], answers)


@pytest.mark.parametrize(
    ("width", "field", "value", "limit"),
    [
        (1, "logprobs", 401, "400"),
        (3, "logprobs", 401, "400"),
        (1, "prompt_logprobs", 401, "400"),
        (3, "prompt_logprobs", 401, "400"),
        (3, "logprobs", -1, "0"),
        (3, "prompt_logprobs", -1, "0"),
        (3, "end_id", 2**31, "2**31"),
        (3, "length_penalty", -1000.0, "float32"),
    ],
)
def test_a_value_out_of_range_is_named_and_ends_its_request_alone(host, engines, width, field, value, limit):
    beside = [Request(models.prompt(7), each, max_tokens=8) for each in (3, 1)]
    bad = Request(models.prompt(401), width, **{field: value})
    first, refused, last = engines.get(host).generate([beside[0], bad, beside[1]])
    assert field in refused.error
    assert limit in refused.error
    oracle.assert_matches("llama", beside, [first, last])


def test_samples_of_a_prompt_out_of_range_get_one_error(host, engines):
    beside = Request(models.prompt(7), 3, max_tokens=8)
    refused, served = engines.get(host).generate([Request([1, 500], n=2, temperature=1.0), beside])
    assert "range" in refused.error
    oracle.assert_matches("llama", [beside], [served])


def test_more_beams_than_tokens(host, engines):
    limits = {"max_batch_size": 1, "max_num_tokens": 512, "max_seq_len": 512, "cuda_graph_config": None}
    engine = engines.get(host, max_beam_width=410, kv_cache_config={"max_tokens": 40000}, **limits)
    (answer,) = engine.generate([Request(PROMPT, 410, max_tokens=1, ignore_eos=True)])
    assert sorted(answer.tokens) == [[token] for token in range(models.VOCAB_SIZE)]
