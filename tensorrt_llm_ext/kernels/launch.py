"""Launches a Triton kernel that was compiled once, for any sizes.

`kernel[grid](...)` inspects its arguments on every call, which takes longer than a small beam step runs,
and compiles again when a size or an address changes its divisibility.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
import triton
from triton.compiler import ASTSource

POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.bool: "*u1",
}


class Kernel:
    """Its arguments are int32, float32 or tensors, whose dtypes never change. The constants come last."""

    def __init__(
        self,
        function: Any,
        num_warps: int,
        starts_early: bool = False,
        *,
        num_stages: int = 3,
        fuses: bool = False,
        aligned: Collection[str] = (),
        **constants: int,
    ) -> None:
        """`starts_early`: it may start while the kernel before it runs, and must wait for that itself.

        `fuses`: allows fused multiply-adds, which may round one value differently in two places.
        `aligned`: the arguments whose addresses or values are always multiples of 16.
        """
        self._function = function
        self._constants = constants
        self._aligned = aligned
        self._options = {
            "num_warps": num_warps,
            "num_stages": num_stages,
            "enable_fp_fusion": fuses,
            "launch_pdl": starts_early,
        }
        self._compiled: Any = None

    def compile(self, arguments: Sequence[Any], target: Any = None) -> Any:
        names = self._function.arg_names
        types = [*map(_type, arguments), *["constexpr"] * len(self._constants)]
        hints = {(names.index(name),): [["tt.divisibility", 16]] for name in self._aligned}
        source = ASTSource(self._function, dict(zip(names, types, strict=True)), self._constants, hints)
        return triton.compile(source, target, self._options)

    def launch(self, grid: tuple[int, int, int], stream: int | None, *arguments: Any) -> None:
        """Without a stream it runs on the CPU, under `TRITON_INTERPRET=1`."""
        if stream is None:
            self._function[grid](*arguments, **self._constants)
            return
        if self._compiled is None:
            self._compiled = self.compile(arguments)
        kernel = self._compiled
        run = kernel.run  # loads `kernel.function` on first use
        hooks = (None, None, None)
        run(*grid, stream, kernel.function, kernel.packed_metadata, *hooks, *arguments, *self._constants)


def can_start_early(device: torch.device) -> bool:
    """Programmatic dependent launch, from Hopper on, closes the gaps between kernels."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def _type(argument: Any) -> str:
    if torch.is_tensor(argument):
        return POINTER_TYPES[argument.dtype]
    return "fp32" if isinstance(argument, float) else "i32"
