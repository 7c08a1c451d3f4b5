"""Catalogues that change, and scores that add, on whole requests."""

import math

import numpy as np
import pytest
import torch

from tensorrt_llm_ext.processors import Ban, Boost, Choice
from tests.harness import brute_force, models, oracle
from tests.harness.requests import Request, answer_of, sampling_params

from .processor_samples import END, Fusion

PROMPT = models.prompt(3)
ITEMS = np.random.default_rng(0).integers(1, 30, (2000, 3)).tolist()


def log_probs(histories):
    return brute_force.next_logits("llama", PROMPT)(histories).log_softmax(dim=1)


def searched(score_rows, max_tokens, width):
    return brute_force.search(score_rows, max_tokens, [width], ends=lambda tokens: tokens[-1] == END)


def retrieved(items, width, renormalize=False):
    def score_rows(histories):
        mask = torch.full((len(histories), models.VOCAB_SIZE), -math.inf)
        for row, history in zip(mask, histories, strict=True):
            row[[[*item, END][len(history)] for item in items if item[: len(history)] == history]] = 0
        scores = log_probs(histories) + mask
        return scores.log_softmax(dim=1) if renormalize else scores

    return searched(score_rows, 6, width)


@pytest.mark.parametrize("renormalize", [False, True])
def test_without_the_best_items_a_search_finds_the_next_best(engines, host, renormalize):
    seen = [output.token_ids[:-1] for output in retrieved(ITEMS, 16, renormalize)]
    choice = Choice(ITEMS, renormalize=renormalize).without(seen)
    (answer,) = engines.get(host).generate([Request(PROMPT, 8, max_tokens=6, logits_processor=choice)])
    assert len(answer.outputs) == 8
    oracle.assert_same(answer, retrieved([item for item in ITEMS if item not in seen], 8, renormalize))


def test_a_request_in_flight_keeps_the_catalogue_that_it_began_with(engines, host):
    best = [output.token_ids[:-1] for output in retrieved(ITEMS, 4)]
    new = [output.token_ids for output in searched(log_probs, 3, 2)]

    def serve(llm, items):
        def submit(choice):
            fields = Request(PROMPT, 4, max_tokens=6, logits_processor=choice).fields
            return llm.generate_async(PROMPT, sampling_params(llm, **fields))

        choice = Choice(items, renormalize=False)
        futures = [submit(choice), submit(choice.without(best).including(new))]
        return [answer_of(future) for future in futures]

    before, after = engines.get(host).call(serve, ITEMS)
    oracle.assert_same(before, retrieved(ITEMS, 4))
    oracle.assert_same(after, retrieved([item for item in ITEMS if item not in best] + new, 4))
    assert after.tokens[0] == [*new[0], END]


@pytest.mark.parametrize("width", [1, 4])
def test_a_processor_on_log_probs_equals_a_brute_force_search(engines, host, width):
    """A processor on logits beside it must not bring the softmax back."""
    banned = list(range(100, 300))

    def score_rows(histories):
        scores = log_probs(histories).index_fill(1, torch.tensor(banned), -math.inf)
        return Fusion().apply_all([(PROMPT + history)[-1] for history in histories], scores)

    request = Request(PROMPT, width, max_tokens=8, logits_processor=[Ban(banned), Fusion()])
    (answer,), right = engines.get(host).generate([request]), searched(score_rows, 8, width)
    if width == 1:
        assert answer.tokens == [right[0].token_ids]
    else:
        oracle.assert_same(answer, right)
        assert all(token % 2 for tokens in answer.tokens for token in tokens[:-1])


@pytest.mark.parametrize("max_tokens", [1, 5])
def test_a_boost_equals_a_brute_force_search_and_pays_only_for_whole_phrases(engines, host, max_tokens):
    likely = searched(log_probs, 7, 4)[0].token_ids
    phrases = [[40, 41, 42], [41, 42, 43, 44], [40, 41], [*likely[:3], 9, 9, 9, 9, 9]]

    def bonus(tokens):
        return 6 * brute_force.boosted_tokens(phrases, tokens, len(tokens) == max_tokens or END in tokens)

    def score_rows(histories):
        tokens = range(models.VOCAB_SIZE)
        gains = [[bonus([*history, token]) - bonus(history) for token in tokens] for history in histories]
        return log_probs(histories) + torch.tensor(gains)

    request = Request(PROMPT, 4, max_tokens=max_tokens, logits_processor=Boost(phrases, 6))
    (answer,) = engines.get(host).generate([request])
    oracle.assert_same(answer, searched(score_rows, max_tokens, 4))
    assert (bonus(answer.tokens[0]) > 0) == (max_tokens > 1)
    for output in answer.outputs:
        tokens = output.token_ids
        own = sum(log_probs([tokens[:index]])[0, token].item() for index, token in enumerate(tokens))
        assert output.cumulative_logprob == pytest.approx(own + bonus(tokens), abs=2e-3)
