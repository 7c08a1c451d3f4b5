"""Faster linear layers for the CPU.

A decoding pass multiplies a few rows by every weight, and the BLAS behind `torch.nn.Linear` rearranges
the whole weight for each such product. oneDNN can keep it rearranged, as it does for `torch.compile`.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

#: Below this many weights, a call to oneDNN costs more than it saves.
_SMALLEST = 1 << 16
_TYPICAL_ROWS = 8


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight, _TYPICAL_ROWS)
        self.bias = linear.bias

    def forward(self, rows: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, "none", [], "")


def pack(model: nn.Module, layers: set[nn.Module]) -> None:
    """Replaces those of `layers` that gain from it. It empties the set, to hold no weight twice."""
    names = [name for name, layer in model.named_modules() if layer in layers and _gains(layer)]
    layers.clear()
    for name in names:
        parent, _, child = name.rpartition(".")
        owner = model.get_submodule(parent)
        setattr(owner, child, PackedLinear(getattr(owner, child)))


def _gains(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Linear
        and layer.weight.is_cpu
        and layer.weight.dtype == torch.float32
        and layer.weight.numel() >= _SMALLEST
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    )
