"""One layer's attention, with its generation rows on our kernel and its prompts on the native op."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from ...kernels.shared_prompt import AttentionShape, PagedCache, SharedPromptAttention
from ...seams import attention

if TYPE_CHECKING:
    from ...seams.attention import Layer, Metadata


class SharingLayer:
    """It keeps no view of the cache, whose pools may be freed before it."""

    kernel: SharedPromptAttention

    def __init__(self, layer: Layer, metadata: Metadata, dtype: torch.dtype, options: Mapping[str, object]):
        """`options`: those of a call that the model has made."""
        self.layer, self.native, self.options = layer, layer.forward, options
        settings = self._settings = attention.settings_of(layer)
        cache = metadata.kv_cache_manager
        self._index = layer.get_local_layer_idx(metadata)
        self.pool_index = int(cache.kv_cache_pool_mapping[self._index, 0])
        neox = attention.ROTATES_AS_NEOX.get(settings.position_embedding_type)
        self.shape = AttentionShape(
            *(layer.num_heads, layer.num_kv_heads, layer.head_dim, cache.tokens_per_block),
            *(dtype, self.pool(metadata).dtype),
            rotary_size=0 if neox is None else settings.rope_params.dim,
            neox=neox is not False,
        )
        self.sizes = [each * layer.head_dim for each in (layer.num_heads, *[layer.num_kv_heads] * 2)]
        self._scale = 1 / (layer.head_dim**0.5 * settings.q_scaling)
        self.fp8_cache = self.shape.cache_dtype != dtype

    def pool(self, metadata: Metadata) -> torch.Tensor:
        """[blocks, key or value, values]"""
        return metadata.kv_cache_manager.impl.get_primary_pool_data(self._index)

    def __call__(
        self, qkv: torch.Tensor, k: object, v: object, metadata: Metadata, **options: object
    ) -> torch.Tensor:
        """qkv: [tokens, (heads + 2 × KV heads) × head size], the prompts' tokens first."""
        contexts, first = metadata.num_contexts, metadata.num_ctx_tokens
        options = attention.spelled_out(options)
        if first == len(qkv) or k is not None or attention.unusual_option(options, metadata, self.fp8_cache):
            return self.native(qkv, k, v, metadata, **options)
        if contexts:
            output = self.native(qkv, k, v, metadata, **options, **attention.CONTEXTS_ONLY)
        else:
            output = qkv.new_empty(len(qkv), self.sizes[0])
        pool, offsets = self.pool(metadata), metadata.kv_cache_block_offsets[self.pool_index, contexts:]
        lengths = metadata.kv_lens_cuda_runtime[contexts:]
        cache = PagedCache(pool, pool, offsets, lengths, self.layer.kv_scale_quant_orig)
        query, key, value = qkv[first:].split(self.sizes, dim=1)
        self.kernel(query, key, value, output[first:], cache, self._scale, self._settings.rotary_cos_sin)
        return output
