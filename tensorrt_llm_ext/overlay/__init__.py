"""Decides which patches apply to a TensorRT-LLM, and attaches them. Loads neither it nor torch."""

from .installer import install, status, uninstall

__all__ = ["install", "status", "uninstall"]
