"""The features of an engine that rule beam search out, or limit its length."""

from __future__ import annotations

from typing import Any

from tensorrt_llm._torch.attention_backend.trtllm import TrtllmAttentionMetadata
from tensorrt_llm._torch.pyexecutor.config_utils import is_mla
from tensorrt_llm._torch.pyexecutor.resource_manager import KVCacheManager


def what_bars_beams(engine: Any, cache: Any) -> str | None:
    """Names the part of the engine in which a beam could not inherit its parent's history."""
    if engine.attn_backend.Metadata is not TrtllmAttentionMetadata:  # the others' tables are on the host
        return f"the attention backend {engine.attn_backend.__name__}"
    if type(cache) is not KVCacheManager:  # recurrent states and sparse indices are kept per request
        return f"the cache of a recurrent, hybrid or sparse model ({type(cache).__name__})"
    if is_mla(engine.model.model_config.pretrained_config):  # FlashMLA has a table of its own
        return "multi-head latent attention (MLA)"
    if cache.kv_cache_pool_pointers.ndim > 2:  # its scales lie in pools that Python can't reach
        return "an FP4 KV cache"
    return None


def sliding_window(cache: Any) -> int | None:
    """The length past which the cache drops a sequence's oldest blocks, if there is one."""
    windows = getattr(cache, "max_attention_window_vec", [])
    return min((window for window in windows if window < cache.max_seq_len), default=None)
