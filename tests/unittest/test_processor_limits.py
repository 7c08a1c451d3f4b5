"""The arguments that processors refuse, and the most extreme ones that they take."""

import json
import math
import types

import pytest
import torch

from tensorrt_llm_ext import processors as p
from tensorrt_llm_ext.processors import penalties
from tensorrt_llm_ext.processors.plan import as_recipe

from .moving_beams import SIZE, TABLE, Beams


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
