from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Finding, Patch, Seam, State
from ..overlay.source import SourceTree

_WORKER = "executor.postproc_worker:PostprocWorker"


def _probe(tree: SourceTree) -> Finding | None:
    # Such a loop puts errors among its outputs and reads its records, and our wrappers would trip over both.
    if tree.has(Seam(f"{_WORKER}._mainloop", mentions=("ErrorResponse",))):
        reason = (
            "in part: errors are passed on, but the LLM API may still return only a request's first output"
        )
        return Finding(State.ALREADY_UPSTREAM, reason)
    return None


PATCH = Patch(
    name="postprocess_workers",
    fault=(
        "One failed request kills its postprocess worker, after which the requests sent there hang; and "
        "through the LLM API only a request's first output comes back."
    ),
    report="none known",
    remove_when="a postprocess worker passes errors on, and returns every output",
    requires=("worker_startup",),
    probe=_probe,
    relies_on=(
        Seam(f"{_WORKER}.Output", mentions=("client_id", "res", "is_final")),
        Seam("executor.proxy:GenerationExecutorProxy.dispatch_result_task", mentions=("ErrorResponse",)),
        Seam("executor.worker:worker_main", mentions=("ProcessPoolExecutor",)),  # a fork keeps the overlay
    ),
    modules=("postprocessing",),
)


# The last two names show that it returns four values. In 1.1 it returns fewer.
@PATCH.wraps(
    f"{_WORKER}._handle_input",
    ("input",),
    ("_records", "postproc_params", "perf_metrics", "disaggregated_params"),
)
def handle_input(original: Callable[..., Any], worker: Any, input: Any) -> Any:
    return trtllm.postprocessing.outcome(worker._records, input.rsp, lambda: original(worker, input))


@PATCH.wraps(f"{_WORKER}._mainloop", mentions=("_handle_input", "Output", "_records"))
def make_batches(original: Callable[..., Any], worker: Any) -> Any:
    return trtllm.postprocessing.with_errors(original(worker))


@PATCH.wraps("executor.result:GenerationResultBase._handle_response", ("response",), ("_outputs", "res"))
def read_response(original: Callable[..., Any], result: Any, response: Any) -> Any:
    return original(result, trtllm.postprocessing.take_outputs(result, response))
