"""Settings, under TensorRT-LLM's names and with its defaults."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
from dataclasses import dataclass
from typing import Any

import torch

from ..beams.fields import LISTS_OF_INTEGERS, as_strings, check_fields, check_integer
from ..beams.options import beam_width
from ..telemetry import warn_once

_WITHOUT_EFFECT = (
    "additional_model_outputs",
    "apply_batched_logits_processor",
    "lookahead_config",
    "return_encoder_output",
    "return_perf_metrics",
    "top_p_decay",
    "top_p_min",
    "top_p_reset_ids",
)
_LOWEST_INTEGER = {
    "n": 1,
    "best_of": 1,
    "truncate_prompt_tokens": 1,
    "top_k": 0,
    "seed": 0,
    "logprobs": 0,
    "prompt_logprobs": 0,
    "end_id": -1,
}
_HIGHEST_FLOAT = {"temperature": math.inf, "top_p": 1, "min_p": 1}


@dataclass(slots=True, kw_only=True)
class KvCacheConfig:
    #: The most tokens that the cache holds. A request needs its prompt once, and its new tokens per beam.
    max_tokens: int | None = None
    #: The most that the cache may take of the memory that is free at start-up. It grows only as needed.
    free_gpu_memory_fraction: float | None = 0.9
    #: Without effect: requests share no cache with each other here.
    enable_block_reuse: bool = True

    def __post_init__(self) -> None:
        check_integer("kv_cache_config.max_tokens", self.max_tokens, 1)
        _check_float("kv_cache_config.free_gpu_memory_fraction", self.free_gpu_memory_fraction, 1)


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    json: Any = None
    regex: str | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: str | None = None

    def __post_init__(self) -> None:
        if len(given := [field.name for field in dataclasses.fields(self) if getattr(self, field.name)]) > 1:
            raise ValueError(f"A request takes one guide, but got {' and '.join(given)}")


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    end_id: int | None = None
    pad_id: int | None = None
    max_tokens: int | None = 32
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False

    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    beam_width_array: list[int] | None = None
    beam_search_diversity_rate: float | None = None
    length_penalty: float | None = None
    early_stopping: int | None = None

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None

    logits_processor: Any = None
    guided_decoding: GuidedDecodingParams | None = None
    bad: str | list[str] | None = None
    bad_token_ids: list[int] | None = None
    embedding_bias: Any = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    no_repeat_ngram_size: int | None = None

    logprobs: int | None = None
    logprobs_mode: str = "raw"
    prompt_logprobs: int | None = None
    return_context_logits: bool = False
    return_generation_logits: bool = False
    exclude_input_from_output: bool = True

    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True

    # Accepted so that scripts move between the hosts unchanged; see `_WITHOUT_EFFECT`.
    additional_model_outputs: list[str] | None = None
    apply_batched_logits_processor: bool = False
    lookahead_config: Any = None
    return_encoder_output: bool = False
    return_perf_metrics: bool = False
    top_p_decay: float | None = None
    top_p_min: float | None = None
    top_p_reset_ids: int | None = None

    def __post_init__(self) -> None:
        self.best_of = self.best_of or self.n
        if isinstance(self.logprobs, bool):
            self.logprobs = 0 if self.logprobs else None
        if self.embedding_bias is not None:
            self.embedding_bias = torch.as_tensor(self.embedding_bias, dtype=torch.float32).detach().clone()
        for name, lowest in _LOWEST_INTEGER.items():
            check_integer(name, getattr(self, name), lowest)
        for name, highest in _HIGHEST_FLOAT.items():
            _check_float(name, getattr(self, name), highest)
        if self.logprobs_mode not in ("raw", "processed"):
            raise ValueError(f"logprobs_mode must be 'raw' or 'processed', got {self.logprobs_mode!r}")
        if self.best_of < self.n:
            raise ValueError(f"best_of must be at least n ({self.n}), got {self.best_of}")
        repeats_itself = self.best_of > 1 and not self.use_beam_search and is_greedy(self)
        if repeats_itself and not os.environ.get("TLLM_ALLOW_N_GREEDY_DECODING"):
            raise ValueError(
                f"Greedy decoding has one answer, but {self.best_of} were asked for. "
                "Set use_beam_search=True, or a temperature."
            )


def is_greedy(params: SamplingParams) -> bool:
    """At width 1: whether the likeliest token is always taken."""
    samples = any(value is not None for value in (params.temperature, params.top_k, params.top_p))
    return not samples or params.temperature == 0 or params.top_k == 1 or params.top_p == 0


def is_scored(params: SamplingParams) -> bool:
    """Whether outputs have a `cumulative_logprob`."""
    return params.logprobs is not None or params.use_beam_search or params.best_of != params.n


def stop_strings(params: SamplingParams) -> list[str]:
    return list(as_strings(params.stop, "stop"))


def for_request(params: SamplingParams, end_ids: list[int]) -> SamplingParams:
    """A checked copy. Without an `end_id`, the first of `end_ids` is that and the rest are stop tokens."""
    if not isinstance(params, SamplingParams):
        raise TypeError(f"sampling_params must be a {__package__}.SamplingParams, got {type(params)}")
    check_fields(params)
    check_integer("max_tokens", params.max_tokens, 1)
    lists: dict[str, Any] = {
        name: list(given) for name in LISTS_OF_INTEGERS if (given := getattr(params, name)) is not None
    }
    stop_ids = lists.setdefault("stop_token_ids", [])
    check_integer("each of stop_token_ids", min(stop_ids, default=0), 0)
    end_id = params.end_id
    if end_id is None and end_ids:
        end_id, *others = end_ids
        stop_ids += others
    skips = bool(params.skip_special_tokens)
    params = dataclasses.replace(
        params, end_id=end_id, stop=stop_strings(params), skip_special_tokens=skips, **lists
    )
    _warn_of_unused(params)
    return params


def _check_float(name: str, value: Any, highest: float) -> None:
    if value is not None and not (
        isinstance(value, numbers.Real) and math.isfinite(value) and 0 <= float(value) <= highest
    ):
        raise ValueError(f"{name} must be a finite number from 0 to {highest}, got {value!r}")


def _warn_of_unused(params: SamplingParams) -> None:
    for name in _WITHOUT_EFFECT:
        if getattr(params, name):
            warn_once(f"{name} has no effect on the embedded host")
    if beam_width(params) > 1:
        return
    for name in ("beam_width_array", "beam_search_diversity_rate", "length_penalty", "early_stopping"):
        if getattr(params, name):
            warn_once(f"{name} has no effect without beam search")
    if params.min_p and is_greedy(params):
        warn_once("min_p has no effect on greedy decoding; set a temperature")
