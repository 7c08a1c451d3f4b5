"""Starts each interpreter of the fork host: the stand-in is active, and the overlay can't be.

The tests name processors and prompts as `tensorrt_llm_ext.…`. Here those names lead to the fork's own copies,
and the package's `__init__`, which would install the overlay, never runs.
"""

import importlib
import sys
from importlib.util import module_from_spec, spec_from_file_location, spec_from_loader
from pathlib import Path

from tests.standin import activate, handover

STAGED = (
    "beams",
    "kernels",
    "processors",
    "prompts",
    "scheduling",
    "telemetry",
    "transfer",
    "trtllm",
    "vocabulary",
)


class ForkCopies:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        top, _, rest = name.partition(".")
        is_staged = top == "tensorrt_llm_ext" and rest.partition(".")[0] in STAGED
        return spec_from_loader(name, cls) if is_staged else None

    @staticmethod
    def create_module(spec):
        return None

    @staticmethod
    def exec_module(module):
        name = module.__name__.replace("tensorrt_llm_ext", "tensorrt_llm.decoding")
        sys.modules[module.__name__] = importlib.import_module(name.replace(".trtllm", ".serving"))


handover.hand_over()
activate()
spec = spec_from_file_location("tensorrt_llm_ext", Path(__file__).parents[3] / "tensorrt_llm_ext/__init__.py")
package = sys.modules[spec.name] = module_from_spec(spec)
package.__version__ = "none"
package.counters = package.status = None  # importable, as the command line needs, but of no use
package.install = package.uninstall = lambda: None
sys.meta_path.insert(0, ForkCopies)
