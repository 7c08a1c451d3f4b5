"""Decides at warm-up whether this engine gets the kernel, and captures the graphs that hold it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import torch

from ...kernels.shared_prompt import AttentionShape, SharedPromptAttention
from ...scheduling.attention import Saving
from ...seams import attention, features, shapes
from ...telemetry import logger, warn_once
from . import PATCH
from .comparison import BLOCKS_TO_CHECK, Comparison
from .layers import SharingLayer
from .passes import Sharing

if TYPE_CHECKING:
    from ...seams.attention import Layer, Metadata, Past
    from ...seams.engine import ModelEngine

_STAYS = "Beams stay on the engine's own attention"


@PATCH.on(attention.WARMING_UP)
def warm_up_both(engine: ModelEngine, warm_up: Callable[[], None]) -> None:
    state = engine.ext
    state.sharing = None
    if not (state.has_rows and can_run_kernels(engine)) or attention.is_compiled(engine):
        return warm_up()
    survey = _Survey(engine)
    with survey.watching():
        warm_up()
    try:
        with torch.inference_mode():
            found = survey.compare()
    except Exception as error:  # a disagreement, or whatever Triton's compilers or its driver raise
        found = _Fault(f"shared-prompt attention failed its check: {error!r}")
    # Graphs hold collectives, so all ranks must capture and replay the same ones.
    of_ranks = attention.ranks_of(engine).allgather(found)
    if faults := [each for each in of_ranks if isinstance(each, _Fault)]:
        state.counts["shared_prompt_faults"] += 1
        warn_once(f"{_STAYS}, because {faults[0]}")
    elif reasons := [each for each in of_ranks if isinstance(each, str)]:
        logger.info(f"{_STAYS}, because {reasons[0]}")
    else:
        state.sharing = sharing = Sharing(survey.layers, Saving.total(cast("list[Saving]", of_ranks)))
        if engine.cuda_graph_runner.enabled:
            sharing.plan([])
            # Later warm-ups end by making a request that pads graphs, and begin by forgetting it.
            shapes.pad_with(
                engine.cuda_graph_runner, cast("Metadata", engine.attn_metadata).kv_cache_manager, None
            )
            with sharing.round_pass(engine):
                warm_up()


def can_run_kernels(engine: ModelEngine) -> bool:
    return engine.input_ids_cuda.is_cuda


class _Fault(str):
    """A reason that the operator should hear of."""


class _Survey:
    """Learns from the warm-up's own passes how the model calls each layer."""

    def __init__(self, engine: ModelEngine) -> None:
        self._engine = engine
        self._calls: dict[Layer, tuple[torch.dtype, dict[str, object]]] = {}
        self._past: Past | None = None
        self._reason = "the warm-up ran no layer with a fused input and a plain output"
        self.layers: list[SharingLayer] = []

    def watching(self) -> attention.Diverted:
        layers = attention.layers_of(self._engine)
        return attention.Diverted(
            [(each, functools.partial(self._see, each, each.forward)) for each in layers]
        )

    def _see(
        self, layer: Layer, forward: Callable[..., torch.Tensor], *args: object, **options: object
    ) -> torch.Tensor:
        options = attention.spelled_out(options)
        output = forward(*args, **options)
        if len(args) == 4 and args[1] is None and torch.is_tensor(output):
            qkv, metadata = cast("torch.Tensor", args[0]), cast("Metadata", args[3])
            if output.dtype == qkv.dtype and metadata.kv_cache_manager is not None:
                self._calls[layer], self._past = (qkv.dtype, options), metadata.kv_cache_params
        return output

    def compare(self) -> Saving | str:
        """What the kernel saves on this rank, or why it can't serve."""
        engine, metadata = self._engine, cast("Metadata", self._engine.attn_metadata)
        if self._past is None:
            return self._reason
        if barred := features.what_bars_beams(engine, metadata.kv_cache_manager):
            return f"of {barred}"
        kernels: dict[AttentionShape, SharedPromptAttention] = {}
        for native, (dtype, options) in self._calls.items():
            layer = SharingLayer(native, metadata, dtype, options)
            unusual = attention.unusual_setting(native, metadata) or attention.unusual_option(
                options, metadata, layer.fp8_cache
            )
            if reason := (unusual and f"the model uses {unusual}") or layer.shape.why_unsupported():
                self._reason = reason
                continue
            if layer.shape not in kernels:
                device = engine.input_ids_cuda.device
                kernels[layer.shape] = SharedPromptAttention(layer.shape, engine.batch_size, device)
            layer.kernel = kernels[layer.shape]
            self.layers.append(layer)
        if not self.layers:
            return self._reason
        if min(len(layer.pool(metadata)) for layer in self.layers) < BLOCKS_TO_CHECK:
            return f"the cache has under {BLOCKS_TO_CHECK} blocks to compare the two in"
        comparison = Comparison(self.layers, metadata, self._past, engine.batch_size)
        comparison.check()
        return comparison.saving()
