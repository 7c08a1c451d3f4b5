"""Runs a `transformers` model over a pass of spans."""

from __future__ import annotations

import contextlib
import inspect
from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from ..prompts.rows import Rows, embed_with_rows
from .attention import Kernels, PackedAttention, Span
from .cache import KvCache
from .checkpoint import refusal
from .packed_linear import pack

_IMPLEMENTATION = "tensorrt_llm_ext"
#: Arguments by which a model asks for more than plain attention.
_EXTRAS = {"softcap": "caps its attention scores", "s_aux": "has attention sinks"}

# Not every model hands keyword arguments down to its layers.
_attention: ContextVar[PackedAttention] = ContextVar("attention")


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    for name, reason in _EXTRAS.items():
        if options.get(name) is not None:
            raise NotImplementedError(reason)
    if attention_mask is not None:
        raise NotImplementedError("makes an attention mask of its own")
    if not getattr(module, "is_causal", True):
        raise NotImplementedError("has attention that is not causal")
    return _attention.get()(query, key, value, options.get("scaling")), None


AttentionInterface.register(_IMPLEMENTATION, _attend)


class Model:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.device: torch.device = module.device
        self.vocab_size, self.hidden_size = module.get_input_embeddings().weight.shape
        #: Events by name, of the one engine that runs it.
        self.counts: Counter[str] = Counter()
        self._kernels = Kernels(can_run=self.device.type == "cuda", counts=self.counts)
        module.set_attn_implementation(_IMPLEMENTATION)
        called: set[torch.nn.Module] = set()  # some models only read a layer's weight, which must stay plain
        with contextlib.ExitStack() as hooks:
            for layer in module.modules():
                hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: called.add(layer)))
            self.bytes_per_cached_token = self._try_out()
        pack(module, called)

    def forward(self, spans: Sequence[Span], cache: KvCache) -> Tensor:
        """The logits that the spans ask for, in their order: float32 [rows, vocab]."""
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        chunks: list[Rows] = []
        for span in spans:
            if span.rows is not None:
                chunks.append(span.rows.chunk(span.positions[0], span.positions[-1] + 1, len(tokens)))
            tokens += span.tokens
            positions += span.positions
            wanted += range(len(tokens) - span.logits, len(tokens))
        token_ids, position_ids = torch.tensor([[tokens], [positions]], device=self.device)  # [1, tokens]
        inputs = {"input_ids": token_ids}
        if chunks:
            inputs = {"inputs_embeds": embed_with_rows(self.module.get_input_embeddings(), token_ids, chunks)}
        rows = torch.tensor(wanted, dtype=torch.int64, device=self.device)
        head = self.module.get_output_embeddings()
        previous = _attention.set(PackedAttention(spans, cache, self.device, self._kernels))
        try:
            with head.register_forward_pre_hook(lambda _, hidden: hidden[0][:, rows]):
                output = self.module(**inputs, position_ids=position_ids, use_cache=False)
        finally:
            _attention.reset(previous)
        return output.logits[0].float()

    @torch.no_grad()
    def _try_out(self) -> int:
        """Runs two tokens, to see that the model's attention is ours and how much cache a token takes."""
        config = self.module.config
        if config._attn_implementation != _IMPLEMENTATION:
            raise refusal(config, "doesn't use the attention interface of transformers")
        if "position_ids" not in inspect.signature(self.module.forward).parameters:
            raise refusal(config, "takes no position ids")
        cache = KvCache(2)
        try:
            self.forward([Span([0, 0], [0, 1], cache.take(2), logits=1)], cache)
        except NotImplementedError as error:
            raise refusal(config, str(error)) from None
        if not cache.bytes_per_cell:
            raise refusal(config, "doesn't use the attention interface of transformers")
        return cache.bytes_per_cell
