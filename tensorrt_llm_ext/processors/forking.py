"""Gives each new beam a matcher of its own, at a cost that does not grow with the history.

Copying a matcher copies all that it has parsed. But for every beam that forks another is dropped, which
usually parted from it only a few tokens ago: its matcher is rolled back to there and fed the difference.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from .libraries import Matcher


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
    if waiting:
        farthest = int(length / heirs[next(iter(waiting))].tokens_per_replay)
        spares = [(m, paths[beam]) for beam, m in enumerate(matchers) if m and beam not in first_heirs]
        for distance in range(1, farthest + 1):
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
        heirs[index] = heirs[index].copy()
    return heirs


def _replay(matcher: Matcher, path: Path, distance: int) -> bool:
    tokens = []
    for _ in range(distance):
        token, path = path
        tokens.append(token)
    return matcher.roll_back(distance) and all(map(matcher.accept, reversed(tokens)))
