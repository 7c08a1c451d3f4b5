"""Shows the model engine each beam as a request of its own, and gives each its history in the cache."""

from __future__ import annotations

import bisect
import contextlib
import copy
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch

from ..beams.inheritance import Inheritance, Place
from .beam_support import what_bars_beams
from .swap import Swapped

_WIDTH_1 = SimpleNamespace(beam_width=1)
#: What the engine reads of every row on every pass, and what no pass changes.
_CONSTANT = (
    *("is_dummy", "is_cuda_graph_dummy", "py_is_first_draft"),
    *("py_draft_tokens", "py_prompt_len", "py_multimodal_data"),
)

#: The pass that this thread is preparing, if it has beams.
current_pass: ContextVar[RowPass | None] = ContextVar("current_pass", default=None)


class Row:
    """One beam, as a generation request of width 1. Whatever it lacks is its request's."""

    sampling_config = _WIDTH_1
    py_batch_idx: int | None
    max_beam_num_tokens: int

    def __init__(self, request: Any, beam: int, token_slot: int) -> None:
        self._request, self._beam = weakref.proxy(request), beam  # the request holds its rows
        vars(self).update((name, getattr(request, name)) for name in _CONSTANT)
        self.py_seq_slot = token_slot
        self.py_request_id = -token_slot if beam else request.py_request_id
        # Upstream's own way with processors is to call them once per request, for its first beam.
        self.py_logits_post_processors = None if beam else request.py_logits_post_processors

    def get_last_tokens(self, beam: int) -> int:
        return self._request.get_last_tokens(self._beam)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)


class Rows:
    """Belongs to one warmed-up executor."""

    def __init__(self, engine: Any, cache: Any, sampler: Any) -> None:
        self._sampler, self._runner = sampler, engine.cuda_graph_runner
        self._block_size, self._blocks = cache.tokens_per_block, cache.get_num_free_blocks() + 1
        self._cuts_graphs = self._captured_length(engine.batch_size) < cache.max_seq_len
        if not what_bars_beams(engine, cache):  # else admission lets none in
            self.inheritance = Inheritance(sampler.searcher.state, _pools(cache))

    @contextlib.contextmanager
    def spread(self, batch: Any) -> Iterator[Any]:
        """Round the engine's `forward`. Yields the batch that the engine should see."""
        rows: list[Any] = []
        places, wide = [], []
        for request in batch.generation_requests:
            if (search := getattr(request, "py_search", None)) is None:
                rows.append(request)
                continue
            slot, width = request.py_seq_slot, search.options.width
            places.append(Place(slot, len(batch.context_requests) + len(rows), width))
            if not hasattr(request, "py_rows"):
                first = self._sampler.first_token_slot(slot)
                request.py_rows = [Row(request, beam, first + beam) for beam in range(width)]
            length, on_device = request.max_beam_num_tokens, request.py_batch_idx is not None
            for row in request.py_rows:
                row.max_beam_num_tokens, row.py_batch_idx = length, row.py_seq_slot if on_device else None
            rows += request.py_rows
            wide.append(request)
        spread = copy.copy(batch)
        spread.generation_requests = rows
        token = current_pass.set(RowPass(self.inheritance, batch, tuple(places)) if places else None)
        try:
            with self.padding_for(spread):
                yield spread
        finally:
            current_pass.reset(token)
        for request in wide:
            request.py_batch_idx = request.py_seq_slot

    def padding_for(self, batch: Any) -> contextlib.AbstractContextManager[None]:
        """Keeps a batch from being padded up to a graph that was captured for shorter requests.

        Attention sizes its launch by the length at capture, and a small cache cuts that for large graphs.
        """
        if self._cuts_graphs and (rows := batch.generation_requests):
            sizes = self._runner.supported_batch_sizes
            index = bisect.bisect_left(sizes, len(rows))
            longest = max(row.max_beam_num_tokens for row in rows) + 1
            if index < len(sizes) and longest > self._captured_length(sizes[index]):
                return Swapped(self._runner, padding_enabled=False)
        return contextlib.nullcontext()

    def _captured_length(self, rows: int) -> int:
        return (self._blocks - rows + 1) * self._block_size


class RowPass:
    """Stands for the native cache manager while attention's metadata is prepared for one pass."""

    def __init__(self, inheritance: Inheritance, batch: Any, places: tuple[Place, ...]) -> None:
        self._inheritance, self._batch, self._places = inheritance, batch, places

    @contextlib.contextmanager
    def preparing(self, metadata: Any) -> Iterator[None]:
        cache = metadata.kv_cache_manager
        self._native = cache.impl
        with Swapped(cache, impl=self):
            yield
        self._inheritance(metadata.kv_cache_block_offsets, self._places)

    def copy_batch_block_offsets(self, output: torch.Tensor, ids: list[int], width: int, first: int) -> None:
        """The native call writes all of a sequence's rows, so a request is named once, at its first row."""
        done = 0
        if ids and first == len(self._batch.context_requests):
            for _, row, beams in self._places:
                if plain := ids[done : row - first]:
                    self._native.copy_batch_block_offsets(output, plain, 1, first + done)
                self._native.copy_batch_block_offsets(output, [ids[row - first]], beams, row)
                done = row - first + beams
        if rest := ids[done:]:
            self._native.copy_batch_block_offsets(output, rest, width, first + done)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)


def _pools(cache: Any) -> list[torch.Tensor]:
    """Each pool, as [blocks, layers, key or value, heads, tokens, head size]."""
    pool_of_layer = cache.kv_cache_pool_mapping[:, 0].tolist()
    pools = []
    for pool in range(cache.num_pools):
        layer = pool_of_layer.index(pool)
        first = cache.impl.get_primary_pool_data(layer)  # [blocks, key or value, values]
        shape = (2, cache.num_kv_heads_per_layer[layer], cache.tokens_per_block, cache.head_dim)
        whole = first.as_strided((len(first), first.stride(0)), (first.stride(0), 1))
        pools.append(whole.view(len(first), pool_of_layer.count(pool), *shape))
    return pools
