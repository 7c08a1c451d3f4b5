"""What the chain expects of every kind of processor.

A `Recipe` is immutable, pickles, and serves any number of requests. Binding it to one request gives a `Rule`,
which holds the state of that request's beams.
"""

from __future__ import annotations

import abc
import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ..vocabulary import Vocabulary
from .edits import Edits


@dataclass(frozen=True)
class Context:
    """The request that a processor is about to serve."""

    request_id: int
    #: An embedded position of the prompt holds an id from `vocab_size` up.
    prompt_token_ids: tuple[int, ...]
    #: The length of a row of logits.
    vocab_size: int
    beam_width: int
    #: The token that ends a complete answer, if there is one.
    end_id: int | None
    #: Every token that ends the sequence: the end token and the stop tokens, or none under `ignore_eos`.
    ending_ids: tuple[int, ...]
    device: torch.device
    _vocabulary: Vocabulary | None = None
    #: Whether a plain callable gets logits [width, 1, vocab] rather than [1, width, vocab].
    _beams_first: bool = False
    #: The length at which a beam search ends its hypotheses. None at width 1.
    _max_tokens: int | None = None

    @property
    def tokenizer(self) -> Any:
        """The engine's Hugging Face tokenizer, or None."""
        return self._vocabulary.tokenizer if self._vocabulary else None


class Scores(enum.Enum):
    """What a processor edits under beam search. At width 1 all but the last edit the logits."""

    #: Logits, and the softmax follows.
    LOGITS = enum.auto()
    #: The model's log-probabilities. They are renormalised only if the request also has one of the above.
    LOG_PROBS = enum.auto()
    #: The same, but never renormalised.
    FINAL_LOG_PROBS = enum.auto()
    #: The same, and log-probabilities at width 1 too.
    ALWAYS_LOG_PROBS = enum.auto()


class Move(NamedTuple):
    """One step of a request: beam i extends beam `sources[i]` by `tokens[i]`. Dead beams are left out."""

    tokens: list[int]
    sources: list[int]
    #: The beams that took an ending token in this step.
    ended: Sequence[int] = ()
    #: Under beams, each one's score so far.
    scores: Sequence[float] = ()


class Rule(abc.ABC):
    """One processor at work on one request. It starts with a single beam."""

    #: The most tokens that it bans in a row. While a chain's sum is below the vocabulary size, no row can
    #: be left empty, and none has to be checked.
    most_banned: float = math.inf

    def advance(self, move: Move) -> None:  # noqa: B027 - a stateless rule has nothing to do
        pass

    @abc.abstractmethod
    def edit(self, edits: Edits, rows: range) -> None:
        """Changes `rows` of the logits, one per live beam."""


class Recipe(abc.ABC):
    scores = Scores.LOGITS
    #: Whether it runs the user's code, which may raise, write anything, or differ from rank to rank.
    runs_user_code = False
    #: Whether it may fail on one rank alone, though its edits are the same on all.
    may_fail_alone = False
    #: Whether it only shifts scores or holds back the end.
    is_mild = False
    #: Whether it can declare a text complete.
    can_finish = False

    @property
    def name(self) -> str:
        """For error messages."""
        return type(self).__name__

    def tokenized(self, tokenizer: Any) -> Recipe:
        """An equal recipe with token ids in place of text. Called at submit, off the engine's loop."""
        return self

    def loaded(self, tokenizer: Any, shows_special_tokens: bool, has_last_word: bool = True) -> Recipe:
        """An equal recipe that is ready in this process. It has the last word if only mild ones follow."""
        return self

    def by_reference(self) -> Recipe:
        """An equal recipe that pickles its large parts by reference, for workers on this machine."""
        return self

    def giving_way(self) -> Recipe | None:
        """What runs last in its place, in a plan that can finish a text. None if it stays as it is."""
        return None

    @abc.abstractmethod
    def bind(self, context: Context) -> Rule: ...

    def __deepcopy__(self, memo: dict[int, Any]) -> Recipe:
        return self


class RuleError(ValueError):
    """A failure whose message says all; other exceptions are reported with their type."""

    @staticmethod
    def against(token: int) -> RuleError:
        return RuleError(f"token {token} was generated against it: a later processor lifted its ban")


class History:
    """Each live beam's generated tokens, for the rules that read them."""

    def __init__(self) -> None:
        self.tokens = np.zeros((1, 0), dtype=np.int64)  # [beams, steps]

    def advance(self, move: Move) -> None:
        grown = np.empty((len(move.tokens), self.tokens.shape[1] + 1), dtype=np.int64)
        grown[:, :-1] = self.tokens if len(self.tokens) == 1 else self.tokens.take(move.sources, axis=0)
        grown[:, -1] = move.tokens
        self.tokens = grown
