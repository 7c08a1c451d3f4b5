"""The keys and values of all requests."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


class KvCache:
    """A pool of cells, each holding one token in every layer. Memory is taken only as cells are."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._size = 0
        self._unused = np.zeros(0, dtype=np.int64)
        #: By the order in which a forward pass writes them: [cells, heads, head size].
        self._stores: dict[int, Tensor] = {}

    @property
    def free(self) -> int:
        return self.capacity - self._size + len(self._unused)

    @property
    def bytes_per_cell(self) -> int:
        return sum(store[0].nbytes for store in self._stores.values())

    def take(self, count: int) -> np.ndarray:
        """`count` is at most `free`."""
        if (missing := count - len(self._unused)) > 0:
            size = min(self.capacity, max(2 * self._size, self._size + missing))
            self.give_back(np.arange(self._size, size))
            self._size = size
        cells, self._unused = self._unused[:count].copy(), self._unused[count:]
        return cells

    def give_back(self, cells: np.ndarray) -> None:
        self._unused = np.concatenate((cells, self._unused))

    def write(self, index: int, cells: Tensor, values: Tensor) -> Tensor:
        """Puts values [tokens, heads, head size] into cells [tokens] of one store, and returns that store."""
        store = self._stores.get(index, values[:0])
        if len(store) < self._size:
            grown = torch.empty((self._size, *values.shape[1:]), dtype=values.dtype, device=values.device)
            grown[: len(store)] = store
            store = self._stores[index] = grown
        return store.index_copy_(0, cells, values)
