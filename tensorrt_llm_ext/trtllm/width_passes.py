"""Runs each forward pass at the width of its generation requests, rather than at `max_beam_width`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensorrt_llm._torch.pyexecutor.cuda_graph_runner import CUDA_GRAPH_DUMMY_REQUEST_ID

from ..versions import adapters
from .requests import pass_width
from .swap import Swapped
from .width_settings import graph_widths, ride_widths


def add_padding_request(engine: Any, cache: Any, width: int) -> Any:
    """The request that pads passes of one width up to a graph's size. It holds a block per beam."""
    request_id = CUDA_GRAPH_DUMMY_REQUEST_ID - width
    (request,) = cache.add_dummy_requests(
        [request_id], is_gen=True, use_mrope=engine.use_mrope, max_beam_width=width
    )
    request.is_cuda_graph_dummy = True
    return request


class WidthPasses:
    """Belongs to one executor: its graphs and padding requests live in that executor's cache."""

    def __init__(self, engine: Any) -> None:
        self._graph_widths = graph_widths(engine.max_beam_width)
        self.ride_widths = ride_widths(engine.max_beam_width)
        #: By width: the batch sizes that have a graph, ascending, and the request that pads up to them.
        self.graph_sizes: dict[int, list[int]] = {}
        self.padding_requests: dict[int, Any] = {}
        self.warm_up_width = 1
        # Attention reads the table as packed memory, and graphs hold its address: so one buffer, many views.
        table = engine.cache_indirection_attention
        batch_size, max_width, length = table.shape
        self.tables = {
            width: table.view(-1)[: batch_size * width * length].view(batch_size, width, length)
            for width in range(1, max_width + 1)
        }

    def graphs_at(self, engine: Any, width: int) -> Swapped:
        """Round `forward`: the graph runner sees this width's graphs alone, and captures no others."""
        sizes = self.graph_sizes.get(width, [])
        padding_request = self.padding_requests.get(width)
        return Swapped(
            engine.cuda_graph_runner,
            max_beam_width=width,
            supported_batch_sizes=sizes,
            max_supported_batch_size=sizes[-1] if sizes else 0,
            padding_enabled=padding_request is not None,
            **adapters.padding_fields(engine.cuda_graph_runner, padding_request),
        )

    @contextlib.contextmanager
    def inputs_for(self, engine: Any, batch: Any) -> Iterator[None]:
        """Round `_prepare_tp_inputs`. Not round `forward`, which sizes attention's metadata on first use."""
        width, requests = pass_width(batch), batch.generation_requests
        table = self.tables[width]
        with Swapped(engine, max_beam_width=width, cache_indirection_attention=table):
            yield
        if width > 1 and requests[-1].is_cuda_graph_dummy:
            # Padding rows hold what a pass of another width left there, which may be out of range now.
            table[requests.index(requests[-1]) : len(requests)].zero_()

    def warm_up_requests(self, engine: Any) -> Swapped:
        """Round the functions that make warm-up requests."""
        return Swapped(engine, max_beam_width=self.warm_up_width)

    def capture_graphs(self, engine: Any, resource_manager: Any, capture: Callable[[], None]) -> None:
        """`capture` is upstream's loop over `engine._cuda_graph_batch_sizes`."""
        runner = engine.cuda_graph_runner
        shapes = [
            (size, width)
            for width in self._graph_widths
            for size in engine._cuda_graph_batch_sizes
            if size * width <= engine.max_num_tokens
        ]
        with torch.inference_mode():
            engine.cache_indirection_attention.zero_()
        # The graphs share a workspace that moves when it grows, so the largest must come first.
        for size, width in sorted(shapes, key=lambda shape: (shape[0] * shape[1], shape[1]), reverse=True):
            with (
                Swapped(self, graph_sizes={width: [size]}, warm_up_width=width),
                Swapped(engine, _cuda_graph_batch_sizes=[size]),
            ):
                capture()
        # Upstream skips what the cache can't hold.
        captured = {(key[0], adapters.width_of_graph(key)) for key in runner.graphs}
        for size, width in sorted(captured):
            self.graph_sizes.setdefault(width, []).append(size)
        cache = resource_manager.get_resource_manager(engine.kv_cache_manager_key)
        if runner.padding_enabled and adapters.has_room_for_padding(runner, cache):
            self._add_padding_requests(engine, cache)

    def _add_padding_requests(self, engine: Any, cache: Any) -> None:
        # Made now, not on first use: later they would take blocks that the scheduler has promised to others.
        for width, sizes in sorted(self.graph_sizes.items()):
            has_gaps = len(sizes) < sizes[-1]
            if has_gaps and cache.get_num_free_blocks() > width:
                self.padding_requests[width] = add_padding_request(engine, cache, width)
