"""Triton kernels on the paged cache. `pool` starts at one layer's keys; a block is [head, token, size]."""

import triton
import triton.language as tl

from .norms import pairs

# What each kernel's `faults` flag stands for.
FAULTS = (
    "a position beyond the block table or the rotary table",
    "a block offset outside the KV cache",
    "a position beyond cache_indirection, or an entry that names a beam that the request does not have",
)


@triton.jit(do_not_specialize=["first", "start", "offset_limit", "rotary_limit"])
def rotate_and_write(
    qkv,
    starts,  # of each prompt's tokens; None for generation rows, which have one each from `start` on
    lengths,
    offsets,  # [row, key or value, block]
    cos_sin,  # [position, pair, cosine or sine], or None
    pool,
    queries,  # out: [token, head, size]
    pages,  # out: [row, block], the keys' offsets, made safe to follow
    safe_lengths,  # out
    faults,
    first,
    start,
    offset_limit,
    rotary_limit,
    window,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCKS: tl.constexpr,
    NEOX: tl.constexpr,
):
    """One program for each row, new token and group of heads that share keys."""
    new, row, kv_head = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    token, count = row, 1
    if starts is not None:
        token = tl.load(starts + row)
        count = tl.load(starts + row + 1) - token
        token += new
    if new >= count:
        return
    wanted = tl.load(lengths + first + row)
    length = tl.maximum(tl.minimum(wanted, tl.minimum(BLOCKS * TOKENS, rotary_limit)), count)
    if length != wanted:
        tl.store(faults, 1)
    position = length - count + new
    offsets += (first + row) * 2 * BLOCKS

    if (new == 0) & (kv_head == 0):
        tl.store(safe_lengths + row, length)
        oldest, newest = tl.maximum(length - count + 1 - window, 0) // TOKENS, (length - 1) // TOKENS
        for chunk in range(0, BLOCKS, 128):
            block = chunk + tl.arange(0, 128)
            seen = tl.minimum(tl.maximum(block, oldest), tl.minimum(newest, BLOCKS - 1))
            keys = tl.load(offsets + seen)
            good = (keys >= 0) & (keys < offset_limit) & (tl.load(offsets + BLOCKS + seen) == keys + 1)
            tl.store(faults + 1 + block * 0, 1, ~good)
            tl.store(pages + row * BLOCKS + block, tl.where(good, keys, 0), block < BLOCKS)

    left, right = pairs(SIZE, NEOX)
    cos, sin = 1.0, 0.0
    if cos_sin is not None:
        angles = cos_sin + position.to(tl.int64) * SIZE + 2 * tl.arange(0, SIZE // 2)[None]
        cos, sin = tl.load(angles), tl.load(angles + 1)
    source = qkv + (start + token).to(tl.int64) * STRIDE
    for member in tl.static_range(HEADS // KV_HEADS):
        head = kv_head * (HEADS // KV_HEADS) + member
        target = queries + (token.to(tl.int64) * HEADS + head) * SIZE
        _turn(source + head * SIZE, target, left, right, cos, sin)
    offset = tl.load(offsets + tl.minimum(position // TOKENS, BLOCKS - 1))
    if (offset >= 0) & (offset < offset_limit):
        slot = pool + ((offset.to(tl.int64) * KV_HEADS + kv_head) * TOKENS + position % TOKENS) * SIZE
        _turn(source + (HEADS + kv_head) * SIZE, slot, left, right, cos, sin)
        values = tl.load(source + (HEADS + KV_HEADS + kv_head) * SIZE + tl.arange(0, SIZE))
        tl.store(slot + KV_HEADS * TOKENS * SIZE + tl.arange(0, SIZE), values)


@triton.jit
def _turn(source, target, left, right, cos, sin):
    a, b = tl.load(source + left).to(tl.float32), tl.load(source + right).to(tl.float32)
    tl.store(target + left, a * cos - b * sin)
    tl.store(target + right, b * cos + a * sin)


@triton.jit
def gather(
    pool,
    pages,
    starts,
    output,  # [token, key or value, head, size], each row's from its start
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """One program for each block, row, and head of keys or values."""
    block, row, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    token, column = tl.arange(0, TOKENS)[:, None], tl.arange(0, SIZE)[None]
    target = tl.load(starts + row).to(tl.int64) + block * TOKENS + token
    held = target < tl.load(starts + row + 1)
    offset = tl.load(pages + row * BLOCKS + block).to(tl.int64)
    found = tl.load(pool + ((offset * KV_HEADS + part) * TOKENS + token) * SIZE + column, held)
    tl.store(output + (target * 2 * KV_HEADS + part) * SIZE + column, found, held)


@triton.jit(do_not_specialize=["first", "start", "entries"])
def masked_attention(
    queries,
    pool,
    pages,
    lengths,
    prompt_lengths,
    indirection,  # read as packed [row, span]; None at width 1
    output,
    faults,
    first,
    start,
    entries,
    span,
    width,
    window,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """One program for each row and query head: like MMHA, it shares no reads among the heads of a group."""
    row, head, column = tl.program_id(0), tl.program_id(1), tl.arange(0, SIZE)
    query = tl.load(queries + (row * HEADS + head) * SIZE + column).to(tl.float32) * scale
    length = tl.load(lengths + row)
    top, total, result = -float("inf"), 0.0, tl.zeros([SIZE], tl.float32)
    for chunk in range(tl.maximum(length - window, 0), length, 64):
        position = chunk + tl.arange(0, 64)
        seen, owner = position < length, row + position * 0
        if indirection is not None:
            in_prompt = (position < tl.load(prompt_lengths + first + row)) & (length - 1 <= window)
            followed, entry = ~in_prompt & (position < length - 1), row * span + position
            beam = tl.load(indirection + entry, followed & (entry < entries), 0)
            bad = followed & ((entry >= entries) | (beam < 0) | (beam >= width))
            tl.store(faults + 2 + position * 0, 1, bad)
            owner = tl.where(bad | (position == length - 1), row, row - row % width + beam)
        offset = tl.load(pages + owner * BLOCKS + position // TOKENS, seen, 0).to(tl.int64)
        slot = (offset * KV_HEADS + head // (HEADS // KV_HEADS)) * TOKENS + position % TOKENS
        at = pool + slot[:, None] * SIZE + column[None]
        keys = tl.load(at, seen[:, None], 0).to(tl.float32)
        values = tl.load(at + KV_HEADS * TOKENS * SIZE, seen[:, None], 0).to(tl.float32)
        scores = tl.where(seen, tl.sum(keys * query[None], 1), -float("inf"))
        higher = tl.maximum(top, tl.max(scores))
        weights, fade = tl.exp(scores - higher), tl.exp(top - higher)
        total, result = total * fade + tl.sum(weights), result * fade + tl.sum(weights[:, None] * values, 0)
        top = higher
    tl.store(output + ((start + row) * HEADS + head) * SIZE + column, result / total)
