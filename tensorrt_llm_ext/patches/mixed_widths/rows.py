"""Shows the model engine each beam as a request of its own, and gives each its history in the cache."""

from __future__ import annotations

import bisect
import contextlib
import weakref
from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

import torch

from ...beams.inheritance import Place
from ...seams import forward, shapes
from ...seams.scopes import NOTHING, InFront, Scope, Swapped
from . import PATCH

if TYPE_CHECKING:
    from ...seams.engine import AttentionMetadata, Batch, Cache, ModelEngine, NativeCache, Request
    from ...seams.state import EngineState

#: The engine reads these of every row on every pass, and no pass changes them. A row hands on any other name.
_FIXED = (
    "py_seq_slot",
    "is_dummy",
    "is_cuda_graph_dummy",
    "py_draft_tokens",
    "py_prompt_len",
    "py_multimodal_data",
)


class Row(InFront["Request"]):
    """One beam, as a generation request of width 1."""

    sampling_config = SimpleNamespace(beam_width=1)
    py_beam_width = 1
    py_is_first_draft = False
    # Upstream's own way with processors is to call them once per request, for its first beam.
    py_logits_post_processors: object = None
    max_beam_num_tokens: int
    py_batch_idx: int | None

    def __init__(self, common: dict[str, object], beam: int, token_slot: int) -> None:
        self.__dict__ = common.copy()
        self._beam, self.token_slot, self.py_request_id = beam, token_slot, -token_slot

    def get_last_tokens(self, beam: int) -> int:
        return self.inner.get_last_tokens(self._beam)

    def get_beam_width_by_iter(self, for_next_iteration: bool = False) -> int:
        return 1


@PATCH.on(forward.FORWARD)
def as_rows(engine: ModelEngine, batch: Batch) -> Scope:
    state = engine.ext
    if not state.has_rows or engine.attn_metadata is None:  # the first pass is a warm-up
        return NOTHING
    return _spread(engine, batch) if state.searches else _padding(engine, batch)


@contextlib.contextmanager
def _spread(engine: ModelEngine, batch: Batch) -> Iterator[None]:
    state, requests = engine.ext, batch.generation_requests
    rows: list[Request] = []
    places = []
    for request in requests:
        if (width := request.ext.width) == 1:
            rows.append(request)
            continue
        places.append(Place(request.py_seq_slot, len(batch.context_requests) + len(rows), width))
        own = request.ext.rows = request.ext.rows or _rows_of(request, state)
        length, on_device = request.max_beam_num_tokens, request.py_batch_idx is not None
        for row in cast("list[Row]", own):
            row.max_beam_num_tokens, row.py_batch_idx = length, row.token_slot if on_device else None
        request.py_batch_idx = request.py_seq_slot  # the engine sets it on the rows alone
        rows += own
    with (
        Swapped(state, places=tuple(places)),
        Swapped(batch, generation_requests=rows),
        _padding(engine, batch),
        shapes.prefill_outside_graphs(engine) if batch.context_requests else NOTHING,
    ):
        yield


def _rows_of(request: Request, state: EngineState) -> list[Request]:
    assert state.searcher
    # In the sampler's newest tokens, each slot's beams follow the plain requests' slots.
    first = state.searcher.state.slots + request.py_seq_slot * state.searcher.state.max_width
    common = {name: getattr(request, name) for name in _FIXED}
    common["inner"] = weakref.proxy(request)  # the request holds its rows
    rows = [Row(common, beam, first + beam) for beam in range(request.ext.width)]
    rows[0].py_request_id = request.py_request_id
    rows[0].py_logits_post_processors = request.py_logits_post_processors
    return cast("list[Request]", rows)


def _padding(engine: ModelEngine, batch: Batch) -> Scope:
    """Keeps a batch from being padded up to a graph that was captured for shorter requests.

    Attention sizes its launch by the length at capture, and a small cache cuts that for large graphs.
    """
    blocks, rows, metadata = engine.ext.graph_blocks, batch.generation_requests, engine.attn_metadata
    if blocks is None or not (rows and metadata and metadata.kv_cache_manager):
        return NOTHING
    sizes, block_size = (
        engine.cuda_graph_runner.supported_batch_sizes,
        metadata.kv_cache_manager.tokens_per_block,
    )
    index, longest = bisect.bisect_left(sizes, len(rows)), max(row.max_beam_num_tokens for row in rows) + 1
    if index < len(sizes) and longest > captured_length(blocks, sizes[index], block_size):
        return Swapped(engine.cuda_graph_runner, padding_enabled=False)
    return NOTHING


def captured_length(blocks: int, rows: int, block_size: int) -> int:
    """At a graph's warm-up each row has a block, and the longest has all that are left."""
    return (blocks - rows + 1) * block_size


@PATCH.on(forward.PREPARING_ATTENTION)
def inherit(state: EngineState, metadata: AttentionMetadata) -> Scope:
    cache = metadata.kv_cache_manager  # a vision encoder's metadata has none
    return _inheriting(state, metadata, cache) if state.places and cache is not None else NOTHING


@contextlib.contextmanager
def _inheriting(state: EngineState, metadata: AttentionMetadata, cache: Cache) -> Iterator[None]:
    assert state.inheritance, "this engine's cache rules beams out"
    with Swapped(cache, impl=_OffsetsByRow(cache.impl, metadata.num_contexts, state.places)):
        yield
    state.inheritance(metadata.kv_cache_block_offsets, state.places)


class _OffsetsByRow(InFront["NativeCache"]):
    def __init__(self, inner: NativeCache, contexts: int, places: tuple[Place, ...]) -> None:
        self.inner, self._contexts, self._places = inner, contexts, places

    def copy_batch_block_offsets(self, output: torch.Tensor, ids: list[int], width: int, first: int) -> None:
        """The native call writes all of a sequence's rows, so a request is named once, at its first row."""
        done = 0
        if ids and first == self._contexts:
            for _, row, beams in self._places:
                if plain := ids[done : row - first]:
                    self.inner.copy_batch_block_offsets(output, plain, 1, first + done)
                self.inner.copy_batch_block_offsets(output, [ids[row - first]], beams, row)
                done = row - first + beams
        if rest := ids[done:]:
            self.inner.copy_batch_block_offsets(output, rest, width, first + done)
