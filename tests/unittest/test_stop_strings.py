"""Stop strings against the text that the tokenizer decodes, and their limits."""

import functools
import gc
import random
import weakref

import numpy as np
import pytest
import torch

from tensorrt_llm_ext.beams.growing_text import GrowingText
from tensorrt_llm_ext.beams.options import SearchOptions, search_options
from tensorrt_llm_ext.beams.search import Search
from tensorrt_llm_ext.beams.searcher import BeamSearcher, Entry
from tensorrt_llm_ext.beams.stop_strings import EndingMasks, StopStrings, Text
from tensorrt_llm_ext.beams.token_texts import token_texts
from tensorrt_llm_ext.embedded import SamplingParams
from tensorrt_llm_ext.vocabulary import Vocabulary
from tests.harness import models

from .test_vocabulary import sentencepiece_style

CPU = torch.device("cpu")


def with_end_token():
    tokenizer = sentencepiece_style()
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    return tokenizer


@pytest.mark.parametrize("make", [lambda: models.tokenizer("llama"), with_end_token])
@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(
    "strings",
    [("e se", "ss", "end"), (" the", "sea sea the"), ("ase", "sas", "e<|end|>s"), ("<|end|>", "ee")],
)
def test_a_token_stops_exactly_if_the_decoded_text_then_holds_a_string(make, skip, strings):
    tokenizer, chance = make(), random.Random(0)
    vocabulary, masks = Vocabulary(tokenizer), EndingMasks(CPU)
    tokens = [vocabulary.pieces.index(piece) for piece in (b" the", b" sea", b"a", b"s", b"e", b"<|end|>")]
    stop_strings = StopStrings(strings, vocabulary, skip, 0)

    def stops(ids):
        return any(s in tokenizer.decode(ids, skip_special_tokens=skip and "<" not in s) for s in strings)

    for _ in range(25):
        state, history = stop_strings.start, []
        while state and len(history) < 8:
            right = [stops([*history, token]) for token in tokens]
            mask = masks.get(vocabulary, (stop_strings.completions(state), frozenset()), 500)
            assert mask[tokens].tolist() == right, history
            assert [stop_strings.after(state, token) is None for token in tokens] == right
            history.append(chance.choice(tokens))
            state = stop_strings.after(state, history[-1])


@pytest.mark.parametrize("text", ["", "the", "the s", "sea sh", "海"])
def test_a_mask_covers_the_whole_vocabulary(text, vocabulary):
    strings = ("e se", "ll", "海t")
    stop_strings = StopStrings(strings, vocabulary, True, 0)
    state = stop_strings.start
    for token in vocabulary.tokenizer.encode(text):
        state = stop_strings.after(state, token)
    mask = EndingMasks(CPU).get(vocabulary, (stop_strings.completions(state), frozenset()), models.VOCAB_SIZE)
    right = [any(s.encode() in text.encode() + piece for s in strings) for piece in vocabulary.pieces]
    assert any(right) and mask.tolist() == right


def test_the_index_finds_every_token_that_holds_a_string():
    texts = token_texts(Vocabulary(models.tokenizer("smollm2")))
    for string in (b"e", b"\0", b"\xff", b"\n\n", b"national", b"ternational", b" " * 12, b"x" * 999):
        right = [token for token, piece in enumerate(texts.pieces) if string in piece]
        assert np.unique(texts.containing(string, False)).tolist() == right


@pytest.mark.parametrize(
    ("pieces", "min_tokens", "held"),
    [
        ([" the", " was"], 0, 0),
        ([" was", " the"], 0, 1),
        (["e", " ", "<|end|>", "s"], 0, 4),
        ([" was", "<|end|>"], 0, 0),
        (["e", " ", "s"], 2, 0),
    ],
)
def test_tokens_that_may_begin_a_stop_string_are_held_back(pieces, min_tokens, held, vocabulary):
    text = Text(StopStrings(["e se"], vocabulary, True, min_tokens))
    assert not any(text.append(vocabulary.pieces.index(piece.encode())) for piece in [" sea", *pieces])
    assert len(text) - text.decided() == held


def test_a_long_string_costs_a_node_and_an_edge_per_byte_read(vocabulary):
    stop_strings, letter = StopStrings(["a" * 5000], vocabulary, True, 0), vocabulary.pieces.index(b"a")
    text, (matcher,) = Text(stop_strings), stop_strings._matchers
    assert len(matcher.nodes) == 1
    assert [text.append(letter) for _ in range(5000)] == [False] * 4999 + [True]
    assert len(matcher.nodes) == len(matcher._edges) + 1 == 5001


def test_masks_go_with_their_engine():
    vocabulary = Vocabulary(models.tokenizer("llama"))
    searcher = BeamSearcher(1, 2, 8, CPU, vocabulary)
    search = Search(SearchOptions(2, 2, stop_strings=("the",)), 1, 4, vocabulary)
    searcher.step(torch.zeros(1, models.VOCAB_SIZE), [Entry(search, 0, 0)])
    mask = searcher._masks.get(vocabulary, search.mask_keys()[0], models.VOCAB_SIZE)
    held = [weakref.ref(each) for each in (mask, vocabulary, token_texts(vocabulary))]
    del vocabulary, searcher, search, mask
    gc.collect()
    assert [each() for each in held] == [None] * 3


def test_an_engine_does_not_keep_a_finished_searchs_stop_tokens():
    searcher = BeamSearcher(1, 2, 8, CPU)
    search = Search(SearchOptions(2, 2, stop_token_ids=tuple(range(100, 1000))), 1, 4)
    searcher.step(torch.zeros(1, models.VOCAB_SIZE), [Entry(search, 0, 0)])
    mask = searcher._masks.get(None, search.mask_keys()[0], models.VOCAB_SIZE)
    assert mask.nonzero().flatten().tolist() == list(range(100, models.VOCAB_SIZE))
    held = [weakref.ref(each) for each in (mask, search.masked_endings)]
    del search, mask
    gc.collect()
    assert [each() for each in held] == [None] * 2


@pytest.mark.parametrize("make", [lambda: models.tokenizer("llama"), with_end_token])
def test_a_growing_text_is_always_the_start_of_the_whole(make):
    tokenizer, chance = make(), random.Random(0)
    decode = functools.partial(tokenizer.decode, skip_special_tokens=True)
    tokens = tokenizer.encode("the sea<|end|><|end|> 海é the<|end|> 🐟 sea", add_special_tokens=False)
    for most in (1, 2, 3, 5):
        text, length, so_far = GrowingText(), 0, ""
        while length < len(tokens):
            length += chance.randint(1, most)
            before, so_far = so_far, text.of(tokens[:length], decode)
            assert so_far.startswith(before) and so_far.startswith(decode(tokens[:length]).rstrip("\ufffd"))
        assert so_far == decode(tokens)


def options_of(**fields):
    return search_options(SamplingParams(use_beam_search=True, n=2, **fields))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        *(({"stop": kind(["", "x"])}, "empty string") for kind in (list, tuple, set, np.array)),
        ({"stop": ""}, "empty string"),
        ({"stop": ["x", 5]}, "must hold strings, got int"),
        ({"stop": "\ud800"}, "valid Unicode"),
        ({"stop": ["x"] * 1025}, "1,025 strings, and the limit is 1,024"),
        ({"stop": ["é" * 32_768, "x"]}, "65,537 bytes in all, and the limit is 65,536"),
        ({"stop_token_ids": [1] * 262_145}, "262,145 ids, and the limit is 262,144"),
    ],
)
def test_what_is_past_a_limit_is_refused(fields, cause):
    with pytest.raises(ValueError, match=cause):
        options_of(**fields)


def test_the_limits_themselves_are_taken():
    options = options_of(stop=[f"{number:064}" for number in range(1024)], stop_token_ids=range(262_144))
    assert (len(options.stop_strings), len(options.ending_ids)) == (1024, 262_144)
