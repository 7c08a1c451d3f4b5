"""Adds `cumulative_logprob` to each beam's choice. Upstream's models of a response have no place for it."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ...seams.api import Result

_KEY = "cumulative_logprob"


def format_with_scores(format: Callable[[Result, object], object], result: Result, args: object) -> object:
    """It may run in a postprocess worker, from which only what it returns comes back."""
    made = format(result, args)
    if not (result._done and result.sampling_params.use_beam_search):
        return made
    scores = _scores(result)
    if isinstance(made, list):
        return [_scored_event(event, scores) if '"finish_reason":"' in event else event for event in made]
    vars(made)[_KEY] = scores
    return made


def scored_body(body: bytes, results: list[Result]) -> bytes:
    """A whole response, given the result of each of its prompts."""
    response = json.loads(body)
    scores: list[float | None] = []
    for result in results:
        made = result.outputs[0]._postprocess_result
        scores += _scores(result) if made is None else vars(made)[_KEY]
    # Not by index: a prompt with fewer than `n` beams leaves a gap in the indices.
    for choice, score in zip(response["choices"], scores, strict=True):
        choice[_KEY] = score
    return _compact(response).encode()


def _scored_event(event: str, scores: list[float | None]) -> str:
    chunk = json.loads(event.removeprefix("data:"))
    for choice in chunk["choices"]:
        choice[_KEY] = scores[choice["index"] % len(scores)]  # the indices run on from prompt to prompt
    return f"data: {_compact(chunk)}\n\n"


def _scores(result: Result) -> list[float | None]:
    scores = (output.cumulative_logprob for output in result.outputs)
    return [score if score is not None and math.isfinite(score) else None for score in scores]


def _compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
