"""FlashInfer's build of XQA, the kernel that TensorRT-LLM runs on generation rows of width 1.

In this process `flashinfer` is the stand-in's, so another one compiles the library.
"""

import functools
import os
import subprocess
import sys
import weakref
from importlib.machinery import PathFinder

import torch

from ...device import MULTIPROCESSORS
from ...launch import BYTECODE

LIBRARIES = BYTECODE.with_name("xqa")
_BUILD = """
import os, shutil, sys, torch
from flashinfer.jit.xqa import gen_xqa_module
target, dtype, *shape = sys.argv[1:]
dtype = getattr(torch, dtype)
spec = gen_xqa_module(dtype, dtype, *map(int, shape), True, dtype)
spec.build(verbose=False)
os.rename(shutil.copy(spec.jit_library_path, f"{target}.{os.getpid()}"), target)
"""
_semaphores = weakref.WeakKeyDictionary()  # by pool, as engines may run at once


@functools.cache
def is_installed():
    return PathFinder.find_spec("flashinfer") is not None and torch.cuda.get_device_capability()[0] >= 9


def takes(call):
    fits = call.block_size in (16, 32, 64, 128) and 16 <= call.head_size <= 256 and call.workspace is not None
    return fits and os.environ.get("STANDIN_XQA") != "0" and is_installed()


def attend(call, pool, queries, blocks, pages, lengths, output):
    if pool not in _semaphores:
        _semaphores[pool] = torch.zeros(4096, dtype=torch.int32, device=queries.device)
    kernel = _load(str(queries.dtype)[6:], call.block_size, call.head_size, call.heads // call.kv_heads)
    keys = blocks.transpose(1, 2)  # it wants [offset, token, head, size], and follows the strides
    kernel(
        *(False, MULTIPROCESSORS, call.kv_heads, call.window, 1 / call.q_scaling, None, output, 1.0, queries),
        *(None, keys, keys[1:], pages, pages.shape[1] * call.block_size, lengths, len(queries), 1.0, None),
        *(1, None, _semaphores[pool], call.workspace, False),
    )


def build(dtype, block_size, head_size, group):
    """Compiles for about a minute, once."""
    library = LIBRARIES / f"{dtype}-block{block_size}-head{head_size}-group{group}.so"
    if not library.exists():
        LIBRARIES.mkdir(parents=True, exist_ok=True)
        shape = map(str, (block_size, head_size, group))
        subprocess.run([sys.executable, "-c", _BUILD, library, dtype, *shape], check=True)
    return library


@functools.cache
def _load(*variant):
    import tvm_ffi

    return tvm_ffi.load_module(str(build(*variant))).xqa_wrapper
