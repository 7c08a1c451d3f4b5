"""The arguments that processors refuse, and the most extreme ones that they take."""

import math
import types

import pytest
import torch

from tensorrt_llm_ext import processors as p
from tensorrt_llm_ext.processors import penalties
from tensorrt_llm_ext.processors.plan import as_recipe

from .moving_beams import SIZE, TABLE, Beams


def fields(**values):
    return penalties.penalties(types.SimpleNamespace(**dict.fromkeys(penalties.FIELDS) | values))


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
        (lambda: p.Allow([]), "at least one"),
        (lambda: p.Choice([]), "at least one"),
        (lambda: p.Choice("yes"), "must be a list"),
        (lambda: p.Choice([1, 2]), "must be a list"),
        (lambda: p.StateMachine(TABLE, start="c"), "'c' is not in the table"),
        (lambda: p.StateMachine(TABLE, accept=["c"]), "'c' is not in the table"),
        (lambda: p.FromTransformers(3), "input_ids, scores"),
        (lambda: as_recipe(p.Processor), "must be a Processor object"),
        (lambda: p.Regex(None), "must be a string"),
        (lambda: p.JsonSchema({"title": "a" * 1_000_000}), "limit is 1,000,000"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()


@pytest.mark.parametrize(("sign", "repetition"), [(1, 1e-6), (-1, 1e6)])
def test_the_most_extreme_penalties_together_leave_scores_finite(sign, repetition):
    bias = torch.zeros(SIZE)
    bias[5] = sign * torch.finfo(torch.float32).max
    shifts = dict.fromkeys(("presence_penalty", "frequency_penalty"), -sign * 1e20)
    row = Beams(fields(embedding_bias=bias, repetition_penalty=repetition, **shifts), 1).edited()[0]
    assert row.isfinite().all() and row[5].item() == pytest.approx(sign * 1e26, rel=1e-4)
    assert bias[5].abs() == torch.finfo(torch.float32).max
