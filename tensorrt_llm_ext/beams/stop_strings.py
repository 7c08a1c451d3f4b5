"""Finds, before a step, the tokens that would complete a stop string on each beam.

The step can then end those candidates on the device, exactly as it ends one on the end token.
"""

from __future__ import annotations

import functools

import torch

from ..transfer import to_device
from ..vocabulary import Vocabulary

#: The stop strings, and the ends of them that a beam's text has yet to supply.
MaskKey = tuple[tuple[bytes, ...], frozenset[bytes]]


class StopStrings:
    """Follows the end of each beam's text for one request."""

    def __init__(self, strings: tuple[str, ...], width: int, vocabulary: Vocabulary) -> None:
        self._strings = tuple(string.encode() for string in strings)
        self._pieces = vocabulary.pieces
        self._longest = max(map(len, self._strings))
        self._tails = [b""] * width

    def advance(self, tokens: list[int], sources: list[int]) -> None:
        pieces = map(self._piece, tokens)
        self._tails = [
            (self._tails[source] + piece)[-self._longest :]
            for source, piece in zip(sources, pieces, strict=True)
        ]

    def mask_keys(self) -> list[MaskKey]:
        return [(self._strings, self._remainders(tail)) for tail in self._tails]

    def undecided(self, tokens: list[int]) -> int:
        """How many of the last tokens overlap what may turn out to be the start of a stop string."""
        text, count = b"", 0
        for taken, piece in enumerate(map(self._piece, reversed(tokens)), 1):
            if len(text) >= self._longest:
                break
            text = piece + text
            if any(
                string.startswith(text[start:]) for start in range(len(piece)) for string in self._strings
            ):
                count = taken
        return count

    def _piece(self, token: int) -> bytes:
        return self._pieces[token] if token < len(self._pieces) else b""  # logits may be padded

    def _remainders(self, tail: bytes) -> frozenset[bytes]:
        return frozenset(
            string[split:]
            for string in self._strings
            for split in range(1, len(string))
            if tail.endswith(string[:split])
        )


@functools.lru_cache(maxsize=256)
def ending_mask(vocabulary: Vocabulary, key: MaskKey, vocab_size: int, device: torch.device) -> torch.Tensor:
    """bool [vocab_size]: the tokens that hold a whole stop string, or start with a remainder."""
    strings, remainders = key
    if remainders:
        mask = ending_mask(vocabulary, (strings, frozenset()), vocab_size, device).clone()
        tokens = [token for remainder in remainders for token in vocabulary.starting_with(remainder)]
    else:
        mask = torch.zeros(vocab_size, dtype=torch.bool, device=device)
        tokens = [token for string in strings for token in vocabulary.containing(string)]
    return mask.index_fill_(0, to_device([t for t in tokens if t < vocab_size], torch.int64, device), True)
