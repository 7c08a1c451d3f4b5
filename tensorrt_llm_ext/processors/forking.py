"""Gives each new beam a matcher of its own, at a cost that does not grow with the history.

Copying a matcher copies all that it has parsed. But for every beam that forks another is dropped, which
usually parted from it only a few tokens ago: its matcher is rolled back to there and fed the difference.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NamedTuple

#: Replaying a token costs about as much as copying this many.
_TOKENS_PER_REPLAY = 32


class Path(NamedTuple):
    """A beam's tokens, newest first. Beams share the very nodes that they have in common."""

    token: int
    before: Any


def inherit_matchers(matchers: list[Any], paths: list[Any], sources: Sequence[int], length: int) -> list[Any]:
    """For each new beam, a matcher in its source's state. Every path is `length` tokens long."""
    heirs = [matchers[source] for source in sources]
    first_heirs = {source: index for index, source in reversed(list(enumerate(sources)))}
    #: The beams that still share a matcher, and how far back each has been followed.
    waiting = {i: paths[source] for i, source in enumerate(sources) if first_heirs[source] != i and heirs[i]}
    if waiting and _can_roll_back():
        spares = [(m, paths[beam]) for beam, m in enumerate(matchers) if m and beam not in first_heirs]
        for distance in range(1, length // _TOKENS_PER_REPLAY + 1):
            if not (waiting and spares):
                break
            parted_at: dict[int, list[Any]] = {}
            for matcher, path in spares:
                parted_at.setdefault(id(path.before), []).append((matcher, path.before))
            for index, path in list(waiting.items()):
                waiting[index] = path.before
                nearest = parted_at.get(id(path.before))
                if nearest and _replay(spare := nearest.pop()[0], paths[sources[index]], distance):
                    heirs[index] = spare
                    del waiting[index]
            spares = [spare for group in parted_at.values() for spare in group]
    for index in waiting:
        heirs[index] = heirs[index].deep_copy()
    return heirs


def _replay(matcher: Any, path: Path, distance: int) -> bool:
    """False for a grammar that can't be rolled back, such as one with `stop=` or `max_tokens=`."""
    tokens = []
    for _ in range(distance):
        token, path = path
        tokens.append(token)
    matcher.rollback(distance)
    return not matcher.is_error() and matcher.try_consume_tokens(tokens[::-1]) == distance


@functools.cache
def _can_roll_back() -> bool:
    """Checked against copying only for the releases that TensorRT-LLM pins. Later ones copy."""
    return metadata.version("llguidance").startswith("0.")
