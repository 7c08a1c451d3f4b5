"""The KV cache's memory, after `WindowBlockManager::allocatePools` and kernels/kvCacheUtils.h."""

import contextlib
import weakref

import torch

from ..device import DEVICE, REAL, poisons

#: Attention is handed a pool's address.
POOLS = weakref.WeakValueDictionary()


class Pool:
    """The layers that have the same window and number of heads. Its work is ordered on `stream`."""

    def __init__(self, blocks, layers, heads, tokens, size, dtype, stream):
        self._stream = torch.cuda.ExternalStream(stream) if REAL and stream else None
        self._poisons = poisons()
        with self._on_stream():
            # [block, layer, key or value, head, token, size]
            self.blocks = torch.zeros(blocks, layers, 2, heads, tokens, size, dtype=dtype, device=DEVICE)
        self.data = self.blocks.flatten(3)  # as Python is given it
        POOLS[self.data.data_ptr()] = self
        self.spoil(slice(None))

    def spoil(self, place, first_token=0):
        """Makes a read of what nobody has written show. Upstream zeroes the pool after its warm-up."""
        if self._poisons:
            with self._on_stream(), torch.inference_mode():
                self.blocks[place, :, :, :, first_token:] = torch.nan

    def copy(self, source, target, tokens):
        with self._on_stream(), torch.inference_mode():
            self.blocks[target, :, :, :, :tokens] = self.blocks[source, :, :, :, :tokens]

    def _on_stream(self):
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()
