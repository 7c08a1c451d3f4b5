"""Collects the edits of many requests on the host, and makes them with a few kernels and no sync."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..telemetry import warn_once
from ..transfer import upload

if TYPE_CHECKING:
    from ..kernels.edits import EditKernels

_BANNED = -torch.inf
#: Sending a batch's edits to a GPU takes the host as long as launching about this many kernels.
_KERNELS_PER_UPLOAD = 4
#: uint8 [256 × 8]: per byte value, eight booleans that say which of its bits are clear.
_CLEAR_BITS = 1 - np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little")
#: uint32 [256, 8]: the same, as words of ones for the bits that are set.
_KEPT_WORDS = _CLEAR_BITS.reshape(256, 8).astype(np.uint32) - np.uint32(1)
_BANNED_WORD = np.float32(_BANNED).view(np.uint32)


def _is_host_float32(logits: torch.Tensor) -> bool:
    """A subclass may stand for a tensor that lives elsewhere."""
    return type(logits) is torch.Tensor and logits.is_cpu and logits.dtype is torch.float32


class Edits:
    """Between two calls of `flush`, at most one rule may touch a row.

    A place is an int64 index into the flattened logits: row × vocabulary size + token.
    """

    def __init__(self, logits: torch.Tensor, requests: int) -> None:
        #: [rows, vocab], contiguous. A rule that can't be batched edits its rows here directly.
        self.logits = logits
        self.vocab_size = logits.shape[1]
        self._on_host = logits.numpy() if _is_host_float32(logits) else None
        #: Whether a rule that can do without an upload is quicker with a kernel of its own.
        self.is_few = self._on_host is None and requests <= _KERNELS_PER_UPLOAD
        self._clear()

    def _clear(self) -> None:
        self._bans: list[np.ndarray] = []
        self._additions: list[tuple[np.ndarray, np.ndarray]] = []
        self._scalings: dict[float, list[np.ndarray]] = {}
        self._kept: list[tuple[range, np.ndarray]] = []
        self._bitmasks: list[tuple[range, np.ndarray, Sequence[int]]] = []

    def kernels(self) -> EditKernels | None:
        return _kernels(self.logits.device) if self.logits.dtype is torch.float32 else None

    def view(self, rows: range) -> torch.Tensor:
        return self.logits[rows.start : rows.stop]

    def places(self, rows: range, tokens: np.ndarray) -> np.ndarray:
        """tokens: int64 [count], the same in every row, or [rows, count]. Returns [rows × count]."""
        size = self.vocab_size
        if len(rows) == 1:
            return tokens.ravel() + rows.start * size
        return (np.arange(rows.start * size, rows.stop * size, size)[:, None] + tokens).ravel()

    def ban(self, places: np.ndarray) -> None:
        self._bans.append(places)

    def add(self, places: np.ndarray, values: np.ndarray) -> None:
        """values: float32. No place may repeat, or the sum's order could differ from rank to rank."""
        self._additions.append((places, values))

    def penalize(self, places: np.ndarray, penalty: float) -> None:
        """Divides positive scores by `penalty` and multiplies negative ones, once per distinct place."""
        self._scalings.setdefault(penalty, []).append(places)

    def keep_only(self, rows: range, places: np.ndarray) -> None:
        self._kept.append((rows, places))

    def keep_bits(self, rows: range, bitmask: np.ndarray, choices: Sequence[int] = (0,)) -> None:
        """bitmask: uint8 [masks, ceil(vocab / 8)], the lowest bit first; a clear bit bans its token.

        choices: each row's mask. The masks are in the order of their first rows.
        """
        self._bitmasks.append((rows, bitmask, choices))

    def merge(self, rows: range, pools: list[np.ndarray], choices: list[int]) -> None:
        """Gives each pool's best token the probability of them all, and bans the others, at once.

        pools: each from `packed_pools`. choices: each row's.
        """
        if not (most := max([each.item(0) for each in pools]) - 1):
            return
        if kernels := self.kernels():
            starts = [*itertools.accumulate(map(len, pools), initial=len(rows))]
            sent = np.concatenate(([starts[choice] for choice in choices], *pools), dtype=np.int32)
            kernels.merge(self.logits, rows, upload(sent, self.logits.device), most)
            return
        unpacked = [(each[each[0] :], np.diff(each[: each[0]])) for each in pools]
        pooled, sizes = zip(*(unpacked[choice] for choice in choices), strict=True)
        places = (np.arange(len(rows)) * self.vocab_size).repeat([*map(len, pooled)]) + np.concatenate(pooled)
        _merge(self.view(rows).view(-1), places, np.concatenate(([0], *sizes)))

    def flush(self) -> None:
        if self._on_host is not None:
            self._flush_places_on_host(self._on_host)
        elif self._bans or self._additions or self._scalings or self._kept:
            self._flush_places(self.logits.view(-1))
        if self._bitmasks and self._on_host is not None:
            self._flush_bitmasks_on_host(self._on_host.view(np.uint32))
        elif self._bitmasks:
            self._flush_bitmasks()
        self._clear()

    def _flush_places(self, flat: torch.Tensor) -> None:
        if self._bans:
            flat.index_fill_(0, self._joined(self._bans), _BANNED)
        if self._additions:
            places, values = zip(*self._additions, strict=True)
            flat.scatter_add_(0, self._joined(places), self._joined(values).to(flat.dtype))
        for penalty, parts in self._scalings.items():
            index = self._joined(parts)
            scores = flat.gather(0, index)
            pick = torch.minimum if penalty > 1 else torch.maximum  # by the sign, in one kernel
            flat.scatter_(0, index, pick(scores * penalty, scores / penalty))
        if self._kept:
            rows, places = zip(*self._kept, strict=True)
            index = self._joined(places)
            scores = flat.gather(0, index)
            if span := adjoining(rows):
                self.view(span).fill_(_BANNED)
            else:
                self.logits.index_fill_(0, row_index(rows, self.logits.device), _BANNED)
            flat.scatter_(0, index, scores)

    def _flush_places_on_host(self, logits: np.ndarray) -> None:
        """The same in NumPy, whose calls are cheaper. On a CPU the calls are most of the cost."""
        flat = logits.ravel()
        for places in self._bans:
            flat[places] = _BANNED
        for places, values in self._additions:
            flat[places] += values
        for penalty, parts in self._scalings.items():
            for places in parts:
                scores = flat[places]
                flat[places] = np.where(scores < 0, scores * penalty, scores / penalty)
        for rows, places in self._kept:
            scores = flat[places]
            logits[rows.start : rows.stop] = _BANNED
            flat[places] = scores

    def _flush_bitmasks_on_host(self, words: np.ndarray) -> None:
        """On the floats' bits: a choice per token would cost a CPU a wrong guess at every other one."""
        for rows, bitmask, choices in self._bitmasks:
            for row, choice in zip(words[rows.start : rows.stop], choices, strict=True):
                row ^= _BANNED_WORD
                row &= _KEPT_WORDS.take(bitmask[choice], axis=0, mode="clip").ravel()[: len(row)]
                row ^= _BANNED_WORD

    def _flush_bitmasks(self) -> None:
        rows, bitmasks, choices = zip(*self._bitmasks, strict=True)
        *firsts, count = itertools.accumulate(map(len, bitmasks), initial=0)
        chosen = [first + choice for first, some in zip(firsts, choices, strict=True) for choice in some]
        masks = [bitmask.ravel() for bitmask in bitmasks]
        if kernels := self.kernels():
            numbers = np.array([*itertools.chain(*rows), *chosen], dtype=np.int32).view(np.uint8)
            words = np.concatenate((numbers, *masks, numbers[: -count * bitmasks[0].shape[1] % 4])).view(
                np.int32
            )
            kernels.mask(self.logits, upload(words, self.logits.device), len(chosen))
            return
        # The table shares the masks' upload, so that nothing has to stay on the device.
        sent = self._joined([_CLEAR_BITS, *masks])
        table, packed = sent[: len(_CLEAR_BITS)].view(torch.int64), sent[len(_CLEAR_BITS) :]
        unpacked = table.index_select(0, packed.int()).view(count, -1)
        if count < len(chosen):
            unpacked = unpacked[upload(np.array(chosen), self.logits.device)]
        banned = unpacked.view(torch.bool)[:, : self.vocab_size]
        if span := adjoining(rows):
            self.view(span).masked_fill_(banned, _BANNED)
        else:
            index = row_index(rows, self.logits.device)
            self.logits.index_copy_(
                0, index, self.logits.index_select(0, index).masked_fill_(banned, _BANNED)
            )

    def _joined(self, parts: Sequence[np.ndarray]) -> torch.Tensor:
        return upload(parts[0] if len(parts) == 1 else np.concatenate(parts), self.logits.device)


def packed_pools(tokens: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """tokens: pool by pool, ascending in each. Returns int32: the bounds of those pools that have several
    tokens, as indices into itself, and then their tokens."""
    bounds = np.cumsum([np.count_nonzero(sizes > 1) + 1, *sizes[sizes > 1]])
    return np.concatenate((bounds, tokens[np.repeat(sizes > 1, sizes)]), dtype=np.int32)


def _merge(flat: torch.Tensor, places: np.ndarray, counts: np.ndarray) -> None:
    """counts: 0, then the pools' sizes. Sums by segment are the same on every rank, unlike scattered ones."""
    pools = np.arange(-1, len(counts) - 1).repeat(counts)
    sent = upload(np.concatenate((places, pools, counts.cumsum())), flat.device)
    index, pool, offsets = sent.split_with_sizes([len(places), len(places), len(counts)])

    def reduced(values: torch.Tensor, how: str) -> torch.Tensor:
        return torch.segment_reduce(values, how, offsets=offsets, unsafe=True)  # [pools]

    scores = flat.take(index).float()
    best = reduced(scores, "max")
    below = scores.sub_(best.take(pool)).nan_to_num_(nan=0)  # it is NaN where the best is infinite
    total = best.add_(reduced(below.exp(), "sum").log_())
    # A pool's places ascend, so of equal scores the first wins.
    winners = reduced(index.double().masked_fill_(below < 0, torch.inf), "min").long()
    flat.index_fill_(0, index, -torch.inf).index_copy_(0, winners, total.to(flat.dtype))


@functools.cache
def _kernels(device: torch.device) -> EditKernels | None:
    if device.type != "cuda":
        return None
    try:
        from ..kernels.edits import EditKernels

        return EditKernels(device)
    except Exception as error:  # Triton's compiler, its C compiler and its driver each raise their own
        warn_once(f"Logits are edited in torch, because the Triton kernels failed: {error!r}")
        return None


def adjoining(spans: Sequence[range]) -> range | None:
    """The one range that `spans` make when each starts where the last one stops."""
    for before, span in itertools.pairwise(spans):
        if span.start != before.stop:
            return None
    return range(spans[0].start, spans[-1].stop)


def row_index(spans: Sequence[range], device: torch.device) -> torch.Tensor:
    return upload(np.array([row for span in spans for row in span], dtype=np.int64), device)
