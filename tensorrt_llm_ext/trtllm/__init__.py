"""What plugs the core into upstream's executor.

These modules import torch and `tensorrt_llm`. Patch files therefore write `trtllm.sampler.…` inside their
wrappers and list the module in `Patch.modules`, which imports it when the patch is applied.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
