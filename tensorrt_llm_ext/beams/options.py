"""A beam request's settings, read from `SamplingParams` of either host."""

from __future__ import annotations

import enum
import functools
import math
import numbers
import operator
from dataclasses import dataclass
from typing import Any

from ..telemetry import warn_once
from .fields import as_int32, check_integer, check_stop_token_count, checked_stop_strings, usable_temperature

#: Sampling fields that beam search ignores, with the values that count as unset.
IGNORED_WITH_BEAMS = {
    "top_k": (0,),
    "top_p": (1,),
    "min_p": (0,),
    "top_p_min": (0,),
    "top_p_decay": (),
    "top_p_reset_ids": (),
    "seed": (),
}
#: Above this many ending tokens, the step reads them from a mask instead of comparing with each.
MOST_LISTED_ENDINGS = 256


class EarlyStopping(enum.IntEnum):
    HEURISTIC = 0  # `False` in transformers
    WHEN_POOL_IS_FULL = 1  # `True`
    NEVER = 2  # "never"


@dataclass(frozen=True)
class SearchOptions:
    #: Rows that the request takes in a forward pass, and the size of its pool of finished hypotheses.
    width: int
    #: How many hypotheses it returns.
    returned: int
    end_id: int | None = None
    stop_token_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    length_penalty: float = 0.0
    early_stopping: EarlyStopping = EarlyStopping.WHEN_POOL_IS_FULL
    diversity_rate: float = 0.0
    temperature: float = 1.0
    #: False when the rows that reach the step already hold the scores to rank by.
    normalize: bool = True
    #: Live beams after each step, the last entry repeating. Empty means `width` throughout.
    width_schedule: tuple[int, ...] = ()
    #: As `SamplingParams.logprobs`.
    logprobs: int | None = None
    include_prompt: bool = False
    #: These two say where stop strings are looked for.
    skip_special_tokens: bool = True
    min_tokens: int = 0

    @functools.cached_property
    def ending_ids(self) -> tuple[int, ...]:
        end = () if self.end_id is None else (self.end_id,)
        return tuple(dict.fromkeys(end + self.stop_token_ids))

    @property
    def listed_ending_ids(self) -> tuple[int, ...]:
        return self.ending_ids if len(self.ending_ids) <= MOST_LISTED_ENDINGS else ()

    @property
    def candidates_per_beam(self) -> int:
        """Enough that a full set of beams goes on even if every ending token ranks at the top."""
        return max(2, 1 + len(self.listed_ending_ids))

    def live_width(self, step: int) -> int:
        schedule = self.width_schedule
        return schedule[min(step, len(schedule) - 1)] if schedule else self.width


def beam_width(params: Any) -> int:
    """The rows that a request with these `SamplingParams` takes in a forward pass."""
    if not params.use_beam_search:
        return 1
    return operator.index(max(params.best_of or params.n, *(params.beam_width_array or [1])))


def search_options(params: Any) -> SearchOptions:
    """Reads `SamplingParams` whose `beam_width` is above 1. Raises `ValueError` for a bad value."""
    for name, neutral in IGNORED_WITH_BEAMS.items():
        if getattr(params, name, None) not in (None, *neutral):
            warn_once(f"{name} has no effect with beam search")
    _check(params)
    has_end = not params.ignore_eos and params.end_id is not None and params.end_id >= 0
    return SearchOptions(
        width=beam_width(params),
        returned=params.n,
        end_id=params.end_id if has_end else None,
        stop_token_ids=() if params.ignore_eos else tuple(params.stop_token_ids or ()),
        stop_strings=checked_stop_strings(params.stop),
        length_penalty=float(params.length_penalty or 0),
        early_stopping=EarlyStopping(1 if params.early_stopping is None else min(params.early_stopping, 2)),
        diversity_rate=float(params.beam_search_diversity_rate or 0),
        temperature=usable_temperature(params.temperature),
        width_schedule=tuple(params.beam_width_array or ()),
        logprobs=params.logprobs,
        include_prompt=not params.exclude_input_from_output,
        skip_special_tokens=bool(params.skip_special_tokens),
        min_tokens=max(0, int(params.min_tokens or 0)),
    )


def check_width(width: int, max_beam_width: int) -> None:
    if width > max_beam_width:
        raise ValueError(
            f"Request beam width {width} is above max_beam_width {max_beam_width}. "
            f"Lower the request's width, or start the engine with max_beam_width={width}."
        )


def check_logprob_counts(params: Any, vocab_size: int) -> None:
    """For requests of any width. At width 1 TensorRT-LLM serves a negative `logprobs`, as 0."""
    for name, lowest in (("logprobs", -math.inf), ("prompt_logprobs", 0)):
        value = getattr(params, name)
        if value and not (isinstance(value, numbers.Integral) and lowest <= int(value) <= vocab_size):
            raise ValueError(
                f"{name} must be an integer from 0 to the vocabulary's size {vocab_size}, got {value!r}"
            )


def _check(params: Any) -> None:
    """It can't rely on `check_fields`, whose patch may be switched off."""
    for name in ("length_penalty", "beam_search_diversity_rate", "temperature"):
        value = getattr(params, name)
        if value is not None and not (math.isfinite(value) and abs(value) < 1e30):
            raise ValueError(f"{name} must be a finite number, got {value}")
    for name, lowest in (("n", 1), ("early_stopping", 0), ("logprobs", 0)):
        check_integer(name, getattr(params, name), lowest)
    if not isinstance(params.min_tokens or 0, numbers.Integral):
        raise ValueError(f"min_tokens must be an integer, got {params.min_tokens!r}")
    check_stop_token_count(len(params.stop_token_ids or ()))
    for name, lowest in (("beam_width_array", 1), ("stop_token_ids", 0)):
        if (least := min(as_int32(getattr(params, name) or (), name), default=lowest)) < lowest:
            raise ValueError(f"{name} must hold integers from {lowest} to 2**31 - 1, got {least}")
    if params.end_id is not None and not (
        isinstance(params.end_id, numbers.Integral) and -(2**31) <= int(params.end_id) < 2**31
    ):
        raise ValueError(f"end_id must be an integer below 2**31, got {params.end_id!r}")
