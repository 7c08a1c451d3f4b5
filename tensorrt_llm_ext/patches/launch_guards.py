from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Patch, Seam

_EXECUTOR = "_torch.pyexecutor.py_executor:PyExecutor"
_ENGINE = "_torch.pyexecutor.model_engine:PyTorchModelEngine"

PATCH = Patch(
    name="launch_guards",
    fault="Nothing checks a pass of beams against the buffers that it indexes.",
    report="TensorRT-LLM issue 7368",
    remove_when="the executor checks each pass against its buffers",
    requires=("mixed_widths",),
    relies_on=(
        *(
            Seam(f"{_EXECUTOR}._executor_loop{kind}", mentions=("_can_queue", "prepare_resources"))
            for kind in ("", "_overlap", "_pp")
        ),
        Seam(f"{_EXECUTOR}.__init__", mentions=("previous_batch", "kv_cache_manager", "dist")),
        Seam(f"{_ENGINE}.__init__", mentions=("input_ids_cuda", "batch_size", "attn_metadata")),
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
    if getattr(executor.model_engine, "rows", None) and hasattr(executor.model_engine.rows, "inheritance"):
        executor.launch_guard = trtllm.launch_guards.LaunchGuard(executor)
    return executor


# Each loop asks this once its batch is final on every rank, and before any resource is taken for it.
@PATCH.wraps(f"{_EXECUTOR}._can_queue", ("scheduled_batch",))
def can_queue(original: Callable[..., Any], executor: Any, scheduled_batch: Any) -> Any:
    if guard := getattr(executor, "launch_guard", None):
        guard.screen(executor, scheduled_batch)
    return original(executor, scheduled_batch)
