"""The types and sizes that the fields of `SamplingParams` may have, at every width and on both hosts."""

from __future__ import annotations

import array
import numbers
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

MAX_STOP_STRINGS = 1024
#: Of all a request's stop strings together, in UTF-8.
MAX_STOP_BYTES = 65_536
MAX_STOP_TOKEN_IDS = 262_144
#: Of all a request's samples together, since each sample's processors go through them.
MAX_STOP_TOKEN_IDS_IN_ALL = 2**20
#: For `bad`, whose strings are tokenized one by one.
MAX_BAD_STRINGS, MAX_BAD_BYTES = 16_384, 262_144
#: Each is a Python object, made in a thread that serves everyone. A few at each position have no limit.
MAX_LOGPROBS, FEW_LOGPROBS = 2**22, 100
#: For `n` and `best_of`. An output is made for each before any engine sees the request.
MAX_SEQUENCES = 16_384
#: A temperature above 0 is brought within these, so that logits can be divided by it in float32.
COLDEST, HOTTEST = 1e-5, 1e30
#: A logit above this may overflow float32 when it is divided by such a temperature.
_HUGE = 1e32

#: As changes to `SamplingParams` of TensorRT-LLM.
NO_STOPS = dict.fromkeys(("stop", "stop_token_ids", "_stop_word_ids"))
LISTS_OF_INTEGERS = ("stop_token_ids", "bad_token_ids", "beam_width_array")
_KINDS = {
    (numbers.Integral, "an integer"): (
        *("n", "best_of", "max_tokens", "min_tokens", "end_id", "pad_id", "seed", "top_k", "logprobs"),
        *("prompt_logprobs", "top_p_reset_ids", "prompt_ignore_length", "truncate_prompt_tokens"),
        *("early_stopping", "no_repeat_ngram_size"),
    ),
    (numbers.Real, "a number"): (
        *("temperature", "top_p", "top_p_min", "top_p_decay", "min_p", "length_penalty"),
        *("beam_search_diversity_rate", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    ),
}


def check_fields(params: Any) -> None:
    """Raises `ValueError`. It takes linear time, and comes before anything is tokenized or allocated."""
    for (kind, described), names in _KINDS.items():
        for name in names:
            if (value := getattr(params, name, None)) is not None and not isinstance(value, kind):
                raise ValueError(f"{name} must be {described}, got {value!r:.80}")
    for name in ("n", "best_of"):
        if not 1 <= (value := getattr(params, name) or 0) <= MAX_SEQUENCES:
            raise ValueError(f"{name} must be an integer from 1 to {MAX_SEQUENCES:,}, got {value}")
    for name in LISTS_OF_INTEGERS:
        if (value := getattr(params, name)) is not None:
            _check_limit(len(as_int32(value, name)), MAX_STOP_TOKEN_IDS, name, "ids")
    checked_stop_strings(params.stop)
    if params.stop_token_ids is not None and not params.use_beam_search:
        in_all = len(params.stop_token_ids) * int(params.best_of)
        _check_limit(in_all, MAX_STOP_TOKEN_IDS_IN_ALL, "stop_token_ids", "ids for all samples together")
    _limited_strings(params.bad, "bad", MAX_BAD_STRINGS, MAX_BAD_BYTES)
    as_strings(params.additional_model_outputs, "additional_model_outputs")


def check_integer(name: str, value: object, lowest: int) -> None:
    if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= lowest):
        raise ValueError(f"{name} must be an integer of at least {lowest}, got {value!r}")


def as_int32(values: Any, name: str) -> array.array[int]:
    try:
        return array.array("i", list(values) if isinstance(values, Collection) else [None])  # type: ignore[list-item]
    except (TypeError, OverflowError):
        raise ValueError(f"{name} must hold integers below 2**31, in a list, got {values!r:.80}") from None


def as_strings(given: object, name: str) -> tuple[str, ...]:
    if given is None:
        return ()
    strings = tuple(given) if isinstance(given, Collection) and not isinstance(given, str) else (given,)
    for string in strings:
        if not isinstance(string, str):
            raise ValueError(f"{name} must hold strings, got {type(string).__name__}")
    try:
        "".join(map(str, strings)).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} must hold valid Unicode: {error.reason}") from None
    return tuple(map(str, strings))


def checked_stop_strings(stop: object) -> tuple[str, ...]:
    strings = _limited_strings(stop, "stop", MAX_STOP_STRINGS, MAX_STOP_BYTES)
    if "" in strings:
        raise ValueError("stop must not hold an empty string: every text contains it")
    return strings


def check_logprob_total(params: Any, prompt_len: int, new_tokens: int) -> None:
    for name, positions in (("prompt_logprobs", prompt_len), ("logprobs", new_tokens * int(params.best_of))):
        count = int(getattr(params, name) or 0)
        if count > FEW_LOGPROBS and count * positions > MAX_LOGPROBS:
            raise ValueError(
                f"{name}={count} at {positions:,} positions makes {count * positions:,} log-probabilities, "
                f"and the limit is {MAX_LOGPROBS:,}. Ask for at most {FEW_LOGPROBS}, for fewer tokens, or "
                "for logits."
            )


def usable_temperature(temperature: float | None) -> float:
    return min(max(float(temperature or 1), COLDEST), HOTTEST)


def within_range(rows: Tensor) -> Tensor:
    """Logits [rows, vocab] that a user's code has edited. Shifting a row keeps its probabilities."""
    highest = rows.amax(dim=1, keepdim=True)
    return rows - highest.where((highest.abs() > _HUGE) & highest.isfinite(), 0)


def check_stop_token_count(count: int) -> None:
    _check_limit(count, MAX_STOP_TOKEN_IDS, "stop_token_ids", "ids")


def _limited_strings(given: object, name: str, most_strings: int, most_bytes: int) -> tuple[str, ...]:
    strings = as_strings(given, name)
    _check_limit(len(strings), most_strings, name, "strings")
    _check_limit(len("".join(strings).encode()), most_bytes, name, "bytes in all")
    return strings


def _check_limit(count: int, limit: int, name: str, unit: str) -> None:
    if count > limit:
        raise ValueError(f"{name} holds {count:,} {unit}, and the limit is {limit:,}")
