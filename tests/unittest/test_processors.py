"""The processors' core: every rule against `transformers` or plain Python, on beams that fork at random."""

import collections
import math
import pickle

import numpy as np
import pytest
import torch
import transformers

from tensorrt_llm_ext import processors as p
from tensorrt_llm_ext.processors import edits, penalties, step, tokens

from .moving_beams import END, PROMPT, SIZE, TABLE, Beams, needs_gpu, only, walk

BUILT_INS = {
    "Ban": (
        p.Ban([3, [4], [7, 1], (1, 2), [5, 7, 2], [2, 2, 2]]),
        transformers.NoBadWordsLogitsProcessor([[3], [4], [7, 1], [1, 2], [5, 7, 2], [2, 2, 2]]),
    ),
    "Bias": (p.Bias({3: 1.5, 9: -2}), transformers.SequenceBiasLogitsProcessor([[[3], 1.5], [[9], -2.0]])),
    "Allow": (p.Allow(torch.tensor([9, 2, 2, 4])), only(lambda _: [2, 4, 9])),
    "Prefix": (p.Prefix([4, 2]), only(lambda ids: [[4], [2], list(range(SIZE))][min(len(ids), 2)])),
    "StateMachine": (
        p.StateMachine(TABLE, accept=["b"]),
        only(lambda ids: [END, 4, 5] if ids and ids[-1] in (2, 3, 5) else [1, 2, 3]),
    ),
}


@pytest.mark.parametrize(
    ("most_batched", "few"),
    [(0, 0), (4096, 0), (4096, 4)],
    ids=["kept on the device", "batched", "few requests"],
)
@pytest.mark.parametrize("name", BUILT_INS)
def test_a_built_in_equals_transformers(name, most_batched, few, place, monkeypatch):
    monkeypatch.setattr(tokens, "_MOST_BATCHED", most_batched)
    monkeypatch.setattr(edits, "_KERNELS_PER_UPLOAD", few)
    processor, reference = BUILT_INS[name]
    walk([pickle.loads(pickle.dumps(processor))], reference, place, among=range(1, 6))


def test_a_ban_edits_each_place_once(monkeypatch):
    counts = []
    monkeypatch.setattr(edits.Edits, "ban", lambda _, places: counts.append(len(places)))
    Beams([p.Ban([[5, 9]] * 50 + [[1] * length for length in range(3, 9)])], 1, prompt=[5]).edited()
    assert counts == [1]


@pytest.mark.parametrize(
    ("size", "prompt", "banned"),
    [(2, [SIZE, 5, SIZE], []), (3, [SIZE, 5, 6, SIZE, 5], []), (2, [5, 6, SIZE, 5, SIZE, 5], [6])],
)
def test_no_two_embedded_positions_count_as_one_token_in_an_ngram(size, prompt, banned):
    (allowed,) = Beams([penalties.NoRepeatNgram(size)], 1, prompt=prompt).allowed()
    assert sorted(set(range(SIZE)) - set(allowed)) == banned


def occurrences(input_ids, scores):
    for row, history in zip(scores, input_ids.tolist(), strict=True):
        for token, count in collections.Counter(history[1:]).items():
            row[token] -= 0.5 - 0.25 * count
    return scores


PENALTIES = {
    "repetition": (penalties.Repetition(1.5), transformers.RepetitionPenaltyLogitsProcessor(1.5)),
    "reward": (penalties.Repetition(0.5), transformers.RepetitionPenaltyLogitsProcessor(0.5)),
    "occurrence": (penalties.Occurrence(0.5, -0.25, 1), occurrences),
    "min_tokens": (penalties.MinTokens(3), transformers.MinNewTokensLengthLogitsProcessor(4, 3, END)),
    **{
        f"{n}-gram": (penalties.NoRepeatNgram(n), transformers.NoRepeatNGramLogitsProcessor(n))
        for n in (1, 2, 3, 6)
    },
}


@pytest.mark.parametrize("name", PENALTIES)
def test_a_penalty_equals_transformers(name, place, monkeypatch):
    monkeypatch.setattr(penalties, "_STEPS_PER_SHARING", 3)
    recipe, reference = PENALTIES[name]
    among = {"1-gram": range(1, 40), "2-gram": range(1, 25), "6-gram": range(1, 4)}.get(name, range(4, 9))
    walk([recipe], reference, place, steps=20, among=among, on_log_probs=True)


def test_processors_run_in_order(place):
    def double(req_id, logits, token_ids, stream_ptr, client_id):
        logits *= 2

    one = torch.zeros(SIZE).index_fill(0, torch.tensor(3), 1)
    walk([p.Bias(one), double, p.Bias({3: 5})], lambda _, scores: (scores + one) * 2 + 5 * one, place)


def test_a_state_that_is_changed_in_place_is_never_shared(place):
    class Tally(p.Processor):
        def __init__(self):
            self.empty = collections.Counter()

        def start(self, context):
            return self.empty

        def advance(self, state, token):
            state[token] += 1
            return state

        def apply(self, state, logits):
            return logits + torch.tensor([state[token] for token in range(SIZE)]).to(logits)

    walk(
        [Tally()], lambda ids, scores: scores.scatter_add(1, ids[:, 4:], torch.ones(ids[:, 4:].shape)), place
    )


def test_a_callable_sees_a_live_beam_in_place_of_a_dead_one():
    seen = []
    beams = Beams([lambda req_id, logits, token_ids, stream_ptr, client_id: seen.append(token_ids)], 3)
    beams.move([(0, 8), (0, 9)])
    beams.edited()
    assert seen == [[[*PROMPT, 8], [*PROMPT, 9], [*PROMPT, 8]]]


def test_temperature_comes_after_raw_processors_and_before_penalties():
    beams = Beams([p.Bias({3: 1.0}), penalties.Repetition(2.0)], 2, temperature=0.5)
    right = torch.full((SIZE,), -math.log(SIZE))
    right[3] += 2
    right[PROMPT] *= 2
    torch.testing.assert_close(beams.edited()[0], right)
    assert (beams.search.options.temperature, beams.search.options.normalize) == (1, True)


def test_placeholders_in_the_prompt_are_never_indices():
    recipes = [penalties.Repetition(2.0), penalties.Occurrence(1, 1, 0), penalties.NoRepeatNgram(2)]
    adapter = p.FromTransformers(transformers.RepetitionPenaltyLogitsProcessor(2.0))
    logits = torch.full((2, SIZE), 8.0)
    assert step.run(logits, [(Beams([*recipes, adapter], 1, prompt=[5, SIZE, 5]).chain, 0)]) == {}
    assert logits[0, 5] == (8 / 2 - 3) / 2 and (logits != 8).sum() == 1


def test_a_choice_among_100_000_entries_allows_just_those():
    entries = [*np.random.default_rng(0).integers(1, 40, (100_000, 4)).tolist(), [7], [7, 7]]
    choice = p.Choice(entries)
    for entry in [*entries[:3], [7], [7, 7]]:
        beams = Beams([choice], 1)
        for depth, token in enumerate([*entry, END]):
            right = {[*other, END][depth] for other in entries if other[:depth] == entry[:depth]}
            assert beams.allowed() == [sorted(right)]
            beams.move([(0, token)])
    first, second = (pickle.loads(pickle.dumps(choice)) for _ in range(2))
    assert first.catalogue.layers[0] is second.catalogue.layers[0]


def test_texts_are_tokenized_once(vocabulary):
    choice = p.Choice(["the sea", [9, 9], ""])
    assert choice.tokenized(vocabulary.tokenizer) is choice.tokenized(vocabulary.tokenizer)
    assert Beams([choice], 1, vocabulary).allowed() == [[END, 9, vocabulary.tokenizer.encode("the sea")[0]]]
    with pytest.raises(ValueError, match="no tokenizer"):
        choice.tokenized(None)


@pytest.mark.parametrize("processor", [p.Choice([[3]]), p.Regex("#")], ids=["Choice", "Regex"])
def test_under_ignore_eos_the_text_after_the_end_is_free(processor, vocabulary):
    beams = Beams([processor], 1, vocabulary, ending_ids=())
    for token in (3, END):
        assert beams.allowed() == [[token]]
        beams.move([(0, token)])
    assert beams.allowed() == [list(range(SIZE))]


def test_plus_infinity_forces_a_token():
    def force(req_id, logits, token_ids, stream_ptr, client_id):
        logits[..., 9] = math.inf

    assert Beams([force], 2).edited().softmax(dim=1)[0, 9] == 1


def test_unusable_rows_are_flagged_and_made_harmless(place):
    def spoil(req_id, logits, token_ids, stream_ptr, client_id):
        logits[..., 9] = math.nan

    chains = [[p.Ban([1])], [spoil], [p.Ban([2])], [p.Allow([1]), p.Ban([1])], [p.Allow([1, 2]), p.Ban([1])]]
    jobs = [(Beams(processors, 1).chain, row) for row, processors in enumerate(chains)]
    logits = torch.ones(len(jobs), SIZE, **place)
    assert step.run(logits, jobs) == {}
    suspects, flags = step.check(logits, jobs)
    assert [suspect for suspect, flag in zip(suspects, flags.tolist(), strict=True) if flag] == [
        (1, "the logits hold NaN at generated token 1, after spoil"),
        (3, "no legal token is left at generated token 1, after Allow, Ban"),
    ]
    assert logits.softmax(dim=1).isfinite().all()
    assert step.check(logits, jobs[:1]) == ([], None)  # a short ban can't empty a row, so it costs no check


def test_a_dead_end_is_flagged(vocabulary):
    beams = Beams([p.StateMachine({0: {1: 1}}, accept=[])], 1)
    beams.move([(0, 1)])
    assert step.check(beams.edited(), [(beams.chain, 0)])[1].tolist() == [False, True]


def test_a_processor_that_exits_fails_alone():
    def leave(req_id, logits, token_ids, stream_ptr, client_id):
        raise SystemExit(3)

    logits = torch.ones(2, SIZE)
    failures = step.run(logits, [(Beams([leave], 1).chain, 0), (Beams([p.Bias({1: 1})], 1).chain, 1)])
    assert list(failures) == [0] and "SystemExit" in failures[0] and logits[1, 1] == 2


@needs_gpu
@pytest.mark.parametrize("few", [0, 100])
def test_built_ins_never_wait_for_the_device(vocabulary, monkeypatch, few):
    monkeypatch.setattr(edits, "_KERNELS_PER_UPLOAD", few)
    recipes = [entry[0] for entry in (*BUILT_INS.values(), *PENALTIES.values())]
    recipes += [p.Regex("[a-z]+"), p.JsonSchema({"type": "array"}), p.Boost([[1, 2]])]
    recipes += [choice := p.Choice([[1, 2], [1, 3], [4, 5], [4, 6]]), choice.without([[4, 5]])]
    requests = [
        Beams([recipe, p.Allow(range(SIZE))], width, vocabulary) for recipe in recipes for width in (1, 2)
    ]
    jobs = [(beams.chain, 2 * index) for index, beams in enumerate(requests)]
    for _ in range(2):
        logits = torch.randn(2 * len(jobs), SIZE, device="cuda")
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert step.run(logits, jobs) == {}
            assert step.check(logits, jobs, also_masked=range(len(jobs)))[1] is not None
        finally:
            torch.cuda.set_sync_debug_mode("default")
        for beams, token in zip(requests, logits[::2].argmax(dim=1).tolist(), strict=True):
            beams.move([(0, token)] * beams.width)


def test_a_stop_token_may_only_complete_a_choice():
    choice = p.Choice([[3, 4, 5], [3, 6], [7, 4]])
    for ending_ids, after_three in (((END, 4), [6]), ((END,), [4, 6]), ((), [4, 6]), ((END, 4), [6])):
        beams = Beams([choice], 2, ending_ids=ending_ids)
        beams.move([(0, 3), (0, 7)])
        assert beams.allowed() == [after_three, [4]]


def test_a_choice_that_only_a_stop_token_continues_is_flagged():
    beams = Beams([p.Choice([[3, 4, 5]])], 1, ending_ids=(END, 4))
    beams.move([(0, 3)])
    assert step.check(beams.edited(), [(beams.chain, 0)])[1].tolist() == [False, True]
