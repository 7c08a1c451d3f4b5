"""Tells which tensors the custom all-reduce kernels can't take. They throw or overrun; NCCL takes any.

Only shapes, types and settings go into the answer, since ranks that chose differently would hang.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from tensorrt_llm._utils import get_sm_version
from tensorrt_llm.functional import AllReduceFusionOp, AllReduceStrategy

from ..telemetry import counts
from ..versions import adapters
from .swap import Swapped

_NEVER_CUSTOM = frozenset(
    AllReduceStrategy[name] for name in ("NCCL", "NCCL_SYMMETRIC", "UB", "LOWPRECISION")
)
_FP4_FUSIONS = (
    AllReduceFusionOp.RESIDUAL_RMS_NORM_QUANT_NVFP4,
    AllReduceFusionOp.RESIDUAL_RMS_NORM_OUT_QUANT_NVFP4,
)
_BYTES_PER_THREAD = 16
_MOST_THREADS_PER_BLOCK = 1024


def needs_nccl(module: Any, tensor: torch.Tensor, params: Any) -> bool:
    """Whether this call of an `AllReduce` could reach a custom kernel that can't take `tensor`."""
    # A compiled graph keeps no Python, and a test of its shapes would only make it compile again.
    if torch.compiler.is_compiling():
        return False
    ranks, strategy = module.mapping.tp_size, module.strategy
    if ranks == 1 or strategy in _NEVER_CUSTOM:
        return False
    if params is not None:
        if params.enable_allreduce is False:
            return False
        if params.fusion_op in _FP4_FUSIONS and tensor.dtype == torch.float32:
            return True
    shape = tensor.shape
    if not (shape and _takes_rows(shape[-1], tensor.dtype, ranks, strategy == AllReduceStrategy.ONESHOT)):
        return True
    # The native size check reads the first and last dimensions, and for deterministic runs a wrong limit.
    return tensor.nbytes > _workspace_bytes(ranks) and (
        len(shape) > 2 or adapters.allreduce_helpers().force_all_reduce_deterministic()
    )


def over_nccl(module: Any) -> Swapped:
    """Round one call of an `AllReduce`. NCCL's path applies the fused operations too."""
    counts["allreduce_fallbacks"] += 1
    return Swapped(module, strategy=AllReduceStrategy.NCCL)


@functools.lru_cache(maxsize=256)
def _takes_rows(hidden: int, dtype: torch.dtype, ranks: int, one_shot_only: bool) -> bool:
    if dtype not in (torch.float16, torch.bfloat16, torch.float32) or ranks not in (2, 4, 8, 16):
        return False
    threads, rest = divmod(hidden, _BYTES_PER_THREAD // dtype.itemsize)
    blocks = math.gcd(threads, 8) if get_sm_version() >= 90 else 1  # a cluster of them serves a row
    fewest = 1 if one_shot_only else ranks
    return not rest and fewest <= threads <= _MOST_THREADS_PER_BLOCK * blocks


@functools.cache
def _workspace_bytes(ranks: int) -> int:
    return adapters.allreduce_helpers().CustomAllReduceHelper.max_workspace_size_auto(
        ranks, support_deterministic=False
    )
