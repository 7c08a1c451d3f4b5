"""Grammars on beams that fork."""

import math

import llguidance
import pytest
import torch

from tensorrt_llm_ext import processors as p
from tensorrt_llm_ext.processors import forking, libraries

from .moving_beams import END, SIZE, walk

GRAMMARS = {
    "nested": 'start: item+\nitem: "(" item* ")" | "[" item* "]" | /[a-c]+,/',
    "json": 'start: (list ";")+\nlist: %json {"type": "array", "items": {"enum": ["a", "bc", [], 1]}}',
    "no rollback": 'start: (word ",")+\nword[stop=";"]: /[a-c]*/',
}


@pytest.mark.parametrize("name", GRAMMARS)
def test_forked_matchers_equal_fresh_ones(name, vocabulary, place, monkeypatch):
    replays = []
    replay = forking._replay
    rolls_back = libraries._llguidance_tokens_per_replay() < math.inf
    if rolls_back:
        monkeypatch.setattr(libraries, "_llguidance_tokens_per_replay", lambda: 2)
    monkeypatch.setattr(forking, "_replay", lambda *args: replays.append(replay(*args)) or replays[-1])
    tokenizer = llguidance.LLTokenizer(vocabulary.tokenizer.backend_tokenizer.to_str(), eos_token=END)

    def reference(input_ids, scores):
        for row, ids in zip(scores, input_ids.tolist(), strict=True):
            matcher = llguidance.LLMatcher(tokenizer, GRAMMARS[name])
            assert matcher.consume_tokens(ids[4:])
            row[torch.tensor(list(matcher.compute_logit_bias())) == 0] = -math.inf
            row[END] = -math.inf  # the reference doesn't know that only one spelling of a text may end
        return scores

    processors = [p.Grammar(GRAMMARS[name]), p.Ban([END])]
    walk(processors, reference, place, steps=40, vocabulary=vocabulary, among=range(1, SIZE))
    if rolls_back:
        assert replays and any(replays) == (name != "no rollback")
