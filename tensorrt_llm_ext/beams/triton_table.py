# mypy: allow-untyped-defs, allow-incomplete-defs
"""`BeamState.advance_table` as a kernel, for a step that has already been counted."""

import triton
import triton.language as tl

from . import state

_INTEGERS = tl.constexpr(state.INTEGERS)
_STEP = tl.constexpr(state.STEP)
_PROMPT_LEN = tl.constexpr(state.PROMPT_LEN)


@triton.jit
def advance_table(
    layout, integers, sources, width, table, max_width, max_len,
    BEAMS: tl.constexpr, POSITIONS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of generated positions, batch). A program holds all beams, so it can work in place."""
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
