# mypy: allow-untyped-defs, allow-incomplete-defs
"""The one pass over the logits. It leaves a small record per beam, from which the step is worked out.

A row is cut into tiles of `FAN` logits and chunks of `FAN` tiles. A beam's record holds, in float32:
its tiles' maxima, its chunks' maxima, its chunks' sums of exp(logit - maximum), and `TERMS` spare values.
"""

import triton
import triton.language as tl

from ..beams import state

FAN = tl.constexpr(64)
CHUNK = tl.constexpr(FAN.value**2)
TERMS = tl.constexpr(4)
NEG_INF = tl.constexpr(float("-inf"))

_FLOATS = tl.constexpr(state.FLOATS)
_INVERSE_TEMPERATURE = tl.constexpr(state.INVERSE_TEMPERATURE)


@triton.jit
def record_parts(record, chunks):
    """Where a record's chunk maxima, chunk sums and spare values begin. Its tile maxima come first."""
    return record + chunks * FAN, record + chunks * (FAN + 1), record + chunks * (FAN + 2)


@triton.jit
def scan_logits(
    logits, row_stride, vocab, layout, scores, floats, max_width, records, record_size, EARLY: tl.constexpr
):
    """Grid: (chunks, width, batch). With `EARLY` the next kernel may start before this one has ended."""
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()
    chunk, beam, request = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    chunks, width, batch = tl.num_programs(0), tl.num_programs(1), tl.num_programs(2)
    slot, first_row = tl.load(layout + request), tl.load(layout + batch + request)
    scale = tl.load(floats + slot * _FLOATS + _INVERSE_TEMPERATURE)
    # Dead beams are never read. On a first step those are all but beam 0, and they have no rows.
    if tl.load(scores + slot * max_width + beam) > NEG_INF:
        record = records + (request * width + beam).to(tl.int64) * record_size
        start = logits + (first_row + beam).to(tl.int64) * row_stride + chunk * CHUNK
        offsets = tl.arange(0, FAN)[:, None] * FAN + tl.arange(0, FAN)[None, :]
        address = start.to(tl.int64)
        # Decided here and not at compile time, so that no shape or stride needs a kernel of its own.
        if (address % 16 == 0) & ((chunk + 1) * CHUNK <= vocab):
            aligned = tl.multiple_of((address & -16).to(logits.dtype), 16)
            _summarize(tl.load(aligned + offsets).to(tl.float32) * scale, record, chunk, chunks)
        else:
            inside = offsets < vocab - chunk * CHUNK
            values = tl.load(start + offsets, inside, other=0).to(tl.float32) * scale
            _summarize(tl.where(inside, values, NEG_INF), record, chunk, chunks)


@triton.jit
def _summarize(values, record, chunk, chunks):
    """values: [FAN, FAN]. NaN or +inf among them makes the sum NaN."""
    chunk_maxima, chunk_sums, _ = record_parts(record, chunks)
    tile_maxima = tl.max(values, axis=1)
    maximum = tl.max(tile_maxima, axis=0)
    terms = tl.exp(values - tl.where(maximum > NEG_INF, maximum, 0.0))
    tl.store(record + chunk * FAN + tl.arange(0, FAN), tile_maxima)
    tl.store(chunk_maxima + chunk, maximum)
    tl.store(chunk_sums + chunk, tl.sum(terms))
