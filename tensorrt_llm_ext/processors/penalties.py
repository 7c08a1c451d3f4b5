"""The rules behind the penalty fields of `SamplingParams`. As in `transformers`, beams' scores are not
renormalised after them."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..transfer import upload
from .edits import Edits
from .rule import Context, History, Move, Recipe, Rule, Scores
from .token_ids import in_vocabulary
from .tokens import MAX_SHIFT, Ban, Bias

#: The fields that `penalties` reads.
FIELDS = (
    "embedding_bias",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "no_repeat_ngram_size",
    "bad",
    "bad_token_ids",
    "min_tokens",
)
_NO_NGRAM_LIMIT = 1 << 30  # upstream's spelling of "unset"
_WHOLE_PROMPT = 1 << 30
#: The most that `repetition_penalty` may scale a score by, either way. An overflow would fail a whole batch.
_MAX_SCALE = 1e6
#: How often `repetition_penalty` looks for tokens that all beams have come to share.
_STEPS_PER_SHARING = 64


def penalties(params: Any, bad: list[list[int]] | None = None) -> list[Recipe]:
    """The rules that `params` ask for, in `transformers`' order. Neutral values ask for none.

    `bad`, as token sequences, stands in for `params.bad`.
    """
    recipes: list[Recipe] = []
    if params.embedding_bias is not None:
        recipes.append(EmbeddingBias(params.embedding_bias))
    repetition = _number(params, "repetition_penalty", 1, 1 / _MAX_SCALE, _MAX_SCALE)
    if repetition != 1:
        recipes.append(Repetition(repetition))
    presence, frequency = _number(params, "presence_penalty", 0), _number(params, "frequency_penalty", 0)
    if presence or frequency:
        recipes.append(Occurrence(presence, frequency, max(0, _integer(params, "prompt_ignore_length"))))
    if (ngram_size := _integer(params, "no_repeat_ngram_size")) < 0:
        raise ValueError(f"no_repeat_ngram_size must not be negative, got {ngram_size}")
    if 0 < ngram_size < _NO_NGRAM_LIMIT:
        recipes.append(NoRepeatNgram(ngram_size))
    texts = [params.bad] if isinstance(params.bad, str) else params.bad or []
    if bad_words := [*(params.bad_token_ids or []), *(texts if bad is None else bad)]:
        recipes.append(BadWords(bad_words))
    if (min_tokens := _integer(params, "min_tokens")) > 0:
        recipes.append(MinTokens(min_tokens))
    return recipes


def ignored_prompt_length(given: int | None) -> int:
    """`prompt_ignore_length` for a server, whose clients expect the penalties to count only the answer."""
    return _WHOLE_PROMPT if given is None else given


def _number(
    params: Any, name: str, neutral: float, low: float = -MAX_SHIFT, high: float = MAX_SHIFT
) -> float:
    value = getattr(params, name)
    if value is not None and not (isinstance(value, numbers.Real) and low <= float(value) <= high):
        raise ValueError(f"{name} must be a finite number from {low:g} to {high:g}, got {value!r}")
    return neutral if value is None else float(value)


def _integer(params: Any, name: str) -> int:
    value = getattr(params, name, None)
    if value is not None and not isinstance(value, numbers.Integral):
        raise ValueError(f"{name} must be an integer, got {value!r}")
    return int(value or 0)


class EmbeddingBias(Bias):
    name = "embedding_bias"
    scores = Scores.LOG_PROBS


class BadWords(Ban):
    name = "bad/bad_token_ids"
    scores = Scores.LOG_PROBS


@dataclass
class Repetition(Recipe):
    name = "repetition_penalty"
    scores = Scores.LOG_PROBS
    is_mild = True
    penalty: float

    def bind(self, context: Context) -> Rule:
        return _Repeating(self.penalty, context)


class _Repeating(Rule):
    most_banned = 0

    def __init__(self, penalty: float, context: Context) -> None:
        self._penalty, self._steps = float(penalty), 0
        #: The distinct tokens that every beam has. Beams soon agree on their past, so few others are left.
        self._shared = np.unique(in_vocabulary(context.prompt_token_ids, context))
        self._shared_on_device: torch.Tensor | None = None
        self._own = History()

    def advance(self, move: Move) -> None:
        self._own.advance(move)
        self._steps += 1
        if self._steps % _STEPS_PER_SHARING == 0:
            own = self._own.tokens
            is_common = (own == own[0]).all(axis=0)
            fresh = np.setdiff1d(np.unique(own[0, is_common]), self._shared, assume_unique=True)
            self._shared, self._shared_on_device = np.append(self._shared, fresh), None
            self._own.tokens = own.compress(~is_common, axis=1)

    def edit(self, edits: Edits, rows: range) -> None:
        logits, own = edits.logits, self._own.tokens
        if edits.is_few and (kernels := edits.kernels()) and own.shape[1] <= kernels.MOST_OWN:
            if self._shared_on_device is None:
                self._shared_on_device = upload(self._shared, logits.device)
            sent = upload(own, logits.device)
            kernels.penalize(logits, rows.start, self._shared_on_device, sent, self._penalty)
        else:
            places = np.concatenate((edits.places(rows, self._shared), edits.places(rows, own)))
            edits.penalize(places, self._penalty)


@dataclass
class Occurrence(Recipe):
    name = "presence_penalty/frequency_penalty"
    scores = Scores.LOG_PROBS
    is_mild = True
    presence: float
    frequency: float
    ignored_prompt_length: int

    def bind(self, context: Context) -> Rule:
        return _Counting(self, context)


class _Counting(Rule):
    most_banned = 0

    def __init__(self, recipe: Occurrence, context: Context) -> None:
        self._presence, self._frequency = np.float32(recipe.presence), np.float32(recipe.frequency)
        prompt = in_vocabulary(context.prompt_token_ids[recipe.ignored_prompt_length :], context)
        #: [columns]: every token that any beam has held.
        self._tokens, counts = np.unique(prompt, return_counts=True)
        self._column = {token: column for column, token in enumerate(self._tokens.tolist())}
        self._counts = counts[None].astype(np.float32)  # [beams, columns]

    def advance(self, move: Move) -> None:
        known = len(self._column)
        columns = [self._column.setdefault(token, len(self._column)) for token in move.tokens]
        counts = np.zeros((len(columns), len(self._column)), dtype=np.float32)
        counts[:, :known] = self._counts[move.sources]
        counts[np.arange(len(columns)), columns] += 1
        self._counts = counts
        if len(self._column) > known:
            self._tokens = np.concatenate((self._tokens, np.empty(len(self._column) - known, dtype=np.int64)))
            self._tokens[columns] = move.tokens

    def edit(self, edits: Edits, rows: range) -> None:
        counts = self._counts.ravel()
        edits.add(edits.places(rows, self._tokens), (counts > 0) * -self._presence - counts * self._frequency)


@dataclass
class NoRepeatNgram(Recipe):
    name = "no_repeat_ngram_size"
    scores = Scores.LOG_PROBS
    size: int

    def bind(self, context: Context) -> Rule:
        return _NotRepeating(self.size, context)


class _NotRepeating(Rule):
    most_banned = 0

    def __init__(self, size: int, context: Context) -> None:
        self._size = size
        self._history = History()
        prompt = np.array(context.prompt_token_ids, dtype=np.int64)
        # Embedded positions share a placeholder, but not their contents. So each gets an id of its own.
        placeholders = context.vocab_size + np.arange(len(prompt))
        self._history.tokens = np.where(prompt < context.vocab_size, prompt, placeholders)[None]

    def advance(self, move: Move) -> None:
        self._history.advance(move)

    def edit(self, edits: Edits, rows: range) -> None:
        tokens, size = self._history.tokens, self._size  # [beams, length]
        length = tokens.shape[1]
        if length < size:
            return
        # Where an earlier n-gram ends whose other tokens equal the newest ones: first by the newest alone.
        matches = (
            tokens[:, size - 2 : -1] == tokens[:, -1:] if size > 1 else np.ones(tokens.shape, dtype=bool)
        )
        beams, ends = np.divmod(np.flatnonzero(matches), length - size + 1)
        ends += size - 1
        for back in range(2, size):
            if not len(beams):
                break
            same = tokens[beams, ends - back] == tokens[beams, length - back]
            beams, ends = beams[same], ends[same]
        banned = tokens[beams, ends]
        self.most_banned = len(banned)
        if len(banned):
            edits.ban(((rows.start + beams) * edits.vocab_size + banned)[banned < edits.vocab_size])


@dataclass
class MinTokens(Recipe):
    name = "min_tokens"
    scores = Scores.LOG_PROBS
    is_mild = True
    count: int
    #: Whether a row with nothing but ending tokens left keeps them.
    gives_way: bool = False

    def giving_way(self) -> Recipe:
        return MinTokens(self.count, gives_way=True)

    def bind(self, context: Context) -> Rule:
        rule = _NotEndingByChoice if self.gives_way else _NotEnding
        return rule(self.count, in_vocabulary(context.ending_ids, context))


class _NotEnding(Rule):
    def __init__(self, count: int, ending_ids: np.ndarray) -> None:
        self._remaining, self._ending_ids = count, ending_ids
        self.most_banned = len(ending_ids)

    def advance(self, move: Move) -> None:
        self._remaining -= 1
        if self._remaining <= 0:
            self.most_banned = 0

    def edit(self, edits: Edits, rows: range) -> None:
        if self.most_banned:
            edits.ban(edits.places(rows, self._ending_ids))


class _NotEndingByChoice(_NotEnding):
    def __init__(self, count: int, ending_ids: np.ndarray) -> None:
        super().__init__(count, ending_ids)
        self.most_banned = 0  # it never takes a row's last token

    def edit(self, edits: Edits, rows: range) -> None:
        if self._remaining > 0:
            view, ending = edits.view(rows), upload(self._ending_ids, edits.logits.device)
            scores = view.index_select(1, ending)  # [rows, endings]
            goes_on = view.index_fill_(1, ending, -np.inf).amax(dim=1, keepdim=True) > -np.inf
            view.index_copy_(1, ending, scores.masked_fill_(goes_on, -np.inf))
