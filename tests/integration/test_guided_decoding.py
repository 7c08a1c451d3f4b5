"""Grammars, as processors and as `guided_decoding`, on whole requests."""

import json
import re

import jsonschema
import pytest

from tensorrt_llm_ext.processors import Bias, Grammar, JsonSchema, Regex
from tests.harness import models, oracle, tree
from tests.harness.requests import Request

from . import processor_samples as samples
from .test_processors import at_each_width, engine  # noqa: F401 - a fixture

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "age": {"type": "integer", "minimum": 10, "maximum": 99}},
    "required": ["ok", "age"],
    "additionalProperties": False,
}
LARK = 'start: "(" start ")" | /[0-9]/'
EBNF = 'root ::= "(" root ")" | [0-9]'
#: Random weights would write white space for ever, and never close an object.
TO_THE_POINT = Bias(
    {
        token: 30.0 if text in ("}", '"') else -30.0
        for token in range(models.VOCAB_SIZE)
        if (text := models.tokenizer("llama").decode([token])).isspace() or text in ("}", '"')
    }
)


def is_nested_digit(text):
    match = re.fullmatch(r"(\(*)[0-9](\)*)", text)
    return match and len(match[1]) == len(match[2])


def fits_schema(text):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))


CONSTRAINTS = {
    "Regex": ({"logits_processor": Regex("[0-9]{2}-[xyz]")}, re.compile("[0-9]{2}-[xyz]").fullmatch),
    "JsonSchema": (
        {"logits_processor": JsonSchema(SCHEMA, compact=True)},
        lambda text: fits_schema(text) and text == json.dumps(json.loads(text)),
    ),
    "Grammar": ({"logits_processor": Grammar(LARK)}, is_nested_digit),
    "regex": ({"guided_decoding": {"regex": "[0-9]{2}-[xyz]"}}, re.compile("[0-9]{2}-[xyz]").fullmatch),
    "json": ({"guided_decoding": {"json": SCHEMA}, "logits_processor": TO_THE_POINT}, fits_schema),
    "json_object": (
        {"guided_decoding": {"json_object": True}, "logits_processor": TO_THE_POINT},
        lambda text: isinstance(json.loads(text), dict),
    ),
    "lark": ({"guided_decoding": {"grammar": LARK}}, is_nested_digit),
    "ebnf": ({"guided_decoding": {"grammar": EBNF}}, is_nested_digit),
}


def assert_constrained(answer, holds):
    assert answer.error is None
    texts = [output.text for output in answer.outputs if output.finish_reason == "stop"]
    assert texts and all(map(holds, texts)), texts
    assert len(set(texts)) == len(texts)


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_finished_beams_satisfy_the_constraint_and_differ(engine, name):  # noqa: F811
    fields, holds = CONSTRAINTS[name]
    for answer in engine.generate(at_each_width(max_tokens=40, **fields)):
        assert_constrained(answer, holds)


def test_a_regex_equals_transformers_with_the_same_mask(engine):  # noqa: F811
    symbols = models.tokenizer("llama").convert_tokens_to_ids(list("#$%&"))
    requests = at_each_width(guided_decoding={"regex": "[#$%&]{2,5}"})

    def allowed(_, ids):
        return symbols * (len(ids) - 7 < 5) + [samples.END] * (len(ids) - 7 >= 2)

    answers = engine.generate(requests)
    oracle.assert_matches(
        "llama", requests, answers, prefix_allowed_tokens_fn=allowed, renormalize_logits=True
    )


def test_a_small_language_gives_each_text_once_and_no_filler(engine):  # noqa: F811
    answer = engine.generate([Request(models.prompt(1), 8, guided_decoding={"regex": "the|sea"})])[0]
    assert sorted(output.text for output in answer.outputs) == ["sea", "the"]


def test_a_stop_token_cannot_cut_a_constrained_answer_short(engine):  # noqa: F811
    stop = models.tokenizer("llama").convert_tokens_to_ids("#")
    requests = at_each_width(logits_processor=[Bias({stop: 20.0}), Regex("[#$%&]{3}")], stop_token_ids=[stop])
    for answer in engine.generate(requests):
        assert_constrained(answer, re.compile("[$%&]{3}").fullmatch)


def test_a_bad_guide_ends_its_own_request_alone(engine):  # noqa: F811
    causes = {
        "unclosed group": {"regex": "(a"},
        "does not compile": {"json": {"type": "colour"}},
        "EBNF lexer error": {"grammar": 'root ::= "a" (("'},
        "recursion limit": {"json": '{"items":' * 20_000 + "{}" + "}" * 20_000},
        "crashes": {"grammar": "start: r0\n" + "".join(f'r{i}: "x" r{i + 1}\n' for i in range(20_000))},
        ", the limit": {"regex": "a?" * 40_000},  # of time or of memory
        "#/uniqueItems": {"json": {"type": "array", "uniqueItems": True, "x-strict": True}},
        "the limit is 1,000,000": {"regex": "a" * 1_000_001},
        "Invalid structural tag": {"structural_tag": "{}"},
    }
    broken = [Request([1, 2], width, guided_decoding=guide) for guide in causes.values() for width in (1, 2)]
    answers = engine.generate(broken + at_each_width())
    for index, cause in enumerate(causes):
        assert cause in answers[2 * index].error and cause in answers[2 * index + 1].error
    oracle.assert_matches("llama", at_each_width(), answers[len(broken) :])


@pytest.fixture(params=["llguidance", "xgrammar"])
def backend(request):
    pytest.importorskip(request.param)
    return request.param


def test_grammar_means_the_engines_dialect_at_every_width(engines, trtllm_host, backend):
    own, other = (LARK, EBNF) if backend == "llguidance" else (EBNF, LARK)
    guided = engines.get(trtllm_host, guided_decoding_backend=backend)
    for answer in guided.generate(at_each_width(max_tokens=40, guided_decoding={"grammar": own})):
        assert_constrained(answer, is_nested_digit)
    assert all(answer.error for answer in guided.generate(at_each_width(guided_decoding={"grammar": other})))


def test_at_width_one_a_guide_gives_what_upstreams_decoder_gives(engines, trtllm_host, backend):
    requests = [
        Request(models.prompt(1), max_tokens=30, guided_decoding={"json": SCHEMA}),
        # The guide has the last word: it comes after a processor that overwrites the whole row.
        Request(models.prompt(2), guided_decoding={"regex": "[a-z]{4}"}, logits_processor=samples.Flatten()),
    ]
    # With overlap on a busy GPU, upstream alone goes wrong by the race that `pinned_inputs` fixes.
    upstream = {"overlay": False, "max_beam_width": 1, "disable_overlap_scheduler": True}
    before, after = (
        engines.get(trtllm_host, guided_decoding_backend=backend, **arguments).generate(requests)
        for arguments in (upstream, {})
    )
    assert [answer.tokens for answer in after] == [answer.tokens for answer in before]
    assert re.fullmatch("[a-z]{4}", after[1].outputs[0].text)


def test_a_guide_masks_the_right_row_beside_context_logits(engines, trtllm_host):
    requests = [
        Request(models.prompt(51), max_tokens=4, return_context_logits=True),
        Request(models.prompt(52), guided_decoding={"regex": "[0-9]{3}"}),
        Request(models.prompt(53), guided_decoding={"regex": "[0-9]{3}"}, logits_processor=samples.Force(9)),
    ]
    guided = engines.get(trtllm_host, guided_decoding_backend="llguidance")
    asking, constrained, cornered = guided.call(samples.generate_in_one_pass, requests)
    oracle.assert_matches("llama", requests[:1], [asking])
    assert_constrained(constrained, re.compile("[0-9]{3}").fullmatch)
    assert "no legal token" in cornered.error

    unpatched = engines.get(trtllm_host, guided_decoding_backend="llguidance", disable=("guided_decoding",))
    asking, _ = unpatched.call(samples.generate_in_one_pass, requests[:2])
    if tree.has(trtllm_host, f"{tree.EXECUTOR}._handle_guided_decoder_errors"):
        assert asking.context_logits[1].isinf().any()
    else:  # the token that the wrong row gave ends the loop
        unpatched.discard()
        assert "failed to accept last new token" in asking.error


@pytest.mark.parametrize("ranks", ["pp2"], indirect=True)
def test_xgrammars_tables_reach_the_last_rank_of_a_small_pipeline(engines, trtllm_host, ranks):
    guided = engines.get(trtllm_host, guided_decoding_backend="xgrammar", max_batch_size=2, **ranks)
    requests = at_each_width(max_tokens=40, guided_decoding={"grammar": EBNF})
    for answer in guided.generate(requests + requests[:1] * 4):
        assert_constrained(answer, is_nested_digit)


def test_without_the_patch_upstream_refuses_beams_and_ignores_a_guide(engines, trtllm_host):
    requests = at_each_width(guided_decoding={"regex": "[0-9]{3}"})
    plain, beams, _ = engines.get(trtllm_host, disable=("guided_decoding",)).generate(requests)
    oracle.assert_matches("llama", requests[:1], [plain])
    assert "beam" in beams.error.lower()
