"""Grammars on beams that fork, and their compilation."""

import math
import types

import llguidance
import pytest
import torch

from tensorrt_llm_ext import processors as p
from tensorrt_llm_ext.processors import forking, grammars, matching, step

from .moving_beams import END, SIZE, Beams, walk

GRAMMARS = {
    "nested": 'start: item+\nitem: "(" item* ")" | "[" item* "]" | /[a-c]+,/',
    "json": 'start: (list ";")+\nlist: %json {"type": "array", "items": {"enum": ["a", "bc", [], 1]}}',
    "no rollback": 'start: (word ",")+\nword[stop=";"]: /[a-c]*/',
}


@pytest.mark.parametrize("name", GRAMMARS)
def test_forked_matchers_equal_fresh_ones(name, vocabulary, place, monkeypatch):
    replays = []
    replay = forking._replay
    monkeypatch.setattr(forking, "_TOKENS_PER_REPLAY", 2)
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
    if forking._can_roll_back():
        assert replays and any(replays) == (name != "no rollback")


def test_a_grammar_is_compiled_once(vocabulary, monkeypatch):
    compiled, definition = [], matching._definition
    monkeypatch.setattr(matching, "_definition", lambda source: compiled.append(source) or definition(source))
    for width in (1, 2, 3):
        Beams([p.Regex("once|only")], width, vocabulary).edited()
    assert len(compiled) == 1


def test_a_grammar_that_does_not_compile_is_tried_once(vocabulary, monkeypatch):
    tried, definition = [], matching._definition
    monkeypatch.setattr(matching, "_definition", lambda source: tried.append(source) or definition(source))
    for _ in range(2):
        failures = step.run(torch.zeros(1, SIZE), [(Beams([p.Regex("(never")], 1, vocabulary).chain, 0)])
        assert "does not compile" in failures[0] and "unclosed group" in failures[0]
    assert len(tried) == 1


def test_a_refused_structural_tag_names_the_reasoning_parser():
    guided = types.SimpleNamespace(
        json_object=False, json=None, regex=None, grammar=None, structural_tag="{}"
    )
    with pytest.raises(ValueError, match=r"xgrammar.*--reasoning_parser.*response_format.*with beams"):
        grammars.guide(guided)
