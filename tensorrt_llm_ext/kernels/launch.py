"""Launches a Triton kernel that was compiled once, for any sizes.

`kernel[grid](...)` inspects its arguments on every call, which takes longer than a small beam step runs,
and compiles again when a size or an address changes its divisibility.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
from triton.compiler import ASTSource

POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.bool: "*u1",
}


class Kernel:
    """Its arguments are int32 values, and tensors whose dtypes never change. The constants come last."""

    def __init__(self, function: Any, num_warps: int, starts_early: bool = False, **constants: int) -> None:
        """`starts_early`: it may start while the kernel before it runs, and must wait for that itself."""
        self._function = function
        self._constants = constants
        # Fused multiply-adds would round a tile's maximum and the same logit differently.
        self._options = {"num_warps": num_warps, "enable_fp_fusion": False, "launch_pdl": starts_early}
        self._compiled: Any = None

    def compile(self, arguments: Sequence[Any], target: Any = None) -> Any:
        types = [POINTER_TYPES[value.dtype] if torch.is_tensor(value) else "i32" for value in arguments]
        types += ["constexpr"] * len(self._constants)
        signature = dict(zip(self._function.arg_names, types, strict=True))
        return triton.compile(ASTSource(self._function, signature, self._constants), target, self._options)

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
