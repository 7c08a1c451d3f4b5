"""Fills the inputs of a pass with beams from what the engine makes of each request's first row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import torch

from ...seams import forward, inputs
from ...transfer import upload
from . import PATCH

if TYPE_CHECKING:
    from ...beams.inheritance import Place
    from ...seams.engine import Batch, ModelEngine, Request
    from ...seams.inputs import Filled, Filling

#: The engine reads every row of each third of its first passes, so that the start-up check meets all ways.
_FIRST_PASSES = 48


class Runs(NamedTuple):
    """A pass's generation rows, in runs that differ only in their tokens."""

    #: The first row of each, and how many it has. The last may be the padding.
    heads: list[Request]
    counts: list[int]
    #: For each but the padding: its request's id, its first token's slot, and its length.
    ids: list[int]
    slots: list[int]
    lengths: list[int]


@dataclass
class LastPass:
    """A pass in a graph, which the next can go on from. It holds no request."""

    ids: list[int]
    lengths: list[int]
    rows: int
    #: The metadata's own list, by which it is known again.
    row_ids: list[int]
    slots: torch.Tensor  # [rows]
    positions: torch.Tensor  # [1, rows]
    others: dict[str, object]


@PATCH.on(forward.FILLING_INPUTS)
def by_request(engine: ModelEngine, filling: Filling) -> Filled:
    state, batch, metadata = engine.ext, filling.batch, filling.metadata
    last, state.last_inputs = cast("LastPass | None", state.last_inputs), None
    if not state.places or filling.sampled is None:
        return filling.fill()
    state.beam_passes += 1
    runs = _runs(batch, state.places)
    if (
        runs is None
        or (state.beam_passes <= _FIRST_PASSES and state.beam_passes % 3 == 0)
        or not inputs.holds_only_tokens(engine, batch.context_requests + runs.heads)
    ):
        return filling.fill()
    state.counts["steps.beam_inputs"] += 1
    newest = filling.sampled.new_tokens[0, :, 0]  # [slots]
    if last is not None and _goes_on(last, runs, filling):
        last.lengths, past = runs.lengths, metadata.kv_cache_params
        cached = past.num_cached_tokens_per_seq
        cached[: last.rows] = [length + 1 for length in cached[: last.rows]]
        last.positions[:, : last.rows].add_(1)
        state.last_inputs = last
        return inputs.prepared(metadata, newest.index_select(0, last.slots), last.positions, last.others)

    tokens, positions, others = inputs.fill_for_heads(engine, filling, runs.heads, runs.counts)
    first = len(tokens) - len(runs.heads)
    indices = upload(_indices(runs, first), tokens.device)
    positions, slots = positions.index_select(1, indices[0]), indices[1, first:]
    of_rows = newest.index_select(0, slots)
    if metadata.is_cuda_graph:  # then the model is given copies, and can't change these
        rows = sum(runs.counts[: len(runs.ids)])
        state.last_inputs = LastPass(
            runs.ids, runs.lengths, rows, metadata.request_ids, slots, positions, others
        )
    return inputs.prepared(
        metadata, torch.cat([tokens[:first], of_rows]) if first else of_rows, positions, others
    )


def _runs(batch: Batch, places: tuple[Place, ...]) -> Runs | None:
    """None if a row's token is on the host."""
    rows, runs, row = batch.generation_requests, Runs([], [], [], [], []), 0
    widths = {place.row - len(batch.context_requests): place.width for place in places}
    while row < len(rows):
        runs.heads.append(head := rows[row])
        if head.is_cuda_graph_dummy:
            runs.counts.append(len(rows) - row)
            break
        if head.py_batch_idx is None:
            return None
        runs.counts.append(widths.get(row, 1))
        runs.ids.append(head.py_request_id)
        runs.slots.append(head.py_batch_idx)
        runs.lengths.append(head.max_beam_num_tokens)
        row += runs.counts[-1]
    return runs


def _goes_on(last: LastPass, runs: Runs, filling: Filling) -> bool:
    return (
        filling.metadata.request_ids is last.row_ids
        and runs.ids == last.ids
        and runs.lengths == [length + 1 for length in last.lengths]
    )


def _indices(runs: Runs, first: int) -> np.ndarray:
    """[2, tokens]: where each of the pass's tokens has its position among those read, and its slot."""
    counts, real = np.array(runs.counts), len(runs.slots)
    rows = int(counts[:real].sum())
    indices = np.full((2, first + counts.sum()), runs.slots[0], dtype=np.int32)  # any slot serves the padding
    indices[0, :first] = np.arange(first)
    indices[0, first:] = np.arange(first, first + len(counts)).repeat(counts)
    # A request's beams have slots in a row.
    starts = np.array(runs.slots) - (counts.cumsum() - counts)[:real]
    indices[1, first : first + rows] = starts.repeat(counts[:real]) + np.arange(rows)
    return indices
