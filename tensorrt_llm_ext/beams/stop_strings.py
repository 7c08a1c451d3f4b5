"""Follows a text towards its stop strings, and finds the tokens that would complete one.

The beam step can then end those candidates on the device, exactly as it ends one on the end token.
"""

from __future__ import annotations

import bisect
import functools
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from ..transfer import upload
from ..vocabulary import Vocabulary
from .token_texts import token_texts

_CACHED_MASKS = 256


class Completions(NamedTuple):
    """Stands for the tokens that hold one of `strings`, or start with one of `remainders`."""

    strings: frozenset[bytes]
    skips_special: bool
    is_first: bool
    remainders: frozenset[bytes]


class State(NamedTuple):
    """Of one text."""

    #: The tokens that are still to come before a stop string may begin.
    waiting: int
    #: Whether the next token would lose its leading space.
    is_first: bool
    #: One for each matcher.
    nodes: tuple[int, ...]


class StopStrings:
    """One request's. They are looked for in the text that the user is given, after its first `min_tokens`."""

    def __init__(
        self, strings: Iterable[str], vocabulary: Vocabulary, skip_special_tokens: bool, min_tokens: int
    ) -> None:
        self._texts = texts = token_texts(vocabulary)
        encoded = frozenset(string.encode() for string in strings)
        # A string that spells out a special token asks for it, and so is looked for with none skipped.
        joined = b"\xff".join(encoded)
        spelled = [piece for token in texts.special if (piece := texts.piece(token, False, False)) in joined]
        skipping = frozenset(s for s in encoded if skip_special_tokens and not any(p in s for p in spelled))
        self._matchers = [
            _Matcher(some, skips, vocabulary)
            for some, skips in ((skipping, True), (encoded - skipping, False))
            if some
        ]
        self.start = State(min_tokens, texts.drops_first_space, (0,) * len(self._matchers))

    def after(self, state: State, token: int) -> State | None:
        """None if `token` completes a stop string."""
        nodes = []
        for matcher, node, piece in zip(self._matchers, state.nodes, self.pieces(state, token), strict=True):
            for byte in piece:
                node = matcher.after(node, byte)
                if matcher.nodes[node].is_complete:
                    return None
            nodes.append(node)
        is_first = state.is_first and not self._texts.piece(token, self._matchers[0].skips_special, False)
        return State(max(0, state.waiting - 1), is_first, tuple(nodes))

    def pieces(self, state: State, token: int) -> list[bytes]:
        """What each matcher reads of the token."""
        if state.waiting:
            return [b""] * len(self._matchers)
        return [self._texts.piece(token, each.skips_special, state.is_first) for each in self._matchers]

    def matched(self, state: State) -> list[int]:
        """For each matcher, how many of its last bytes may be the start of a stop string."""
        return [matcher.nodes[node].depth for matcher, node in zip(self._matchers, state.nodes, strict=True)]

    def completions(self, state: State | None) -> tuple[Completions, ...]:
        if state is None or state.waiting:
            return ()
        return tuple(
            Completions(
                matcher.strings, matcher.skips_special, state.is_first, matcher.nodes[node].remainders
            )
            for matcher, node in zip(self._matchers, state.nodes, strict=True)
        )


class Text:
    """One sequence's way towards its stop strings."""

    def __init__(self, stop_strings: StopStrings) -> None:
        self._stop_strings = stop_strings
        self._state = stop_strings.start
        #: For each matcher, the bytes that it had read before each token, and in all.
        self._offsets = [[0] for _ in self._state.nodes]

    def __len__(self) -> int:
        return len(self._offsets[0]) - 1

    def append(self, token: int) -> bool:
        """Whether `token` completes a stop string."""
        for offsets, piece in zip(self._offsets, self._stop_strings.pieces(self._state, token), strict=True):
            offsets.append(offsets[-1] + len(piece))
        state = self._stop_strings.after(self._state, token)
        self._state = state or self._state
        return state is None

    def decided(self) -> int:
        """How many tokens can be streamed: a stop string is cut with the tokens that began it."""
        pairs = zip(self._offsets, self._stop_strings.matched(self._state), strict=True)
        return min(bisect.bisect_right(offsets, offsets[-1] - matched) - 1 for offsets, matched in pairs)


def cut_at_stop(text: str, strings: Iterable[str], start: int, keeps_it: bool) -> tuple[str, str | None]:
    """`text` up to the first stop string that begins at `start` or later, and that string."""
    found = [(index, string) for string in strings if (index := text.find(string, start)) >= 0]
    if not found:
        return text, None
    index, string = min(found)
    return text[: index + len(string) * keeps_it], string


class _Node(NamedTuple):
    """The first `depth` bytes of the sorted strings `low:high`."""

    low: int
    high: int
    depth: int
    #: The node of their longest proper suffix; -1 for the root.
    fallback: int
    is_complete: bool
    #: The ends of strings that a text which has come here lacks, and that one token can supply.
    remainders: frozenset[bytes]


class _Matcher:
    """An Aho-Corasick automaton that makes a node only when a text first reaches it."""

    def __init__(self, strings: frozenset[bytes], skips_special: bool, vocabulary: Vocabulary) -> None:
        self.strings, self.skips_special = strings, skips_special
        self.nodes = [_Node(0, len(strings), 0, -1, False, frozenset())]
        self._sorted, self._vocabulary = sorted(strings), vocabulary
        self._edges: dict[tuple[int, int], int] = {}

    def after(self, node: int, byte: int) -> int:
        unknown = []
        while node >= 0 and (node, byte) not in self._edges:
            unknown.append(node)
            node = self.nodes[node].fallback
        reached = self._edges.get((node, byte), 0)
        for node in reversed(unknown):
            reached = self._edges[node, byte] = self._child(self.nodes[node], byte, reached)
        return reached

    def _child(self, parent: _Node, byte: int, fallback: int) -> int:
        """A new node, or `fallback` if no string goes on with this byte."""
        depth = parent.depth + 1
        low, high = (
            find(
                self._sorted,
                bytes([byte]),
                parent.low,
                parent.high,
                key=lambda string: string[depth - 1 : depth],
            )
            for find in (bisect.bisect_left, bisect.bisect_right)
        )
        if low == high:
            return fallback
        inherited, reach = self.nodes[fallback], depth + token_texts(self._vocabulary).longest
        ends = (string[depth:] for string in self._sorted[low:high] if depth < len(string) <= reach)
        own = frozenset(filter(self._vocabulary.starting_with, ends))
        is_complete = inherited.is_complete or len(self._sorted[low]) == depth
        remainders = own | inherited.remainders if own else inherited.remainders
        self.nodes.append(_Node(low, high, depth, fallback, is_complete, remainders))
        return len(self.nodes) - 1


#: All that ends one beam by way of a mask: its stop strings, and its stop tokens if they are many.
MaskKey = tuple[tuple[Completions, ...], frozenset[int]]


class EndingMasks:
    """One engine's most recent masks."""

    def __init__(self, device: torch.device) -> None:
        containing = functools.lru_cache(_CACHED_MASKS // 8)(_containing)

        def build(
            vocabulary: Vocabulary | None, completions: tuple[Completions, ...], size: int
        ) -> torch.Tensor:
            mask = np.zeros(size, dtype=bool)
            for strings, skips_special, is_first, remainders in completions:
                assert vocabulary is not None
                found = containing(vocabulary, strings, is_first).copy()
                for remainder in remainders:
                    found[vocabulary.starting_with(remainder)] = True
                if skips_special:
                    found[list(token_texts(vocabulary).special)] = False
                mask[: len(found)] |= found[:size]
            return upload(mask, device)

        self._device, self._of_strings = device, functools.lru_cache(_CACHED_MASKS)(build)
        #: By the `id` of a request's stop tokens, until they go: they are too large to keep or to compare.
        self._of_tokens: dict[int, torch.Tensor] = {}

    def get(self, vocabulary: Vocabulary | None, key: MaskKey, size: int) -> torch.Tensor:
        """Bool [size] on the device, where `size` is the logits' length."""
        completions, stop_tokens = key
        if not stop_tokens:
            return self._of_strings(vocabulary, completions, size)
        if (mask := self._of_tokens.get(id(stop_tokens))) is None:
            tokens, flags = np.fromiter(stop_tokens, np.int64), np.zeros(size, dtype=bool)
            flags[tokens[tokens < size]] = True
            mask = self._of_tokens[id(stop_tokens)] = upload(flags, self._device)
            weakref.finalize(stop_tokens, self._of_tokens.pop, id(stop_tokens))
        return mask | self._of_strings(vocabulary, completions, size) if completions else mask


def _containing(vocabulary: Vocabulary, strings: frozenset[bytes], is_first: bool) -> np.ndarray:
    texts = token_texts(vocabulary)
    found = np.zeros(len(texts.pieces), dtype=bool)
    for string in strings:
        found[texts.containing(string, is_first)] = True
    return found
