"""`SharedPromptAttention` in torch, for float32 and any head size, so that tokens compare exactly on a CPU.

Like the kernels, it keeps its plan in a tensor, and reads a request's shared tokens by its first row alone.
"""

import contextlib
from unittest import mock

import torch

from tests.standin.kernels.pointwise import rotate


class Reference:
    def __init__(self, shape, max_rows, device):
        self.shape = shape
        self._plan = torch.zeros(max_rows, 2, dtype=torch.int64, device=device)  # first row, shared tokens

    def plan(self, requests):
        with torch.inference_mode():
            self._plan.zero_()
            for first, width, shared in requests:
                self._plan[first : first + width] = torch.tensor([first, shared])

    def __call__(self, query, key, value, output, cache, scale, cos_sin):
        shape, count, size = self.shape, len(query), self.shape.tokens_per_block
        query, key, value = (each.view(count, 1, -1, shape.head_size) for each in (query, key, value))
        (first, shared), newest = (
            self._plan[:count, :, None].unbind(1),
            cache.lengths[:count, None].long() - 1,
        )
        if shape.rotary_size:
            cos, sin = cos_sin.view(-1, shape.rotary_size // 2, 2)[newest].unbind(-1)
            query, key = (rotate(each, cos, sin, shape.neox) for each in (query, key))
        pool, block = cache.key_pool, (shape.kv_heads, size, shape.head_size)
        blocks = pool.untyped_storage().nbytes() // pool.itemsize - pool.storage_offset()
        blocks = pool.as_strided((blocks,), (1,)).view(-1, *block)
        rows = torch.arange(count, device=query.device)[:, None]
        positions = torch.arange(cache.block_offsets.shape[-1] * size, device=query.device)
        seen, found = positions.minimum(newest), []
        for half, new in enumerate((key, value)):
            offsets = cache.block_offsets[:, half].long()
            blocks[offsets[rows, newest // size], :, newest % size] = new
            found.append(
                blocks[offsets[torch.where(seen < shared, first, rows), seen // size], :, seen % size]
            )
        attended = torch.nn.functional.scaled_dot_product_attention(
            *(each.transpose(1, 2) for each in (query, *found)),
            attn_mask=(positions <= newest)[:, None, None],
            scale=scale,
            enable_gqa=True,
        )
        output.copy_(attended.flatten(1).where(shared > 0, 0))


class OneTokenShort(Reference):
    def __call__(self, query, key, value, output, cache, scale, cos_sin):
        super().__call__(query, key, value, output, cache._replace(lengths=cache.lengths - 1), scale, cos_sin)


def _seconds(comparison, load):
    """As if ours were the faster from about 3 rows for each request on."""
    requests, width, shared, own = load
    return requests * width * (shared + own), requests * (2.2 * shared + width * own), 0.0


_patches = contextlib.ExitStack()


def install(kernel=Reference, only_rank=None):
    """Engines that start in this process from now on take `kernel`, or on the other ranks the reference."""
    from tensorrt_llm_ext.patches.shared_prompt import comparison, start
    from tests.harness import ranks

    for owner, name, value in (
        (start, "SharedPromptAttention", kernel if only_rank in (None, ranks.number()) else Reference),
        (start, "can_run_kernels", lambda engine: True),
        (start.AttentionShape, "why_unsupported", lambda shape: None),
        (comparison.Comparison, "seconds", _seconds),
    ):
        _patches.enter_context(mock.patch.object(owner, name, value))


def uninstall():
    _patches.close()
