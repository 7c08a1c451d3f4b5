"""The CUDA device: a real GPU if one is visible, or else the CPU under CUDA's names.

On the CPU, a tensor asked for on "cuda" is a CPU tensor and says so, and `torch.cuda.is_available()`
stays false. Work is done at once, so streams and events have nothing to wait for.
"""

import contextlib
import functools
import os
import time
from types import SimpleNamespace

import torch
import torch.utils._device

from . import graphs

REAL = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if REAL else torch.device("cpu")
GPUS = 8
MULTIPROCESSORS = 132  # an H100
# Upstream reads some integers that it never wrote. Zeros would hide that.
POISON = 0x3F3F3F3F

_FACTORIES = "arange as_tensor empty empty_strided eye full linspace ones rand randint randn tensor zeros"
_LIKE_FACTORIES = "empty_like full_like ones_like rand_like randn_like zeros_like"
_TENSOR_FACTORIES = "new_empty new_full new_ones new_tensor new_zeros"


def memory():
    """The bytes that an engine is told that it may use. It sizes its KV cache by them."""
    return int(float(os.environ.get("STANDIN_MEMORY_GIB", 2 if REAL else 0.25)) * 2**30)


def poisons():
    return os.environ.get("STANDIN_POISON") != "0"


def is_native_float32(tensor):
    """By default float32 gets what only 16-bit types have natively, so that tokens compare exactly."""
    return tensor.dtype == torch.float32 and os.environ.get("STANDIN_NATIVE_FLOAT32") == "1"


def install():
    # `with torch.device(...)` knows the factories by identity, and lists them on first use.
    torch.utils._device._device_constructors()
    if REAL:
        torch.cuda.init()  # it walks over the devices, so must see their true number
    stats = {"allocated_bytes.all.current": 0, "allocated_bytes.all.peak": 0}
    _set(
        torch.cuda,
        mem_get_info=lambda device=None: (memory(), memory()),
        memory_stats=lambda device=None: stats,
    )
    # Every rank is given the same device.
    _set(torch.cuda, device_count=lambda: GPUS, set_device=_nothing, set_per_process_memory_fraction=_nothing)
    if REAL:
        properties = torch.cuda.get_device_properties(DEVICE)
        _set(
            torch.cuda, CUDAGraph=graphs.SegmentedGraph, get_device_properties=lambda device=None: properties
        )
    else:
        _emulate_tensors()
        _emulate_runtime()
    torch.empty, torch.empty_like = _poisoned(torch.empty), _poisoned(torch.empty_like)


def _set(owner, **values):
    for name, value in values.items():
        setattr(owner, name, value)


def _nothing(*args, **kwargs):
    return None


def _is_cuda(device):
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def _poisoned(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        made = factory(*args, **kwargs)
        if made.dtype in (torch.int32, torch.int64) and not made.is_meta and poisons():
            made.fill_(POISON)
        return made

    return make


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        kwargs.pop("pin_memory", None)
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _emulate_tensors():
    for owner, names in ((torch, _FACTORIES), (torch, _LIKE_FACTORIES), (torch.Tensor, _TENSOR_FACTORIES)):
        _set(owner, **{name: _on_cpu(getattr(owner, name)) for name in names.split()})
    convert = torch.Tensor.to

    # A transfer must copy: an alias would let the next step overwrite what has not been read yet.
    def to(self, *args, **kwargs):
        target = kwargs.get("device", args[0] if args else None)
        if _is_cuda(target) or (isinstance(target, str) and target == "cpu") or kwargs.get("non_blocking"):
            kwargs["copy"] = True
        if _is_cuda(target):
            if "device" in kwargs:
                kwargs["device"] = "cpu"
            else:
                args = ("cpu", *args[1:])
        return convert(self, *args, **kwargs)

    def transfer(self, *args, **kwargs):
        return convert(self, "cpu", copy=True)

    _set(torch.Tensor, to=to, cuda=transfer, cpu=transfer, pin_memory=transfer, record_stream=_nothing)

    # A model is already where it is asked to go, and copies would untie its tied weights.
    move = torch.nn.Module.to

    def move_module(self, *args, **kwargs):
        if _is_cuda(kwargs.get("device")):
            del kwargs["device"]
        return move(self, *(DEVICE if _is_cuda(arg) else arg for arg in args), **kwargs)

    _set(torch.nn.Module, to=move_module, cuda=lambda self, device=None: self)

    generator = torch.Generator

    class AnyGenerator(type(generator)):
        def __instancecheck__(cls, instance):
            return isinstance(instance, generator)

        def __call__(cls, device="cpu"):
            return generator("cpu" if _is_cuda(device) else device)

    torch.Generator = AnyGenerator("Generator", (generator,), {})


class Event:
    def __init__(self, *args, **kwargs):
        self._time = 0.0

    def record(self, stream=None):
        self._time = time.perf_counter()

    def query(self):
        return True

    def elapsed_time(self, end):
        return (end._time - self._time) * 1000

    wait = synchronize = _nothing


class Stream(contextlib.nullcontext):
    cuda_stream = 0
    device = DEVICE

    def __init__(self, *args, **kwargs):
        super().__init__(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def query(self):
        return True

    wait_stream = wait_event = synchronize = _nothing


def _emulate_runtime():
    stream = Stream()
    properties = SimpleNamespace(
        name="stand-in", major=9, minor=0, total_memory=memory(), multi_processor_count=MULTIPROCESSORS
    )
    _set(
        torch.cuda,
        Event=Event,
        Stream=Stream,
        ExternalStream=Stream,
        stream=contextlib.nullcontext,
        current_stream=lambda device=None: stream,
        default_stream=lambda device=None: stream,
        current_device=lambda: 0,
        get_device_properties=lambda device=None: properties,
        get_device_capability=lambda device=None: (properties.major, properties.minor),
        get_device_name=lambda device=None: properties.name,
        CUDAGraph=graphs.RecordedGraph,
        graph=graphs.record,
        graph_pool_handle=_nothing,
        is_current_stream_capturing=graphs.capturing,
    )
    _set(torch.cuda, memory_reserved=lambda device=None: 0)
    _set(torch.cuda, get_allocator_backend=lambda: "native")
    for name in ("empty_cache", "ipc_collect", "reset_peak_memory_stats", "set_stream", "synchronize"):
        setattr(torch.cuda, name, _nothing)
    _set(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing, range_start=_nothing, range_end=_nothing)
