from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Patch

PATCH = Patch(
    name="pinned_inputs",
    fault="If the GPU falls behind under the overlap scheduler, a pass reads the next pass's block offsets.",
    report="none known",
    remove_when="a pass's pinned input buffers are not reused before they have been copied",
    requires=("worker_startup",),
    modules=("pinned_inputs",),
)


@PATCH.wraps(
    "_torch.pyexecutor.model_engine:PyTorchModelEngine._prepare_tp_inputs", mentions=("spec_config",)
)
def prepare_inputs_in_turn(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    trtllm.pinned_inputs.wait_for_last_inputs(engine)
    inputs = original(engine, *args, **kwargs)
    trtllm.pinned_inputs.note_inputs_sent(engine)
    return inputs
