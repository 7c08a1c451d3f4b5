"""Processors, penalties and grammars under tensor and pipeline parallelism."""

import itertools
import math
import re
from unittest import mock

import pytest

from tensorrt_llm_ext.processors import Grammar, libraries
from tests.harness import models, oracle
from tests.harness.requests import Request, generate

from . import processor_samples as samples
from .processor_samples import HISTORY_MASK
from .test_guided_decoding import assert_constrained
from .test_penalties import BIAS, SEQUENCE_BIAS
from .test_processors import at_each_width


def sampling_ranks(ranks):
    """Those of the last pipeline stage."""
    tp, pp = ranks.get("tensor_parallel_size", 1), ranks.get("pipeline_parallel_size", 1)
    return list(range(tp * (pp - 1), tp * pp))


@pytest.mark.covers("logits_processors")
@pytest.mark.parametrize("ranks", ["tp2", "pp2", "tp2pp2"], indirect=True)
def test_processors_equal_transformers(engines, trtllm_host, ranks):
    requests = [
        *at_each_width(logits_processor=samples.history_mask),
        *at_each_width(10, logits_processor=samples.HistoryMask()),
    ]
    oracle.assert_matches(
        "llama", requests, engines.get(trtllm_host, **ranks).generate(requests), **HISTORY_MASK
    )


@pytest.mark.covers("logits_processors")
@pytest.mark.parametrize("ranks", ["tp2pp2"], indirect=True)
def test_upstreams_logits_processor_case(engines, trtllm_host, ranks):
    """`test_tinyllama_logits_processor_tp2pp2`, on the tiny Llama."""
    z = models.tokenizer("llama").encode("Z")[-1]
    request = Request("A B C", max_tokens=6, logits_processor=samples.Force(z))
    assert engines.get(trtllm_host, **ranks).generate([request])[0].outputs[0].text == "ZZZZZZ"


@pytest.mark.covers("logits_processors")
def test_a_fault_on_one_rank_ends_the_request_on_all(engines, trtllm_host, ranks):
    engine = engines.get(trtllm_host, **ranks)
    for processor, cause in (
        (samples.Raises(sampling_ranks(ranks)[-1:]), "no such rhyme"),
        (samples.Overwrite(math.nan), "NaN"),
    ):
        answers = engine.generate(
            at_each_width(logits_processor=processor, ignore_eos=True) + at_each_width()
        )
        assert all(cause in answer.error for answer in answers[:3])
        oracle.assert_matches("llama", at_each_width(), answers[3:])


@pytest.mark.covers("logits_processors")
def test_the_first_ranks_edits_hold(engines, trtllm_host, ranks):
    requests = at_each_width(logits_processor=samples.MaskOnRanks(sampling_ranks(ranks)[:1]))
    oracle.assert_matches(
        "llama", requests, engines.get(trtllm_host, **ranks).generate(requests), **HISTORY_MASK
    )


def with_a_lexer_that_fails(llm, requests):
    """This process is the first rank alone."""
    mask, calls = libraries._Llguidance.mask, itertools.count()

    def fails_later(matcher):
        if next(calls) == 11:
            raise ValueError("too many states")
        return mask(matcher)

    with mock.patch.object(libraries._Llguidance, "mask", fails_later):
        return generate(llm, requests)


def test_a_grammar_that_fails_on_one_rank_ends_its_request_on_all(engines, trtllm_host):
    guided = Request(models.prompt(0), 4, max_tokens=20, logits_processor=Grammar("start: /[a-z]{60}/"))
    beside = Request(models.prompt(1), 2, max_tokens=20, ignore_eos=True)
    engine = engines.get(trtllm_host, tensor_parallel_size=2)
    failed, answer = engine.call(with_a_lexer_that_fails, [guided, beside])
    assert "too many states" in failed.error
    oracle.assert_matches("llama", [beside], [answer])


@pytest.mark.covers("penalties")
def test_penalties_equal_transformers(engines, trtllm_host, ranks):
    rules = {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2}
    requests = at_each_width(embedding_bias=BIAS, **rules)
    answers = engines.get(trtllm_host, **ranks).generate(requests)
    oracle.assert_matches("llama", requests, answers, sequence_bias=SEQUENCE_BIAS, **rules)


@pytest.mark.covers("guided_decoding")
@pytest.mark.parametrize(
    "backend", [{}, {"guided_decoding_backend": "llguidance"}], ids=["none", "llguidance"]
)
def test_guides_hold_and_a_bad_one_fails_alone(engines, trtllm_host, ranks, backend):
    requests = at_each_width(guided_decoding={"regex": "(a"}) + at_each_width(
        guided_decoding={"regex": "[0-9]{3}"}
    )
    answers = engines.get(trtllm_host, **ranks, **backend).generate(requests)
    assert all("unclosed group" in answer.error for answer in answers[:3])
    for answer in answers[3:]:
        assert_constrained(answer, re.compile("[0-9]{3}").fullmatch)
