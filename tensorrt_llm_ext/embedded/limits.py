"""An engine's size, and the refusal of requests that could never fit it."""

from __future__ import annotations

from dataclasses import dataclass

import psutil
import torch

from ..beams.options import beam_width
from ..scheduling.admission import Capacity
from .jobs import cells_needed
from .model import Model
from .params import KvCacheConfig, SamplingParams


@dataclass(frozen=True)
class Limits:
    max_beam_width: int
    max_batch_size: int
    max_num_tokens: int
    max_seq_len: int
    enable_chunked_prefill: bool
    cache_tokens: int

    def max_new_tokens(self, prompt_len: int, params: SamplingParams) -> int:
        """`max_tokens`, cut at the end of the window. Raises `ValueError` if the request can never run."""
        width = beam_width(params)
        Capacity(
            self.max_beam_width,
            self.max_num_tokens,
            self.max_seq_len,
            max_length=self.max_seq_len,
            max_sequences=self.max_batch_size,
            chunk_unit=1 if self.enable_chunked_prefill else None,
        ).check_shape(prompt_len, width)
        # As in TensorRT-LLM, no window is longer than the cache.
        window = max(1, min(self.max_seq_len, self.cache_tokens) - prompt_len)
        if params.max_tokens is None:
            count = min(window, max(0, self.cache_tokens - prompt_len) // width + 1)
        else:
            count = min(window, params.max_tokens)
        if (needed := cells_needed(prompt_len, count, width)) > self.cache_tokens:
            raise ValueError(
                f"The request needs {needed} tokens of KV cache (a prompt of {prompt_len}, and {count} new "
                f"tokens at width {width}), but the cache holds {self.cache_tokens}. Lower max_tokens or the "
                "width, or raise kv_cache_config.max_tokens or its free_gpu_memory_fraction."
            )
        return count


def cache_tokens(model: Model, config: KvCacheConfig) -> int:
    if model.device.type == "cuda":
        unused = torch.cuda.memory_reserved(model.device) - torch.cuda.memory_allocated(model.device)
        free = torch.cuda.mem_get_info(model.device)[0] + unused
    else:
        free = psutil.virtual_memory().available
    fraction = 1 if config.free_gpu_memory_fraction is None else config.free_gpu_memory_fraction
    fitting = int(free * fraction) // model.bytes_per_cached_token
    return min(fitting, config.max_tokens or fitting)
