"""Starts each interpreter of the fork host: the stand-in is active, and the overlay can't be.

The tests name our modules as `tensorrt_llm_ext.…`. Here each such name leads to the fork's own copy. What the
fork has no copy of comes from a second import of our package, which the engine never sees. The package's
`__init__`, which would install the overlay, never runs.
"""

import importlib
import os
import sys
from importlib.util import module_from_spec, spec_from_file_location, spec_from_loader
from pathlib import Path

from tests.standin import activate, handover

OURS = Path(__file__).parents[3] / "tensorrt_llm_ext"
FOLDERS = {"seams": "serving", "patches": "features"}
#: The fork has only parts of these, and the command line needs them whole.
PARTIAL = ("seams.names", "seams.source", "settings")


def home_of(name):
    """The module that stands for `tensorrt_llm_ext.<name>`, or None for itself."""
    top, *rest = name.split(".")
    if name in FOLDERS:
        return None
    parts = ["tensorrt_llm", "decoding", FOLDERS.get(top, top), *rest]
    path = Path(os.environ["TRTLLM_SOURCE"], *parts)
    if name not in PARTIAL and ((path / "__init__.py").is_file() or path.with_suffix(".py").is_file()):
        return ".".join(parts)
    is_ours = any((OURS.joinpath(top, *rest).with_suffix(end)).exists() for end in ("", ".py"))
    return f"unstaged.{name}" if is_ours and top in (*FOLDERS, "overlay") else None


class ForkCopies:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        top, _, rest = name.partition(".")
        return spec_from_loader(name, cls) if top == "tensorrt_llm_ext" and home_of(rest) else None

    @staticmethod
    def create_module(spec):
        return None

    @staticmethod
    def exec_module(module):
        sys.modules[module.__name__] = importlib.import_module(home_of(module.__name__.partition(".")[2]))


handover.hand_over()
activate()
for package_name in ("tensorrt_llm_ext", "unstaged"):
    spec = spec_from_file_location(package_name, OURS / "__init__.py")
    package = sys.modules[spec.name] = module_from_spec(spec)
    package.__version__ = "none"
    package.counters = package.status = None  # importable, as the command line needs, but of no use
    package.install = package.uninstall = lambda: None
sys.meta_path.insert(0, ForkCopies)
