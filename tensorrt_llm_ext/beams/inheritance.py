"""Lets each beam read its own history from a paged cache, as an ordinary sequence of width 1.

A request of width W holds W rows of blocks, its *lanes*. They share the prompt's full blocks. Before a pass:

- A full block is never written again, so a beam just points at the block of the ancestor that filled it.
- The open block, which the pass writes to, must be the beam's own. A parent's first child takes over the
  parent's lane, and copies nothing. Its other children take the lanes of beams that have no child, and copy
  the positions at which that lane differs. No source is ever a target, so all copies run at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from ..telemetry import warn_once
from .state import PROMPT_LEN, STEP, BeamState

if TYPE_CHECKING:
    from ..kernels.inherit import TritonInheritance


class Place(NamedTuple):
    """Where a request is in a pass: its slot in the search state, and `width` rows from `row` on."""

    slot: int
    row: int
    width: int


class Inheritance:
    def __init__(self, state: BeamState, pools: Sequence[torch.Tensor]) -> None:
        """pools: each [blocks, layers, key or value, heads, tokens, head size], contiguous."""
        self.state = state
        #: The pools as 8-byte words, since a copy doesn't care about types.
        self.pools = [pool.view(torch.int64) for pool in pools]
        self.block_size = pools[0].shape[4]
        columns = -(-state.max_len // self.block_size)
        #: [slots, columns of blocks, max_width]: each beam's lane when that column was last written.
        self.lanes = state.table.new_zeros(state.slots, columns, state.max_width)
        #: [slots, max_width, block_size]: the beam that wrote each position of each lane's open block.
        self.writers = state.table.new_zeros(state.slots, state.max_width, self.block_size)
        self._kernels = _checked_kernels(self) if state.device.type == "cuda" else None

    def __call__(self, offsets: torch.Tensor, places: tuple[Place, ...]) -> None:
        """Call once before each pass of these requests, when the state holds their latest step.

        offsets: int32 [pools, rows, key or value, columns], each entry an index into its pool's first three
        dimensions, at layer 0. A request's rows come in as its lanes, and leave as its beams.
        """
        if self._kernels is not None:
            self._kernels(self, offsets, places)
        else:
            self.in_torch(offsets, places)

    def in_torch(self, offsets: torch.Tensor, places: Sequence[Place]) -> None:
        """The reference, which waits for the device."""
        size = self.block_size
        for slot, row, width in places:
            step, prompt_len = self.state.integers[slot, [STEP, PROMPT_LEN]].tolist()
            position = prompt_len + step - 1
            column, filled = divmod(position, size)
            table = self.state.table[slot, :width, : position + 1].cpu().numpy()
            lanes = self.lanes[slot, : column + 1, :width].cpu().numpy().copy()
            writers = self.writers[slot, :width].cpu().numpy().copy()

            parents = table[:, position - 1]
            if filled == 0 or step == 1:
                lanes[column] = np.arange(width)
            sources = lanes[column, parents]
            if filled:
                lanes[column] = lanes[column, _predecessors(parents)]
            targets = lanes[column]
            wanted = table[:, column * size :]  # [width, filled + 1]
            stale = (writers[targets, :filled] != wanted[:, :filled]) | (step == 1)
            beams, tokens = np.nonzero(stale & (sources != targets)[:, None])
            writers[targets, : filled + 1] = wanted

            own = offsets[:, row : row + width].cpu().numpy().copy()  # [pools, width, 2, columns]
            for pool, blocks in zip(self.pools, own[..., column], strict=True):
                if pool.numel():
                    _copy(pool, blocks[sources[beams]], blocks[targets[beams]], tokens)
            columns = np.arange(column + 1)
            ends = np.minimum(columns * size + size - 1, position)
            holders = np.where(ends < prompt_len, 0, lanes[columns, table[:, ends]])  # [width, columns]
            inherited = own[:, holders, :, columns].transpose(2, 0, 3, 1)
            offsets[:, row : row + width, :, : column + 1] = torch.from_numpy(inherited)
            self.lanes[slot, column, :width] = torch.from_numpy(targets)
            self.writers[slot, :width] = torch.from_numpy(writers)


def _predecessors(parents: np.ndarray) -> np.ndarray:
    """For each beam, the beam of the step before whose lane it takes."""
    with_children, first_children = np.unique(parents, return_index=True)
    beams, predecessors = np.arange(len(parents)), parents.copy()
    predecessors[np.delete(beams, first_children)] = np.delete(beams, with_children)
    return predecessors


def _copy(pool: torch.Tensor, sources: np.ndarray, targets: np.ndarray, tokens: np.ndarray) -> None:
    """sources, targets: block offsets [copies, key or value]; tokens: [copies]."""
    layers = 2 * np.arange(pool.shape[1])[:, None, None]
    source, target, token = (
        torch.from_numpy(index).to(pool.device) for index in (sources + layers, targets + layers, tokens)
    )
    blocks = pool.flatten(0, 2)
    blocks[target, :, token[:, None]] = blocks[source, :, token[:, None]]


def _checked_kernels(inheritance: Inheritance) -> TritonInheritance | None:
    try:
        from ..kernels.inherit import TritonInheritance

        return TritonInheritance.compiled(inheritance)
    except Exception as error:  # Triton's compiler, its C compiler and its driver each raise their own
        warn_once(f"Beams inherit their cache slowly, because the Triton kernels failed: {error!r}")
        return None
