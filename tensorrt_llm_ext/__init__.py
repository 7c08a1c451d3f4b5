"""An overlay for TensorRT-LLM's PyTorch executor. Import it before `LLM(...)`; that is all."""

from .overlay import install, status, uninstall
from .overlay.counters import counters

__version__ = "0.1.0"
__all__ = ["counters", "install", "status", "uninstall"]

install()
