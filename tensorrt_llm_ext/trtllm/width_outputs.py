"""Stores each request's logits and extra outputs at its own width. Upstream takes one width for a pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from .requests import rows_of


def logits_by_request(
    contexts: list[Any], generations: list[Any], logits: torch.Tensor, context_ends: list[int]
) -> Iterator[tuple[list[Any], list[Any], torch.Tensor, int, list[int]]]:
    """The first arguments of `HandleLogits`, for each request that asks for logits."""
    for request, begin, end in zip(contexts, context_ends, context_ends[1:], strict=False):
        if request.py_return_context_logits or request.py_return_generation_logits:
            yield [request], [], logits[begin:end], rows_of(request), [0, end - begin]
    end = context_ends[-1]
    for request in generations:
        begin, end = end, end + rows_of(request)
        if request.py_return_generation_logits:
            yield [], [request], logits[begin:end], end - begin, [0]


def outputs_by_request(
    contexts: list[Any], generations: list[Any], outputs: dict[str, torch.Tensor], context_tokens: int
) -> Iterator[tuple[list[Any], list[Any], dict[str, torch.Tensor], int, int]]:
    """The arguments of `HandleAdditionalOutputs`, for each request that asks for such outputs."""
    if not any(request.py_additional_outputs for request in contexts + generations):
        return
    all_tokens = context_tokens + sum(map(rows_of, generations))
    token = row = 0  # an output has a row for every token, or only for those that are sampled from
    for index, request in enumerate(contexts + generations):
        is_prompt, width = index < len(contexts), rows_of(request)
        tokens, rows = (request.context_chunk_size, 1) if is_prompt else (width, width)
        own = {
            name: output[token : token + tokens] if len(output) == all_tokens else output[row : row + rows]
            for name in request.py_additional_outputs or ()
            for output in [outputs[name]]
        }
        if own:
            yield ([request], [], own, width, tokens) if is_prompt else ([], [request], own, width, 0)
        token, row = token + tokens, row + rows
