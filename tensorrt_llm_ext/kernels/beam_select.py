# mypy: allow-untyped-defs, allow-incomplete-defs
"""From the scan's records to the next beams: one program per request.

The best k candidates lie in the k tiles with the highest maxima, and those in the k best chunks. So the
search descends three levels (chunks, tiles, logits) and reads only k tiles of the logits again.
"""

import triton
import triton.language as tl

from ..beams import news, state
from ..beams.options import EarlyStopping
from .beam_scan import CHUNK, FAN, NEG_INF, record_parts
from .sort_keys import LOWEST_KEY, append, block_offsets, key_id, key_value, make_key, narrow, rank

# Triton reads only globals that are marked as constants.
_INTEGERS = tl.constexpr(state.INTEGERS)
_STEP = tl.constexpr(state.STEP)
_PROMPT_LEN = tl.constexpr(state.PROMPT_LEN)
_MAX_NEW_TOKENS = tl.constexpr(state.MAX_NEW_TOKENS)
_EARLY_STOPPING = tl.constexpr(state.EARLY_STOPPING)
_CANDIDATES_PER_BEAM = tl.constexpr(state.CANDIDATES_PER_BEAM)
_NORMALIZE = tl.constexpr(state.NORMALIZE)
_WIDTH = tl.constexpr(state.WIDTH)
_FLOATS = tl.constexpr(state.FLOATS)
_LENGTH_PENALTY = tl.constexpr(state.LENGTH_PENALTY)
_DIVERSITY_RATE = tl.constexpr(state.DIVERSITY_RATE)
_INVERSE_TEMPERATURE = tl.constexpr(state.INVERSE_TEMPERATURE)
_FIELDS = tl.constexpr(news.FIELDS)
_TOKEN = tl.constexpr(news.TOKEN)
_SOURCE = tl.constexpr(news.SOURCE)
_SCORE = tl.constexpr(news.SCORE)
_END_KIND = tl.constexpr(news.END_KIND)
_END_TOKEN = tl.constexpr(news.END_TOKEN)
_END_SOURCE = tl.constexpr(news.END_SOURCE)
_END_SCORE = tl.constexpr(news.END_SCORE)
_PROGRESS = tl.constexpr(news.PROGRESS)
_BY_TOKEN = tl.constexpr(news.Ending.TOKEN.value)
_BY_STRING = tl.constexpr(news.Ending.STRING.value)
_BY_LENGTH = tl.constexpr(news.Ending.LENGTH.value)
_SOME_ENDED = tl.constexpr(news.Progress.SOME_ENDED.value)
_DONE = tl.constexpr(news.Progress.DONE.value)
_NOT_A_NUMBER = tl.constexpr(news.Progress.NOT_A_NUMBER.value)
_WHEN_POOL_IS_FULL = tl.constexpr(EarlyStopping.WHEN_POOL_IS_FULL.value)
_NEVER = tl.constexpr(EarlyStopping.NEVER.value)

#: Candidates or beams that are handled at a time once the best are known.
_LANES = tl.constexpr(128)
_FAN_BITS = tl.constexpr(FAN.value.bit_length() - 1)


@triton.jit
def select_beams(
    logits, row_stride, vocab, layout, scores, floats, max_width, records, record_size,
    width, integers, tokens, pool, ending_ids, ending_capacity, has_masks, masks, mask_of_beam,
    keys, keys_per_request, sources, blocks,
    THREADS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Grid: (batch,). Writes the news to `blocks`, and updates all of the state but the table."""
    request, batch = tl.program_id(0), tl.num_programs(0)
    slot, live_width = tl.load(layout + request), tl.load(layout + 2 * batch + request)
    logits += tl.load(layout + batch + request).to(tl.int64) * row_stride
    integers += slot * _INTEGERS
    floats += slot * _FLOATS
    scores += slot * max_width
    tokens += slot * max_width
    pool += slot * max_width
    ending_ids += slot.to(tl.int64) * ending_capacity
    records += (request * width).to(tl.int64) * record_size
    mask_of_beam += request * width
    sources += request * width
    blocks += request * _FIELDS * width
    length, max_length = tl.load(integers + _STEP) + 1, tl.load(integers + _MAX_NEW_TOKENS)
    count = live_width * tl.load(integers + _CANDIDATES_PER_BEAM)
    mode, penalty = tl.load(integers + _EARLY_STOPPING), tl.load(floats + _LENGTH_PENALTY)
    scale, diversity = tl.load(floats + _INVERSE_TEMPERATURE), tl.load(floats + _DIVERSITY_RATE)
    last_pooled = tl.load(integers + _WIDTH) - 1
    worst_pooled = tl.load(pool + last_pooled)
    best = keys + request.to(tl.int64) * keys_per_request  # the ranked keys, and after them the work list
    keys = best + tl.maximum(count, width)
    chunks = tl.cdiv(vocab, CHUNK)
    divisor = _power(length, penalty)
    normalize = tl.load(integers + _NORMALIZE) != 0
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()  # for the scan; nothing above reads what it writes

    # 1. Find what turns each beam's logits into scores.
    not_a_number = _write_terms(records, record_size, chunks, scores, width, normalize, THREADS // 8)

    # 2. Keep the best candidates.
    found = _descend(
        logits, row_stride, vocab, records, record_size, tl.where(not_a_number, 0, width),
        scale, diversity, keys, best, count, THREADS, DEPTH,
    )  # fmt: skip

    # 3. The best that don't end go on; those that end count only if they rank among the live width.
    token_bits = _group_bits(chunks) + 3 * _FAN_BITS
    alive, ended, best_live = 0, 0, tl.full((), NEG_INF, tl.float32)
    for start in range(0, tl.maximum(found, width), _LANES):
        ranks = start + tl.arange(0, _LANES)
        valid = ranks < found
        ids = key_id(tl.load(best + ranks, valid, other=0))
        source, token = ids >> token_bits, ids & ((1 << token_bits) - 1)
        logit = tl.load(logits + source.to(tl.int64) * row_stride + token, valid, other=0)
        peak, log_sum, beam_score = _read_terms(records, source * record_size, chunks, valid)
        score = logit.to(tl.float32) * scale - peak - log_sum + beam_score

        mask = tl.load(mask_of_beam + source, valid & (has_masks != 0), other=-1)
        by_string = tl.load(masks + mask.to(tl.int64) * vocab + token, mask >= 0, other=0) != 0
        kind = tl.where(by_string, _BY_STRING, tl.where(length >= max_length, _BY_LENGTH, 0))
        kind = tl.where(_is_among(token, ending_ids, ending_capacity), _BY_TOKEN, kind)

        goes_on = valid & (kind == 0)
        beams = alive + tl.cumsum(goes_on.to(tl.int32), axis=0) - 1
        goes_on &= beams < live_width
        _write_beams(tokens, sources, scores, blocks, width, beams, token, source, score, goes_on)
        alive += tl.sum(goes_on.to(tl.int32), axis=0)
        best_live = tl.maximum(best_live, tl.max(tl.where(goes_on, score, NEG_INF), axis=0))

        ends, reported = valid & (kind != 0) & (ranks < live_width), ranks < width
        tl.store(blocks + width * _END_KIND + ranks, tl.where(ends, kind, 0), reported)
        tl.store(blocks + width * _END_TOKEN + ranks, tl.where(ends, token, 0), reported)
        tl.store(blocks + width * _END_SOURCE + ranks, tl.where(ends, source, 0), reported)
        tl.store(blocks + width * _END_SCORE + ranks, tl.where(ends, _bits(score), 0), reported)
        ended += tl.sum(ends.to(tl.int32), axis=0)
        penalised = tl.where(ends, tl.div_rn(score, divisor), NEG_INF)
        tl.store(keys + ranks, make_key(tl.load(pool + ranks, reported, other=0), ranks), reported)
        tl.store(keys + width + ranks, make_key(penalised, width + ranks), reported)
    tl.debug_barrier()

    # 4. Update the pool, and see whether a live beam could still enter it.
    if ended > 0:
        rank(keys, 2 * width, best, width, THREADS)
        worst_pooled = key_value(tl.load(best + last_pooled))
    if (mode == _NEVER) & (penalty > 0):
        divisor = _power(max_length, penalty)
    can_improve = tl.div_rn(best_live, divisor) > worst_pooled
    is_full = (mode == _WHEN_POOL_IS_FULL) & (worst_pooled > NEG_INF)
    progress = tl.where(can_improve, tl.where(is_full, _DONE, 0), _DONE)
    progress |= tl.where(ended > 0, _SOME_ENDED, 0) | tl.where(not_a_number, _NOT_A_NUMBER, 0)

    zeros, dead = tl.zeros((_LANES,), tl.int32), tl.full((_LANES,), NEG_INF, tl.float32)
    for start in range(0, width, _LANES):
        places = start + tl.arange(0, _LANES)
        inside = places < width
        _write_beams(
            tokens, sources, scores, blocks, width, places, zeros, zeros, dead, inside & (places >= alive)
        )
        tl.store(blocks + width * _PROGRESS + places, progress, inside)
        changed = inside & (ended > 0)
        tl.store(pool + places, key_value(tl.load(best + places, changed, other=0)), changed)
    tl.store(integers + _STEP, length)


@triton.jit
def _write_terms(records, record_size, chunks, scores, width, normalize, ROWS: tl.constexpr):
    """Stores each beam's (peak, log_sum, beam_score). Returns whether a live row holds NaN or +inf.

    A candidate scores `logit - peak - log_sum + beam_score`, rounded in that order as in the torch step.
    `beam_score` is -inf for a beam that offers no candidate.
    """
    faults = tl.zeros((ROWS,), tl.int32)
    for start in range(0, width, ROWS):
        beams = start + tl.arange(0, ROWS)
        beam_score = tl.load(scores + beams, beams < width, other=NEG_INF)
        chunk_maxima, chunk_sums, terms = record_parts(records + beams * record_size, chunks)
        peak, total = tl.full((ROWS,), NEG_INF, tl.float32), tl.zeros((ROWS,), tl.float32)
        for first in range(0, chunks, FAN):
            places = first + tl.arange(0, FAN)[None, :]
            scanned = (beam_score > NEG_INF)[:, None] & (places < chunks)
            maxima = tl.load(chunk_maxima[:, None] + places, scanned, other=NEG_INF)
            sums = tl.load(chunk_sums[:, None] + places, scanned, other=0)
            new_peak = tl.maximum(peak, tl.max(maxima, axis=1))
            shift = tl.where(new_peak > NEG_INF, new_peak, 0.0)
            total = total * tl.exp(peak - shift) + tl.sum(sums * tl.exp(maxima - shift[:, None]), axis=1)
            peak = new_peak
        faults |= (total != total).to(tl.int32)
        usable = total > 0
        tl.store(terms, tl.where(usable & normalize, peak, 0.0), beams < width)
        tl.store(terms + 1, tl.log(tl.where(usable & normalize, total, 1.0)), beams < width)
        tl.store(terms + 2, tl.where(usable, beam_score, NEG_INF), beams < width)
    tl.debug_barrier()
    return tl.max(faults, axis=0) > 0


@triton.jit
def _read_terms(records, record, chunks, wanted):
    _, _, offset = record_parts(record, chunks)
    terms = records + offset
    peak, log_sum = tl.load(terms, wanted, other=0), tl.load(terms + 1, wanted, other=0)
    return peak, log_sum, tl.load(terms + 2, wanted, other=NEG_INF)


@triton.jit
def _descend(
    logits, row_stride, vocab, records, record_size, width, scale, diversity,
    keys, best, count, THREADS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Writes the keys of the best `count` candidates above -inf to `best`. Returns how many there are.

    Node `n` has the children `n * FAN` to `n * FAN + FAN - 1`, and a beam's nodes are numbered in a row,
    so ties fall to the lower beam and then the lower token at every level.
    """
    chunks = tl.cdiv(vocab, CHUNK)
    parent_bits = _group_bits(chunks)  # log2 of the parents per beam; at the top they are groups of chunks
    parent_count = width << parent_bits
    bound = tl.full((), LOWEST_KEY, tl.int64)
    offsets = block_offsets(THREADS, DEPTH)
    lanes = offsets & (FAN - 1)
    for level in range(3):
        size = 0
        for start in range(0, parent_count, THREADS * DEPTH // FAN):
            places = start + (offsets >> _FAN_BITS)
            present = places < parent_count
            parents = tl.where(level > 0, key_id(tl.load(best + places, present & (level > 0))), places)
            beams = parents >> parent_bits
            children = (parents - (beams << parent_bits)) * FAN + lanes  # within the beam
            record = beams * record_size
            peak, log_sum, beam_score = _read_terms(records, record, chunks, present)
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
            size = append(keys, size, new, inside & (ranking > NEG_INF) & (new >= bound))
        tl.debug_barrier()
        size = narrow(keys, size, count, THREADS, DEPTH)
        rank(keys, size, best, count, THREADS)
        parent_count = tl.minimum(size, count)
        parent_bits += _FAN_BITS
        if (size >= count) & (level < 2):
            # Each of the `count` parents has a child that reaches this.
            last = tl.load(best + count - 1)
            bound = make_key(key_value(last), key_id(last) * FAN + FAN - 1)
        else:
            bound = tl.full((), LOWEST_KEY, tl.int64)
    return parent_count


@triton.jit
def _group_bits(chunks):
    """log2 of the groups of `FAN` chunks that a row takes, rounded up. A row has at most four."""
    return (chunks > FAN).to(tl.int32) + (chunks > 2 * FAN).to(tl.int32)


@triton.jit
def _is_among(token, ids, size):
    matches = tl.zeros(token.shape, tl.int32)
    for start in range(0, size, 4):
        places = start + tl.arange(0, 4)
        block = tl.load(ids + places, places < size, other=-1)
        matches += tl.sum((token[:, None] == block[None, :]).to(tl.int32), axis=1)
    return matches > 0


@triton.jit
def _write_beams(tokens, sources, scores, blocks, width, beams, token, source, score, wanted):
    tl.store(tokens + beams, token, wanted)
    tl.store(sources + beams, source, wanted)
    tl.store(scores + beams, score, wanted)
    tl.store(blocks + width * _TOKEN + beams, token, wanted)
    tl.store(blocks + width * _SOURCE + beams, source, wanted)
    tl.store(blocks + width * _SCORE + beams, _bits(score), wanted)


@triton.jit
def _bits(values):
    return values.to(tl.int32, bitcast=True)


@triton.jit
def _power(length, exponent):
    """In float64, so that the float32 result is exact wherever it can be."""
    return tl.exp(tl.log(length.to(tl.float64)) * exponent.to(tl.float64)).to(tl.float32)


@triton.jit
def advance_table(
    layout, integers, sources, width, table, max_width, max_len,
    BEAMS: tl.constexpr, POSITIONS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """`BeamState.advance_table`, for a step that has already been counted.

    Grid: (blocks of generated positions, batch). A program holds all beams, so it can work in place.
    """
    request = tl.program_id(1)
    slot = tl.load(layout + request)
    if EARLY:
        tl.extra.cuda.gdc_wait()  # for the selection
    newest = tl.load(integers + slot * _INTEGERS + _STEP) - 1
    offsets = tl.program_id(0) * POSITIONS + tl.arange(0, POSITIONS)[None, :]
    positions = tl.load(integers + slot * _INTEGERS + _PROMPT_LEN) + offsets
    beams = tl.arange(0, BEAMS)[:, None]
    source = tl.load(sources + request * width + beams, beams < width, other=0)
    table += slot.to(tl.int64) * max_width * max_len

    inside = (beams < width) & (positions < max_len)
    inherits = inside & (offsets < newest) & (source != beams)
    inherited = tl.load(table + source * max_len + positions, inherits, other=0)
    tl.debug_barrier()
    changes = inherits | (inside & (offsets == newest))
    tl.store(table + beams * max_len + positions, tl.where(inherits, inherited, beams), changes)
