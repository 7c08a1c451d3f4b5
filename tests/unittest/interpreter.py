"""Runs kernels on the CPU, in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch


def run_interpreted(script, *arguments):
    """In a process of its own, since Triton reads the variable when it is imported."""
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, script, *arguments], env=environment, check=True)


def prepare_interpreter():
    from triton.runtime import interpreter

    # The interpreter takes a loop's bounds from arrays of one element, which NumPy 2.4 no longer converts.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, *rest):
        patch_tensor(tensor, *rest)
        tensor.__index__ = lambda self: self.handle.data.item()

    interpreter._patch_lang_tensor = patch_index_too

    # Its rounding to FP8 loses the carry into the exponent: 31.4 becomes 16.
    convert = interpreter._convert_float

    def convert_with_torch(values, source, target, rounding):
        if not target.is_fp8e4nv():
            return convert(values, source, target, rounding)
        return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    interpreter._convert_float = convert_with_torch
    np.seterr(all="ignore")
