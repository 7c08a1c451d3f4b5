"""Tells a real difference from `transformers` from a near tie that rounding has turned the other way."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from ..patches.trial import Answer, Ask, Failed, Output
from .reference import Reference


@dataclass
class Agreement:
    #: False if the tokens differ from those of `transformers` by a near tie.
    identical: bool
    #: Between a beam's score and the one that `transformers` gives the same tokens.
    largest_gap: float = 0.0


def judge(reference: Reference, request: Ask, answer: Answer) -> Agreement:
    """Raises `Failed` for a difference that rounding can't explain."""
    outputs = answer.sound_outputs()
    if len({tuple(output.token_ids) for output in outputs}) != request.width:
        raise Failed(f"width {request.width} gave {[output.token_ids for output in outputs]}")
    for output in outputs:
        ids = output.token_ids
        length = ids.index(request.end_id) + 1 if request.end_id in ids else request.max_tokens
        if len(ids) != min(length, request.max_tokens):
            raise Failed(f"an output has {len(ids)} tokens, not {min(length, request.max_tokens)}")
    if request.width == 1:
        return _judge_greedy(reference, request, outputs[0].token_ids)
    return _judge_beams(reference, request, outputs)


def _judge_greedy(reference: Reference, request: Ask, token_ids: list[int]) -> Agreement:
    scores = reference.scores_along(request, token_ids)
    for step, (token, row) in enumerate(zip(token_ids, scores, strict=True)):
        if not (behind := (row.max() - row[token]).item()) <= reference.tolerance:
            raise Failed(f"token {step} is {token}; transformers puts it {behind:.3f} behind {row.argmax()}")
    return Agreement(scores.argmax(-1).tolist() == token_ids)


def _judge_beams(reference: Reference, request: Ask, outputs: list[Output]) -> Agreement:
    gaps, ranks = [], []
    for index, output in enumerate(outputs):
        ids = output.token_ids
        right = reference.scores_along(request, ids)[range(len(ids)), ids].sum().item()
        score = math.nan if output.score is None else output.score
        if not abs(score - right) <= reference.tolerance * math.sqrt(len(ids)):
            raise Failed(
                f"beam {index} of {len(outputs)} scores {score:.3f}; transformers gives it {right:.3f}"
            )
        gaps.append(abs(score - right))
        ranks.append(score / len(ids) ** request.length_penalty)
    if any(later > earlier + 1e-4 for earlier, later in itertools.pairwise(ranks)):
        raise Failed(f"the beams are not in the order of their scores: {[round(rank, 3) for rank in ranks]}")

    expected = reference.expected(request)
    got, wanted = ([output.token_ids for output in side] for side in (outputs, expected.outputs))
    # Once a near tie has fallen the other way the searches part for good, and either may end up ahead.
    if sorted(got) != sorted(wanted) and expected.closest_call > reference.tolerance:
        missing = next(ids for ids in wanted if ids not in got)
        raise Failed(f"width {request.width} lacks {missing}, which transformers finds with no near tie")
    return Agreement(got == wanted, max(gaps))
