"""Drawing a token at width 1, from one row of logits [vocab]."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..beams.fields import usable_temperature
from ..beams.search import Position
from .params import SamplingParams


def generator(seed: int | None, index: int) -> np.random.Generator:
    """Each sequence has its own, so that its tokens don't depend on what runs beside it."""
    return np.random.default_rng(None if seed is None else (seed, index))


def narrow(logits: Tensor, params: SamplingParams) -> Tensor:
    """Applies temperature, `top_k`, `top_p` and `min_p`, in the order of `transformers`."""
    logits = (logits - logits.max()) / usable_temperature(params.temperature)
    if params.top_k and params.top_k < len(logits):
        logits.masked_fill_(logits < logits.topk(params.top_k).values[-1], -torch.inf)
    if params.top_p and params.top_p < 1:
        probabilities, order = logits.softmax(dim=0).sort(descending=True, stable=True)
        logits[order[probabilities.cumsum(dim=0) - probabilities >= params.top_p]] = -torch.inf
    if params.min_p:
        logits.masked_fill_(logits.exp() < params.min_p, -torch.inf)
    return logits


def draw(logits: Tensor, random: np.random.Generator) -> int:
    probabilities = logits.double().softmax(dim=0).cpu().numpy()
    return int(random.choice(len(probabilities), p=probabilities))


def position(logits: Tensor, token: int | None, count: int) -> Position:
    """The log-probabilities of `token`, if given, and of the `count` likeliest tokens."""
    log_probs = logits.log_softmax(dim=0)
    entries: Position = {}
    if token is not None:
        entries[token] = (log_probs[token].item(), int((log_probs > log_probs[token]).sum()) + 1)
    values, tokens = log_probs.topk(min(count, len(log_probs)))
    for rank, (other, value) in enumerate(zip(tokens.tolist(), values.tolist(), strict=True), 1):
        if value > -torch.inf:
            entries[other] = (value, rank)
    return entries
