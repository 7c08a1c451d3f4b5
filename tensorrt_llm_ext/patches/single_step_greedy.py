"""Puts on `state.host` what TorchSampler keeps beside it. Nothing else crosses the pipeline ring."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..seams import sample, shapes
from ..seams.source import SourceTree
from .record import Finding, Patch, State
from .trial import BATCH, NARROW, Ask, Trial

if TYPE_CHECKING:
    import torch

    from ..seams.engine import Sampler, SampleState


def probe(tree: SourceTree) -> Finding | None:
    on_host = sample.flags_on(tree, host=True)
    if sample.flags_on(tree, host=False) - on_host:
        return None
    if on_host:
        return Finding(State.ALREADY_UPSTREAM, "the flag is on the host tensors")
    return Finding(State.NOT_NEEDED, "the sampler has no greedy fast path")


PATCH = Patch(
    name="single_step_greedy",
    fault=(
        "The flag that tells how the host tensors are laid out does not travel with them, so every pipeline "
        "rank but the last raises TypeError on a greedy step."
    ),
    report="TensorRT-LLM PR 17828",
    remove_when="single_step_greedy is a field of SampleStateTensorsHostTorch",
    can_change_tokens=False,
    probe=probe,
)


@PATCH.on(sample.SAMPLED)
def pack(sampler: Sampler, state: SampleState) -> None:
    beside, host = vars(state), vars(state.host)
    host.update((flag, True) for flag in sample.LAYOUT_FLAGS if beside.get(flag))
    if (builders := beside.get(sample.HISTORY_BUILDERS)) is not None:
        # The ring and this rank's own update may both ask for a history.
        builders = beside[sample.HISTORY_BUILDERS] = [
            builder and functools.cache(builder) for builder in builders
        ]
        requests, table = shapes.sampled_requests(state), sampler.get_cache_indirection()
        assert table is not None
        length = max((request.max_beam_num_tokens for request in requests), default=0) + 1
        host["ext"] = _UnsentBeams(builders, table, [request.py_seq_slot for request in requests], length)


@PATCH.on(sample.UPDATING)
def unpack(sampler: Sampler, state: SampleState) -> None:
    beside, host = vars(state), vars(state.host)
    beside.update((flag, True) for flag in sample.LAYOUT_FLAGS if host.get(flag))
    if isinstance(beams := host.get("ext"), _Beams):
        import torch

        beside[sample.HISTORY_BUILDERS] = [lambda history=history: history for history in beams.histories]
        # Without the table, the histories would turn upstream's failed assertion into wrong tokens.
        table = sampler.get_cache_indirection()
        assert table is not None
        with torch.inference_mode():
            table[beams.slots, :, : beams.table_rows.shape[2]] = beams.table_rows.to(table.device)


@dataclass
class _Beams:
    """One step of upstream's own beam search, as a rank that did not sample receives it."""

    #: Per request, a `BeamHistory` or None.
    histories: list[object]
    slots: list[int]
    table_rows: torch.Tensor  # [requests, width, length], on the host


@dataclass
class _UnsentBeams:
    """Turns into `_Beams` when it is pickled, so that an engine without a ring copies nothing."""

    builders: list[Callable[[], object] | None]
    table: torch.Tensor  # [slots, width, max length]
    slots: list[int]
    length: int

    def __reduce__(self) -> tuple[object, ...]:
        histories = [builder() if builder else None for builder in self.builders]
        return _Beams, (histories, self.slots, self.table[self.slots, :, : self.length].cpu())


@PATCH.verified_on(NARROW, needs=(), parallel="pp")
def case(trial: Trial) -> str:
    trial.serve([Ask(trial.prompt(seed)) for seed in range(BATCH)])
    return "greedy steps reach every pipeline rank"
