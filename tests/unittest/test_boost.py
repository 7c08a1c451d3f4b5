"""`Boost` against its definition, on beams that fork at random."""

import pickle
import random

import pytest
import torch

from tensorrt_llm_ext.processors import Boost
from tests.harness.brute_force import boosted_tokens

from .moving_beams import END, PROMPT, SIZE, Beams, walk


@pytest.mark.parametrize("seed", range(4))
def test_each_token_gets_the_change_in_what_its_answer_has_earned(seed, place):
    chance = random.Random(seed)
    phrases = [chance.choices([1, 2, 3], k=chance.randint(2, 5)) for _ in range(8)] + [[seed], [2, 1, END]]

    def reference(input_ids, scores):
        for row, history in zip(scores, input_ids[:, len(PROMPT) :].tolist(), strict=True):
            after = [boosted_tokens(phrases, [*history, token], token == END) for token in range(5)]
            counts = torch.tensor(after + after[-1:] * (SIZE - 5))
            row += 1.5 * (counts - boosted_tokens(phrases, history, False))
        return scores

    boost = pickle.loads(pickle.dumps(Boost(phrases, 1.5)))
    walk([boost], reference, place, steps=20, among=range(1, 4), on_log_probs=True)


def test_an_unfinished_phrase_is_taken_back(vocabulary):
    first, second, *_ = vocabulary.tokenizer.encode(" quick brown fox")
    beams = Beams([Boost([" quick brown fox"], 2)], 1, vocabulary)
    assert beams.edited()[0, [first, second, END]].tolist() == [2, 0, 0]
    beams.move([(0, first)])
    assert beams.edited()[0, [first, second, END]].tolist() == [0, 2, -2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([[1]], float("nan")), "-1000 to 1000"),
        (([[1]], "2"), "-1000 to 1000"),
        (([[1] * 65],), "1 to 64 tokens, got 65"),
        (([""],), "1 to 64 tokens, got 0"),
        (("word",), "must be a list"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause, vocabulary):
    with pytest.raises((TypeError, ValueError), match=cause):
        Boost(*arguments).tokenized(vocabulary.tokenizer)
