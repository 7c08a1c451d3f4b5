# mypy: allow-untyped-defs, allow-incomplete-defs
"""From a request's best candidates to its next beams, its pool and its table."""

import triton
import triton.language as tl

from ..beams import news, state
from ..beams.options import EarlyStopping
from .beam_candidates import (
    LEVELS,
    POOL_SIZE,
    SIZES,
    beam_and_token,
    candidate_count,
    descend,
    key_lists,
    read_faults,
    read_terms,
    wait_for_previous,
    write_terms,
)
from .beam_scan import CHUNK, NEG_INF
from .sort_keys import key_value, make_key, rank, rank_share

# Triton reads only globals that are marked as constants.
_INTEGERS = tl.constexpr(state.INTEGERS)
_STEP = tl.constexpr(state.STEP)
_PROMPT_LEN = tl.constexpr(state.PROMPT_LEN)
_MAX_NEW_TOKENS = tl.constexpr(state.MAX_NEW_TOKENS)
_EARLY_STOPPING = tl.constexpr(state.EARLY_STOPPING)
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


@triton.jit
def select_beams(
    logits, row_stride, vocab, layout, scores, floats, max_width, records, record_size,
    width, integers, tokens, pool, ending_ids, ending_capacity, has_masks, masks, mask_of_beam,
    keys, ranked_size, list_size, sizes, sources, blocks,
    WIDE: tl.constexpr, LANES: tl.constexpr, THREADS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Grid: (batch,). Writes the news to `blocks`, and updates all of the state but the table.

    With `WIDE` other kernels have ranked the candidates, and `rank_pool` follows. It handles `LANES`
    candidates or beams at a time.
    """
    request, batch = tl.program_id(0), tl.num_programs(0)
    slot, live_width = tl.load(layout + request), tl.load(layout + 2 * batch + request)
    logits += tl.load(layout + batch + request).to(tl.int64) * row_stride
    count = candidate_count(layout, integers, request, batch)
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
    mode, penalty = tl.load(integers + _EARLY_STOPPING), tl.load(floats + _LENGTH_PENALTY)
    scale, diversity = tl.load(floats + _INVERSE_TEMPERATURE), tl.load(floats + _DIVERSITY_RATE)
    own_width = tl.load(integers + _WIDTH)
    best, keys, _ = key_lists(keys, request, ranked_size, list_size)
    chunks = tl.cdiv(vocab, CHUNK)
    divisor = _power(length, penalty)
    normalize = tl.load(integers + _NORMALIZE) != 0
    wait_for_previous(EARLY)

    # 1. Find what turns each beam's logits into scores.
    ROWS: tl.constexpr = LANES if WIDE else THREADS // 8
    faults = tl.zeros((ROWS,), tl.float32)
    for start in range(0, width, ROWS):
        rows = start + tl.arange(0, ROWS)
        if WIDE:
            faults += read_faults(records, rows * record_size, chunks, rows < width)
        else:
            faults += write_terms(records, record_size, chunks, scores, rows, width, normalize)
    tl.debug_barrier()
    not_a_number = tl.max(faults, axis=0) > 0

    # 2. Keep the best candidates.
    if WIDE:
        found = tl.where(not_a_number, 0, tl.minimum(tl.load(sizes + request * SIZES + LEVELS - 1), count))
    else:
        found = descend(
            logits, row_stride, vocab, records, record_size, tl.where(not_a_number, 0, width),
            scale, diversity, keys, best, count, THREADS, DEPTH,
        )  # fmt: skip

    # 3. The best that don't end go on; those that end count only if they rank among the live width.
    alive, ended, best_live = 0, 0, tl.full((), NEG_INF, tl.float32)
    for start in range(0, tl.maximum(found, width), LANES):
        ranks = start + tl.arange(0, LANES)
        valid = ranks < found
        source, token = beam_and_token(tl.load(best + ranks, valid, other=0), chunks)
        logit = tl.load(logits + source.to(tl.int64) * row_stride + token, valid, other=0)
        peak, log_sum, beam_score = read_terms(records, source * record_size, chunks, valid)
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

    # 4. Update the pool, and see whether a live beam could still enter it. Counting tells that unranked.
    if (mode == _NEVER) & (penalty > 0):
        divisor = _power(max_length, penalty)
    best_possible = tl.div_rn(best_live, divisor)
    unbeaten, pooled = 0, 0
    for start in range(0, 2 * width, LANES):
        places = start + tl.arange(0, LANES)
        inside = places < 2 * width
        values = key_value(tl.load(keys + places, inside, other=0))
        unbeaten += tl.sum((inside & ~(best_possible > values)).to(tl.int32), axis=0)
        pooled += tl.sum((inside & (values > NEG_INF)).to(tl.int32), axis=0)
    done = (unbeaten >= own_width) | ((mode == _WHEN_POOL_IS_FULL) & (pooled >= own_width))
    progress = tl.where(done, _DONE, 0) | tl.where(ended > 0, _SOME_ENDED, 0)
    progress |= tl.where(not_a_number, _NOT_A_NUMBER, 0)
    if ended > 0:
        if WIDE:
            tl.store(sizes + request * SIZES + POOL_SIZE, 2 * width)
        else:
            rank(keys, 2 * width, pool, width, THREADS)

    zeros, dead = tl.zeros((LANES,), tl.int32), tl.full((LANES,), NEG_INF, tl.float32)
    for start in range(0, width, LANES):
        places = start + tl.arange(0, LANES)
        inside = places < width
        _write_beams(
            tokens, sources, scores, blocks, width, places, zeros, zeros, dead, inside & (places >= alive)
        )
        tl.store(blocks + width * _PROGRESS + places, progress, inside)
    tl.store(integers + _STEP, length)


@triton.jit
def rank_pool(
    pool, max_width, layout, integers, width, keys, ranked_size, list_size, sizes,
    THREADS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Grid: (shares, batch)."""
    request = tl.program_id(1)
    pool += tl.load(layout + request) * max_width
    _, keys, spare = key_lists(keys, request, ranked_size, list_size)
    wait_for_previous(EARLY)
    rank_share(keys, tl.load(sizes + request * SIZES + POOL_SIZE), spare, pool, width, THREADS, DEPTH)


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
