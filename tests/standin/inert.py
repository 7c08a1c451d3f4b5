"""Modules that let upstream's imports succeed and do nothing else."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Imported by parts of upstream that the stand-in never runs. An installed copy is preferred.
PACKAGES = frozenset(
    """accelerate cutlass datasets etcd3 h5py lark llist mistral_common modelopt onnx onnx_graphsurgeon
    pandas partial_json_parser pulp sentencepiece soundfile torchvision""".split()  # noqa: SIM905
)
# What the stand-in replaces in part. Calling anything else in them raises, as it would skip real work.
REPLACED = ("flashinfer", "tensorrt_llm.bindings")
# Under each of these packages, only the given names exist.
BOUND = {}


def _exists(name):
    return all(name.rpartition(".")[2] in BOUND[package] for package in BOUND if name.startswith(package))


class _Placeholder(type):
    """A name in an inert module: it can be subclassed, called, indexed and used in annotations."""

    def __getattr__(cls, name):
        if name.startswith("_") or "_placeholder_for" not in vars(cls):
            raise AttributeError(name)
        value = placeholder(f"{cls._placeholder_for}.{name}")
        setattr(cls, name, value)
        return value

    def __call__(cls, *args, **kwargs):
        name = vars(cls).get("_placeholder_for")
        if name is None:
            return super().__call__(*args, **kwargs)
        if name.startswith(REPLACED):
            raise NotImplementedError(f"The stand-in has no {name}.")
        return placeholder(f"{name}()")

    def __getitem__(cls, item):
        return cls

    def __bool__(cls):
        if "_placeholder_for" in vars(cls):
            raise TypeError(f"{cls._placeholder_for} is inert in the stand-in and must not pick a branch.")
        return True


def placeholder(name):
    module, _, last = name.rpartition(".")
    return _Placeholder(last, (), {"_placeholder_for": name, "__module__": module})


class _Module(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__") or not _exists(f"{self.__name__}.{name}"):
            raise AttributeError(name)
        value = placeholder(f"{self.__name__}.{name}")
        setattr(self, name, value)
        return value


def module(name, **contents):
    """Registers an inert module that holds the given working parts."""
    made = sys.modules[name] = _Module(name)
    made.__spec__ = ModuleSpec(name, _Finder, is_package=True)
    made.__path__ = []
    vars(made).update(contents)
    parent, _, last = name.rpartition(".")
    if parent in sys.modules:
        setattr(sys.modules[parent], last, made)
    return made


class _Finder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        parent = sys.modules.get(name.rpartition(".")[0])
        if name in PACKAGES or (isinstance(parent, _Module) and _exists(name)):
            return ModuleSpec(name, cls, is_package=True)
        return None

    @staticmethod
    def create_module(spec):
        return _Module(spec.name)

    @staticmethod
    def exec_module(module):
        pass


def install():
    sys.meta_path.append(_Finder)
    module("tensorrt", __version__="10.14.1")
    # A C extension of the KV cache that allows no beams. Upstream imports it under two names.
    for package in ("", "tensorrt_llm.runtime."):
        module(f"{package}kv_cache_manager_v2.rawref._rawref")
    for name in ("deep_ep", "deep_gemm", "flash_mla"):  # built with the wheel
        module(f"tensorrt_llm.{name}")
    module("tensorrt_llm._torch.auto_deploy")  # another backend, which needs ModelOpt's ops to be imported
    module("transformers.tokenization_mistral_common")  # cannot be imported without mistral_common
    module("pynvml", __version__="13.0.0", nvmlSystemGetDriverVersion=lambda: "580")
