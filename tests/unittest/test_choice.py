"""A `Choice` that has been changed, against one built from its entries."""

import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorrt_llm_ext.processors import Choice, StateMachine, catalogue, choice, step
from tests.harness import models

from .moving_beams import END, SIZE, TABLE, Beams


def answers(processor, vocabulary=None, stop=None):
    """Every complete answer and every dead end, found by walking all that it allows as one wide search."""
    beams = Beams([processor], 128, vocabulary, ending_ids=(END, stop or END))
    complete, dead_ends = set(), set()
    while True:
        pairs = []
        for beam, (history, allowed) in enumerate(zip(beams.histories, beams.allowed(), strict=True)):
            complete |= {(*history, token) for token in allowed if token in (END, stop)}
            pairs += [(beam, token) for token in allowed if token not in (END, stop)]
            if not allowed:
                dead_ends.add(tuple(history))
        if not pairs:
            return complete, dead_ends
        beams.move(pairs)


entries = st.lists(st.lists(st.integers(1, 3), max_size=4).map(tuple), max_size=25)


@settings(max_examples=30, deadline=None)
@given(entries, st.lists(st.tuples(st.booleans(), entries), max_size=8), st.sampled_from([1, 8]))
def test_every_version_allows_exactly_its_own_entries(first, changes, growth):
    versions = [(Choice([(4,), *first]), {(4,), *first})]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(catalogue, "_GROWTH", growth)
        for adds, some in changes:
            last, held = versions[-1]
            versions.append(
                (last.including(some), held | {*some}) if adds else (last.without(some), held - {*some})
            )
    for version, held in versions:
        assert answers(pickle.loads(pickle.dumps(version))) == ({(*entry, END) for entry in held}, set())
    assert answers(version, stop=3) == answers(Choice(held), stop=3)


@pytest.mark.parametrize("ending_ids", [(), (END,), (END, 3)])
def test_wide_and_narrow_searches_allow_and_refuse_the_same(ending_ids):
    chance, refusals = random.Random(0), 0

    def some(count):
        return [[chance.randint(1, 4) for _ in range(chance.randint(0, 5))] for _ in range(count)]

    for _ in range(40):
        first = Choice([*some(300), [1, SIZE + 2]])
        changed = first.without([[1, SIZE + 2], *some(9)]).including(some(2)).without(some(1))
        for processor in changed, Choice(some(20)), StateMachine(TABLE, accept=["b"]):
            both = [Beams([processor], width, ending_ids=ending_ids) for width in (6, 64)]
            for _ in range(7):
                logits = torch.zeros(2, 66, SIZE)
                narrow, wide = (step.run(rows, [(b.chain, 2)]) for rows, b in zip(logits, both, strict=True))
                assert narrow == wide
                assert torch.equal(*logits)
                refusals += len(wide)
                legal = logits[0, 2 : 2 + len(both[0].histories), :6].isfinite().nonzero().tolist()
                if wide or not legal:
                    break
                pairs = chance.choices(legal, k=chance.randint(1, 5))
                pairs += [(0, chance.randrange(6))] * (chance.random() < 0.1)
                for beams in both:
                    beams.move(pairs)
    assert refusals > 10


def test_texts_and_token_ids_name_the_same_entries(vocabulary):
    sea, fox, dog = map(vocabulary.tokenizer.encode, ("the sea", "quick fox", "dog"))
    for changed in (
        Choice(["the sea", "quick fox"]).without([sea]).including(["dog"]),
        Choice([sea, fox]).without(["the sea", "dog"]).including([dog]),
    ):
        assert answers(changed, vocabulary) == ({(*fox, END), (*dog, END)}, set())


def test_a_changed_choice_of_texts_serves_two_tokenizers(vocabulary):
    changed = Choice(["the sea", "quick fox"]).without(["the sea"]).including(["dog"])
    for tokenizer in (vocabulary.tokenizer, models.tokenizer("smollm2")):
        held = changed.tokenized(tokenizer).catalogue
        assert [tokenizer.encode(text) in held for text in ("the sea", "quick fox", "dog")] == [0, 1, 1]


def test_each_text_is_tokenized_once_however_the_catalogue_is_changed(vocabulary, monkeypatch):
    tokenized, encode = [], choice.encode
    monkeypatch.setattr(choice, "encode", lambda *args: tokenized.extend(args[1]) or encode(*args))
    titles = Choice(["a", "b", "c"])
    for seen in "ab":
        titles.without([seen]).tokenized(vocabulary.tokenizer)
    titles = titles.including(["d"]).without(["a"])
    titles.without(["c"]).tokenized(vocabulary.tokenizer)
    titles.tokenized(vocabulary.tokenizer)
    assert "".join(tokenized) == "abc" + "ab" + "dac"


def test_a_long_history_of_texts_pickles_and_tokenizes(vocabulary):
    titles = Choice(["0"])
    for number in range(1100):
        titles = titles.including([str(number + 1)]).without([str(number)])
    last = (*vocabulary.tokenizer.encode("1100"), END)
    assert answers(pickle.loads(pickle.dumps(titles)), vocabulary) == ({last}, set())


def test_a_change_builds_in_line_with_itself_and_shares_the_rest(monkeypatch):
    items = np.random.default_rng(0).integers(1, SIZE, (50_500, 3)).tolist()
    titles = Choice(items[:50_000])
    base, built, trie = titles.catalogue.layers[0], [], catalogue.trie
    monkeypatch.setattr(
        catalogue, "trie", lambda entries: built.append(len(entries.lengths)) or trie(entries)
    )
    for old, new in zip(items, items[50_000:], strict=False):
        titles = titles.including([new]).without([old])
    assert sum(built) < 20 * 1000
    assert titles.catalogue.layers[0] is base and len(titles.catalogue.layers) <= 6
    titles.without(items[1000:1010])
    built.clear()
    titles.without(random.Random(0).sample(items[1000:50_000], 20))
    assert built == [20]


def test_removing_every_entry_is_refused_at_submit():
    nothing = Choice([[1], [2]]).without([[1], [2]])
    with pytest.raises(ValueError, match="removed them all"):
        nothing.tokenized(None)
    assert answers(nothing.including([[3]]).including([[1]])) == ({(3, END), (1, END)}, set())


def test_an_entry_outside_the_vocabulary_fails_until_it_is_removed():
    wrong = Choice([[1], [2, 3]]).including([[2, SIZE]])
    beams = Beams([wrong], 1)
    assert "outside the vocabulary" in step.run(Beams([], 1).edited(), [(beams.chain, 0)])[0]
    assert answers(wrong.without([[2, SIZE]])) == ({(1, END), (2, 3, END)}, set())


@pytest.mark.parametrize(("wrong", "cause"), [("one", "must be a list"), ([[1.5]], "token ids")])
def test_a_bad_change_is_refused_at_once(wrong, cause):
    with pytest.raises(TypeError, match=cause):
        Choice(["a"]).without(wrong)
