"""Gives each new beam a matcher of its own, at a cost that does not grow with the history.

Copying a matcher copies all that it has parsed. But for every beam that forks another has been dropped, which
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
    length: int


class Forks:
    """One request's. It never holds more matchers than were once in use together."""

    def __init__(self) -> None:
        self._paths = [Path(-1, None, 0)]
        self._spares: dict[Matcher, Path] = {}

    def heirs(self, matchers: list[Any], sources: Sequence[int], tokens: Sequence[int]) -> list[Any]:
        """For each new beam, a matcher in its source's state, which the caller must feed its token."""
        paths, length = self._paths, self._paths[0].length
        self._paths = [Path(token, paths[s], length + 1) for token, s in zip(tokens, sources, strict=True)]
        heirs, unclaimed = [matchers[source] for source in sources], dict(enumerate(matchers))
        #: The beams that still share a matcher, and how far back each has been followed.
        waiting = {i: paths[s] for i, s in enumerate(sources) if not unclaimed.pop(s, None) and heirs[i]}
        self._spares.update((matcher, paths[beam]) for beam, matcher in unclaimed.items() if matcher)
        farthest = int(length / heirs[next(iter(waiting))].tokens_per_replay) if waiting else 0
        spares = [*self._spares.items()]
        for common in range(length - 1, length - 1 - farthest, -1):
            if not (waiting and spares):
                break
            parted_at: dict[int, list[tuple[Matcher, Path]]] = {}
            for matcher, path in spares:
                path = path.before if path.length > common else path
                parted_at.setdefault(id(path), []).append((matcher, path))
            for index, path in list(waiting.items()):
                waiting[index] = path.before
                if nearest := parted_at.get(id(path.before)):
                    spare = nearest.pop()[0]
                    if _replay(spare, self._spares.pop(spare), paths[sources[index]], common):
                        heirs[index] = spare
                        del waiting[index]
            spares = [spare for group in parted_at.values() for spare in group]
        for index in waiting:
            heirs[index] = heirs[index].copy()
            if self._spares:
                del self._spares[next(iter(self._spares))]
        return heirs


def _replay(matcher: Matcher, old: Path, new: Path, common: int) -> bool:
    tokens = []
    while new.length > common:
        token, new, _ = new
        tokens.append(token)
    return matcher.roll_back(old.length - common) and all(map(matcher.accept, reversed(tokens)))
