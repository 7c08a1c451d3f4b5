"""`tensorrt_llm.bindings`: what the PyTorch executor uses works, and the rest is inert."""

import enum
import sys

from .. import inert, native
from . import configs, executor, kv_cache, llm_request, lora, runtime, schedulers
from .values import Struct

_ROOT = "tensorrt_llm.bindings"


def install():
    inert.BOUND[_ROOT] = native.names()
    root = _publish(
        _ROOT, runtime, "DataType LayerType LlmRequestState ModelConfig SamplingConfig WorldConfig"
    )
    _publish(_ROOT, lora, "LoraModule PeftCacheManagerConfig")
    root.steady_clock_now = runtime.steady_clock_now
    # The stand-in's collectives ask upstream's Python for its communicator.
    root.MpiComm.set_raw_mpi_session_by_fortran_handle = lambda handle: None
    root.ipc_nvls_supported = lambda: False
    inert.module(f"{_ROOT}.BuildInfo", ENABLE_MULTI_DEVICE=1)
    for source in (executor, configs):
        names = [
            name for name, value in vars(source).items() if isinstance(value, type) and value is not Struct
        ]
        _publish(f"{_ROOT}.executor", source, " ".join(name for name in names if name[0].isupper()))
    root.executor.deserialize_result = executor.deserialize_result
    inert.module(f"{_ROOT}.internal")
    manager = f"{_ROOT}.internal.batch_manager"
    _publish(manager, llm_request, "LlmRequest LlmRequestType add_new_tokens_to_requests")
    _publish(manager, kv_cache, "CacheType KVCacheManager KvCacheStats TempAttentionWindowInputs")
    _publish(manager, lora, "PeftCacheManager")
    _publish(manager, schedulers, "ContextChunkingConfig ReqIdsSet")
    _publish(f"{_ROOT}.internal.algorithms", schedulers, "CapacityScheduler MicroBatchScheduler")
    for name, module in list(sys.modules.items()):
        if name.startswith(_ROOT):
            _keep_what_the_tree_binds(module)
    return root


def _keep_what_the_tree_binds(module):
    for name, value in list(vars(module).items()):
        if not name.startswith("_") and name not in native.names():
            delattr(module, name)
        elif isinstance(value, type) and (members := native.members(name)):
            _restrict(value, *members)


def _restrict(cls, attributes, arguments):
    """The stand-in's own code reaches what is taken away here by private names."""
    if issubclass(cls, enum.Enum):
        for name in cls.__members__.keys() - attributes:
            del cls._member_map_[name]
            cls._member_names_.remove(name)
            type.__delattr__(cls, name)
        return
    if issubclass(cls, Struct):
        cls.__unbound__ = cls.__fields__.keys() - attributes - arguments
    for name, value in list(vars(cls).items()):
        if not name.startswith("_") and name not in attributes and not isinstance(value, type):
            delattr(cls, name)


def _publish(name, source, names):
    module = sys.modules.get(name) or inert.module(name)
    for member in names.split():
        value = getattr(source, member)
        value.__module__ = name  # upstream's unpickler goes by module names
        setattr(module, member, value)
    return module
