"""Keeps the host from refilling a pinned buffer that the GPU has yet to read.

Block offsets and prompt lengths are sent from buffers that every pass reuses. Under the overlap scheduler the
host prepares a pass while the one before may not have begun, so that one could get this one's inputs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..seams import forward
from .record import Finding, Patch, State
from .trial import BATCH, Ask, Skipped, Trial

if TYPE_CHECKING:
    from ..seams.engine import ModelEngine

PATCH = Patch(
    name="pinned_inputs",
    fault="If the GPU falls behind under the overlap scheduler, a pass reads the next pass's block offsets.",
    report="none known",
    remove_when="a pass's pinned input buffers are not reused before they have been copied",
    can_change_tokens=False,
    probe=lambda tree: (
        Finding(State.ALREADY_UPSTREAM, "this fix is in the source")
        if forward.waits_for_input_copies(tree)
        else None
    ),
)


@PATCH.on(forward.PREPARING_INPUTS)
@contextlib.contextmanager
def after_the_last_copies(engine: ModelEngine) -> Iterator[None]:
    state = engine.ext
    if state.inputs_sent is not None:
        state.inputs_sent.synchronize()  # long over, unless something has held the GPU up
    elif engine.spec_config is None:  # a drafter queues several passes ahead on purpose
        import torch

        state.inputs_sent = torch.cuda.Event()
    yield
    if state.inputs_sent is not None:
        state.inputs_sent.record()


@PATCH.verified_on()
def case(trial: Trial) -> str:
    # The race itself needs another process to hold the GPU up, which a check on a live machine must not do.
    trial.serve([Ask(trial.prompt(seed, 4 + 9 * seed), max_tokens=2 + seed) for seed in range(2 * BATCH)])
    raise Skipped("rows change hands rightly, but the race itself is not provoked")
