"""Puts on `state.host` what TorchSampler keeps beside it. Nothing else crosses the pipeline ring."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

#: Each says how to read the host tensors.
_FLAGS = ("single_step_greedy", "use_host_stop_criteria")


def pack(sampler: Any, state: Any) -> None:
    """Call after `sample_async`."""
    for flag in _FLAGS:
        if getattr(state, flag, False):
            setattr(state.host, flag, True)
    if (builders := getattr(state, "beam_history_builders", None)) is not None:
        # The ring and this rank's own update may both ask for a history.
        state.beam_history_builders = [builder and functools.cache(builder) for builder in builders]
        state.host.beams = _UnsentBeams(
            state.beam_history_builders,
            sampler.get_cache_indirection(),
            [request.py_seq_slot for request in state.requests],
            max((request.max_beam_num_tokens for request in state.requests), default=0) + 1,
        )


def unpack(sampler: Any, state: Any) -> None:
    """Call before `update_requests`."""
    for flag in _FLAGS:
        if getattr(state.host, flag, False):
            setattr(state, flag, True)
    if isinstance(beams := getattr(state.host, "beams", None), _Beams):
        state.beam_history_builders = [_returning(history) for history in beams.histories]
        # Without the table, the histories would turn upstream's failed assertion into wrong tokens.
        table = sampler.get_cache_indirection()
        with torch.inference_mode():
            table[beams.slots, :, : beams.table_rows.shape[2]] = beams.table_rows.to(table.device)


@dataclass
class _Beams:
    """One step of upstream's own beam search, as a rank that did not sample receives it."""

    #: Per request, a `BeamHistory` or None.
    histories: list[Any]
    slots: list[int]
    table_rows: torch.Tensor  # [requests, width, length], on the host


@dataclass
class _UnsentBeams:
    """Turns into `_Beams` when it is pickled, so that an engine without a ring copies nothing."""

    builders: list[Callable[[], Any] | None]
    table: torch.Tensor  # [slots, width, max length]
    slots: list[int]
    length: int

    def __reduce__(self) -> tuple[Any, ...]:
        histories = [builder and builder() for builder in self.builders]
        return _Beams, (histories, self.slots, self.table[self.slots, :, : self.length].cpu())


def _returning(value: Any) -> Callable[[], Any]:
    return lambda: value
