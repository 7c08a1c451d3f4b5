"""How a patch attaches to TensorRT-LLM. Loads neither torch nor `tensorrt_llm`."""

from .installer import install, status, uninstall
from .patch import Finding, Patch, Seam, State
from .source import SourceTree

__all__ = ["Finding", "Patch", "Seam", "SourceTree", "State", "install", "status", "uninstall"]
