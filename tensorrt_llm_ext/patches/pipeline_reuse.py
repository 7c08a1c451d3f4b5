import ast
from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Finding, Patch, State
from ..overlay.source import SourceTree

_EXECUTOR = "_torch.pyexecutor.py_executor:PyExecutor"


def probe(tree: SourceTree) -> Finding | None:
    function = tree.find(f"{_EXECUTOR}._add_inflight_ids")
    if function is None or any(isinstance(node, ast.Return) and node.value for node in ast.walk(function)):
        return None
    return Finding(State.NOT_NEEDED, "the pipeline loop keeps no list of last chunks")


PATCH = Patch(
    name="pipeline_reuse",
    fault=(
        "Under pipeline parallelism with chunked prefill, a prompt that block reuse shortens to one chunk "
        "loses its first step: a plain request takes it again, and a beam request can't."
    ),
    report="none known",
    remove_when="the pipeline loop looks for last chunks after it has prepared the batch's resources",
    requires=("worker_startup",),
    modules=("last_chunks",),
    probe=probe,
)


@PATCH.wraps(f"{_EXECUTOR}._add_inflight_ids", ("scheduled_requests",), ("is_last_context_chunk",))
def add_inflight_ids(original: Callable[..., Any], executor: Any, scheduled_requests: Any) -> Any:
    return trtllm.last_chunks.listed(executor, lambda: original(executor, scheduled_requests))


@PATCH.wraps(f"{_EXECUTOR}._forward_step", ("scheduled_requests",))
def forward_step(original: Callable[..., Any], executor: Any, *args: Any, **kwargs: Any) -> Any:
    trtllm.last_chunks.list_again(executor)
    return original(executor, *args, **kwargs)
