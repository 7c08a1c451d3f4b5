"""One request's search, as the host sees it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..vocabulary import Vocabulary
from .news import Ending, Progress
from .options import SearchOptions
from .stop_strings import StopStrings
from .trellis import Hypothesis, Trellis

_SOME_ENDED, _DONE, _NOT_A_NUMBER = (
    int(flag) for flag in (Progress.SOME_ENDED, Progress.DONE, Progress.NOT_A_NUMBER)
)

#: The likeliest tokens of each source beam at one step, and their log-probabilities: [beams, count] each.
Alternatives = tuple[np.ndarray, np.ndarray]


@dataclass
class BeamOutput:
    #: With the token that ended it.
    token_ids: list[int]
    #: The beam whose logits each token was chosen from.
    sources: list[int]
    cumulative_logprob: float
    #: Per position, {token: (log-probability, rank or None)} with the chosen token first. None unless asked.
    logprobs: list[dict[int, tuple[float, int | None]]] | None
    ending: Ending


class Search:
    def __init__(
        self,
        options: SearchOptions,
        prompt_len: int,
        max_new_tokens: int,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self.options = options
        self.prompt_len = prompt_len
        self.max_new_tokens = max_new_tokens
        self.trellis = Trellis(options)
        self.done = False
        #: Why the search can give no answer; comes with `done`.
        self.failure: str | None = None
        self.candidates_per_beam = options.candidates_per_beam
        self.stop_strings: StopStrings | None = None
        if options.stop_strings:
            if vocabulary is None:
                raise ValueError("stop strings need a tokenizer, and the engine has none; use stop_token_ids")
            self.stop_strings = StopStrings(options.stop_strings, options.width, vocabulary)
        self._alternatives: list[Alternatives] = []

    def record(self, step: np.ndarray, progress: int, alternatives: Alternatives | None = None) -> None:
        """Takes one step's news, [FIELDS, width]."""
        self.trellis.append(step, bool(progress & _SOME_ENDED))
        if alternatives is not None:
            self._alternatives.append(alternatives)
        if progress & _DONE:
            self.done = True
            if progress & _NOT_A_NUMBER:
                self.failure = f"the logits hold NaN or +inf at generated token {len(self.trellis.steps)}"
            elif not self.trellis.pool and self.trellis.live():
                self.failure = f"length_penalty {self.options.length_penalty} takes the scores beyond float32"
            elif not self.trellis.pool:
                self.failure = f"no legal token is left at generated token {len(self.trellis.steps)}"
        elif self.stop_strings:
            self.stop_strings.advance(*self.trellis.newest()[:2])

    def outputs(self) -> list[BeamOutput]:
        """The answer, best first. Before the search is done: the best that it has, for an aborted request."""
        hypotheses = self.trellis.pool if self.done else self.trellis.best_so_far()
        return [
            self._output(hypothesis, hypothesis.length) for hypothesis in hypotheses[: self.options.returned]
        ]

    def settled_length(self) -> int:
        """How many first tokens of every output are already certain, while the search is not done."""
        shared = self.trellis.shared_prefix()
        # A stop string is cut from the output with the tokens that began it, so those can't be sent yet.
        return len(shared) - (self.stop_strings.undecided(shared) if self.stop_strings else 0)

    def prefix(self, length: int) -> BeamOutput:
        """The first `length` tokens that all outputs share, for streaming."""
        return self._output(self.trellis.live()[0], length)

    def _output(self, hypothesis: Hypothesis, length: int) -> BeamOutput:
        path = hypothesis.path
        tokens, sources, log_probs = path.tokens[:length], path.sources[:length], path.log_probs[:length]
        total = hypothesis.cumulative_logprob if length == hypothesis.length else sum(log_probs)
        logprobs = None
        if self.options.logprobs is not None:
            logprobs = [
                self._position(step, *chosen)
                for step, chosen in enumerate(zip(tokens, sources, log_probs, strict=True))
            ]
        return BeamOutput(tokens, sources, total, logprobs, hypothesis.ending)

    def _position(
        self, step: int, token: int, source: int, log_prob: float
    ) -> dict[int, tuple[float, int | None]]:
        entries: dict[int, tuple[float, int | None]] = {token: (log_prob, None)}
        if self._alternatives:
            tokens, log_probs = (values[source].tolist() for values in self._alternatives[step])
            for rank, (other, value) in enumerate(zip(tokens, log_probs, strict=True), 1):
                if value > -np.inf:
                    entries[other] = (log_prob if other == token else value, rank)
        return entries
