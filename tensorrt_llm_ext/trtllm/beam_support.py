"""The features of an engine that rule beam search out, or limit its length."""

from __future__ import annotations

from typing import Any

from tensorrt_llm._torch.attention_backend.trtllm import TrtllmAttentionMetadata
from tensorrt_llm._torch.modules.attention import Attention
from tensorrt_llm._torch.pyexecutor.config_utils import is_mla
from tensorrt_llm._torch.pyexecutor.resource_manager import KVCacheManager


def what_bars_beams(engine: Any, cache: Any) -> str | None:
    """Names the part of the engine that would not follow the beams' indirection table."""
    if engine.attn_backend.Metadata is not TrtllmAttentionMetadata:  # no other is given the table
        return f"the attention backend {engine.attn_backend.__name__}"
    if type(cache) is not KVCacheManager:  # recurrent states and sparse indices are kept per request
        return f"the cache of a recurrent, hybrid or sparse model ({type(cache).__name__})"
    if is_mla(engine.model.model_config.pretrained_config):  # its generation kernels take no table
        return "multi-head latent attention (MLA)"
    return None


def sliding_window(engine: Any, cache: Any) -> int | None:
    """The shortest window that a sequence could outgrow, whether the cache or a layer sets it."""
    layers = [module for module in engine.model.modules() if isinstance(module, Attention)]
    windows = [
        getattr(layer, "attention_window_size", getattr(layer, "sliding_window", None)) for layer in layers
    ]
    windows += getattr(cache, "max_attention_window_vec", [])
    return min((window for window in windows if window and window < cache.max_seq_len), default=None)
