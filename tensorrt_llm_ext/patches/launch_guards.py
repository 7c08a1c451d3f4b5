from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Patch, Seam

_EXECUTOR = "_torch.pyexecutor.py_executor:PyExecutor"
_ENGINE = "_torch.pyexecutor.model_engine:PyTorchModelEngine"

PATCH = Patch(
    name="launch_guards",
    fault=(
        "Nothing checks a pass of beams against the buffers that it indexes, and the attention op sizes its "
        "workspace by requests but indexes it by beams."
    ),
    report="TensorRT-LLM issue 7368, PR 17014",
    remove_when="the executor checks each pass against its buffers, and sizes attention's workspace by beams",
    requires=("mixed_widths",),
    relies_on=(
        *(
            Seam(f"{_EXECUTOR}._executor_loop{kind}", mentions=("_can_queue", "prepare_resources"))
            for kind in ("", "_overlap", "_pp")
        ),
        Seam(f"{_EXECUTOR}.__init__", mentions=("previous_batch", "kv_cache_manager", "dist")),
        Seam(f"{_ENGINE}.__init__", mentions=("input_ids_cuda", "batch_size", "attn_metadata")),
        Seam("_torch.attention_backend.trtllm:TrtllmAttention.forward", mentions=("max_num_requests",)),
        Seam("_torch.attention_backend.trtllm:TrtllmAttentionMetadata.cuda_graph_workspace"),
        Seam("_torch.pyexecutor.seq_slot_manager:SeqSlotManager", mentions=("slot_manager", "seq_slot")),
        Seam("_torch.pyexecutor.resource_manager:SlotManager", mentions=("slot_mapping",)),
        Seam(
            "_torch.pyexecutor.resource_manager:KVCacheManager",
            mentions=(
                "host_kv_cache_block_offsets",
                "max_blocks_per_seq",
                "max_attention_window_vec",
                "get_cache_block_ids",
            ),
        ),
    ),
    modules=("launch_guards",),
)


@PATCH.wraps("_torch.pyexecutor.py_executor_creator:create_py_executor_instance")
def create_executor(original: Callable[..., Any], **kwargs: Any) -> Any:
    executor = original(**kwargs)
    if hasattr(executor.model_engine, "width_passes"):
        executor.launch_guard = trtllm.launch_guards.LaunchGuard(executor)
    return executor


@PATCH.wraps(f"{_ENGINE}._set_up_attn_metadata", mentions=("max_num_requests", "max_num_sequences"))
def set_up_attention(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    is_new = engine.attn_metadata is None
    metadata = original(engine, *args, **kwargs)
    if is_new and hasattr(engine, "width_passes"):
        trtllm.launch_guards.size_attention_for_beams(metadata)
    return metadata


# Each loop asks this once its batch is final on every rank, and before any resource is taken for it.
@PATCH.wraps(f"{_EXECUTOR}._can_queue", ("scheduled_batch",))
def can_queue(original: Callable[..., Any], executor: Any, scheduled_batch: Any) -> Any:
    if guard := getattr(executor, "launch_guard", None):
        guard.screen(executor, scheduled_batch)
    return original(executor, scheduled_batch)
