"""Gets the masks of a request's beams: shared where their states are known, and else from several threads."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from .libraries import Mask, Matcher

_KEPT_MASKS = 1024
_THREADS = min(8, os.cpu_count() or 1)
#: A thread is woken for no less work than this, which is what waking some took on a virtual machine.
_SECONDS_PER_THREAD = 2e-3
#: Masks are compared in full only if they agree in one byte of this many.
_SAMPLE_STRIDE = 61


S = TypeVar("S", bound=Hashable)
#: A state's key, the state, and the token that led there. A forced mask depends on all three, and any other
#: on the key alone.
Position = tuple[Hashable, S, int | None]


class States(Protocol[S]):
    """Follows a grammar beside its library. Texts in one state may go on alike; None says nothing."""

    @property
    def start(self) -> S | None: ...

    @property
    def after(self) -> Callable[[S, bytes], S | None]: ...

    @property
    def key(self) -> Callable[[S], Hashable]:
        """Equal only for states of this grammar with the same mask, unless that is forced."""


class Masks:
    """One tokenizer's, for the thread that runs the engine."""

    def __init__(self) -> None:
        #: By key or by position, the oldest first. They outlive their request.
        self._known: dict[Hashable, Mask] = {}
        self._threads = ThreadPoolExecutor(_THREADS, "masks")

    def name(self, position: Position[S]) -> Hashable:
        """Equal for beams that need only one matcher between them."""
        return position[:2] if position[0] in self._known else position

    def known(self, position: Position[S] | None) -> Mask | None:
        return (self._known.get(position[0]) or self._known.get(position)) if position else None

    def of(
        self, matchers: Sequence[Matcher], positions: Sequence[Position[S] | None], seconds_each: float
    ) -> tuple[list[Mask], float]:
        """`seconds_each` is what a mask is expected to take. The new expectation is returned with them."""
        found = [*map(self.known, positions)]
        #: The matchers that each new mask is for.
        wanted: dict[Hashable, list[int]] = {}
        for index, position in enumerate(positions):
            if found[index] is None:
                is_shared = position and (position[0] in wanted or not matchers[index].is_forced())
                key = (position[0] if is_shared else position) if position else index
                wanted.setdefault(key, []).append(index)
        if wanted:
            new, seconds_each = self._computed([matchers[some[0]] for some in wanted.values()], seconds_each)
            for (key, some), mask in zip(wanted.items(), _interned(new), strict=True):
                for index in some:
                    found[index] = mask
                if positions[some[0]]:
                    self._known[key] = mask
            while len(self._known) > _KEPT_MASKS:
                del self._known[next(iter(self._known))]
        return [mask for mask in found if mask], seconds_each

    def _computed(self, matchers: list[Matcher], seconds_each: float) -> tuple[list[Mask], float]:
        threads = max(1, min(_THREADS, int(len(matchers) * seconds_each / _SECONDS_PER_THREAD)))
        own, *rest = _shares(matchers, threads, seconds_each)
        others = [self._threads.submit(_each, share) for share in rest]
        start = time.thread_time()
        masks = _each(own)
        seconds_each = (time.thread_time() - start) / len(own)
        for other in others:
            masks |= other.result()
        return [masks[matcher] for matcher in matchers], seconds_each


def _shares(matchers: list[Matcher], threads: int, seconds_each: float) -> list[list[Matcher]]:
    """As even as it pays to make them, with no lane in two of them."""
    shares: list[list[Matcher]] = [[] for _ in range(threads)]
    for matcher in matchers:
        shares[matcher.lane % threads].append(matcher)
    while True:
        shortest, longest = min(shares, key=len), max(shares, key=len)
        if len(longest) - len(shortest) < 2 or not longest[-1].change_lane(
            shares.index(shortest), seconds_each / 2
        ):
            return [share for share in shares if share]
        shortest.append(longest.pop())


def _interned(masks: list[Mask]) -> list[Mask]:
    """Most of a step's masks are equal. As one object they are hashed once, which is the slow part."""
    samples: dict[bytes, Mask] = {}
    likes = [samples.setdefault(mask.bits[::_SAMPLE_STRIDE], mask) for mask in masks]
    return [like if like == mask else mask for like, mask in zip(likes, masks, strict=True)]


def _each(matchers: list[Matcher]) -> dict[Matcher, Mask]:
    return {matcher: matcher.mask() for matcher in matchers}
