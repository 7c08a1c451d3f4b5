"""The kernels that upstream's dense decoder models call, in plain torch."""

import enum
import importlib
import sys
from types import SimpleNamespace

import torch
import transformers

from .. import device, inert, native
from . import attention, collectives, flashinfer, lora, pointwise

_library = torch.library.Library("trtllm", "FRAGMENT")


def install():
    attend = attention.following(native.attention_arguments())
    if native.has_thop_module():
        inert.module("tensorrt_llm.bindings.internal.thop", attention=attend)
    else:
        torch.ops.trtllm.attention_inplace = attend
    inert.module("tensorrt_llm.bindings.internal.runtime", delay_kernel=_nothing, BufferManager=_nothing)
    flashinfer.install()
    _use_sdpa_for_flash_attention()
    inert.module("cuda")
    inert.module("cuda.bindings")
    runtime = {
        "cudaError_t": enum.IntEnum("cudaError_t", {"cudaSuccess": 0}),
        "cudaSetDevice": lambda device: (0,),
        # Ranks share no memory here, so upstream maps none. `collectives` still acts as over NVLink.
        "cudaDeviceCanAccessPeer": lambda device, peer: (0, 0),
    }
    for name in ("cuda.bindings.runtime", "cuda.cudart"):
        inert.module(name, **runtime)
    for schema, kernel in {**collectives.OPS, **lora.OPS, **pointwise.ops()}.items():
        _library.impl(_library.define(schema), kernel, "CompositeExplicitAutograd")
    torch.classes.trtllm = SimpleNamespace(NcclCommunicatorOp=collectives.NcclCommunicatorOp)


def _use_sdpa_for_flash_attention():
    """Upstream asks `transformers` for the compiled `flash_attn` in Qwen2-VL's vision tower."""
    choose = transformers.PreTrainedModel.get_correct_attn_implementation
    transformers.PreTrainedModel.get_correct_attn_implementation = lambda self, name, *args, **kwargs: choose(
        self, "sdpa" if name == "flash_attention_2" else name, *args, **kwargs
    )


def _nothing(*args):
    return None


def after_import():
    """The two places where upstream's own Python needs a GPU: a Triton kernel, and the count of devices."""
    if not device.REAL:
        if hasattr(swiglu := importlib.import_module("tensorrt_llm._torch.modules.swiglu"), "silu_and_mul"):
            swiglu.silu_and_mul = pointwise.silu_and_mul  # in 1.0.0 it is no torch op yet
        else:
            ops = importlib.import_module("tensorrt_llm._torch.custom_ops.torch_custom_ops")
            ops.silu_and_mul.register_kernel("cpu")(pointwise.silu_and_mul)
    sys.modules["tensorrt_llm.llmapi.llm"].get_device_count = torch.cuda.device_count
