"""Runs our kernel and the engine's own attention on the same inputs, in the cache of an idle engine."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch

from ...kernels.shared_prompt import Beams
from ...scheduling.attention import PROBES, Load, Saving
from ...seams import attention

if TYPE_CHECKING:
    from ...seams.attention import Metadata, Past
    from .layers import SharingLayer

#: Of a row's norm. With an FP8 cache the op may round the queries to FP8 too.
_TOLERANCE, _FP8_TOLERANCE = 0.03, 0.2
_PROMPT = 2
#: One for the prompt, and for each search two that it shares and two for each of three beams.
BLOCKS_TO_CHECK = 17


class Comparison:
    def __init__(self, layers: list[SharingLayer], metadata: Metadata, past: Past, max_rows: int) -> None:
        self._layers, self._metadata, self._past, self._max_rows = layers, metadata, past, max_rows
        self._device = metadata.kv_cache_block_offsets.device
        self._random = torch.Generator(self._device).manual_seed(0)
        self._block_size = metadata.kv_cache_manager.tokens_per_block

    def check(self) -> None:
        """Raises unless every layer's output and cache agree, in a pass with a prompt and two searches."""
        load = Load(2, 3, 2 * self._block_size + 5, self._block_size + 1)
        with self._staged(load.within(self._max_rows - 1, self._metadata.max_seq_len), _PROMPT) as blocks:
            for index, layer in enumerate(self._layers):
                pool = layer.pool(self._metadata)[: int(blocks.max()) + 1]
                # The end of a prompt lies in each beam's own block, so all blocks start alike.
                before, qkv = self._noise(*pool.shape), self._qkv(layer)
                shared = (self._beams[0].shared % self._block_size) * layer.shape.head_size
                by_head = before.view(len(pool), 2 * layer.shape.kv_heads, -1)
                by_head[:, :, :shared] = by_head[:1, :, :shared].clone()
                before, results = before.to(pool.dtype), []
                try:
                    for attend in (layer.native, layer):
                        pool.copy_(before)
                        output = attend(qkv.clone(), None, None, self._metadata, **layer.options)
                        results.append((output.float(), (pool.float() - before.float()).view(1, -1)))
                finally:
                    pool.copy_(torch.zeros_like(before))
                for name, native, ours in zip(("output", "new cache entries"), *results, strict=True):
                    error = float(((ours - native).norm(dim=1) / native.norm(dim=1)).max())
                    if not error < (_FP8_TOLERANCE if layer.fp8_cache else _TOLERANCE):
                        raise ArithmeticError(
                            f"layer {index} differs from the op by {error:.0%} in its {name}"
                        )

    def saving(self) -> Saving:
        loads = [load.within(self._max_rows, self._metadata.max_seq_len) for load in PROBES]
        native, ours, launching = zip(*map(self.seconds, loads), strict=True)
        return Saving.fitted(loads, native, ours, min(launching))

    def seconds(self, load: Load) -> tuple[float, float, float]:
        """For all the layers: the device's time with the op and with our kernel, and the host's with ours."""
        inputs: dict[object, torch.Tensor] = {}

        def run(natively: bool) -> None:
            for layer in self._layers:
                attend = layer.native if natively else layer
                attend(inputs[layer.shape], None, None, self._metadata, **layer.options)

        with self._staged(load, 0):
            inputs.update({layer.shape: self._qkv(layer) for layer in self._layers})
            native, ours = (_in_a_graph(functools.partial(run, natively)) for natively in (True, False))
            began = time.perf_counter()
            run(False)
            return native, ours, time.perf_counter() - began

    @contextlib.contextmanager
    def _staged(self, load: Load, prompt: int) -> Iterator[np.ndarray]:
        """Gives the blocks, [sequences, columns]. Where a pool has too few, they come round again."""
        requests, width, shared, own = load
        rows, common = requests * width, shared // self._block_size
        columns = -(-(shared + own) // self._block_size)
        prompts = np.arange(requests * common).reshape(requests, common).repeat(width, axis=0)
        tails = prompts.size // width + np.arange(rows * (columns - common)).reshape(rows, -1)
        blocks = np.hstack((prompts, tails))
        if prompt:
            blocks = np.vstack((np.full(columns, blocks.max() + 1), blocks))
        self._tokens = prompt + rows
        self._beams = [Beams(request * width, width, shared) for request in range(requests)]
        with attention.staged(self._metadata, self._past, prompt, rows, shared + own):
            for index, layer in {layer.pool_index: layer for layer in self._layers}.items():
                pool = layer.pool(self._metadata)
                keys = blocks % len(pool) * (pool.stride(0) // pool.stride(1))
                offsets = torch.from_numpy(np.stack((keys, keys + 1), axis=1))
                self._metadata.kv_cache_block_offsets[index, : len(blocks), :, :columns] = offsets
            for layer in self._layers:
                layer.kernel.plan(self._beams)
            yield blocks

    def _qkv(self, layer: SharingLayer) -> torch.Tensor:
        return self._noise(self._tokens, sum(layer.sizes)).to(layer.shape.dtype)

    def _noise(self, *size: int) -> torch.Tensor:
        return torch.randn(size, generator=self._random, dtype=torch.float32, device=self._device)


def _in_a_graph(run: Callable[[], None]) -> float:
    """The seconds of the quickest replay."""
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return min(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1e3
