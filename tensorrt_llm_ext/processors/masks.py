"""Gets the masks of a request's beams: shared where their states are known, and else from several threads."""

from __future__ import annotations

import os
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

from .libraries import Mask, Matcher

_KEPT_MASKS = 1024
_THREADS = min(8, os.cpu_count() or 1)
#: A thread is woken for no less work than this, which is what waking some took on a virtual machine.
_SECONDS_PER_THREAD = 2e-3
#: Masks are compared in full only if they agree in one byte of this many.
_SAMPLE_STRIDE = 61


class Masks:
    """One tokenizer's, for the thread that runs the engine."""

    def __init__(self) -> None:
        #: By state, the oldest first. They outlive their request.
        self._known: dict[Hashable, Mask] = {}
        self._threads = ThreadPoolExecutor(_THREADS, "masks")

    def known(self, states: Sequence[Hashable | None]) -> list[Mask]:
        """Those that need no matcher."""
        return [mask for mask in map(self._known.get, states) if mask]

    def of(
        self, matchers: Sequence[Matcher], states: Sequence[Hashable | None], seconds_each: float
    ) -> tuple[list[Mask], float]:
        """`seconds_each` is what a mask is expected to take. The new expectation is returned with them."""
        found = [self._known.get(state) for state in states]
        #: The beams that each new mask is for.
        wanted: dict[Hashable, list[int]] = {}
        for beam, state in enumerate(states):
            if found[beam] is None:
                is_shared = state is not None and (state in wanted or not matchers[beam].is_forced())
                wanted.setdefault(state if is_shared else beam, []).append(beam)
        if wanted:
            new, seconds_each = self._computed(
                [matchers[beams[0]] for beams in wanted.values()], seconds_each
            )
            for (key, beams), mask in zip(wanted.items(), _interned(new), strict=True):
                for beam in beams:
                    found[beam] = mask
                if key is states[beams[0]]:
                    self._known[key] = mask
            while len(self._known) > _KEPT_MASKS:
                del self._known[next(iter(self._known))]
        return [mask for mask in found if mask], seconds_each

    def _computed(self, matchers: list[Matcher], seconds_each: float) -> tuple[list[Mask], float]:
        threads = max(1, min(_THREADS, int(len(matchers) * seconds_each / _SECONDS_PER_THREAD)))
        size = -(-len(matchers) // threads)
        others = [
            self._threads.submit(_each, matchers[i : i + size]) for i in range(size, len(matchers), size)
        ]
        start = time.thread_time()
        masks = _each(matchers[:size])
        seconds_each = (time.thread_time() - start) / size
        return masks + [mask for other in others for mask in other.result()], seconds_each


def _interned(masks: list[Mask]) -> list[Mask]:
    """Most of a step's masks are equal. As one object they are hashed once, which is the slow part."""
    samples: dict[bytes, Mask] = {}
    likes = [samples.setdefault(mask.bits[::_SAMPLE_STRIDE], mask) for mask in masks]
    return [like if like == mask else mask for like, mask in zip(likes, masks, strict=True)]


def _each(matchers: list[Matcher]) -> list[Mask]:
    return [matcher.mask() for matcher in matchers]
