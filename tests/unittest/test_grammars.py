"""Grammars on beams that fork, beside the libraries on their own."""

import math
import random

import llguidance
import numpy as np
import pytest
import torch
import xgrammar

from tensorrt_llm_ext import processors as p
from tensorrt_llm_ext.embedded import GuidedDecodingParams, SamplingParams
from tensorrt_llm_ext.processors import (
    compiler,
    forking,
    grammars,
    json_states,
    libraries,
    masks,
    matching,
    plan,
    step,
)
from tensorrt_llm_ext.vocabulary import Vocabulary
from tests.harness import models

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


def on_xgrammar(vocabulary):
    return xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(vocabulary.tokenizer))


def test_xgrammars_matchers_follow_their_beams_without_a_fork(vocabulary, place):
    grammar = 'root ::= item+\nitem ::= "(" item* ")" | "[" item* "]" | [a-c]+ ","'
    compiled = on_xgrammar(vocabulary).compile_grammar(grammar)

    def reference(input_ids, scores):
        bitmask = xgrammar.allocate_token_bitmask(len(scores), SIZE)
        for row, ids in enumerate(input_ids.tolist()):
            matcher = xgrammar.GrammarMatcher(compiled)
            assert all(map(matcher.accept_token, ids[4:]))
            matcher.fill_next_token_bitmask(bitmask, row)
        xgrammar.apply_token_bitmask_inplace(scores, bitmask)
        scores[:, END] = -math.inf
        return scores

    walk(
        [p.Grammar(grammar), p.Ban([END])],
        reference,
        place,
        steps=40,
        vocabulary=vocabulary,
        among=range(SIZE),
    )


def some_pattern(chance, sets, depth=2):
    def part():
        group = depth and chance.random() < 0.3
        body = f"({some_pattern(chance, sets, depth - 1)})" if group else chance.choice(sets)
        return body + chance.choice(["", "", "", "?", "*", "+", "{2}", "{1,3}", "{2,}"])

    return "|".join("".join(part() for _ in range(chance.randint(1, 3))) for _ in range(chance.randint(1, 2)))


def test_shared_masks_equal_those_of_fresh_matchers(vocabulary):
    chance = random.Random(0)
    sets = ["t", "h", "e", "the", " ", ".", "[a-h]", "[^e]", r"\w", r"\s", r"[\d.]", r"\.", "é", "[à-ü]"]
    patterns = [some_pattern(chance, sets) for _ in range(12)]
    patterns += [
        "[a-z ]{1,25}",
        "[a-z]{20,}",
        "^(the|these) sea$",
        "(?i)[t-z]+e",
        "[a-z&&[^e]]+e",
        "(e?){300}t",
    ]
    tokenizer = llguidance.LLTokenizer(vocabulary.tokenizer.backend_tokenizer.to_str(), eos_token=END)
    for pattern in patterns:
        beams = Beams([p.Regex(pattern)], 6, vocabulary)
        for _ in range(10):
            allowed = [set(tokens) - {END} for tokens in beams.allowed()]
            for history, tokens in zip(beams.histories, allowed, strict=True):
                matcher = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_regex(pattern))
                assert matcher.consume_tokens(history)
                assert tokens == {i for i, bias in enumerate(matcher.compute_logit_bias()) if bias} - {END}, (
                    pattern
                )
            legal = [(beam, token) for beam, tokens in enumerate(allowed) for token in sorted(tokens)]
            if not legal:
                break
            beams.move(chance.sample(legal, min(6, len(legal))))


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


TEXT, NUMBER, NULL = {"type": "string"}, {"type": "number"}, {"type": "null"}
SHORT, WORD = {"type": "string", "minLength": 2, "maxLength": 3}, {"enum": ["ab", "ba", "b"]}
#: In each, what some values hold bears on the masks, and what others hold does not.
SCHEMAS = {
    "free": {"type": "array", "items": record(a=TEXT, b=NUMBER), "minItems": 2, "maxItems": 3},
    "bounded": record(a=SHORT, b={"type": "integer", "minimum": 5, "maximum": 120}, ab=WORD),
    "pattern": record(a={"type": "string", "pattern": "^(a.|b..)$"}, b=TEXT),
    "other keys": {"type": "object", "properties": {"a": TEXT, "b": WORD}, "additionalProperties": SHORT},
    "references": {
        **record(a={"$ref": "#/$defs/word"}, b={"anyOf": [{"$ref": "#"}, {"$ref": "#/properties/a"}]}),
        "$defs": {"word": WORD},
    },
    "tuple": {"type": "array", "prefixItems": [TEXT, WORD, SHORT], "items": NUMBER},
    "union by word": {"anyOf": [record(a={"const": "a"}, b=NUMBER), record(a=TEXT, b=NULL)]},
    "union by length": {"anyOf": [record(a=record(a=SHORT), b=NUMBER), record(a=record(a=TEXT), b=NULL)]},
    "union by type": {"anyOf": [record(a={"type": "integer"}, b=TEXT), record(a=NUMBER, b=NULL)]},
    "constant objects": record(a={"enum": [{"a": "a", "b": 1}, {"a": "b", "b": 2}]}, b=TEXT),
}


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar"])
@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schemas_shared_masks_equal_those_of_fresh_matchers(vocabulary, name, compact, backend):
    chance, constraint = random.Random(0), p.JsonSchema(SCHEMAS[name], compact=compact)
    constraint._spec = constraint._spec._replace(backend=backend)
    ready = constraint.loaded(vocabulary.tokenizer, False, has_last_word=False)
    start = compiler.compiler_for(vocabulary.tokenizer).load(ready._spec, ready._program, ready._reach).start
    # Few characters, so that values end and texts meet in one state.
    likely = {bytes([byte]): 300 for byte in 'ab012.,:[]{}"é'.encode()} | {b'"': 900, b" ": 30, b"\\": 90}
    for _ in range(4):
        beams = Beams([ready], 8, vocabulary)
        for _ in range(45):
            rows, legal = beams.allowed(), []
            for beam, (history, tokens) in enumerate(zip(beams.histories, rows, strict=True)):
                matcher = start.copy()
                assert all(map(matcher.accept, history))
                bits = np.unpackbits(np.frombuffer(matcher.mask().bits, np.uint8), bitorder="little")
                if tokens or not beam:  # another layout may have beaten it, but never the best
                    assert {*tokens} - {END} == {*np.flatnonzero(bits[:SIZE])} - {END}, history
                legal += [(beam, token) for token in tokens if token != END]
            if not legal:
                break
            weights = [likely.get(vocabulary.pieces[token], 1) for _, token in legal]
            beams.move([*dict.fromkeys(chance.choices(legal, weights, k=8))])


def allowed_after(vocabulary, constraint, text):
    beams = Beams([constraint.loaded(vocabulary.tokenizer, False, has_last_word=False)], 2, vocabulary)
    for letter in text:
        beams.allowed()
        beams.move([(0, vocabulary.pieces.index(letter.encode()))])
    return beams.allowed()[0]


@pytest.mark.parametrize(
    ("backend", "schema", "texts"),
    [
        # To xgrammar a listed key may also be one of the others, after which no listed key may follow.
        (
            "xgrammar",
            {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}, "additionalProperties": TEXT},
            ['{"a":123,"b":', '{"a":"a","b":'],
        ),
        # It takes the point in a bound for any character.
        ("xgrammar", record(a={"type": "number", "minimum": 0.5}), ['{"a":1}', '{"a":0}']),
        # Its constants have no white space.
        (
            "xgrammar",
            {"anyOf": [record(a={"const": [1]}, b=NUMBER), record(a={"type": "array"}, b=NULL)]},
            ['{"a": [1],"b":', '{"a":[ 1],"b":'],
        ),
        (
            "llguidance",
            {"$ref": "#/definitions/0", "definitions": [{"enum": ["aab", "bba"]}]},
            ['"aa', '"bb'],
        ),
    ],
)
def test_texts_that_the_library_tells_apart_share_no_mask(vocabulary, backend, schema, texts):
    constraint = grammars.guide(GuidedDecodingParams(json=schema), backend)
    ready, right = constraint.loaded(vocabulary.tokenizer, False), []
    start = compiler.compiler_for(vocabulary.tokenizer).load(ready._spec, ready._program, ready._reach).start
    for text in texts:
        matcher = start.copy()
        assert all(matcher.accept(vocabulary.pieces.index(letter.encode())) for letter in text)
        bits = np.unpackbits(np.frombuffer(matcher.mask().bits, np.uint8), bitorder="little")
        right.append(np.flatnonzero(bits[:SIZE]).tolist())
    assert [allowed_after(vocabulary, constraint, text) for text in texts] == right


@pytest.mark.parametrize(
    "schema",
    [{"anyOf": [True] * 10_000}, {"additionalProperties": {"$ref": "#"}, "allOf": [{"title": "a"}] * 90}],
)
def test_the_work_on_a_text_does_not_grow_with_its_schema(vocabulary, monkeypatch, schema):
    looks, member = [], json_states._member
    monkeypatch.setattr(json_states, "_member", lambda *args: looks.append(1) or member(*args))
    allowed_after(vocabulary, p.JsonSchema({"additionalProperties": schema}), '{"a":' * 20)
    assert 0 < len(looks) < 500


def test_a_long_schema_is_not_kept_as_objects(vocabulary):
    known = compiler.compiler_for(vocabulary.tokenizer)
    specs = [p.JsonSchema({"examples": [{}] * count})._spec for count in (100, 100_000)]
    loaded = [known.load(spec, known.program(spec), "all") for spec in specs]
    assert [each.json_states is None for each in loaded] == [False, True]


def test_beams_that_differ_in_free_values_share_a_mask_and_a_matcher(vocabulary, monkeypatch):
    schema = {"type": "array", "items": record(a=TEXT, b=NUMBER), "title": "Not seen before"}
    beams, counts, fed = Beams([p.JsonSchema(schema)], 3, vocabulary), [], []
    compute, consume = masks.Masks._computed, matching.Matching._consume
    monkeypatch.setattr(masks.Masks, "_computed", lambda *args: counts.append(len(args[1])) or compute(*args))
    monkeypatch.setattr(matching.Matching, "_consume", lambda *args: fed.append(1) or consume(*args))
    texts = [f'[{{"a":"{letter * 20}","b":{digit * 9}}},'.encode() for letter, digit in ("a1", "b2", "c3")]
    for column in zip(*texts, strict=True):
        beams.allowed()
        tokens = [vocabulary.pieces.index(bytes([byte])) for byte in dict.fromkeys(column)]
        if len(beams.histories) > 1:
            beams.move([(beam, tokens[beam % len(tokens)]) for beam in range(3)])
        else:
            beams.move([(0, token) for token in tokens])
    assert set(counts) == {1}
    assert len(counts) == 1 + len('[{"a":"","b":1}')
    assert len(fed) < 2 * len(texts[0])


def test_matchers_rest_while_masks_are_known_and_then_catch_up(vocabulary, monkeypatch):
    pattern, fed = "[a-c]{40}(ab|ba)[a-c]{3}the sea[a-c]+", []
    tokenizer = llguidance.LLTokenizer(vocabulary.tokenizer.backend_tokenizer.to_str(), eos_token=END)
    consume = matching.Matching._consume
    monkeypatch.setattr(matching.Matching, "_consume", lambda *args: fed.append(1) or consume(*args))
    chance, beams, counts = random.Random(0), Beams([p.Regex(pattern)], 6, vocabulary), []
    for _ in range(50):
        legal = [(beam, token) for beam, tokens in enumerate(beams.allowed()) for token in tokens]
        counts.append(len(fed))
        right = []
        for beam, history in enumerate(beams.histories):
            matcher = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_regex(pattern))
            assert matcher.consume_tokens(history)
            right += [(beam, i) for i, bias in enumerate(matcher.compute_logit_bias()) if bias and i != END]
        assert [pair for pair in legal if pair[1] != END] == right
        beams.move(chance.sample(right, min(6, len(right))))
    assert counts[10] == 0 < counts[-1]


@pytest.mark.parametrize("piece", [b"1", b"<|end|>"])
def test_a_token_against_a_known_mask_fails_at_once(vocabulary, piece):
    beams = Beams([p.Regex("[a-z<|>]{99}")], 2, vocabulary)
    for token in b"a", b"b", piece:
        beams.allowed()
        beams.move([(0, vocabulary.pieces.index(b"c")), (0, vocabulary.pieces.index(token))])
    assert "lifted its ban" in step.run(torch.zeros(2, SIZE), [(beams.chain, 0)])[0]


@pytest.mark.parametrize(
    ("pattern", "computed"), [("([a-z]+ )*[a-z]+", 1), ("[a-z]{1,500}", 1), ("(?i)[a-z]+", 8)]
)
def test_beams_in_one_state_share_one_mask(vocabulary, monkeypatch, pattern, computed):
    beams, counts = Beams([p.Regex(pattern)], 8, vocabulary), []
    beams.move([(0, token) for token in vocabulary.tokenizer.convert_tokens_to_ids(list("abcdefgh"))])
    known, compute = compiler.compiler_for(vocabulary.tokenizer), masks.Masks._computed
    monkeypatch.setattr(known, "masks", masks.Masks())
    monkeypatch.setattr(masks.Masks, "_computed", lambda *args: counts.append(len(args[1])) or compute(*args))
    beams.allowed()
    assert sum(counts) == computed


@pytest.mark.parametrize(
    "grammar",
    ['start: "a" /[0-3]/ | "b" /[4-6]/ | "c" /[7-9]/', 'root ::= "a" [0-3] | "b" [4-6] | "c" [7-9]'],
)
def test_masks_from_several_threads_keep_their_order(vocabulary, monkeypatch, grammar):
    monkeypatch.setattr(masks, "_THREADS", 3)
    ready, known = (
        p.Grammar(grammar).tokenized(vocabulary.tokenizer),
        compiler.compiler_for(vocabulary.tokenizer),
    )
    matchers = [known.load(ready._spec, ready._program, ready._reach).start.copy() for _ in range(7)]
    assert all(map(lambda m, letter: m.accept(vocabulary.pieces.index(letter.encode())), matchers, "abcbaac"))
    threaded, _ = masks.Masks().of(matchers, [None] * 7, seconds_each=1)
    assert threaded == [matcher.mask() for matcher in matchers]
    assert len(set(threaded)) == 3


@pytest.mark.parametrize(
    "word", ["word: /[a-z]+/", "word[max_tokens=3]: /[a-z]+/", 'word[stop="e"]: /[a-z]*/']
)
def test_masks_are_the_same_in_any_lane(vocabulary, monkeypatch, word):
    monkeypatch.setattr(masks, "_THREADS", 3)
    monkeypatch.setattr(libraries, "_SECONDS_PER_LEXER", math.inf)
    grammar = p.Grammar(f'start: item (" " item)* "."\nitem: word | "(the sea " start ")"\n{word}')
    alone, spread = (Beams([grammar], 6, vocabulary) for _ in range(2))
    chance, compute, lanes = random.Random(0), masks.Masks._computed, set()
    marks = [vocabulary.pieces.index(piece) for piece in (b"(", b" ", b"e")]
    for _ in range(80):
        monkeypatch.setattr(masks.Masks, "_computed", lambda self, some, _: compute(self, some, 0))
        right = alone.allowed()
        monkeypatch.setattr(masks.Masks, "_computed", lambda self, some, _: compute(self, some, 1))
        assert spread.allowed() == right
        lanes.add(tuple(sorted(matcher.lane for matcher in spread.chain._rules[0]._matchers)))
        legal = [(beam, token) for beam, tokens in enumerate(right) for token in tokens if token != END]
        pairs = chance.choices(legal, [30 if token in marks else 1 for _, token in legal], k=6)
        alone.move(pairs)
        spread.move(pairs)
    assert lanes == {(0,), (0, 0, 1, 1, 2, 2)}


@pytest.mark.parametrize(
    ("to_build", "to_mask", "sizes"), [(math.inf, 1, [2, 2]), (math.inf, 0, [4]), (0, 1, [4])]
)
def test_matchers_that_share_a_lexer_share_a_thread(vocabulary, monkeypatch, to_build, to_mask, sizes):
    monkeypatch.setattr(libraries, "_SECONDS_PER_LEXER", to_build)
    program = p.Grammar("start: /[a-z]+/").tokenized(vocabulary.tokenizer)._program
    start = compiler.compiler_for(vocabulary.tokenizer).lexicon.load(program, "lark")
    assert start.accept(vocabulary.pieces.index(b"a"))
    shares = masks._shares([start.copy() for _ in range(4)], 2, to_mask)
    assert [[matcher.lane for matcher in share] for share in shares] == [[i] * n for i, n in enumerate(sizes)]


def test_a_lexer_that_has_met_its_limit_fails_no_later_request():
    vocabulary = Vocabulary(models.tokenizer("smollm2"))
    grammar, chance = p.Grammar(r"start: /[a-zA-Z ]*[a-m][a-zA-Z ]{20}\./"), random.Random(0)

    def failures_of(beams):
        logits = torch.zeros(beams.width, len(vocabulary.pieces))
        if not (failures := step.run(logits, [(beams.chain, 0)])):
            beams.move([(0, chance.choice(logits[0].isfinite().nonzero().flatten().tolist()))])
        return failures

    first = Beams([grammar], 1, vocabulary)
    (message,) = next(filter(None, (failures_of(first) for _ in range(500)))).values()
    assert "lexer" in message
    assert not failures_of(Beams([grammar], 1, vocabulary))


def test_a_forced_mask_is_kept_only_for_its_last_token(vocabulary):
    ready = p.Regex("athe sea|bquick").loaded(vocabulary.tokenizer, False)
    start = compiler.compiler_for(vocabulary.tokenizer).load(ready._spec, ready._program, ready._reach).start
    known, matchers = masks.Masks(), [start.copy(), start.copy()]
    positions = [("key", "state", vocabulary.pieces.index(letter)) for letter in (b"a", b"b")]
    assert all(matcher.accept(position[2]) for matcher, position in zip(matchers, positions, strict=True))
    found, _ = known.of(matchers, positions, 0)
    assert found[0] != found[1]
    assert [*map(known.known, [*positions, ("key", "state", END)])] == [*found, None]
    assert known.name(positions[0]) != known.name(positions[1])


def test_tokens_that_differ_in_white_space_pool_their_probability(vocabulary, place):
    beams = Beams([p.JsonSchema({"type": "array", "items": {"type": "string"}})], 2, vocabulary)
    beams.move([(0, vocabulary.pieces.index(b"["))])
    spaces = [i for i, piece in enumerate(vocabulary.pieces) if piece and not piece.strip(b" \t\r\n")]
    logits = torch.zeros(2, SIZE, **place)
    logits[0, spaces[1:3]] = 1
    assert step.run(logits, [(beams.chain, 0)]) == {}
    assert logits[0, spaces].isfinite().nonzero().tolist() == [[1]]
    assert logits[0, spaces[1]].item() == pytest.approx(math.log(2 * math.e + len(spaces) - 2))
    beams.move([(0, vocabulary.pieces.index(b'"'))])
    assert beams.edited()[0, vocabulary.pieces.index(b" ")] == 0  # in a string it is content


@pytest.mark.parametrize("as_field", [False, True])
def test_a_ban_after_a_schema_leaves_the_other_white_space(vocabulary, as_field):
    space, line = map(vocabulary.pieces.index, (b" ", b"\n"))
    own = [p.JsonSchema({"type": "array"}), *([] if as_field else [p.Ban([line])])]
    params = SamplingParams(logits_processor=own, bad_token_ids=[line] if as_field else None)
    beams = Beams(plan.make_plan(params, vocabulary.tokenizer).recipes, 2, vocabulary)
    beams.move([(0, vocabulary.pieces.index(b"["))])
    logits = torch.zeros(2, SIZE)
    logits[0, line] = 1
    assert step.run(logits, [(beams.chain, 0)]) == {}
    assert logits[0, [space, line]].isfinite().tolist() == [True, False]


# The same language as xgrammar's, on texts inside it and outside.


def some_grammar(chance):
    names = ["root", "start", "word"]

    def option(references):
        parts = ['"a"', '"ab"', '"b"', '"("', "[a-b]", "[^a]", *references]
        return " ".join(chance.choice(parts) + chance.choice(["", "", "?", "*", "+"]) for _ in range(2))

    return "\n".join(
        f'{n} ::= {option(names[i + 1 :])}\n  | "(" {option(names)}' for i, n in enumerate(names)
    )


def some_schema(chance, depth=2):
    if depth and chance.random() < 0.4:
        return {"type": "array", "items": some_schema(chance, depth - 1), "maxItems": chance.randint(1, 3)}
    if depth and chance.random() < 0.6:
        names = {name: some_schema(chance, depth - 1) for name in "ab"}
        required = list("ab"[: chance.randint(1, 2)])
        return {"type": "object", "properties": names, "required": required, "additionalProperties": False}
    bounded = {"type": "integer", "minimum": 1, "maximum": 25}
    return chance.choice(
        [bounded, {"type": "boolean"}, {"enum": ["a", 1, None]}, {"type": "string", "maxLength": 2}]
    )


def texts_near(compiled, chance, alphabet):
    """Random walks through xgrammar's language, and each with one character changed."""
    for _ in range(6):
        matcher, text = xgrammar.GrammarMatcher(compiled), ""
        while len(text) < 60 and not (chance.random() < 0.3 and matcher.accept_token(END)):
            text += next((c for c in chance.sample(alphabet, len(alphabet)) if matcher.accept_string(c)), "")
        cut = chance.randint(0, len(text))
        yield from (text, text[:cut] + chance.choice(["", *alphabet]) + text[cut + 1 :])


def is_reached(constraint, text, width, vocabulary):
    """Whether some split of the text into legal tokens may end."""
    beams, rest = Beams([constraint], width, vocabulary), text.encode()
    while rest:
        fitting = [t for t in beams.allowed()[0] if t != END and rest.startswith(vocabulary.pieces[t])]
        if not fitting:
            return False
        token = max(fitting, key=lambda t: len(vocabulary.pieces[t]))
        rest = rest[len(vocabulary.pieces[token]) :]
        beams.move([(0, token)])
    return END in beams.allowed()[0]


@pytest.mark.parametrize("kind", ["grammar", "regex", "json"])
def test_every_width_has_xgrammars_language(vocabulary, kind):
    chance, theirs, verdicts = random.Random(0), on_xgrammar(vocabulary), []
    for _ in range(12):
        if kind == "grammar":
            source = some_grammar(chance)
            compiled, ours, alphabet = theirs.compile_grammar(source), p.Grammar(source), "ab(c"
        elif kind == "regex":
            source = some_pattern(chance, ["a", "b", "ab", "[a-c]", "[^a]", r"\d", "."], 1)
            compiled, ours, alphabet = theirs.compile_regex(source), p.Regex(source), "abc1"
        else:
            source = some_schema(chance)
            compiled, ours, alphabet = (
                theirs.compile_json_schema(source),
                p.JsonSchema(source),
                '{}[]":,ab12truefalsn',
            )
        for text in texts_near(compiled, chance, alphabet):
            matcher = xgrammar.GrammarMatcher(compiled)
            verdicts.append(is_inside := matcher.accept_string(text) and matcher.accept_token(END))
            assert [is_reached(ours, text, width, vocabulary) for width in (1, 2)] == [is_inside] * 2, (
                source,
                text,
            )
    assert 0.15 < sum(verdicts) / len(verdicts) < 0.85


@pytest.mark.parametrize(
    ("guided", "inside", "outside"),
    [
        ({"grammar": "root ::= [à-ü]+"}, "éü", "e"),
        ({"grammar": r"root ::= [\u4e00-\u9fa5]"}, "日", "é"),
        ({"grammar": 'root ::= [^é]+ "é"'}, "aé", "aéé"),
        ({"grammar": 'root ::= "[é" word "s]" # [é]\nword ::= [a-z]+'}, "[écats]", "[écat]"),
        ({"regex": "[a-zé]+"}, "café", "cafè"),
        ({"json": {"type": "string", "pattern": "^[à-ü]$"}}, '"é"', '"e"'),
    ],
)
def test_a_class_holds_characters_beyond_ascii(vocabulary, guided, inside, outside):
    constraint = grammars.guide(GuidedDecodingParams(**guided), "xgrammar")
    assert [is_reached(constraint, text, 2, vocabulary) for text in (inside, outside)] == [True, False]
