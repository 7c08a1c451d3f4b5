"""Brings an engine's event counts to the user's process, when asked and not before."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from ..seams import workers

if TYPE_CHECKING:
    from .. import embedded
    from ..seams.api import Llm

_TIMEOUT_SECONDS = 30


def counters(llm: Llm | embedded.LLM) -> Counter[str]:
    """Event counts by name since `llm` started, over this process and its first rank."""
    if isinstance(own := getattr(llm, "counts", None), Counter):  # the embedded host
        return own.copy()
    return sum(workers.counts_of(llm, _TIMEOUT_SECONDS), Counter())
