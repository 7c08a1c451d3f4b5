from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Patch, Seam
from ..versions import adapters

PATCH = Patch(
    name="skipped_steps",
    fault="Under the overlap scheduler, a request that sits out a pass resumes one position too far on.",
    report="none known",
    remove_when="the executor clears py_batch_idx for a request that it leaves out of a pass",
    requires=("worker_startup",),
    relies_on=(
        Seam(
            "_torch.pyexecutor.py_executor:PyExecutor._executor_loop_overlap",
            mentions=("previous_batch", "py_batch_idx", "_prepare_and_schedule_batch"),
        ),
        Seam("_torch.pyexecutor.py_executor:BatchState.all_requests"),
        Seam("_torch.pyexecutor.llm_request:LlmRequest.set_exclude_last_generation_logits"),
        Seam(
            "_torch.pyexecutor.model_engine:PyTorchModelEngine._prepare_tp_inputs", mentions=("py_batch_idx",)
        ),
    ),
    modules=("skipped_steps",),
)


@PATCH.wraps("_torch.pyexecutor.py_executor:PyExecutor._schedule", mentions=("generation_requests",))
def schedule(original: Callable[..., Any], executor: Any, *args: Any, **kwargs: Any) -> Any:
    scheduled = original(executor, *args, **kwargs)
    trtllm.skipped_steps.note_skipped_steps(executor, adapters.requests_under_way(executor), scheduled[0])
    return scheduled
