"""Chooses each pass's attention, from host state that is the same on every rank."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from ...kernels.shared_prompt import Beams
from ...scheduling.attention import Load, Saving
from ...seams import attention, forward
from ...seams.requests import has_beams
from ...seams.scopes import NOTHING, Scope
from . import PATCH

if TYPE_CHECKING:
    from ...seams.engine import Batch, ModelEngine, Request
    from .layers import SharingLayer

#: A choice holds for so many passes of the same requests, which saves the host most of its work.
_PASSES = 32


class Sharing:
    def __init__(self, layers: list[SharingLayer], saving: Saving) -> None:
        self.layers, self.saving = layers, saving
        self._kernels = list({layer.kernel: None for layer in layers})
        self._diverted = attention.Diverted([(layer.layer, layer) for layer in layers])
        self._batch: object = None
        self._passes_left, self._pays = 0, False

    def takes(self, requests: list[Request], beside_prompts: bool) -> bool:
        """If so, the kernels are planned for these generation requests. Any later rows are padding."""
        batch = [request.py_request_id for request in requests], beside_prompts
        if batch != self._batch or not self._passes_left:
            self._batch, self._passes_left = batch, _PASSES
            loads = list(map(_load, requests))
            self._pays = self.saving.pays(loads, beside_prompts)
            if self._pays:
                self.plan(loads)
        self._passes_left -= 1
        return self._pays

    def plan(self, loads: list[Load]) -> None:
        rows = itertools.accumulate((load.width for load in loads), initial=0)
        plan = [Beams(row, load.width, load.shared) for row, load in zip(rows, loads, strict=False)]
        for kernel in self._kernels:
            kernel.plan(plan)

    def round_pass(self, engine: ModelEngine) -> Scope:
        return attention.in_graphs_of_their_own(engine, self._diverted)


@PATCH.on(forward.FORWARD)
def share_where_faster(engine: ModelEngine, batch: Batch) -> Scope:
    state, requests = engine.ext, batch.generation_requests
    # Without beams nothing is chosen, so it doesn't matter that ranks let go of searches at different times.
    if state.sharing is None or not (state.searches and any(map(has_beams, requests))):
        return NOTHING
    if not state.sharing.takes(requests, beside_prompts=bool(batch.context_requests)):
        return NOTHING
    state.counts["steps.shared_prompt"] += 1
    return state.sharing.round_pass(engine)


def _load(request: Request) -> Load:
    """A plain row "shares" all that it has cached, which spreads that over the GPU.

    The pass may be some tokens further on, which only adds to `own`.
    """
    width, length = request.ext.width, request.max_beam_num_tokens
    shared = request.py_prompt_len if width > 1 else max(1, length - 1)
    return Load(1, width, shared, length - shared)
