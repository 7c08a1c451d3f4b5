"""The class that users extend."""

from __future__ import annotations

import copy
from typing import Any

import torch

from .edits import Edits
from .rule import Context, Move, Recipe, Rule, Scores


class Processor:
    """A logits processor with a state per beam. Forking, reordering and dropping beams is done for it.

    Keep settings on the object and all that changes in the state: one object serves many requests at once.
    It must pickle; its states need not.
    """

    #: If true, it gets the model's log-probabilities rather than logits, and beams are ranked by the sums
    #: of what it leaves, with no softmax after it.
    acts_on_log_probs = False

    def start(self, context: Context) -> Any:
        """The state before the first generated token."""
        return None

    def advance(self, state: Any, token: int) -> Any:
        """Returns the state after `token`. It may change `state` in place: no other beam holds it."""
        return state

    def apply(self, state: Any, logits: torch.Tensor) -> torch.Tensor | None:
        """Changes one beam's logits, [vocab], in place, or returns new ones. -inf bans a token."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(state, logits) or apply_all")

    def apply_all(self, states: list[Any], logits: torch.Tensor) -> torch.Tensor | None:
        """The same for all of a request's live beams, [beams, vocab]. By default, `apply` on each."""
        for state, row in zip(states, logits, strict=True):
            write_back(self.apply(state, row), row)
        return None

    def fork(self, state: Any) -> Any:
        """A copy of `state` for a second beam. `state` itself will do if `advance` never changes it."""
        return copy.deepcopy(state)


class UserProcessor(Recipe):
    runs_user_code = True

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.scores = Scores.ALWAYS_LOG_PROBS if processor.acts_on_log_probs else Scores.LOGITS

    @property
    def name(self) -> str:
        return type(self.processor).__name__

    def bind(self, context: Context) -> Rule:
        return _StatePerBeam(self.processor, context)


class _StatePerBeam(Rule):
    def __init__(self, processor: Processor, context: Context) -> None:
        self._processor = processor
        # Forked, since `start` may return something that the processor keeps.
        self._states = [processor.fork(processor.start(context))]

    def advance(self, move: Move) -> None:
        processor, taken, heirs = self._processor, set(), []
        for source in move.sources:  # a source's first heir takes its state, and the others a fork
            heirs.append(processor.fork(self._states[source]) if source in taken else self._states[source])
            taken.add(source)
        self._states = [processor.advance(*pair) for pair in zip(heirs, move.tokens, strict=True)]

    def edit(self, edits: Edits, rows: range) -> None:
        scores = edits.view(rows)
        write_back(self._processor.apply_all(list(self._states), scores), scores)


def write_back(result: Any, scores: torch.Tensor) -> None:
    if result is None or result is scores:
        return
    if not isinstance(result, torch.Tensor) or result.shape != scores.shape:
        found = f"shape {list(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
        raise TypeError(f"it must return None or a tensor of shape {list(scores.shape)}, not {found}")
    scores.copy_(result)
