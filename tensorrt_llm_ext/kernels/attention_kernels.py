# mypy: allow-untyped-defs, allow-incomplete-defs
"""The two kernels of `shared_prompt.SharedPromptAttention`.

Scores are in units of log2. The first kernel leaves, for each beam and span of its prompt, a partial result:
the attention over that span alone, and the log of its softmax's sum. The second merges them.
"""

import triton
import triton.language as tl

#: A span is (first row, beams, first position, end, first partial, partials per beam).
SPAN_FIELDS = tl.constexpr(6)
#: A row is (shared tokens, first partial, partials). One that isn't a beam has no partials.
ROW_FIELDS = tl.constexpr(3)
_NEG_INF = tl.constexpr(float("-inf"))


@triton.jit
def attend_to_prompts(
    queries, query_stride, key_pool, value_pool, offsets, offsets_stride, to_value_offsets, lengths,
    cos_sin, cache_scale, scale, partials, log_sums, spans,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    ROTARY: tl.constexpr, NEOX: tl.constexpr, EARLY: tl.constexpr, KEYS: tl.constexpr, QUERIES: tl.constexpr,
):  # fmt: skip
    """Grid: (KV heads, workers). `spans` starts with their number, and the workers take them in turn."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    kv_head, channels = tl.program_id(0), tl.arange(0, SIZE)
    beams, heads = tl.arange(0, QUERIES) // GROUP, kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    for index in range(tl.program_id(1), tl.load(spans), tl.num_programs(1)):
        span = spans + 1 + index * SPAN_FIELDS
        row, present = tl.load(span), beams < tl.load(span + 1)
        begin, end = tl.load(span + 2), tl.load(span + 3)
        slots = (tl.load(span + 4) + beams * tl.load(span + 5)) * (KV_HEADS * GROUP) + heads
        starts = queries + (row + beams).to(tl.int64) * query_stride + heads * SIZE
        query = _rotated(starts, present, cos_sin, tl.load(lengths + row) - 1, SIZE, ROTARY, NEOX)
        table, unit = offsets + row * offsets_stride, _unit(key_pool, cache_scale)
        peak, total = tl.full((QUERIES,), _NEG_INF, tl.float32), tl.zeros((QUERIES,), tl.float32)
        result = tl.zeros((QUERIES, SIZE), tl.float32)
        for start in range(begin, end, KEYS):
            key_blocks = _tile_blocks(table, start, end, BLOCK, KEYS)
            value_blocks = _tile_blocks(table + to_value_offsets, start, end, BLOCK, KEYS)
            # A tile starts on a multiple of `KEYS`. Saying so keeps most of the addressing out of the loop.
            places = tl.arange(0, KEYS) + (start if BLOCK > KEYS else 0)
            visible = start + tl.arange(0, KEYS) < end
            keys = tl.load(_cells(key_pool, key_blocks, kv_head, places, KV_HEADS, SIZE, BLOCK))
            # Past the end the cache may hold NaN, which no weight of 0 would hide.
            cells = _cells(value_pool, value_blocks, kv_head, places, KV_HEADS, SIZE, BLOCK)
            values, visible = tl.load(cells, visible[:, None], other=0.0), visible[None, :]
            peak, total, result = _attend(query, keys, values, visible, scale * unit, peak, total, result)
        result *= (unit / total)[:, None]
        tl.store(partials + slots[:, None] * SIZE + channels[None, :], result, present[:, None])
        tl.store(log_sums + slots, peak + tl.log2(total), present)


@triton.jit
def attend_to_own_tokens(
    queries, query_stride, key_pool, value_pool, offsets, offsets_stride, to_value_offsets, lengths,
    cos_sin, cache_scale, scale, partials, log_sums, rows,
    new_keys, key_stride, new_values, value_stride, output, output_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    ROTARY: tl.constexpr, NEOX: tl.constexpr, EARLY: tl.constexpr, KEYS: tl.constexpr, QUERIES: tl.constexpr,
    MOST_TOGETHER: tl.constexpr,
):  # fmt: skip
    """Grid: (parts of the KV heads, rows). Writes a beam's new key and value, and its output.

    One head's queries are too few for the tensor cores, so a program takes several heads' queries and keys
    as one product, and masks the pairs that don't belong together.
    """
    together = KV_HEADS // tl.num_programs(0)
    first_head, row = tl.program_id(0) * together, tl.program_id(1).to(tl.int64)
    rows += row * ROW_FIELDS
    shared, first_partial, partial_count = tl.load(rows), tl.load(rows + 1), tl.load(rows + 2)
    heads, channels = first_head * GROUP + tl.arange(0, QUERIES), tl.arange(0, SIZE)
    present = tl.arange(0, QUERIES) < together * GROUP
    places = output + row * output_stride + heads[:, None] * SIZE + channels[None, :]
    if partial_count > 0:
        table, length = offsets + row * offsets_stride, tl.load(lengths + row)
        unit = _unit(key_pool, cache_scale)
        starts = queries + row * query_stride + heads * SIZE
        query = _rotated(starts, present, cos_sin, length - 1, SIZE, ROTARY, NEOX)

        head_offsets = tl.arange(0, MOST_TOGETHER)
        own, written = first_head + head_offsets, head_offsets < together
        newest = tl.zeros_like(own) + length - 1
        key = _rotated(
            new_keys + row * key_stride + own * SIZE, written, cos_sin, length - 1, SIZE, ROTARY, NEOX
        )
        value = tl.load(new_values + row * value_stride + own[:, None] * SIZE + channels, written[:, None])
        key_block, value_block = _blocks(table, to_value_offsets, length - 1, BLOCK)
        key_cells = _cells(key_pool, key_block, own, newest, KV_HEADS, SIZE, BLOCK)
        value_cells = _cells(value_pool, value_block, own, newest, KV_HEADS, SIZE, BLOCK)
        tl.store(key_cells, key.to(tl.float32) / unit, written[:, None])
        tl.store(value_cells, value.to(tl.float32) / unit, written[:, None])

        tile = KEYS // together
        kv_heads, tokens = first_head + tl.arange(0, KEYS) // tile, tl.arange(0, KEYS) % tile
        paired = (heads // GROUP)[:, None] == kv_heads[None, :]
        paired |= ~present[:, None]  # so that the padding has a softmax too
        peak, total = tl.full((QUERIES,), _NEG_INF, tl.float32), tl.zeros((QUERIES,), tl.float32)
        result = tl.zeros((QUERIES, SIZE), tl.float32)
        # Past the end the cache may hold NaN, so the newest token is read again. Blocks are looked up one
        # turn ahead, which lets Triton prefetch the keys further.
        key_blocks, value_blocks = _blocks(
            table, to_value_offsets, tl.minimum(shared + tokens, length - 1), BLOCK
        )
        tl.debug_barrier()  # for the new key and value
        for start in range(shared, length, tile):
            positions = tl.minimum(start + tokens, length - 1)
            keys = tl.load(_cells(key_pool, key_blocks, kv_heads, positions, KV_HEADS, SIZE, BLOCK))
            values = tl.load(_cells(value_pool, value_blocks, kv_heads, positions, KV_HEADS, SIZE, BLOCK))
            following = tl.minimum(positions + tile, length - 1)
            key_blocks, value_blocks = _blocks(table, to_value_offsets, following, BLOCK)
            visible = paired & (start + tokens < length)[None, :]
            peak, total, result = _attend(query, keys, values, visible, scale * unit, peak, total, result)
        result *= unit

        if EARLY:
            tl.extra.cuda.gdc_wait()  # for the prompts; nothing above reads what that kernel writes
        for index in tl.range(first_partial, first_partial + partial_count, num_stages=3):
            slots = index * (KV_HEADS * GROUP) + heads
            log_sum = tl.load(log_sums + slots, present, other=0)
            partial = tl.load(partials + slots[:, None] * SIZE + channels[None, :], present[:, None], other=0)
            new_peak = tl.maximum(peak, log_sum)
            kept, weight = tl.exp2(peak - new_peak), tl.exp2(log_sum - new_peak)
            result = result * kept[:, None] + partial.to(tl.float32) * weight[:, None]
            peak, total = new_peak, total * kept + weight
        tl.store(places, result / total[:, None], present[:, None])
    else:
        if EARLY:
            tl.extra.cuda.gdc_wait()  # or what follows could overtake the kernels before this one
        # The row may pad a graph, whose later layers must not meet a NaN.
        tl.store(places, tl.zeros((QUERIES, SIZE), tl.float32), present[:, None])


@triton.jit
def _attend(query, keys, values, visible, scale, peak, total, result):
    """One step of the online softmax. query: [queries, size]; keys and values: [keys, size]."""
    scores = tl.where(visible, tl.dot(query, tl.trans(keys.to(query.dtype))), _NEG_INF)
    new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
    weights, kept = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    result = tl.dot(weights.to(query.dtype), values.to(query.dtype), result * kept[:, None])
    return new_peak, total * kept + tl.sum(weights, axis=1), result


@triton.jit
def _blocks(table, to_value_offsets, positions, BLOCK: tl.constexpr):
    columns = positions.to(tl.uint32) // BLOCK  # unsigned, which divides by a shift
    return tl.load(table + columns), tl.load(table + to_value_offsets + columns)


@triton.jit
def _tile_blocks(table, start, end, BLOCK: tl.constexpr, KEYS: tl.constexpr):
    """The block of each of `KEYS` positions from `start` on. Those from `end` on get the last one."""
    tokens = tl.arange(0, KEYS)
    if KEYS > 4 * BLOCK:
        blocks = tl.load(table + tl.minimum(start + tokens, end - 1) // BLOCK)
    else:  # a load for each block is a tenth faster on wide requests
        blocks = tl.zeros_like(tokens) + tl.load(table + start // BLOCK)
        for index in tl.static_range(1, KEYS // BLOCK):
            block = tl.load(table + tl.minimum(start // BLOCK + index, (end - 1) // BLOCK))
            blocks = tl.where(tokens >= index * BLOCK, block, blocks)
    return blocks


@triton.jit
def _cells(pool, blocks, heads, positions, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """The addresses [positions, SIZE] of keys or values."""
    within = (heads * BLOCK + (positions & (BLOCK - 1))) * SIZE
    return (pool + blocks.to(tl.int64) * (KV_HEADS * BLOCK * SIZE) + within)[:, None] + tl.arange(0, SIZE)


@triton.jit
def _unit(pool, cache_scale):
    """What a 1 in the cache stands for."""
    return tl.load(cache_scale) if pool.dtype.element_ty.is_fp8() else 1.0


@triton.jit
def _rotated(
    starts, present, cos_sin, position, SIZE: tl.constexpr, ROTARY: tl.constexpr, NEOX: tl.constexpr
):
    """Loads the heads at `starts`, and rotates their first `ROTARY` channels for one position."""
    channels = tl.arange(0, SIZE)
    heads = tl.load(starts[:, None] + channels[None, :], present[:, None], other=0)
    if ROTARY > 0:
        HALF: tl.constexpr = ROTARY // 2
        if NEOX:
            pairs, leads = channels % HALF, channels < HALF
            partners = tl.load(
                starts[:, None] + ((channels + HALF) % ROTARY)[None, :], present[:, None], other=0
            )
        else:
            pairs, leads = channels // 2, channels % 2 == 0
            evens, odds = tl.split(tl.reshape(heads, (starts.shape[0], SIZE // 2, 2)))
            partners = tl.reshape(tl.join(odds, evens), heads.shape)
        angles = cos_sin + position * ROTARY + 2 * pairs
        cos, sin = (
            tl.load(angles, channels < ROTARY, other=1),
            tl.load(angles + 1, channels < ROTARY, other=0),
        )
        sin = tl.where(leads, -sin, sin)
        heads = (heads.to(tl.float32) * cos[None, :] + partners.to(tl.float32) * sin[None, :]).to(heads.dtype)
    return heads
