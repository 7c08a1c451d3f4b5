from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Patch, Seam

_EXECUTOR = "_torch.pyexecutor.py_executor:PyExecutor"

PATCH = Patch(
    name="queued_aborts",
    fault="A request that is aborted while it waits in the queue is never answered, and its caller hangs.",
    report="none known",
    remove_when="the executor answers a request that it cancels in its waiting queue",
    requires=("beam_sampler",),
    relies_on=(
        Seam(
            "_torch.pyexecutor.request_utils:merge_requests_to_llm_requests",
            ("new_requests", "exclude_last_generation_logits"),
        ),
        Seam(f"{_EXECUTOR}._should_exclude_last_generation_logits"),
        Seam(f"{_EXECUTOR}._validate_request", ("request",)),
        Seam("_torch.pyexecutor.llm_request:PyResult.set_log_probs", ("log_probs", "cum_log_probs")),
        Seam("_torch.pyexecutor.llm_request:PyResult.append_context_logits", mentions=("_context_logits",)),
        Seam("_torch.pyexecutor.llm_request:LogitsStorage.__init__", mentions=("seq_length",)),
    ),
    modules=("sampler", "queued_aborts"),
)


@PATCH.wraps(
    f"{_EXECUTOR}._handle_canceled_requests",
    mentions=("canceled_req_ids", "waiting_queue", "active_requests", "finish_by_reason"),
)
def handle_canceled_requests(original: Callable[..., Any], executor: Any) -> Any:
    if executor.canceled_req_ids and trtllm.sampler.sampler_of(executor):
        trtllm.queued_aborts.activate_aborted(executor)
    return original(executor)
