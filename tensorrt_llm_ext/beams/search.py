"""One request's search, as the host sees it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..vocabulary import Vocabulary
from . import news
from .news import Ending, Progress
from .options import SearchOptions
from .stop_strings import MaskKey, State, StopStrings, Text
from .trellis import Hypothesis, Path, Trellis

_SOME_ENDED, _DONE, _NOT_A_NUMBER = (
    int(flag) for flag in (Progress.SOME_ENDED, Progress.DONE, Progress.NOT_A_NUMBER)
)

#: The likeliest tokens of each source beam at one step, and their log-probabilities: [beams, count] each.
Alternatives = tuple[np.ndarray, np.ndarray]
#: {token: (log-probability, rank or None)}, with the chosen token first.
Position = dict[int, tuple[float, int | None]]


@dataclass
class BeamOutput:
    #: With the token that ended it.
    token_ids: list[int]
    #: The beam whose logits each token was chosen from.
    sources: list[int]
    cumulative_logprob: float
    #: None unless asked for.
    logprobs: list[Position] | None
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
        #: Its ending tokens, if they are too many for the step's list.
        self.masked_endings = frozenset(() if options.listed_ending_ids else options.ending_ids)
        self.stop_strings: StopStrings | None = None
        #: Per beam; None for one that is dead.
        self._stop_states: list[State | None] = []
        self._shared_text: Text | None = None
        if options.stop_strings:
            if vocabulary is None:
                raise ValueError("stop strings need a tokenizer, and the engine has none; use stop_token_ids")
            self.stop_strings = StopStrings(
                options.stop_strings, vocabulary, options.skip_special_tokens, options.min_tokens
            )
            self._stop_states = [self.stop_strings.start] * options.width
            self._shared_text = Text(self.stop_strings)
        self._shared_logprobs: list[Position] = []
        self._alternatives: list[Alternatives] = []

    def record(self, step: np.ndarray, progress: int, alternatives: Alternatives | None = None) -> None:
        """Takes one step's news, [FIELDS, width]."""
        if self.masked_endings:  # the step takes all that a mask ends for a stop string
            is_token = [token in self.masked_endings for token in step[news.END_TOKEN].tolist()]
            step[news.END_KIND, (step[news.END_KIND] == Ending.STRING) & is_token] = Ending.TOKEN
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
            states, after = self._stop_states, self.stop_strings.after
            self._stop_states = [
                after(state, token) if alive and (state := states[source]) else None
                for token, source, alive in zip(*self.trellis.newest(), strict=True)
            ]

    @property
    def needs_masks(self) -> bool:
        return bool(self.stop_strings or self.masked_endings)

    def mask_keys(self) -> list[MaskKey]:
        """Per beam, for `EndingMasks`."""
        if self.stop_strings is None:
            return [((), self.masked_endings)] * self.options.width
        return [(self.stop_strings.completions(state), self.masked_endings) for state in self._stop_states]

    def outputs(self) -> list[BeamOutput]:
        """The answer, best first. Before the search is done: the best that it has, for an aborted request."""
        hypotheses = self.trellis.pool if self.done else self.trellis.best_so_far()
        hypotheses = hypotheses[: self.options.returned]
        return list(map(self._output, hypotheses, self.trellis.paths(hypotheses)))

    def settled_length(self) -> int:
        """How many first tokens of every output are already certain, while the search is not done."""
        tokens, text = self.trellis.shared_prefix().tokens, self._shared_text
        if text is None:
            return len(tokens)
        for token in tokens[len(text) :]:
            text.append(token)
        return text.decided()

    def prefix(self, length: int) -> BeamOutput:
        """For streaming: the first `length` of the settled tokens.

        Each position's log-probabilities are worked out once, and must not be changed.
        """
        path, logprobs = self.trellis.shared_prefix(), None
        if self.options.logprobs is not None:
            known = self._shared_logprobs
            known += [self._position(path, step) for step in range(len(known), length)]
            logprobs = known[:length]
        total = path.totals[length - 1] if length else 0.0
        return BeamOutput(path.tokens[:length], path.sources[:length], total, logprobs, Ending.NONE)

    def _output(self, hypothesis: Hypothesis, path: Path) -> BeamOutput:
        logprobs = None
        if self.options.logprobs is not None:
            logprobs = [self._position(path, step) for step in range(hypothesis.length)]
        total = hypothesis.cumulative_logprob
        return BeamOutput(path.tokens, path.sources, total, logprobs, hypothesis.ending)

    def _position(self, path: Path, step: int) -> Position:
        token, source = path.tokens[step], path.sources[step]
        log_prob = path.totals[step] - (path.totals[step - 1] if step else 0.0)
        entries: Position = {token: (log_prob, None)}
        if self._alternatives:
            tokens, log_probs = (values[source].tolist() for values in self._alternatives[step])
            for rank, (other, value) in enumerate(zip(tokens, log_probs, strict=True), 1):
                if value > -np.inf:
                    entries[other] = (log_prob if other == token else value, rank)
        return entries
