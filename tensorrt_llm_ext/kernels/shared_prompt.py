"""Decoding attention over a paged cache, in which a request's beams read their prompt once.

Each beam is a row with one new token. Which rows are beams, and of which request, is data on the device, and
the launches depend only on the number of rows. So one CUDA graph serves any mix of requests.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from ..transfer import upload
from .attention_kernels import ROW_FIELDS, SPAN_FIELDS, attend_to_own_tokens, attend_to_prompts
from .launch import Kernel, can_start_early

#: A prompt is split to fill the GPU, but each part costs its beams a partial result to write and merge.
_SHORTEST_SPAN, _MOST_SPANS = 128, 16
#: With shorter spans than this, half as many workers are faster: the second kernel can start beside them.
_BUSY_SPAN = 384
#: A worker's tile. Its queries are a span's beams, times the heads that share a KV head.
_QUERIES = _KEYS = 64
_ALIGNED = ("queries", "query_stride", "key_pool", "value_pool", "partials")
_ALSO_ALIGNED = ("new_keys", "key_stride", "new_values", "value_stride", "output", "output_stride")


@dataclass(frozen=True)
class AttentionShape:
    """What the kernels are compiled for. Layers of the same shape can share them."""

    heads: int
    kv_heads: int
    head_size: int
    tokens_per_block: int
    dtype: torch.dtype
    cache_dtype: torch.dtype
    #: How many of a head's first channels are rotated here. 0 if queries and keys come rotated, or never are.
    rotary_size: int = 0
    #: Whether a channel's partner is half of `rotary_size` away, as in GPT-NeoX, or its neighbour.
    neox: bool = True

    def why_unsupported(self) -> str | None:
        if self.dtype not in (torch.float16, torch.bfloat16):
            return f"the model is in {self.dtype}, not float16 or bfloat16"
        if self.cache_dtype not in (self.dtype, torch.float8_e4m3fn):
            return f"the cache is in {self.cache_dtype}, not {self.dtype} or FP8"
        if self.head_size not in (64, 128, 256):
            return f"the head size is {self.head_size}, not 64, 128 or 256"
        if self.heads % self.kv_heads or self.heads > _QUERIES * self.kv_heads:
            return f"{self.heads} heads aren't {self.kv_heads} equal groups of at most {_QUERIES}"
        if self.tokens_per_block.bit_count() != 1:
            return f"a block holds {self.tokens_per_block} tokens, which is not a power of 2"
        if self.rotary_size % 2 or self.rotary_size > self.head_size:
            return f"{self.rotary_size} rotary channels aren't pairs within a head of {self.head_size}"
        return None


class Beams(NamedTuple):
    """One request's neighbouring rows, which all have the same length."""

    first_row: int
    width: int
    #: How many first tokens are the same in all of them, which need not fill whole blocks.
    #: At least 1, and never the new token.
    shared: int


class PagedCache(NamedTuple):
    """One layer's cache. A block is [KV heads, tokens per block, head size]."""

    #: Only their dtypes and addresses count, which are those of offset 0. They may be the same tensor.
    key_pool: Tensor
    value_pool: Tensor
    #: int32 [rows, key or value, blocks], in blocks from the pool's address.
    block_offsets: Tensor
    #: int32 [rows], with the new token.
    lengths: Tensor
    #: float32 [1]: what a 1 in an FP8 cache stands for.
    scale: Tensor | None = None


@functools.cache
def _kernels(shape: AttentionShape, device: torch.device) -> tuple[Kernel, Kernel, int]:
    """Both kernels, and the most KV heads that a program of the second can take together."""
    group, early = shape.heads // shape.kv_heads, can_start_early(device)
    common: dict[str, Any] = {
        "KV_HEADS": shape.kv_heads, "GROUP": group, "SIZE": shape.head_size, "BLOCK": shape.tokens_per_block,
        "ROTARY": shape.rotary_size, "NEOX": shape.neox, "EARLY": early,
    }  # fmt: skip
    # Five stages keep three tiles in shared memory, which takes up to 131 KB; three stages keep two.
    roomy = device.type == "cuda" and _properties(device)["max_shared_mem"] > 140_000
    prompts = Kernel(
        attend_to_prompts, 4, early, num_stages=5 if roomy else 3, fuses=True, aligned=_ALIGNED,
        **common, KEYS=_KEYS if shape.head_size < 256 else _KEYS // 2, QUERIES=_QUERIES,
    )  # fmt: skip
    queries = max(16, triton.next_power_of_2(group))
    together = math.gcd(shape.kv_heads, 8, queries // triton.next_power_of_2(group))
    own_tokens = Kernel(
        attend_to_own_tokens, 2 if queries == 16 else 4, early, fuses=True, aligned=_ALIGNED + _ALSO_ALIGNED,
        **common, KEYS=32, QUERIES=queries, MOST_TOGETHER=together,
    )  # fmt: skip
    return prompts, own_tokens, together


def _properties(device: torch.device) -> dict[str, int]:
    return triton.runtime.driver.active.utils.get_device_properties(device.index)


class SharedPromptAttention:
    """Call `plan` before each pass, outside any graph, and then the object itself in each layer.

    The kernels are compiled when it is made. After that nothing compiles, and nothing waits for the device.
    """

    def __init__(self, shape: AttentionShape, max_rows: int, device: torch.device) -> None:
        if reason := shape.why_unsupported():
            raise ValueError(f"shared-prompt attention can't run: {reason}")
        self.shape, self.max_rows = shape, max_rows
        device = torch.empty(0, device=device).device  # with its index
        self._prompts, self._own_tokens, self._together = _kernels(shape, device)
        self._span_beams = _QUERIES * shape.kv_heads // shape.heads
        on_gpu = device.type == "cuda"
        #: How many programs of either kernel fill the GPU.
        self._programs = 2 * _properties(device)["multiprocessor_count"] if on_gpu else 16
        self._workers = max(1, self._programs // shape.kv_heads)

        # Splitting adds at most one span for each worker.
        partials = max_rows + self._workers * self._span_beams
        self._partials = torch.empty(partials, shape.heads, shape.head_size, dtype=shape.dtype, device=device)
        self._log_sums = torch.empty(partials, shape.heads, dtype=torch.float32, device=device)
        size = max_rows * ROW_FIELDS.value + 1 + (max_rows + self._workers) * SPAN_FIELDS.value
        self._plan = torch.zeros(size, dtype=torch.int32, device=device)  # the rows, then the spans
        self._spans = self._plan[max_rows * ROW_FIELDS.value :]
        self._planned: list[Beams] = []
        self._rows_needed = 0
        if on_gpu:
            self._compile()

    def plan(self, requests: Sequence[Beams]) -> None:
        """Says which rows are beams from now on, in the order of their rows. Repeating it is free."""
        if (requests := list(requests)) == self._planned:
            return
        rows = np.zeros((self.max_rows, ROW_FIELDS.value), dtype=np.int32)
        spans: list[tuple[int, ...]] = []
        work = sum(-(-width // self._span_beams) * shared for _, width, shared in requests)
        workers = self._workers if work >= _BUSY_SPAN * self._workers else self._workers // 2
        partial = end_row = 0
        for first_row, width, shared in requests:
            # The kernels check no index.
            if not end_row <= first_row < first_row + width <= self.max_rows or shared < 1:
                raise ValueError(
                    f"{width} beams from row {first_row} that share {shared} tokens must lie within rows "
                    f"{end_row} to {self.max_rows - 1}, and share at least 1"
                )
            end_row = first_row + width
            parts = max(1, min(shared * workers // work, shared // _SHORTEST_SPAN, _MOST_SPANS))
            length = -(-shared // (parts * _KEYS)) * _KEYS
            parts = -(-shared // length)
            rows[first_row:end_row] = shared, 0, parts
            rows[first_row:end_row, 1] = np.arange(partial, partial + width * parts, parts)
            spans += [
                (first_row + beam, min(self._span_beams, width - beam), begin, min(begin + length, shared),
                 partial + beam * parts + part, parts)
                for part, begin in enumerate(range(0, shared, length))
                for beam in range(0, width, self._span_beams)
            ]  # fmt: skip
            partial += width * parts
        spans.sort(key=lambda span: span[2] - span[3])  # longest first, which evens out the workers' turns
        packed = np.concatenate((rows, len(spans), spans), axis=None, dtype=np.int32, casting="unsafe")
        with torch.inference_mode():  # in which it may have been made
            self._plan[: len(packed)].copy_(upload(packed, self._plan.device))
        self._planned, self._rows_needed = requests, end_row

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        cache: PagedCache,
        scale: float,
        cos_sin: Tensor | None = None,
    ) -> None:
        """Writes the beams' new keys and values to the cache, and `output`, in which other rows get zeros.

        query, output: [rows, heads × head size]; key, value: [rows, KV heads × head size]. They may be
        columns of a wider tensor. cos_sin: float32 [positions, rotary size / 2, cos or sin].
        """
        rows, offsets, device = query.shape[0], cache.block_offsets, self._plan.device
        self._check(query, key, value, output, cache, cos_sin)
        stream = triton.runtime.driver.active.get_current_stream(device.index) if query.is_cuda else None
        unused = self._log_sums
        cos_sin, cache_scale = (unused if each is None else each for each in (cos_sin, cache.scale))
        common = (
            query, query.stride(0), cache.key_pool, cache.value_pool, offsets, *offsets.stride()[:2],
            cache.lengths, cos_sin, cache_scale, scale * math.log2(math.e), self._partials, self._log_sums,
        )  # fmt: skip
        self._prompts.launch((self.shape.kv_heads, self._workers, 1), stream, *common, self._spans)
        together = self._together  # fewer heads a program, where the rows alone would leave the GPU idle
        while together > 1 and 2 * rows * self.shape.kv_heads // together <= self._programs:
            together //= 2
        self._own_tokens.launch(
            (self.shape.kv_heads // together, rows, 1), stream, *common, self._plan,
            key, key.stride(0), value, value.stride(0), output, output.stride(0),
        )  # fmt: skip

    def _compile(self) -> None:
        """By a call in which no row is a beam, so that nothing is read."""
        shape, row = self.shape, self._partials[:1].flatten(1)
        indices, floats = self._plan[:1], self._log_sums
        key, pool = row[:, : shape.kv_heads * shape.head_size], row.view(shape.cache_dtype)
        self(row, key, key, row, PagedCache(pool, pool, indices[None, None], indices, floats), 1.0, floats)

    def _check(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        cache: PagedCache,
        cos_sin: Tensor | None,
    ) -> None:
        """The kernels were compiled for these dtypes and alignments, and would misread any other."""
        shape, rows = self.shape, query.shape[0]
        most = min(self.max_rows, cache.block_offsets.shape[0], cache.lengths.shape[0])
        if not self._rows_needed <= rows <= most:
            raise ValueError(f"there are {rows} rows; the plan needs {self._rows_needed}, and {most} fit")
        for tensor, heads in (
            (query, shape.heads),
            (key, shape.kv_heads),
            (value, shape.kv_heads),
            (output, shape.heads),
        ):
            expected, (row_stride, *rest) = (rows, heads * shape.head_size), tensor.stride()
            if (tensor.shape, tensor.dtype, rest) != (expected, shape.dtype, [1]) or (
                row_stride | tensor.data_ptr()
            ) % 16:
                raise ValueError(
                    f"expected {shape.dtype} {list(expected)} in rows aligned to 16, and got "
                    f"{tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()}"
                )
        if any(pool.dtype != shape.cache_dtype or pool.data_ptr() % 16 for pool in cache[:2]):
            raise ValueError(f"the pools must be {shape.cache_dtype}, and aligned to 16 bytes")
        if any(each.dtype != torch.int32 or each.stride(-1) != 1 for each in cache[2:4]):
            raise ValueError(
                "block offsets and lengths must be int32, and contiguous in their last dimension"
            )
        if shape.cache_dtype != shape.dtype and (cache.scale is None or cache.scale.dtype != torch.float32):
            raise ValueError("an FP8 cache needs a float32 scale")
        if shape.rotary_size and (cos_sin is None or cos_sin.dtype != torch.float32):
            raise ValueError("rotary positions need a float32 table")
