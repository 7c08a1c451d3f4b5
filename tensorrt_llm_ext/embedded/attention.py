"""Attention for a forward pass that lays all requests' new tokens end to end.

`transformers` calls it in each layer in place of its own attention, so no code here knows a model.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..prompts.rows import Rows
from ..telemetry import warn_once
from ..transfer import upload
from .cache import KvCache

if TYPE_CHECKING:
    from ..kernels.shared_prompt import SharedPromptAttention

#: Requests attend together, padded to the longest, when their lengths are this short or within a factor of 2.
_SHORT = 128


@dataclass
class Span:
    """One request's tokens in a pass: a piece of its prompt, or the newest token of each beam."""

    tokens: Sequence[int]
    positions: Sequence[int]
    #: The cache cells that they attend to. The last `len(tokens)` are their own.
    cells: np.ndarray
    #: bool [tokens, cells]: which of those each beam sees. None for a piece of a prompt.
    visible: np.ndarray | None = None
    #: How many of its last tokens need logits.
    logits: int = 0
    #: The embeddings of the whole prompt, if it has any.
    rows: Rows | None = None

    @property
    def group(self) -> tuple[int, int]:
        """Neighbouring spans of beams with the same value share one attention call."""
        if self.visible is None:
            return 0, id(self)
        return len(self.tokens), max(len(self.cells), _SHORT).bit_length()


class PackedAttention:
    def __init__(self, spans: Sequence[Span], cache: KvCache, device: torch.device, kernels: Kernels) -> None:
        """`spans` are in the order of their groups, so those of beam searches come last."""
        self._cache, self._spans, self._device, self._kernels = cache, spans, device, kernels
        self.calls = 0
        own_cells = np.concatenate([span.cells[-len(span.tokens) :] for span in spans])
        self._own_cells = torch.from_numpy(own_cells).to(device)
        self._searches = [span for span in spans if span.group[0] > 1]
        self._others = _Groups(spans[: len(spans) - len(self._searches)], device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """The next layer's attention: [1, heads, tokens, head size] to [1, tokens, heads, head size]."""
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        keys = self._cache.write(2 * self.calls, self._own_cells, key)
        values = self._cache.write(2 * self.calls + 1, self._own_cells, value)
        self.calls += 1
        first = self._others.tokens
        pieces = self._others(query[:first], keys, values, scale) if first else []
        if self._searches:
            new = query[first:], key[first:], value[first:]
            if kernel := self._kernels.get(*new):
                pieces.append(self._paged(kernel, *new, keys, values, scale))
            else:
                pieces += self._masked(new[0], keys, values, scale)
        return torch.cat(pieces)[None]

    @functools.cached_property
    def _paged(self) -> _PagedBeams:
        self._kernels.counts["steps.shared_prompt"] += 1
        return _PagedBeams(self._searches, self._device)

    @functools.cached_property
    def _masked(self) -> _Groups:
        return _Groups(self._searches, self._device)


class Kernels:
    """A model's shared-prompt attention, for each shape of layer that it can serve."""

    def __init__(self, can_run: bool, counts: Counter[str]) -> None:
        self.counts = counts
        self._can_run = can_run
        self._by_shape: dict[tuple[object, ...], SharedPromptAttention | None] = {}

    def get(self, query: Tensor, key: Tensor, value: Tensor) -> SharedPromptAttention | None:
        """Each is [rows, heads, head size]."""
        rows, heads, size = query.shape
        if not self._can_run or value.shape != key.shape or not query.dtype == key.dtype == value.dtype:
            return None
        layer = (heads, key.shape[1], size, 1, query.dtype, key.dtype)
        kernel = self._by_shape.get(layer)
        if layer not in self._by_shape or (kernel and kernel.max_rows < rows):
            self._by_shape[layer] = kernel = None
            try:
                from ..kernels.shared_prompt import AttentionShape, SharedPromptAttention

                if not (shape := AttentionShape(*layer)).why_unsupported():
                    self._by_shape[layer] = kernel = SharedPromptAttention(shape, 2 * rows, query.device)
            except Exception as error:  # Triton's compilers and its driver each raise their own
                warn_once(f"Beams attend through torch, because the Triton kernel failed: {error!r}")
        return kernel


class _Groups:
    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        groups = [list(group) for _, group in itertools.groupby(spans, key=lambda span: span.group)]
        self._sizes = [sum(len(span.tokens) for span in group) for group in groups]
        self.tokens = sum(self._sizes)
        self._groups = [
            _PromptPiece(group[0], device) if group[0].visible is None else _Beams(group, device)
            for group in groups
        ]

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> list[Tensor]:
        queries = query.split(self._sizes)
        return [group(rows, keys, values, scale) for group, rows in zip(self._groups, queries, strict=True)]


class _PagedBeams:
    """Requests of any widths, for shared-prompt attention. To that, each cell is a block of one token."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        from ..kernels.shared_prompt import Beams, PagedCache

        self._requests: list[Beams] = []
        lengths = [span.positions[0] + 1 for span in spans for _ in span.tokens]
        # The table has each prompt's cells once for every beam, so it is spread out on the device.
        prompts, places, own_cells = np.zeros((len(spans), max(lengths)), dtype=np.int32), [], []
        row = 0
        for prompt, span in zip(prompts, spans, strict=True):
            assert span.visible is not None
            width, shared = len(span.tokens), int(span.visible.all(axis=0).argmin())
            prompt[:shared] = span.cells[:shared]
            own_cells.append(span.cells[shared + span.visible[:, shared:].nonzero()[1]])
            starts = np.arange(row, row + width) * len(prompt)
            places.append(np.add.outer(starts, np.arange(shared, lengths[row])).ravel())
            self._requests.append(Beams(row, width, shared))
            row += width
        owners = np.arange(len(spans)).repeat([len(span.tokens) for span in spans])
        cells = upload(prompts, device)[upload(owners, device)]  # [rows, positions]
        cells.put_(upload(np.concatenate(places), device), upload(np.concatenate(own_cells), device).int())
        self._cache = functools.partial(
            PagedCache,
            block_offsets=cells[:, None].expand(-1, 2, -1),
            lengths=torch.tensor(lengths, dtype=torch.int32, device=device),
        )

    def __call__(
        self, kernel: SharedPromptAttention, query: Tensor, key: Tensor, value: Tensor,
        keys: Tensor, values: Tensor, scale: float | None,
    ) -> Tensor:  # fmt: skip
        """query: [rows, heads, head size], as is the result."""
        flat_query, key, value = (each.flatten(1).contiguous() for each in (query, key, value))
        output = torch.empty_like(flat_query)
        kernel.plan(self._requests)
        kernel(flat_query, key, value, output, self._cache(keys, values), scale or query.shape[2] ** -0.5)
        return output.view(query.shape)


class _PromptPiece:
    def __init__(self, span: Span, device: torch.device) -> None:
        self._cells = torch.from_numpy(span.cells).to(device)
        self._mask = None
        if earlier := len(span.cells) - len(span.tokens):
            shape = (len(span.tokens), len(span.cells))
            self._mask = torch.ones(shape, dtype=torch.bool, device=device).tril_(earlier)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """query: [tokens, heads, head size], as is the result."""
        sharing = query.shape[1] // keys.shape[1]
        key, value = (
            store.index_select(0, self._cells).repeat_interleave(sharing, dim=1).transpose(0, 1)[None]
            for store in (keys, values)
        )
        attended = scaled_dot_product_attention(
            query.transpose(0, 1)[None], key, value, self._mask, is_causal=self._mask is None, scale=scale
        )
        return attended[0].transpose(0, 1)


class _Beams:
    """Requests of one width. A request's beams read its cells once, and a mask gives each its own history."""

    def __init__(self, spans: list[Span], device: torch.device) -> None:
        self._batch, self._width = len(spans), len(spans[0].tokens)
        length = max(len(span.cells) for span in spans)
        cells = np.empty((self._batch, length), dtype=np.int64)
        visible = np.zeros((self._batch, 1, self._width, length), dtype=bool)
        for index, span in enumerate(spans):
            # Padded with a cell of its own: a mask doesn't stop another request's NaN.
            cells[index] = span.cells[0]
            cells[index, : len(span.cells)] = span.cells
            visible[index, 0, :, : len(span.cells)] = span.visible
        self._cells = torch.from_numpy(cells).to(device).flatten()
        self._visible = torch.from_numpy(visible).to(device)
        self._bias: dict[int, Tensor] = {}

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """query: [batch × width, heads, head size], as is the result."""
        batch, width, (_, heads, size), kv_heads = self._batch, self._width, query.shape, keys.shape[1]
        sharing = heads // kv_heads
        if sharing not in self._bias:
            hidden = ~self._visible.repeat_interleave(sharing, dim=2)
            self._bias[sharing] = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        key, value = (
            store.index_select(0, self._cells).view(batch, -1, *store.shape[1:]).transpose(1, 2)
            for store in (keys, values)
        )
        # Heads that share keys count as more queries, so that the keys need no copy per head.
        query = query.reshape(batch, width, kv_heads, -1).transpose(1, 2).reshape(batch, kv_heads, -1, size)
        attended = scaled_dot_product_attention(query, key, value, self._bias[sharing], scale=scale)
        return attended.unflatten(2, (width, sharing)).transpose(1, 2).reshape(batch * width, heads, -1)
