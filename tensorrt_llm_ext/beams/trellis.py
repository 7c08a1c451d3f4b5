"""One request's steps on the host, and the hypotheses that they spell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from . import news
from .news import Ending
from .options import SearchOptions

_ENDINGS = {ending.value: ending for ending in Ending}


class Path(NamedTuple):
    tokens: list[int]
    #: The beam whose logits each token was chosen from.
    sources: list[int]
    #: The sum of the log-probabilities up to each token.
    totals: list[float]


class Hypothesis(NamedTuple):
    """A sequence that has ended, or with `Ending.NONE` a live one."""

    length: int
    last_token: int
    last_source: int
    cumulative_logprob: float
    #: What hypotheses are ranked by: `cumulative_logprob` with the length penalty.
    score: float
    ending: Ending


class Trellis:
    """Appending a step costs the same at any length; histories are worked out only when asked for."""

    def __init__(self, options: SearchOptions) -> None:
        self._options = options
        #: One block of news [FIELDS, width] per step.
        self.steps: list[np.ndarray] = []
        #: The best finished hypotheses, best first.
        self.pool: list[Hypothesis] = []
        self._histories = np.zeros((options.width, 0), dtype=np.int32)
        self._shared = Path([], [], [])
        #: Per step, the beams that some hypothesis descends from, each with its number of heirs; and the
        #: (step, beam) at which each hypothesis joins them. Kept only for streams.
        self._heirs: list[dict[int, int]] = []
        self._tips: list[tuple[int, int]] = []

    def append(self, step: np.ndarray, some_ended: bool) -> None:
        self.steps.append(step)
        if some_ended:
            kinds, tokens, sources = step[[news.END_KIND, news.END_TOKEN, news.END_SOURCE]]
            ended = np.flatnonzero(kinds)
            endings = [_ENDINGS[kind] for kind in kinds[ended].tolist()]
            self.pool += self._hypotheses(tokens[ended], sources[ended], step[news.END_SCORE, ended], endings)
            self.pool = _ranked(self.pool)[: self._options.width]

    def newest(self) -> tuple[list[int], list[int], list[bool]]:
        """The last step's token, source and liveness, per beam."""
        step = self.steps[-1]
        return step[news.TOKEN].tolist(), step[news.SOURCE].tolist(), self._alive().tolist()

    def histories(self) -> np.ndarray:
        """Each beam's generated tokens, [width, steps]."""
        for step in self.steps[self._histories.shape[1] :]:
            self._histories = np.column_stack((self._histories[step[news.SOURCE]], step[news.TOKEN]))
        return self._histories

    def live(self) -> list[Hypothesis]:
        if not self.steps:
            return []
        tokens, sources, totals = self.steps[-1][[news.TOKEN, news.SOURCE, news.SCORE]][:, self._alive()]
        return self._hypotheses(tokens, sources, totals, [Ending.NONE] * len(tokens))

    def paths(self, hypotheses: Sequence[Hypothesis]) -> list[Path]:
        """Traces them back all at once, since a wide search returns hundreds."""
        if not hypotheses:
            return []
        lengths, last_tokens, last_sources, last_totals, *_ = zip(*hypotheses, strict=True)
        beams, lasts = np.array(last_sources), np.array(lengths) - 1
        found = np.empty((max(lengths), news.FIELDS, len(beams)), dtype=np.int32)
        shortest = min(lengths)
        for index in range(len(found) - 2, -1, -1):
            found[index] = taken = self.steps[index].take(beams, axis=1)
            parents = taken[news.SOURCE]
            beams = parents if index < shortest - 1 else np.where(index < lasts, parents, beams)
        tokens, sources, totals = (found[:, field].T for field in (news.TOKEN, news.SOURCE, news.SCORE))
        totals, ends = totals.view(np.float32), (np.arange(len(beams)), lasts)
        tokens[ends], sources[ends], totals[ends] = last_tokens, last_sources, last_totals
        paths = list(map(Path, tokens.tolist(), sources.tolist(), totals.tolist()))
        for index in np.flatnonzero(lasts < len(found) - 1).tolist():
            for column in paths[index]:
                del column[lengths[index] :]
        return paths

    def best_so_far(self) -> list[Hypothesis]:
        """Finished and live hypotheses together, best first."""
        return _ranked(self.pool + self.live())

    def shared_prefix(self) -> Path:
        """The first tokens that all live and finished hypotheses share. No later step can change those.

        It grows in place, at a cost in line with the steps since the last call.
        """
        steps, shared = self.steps, self._shared
        self._heirs += [{} for _ in range(len(steps) - len(self._heirs))]
        tips = [(len(steps) - 1, beam) for beam in np.flatnonzero(self._alive()).tolist()]
        tips += [(hypothesis.length - 2, hypothesis.last_source) for hypothesis in self.pool]
        for change, some in ((1, tips), (-1, self._tips)):
            for step, beam in some:
                self._count_heir(step, beam, change)
        self._tips = tips
        limit = min((hypothesis.length - 1 for hypothesis in self.pool), default=len(steps))
        while (step := len(shared.tokens)) < limit and len(self._heirs[step]) == 1:
            (beam,) = self._heirs[step]
            shared.tokens.append(steps[step].item(news.TOKEN, beam))
            shared.sources.append(steps[step].item(news.SOURCE, beam))
            shared.totals.append(steps[step].view(np.float32).item(news.SCORE, beam))
        return shared

    def _count_heir(self, step: int, beam: int, change: int) -> None:
        """A beam that gains its first heir, or loses its last, changes its source's count in turn."""
        while step >= 0:
            heirs = self._heirs[step]
            before = heirs.pop(beam, 0)
            if after := before + change:
                heirs[beam] = after
            if before and after:
                return
            step, beam = step - 1, self.steps[step].item(news.SOURCE, beam)

    def _alive(self) -> np.ndarray:
        return self.steps[-1][news.SCORE].view(np.float32) > -np.inf

    def _hypotheses(
        self, tokens: np.ndarray, sources: np.ndarray, totals: np.ndarray, endings: list[Ending]
    ) -> list[Hypothesis]:
        """Of the last step. `totals` holds the bits of float32s."""
        length, totals = len(self.steps), np.ascontiguousarray(totals).view(np.float32)
        with np.errstate(all="ignore"):  # in float32, as the device ranks its pool
            scores = totals / np.float32(length) ** np.float32(self._options.length_penalty)
        columns = (each.tolist() for each in (tokens, sources, totals, scores))
        return list(map(Hypothesis, [length] * len(endings), *columns, endings))


def _ranked(hypotheses: list[Hypothesis]) -> list[Hypothesis]:
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)
