"""Prompts that mix tokens and embeddings. `mixed_prompt` is the public name; the modules serve the hosts."""

from .forms import MixedPrompt, mixed_prompt

__all__ = ["MixedPrompt", "mixed_prompt"]
