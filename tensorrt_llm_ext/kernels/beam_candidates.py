# mypy: allow-untyped-defs, allow-incomplete-defs
"""From the scan's records to a request's best candidates.

The best k candidates lie in the k tiles with the highest maxima, and those in the k best chunks. So the
search descends three levels (chunks, tiles, logits) and reads only k tiles of the logits again. At each
level it lists the children of the level above, and ranks them.

Node `n` has the children `n * FAN` to `n * FAN + FAN - 1`, and a beam's nodes are numbered in a row, so ties
fall to the lower beam and then the lower token at every level.

One program does all this for a narrow request, in `descend`. A wide one takes a launch for each part.
"""

import triton
import triton.language as tl

from ..beams import state
from .beam_scan import CHUNK, FAN, NEG_INF, record_parts
from .sort_keys import (
    LOWEST_KEY,
    append,
    block_offsets,
    key_id,
    key_value,
    make_key,
    narrow,
    rank,
    rank_share,
    scatter,
)

LEVELS = tl.constexpr(3)
#: Columns of a wide request's `sizes`: each level's list, its pool's, and each level's shortlist.
SIZES = tl.constexpr(8)
POOL_SIZE = tl.constexpr(3)
_SHORTLISTS = tl.constexpr(4)
#: A sample is cut to the highest key of each group before it is ranked.
_SAMPLE_GROUPS, _SAMPLE_DEPTH = tl.constexpr(64), tl.constexpr(8)
_FAN_BITS = tl.constexpr(FAN.value.bit_length() - 1)

_INTEGERS = tl.constexpr(state.INTEGERS)
_CANDIDATES_PER_BEAM = tl.constexpr(state.CANDIDATES_PER_BEAM)
_NORMALIZE = tl.constexpr(state.NORMALIZE)
_FLOATS = tl.constexpr(state.FLOATS)
_DIVERSITY_RATE = tl.constexpr(state.DIVERSITY_RATE)
_INVERSE_TEMPERATURE = tl.constexpr(state.INVERSE_TEMPERATURE)


@triton.jit
def descend(
    logits, row_stride, vocab, records, record_size, width, scale, diversity,
    keys, best, count, THREADS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Writes the keys of the best `count` candidates above -inf to `best`. Returns how many there are."""
    size = 0
    for level in range(LEVELS):
        parent_count, bound = _parents(level, vocab, width, best, size, count)
        size = 0
        for start in range(0, parent_count, THREADS * DEPTH // FAN):
            new, wanted = _children(
                logits, row_stride, vocab, records, record_size, scale, diversity,
                level, best, parent_count, bound, start * FAN + block_offsets(THREADS, DEPTH),
            )  # fmt: skip
            size = append(keys, size, new, wanted)
        tl.debug_barrier()
        size = narrow(keys, size, count, THREADS, DEPTH)
        rank(keys, size, best, count, THREADS)
    return tl.minimum(size, count)


@triton.jit
def prepare_beams(
    vocab, layout, scores, integers, max_width, records, record_size, width, sizes,
    ROWS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of `ROWS` beams, batch). Writes their terms, and empties the request's lists."""
    request = tl.program_id(1)
    slot = tl.load(layout + request)
    normalize = tl.load(integers + slot * _INTEGERS + _NORMALIZE) != 0
    records += (request * width).to(tl.int64) * record_size
    wait_for_previous(EARLY)
    beams = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    write_terms(
        records, record_size, tl.cdiv(vocab, CHUNK), scores + slot * max_width, beams, width, normalize
    )
    if tl.program_id(0) == 0:
        tl.store(sizes + request * SIZES + tl.arange(0, SIZES), 0)


@triton.jit
def list_children(
    level, logits, row_stride, vocab, floats, records, record_size,
    layout, integers, width, keys, ranked_size, list_size, sizes,
    THREADS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of parents, batch). The list's order varies from run to run, and its ranking doesn't.

    The list can be `FAN` times longer than needed. So its best keys also go on a shortlist, whose bound
    every program estimates from the same sample, aiming at twice the candidates.
    """
    request, batch = tl.program_id(1), tl.num_programs(1)
    floats += tl.load(layout + request) * _FLOATS
    scale, diversity = tl.load(floats + _INVERSE_TEMPERATURE), tl.load(floats + _DIVERSITY_RATE)
    logits += tl.load(layout + batch + request).to(tl.int64) * row_stride
    records += (request * width).to(tl.int64) * record_size
    count = candidate_count(layout, integers, request, batch)
    best, keys, shortlist = key_lists(keys, request, ranked_size, list_size)
    sizes += request * SIZES + level
    wait_for_previous(EARLY)
    parent_count, bound = _parents(level, vocab, width, best, tl.load(sizes - 1, level > 0, other=0), count)
    start = tl.program_id(0) * (THREADS * DEPTH // FAN)
    if start < parent_count:
        new, wanted = _children(
            logits, row_stride, vocab, records, record_size, scale, diversity,
            level, best, parent_count, bound, start * FAN + block_offsets(THREADS, DEPTH),
        )  # fmt: skip
        offsets = block_offsets(_SAMPLE_GROUPS, _SAMPLE_DEPTH)
        sampled = offsets * parent_count // offsets.numel * FAN + scatter(offsets, FAN)
        sample, usable = _children(
            logits, row_stride, vocab, records, record_size, scale, diversity,
            level, best, parent_count, bound, sampled,
        )  # fmt: skip
        tops = tl.max(tl.where(usable, sample, LOWEST_KEY), axis=1)
        ranks = tl.sum((tops[None, :] > tops[:, None]).to(tl.int32), axis=1)
        enough = ranks >= 2 * count * offsets.numel // (parent_count * FAN)
        promising = wanted & (new >= tl.max(tl.where(enough, tops, LOWEST_KEY), axis=0))
        size = tl.atomic_add(sizes, tl.sum(wanted.to(tl.int32)), sem="relaxed")
        short_size = tl.atomic_add(sizes + _SHORTLISTS, tl.sum(promising.to(tl.int32)), sem="relaxed")
        append(keys, size, new, wanted)
        append(shortlist, short_size, new, promising)


@triton.jit
def rank_children(
    level, layout, integers, width, keys, ranked_size, list_size, sizes,
    THREADS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Grid: (shares, batch)."""
    request = tl.program_id(1)
    count = candidate_count(layout, integers, request, tl.num_programs(1))
    best, keys, shortlist = key_lists(keys, request, ranked_size, list_size)
    sizes += request * SIZES + level
    wait_for_previous(EARLY)
    size, short_size = tl.load(sizes), tl.load(sizes + _SHORTLISTS)
    if short_size >= count:  # so a bad estimate costs only time
        keys, shortlist, size = shortlist, keys, short_size
    rank_share(keys, size, shortlist, best, count, THREADS, DEPTH)


@triton.jit
def wait_for_previous(EARLY: tl.constexpr):
    """Until this, a kernel that starts early may read nothing that the step's earlier kernels write."""
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def candidate_count(layout, integers, request, batch):
    per_beam = tl.load(integers + tl.load(layout + request) * _INTEGERS + _CANDIDATES_PER_BEAM)
    return tl.load(layout + 2 * batch + request) * per_beam


@triton.jit
def key_lists(keys, request, ranked_size, list_size):
    """A request's ranked keys, its list, and room for a second list."""
    best = keys + request.to(tl.int64) * (ranked_size + 2 * list_size)
    return best, best + ranked_size, best + ranked_size + list_size


@triton.jit
def beam_and_token(keys, chunks):
    ids, token_bits = key_id(keys), _group_bits(chunks) + LEVELS * _FAN_BITS
    return ids >> token_bits, ids & ((1 << token_bits) - 1)


@triton.jit
def write_terms(records, record_size, chunks, scores, beams, width, normalize):
    """Stores the beams' (peak, log_sum, beam_score, fault), and returns `fault`: 1 for NaN or +inf.

    A candidate scores `logit - peak - log_sum + beam_score`, rounded in that order as in the torch step.
    `beam_score` is -inf for a beam that offers no candidate.
    """
    beam_score = tl.load(scores + beams, beams < width, other=NEG_INF)
    chunk_maxima, chunk_sums, terms = record_parts(records + beams * record_size, chunks)
    peak, total = tl.full(beams.shape, NEG_INF, tl.float32), tl.zeros(beams.shape, tl.float32)
    for first in range(0, chunks, FAN):
        places = first + tl.arange(0, FAN)[None, :]
        scanned = (beam_score > NEG_INF)[:, None] & (places < chunks)
        maxima = tl.load(chunk_maxima[:, None] + places, scanned, other=NEG_INF)
        sums = tl.load(chunk_sums[:, None] + places, scanned, other=0)
        new_peak = tl.maximum(peak, tl.max(maxima, axis=1))
        shift = tl.where(new_peak > NEG_INF, new_peak, 0.0)
        total = total * tl.exp(peak - shift) + tl.sum(sums * tl.exp(maxima - shift[:, None]), axis=1)
        peak = new_peak
    usable, faults = total > 0, (total != total).to(tl.float32)
    tl.store(terms, tl.where(usable & normalize, peak, 0.0), beams < width)
    tl.store(terms + 1, tl.log(tl.where(usable & normalize, total, 1.0)), beams < width)
    tl.store(terms + 2, tl.where(usable, beam_score, NEG_INF), beams < width)
    tl.store(terms + 3, faults, beams < width)
    return faults


@triton.jit
def read_terms(records, record, chunks, wanted):
    _, _, offset = record_parts(record, chunks)
    terms = records + offset
    peak, log_sum = tl.load(terms, wanted, other=0), tl.load(terms + 1, wanted, other=0)
    return peak, log_sum, tl.load(terms + 2, wanted, other=NEG_INF)


@triton.jit
def read_faults(records, record, chunks, wanted):
    _, _, offset = record_parts(record, chunks)
    return tl.load(records + offset + 3, wanted, other=0)


@triton.jit
def _parents(level, vocab, width, best, size, count):
    """How many parents a level has, and the least key worth listing. `size` is that of the list above."""
    groups = width << _group_bits(tl.cdiv(vocab, CHUNK))
    # Each of `count` parents has a child that reaches the last one's value.
    last = tl.load(best + count - 1, size >= count, other=0)
    bound = tl.where(size >= count, make_key(key_value(last), key_id(last) * FAN + FAN - 1), LOWEST_KEY)
    return tl.where(level == 0, groups, tl.minimum(size, count)), bound


@triton.jit
def _children(
    logits, row_stride, vocab, records, record_size, scale, diversity,
    level, best, parent_count, bound, indices,
):  # fmt: skip
    """The keys of a level's children, counted from its best parent's first, and which are worth listing."""
    chunks = tl.cdiv(vocab, CHUNK)
    # log2 of the parents per beam; at the top they are groups of chunks
    parent_bits = _group_bits(chunks) + level * _FAN_BITS
    places, lanes = indices >> _FAN_BITS, indices & (FAN - 1)
    present = places < parent_count
    parents = tl.where(level > 0, key_id(tl.load(best + places, present & (level > 0))), places)
    beams = parents >> parent_bits
    children = (parents - (beams << parent_bits)) * FAN + lanes  # within the beam
    record = beams * record_size
    peak, log_sum, beam_score = read_terms(records, record, chunks, present)
    if level == 2:
        inside = present & (children < vocab)
        values = tl.load(logits + beams.to(tl.int64) * row_stride + children, inside)
        maxima = values.to(tl.float32) * scale
    else:
        inside = (beam_score > NEG_INF) & ((level == 1) | (children < chunks))
        chunk_maxima, _, _ = record_parts(record, chunks)
        maxima = tl.load(records + (tl.where(level == 0, chunk_maxima, record) + children), inside)
    # The diversity term changes the candidates' order, not their scores.
    ranking = maxima - peak - log_sum + beam_score + diversity * beams.to(tl.float32)
    new = make_key(ranking, parents * FAN + lanes)
    return new, inside & (ranking > NEG_INF) & (new >= bound)


@triton.jit
def _group_bits(chunks):
    """log2 of the groups of `FAN` chunks that a row takes, rounded up. A row has at most four."""
    return (chunks > FAN).to(tl.int32) + (chunks > 2 * FAN).to(tl.int32)
