"""The bytes that the attention op wants on an H100, after `getWorkspaceSize*` in common/attentionOp.cpp."""

import functools

from ..device import MULTIPROCESSORS

SHARED_MEMORY = 227 * 1024 - 2048  # what an H100 leaves a block for its attention scores
_CUBLAS = 32 << 20
_XQA_PARTS, _XQA_BYTES_PER_TOKEN = 6000, 17408


def needed(call, generation_tokens):
    span = call.window if call.beam_width == 1 else call.indirection.shape[2]
    shape = call.max_num_requests, call.heads, call.head_size, call.qkv.element_size(), call.rotary_dim or 0
    size = _for_context(*shape, len(call.qkv), call.paged_context)
    if generation_tokens:
        size = max(size, _for_generation(*shape, generation_tokens, call.heads // call.kv_heads, span))
    return size


@functools.cache
def _for_context(requests, heads, head_size, element, rotary_dim, tokens, paged):
    """Counted for every call, over all its tokens. Float32 is counted as if it were fused."""
    queries = element * tokens * heads * head_size if paged else 0
    return _total(_CUBLAS, *[4 * (requests + 1)] * 3, 2 * requests * rotary_dim, queries, 8 * tokens, 4)


@functools.cache
def _for_generation(requests, heads, head_size, element, rotary_dim, tokens, group, span):
    """The masked kernel's share goes by `max_num_requests` and the window, not by the rows of the call."""
    fewest = _divide_up(_divide_up(span + 1, 4), SHARED_MEMORY // (16 if element == 4 else 16 + 4 * element))
    tiles = requests * heads * max(fewest, _divide_up(MULTIPROCESSORS, heads))
    masked = _total(element * head_size * tiles, 4 * tiles, 4 * tiles)
    if element == 4:
        return masked
    unit = _total(8 * group * head_size, alignment=128)
    per_row = min(requests, tokens) * (4 * head_size * heads + _XQA_BYTES_PER_TOKEN)
    sums = 4 * _total(group, alignment=32) * _XQA_PARTS
    kernel = _total(per_row, 2 * _XQA_PARTS, sums, sums, unit * (_XQA_PARTS + 1), alignment=unit)
    return max(masked, _total(*[4 * (requests + 1)] * 2, 2 * requests * rotary_dim, 8 * tokens, 8, 4, kernel))


def _divide_up(count, unit):
    return -(-count // unit)


def _total(*sizes, alignment=256):
    return sum(_divide_up(size, alignment) * alignment for size in sizes)
