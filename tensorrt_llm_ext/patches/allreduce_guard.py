"""Sends to NCCL the tensors that the custom all-reduce kernels can't take. They throw or overrun.

Only shapes, types and settings go into the choice, since ranks that chose differently would hang.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

from ..seams import forward, names, shapes
from ..seams.scopes import NOTHING, Scope, Swapped
from .record import Patch
from .trial import Failed, Trial

if TYPE_CHECKING:
    import torch

    from ..seams.engine import AllReduce, AllReduceParams
    from ..seams.state import EngineState

PATCH = Patch(
    name="allreduce_guard",
    fault=(
        "The custom all-reduce aborts every rank on a tensor that its kernels can't take, and a 3-D tensor "
        "can overrun its workspace."
    ),
    report="TensorRT-LLM issue 1339",
    remove_when="the all-reduce op falls back to NCCL for every tensor that its custom kernels can't take",
    can_change_tokens=False,
)

_NEVER_CUSTOM = ("NCCL", "NCCL_SYMMETRIC", "UB", "LOWPRECISION")
_FP4_FUSIONS = ("RESIDUAL_RMS_NORM_QUANT_NVFP4", "RESIDUAL_RMS_NORM_OUT_QUANT_NVFP4")
_BYTES_PER_THREAD = 16
_MOST_THREADS_PER_BLOCK = 1024


@PATCH.on(forward.ALL_REDUCING)
def over_nccl(
    state: EngineState | None, module: AllReduce, tensor: torch.Tensor, params: AllReduceParams | None
) -> Scope:
    """NCCL's path applies the fused operations too."""
    if not needs_nccl(module, tensor, params):
        return NOTHING
    if state:
        state.counts["allreduce_fallbacks"] += 1
    return Swapped(module, strategy=names.AllReduceStrategy["NCCL"])


def needs_nccl(module: AllReduce, tensor: torch.Tensor, params: AllReduceParams | None) -> bool:
    ranks, shape = module.mapping.tp_size, tensor.shape
    if ranks == 1 or (params is not None and params.enable_allreduce is False):
        return False
    fusion = None if params is None else params.fusion_op
    if (
        takes := _takes_rows(module.strategy, fusion, shape[-1] if shape else 0, tensor.dtype, ranks)
    ) is None:
        return False
    # The native size check reads the first and last dimensions, and for deterministic runs a wrong limit.
    return not takes or (
        tensor.nbytes > _workspace_bytes(ranks) and (len(shape) > 2 or shapes.reduces_deterministically())
    )


@functools.lru_cache(maxsize=256)
def _takes_rows(strategy: object, fusion: object, hidden: int, dtype: torch.dtype, ranks: int) -> bool | None:
    """None for a strategy that never reaches the custom kernels."""
    import torch

    if any(strategy == names.AllReduceStrategy[name] for name in _NEVER_CUSTOM):
        return None
    to_fp4 = any(fusion == names.AllReduceFusionOp[name] for name in _FP4_FUSIONS)
    if dtype not in (torch.float16, torch.bfloat16, *[torch.float32] * (not to_fp4)) or ranks not in (
        2,
        4,
        8,
        16,
    ):
        return False
    threads, rest = divmod(hidden, _BYTES_PER_THREAD // dtype.itemsize)
    blocks = math.gcd(threads, 8) if names.get_sm_version() >= 90 else 1  # a cluster of them serves a row
    fewest = 1 if strategy == names.AllReduceStrategy["ONESHOT"] else ranks
    return not rest and fewest <= threads <= _MOST_THREADS_PER_BLOCK * blocks


@functools.cache
def _workspace_bytes(ranks: int) -> int:
    return names.CustomAllReduceHelper.max_workspace_size_auto(ranks, support_deterministic=False)


@PATCH.verified_on(None, needs=(), parallel="tp")
def case(trial: Trial) -> str:
    sizes: list[tuple[int, ...]] = [(3, 66), (3, 4), (3, 1024)]
    if not all(map(all, by_rank := trial.all_reduce(sizes))):
        raise Failed(f"wrong sums; by rank, for the shapes {sizes}: {by_rank}")
    return "unaligned and narrow tensors are summed"
