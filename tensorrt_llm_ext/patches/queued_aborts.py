from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Patch, Seam

_EXECUTOR = "_torch.pyexecutor.py_executor:PyExecutor"

PATCH = Patch(
    name="queued_aborts",
    fault=(
        "A request that is aborted in the queue is never answered, and one aborted between prefill chunks "
        "leaves blocks that were never computed for other prompts to reuse."
    ),
    report="none known",
    remove_when="the executor answers what it cancels in its queue, and stores only computed blocks",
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


@PATCH.wraps(f"{_EXECUTOR}._try_cancel_request", ("request",))
def try_cancel_request(original: Callable[..., Any], executor: Any, request: Any) -> bool:
    if trtllm.sampler.sampler_of(executor) and trtllm.queued_aborts.owes_blocks(executor, request):
        return False  # the executor tries again after the next pass
    return original(executor, request)
