"""Prompts that mix tokens and embeddings. The names here are public; the modules serve the hosts."""

from .chat import chat_prompt
from .forms import MixedPrompt, mixed_prompt

__all__ = ["MixedPrompt", "chat_prompt", "mixed_prompt"]
