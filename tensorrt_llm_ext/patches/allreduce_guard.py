from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Patch, Seam

PATCH = Patch(
    name="allreduce_guard",
    fault=(
        "The custom all-reduce aborts every rank on a tensor that its kernels can't take, and a 3-D tensor "
        "can overrun its workspace."
    ),
    report="TensorRT-LLM issue 1339",
    remove_when="the all-reduce op falls back to NCCL for every tensor that its custom kernels can't take",
    requires=("worker_startup",),
    relies_on=(
        Seam("_utils:get_sm_version"),
        Seam("functional:AllReduceStrategy", mentions=("NCCL_SYMMETRIC", "UB", "LOWPRECISION", "ONESHOT")),
        Seam(
            "functional:AllReduceFusionOp",
            mentions=("RESIDUAL_RMS_NORM_QUANT_NVFP4", "RESIDUAL_RMS_NORM_OUT_QUANT_NVFP4"),
        ),
        Seam("_torch.distributed.ops:CustomAllReduceHelper"),
        Seam("plugin.plugin:force_all_reduce_deterministic"),
        Seam(
            "plugin.plugin:CustomAllReduceHelper.max_workspace_size_auto",
            ("tp_size", "support_deterministic"),
        ),
    ),
    modules=("allreduce",),
)


@PATCH.wraps(
    "_torch.distributed.ops:AllReduce.forward",
    ("input", "all_reduce_params"),
    ("strategy", "tp_size", "enable_allreduce", "fusion_op"),
)
def forward(original: Callable[..., Any], module: Any, input: Any, **kwargs: Any) -> Any:
    if not trtllm.allreduce.needs_nccl(module, input, kwargs.get("all_reduce_params")):
        return original(module, input, **kwargs)
    with trtllm.allreduce.over_nccl(module):
        return original(module, input, **kwargs)
