"""A set of token sequences that is changed without being copied."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .automata import Automaton, follow, may_end
from .sharing import Reference

#: A layer is merged into the one before it unless that is this many times as large.
_GROWTH = 8


class Entries(NamedTuple):
    """Token sequences, each of which counts 1 or -1."""

    tokens: np.ndarray  # [sum of lengths]
    lengths: np.ndarray  # [entries]
    signs: np.ndarray  # [entries]

    @staticmethod
    def of(sequences: Sequence[Sequence[int]], sign: int = 1) -> Entries:
        tokens = np.fromiter(itertools.chain.from_iterable(sequences), np.int64)
        lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
        return Entries(tokens, lengths, np.full(len(sequences), sign))


class Catalogue:
    """The sum of some tries, oldest first, in which an entry counts 1 where it was added and -1 where it was
    removed. Each is immutable and named by its digest, and a changed catalogue shares the large ones.
    """

    #: The layers that stay out of its pickle.
    references: Sequence[Reference[Any]] = ()

    def __init__(self, layers: tuple[Automaton, ...] = (), size: int = 0) -> None:
        self.layers = layers
        self.size = size

    def __contains__(self, sequence: Sequence[int]) -> bool:
        return may_end(functools.reduce(follow, sequence, [(layer, 0) for layer in self.layers]))

    def changed(self, sequences: Sequence[Sequence[int]], sign: int) -> Catalogue:
        """With these added (1) or removed (-1). One that is already there, or already missing, is skipped."""
        if self.size or sign < 0:
            sequences = [sequence for sequence in sequences if (sequence in self) == (sign < 0)]
        if not sequences:
            return self
        layer = trie(Entries.of(sequences, sign))
        return Catalogue((*self._merged_layers, layer), self.size + int(layer.ends.sum()))

    def merged(self) -> Catalogue:
        """The same, with the merging done that its next change would otherwise pay for."""
        return Catalogue(self._merged_layers, self.size)

    @functools.cached_property
    def _merged_layers(self) -> tuple[Automaton, ...]:
        """Few, of falling sizes. Kept, so that the requests that each change one catalogue merge it once."""
        sizes = [len(layer.ends) for layer in self.layers]
        first = len(sizes) - 1
        while first > 0 and sizes[first - 1] < _GROWTH * sum(sizes[first:]):
            first -= 1
        if first >= len(sizes) - 1:
            return self.layers
        entries = zip(*map(_entries, self.layers[first:]), strict=True)
        merged = trie(Entries(*map(np.concatenate, entries)))
        if np.count_nonzero(merged.ends) < sum(np.count_nonzero(each.ends) for each in self.layers[first:]):
            merged = trie(_entries(merged))  # without the paths of the entries that cancelled out
        return (*self.layers[:first], merged)

    def highest_id(self) -> int:
        """Of its entries. -1 if it has none."""
        uses = Counter[int]()
        for layer in self.layers:
            uses.update(dict(zip(layer.alphabet.tolist(), layer.uses.tolist(), strict=True)))
        return max(+uses, default=-1)

    def by_reference(self) -> Catalogue:
        """The same, but its large layers stay out of its pickle."""
        return _Referring(tuple(layer.reference() or layer for layer in self.layers), self.size)

    def __reduce__(self) -> tuple[type[Catalogue], tuple[object, int]]:
        return Catalogue, (self.layers, self.size)


class _Referring(Catalogue):
    def __init__(self, parts: tuple[Automaton | Reference[Automaton], ...], size: int) -> None:
        self._parts, self.size = parts, size
        self.references = [part for part in parts if isinstance(part, Reference)]

    @functools.cached_property
    def layers(self) -> tuple[Automaton, ...]:  # type: ignore[override]
        return tuple(part.value if isinstance(part, Reference) else part for part in self._parts)

    def by_reference(self) -> Catalogue:
        return self

    def __reduce__(self) -> tuple[type[Catalogue], tuple[object, int]]:
        return _Referring, (self._parts, self.size)


def trie(entries: Entries) -> Automaton:
    """Built a level at a time, with states numbered in that order. An entry that repeats counts once."""
    tokens, lengths, signs = entries
    starts = np.cumsum(lengths) - lengths
    states = np.zeros(len(lengths), dtype=np.int64)  # where each entry has got to
    unfinished = np.arange(len(lengths))
    levels = [np.zeros(0, dtype=np.int64)]  # each with its edges, as source state << 32 | token
    state_count = 1
    for depth in range(lengths.max(initial=0)):
        unfinished = unfinished[lengths[unfinished] > depth]
        level, taken = np.unique(
            states[unfinished] << 32 | tokens[starts[unfinished] + depth], return_inverse=True
        )
        states[unfinished] = state_count + taken
        state_count += len(level)
        levels.append(level)
    edges = np.concatenate(levels)
    ends = np.sign(np.bincount(states, signs, state_count)).astype(np.int32)
    below, stop = ends.copy(), state_count  # per state, the sum of the entries that pass through it
    for level in reversed(levels):
        np.add.at(below, level >> 32, below[stop - len(level) : stop].copy())
        stop -= len(level)
    offsets = np.searchsorted(edges >> 32, np.arange(state_count + 1))
    return Automaton.of(offsets, edges & 0xFFFFFFFF, below[1:], ends)


def _entries(layer: Automaton) -> Entries:
    """Spelled backwards from the states where they end."""
    sources = np.repeat(np.arange(len(layer.ends)), np.diff(layer.offsets))  # [edges]
    states = np.flatnonzero(layer.ends)
    signs, lengths = layer.ends[states], np.zeros(len(states), dtype=np.int64)
    unfinished, steps = np.arange(len(states)), []
    while len(unfinished := unfinished[states[unfinished] > 0]):
        edges = states[unfinished] - 1
        steps.append((unfinished, layer.tokens[edges]))
        states[unfinished] = sources[edges]
        lengths[unfinished] += 1
    tokens, stops = np.empty(lengths.sum(), dtype=np.int64), np.cumsum(lengths)
    for back, (entries, taken) in enumerate(steps, 1):
        tokens[stops[entries] - back] = taken
    return Entries(tokens, lengths, signs)
