"""The penalty fields of `SamplingParams` on whole requests."""

import collections

import pytest
import torch

from tensorrt_llm_ext.processors import Allow
from tests.harness import brute_force, models, oracle, tree
from tests.harness.requests import Request

from . import processor_samples as samples
from .test_processors import at_each_width, engine  # noqa: F401 - a fixture

#: The tiny model repeats itself only among few tokens.
FAVOURED = dict.fromkeys((40, 41, 42), 8.0)
BIAS = torch.zeros(models.VOCAB_SIZE).index_fill(0, torch.tensor(list(FAVOURED)), 8.0)
SEQUENCE_BIAS = [[[token], bias] for token, bias in FAVOURED.items()]
WORD = models.tokenizer("llama").decode([40, 41])

#: Our fields, and the same in `transformers`.
RULES = {
    "embedding_bias": ({}, {}),
    "repetition_penalty": ({"repetition_penalty": 3.0}, {"repetition_penalty": 3.0}),
    "no_repeat_ngram_size": ({"no_repeat_ngram_size": 2}, {"no_repeat_ngram_size": 2}),
    "bad_token_ids": ({"bad_token_ids": [40, 42]}, {"bad_words_ids": [[40], [42]]}),
    "bad": ({"bad": [WORD, WORD[::-1]], "end_id": 0}, {"bad_words_ids": [[40, 41], [41, 40]]}),
    "min_tokens": ({"min_tokens": 5, "end_id": 40, "stop_token_ids": [41]}, {"min_new_tokens": 5}),
}


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_equals_transformers_at_its_defaults(engine, rule):  # noqa: F811
    fields, settings = RULES[rule]
    requests, plain = at_each_width(max_tokens=10, embedding_bias=BIAS, **fields), at_each_width(10)
    answers = engine.generate(requests + plain)
    oracle.assert_matches("llama", requests, answers[:3], sequence_bias=SEQUENCE_BIAS, **settings)
    oracle.assert_matches("llama", plain, answers[3:])
    without = {"sequence_bias": SEQUENCE_BIAS} if fields else {}
    assert [a.tokens for a in answers[:3]] != [
        oracle.expected_tokens("llama", r, **without) for r in requests
    ]


@pytest.mark.parametrize("ignored", [0, 2])
@pytest.mark.parametrize("width", [1, 4])
def test_presence_and_frequency_equal_a_brute_force_search(engine, host, width, ignored):  # noqa: F811
    prompt = [40, 40, 41, 7, 41]
    fields = {"presence_penalty": 1.5, "frequency_penalty": 0.75}
    if ignored:
        tree.require(host, f"{tree.PARAMS}.prompt_ignore_length")
    if tree.has(host, f"{tree.PARAMS}.prompt_ignore_length"):
        fields["prompt_ignore_length"] = ignored
    request = Request(prompt, width, max_tokens=12, ignore_eos=True, embedding_bias=BIAS, **fields)

    def score_rows(histories):
        scores = brute_force.next_logits("llama", prompt)(histories).log_softmax(dim=1) + BIAS
        for row, history in zip(scores, histories, strict=True):
            for token, count in collections.Counter(prompt[ignored:] + history).items():
                row[token] -= 1.5 + 0.75 * count
        return scores

    right = brute_force.search(score_rows, 12, [width])
    if width == 1:
        right[0].cumulative_logprob = None
    oracle.assert_same(engine.generate([request])[0], right)


def test_penalties_with_a_mask_equal_transformers_with_renormalising(engine):  # noqa: F811
    allowed = [40, 41, 42, 43, 44]
    requests = at_each_width(logits_processor=Allow(allowed), repetition_penalty=1.6, no_repeat_ngram_size=3)
    oracle.assert_matches(
        "llama",
        requests,
        engine.generate(requests),
        prefix_allowed_tokens_fn=lambda *_: allowed,
        repetition_penalty=1.6,
        no_repeat_ngram_size=3,
        renormalize_logits=True,
    )


def test_neutral_values_change_nothing(engines, host):
    neutral = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "min_tokens": 0}
    requests = at_each_width(no_repeat_ngram_size=1 << 30, bad_token_ids=[], **neutral)
    oracle.assert_matches("llama", requests, engines.get(host).generate(requests))


def test_bad_values_end_their_own_request(engines, host):
    causes = {
        "repetition_penalty": {"repetition_penalty": 0.0},
        "frequency_penalty": {"frequency_penalty": float("nan")},
        "embedding_bias": {"embedding_bias": torch.ones(2, models.VOCAB_SIZE)},
        "outside the vocabulary": {"bad_token_ids": [models.VOCAB_SIZE]},
    }
    answers = engines.get(host).generate([Request([1, 2], **f) for f in causes.values()] + at_each_width())
    for cause, answer in zip(causes, answers, strict=False):
        assert cause in answer.error
    oracle.assert_matches("llama", at_each_width(), answers[len(causes) :])


@pytest.mark.parametrize("rule", [rule for rule in RULES if rule != "embedding_bias"])
def test_without_the_patch_upstream_ignores_a_rule(engines, trtllm_host, rule):
    fields, settings = RULES[rule]
    request = Request([40, 7, 41, 9, 40, 41], max_tokens=10, embedding_bias=BIAS, **fields)
    ignoring = oracle.expected_tokens("llama", request, sequence_bias=SEQUENCE_BIAS)
    assert ignoring != oracle.expected_tokens("llama", request, sequence_bias=SEQUENCE_BIAS, **settings)
    if rule == "bad":  # with an end_id, upstream refuses it
        del request.fields["end_id"]
    assert engines.get(trtllm_host, disable=("penalties",)).generate([request])[0].tokens == ignoring


def test_without_the_patch_a_bias_fails_its_neighbour(engines, trtllm_host):
    requests = [Request([1, 2], max_tokens=2, embedding_bias=BIAS), Request([3, 4], max_tokens=2)]
    unpatched = engines.get(trtllm_host, disable=("penalties",), disable_overlap_scheduler=True)
    assert unpatched.call(samples.generate_in_one_pass, requests)[1].error is not None
    unpatched.discard()
    answers = engines.get(trtllm_host).call(samples.generate_in_one_pass, requests)
    oracle.assert_matches("llama", requests[1:], answers[1:])


def test_processors_work_with_the_patch_switched_off(engines, trtllm_host):
    requests = at_each_width(logits_processor=samples.HistoryMask())
    answers = engines.get(trtllm_host, disable=("penalties",)).generate(requests)
    oracle.assert_matches("llama", requests, answers, **samples.HISTORY_MASK)
