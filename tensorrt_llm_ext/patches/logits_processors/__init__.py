"""Processors get every beam's own row and history, and fail alone."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ..record import Patch
from ..trial import Ask, Trial

if TYPE_CHECKING:
    import torch

PATCH = Patch(
    name="logits_processors",
    fault=(
        "A logits processor sees beam 0 only, a token late under the overlap scheduler, and can edit another "
        "request's row; one that raises or can't be pickled ends the engine."
    ),
    report="TensorRT-LLM issues 1680 and 7368",
    remove_when="processors get every beam's own row and history, keep state per beam, and fail alone",
    requires=("beam_sampler",),
)

_ON_PURPOSE = "this processor fails on purpose"


def odd_then_even(request_id: int, logits: torch.Tensor, token_ids: list[list[int]], *_: object) -> None:
    """Shows a stale or borrowed history."""
    for row, history in zip(logits.flatten(0, 1), token_ids, strict=True):
        row[history[-1] % 2 :: 2] = -math.inf


def faulty(*_: object) -> None:
    raise RuntimeError(_ON_PURPOSE)


@PATCH.verified_on()
def case(trial: Trial) -> str:
    requests = [Ask(trial.prompt(width), width, processor=odd_then_even) for width in (4, 1)]
    trial.serve(requests, beside=Ask(trial.prompt(2), 2, processor=faulty), fails_with=_ON_PURPOSE)
    return "each beam has its history; a fault stays alone"
