"""The attention op's launches: four for all the prompts of a call, and two for all its generation rows."""

import functools
import itertools

import torch

from .. import faults
from . import paged, xqa


def contexts(call, cache, neox, sizes, lengths):
    """Each prompt's chunk of `sizes` tokens sees its `lengths` cached ones, on SDPA's flash kernel."""
    tokens, stream = sum(sizes), torch.cuda.current_stream().cuda_stream
    starts, key_starts = _starts(tuple(sizes), tuple(lengths), stream)
    blocks = cache.blocks()
    queries, pages, _ = _rotate_and_write(
        call, cache, blocks, neox, 0, 0, tokens, (max(sizes), len(sizes)), starts
    )
    found = queries.new_empty(sum(lengths), 2, call.kv_heads, call.head_size)
    grid = min(-(-max(lengths) // call.block_size), pages.shape[1]), len(sizes), 2 * call.kv_heads
    paged.gather[grid](blocks, pages, key_starts, found, *_shape(call, cache)[1:])
    window = (
        {"window_size_left": call.window - 1, "window_size_right": 0} if max(lengths) > call.window else {}
    )
    extents = starts, key_starts, max(sizes), max(lengths)
    output, *_ = torch.ops.aten._flash_attention_forward(
        queries, *found.unbind(1), *extents, 0.0, True, False, scale=_scale(call), **window
    )
    call.output[:tokens] = output.flatten(1)


@functools.lru_cache(maxsize=1)
def _starts(sizes, lengths, stream):
    """The layers of a pass share them."""
    sums = [list(itertools.accumulate(counts, initial=0)) for counts in (sizes, lengths)]
    return [torch.tensor(row, dtype=torch.int32, pin_memory=True).cuda(non_blocking=True) for row in sums]


def generation(call, cache, neox, first, count, start):
    """Rows of one new token each. Nothing waits for the device, or reads a length from the host."""
    blocks = cache.blocks()
    queries, pages, lengths = _rotate_and_write(call, cache, blocks, neox, first, start, count, (1, count))
    if call.beam_width == 1 and xqa.takes(call):
        xqa.attend(call, cache.pool(), queries, blocks, pages, lengths, call.output[start:])
        return
    table, entries, span = None, 0, 0
    if call.beam_width > 1:
        table, span = call.indirection, call.indirection.shape[2]
        entries = table.untyped_storage().nbytes() // 4 - table.storage_offset()
    paged.masked_attention[(count, call.heads)](
        *(
            queries,
            blocks,
            pages,
            lengths,
            call.prompt_lengths,
            table,
            call.output,
            faults.flags(paged.FAULTS),
        ),
        *(first, start, entries, span, call.beam_width, call.window, _scale(call), *_shape(call, cache)),
    )


def _rotate_and_write(call, cache, blocks, neox, first, start, tokens, grid, starts=None):
    queries = call.qkv.new_empty(tokens, call.heads, call.head_size)
    pages, lengths = cache.table.new_empty(grid[1], cache.table.shape[-1]), cache.table.new_empty(grid[1])
    cos_sin = None if neox is None else call.rotary_cos_sin
    rotary_limit = 1 << 30 if neox is None else cos_sin.numel() // call.head_size
    paged.rotate_and_write[(*grid, call.kv_heads)](
        *(call.qkv, starts, call.lengths, cache.table, cos_sin, blocks, queries, pages, lengths),
        *(faults.flags(paged.FAULTS), first, start, len(blocks) - 1, rotary_limit, call.window),
        *(call.qkv.stride(0), *_shape(call, cache), neox is not False),
        num_warps=1,
    )
    return queries, pages, lengths


def _shape(call, cache):
    return call.heads, call.kv_heads, call.head_size, call.block_size, cache.table.shape[-1]


def _scale(call):
    return 1 / (call.head_size**0.5 * call.q_scaling)
