"""Beam search in plain Python with no cache, for the rules that `transformers` lacks."""

import math

import torch

from . import models
from .requests import Output


def next_logits(model, prompt):
    """A `score_rows` function's starting point: histories -> raw logits [histories, vocab]."""

    @torch.inference_mode()
    def logits(histories):
        return (
            models.model(model)(torch.tensor([prompt + history for history in histories]))
            .logits[:, -1]
            .clone()
        )

    return logits


def boosted_tokens(phrases, tokens, ended):
    """How many bonuses `Boost(phrases)` has given to an answer, by its definition."""
    earned, advances = 0, [0]
    for start in range(len(tokens)):
        rest = tokens[start:]
        longest = max((len(phrase) for phrase in phrases if rest[: len(phrase)] == phrase), default=0)
        earned += longest
        if not ended and any(phrase[: len(rest)] == rest for phrase in phrases):
            advances.append(len(rest) - longest)
    return earned + max(advances)


def search(score_rows, max_tokens, widths, *, ends=lambda tokens: False, diversity_rate=0.0):
    """The finished hypotheses, best first, with no length penalty, stopping once there are enough.

    `score_rows(histories)` gives the log-probabilities [histories, vocab] of the next token after each list
    of generated tokens. `widths` is a width per step, the last repeating.
    `ends(tokens)` says whether a hypothesis is finished.
    """
    beams, pool = [([], 0.0)], []
    for step in range(max_tokens):
        width = widths[min(step, len(widths) - 1)]
        rows = score_rows([tokens for tokens, _ in beams]).tolist()
        candidates = [
            (-(total + value + diversity_rate * source), source, token, total + value)
            for source, ((_, total), row) in enumerate(zip(beams, rows, strict=True))
            for token, value in enumerate(row)
            if value > -math.inf
        ]
        going_on = []
        for rank, (_, source, token, total) in enumerate(sorted(candidates)[: 2 * width]):
            tokens = [*beams[source][0], token]
            if not ends(tokens) and len(tokens) < max_tokens:
                going_on.append((tokens, total))
            elif rank < width:
                reason = "stop" if ends(tokens) else "length"
                pool.append(Output(tokens, cumulative_logprob=total, finish_reason=reason))
        beams = going_on[:width]
        if not beams or len(pool) >= max(widths):
            break
    return sorted(pool, key=lambda output: -output.cumulative_logprob)[: max(widths)]
