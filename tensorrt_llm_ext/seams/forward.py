"""One forward pass of the model engine, at warm-up too."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .hooks import Hook, within, wraps
from .inputs import FILL, Filled, Filling
from .scopes import Scope
from .source import CACHE, ENGINE, EXECUTOR, Site, SourceTree
from .state import EngineState, current

if TYPE_CHECKING:
    import torch

    from .engine import AllReduce, AllReduceParams, AttentionMetadata, Batch, ModelEngine

#: Round the pass, whose resources are prepared. Beams become rows last, so the others see requests.
FORWARD: Hook[Callable[[ModelEngine, Batch], Scope]] = Hook(
    *("pipeline_reuse", "prompt_embeds", "mixed_widths"),
)
#: Round the filling of the pass's input buffers.
PREPARING_INPUTS: Hook[Callable[[ModelEngine], Scope]] = Hook()
#: Within that, stands for the filling itself while the engine holds a search.
FILLING_INPUTS: Hook[Callable[[ModelEngine, Filling], Filled]] = Hook()
#: Within that, round the fetching of its block offsets.
PREPARING_ATTENTION: Hook[Callable[[EngineState, AttentionMetadata], Scope]] = Hook(
    needs=(Site(f"{CACHE}.copy_batch_block_offsets", mentions=("impl",)),)
)
#: Round an all-reduce. The state is None outside an engine.
ALL_REDUCING: Hook[Callable[[EngineState | None, AllReduce, torch.Tensor, AllReduceParams | None], Scope]] = (
    Hook(
        needs=(
            Site(
                "functional:AllReduceStrategy", mentions=("NCCL_SYMMETRIC", "UB", "LOWPRECISION", "ONESHOT")
            ),
            Site(
                "functional:AllReduceFusionOp",
                (),
                ("RESIDUAL_RMS_NORM_QUANT_NVFP4", "RESIDUAL_RMS_NORM_OUT_QUANT_NVFP4"),
            ),
            Site(
                "plugin.plugin:CustomAllReduceHelper.max_workspace_size_auto",
                ("tp_size", "support_deterministic"),
            ),
        )
    )
)


def waits_for_input_copies(tree: SourceTree) -> bool:
    return tree.has(Site(f"{EXECUTOR}._wait_for_model_engine_input_copy"))


@wraps(Site(f"{ENGINE}.forward", ("scheduled_requests",)), FORWARD, PREPARING_ATTENTION, ALL_REDUCING)
def run_pass(
    forward: Callable[..., object],
    engine: ModelEngine,
    scheduled_requests: Batch,
    *args: object,
    **kwargs: object,
) -> object:
    token = current.set(engine.ext)
    try:
        with within(FORWARD, engine, scheduled_requests):
            return forward(scheduled_requests, *args, **kwargs)
    finally:
        current.reset(token)


@wraps(FILL, PREPARING_INPUTS, FILLING_INPUTS)
def _prepare_inputs(prepare: Callable[..., Filled], engine: ModelEngine, *args: Any, **kwargs: Any) -> Filled:
    with within(PREPARING_INPUTS, engine):
        for handler in FILLING_INPUTS.handlers:
            if engine.ext.searches:
                batch = args[0] if args else kwargs["scheduled_requests"]
                metadata = args[2] if len(args) > 2 else kwargs["attn_metadata"]
                sampled = args[4] if len(args) > 4 else kwargs.get("new_tensors_device")
                return handler(engine, Filling(lambda: prepare(*args, **kwargs), batch, metadata, sampled))
        return prepare(*args, **kwargs)


@wraps(
    Site(
        "_torch.attention_backend.trtllm:TrtllmAttentionMetadata.prepare",
        mentions=("copy_batch_block_offsets", "kv_cache_block_offsets"),
    ),
    PREPARING_ATTENTION,
)
def _prepare_attention(prepare: Callable[[], None], metadata: AttentionMetadata) -> None:
    if (state := current.get()) is None:
        return prepare()
    with within(PREPARING_ATTENTION, state, metadata):
        return prepare()


@wraps(
    Site(
        "_torch.distributed.ops:AllReduce.forward",
        ("input", "all_reduce_params"),
        ("strategy", "tp_size", "enable_allreduce", "fusion_op"),
    ),
    ALL_REDUCING,
    plain=True,
)
def _all_reduce(
    reduce: Callable[..., object], module: AllReduce, input: torch.Tensor, **kwargs: AllReduceParams
) -> object:
    with within(ALL_REDUCING, current.get(), module, input, kwargs.get("all_reduce_params")):
        return reduce(input, **kwargs)
