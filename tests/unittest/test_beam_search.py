"""The core's search against `transformers`, on logits that are a seeded function of the history."""

import dataclasses
import functools
import itertools
import pickle
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorrt_llm_ext.beams.news import Ending
from tensorrt_llm_ext.beams.options import EarlyStopping, SearchOptions
from tensorrt_llm_ext.beams.search import Search
from tensorrt_llm_ext.beams.searcher import BeamSearcher, Entry
from tests.harness import brute_force

VOCAB = 24
PROMPT = [1, 2, 3]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
seeded = functools.partial(settings, derandomize=True, deadline=None, database=None)


def logits_after(seed, histories):
    generators = (torch.Generator().manual_seed(hash((seed, *history)) % 2**63) for history in histories)
    return torch.stack([torch.randn(VOCAB, generator=generator) * 2 for generator in generators])


def histories_of(search):
    return search.trellis.histories().tolist() if search.trellis.steps else [[]]


def run(cases, score=logits_after, after_step=lambda searcher, entries: None):
    """Searches (seed, options, max tokens) cases together, each joining one step after the one before."""
    searcher = BeamSearcher(len(cases), max(options.width for _, options, _ in cases), 40, DEVICE)
    searches = [Search(options, len(PROMPT), max_tokens) for _, options, max_tokens in cases]
    for step in itertools.count():
        if all(search.done for search in searches):
            return searches
        rows, entries = [], []
        for slot, search in enumerate(searches[: step + 1]):
            if not search.done:
                entries.append(Entry(search, slot, sum(map(len, rows))))
                rows.append(score(cases[slot][0], histories_of(search)))
        if entries:
            news = searcher.step(torch.cat(rows).to(DEVICE), entries)
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            pickle.loads(pickle.dumps(news)).deliver([entry.search for entry in entries])
            after_step(searcher, entries)


@functools.cache
def carrier():
    """Any model will do: its scores are replaced."""
    config = transformers.GPT2Config(
        vocab_size=VOCAB, n_embd=4, n_layer=1, n_head=1, bos_token_id=None, eos_token_id=None
    )
    return transformers.GPT2LMHeadModel(config).eval()


def transformers_search(seed, options, max_tokens):
    def replace(input_ids, scores):
        return (logits_after(seed, input_ids[:, len(PROMPT) :].tolist()) / options.temperature).log_softmax(1)

    result = carrier().generate(
        torch.tensor([PROMPT]),
        attention_mask=torch.ones(1, len(PROMPT), dtype=torch.long),
        logits_processor=[replace],
        num_beams=options.width,
        num_return_sequences=options.returned,
        max_new_tokens=max_tokens,
        eos_token_id=list(options.ending_ids) or None,
        pad_token_id=0,
        length_penalty=options.length_penalty,
        early_stopping=[False, True, "never"][options.early_stopping],
        return_dict_in_generate=True,
        output_scores=True,
    )
    lengths = (result.beam_indices >= 0).sum(dim=1).tolist()
    tokens = [
        row[:length] for row, length in zip(result.sequences[:, len(PROMPT) :].tolist(), lengths, strict=True)
    ]
    return tokens, result.sequences_scores.tolist()


@st.composite
def cases(draw):
    width = draw(st.integers(2, 5))
    ending_ids = draw(st.lists(st.integers(0, VOCAB - 1), max_size=6, unique=True))
    options = SearchOptions(
        width=width,
        returned=draw(st.integers(1, width)),
        end_id=ending_ids[0] if ending_ids else None,
        stop_token_ids=tuple(ending_ids[1:]),
        length_penalty=draw(st.sampled_from([0.0, 1.0, 2.0, 0.6, -1.0])),
        early_stopping=draw(st.sampled_from(EarlyStopping)),
        temperature=draw(st.sampled_from([1.0, 0.5, 2.0])),
        logprobs=0,
    )
    return draw(st.integers(0, 10**6)), options, draw(st.integers(1, 14))


@seeded(max_examples=80)
@given(st.lists(cases(), min_size=1, max_size=3))
def test_search_equals_transformers(batch):
    for case, search in zip(batch, run(batch), strict=True):
        tokens, scores = transformers_search(*case)
        outputs, penalty = search.outputs(), search.options.length_penalty
        assert [output.token_ids for output in outputs] == tokens
        ours = [output.cumulative_logprob / len(output.token_ids) ** penalty for output in outputs]
        assert ours == pytest.approx(scores, rel=1e-4)
        for output in outputs:
            total = sum(
                entries[token][0] for entries, token in zip(output.logprobs, output.token_ids, strict=True)
            )
            assert total == pytest.approx(output.cumulative_logprob, abs=1e-4)


@seeded(max_examples=40)
@given(
    st.integers(0, 10**6),
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.sampled_from([0, 0.4, -0.3]),
)
def test_width_schedule_and_diversity_equal_brute_force(seed, widths, rate):
    widths = widths if max(widths) > 1 else [*widths, 2]
    width = max(widths)
    options = SearchOptions(width, width, end_id=5, width_schedule=tuple(widths), diversity_rate=rate)
    (search,) = run([(seed, options, 8)])
    right = brute_force.search(
        lambda histories: logits_after(seed, histories).log_softmax(1),
        8,
        widths,
        ends=lambda tokens: tokens[-1] == 5,
        diversity_rate=rate,
    )
    assert [output.token_ids for output in search.outputs()] == [output.token_ids for output in right]


@seeded(max_examples=25)
@given(st.lists(cases(), min_size=1, max_size=3))
def test_table_and_settled_prefix_follow_the_histories(batch):
    cache, prefixes = {}, {}

    def check(searcher, entries):
        for search, slot, _ in entries:
            if search.done:
                continue
            width, steps = search.options.width, len(search.trellis.steps)
            # Stands for the KV cache: each beam writes its newest token in its own row.
            cache.setdefault(slot, []).append(searcher.state.tokens[slot, :width].tolist())
            table = searcher.state.table[slot, :width].tolist()
            for row, history in zip(table, histories_of(search), strict=True):
                assert row[: len(PROMPT)] == [0] * len(PROMPT)
                assert [cache[slot][step][row[len(PROMPT) + step]] for step in range(steps)] == history
            if (steps + slot) % 3:  # a stream may miss steps
                paths = search.trellis.paths(search.trellis.best_so_far())
                columns = zip(*(path.tokens for path in paths), strict=False)
                shared = list(itertools.takewhile(lambda column: len(set(column)) == 1, columns))
                assert search.settled_length() == len(shared)
                prefixes.setdefault(slot, []).append(search.prefix(len(shared)))

    for slot, search in enumerate(run(batch, after_step=check)):
        for prefix, output in itertools.product(prefixes.get(slot, []), search.outputs()):
            length = len(prefix.token_ids)
            assert (output.token_ids[:length], output.logprobs[:length]) == (
                prefix.token_ids,
                prefix.logprobs,
            )
            total = sum(
                entry[token][0] for entry, token in zip(prefix.logprobs, prefix.token_ids, strict=True)
            )
            assert prefix.cumulative_logprob == pytest.approx(total)


def test_a_stream_works_out_each_position_once(monkeypatch):
    worked_out, position = [], Search._position
    monkeypatch.setattr(Search, "_position", lambda *args: worked_out.append(args[2]) or position(*args))

    def stream(searcher, entries):
        if not (search := entries[0].search).done:
            search.prefix(search.settled_length())

    run([(0, SearchOptions(2, 2, logprobs=20), 36)], after_step=stream)
    assert worked_out == list(range(len(worked_out))) and len(worked_out) > 20


@seeded(max_examples=30)
@given(
    st.lists(cases(), min_size=1, max_size=3),
    st.sets(st.integers(0, VOCAB - 1), max_size=VOCAB - 2),
    st.booleans(),
)
def test_many_stop_tokens_give_what_a_list_of_them_gives(batch, stops, narrows):
    """Ids outside the vocabulary make them many, and end nothing."""
    seed, options, max_tokens = batch[0]
    options = dataclasses.replace(options, width_schedule=(options.width, 1, 2) if narrows else ())
    # Many always take the step in torch, whose last bits differ from those of Triton's.
    with mock.patch("tensorrt_llm_ext.kernels.beam_step.TritonStep.takes", return_value=False):
        few, many = (
            run([(seed, dataclasses.replace(options, stop_token_ids=ids), max_tokens), *batch[1:]])
            for ids in (tuple(stops), (*stops, *range(VOCAB, VOCAB + 300)))
        )
    assert many[0].masked_endings and many[0].candidates_per_beam == 2
    assert [search.outputs() for search in many] == [search.outputs() for search in few]


def test_ties_go_to_the_lower_beam_and_token():
    (search,) = run(
        [(0, SearchOptions(3, 3), 2)], score=lambda _, histories: torch.zeros(len(histories), 300)
    )
    assert [output.token_ids for output in search.outputs()] == [[0, 0], [0, 1], [0, 2]]


def test_fewer_sequences_than_beams_gives_no_filler():
    def only_two(seed, histories):
        legal = [4, 9] if histories == [[]] else [5]
        return logits_after(seed, histories).index_fill(
            1, torch.tensor(sorted({*range(VOCAB)} - {*legal})), -torch.inf
        )

    (search,) = run([(0, SearchOptions(4, 4, end_id=5), 6)], score=only_two)
    assert sorted(output.token_ids for output in search.outputs()) == [[4, 5], [9, 5]]
    assert {output.ending for output in search.outputs()} == {Ending.TOKEN}


@pytest.mark.parametrize(
    ("value", "cause"), [(torch.nan, "NaN"), (torch.inf, "+inf"), (-torch.inf, "no legal token")]
)
def test_bad_logits_fail_their_request_alone(value, cause):
    def spoil(seed, histories):
        logits = logits_after(seed, histories)
        return logits.fill_(value) if seed == 1 and len(histories[0]) == 2 else logits

    good = (2, SearchOptions(3, 3), 6)
    spoilt, beside = run([(1, SearchOptions(3, 3), 6), good], score=spoil)
    assert cause in spoilt.failure
    assert [output.token_ids for output in beside.outputs()] == transformers_search(*good)[0]
