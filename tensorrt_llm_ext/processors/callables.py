"""Processors written for TensorRT-LLM or for `transformers`, which see all of a request's beams at once."""

from __future__ import annotations

import abc
import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..transfer import upload
from .edits import Edits
from .protocol import write_back
from .rule import Context, History, Move, Recipe, Rule, Scores
from .token_ids import in_vocabulary


class UpstreamCallable(Recipe):
    """A callable `(req_id, logits, token_ids, stream_ptr, client_id)` that edits logits [1, width, vocab]."""

    runs_user_code = True

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        if not _accepts(function, 5):
            hint = "; wrap a transformers processor in FromTransformers(...)" if _accepts(function, 2) else ""
            raise TypeError(
                f"logits processor {self.name} must be a Processor object, or a callable that takes "
                f"(req_id, logits, token_ids, stream_ptr, client_id){hint}"
            )

    @property
    def name(self) -> str:
        return _name(self.function)

    def bind(self, context: Context) -> Rule:
        return _UpstreamCall(self.function, context)


class FromTransformers(Recipe):
    """Runs `transformers` logits processors, `(input_ids, scores) -> scores`, as `generate` would."""

    scores = Scores.LOG_PROBS
    runs_user_code = True

    def __init__(self, *processors: Any) -> None:
        self.processors = [
            member for entry in processors for member in (entry if isinstance(entry, list) else [entry])
        ]
        for processor in self.processors:
            if not _accepts(processor, 2):
                raise TypeError(f"{_name(processor)} must be a callable that takes (input_ids, scores)")

    @property
    def name(self) -> str:
        return f"FromTransformers({', '.join(map(_name, self.processors))})"

    def bind(self, context: Context) -> Rule:
        return _TransformersCall(self.processors, context)


class _WholeRequest(Rule):
    """Shows the full width at every step. Where a beam is missing, a copy of the best one stands in."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._history = History()

    def advance(self, move: Move) -> None:
        self._history.advance(move)

    def edit(self, edits: Edits, rows: range) -> None:
        live, generated = edits.view(rows), self._history.tokens
        missing = self._context.beam_width - len(rows)
        if not missing:
            self._call(live, generated)
            return
        padded = torch.cat((live, live[:1].expand(missing, -1)))
        self._call(padded, np.concatenate((generated, generated[:1].repeat(missing, axis=0))))
        live.copy_(padded[: len(rows)])

    @abc.abstractmethod
    def _call(self, scores: torch.Tensor, generated: np.ndarray) -> None:
        """scores: [width, vocab], to be edited in place; generated: [width, steps]."""


class _UpstreamCall(_WholeRequest):
    def __init__(self, function: Callable[..., Any], context: Context) -> None:
        super().__init__(context)
        # Such objects often count steps in their attributes, and rely on a worker's copy being theirs alone.
        self._function = copy.copy(function)
        self._prompt = list(context.prompt_token_ids)

    def _call(self, scores: torch.Tensor, generated: np.ndarray) -> None:
        token_ids = [self._prompt + tokens for tokens in generated.tolist()]
        logits = scores.unsqueeze(1 if self._context._beams_first else 0)
        self._function(self._context.request_id, logits, token_ids, None, None)


class _TransformersCall(_WholeRequest):
    def __init__(self, processors: list[Any], context: Context) -> None:
        super().__init__(context)
        self._processors = [copy.copy(processor) for processor in processors]
        # These processors index the scores by id, so embedded positions are left out, as `generate` does
        # with `inputs_embeds`.
        self._prompt = upload(in_vocabulary(context.prompt_token_ids, context), context.device)

    def _call(self, scores: torch.Tensor, generated: np.ndarray) -> None:
        input_ids = torch.cat((self._prompt.expand(len(scores), -1), upload(generated, scores.device)), dim=1)
        for processor in self._processors:
            write_back(processor(input_ids, scores), scores)


def _accepts(function: Any, count: int) -> bool:
    if not callable(function) or isinstance(function, type):
        return False
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a compiled function with no signature
        pass
    return True


def _name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)
