"""Requests and answers as plain data, which cross to the engine's process and back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Request:
    prompt: list[int]
    width: int = 1
    max_tokens: int = 8
    #: None generates `max_tokens` tokens.
    end_id: int | None = None
    length_penalty: float = 0.0
    repetition_penalty: float | None = None
    bad_token_ids: list[int] | None = None
    processor: Any = None
    regex: str | None = None
    #: [rows, hidden], which follow the prompt's tokens.
    rows: torch.Tensor | None = None


@dataclass
class Output:
    token_ids: list[int]
    #: The sum of the tokens' log-probabilities. Only beams have it.
    score: float | None = None
    text: str = ""
    finish_reason: str | None = None


@dataclass
class Answer:
    outputs: list[Output] = field(default_factory=list)
    error: str | None = None


class OddThenEven:
    """A logits processor that shows a stale or borrowed history: odd and even ids take turns."""

    def __call__(self, request_id: int, logits: torch.Tensor, token_ids: list[list[int]], *_: Any) -> None:
        for row, history in zip(logits.flatten(0, 1), token_ids, strict=True):
            row[history[-1] % 2 :: 2] = -torch.inf


class Faulty:
    """A logits processor that raises."""

    MESSAGE = "this processor fails on purpose"

    def __call__(self, *_: Any) -> None:
        raise RuntimeError(self.MESSAGE)
