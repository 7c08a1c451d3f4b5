"""The hosts that the integration suite can run on, and which of them this machine has."""

import functools
import importlib.util
import os
import runpy
from pathlib import Path

TRTLLM_HOSTS = ("source", "wheel", "fork")
HOSTS = ("embedded", *TRTLLM_HOSTS)
#: The fork, which is the source with our fixes staged, gets the whole suite only with `--host fork`.
DEFAULT_HOSTS = HOSTS[:-1]
ROOT = Path(__file__).parents[2]


def source_root():
    return Path(os.environ.get("TRTLLM_SOURCE") or "~/.cache/tensorrt_llm_ext/TensorRT-LLM").expanduser()


def source_version():
    file = source_root() / "tensorrt_llm/version.py"
    return runpy.run_path(str(file))["__version__"] if file.is_file() else None


def before_1_3():
    return (source_version() or "9") < "1.3"


@functools.cache
def gpu_count():
    import torch

    return torch.cuda.device_count()


@functools.cache
def why_absent(host):
    """How to get the host, or None if it is present."""
    if host in ("source", "fork") and not (source_root() / "tensorrt_llm").is_dir():
        return f"put TensorRT-LLM 1.3.0rc3's source in {source_root()}, or set TRTLLM_SOURCE"
    if host == "wheel" and not (importlib.util.find_spec("tensorrt_llm") and gpu_count()):
        return "install tensorrt_llm on a machine with a GPU"
    return None


def present(hosts):
    return [host for host in hosts if why_absent(host) is None]
