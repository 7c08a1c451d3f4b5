"""Which passes are faster with shared-prompt attention, by a model fitted to timings taken at start-up."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

#: The fit is rough, so a close call goes to the engine's own attention.
_MARGIN = 0.9


class Load(NamedTuple):
    """Requests of one width, whose rows each attend to `shared` common tokens and `own` others."""

    requests: int
    width: int
    shared: int
    own: int

    def within(self, rows: int, length: int) -> Load:
        width, own = min(self.width, rows), min(self.own, length // 2)
        return Load(min(self.requests, rows // width), width, min(self.shared, length - own), own)


#: Between them, each of `_terms` is most of the time somewhere.
PROBES = (
    Load(1, 2, 32, 1), Load(1, 4, 2048, 1), Load(1, 4, 32, 512), Load(2, 128, 32, 1), Load(2, 128, 2048, 1),
    Load(16, 4, 512, 1), Load(16, 2, 2048, 1), Load(16, 4, 32, 256), Load(8, 32, 512, 32),
)  # fmt: skip


class Saving(NamedTuple):
    #: Seconds for each of `_terms`.
    native: list[float]
    ours: list[float]
    #: The host's seconds to launch ours, which a pass with prompts pays on top of the op's launches.
    launching: float

    @classmethod
    def fitted(
        cls, loads: Sequence[Load], native: Sequence[float], ours: Sequence[float], launching: float
    ) -> Saving:
        terms = np.array([_terms([load]) for load in loads], dtype=float)
        return cls(_fit(terms, np.array(native)), _fit(terms, np.array(ours)), launching)

    @classmethod
    def total(cls, of_ranks: Sequence[Saving]) -> Saving:
        native, ours, launching = (np.sum(part, axis=0).tolist() for part in zip(*of_ranks, strict=True))
        return cls(native, ours, launching)

    def seconds(self, loads: Sequence[Load]) -> tuple[float, float]:
        """With the engine's attention, and with ours."""
        terms = _terms(loads)
        return sum(map(operator.mul, terms, self.native)), sum(map(operator.mul, terms, self.ours))

    def pays(self, loads: Sequence[Load], beside_prompts: bool) -> bool:
        native, ours = self.seconds(loads)
        return ours + self.launching * beside_prompts < _MARGIN * native


def _terms(loads: Sequence[Load]) -> tuple[int, ...]:
    """A launch; rows; common tokens, once and for every row; own tokens, in all and of the longest row."""
    rows = once = for_each = owned = longest = 0
    for requests, width, shared, own in loads:
        rows += requests * width
        once += requests * shared
        for_each += requests * width * shared
        owned += requests * width * own
        longest = max(longest, own)
    return 1, rows, once, for_each, owned, longest


def _fit(terms: np.ndarray, seconds: np.ndarray) -> list[float]:
    """The least relative error with no cost below 0, as one would make large passes look free."""
    relative, kept = terms / seconds[:, None], np.ones(terms.shape[1], dtype=bool)
    sizes = np.linalg.norm(relative, axis=0)
    while True:
        costs = np.zeros(len(kept))
        costs[kept] = np.linalg.lstsq((relative / sizes)[:, kept], np.ones(len(seconds)), rcond=None)[0]
        if costs.min() >= 0:
            return (costs / sizes).tolist()
        kept[costs.argmin()] = False
