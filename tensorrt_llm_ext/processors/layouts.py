"""Keeps beams that differ only in JSON's white space from crowding out those that differ in content.

No text becomes illegal: of two ways to the same content, the search goes on with the likelier.
"""

from __future__ import annotations

import functools
import operator
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .rule import Move

_OUTSIDE, _IN_STRING, _ESCAPED = range(3)
_SPACE = b" \t\n\r"
#: A token that could start outside a string.
_STRUCTURAL = re.compile(
    rb'[][{}:,\s\d.eE+-]*(?:".*|(?:t|tr|tru|true|f|fa|fal|fals|false|n|nu|nul|null)\W*)?', re.S
)
#: Two layouts of the same content are compared while they lie within this many tokens of each other.
_TRAIL = 16
_IS_BEATEN = operator.attrgetter("is_beaten")
_MODULUS = 2**127 - 2721  # a prime


def extended(text: int, piece: bytes) -> int:
    """A hash of a text, starting from 1, that is the same however the text is split."""
    return (text << 8 * len(piece) | int.from_bytes(piece, "big")) % _MODULUS


@functools.lru_cache(8192)
def _read(piece: bytes, place: int) -> tuple[bytes, int]:
    """The piece without white space outside strings, and the place after it."""
    content = bytearray()
    for byte in piece:
        if place != _OUTSIDE or byte not in _SPACE:
            content.append(byte)
        if place == _ESCAPED:
            place = _IN_STRING
        elif byte == ord('"'):
            place = _IN_STRING - place
        elif byte == ord("\\") and place == _IN_STRING:
            place = _ESCAPED
    return bytes(content), place


class Alike(NamedTuple):
    """The tokens that add the same content as another, group by group. Each is [tokens]."""

    tokens: np.ndarray
    groups: np.ndarray
    #: Where a mask has them.
    bytes: np.ndarray
    bits: np.ndarray

    def among(self, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and groups that uint8 [bytes] allows."""
        is_legal = (mask.take(self.bytes, mode="clip") & self.bits).astype(bool) & (self.bytes < len(mask))
        return self.tokens[is_legal], self.groups[is_legal]


def alike_tokens(pieces: list[bytes]) -> list[Alike]:
    """By place."""
    candidates = [
        (i, piece) for i, piece in enumerate(pieces) if b'"' in piece or _STRUCTURAL.fullmatch(piece)
    ]
    tables = []
    for place in (_OUTSIDE, _IN_STRING, _ESCAPED):
        groups: dict[bytes, list[int]] = {}
        for token, piece in candidates:
            if piece:
                groups.setdefault(_read(piece, place)[0], []).append(token)
        pairs = [(t, number) for number, group in enumerate(groups.values()) if len(group) > 1 for t in group]
        tokens, numbers = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
        tables.append(Alike(tokens, numbers, tokens >> 3, (1 << (tokens & 7)).astype(np.uint8)))
    return tables


@dataclass(slots=True)
class _Arrival:
    """A beam's first reaching some content."""

    score: float
    is_beaten: bool = False


class Layouts:
    """One request's beams, by their content."""

    def __init__(self) -> None:
        #: Per beam: a hash of its content, whether it is in a string, and its latest arrivals.
        self.contents, self.places = [1], [_OUTSIDE]
        self._trails: list[tuple[_Arrival, ...]] = [()]
        self._best: dict[int, _Arrival] = {}

    def advance(self, move: Move, pieces: list[bytes]) -> None:
        contents, places, trails = [], [], []
        for source, piece, score in zip(move.sources, pieces, move.scores, strict=True):
            added, place = _read(piece, self.places[source])
            content, trail = extended(self.contents[source], added), self._trails[source]
            if added:
                arrival = _Arrival(score)
                if (rival := self._best.setdefault(content, arrival)).score < score:
                    rival.is_beaten, self._best[content] = True, arrival
                elif rival is not arrival:
                    arrival.is_beaten = True
                trail = (arrival, *trail[: _TRAIL - 1])
            contents.append(content)
            places.append(place)
            trails.append(trail)
        self.contents, self.places, self._trails = contents, places, trails

    def beaten(self) -> list[int]:
        """The beams whose content another has reached with a better score. The best beam always stays."""
        return [beam for beam, trail in enumerate(self._trails) if beam and any(map(_IS_BEATEN, trail))]
