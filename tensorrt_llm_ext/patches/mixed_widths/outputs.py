"""Finds each request's rows in a pass's outputs for the parts of upstream that take one width for a pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from ...seams import sample
from ...seams.requests import first_rows, has_beams
from ...seams.scopes import InFront
from ...transfer import to_device
from . import PATCH

if TYPE_CHECKING:
    from ...seams.engine import Batch, GuidedDecoder
    from ...seams.sample import Logits, Outputs


@PATCH.on(sample.LOGITS_CALLS)
def logits_by_request(call: Logits) -> Iterator[Logits]:
    contexts, generations, logits, widest, context_ends = call
    if widest == 1 or not any(map(has_beams, contexts + generations)):
        yield call
        return
    for request, begin, end in zip(contexts, context_ends, context_ends[1:], strict=False):
        if request.py_return_context_logits or request.py_return_generation_logits:
            yield [request], [], logits[begin:end], request.ext.width, [0, end - begin]
    end = context_ends[-1]
    for request in generations:
        begin, end = end, end + request.ext.width
        if request.py_return_generation_logits:
            yield [], [request], logits[begin:end], end - begin, [0]


@PATCH.on(sample.OUTPUTS_CALLS)
def outputs_by_request(call: Outputs) -> Iterator[Outputs]:
    contexts, generations, outputs, widest, context_tokens = call
    if not any(request.py_additional_outputs for request in contexts + generations):
        return
    # Upstream also takes it that every request of the pass asks for outputs, and for none that is missing.
    if widest > 1 and not any(map(has_beams, contexts + generations)):
        yield call
        return
    all_tokens = context_tokens + sum(request.ext.width for request in generations)
    token = row = 0  # an output has a row for every token, or only for those that are sampled from
    for index, request in enumerate(contexts + generations):
        is_prompt, width = index < len(contexts), request.ext.width
        tokens, rows = (request.context_chunk_size, 1) if is_prompt else (width, width)
        by_token, by_row = slice(token, token + tokens), slice(row, row + rows)
        if (asked := request.py_additional_outputs) and outputs.keys() >= set(asked):
            own = {
                name: outputs[name][by_token if len(outputs[name]) == all_tokens else by_row]
                for name in asked
            }
            yield ([request], [], own, width, tokens) if is_prompt else ([], [request], own, width, 0)
        token, row = token + tokens, row + rows


class RowGuide(InFront["GuidedDecoder"]):
    """Upstream's guided decoder serves requests of width 1, and counts one row of logits per request."""

    def __init__(self, inner: GuidedDecoder) -> None:
        self.inner = inner
        self._rows: list[int] | None = None

    def add_batch(self, batch: Batch) -> None:
        self.inner.add_batch(batch)
        guided = any(request.guided_decoding_params is not None for request in batch.all_requests())
        has_wider = guided and any(map(has_beams, batch.generation_requests))
        self._rows = [row for _, row in first_rows(batch)] if has_wider else None

    def execute(self, logits: torch.Tensor) -> object:
        if self._rows is None:
            return self.inner.execute(logits)
        with torch.inference_mode():
            index = to_device(self._rows, torch.int64, logits.device)
            failures = self.inner.execute(one_row_each := logits[index])
            logits[index] = one_row_each
        return failures
