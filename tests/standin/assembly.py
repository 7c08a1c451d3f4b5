"""Puts the parts of the stand-in together around the import of `tensorrt_llm`."""

import contextlib
import ctypes
import functools
import sys
from unittest import mock

# Both look for optional packages once. They must do so before the inert ones exist.
import torch._dynamo  # noqa: F401
import transformers.modeling_utils

from . import bindings, device, inert, kernels, launch


@contextlib.contextmanager
def around_import(package):
    device.install()
    inert.install()
    package.bindings = bindings.install()
    kernels.install()
    # Compile upstream once, also the parts that it imports later, and leave its folder as it is.
    sys.dont_write_bytecode, sys.pycache_prefix = False, str(launch.BYTECODE)
    load = ctypes.cdll.LoadLibrary
    # Upstream preloads libpython for its compiled layer, and not every Python has that library.
    preload = mock.patch.object(
        ctypes.cdll, "LoadLibrary", lambda name: "libpython" in str(name) or load(name)
    )
    # Trees that pin an older `transformers` register models that ours already has.
    register = functools.partial(transformers.AutoConfig.register, exist_ok=True)
    with preload, mock.patch.object(transformers.AutoConfig, "register", register):
        yield
    kernels.after_import()
