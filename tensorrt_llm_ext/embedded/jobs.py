"""What the engine schedules: a beam search, or one greedy or sampled sequence."""

from __future__ import annotations

import abc
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..beams.news import Ending
from ..beams.options import search_options
from ..beams.search import BeamOutput, Position, Search
from ..beams.stop_strings import StopStrings, Text
from ..processors.chain import Chain
from ..processors.plan import Plan
from ..prompts.rows import Rows
from ..vocabulary import Vocabulary
from . import sampling
from .attention import Span
from .params import SamplingParams, is_greedy, is_scored, stop_strings


@dataclass
class Request:
    id: int
    prompt: list[int]
    params: SamplingParams
    max_new_tokens: int
    plan: Plan | None

    def chain(self, vocabulary: Vocabulary | None, search: Search | None = None) -> Chain | None:
        return Chain(self.plan, self.prompt, self.id, vocabulary, search) if self.plan else None


class Job(abc.ABC):
    """Its cache cells hold the prompt once, then `width` tokens for each step."""

    def __init__(self, request: Request, rows: Rows | None, width: int) -> None:
        self.request = request
        self.rows = rows
        self.width = width
        self.chain: Chain | None = None
        self.slot = -1
        self.cells = np.zeros(0, dtype=np.int64)
        self.prefilled = 0
        #: Set when it leaves the engine: done, failed or aborted.
        self.finished = False
        self.failure: str | None = None
        #: Kept only if asked for. Per piece of the prompt [tokens, vocab], and per step [beams, vocab].
        self.context_logits: list[Tensor] = []
        self.step_logits: list[Tensor] = []

    @property
    def cells_needed(self) -> int:
        return cells_needed(len(self.request.prompt), self.request.max_new_tokens, self.width)

    @property
    def prompt_left(self) -> int:
        return len(self.request.prompt) - self.prefilled

    @property
    def logit_rows(self) -> int:
        """Those that its next token is chosen from: one after the prompt, and then one for each beam."""
        return self.width if self.steps else 1

    @property
    def keeps_context_logits(self) -> bool:
        return bool(self.request.params.return_context_logits or self.request.params.prompt_logprobs)

    def prompt_span(self, count: int) -> Span:
        begin, end = self.prefilled, self.prefilled + count
        logits = count if self.keeps_context_logits else int(count == self.prompt_left)
        return Span(
            self.request.prompt[begin:end], range(begin, end), self.cells[:end], None, logits, self.rows
        )

    @abc.abstractmethod
    def beam_span(self) -> Span:
        """The newest token of each beam."""

    @property
    @abc.abstractmethod
    def steps(self) -> int: ...

    @property
    @abc.abstractmethod
    def done(self) -> bool: ...

    @abc.abstractmethod
    def outputs(self) -> list[BeamOutput]:
        """The answer, or for an aborted job the best that it has."""

    @abc.abstractmethod
    def settled(self) -> list[BeamOutput]:
        """While it runs: the start of each output that nothing can change any more."""


def cells_needed(prompt_len: int, max_new_tokens: int, width: int) -> int:
    return prompt_len + width * (max_new_tokens - 1)  # the last token is never fed back


class BeamJob(Job):
    def __init__(self, request: Request, rows: Rows | None, vocabulary: Vocabulary | None) -> None:
        options = search_options(request.params)
        super().__init__(request, rows, options.width)
        self.search = Search(options, len(request.prompt), request.max_new_tokens, vocabulary)
        self.chain = request.chain(vocabulary, self.search)
        #: [width, steps]: the beam whose cell holds each generated position. The engine keeps it current.
        self.table = np.zeros((self.width, 0), dtype=np.int32)

    def beam_span(self) -> Span:
        prompt_len, steps = len(self.request.prompt), self.steps
        history = prompt_len + np.arange(steps) * self.width + self.table  # [width, steps], into `cells`
        visible = np.zeros((self.width, prompt_len + steps * self.width), dtype=bool)
        visible[:, :prompt_len] = True
        np.put_along_axis(visible, history, True, axis=1)
        # Beams soon share their ancestors, so most cells belong to none of them and need not be read.
        in_use = np.flatnonzero(visible.any(axis=0))
        tokens, positions = self.search.trellis.newest()[0], [prompt_len + steps - 1] * self.width
        return Span(tokens, positions, self.cells[in_use], visible[:, in_use], self.width)

    @property
    def steps(self) -> int:
        return len(self.search.trellis.steps)

    @property
    def done(self) -> bool:
        return self.search.done

    def outputs(self) -> list[BeamOutput]:
        return self.search.outputs()

    def settled(self) -> list[BeamOutput]:
        if not self.steps:
            return []
        return [self.search.prefix(self.search.settled_length())] * self.search.options.returned


def samples(request: Request, rows: Rows | None, vocabulary: Vocabulary | None) -> list[Job]:
    """The jobs of a request of width 1. They share its stops, which may be large."""
    params, matcher = request.params, None
    if vocabulary and (strings := stop_strings(params)):
        matcher = StopStrings(strings, vocabulary, params.skip_special_tokens, max(0, params.min_tokens or 0))
    tokens = frozenset(() if params.ignore_eos else params.stop_token_ids or ())
    return [
        SingleJob(request, rows, vocabulary, index, tokens, matcher) for index in range(params.best_of or 1)
    ]


class SingleJob(Job):
    def __init__(
        self,
        request: Request,
        rows: Rows | None,
        vocabulary: Vocabulary | None,
        index: int,
        stop_tokens: frozenset[int],
        matcher: StopStrings | None,
    ) -> None:
        super().__init__(request, rows, 1)
        params = request.params
        self.chain = request.chain(vocabulary)
        self._random = None if is_greedy(params) else sampling.generator(params.seed, index)
        self._scored = is_scored(params)
        self._stop_tokens, self._text = stop_tokens, None if matcher is None else Text(matcher)
        self._tokens: list[int] = []
        self._positions: list[Position] = []
        #: The score of no tokens, of the first, of the first two, and so on.
        self._totals = [0.0]
        self._ending = Ending.NONE

    def beam_span(self) -> Span:
        length = len(self.request.prompt) + self.steps
        return Span(self._tokens[-1:], [length - 1], self.cells[:length], np.ones((1, length), dtype=bool), 1)

    def step(self, logits: Tensor, highest: float, likeliest: int) -> None:
        """Takes the next token from logits [vocab], whose maximum and its place are given."""
        params = self.request.params
        if highest == -torch.inf:
            self.failure = f"no legal token is left at generated token {self.steps + 1}"
            return
        if not highest < torch.inf:
            self.failure = f"the logits hold NaN or +inf at generated token {self.steps + 1}"
            return
        token, processed = likeliest, logits
        if self._random is not None:
            processed = sampling.narrow(logits, params)
            token = sampling.draw(processed, self._random)
        self._tokens.append(token)
        if self.chain:
            self.chain.append(token)
        if self._scored:
            scored = processed if params.logprobs_mode == "processed" else logits
            self._positions.append(sampling.position(scored, token, params.logprobs or 0))
            self._totals.append(self._totals[-1] + self._positions[-1][token][0])
        self._ending = self._ending_after(token)

    def _ending_after(self, token: int) -> Ending:
        """In TensorRT-LLM's order: at the last position, a stop token counts as reaching the length."""
        params = self.request.params
        if token == params.end_id and not params.ignore_eos:
            return Ending.TOKEN
        if self.steps == self.request.max_new_tokens:
            return Ending.LENGTH
        if token in self._stop_tokens:
            return Ending.TOKEN
        return Ending.STRING if self._text is not None and self._text.append(token) else Ending.NONE

    @property
    def steps(self) -> int:
        return len(self._tokens)

    @property
    def done(self) -> bool:
        return self._ending != Ending.NONE

    def outputs(self) -> list[BeamOutput]:
        return [self._output(self.steps)]

    def settled(self) -> list[BeamOutput]:
        return [self._output(self.steps if self._text is None else self._text.decided())]

    def _output(self, length: int) -> BeamOutput:
        tokens, positions = self._tokens[:length], self._positions[:length]
        total = self._totals[len(positions)]
        asked = self.request.params.logprobs is not None
        return BeamOutput(tokens, [0] * length, total, positions if asked else None, self._ending)
