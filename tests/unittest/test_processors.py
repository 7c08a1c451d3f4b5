"""The processors' core: every rule against `transformers` or plain Python, on beams that fork at random."""

import collections
import json
import math
import pickle
import random
import types

import llguidance
import numpy as np
import pytest
import torch
import transformers

from tensorrt_llm_ext import processors as p
from tensorrt_llm_ext.beams import news
from tensorrt_llm_ext.beams.options import SearchOptions
from tensorrt_llm_ext.beams.search import Search
from tensorrt_llm_ext.processors import forking, grammars, matching, penalties, step, tokens
from tensorrt_llm_ext.processors.chain import Chain
from tensorrt_llm_ext.processors.plan import Plan, as_recipe
from tensorrt_llm_ext.vocabulary import Vocabulary
from tests.harness import models

SIZE, END = models.VOCAB_SIZE, 0
PROMPT = [5, 6, 5, 7]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(
    params=[
        pytest.param({"dtype": torch.float32}, id="numpy"),
        pytest.param({"dtype": torch.float64}, id="torch"),  # takes the code that a GPU takes
        pytest.param({"device": "cuda"}, id="cuda", marks=needs_gpu),
    ]
)
def place(request):
    return request.param


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(models.tokenizer("llama"))


class Beams:
    """A request whose beams the test moves itself."""

    def __init__(self, processors, width, vocabulary=None, prompt=PROMPT, ending_ids=(END,), **options):
        self.width, self.prompt, self.histories = width, prompt, [[]]
        recipes = tuple(
            as_recipe(entry).tokenized(vocabulary and vocabulary.tokenizer) for entry in processors
        )
        self.search = (
            Search(SearchOptions(width, width, END, **options), len(prompt), 999) if width > 1 else None
        )
        self.chain = Chain(Plan(recipes, END, ending_ids), prompt, 0, vocabulary, self.search)

    def move(self, pairs):
        """`pairs` holds a source and a token per live beam."""
        self.histories = [[*self.histories[source], token] for source, token in pairs]
        if self.search is None:
            self.chain.append(pairs[0][1])
            return
        block = np.zeros((news.FIELDS, self.width), dtype=np.int32)
        block[[news.SOURCE, news.TOKEN], : len(pairs)] = np.array(pairs).T
        block[news.SCORE].view(np.float32)[len(pairs) :] = -np.inf
        self.search.record(block, 0)

    def edited(self, value=0.0):
        logits = torch.full((self.width, SIZE), value)
        assert step.run(logits, [(self.chain, 0)]) == {}
        return logits[: len(self.histories)]

    def allowed(self):
        return [row.isfinite().nonzero().flatten().tolist() for row in self.edited()]


def walk(processors, reference, place, *, steps=10, vocabulary=None, among=range(1, 12), on_log_probs=False):
    """Three requests share a pass, with a stranger's row between two of them. Their rows must equal
    `reference(histories with the prompt, scores)` at every step."""
    chance = random.Random(0)
    requests = {row: Beams(processors, width, vocabulary) for row, width in ((0, 1), (1, 4), (6, 3))}
    for _ in range(steps):
        raw = torch.randn(9, SIZE, generator=torch.Generator().manual_seed(chance.getrandbits(30)))
        logits = raw.to(**place, copy=True)
        assert step.run(logits, [(beams.chain, row) for row, beams in requests.items()]) == {}
        logits = logits.float().cpu()
        assert torch.equal(logits[5], raw[5])
        for row, beams in requests.items():
            rows = slice(row, row + len(beams.histories))
            scores = raw[rows].log_softmax(dim=1) if on_log_probs and beams.search else raw[rows].clone()
            right = reference(torch.tensor([PROMPT + history for history in beams.histories]), scores)
            torch.testing.assert_close(logits[rows], right, atol=1e-5, rtol=1e-5)
            legal = [(s, t) for s, t in right.isfinite().nonzero().tolist() if t in among]
            live = chance.choice([beams.width, beams.width, max(1, beams.width - 1)])
            beams.move(chance.sample(legal, min(live, len(legal))))


def only(allowed_after):
    return transformers.PrefixConstrainedLogitsProcessor(lambda _, ids: allowed_after(ids.tolist()[4:]), 1)


TABLE = {"a": {3: "b", 1: "a", 2: "b"}, "b": {4: "a", 5: "b"}}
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


@pytest.mark.parametrize("most_batched", [0, 4096], ids=["kept on the device", "batched"])
@pytest.mark.parametrize("name", BUILT_INS)
def test_a_built_in_equals_transformers(name, most_batched, place, monkeypatch):
    monkeypatch.setattr(tokens, "_MOST_BATCHED", most_batched)
    processor, reference = BUILT_INS[name]
    walk([pickle.loads(pickle.dumps(processor))], reference, place, among=range(1, 6))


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
def test_a_penalty_equals_transformers(name, place):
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
    assert first._trie is second._trie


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
def test_built_ins_never_wait_for_the_device(vocabulary):
    recipes = [entry[0] for entry in (*BUILT_INS.values(), *PENALTIES.values())] + [p.Regex("[a-z]+")]
    jobs = [
        (Beams([recipe, p.Allow(range(SIZE))], width, vocabulary).chain, 0)
        for recipe in recipes
        for width in (1, 2)
    ]
    jobs = [(chain, 2 * index) for index, (chain, _) in enumerate(jobs)]
    logits = torch.randn(2 * len(jobs), SIZE, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert step.run(logits, jobs) == {}
        assert step.check(logits, jobs, also_masked=range(len(jobs)))[1] is not None
    finally:
        torch.cuda.set_sync_debug_mode("default")


def chained_schema(links):
    definitions = {
        f"d{i}": {"type": "object", "properties": {"x": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(links)
    }
    return {"$defs": definitions | {f"d{links}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def chained_grammar(links):
    return "start: r0\n" + "".join(f'r{i}: "x" r{i + 1}\n' for i in range(links)) + f'r{links}: "y"'


def wide_schema(properties):
    names = ["properties", *(f"p{i}" for i in range(1, properties))]
    return {"type": "object", "properties": {name: {"type": "null"} for name in names}}


def fields(**values):
    return penalties.penalties(types.SimpleNamespace(**dict.fromkeys(penalties.FIELDS) | values))


def nested_schema(levels):
    schema = {}
    for _ in range(levels - 1):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: p.Ban("word"), "must be a list"),
        (lambda: p.Ban([-1]), "from 0 to"),
        (lambda: p.Ban([1.5]), "token ids"),
        (lambda: p.Ban([[]]), "empty"),
        (lambda: p.Bias({1: math.nan}), "NaN"),
        (lambda: p.Bias({1: 1e38}), r"Bias .* to 1e\+20"),
        (lambda: fields(embedding_bias=[0, -1e38]), r"embedding_bias .* from -1e\+20"),
        (lambda: fields(repetition_penalty=1e-40), "repetition_penalty .* from 1e-06"),
        (lambda: fields(repetition_penalty=1e29), r"repetition_penalty .* to 1e\+06"),
        (lambda: fields(presence_penalty=1e29), r"presence_penalty .* to 1e\+20"),
        (lambda: fields(frequency_penalty=-1e29), r"frequency_penalty .* from -1e\+20"),
        (lambda: p.JsonSchema(wide_schema(2001)), "2,001 properties; the limit is 2,000"),
        (lambda: p.JsonSchema({"anyOf": [wide_schema(1500)] * 2}), "3,000 properties"),
        (lambda: p.Grammar("start: %json " + json.dumps(wide_schema(2001))), "2,001 properties"),
        (lambda: p.Allow([]), "at least one"),
        (lambda: p.Choice([]), "at least one"),
        (lambda: p.Choice("yes"), "must be a list"),
        (lambda: p.Choice([1, 2]), "must be a list"),
        (lambda: p.StateMachine(TABLE, start="c"), "'c' is not in the table"),
        (lambda: p.StateMachine(TABLE, accept=["c"]), "'c' is not in the table"),
        (lambda: p.FromTransformers(3), "input_ids, scores"),
        (lambda: as_recipe(p.Processor), "must be a Processor object"),
        (lambda: p.Regex(None), "must be a string"),
        (lambda: p.Regex("(" * 101 + ")" * 101), "limit is 100"),
        (lambda: p.Grammar("start: " + "(" * 101), "limit is 100"),
        (lambda: p.JsonSchema(nested_schema(101)), "limit is 100"),
        (lambda: p.JsonSchema(nested_schema(100_000)), "limit is 100"),
        (lambda: p.JsonSchema({"title": "a" * 1_000_000}), "limit is 1,000,000"),
        # Each of these three takes the whole process down if it reaches llguidance.
        (lambda: p.JsonSchema(chained_schema(2000)), "limit is 1,500"),
        (lambda: p.Grammar(chained_grammar(5000)), "limit is 1,500"),
        (lambda: p.JsonSchema({"type": "array", "maxItems": 2**31 - 1}), "limit is 50,000"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()


def test_what_is_just_within_the_limits_compiles(vocabulary):
    for processor in (
        p.JsonSchema(nested_schema(100)),
        p.JsonSchema(chained_schema(299)),
        p.JsonSchema(wide_schema(2000)),
        p.JsonSchema(json.dumps({"const": "[" * 500})),
        p.Grammar(chained_grammar(1490)),
        p.Regex("(" * 100 + "a" + ")" * 100 + r"\([(]" * 200),
    ):
        assert Beams([processor], 1, vocabulary).allowed()[0]


@pytest.mark.parametrize(("sign", "repetition"), [(1, 1e-6), (-1, 1e6)])
def test_the_most_extreme_penalties_together_leave_scores_finite(sign, repetition):
    bias = torch.zeros(SIZE)
    bias[5] = sign * torch.finfo(torch.float32).max
    shifts = dict.fromkeys(("presence_penalty", "frequency_penalty"), -sign * 1e20)
    row = Beams(fields(embedding_bias=bias, repetition_penalty=repetition, **shifts), 1).edited()[0]
    assert row.isfinite().all() and row[5].item() == pytest.approx(sign * 1e26, rel=1e-4)
    assert bias[5].abs() == torch.finfo(torch.float32).max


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
