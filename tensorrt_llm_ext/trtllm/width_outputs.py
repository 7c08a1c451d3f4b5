"""Stores a prompt's first logits and extra outputs at its own width, not at the width of the pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

#: Context requests, generation requests, logits, width, and where each context request's rows end.
LogitsCall = tuple[list[Any], list[Any], torch.Tensor, int, list[int]]


def logits_by_width(
    contexts: list[Any], generations: list[Any], logits: torch.Tensor, width: int, context_ends: list[int]
) -> Iterator[LogitsCall]:
    """Splits a call of `HandleLogits` into calls that each have one width."""
    if not any(request.py_return_generation_logits and _width(request) != width for request in contexts):
        yield contexts, generations, logits, width, context_ends
        return
    for request, begin, end in zip(contexts, context_ends, context_ends[1:], strict=False):
        yield [request], [], logits[begin:end], _width(request), [0, end - begin]
    yield [], generations, logits[context_ends[-1] :], width, [0]


def retile_additional_outputs(contexts: list[Any], width: int) -> None:
    """Call after `HandleAdditionalOutputs`, which repeats a prompt's last row `width` times."""
    for request in contexts:
        if request.py_additional_outputs and request.is_last_context_chunk and _width(request) != width:
            if torch.cuda.is_available():
                torch.cuda.current_stream().synchronize()  # the rows are still on their way to the host
            for steps in request.py_result._additional_generation_outputs.values():
                steps[-1] = steps[-1][:, :1].repeat(1, _width(request), 1)


def _width(request: Any) -> int:
    return request.sampling_config.beam_width
