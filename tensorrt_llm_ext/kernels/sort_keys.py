# mypy: allow-untyped-defs, allow-incomplete-defs
"""Lists of sort keys in global memory, and how to filter and rank them.

A key is an int64 that holds a float32 and an id. Keys order by value, and among equal values the lower id
is the higher key, so no two are equal. Every size is a run-time value: nothing here is compiled per shape.
"""

import triton
import triton.language as tl

LOWEST_KEY = tl.constexpr(-(2**63))
_HIGHEST_KEY = tl.constexpr(2**63 - 1)
_ID_MASK = tl.constexpr(2**31 - 1)
_PIVOTS = tl.constexpr(16)
_NARROWING_ROUNDS = tl.constexpr(8)
#: The most programs that `rank_share` can give a list to.
MOST_SHARES = tl.constexpr(512)
_LEAST_SHARE = tl.constexpr(32)


@triton.jit
def make_key(values, ids):
    ordered = _flip_negatives(values.to(tl.int32, bitcast=True))
    return (ordered.to(tl.int64) << 32) | (ids ^ _ID_MASK).to(tl.int64)


@triton.jit
def key_value(keys):
    return _flip_negatives((keys >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def key_id(keys):
    return (keys & _ID_MASK).to(tl.int32) ^ _ID_MASK


@triton.jit
def _flip_negatives(bits):
    """Maps float32 bits to integers of the same order, and back."""
    return bits ^ ((bits >> 31) & _ID_MASK)


@triton.jit
def block_offsets(THREADS: tl.constexpr, DEPTH: tl.constexpr):
    """[THREADS, DEPTH]: Triton gives each row to one thread, and neighbouring threads load neighbours."""
    return tl.arange(0, THREADS)[:, None] + tl.arange(0, DEPTH)[None, :] * THREADS


@triton.jit
def scatter(indices, size):
    """Places below `size`, in golden-ratio steps: even ones would fall in step with a list's rows."""
    return ((((indices * 40503) & 0xFFFF).to(tl.int64) * size) >> 16).to(tl.int32)


@triton.jit
def append(keys, size, new, wanted):
    """Adds the `wanted` ones of `new` [THREADS, DEPTH] to a list of `size` keys. Returns its new size."""
    ones = wanted.to(tl.int32)
    per_thread = tl.sum(ones, axis=1)
    places = (size + tl.cumsum(per_thread, axis=0) - per_thread)[:, None] + tl.cumsum(ones, axis=1) - 1
    tl.store(keys + places, new, wanted)
    return size + tl.sum(per_thread, axis=0)


@triton.jit
def narrow(keys, size, count, THREADS: tl.constexpr, DEPTH: tl.constexpr):
    """Drops most keys that are not among the best `count`, since ranking is quadratic. Returns the size."""
    rounds = 0
    while (size > count + count // 4 + 64) & (rounds < _NARROWING_ROUNDS):
        pivots = tl.load(keys + scatter(rounds * _PIVOTS + tl.arange(0, _PIVOTS) + 1, size))
        enough = _count_above(keys, size, pivots, THREADS) >= count - 1
        bound = tl.max(tl.where(enough, pivots, LOWEST_KEY), axis=0)
        kept = 0
        for start in range(0, size, THREADS * DEPTH):
            places = start + block_offsets(THREADS, DEPTH)
            block = tl.load(keys + places, places < size, other=LOWEST_KEY)
            tl.debug_barrier()
            kept = append(keys, kept, block, (places < size) & (block >= bound))
        tl.debug_barrier()
        size = kept
        rounds += 1
    return size


@triton.jit
def rank(keys, size, best, count, THREADS: tl.constexpr):
    """Writes the highest `count` keys to `best`, highest first. A float32 `best` gets their values."""
    for start in range(0, size, 64):
        places = start + tl.arange(0, 64)
        block = tl.load(keys + places, places < size, other=LOWEST_KEY)
        ranks = _count_above(keys, size, block, THREADS // 8)
        ranked = key_value(block) if best.dtype.element_ty == tl.float32 else block
        tl.store(best + ranks, ranked, (places < size) & (ranks < count))
    tl.debug_barrier()


@triton.jit
def rank_share(keys, size, spare, best, count, THREADS: tl.constexpr, DEPTH: tl.constexpr):
    """`rank` as a sample sort, by all programs along the grid's first axis. `spare` has room for the list.

    Each takes the keys from its own sample up to the next higher sample. It counts the keys above those,
    and so knows their places without hearing from the other programs.
    """
    share, shares = tl.program_id(0), tl.minimum(tl.num_programs(0), tl.cdiv(size, _LEAST_SHARE))
    if share < shares:
        owners = tl.arange(0, MOST_SHARES)
        stride = size // shares
        sampled = owners * stride + scatter(owners, stride)
        samples = tl.load(keys + sampled, (owners > 0) & (owners < shares), other=LOWEST_KEY)
        low = tl.max(tl.where(owners == share, samples, LOWEST_KEY), axis=0)
        high = tl.min(tl.where(samples > low, samples, _HIGHEST_KEY), axis=0)

        offsets = tl.arange(0, THREADS * DEPTH)
        found = tl.zeros(offsets.shape, tl.int32)
        above, start = 0, 0
        while (start < size) & (above < count):
            block = tl.load(keys + start + offsets, start + offsets < size, other=LOWEST_KEY)
            found += ((block > low) & (block <= high)).to(tl.int32)
            above += tl.sum((block > high).to(tl.int32), axis=0)
            start += THREADS * DEPTH
        if above < count:
            spare += above
            places = tl.cumsum(found, axis=0) - found
            for first in range(0, size, THREADS * DEPTH):
                block = tl.load(keys + first + offsets, first + offsets < size, other=LOWEST_KEY)
                wanted = (block > low) & (block <= high)
                tl.store(spare + places, block, wanted)
                places += wanted.to(tl.int32)
            tl.debug_barrier()
            rank(spare, tl.sum(found, axis=0), best + above, count - above, THREADS)


@triton.jit
def _count_above(keys, size, pivots, STRIDE: tl.constexpr):
    """How many of the list's keys are above each pivot."""
    counts = tl.zeros((STRIDE, pivots.shape[0]), tl.int32)
    for start in range(0, size, STRIDE):
        places = start + tl.arange(0, STRIDE)
        others = tl.load(keys + places, places < size, other=LOWEST_KEY)
        counts += (others[:, None] > pivots[None, :]).to(tl.int32)
    return tl.sum(counts, axis=0)
