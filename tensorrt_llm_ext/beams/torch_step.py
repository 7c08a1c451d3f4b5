"""The beam step in plain torch: the reference for the fused kernel, and the step wherever that can't run."""

from __future__ import annotations

import torch
from torch import Tensor

from . import news
from . import state as columns
from .news import Ending, Progress
from .options import EarlyStopping
from .state import BeamState, StepBatch

_TILE = 128


def torch_step(state: BeamState, logits: Tensor, batch: StepBatch) -> Tensor:
    """Advances the batch's slots by one token, without waiting for the device.

    logits: [rows, vocab], left unchanged. Returns the news, int32 [batch, FIELDS, width].
    """
    width, vocab = batch.width, logits.shape[1]
    slots, first_rows, live_widths = batch.layout.long()
    integers, floats = state.integers[slots], state.floats[slots]
    lengths = integers[:, columns.STEP, None] + 1  # [batch, 1]: generated tokens after this step
    beams = torch.arange(width, device=logits.device)

    # 1. Score every continuation of every live beam.
    own_widths = integers[:, columns.WIDTH, None].long()  # [batch, 1]
    rows = first_rows[:, None] + beams * ((lengths > 1) & (beams < own_widths))  # [batch, width]
    scores, not_a_number = _continuations(logits[rows], state.scores[slots, :width], integers, floats)

    # 2. Keep the best candidates. The diversity term changes their order, not their scores.
    ranking = scores + (floats[:, columns.DIVERSITY_RATE, None] * beams)[:, :, None]
    if batch.has_many_endings and batch.endings is not None:
        # Only the best can enter the pool. Without the other endings, two candidates a beam are enough.
        useless = batch.endings.masks[batch.endings.mask_of_beam.long()]  # [batch, width, vocab]
        best, flat = _stable_top(ranking.flatten(1), width), useless.flatten(1)
        flat.scatter_(1, best, flat.gather(1, best) & (beams >= live_widths[:, None]))
        for values in (ranking, scores):
            values.masked_fill_(useless, -torch.inf)
    chosen = _stable_top(ranking.flatten(1), batch.most_candidates)  # [batch, candidates]
    ranks = torch.arange(chosen.shape[1], device=logits.device)
    sources, tokens = chosen // vocab, chosen % vocab
    scores = scores.flatten(1).gather(1, chosen)
    valid = (scores > -torch.inf) & (
        ranks < (live_widths * integers[:, columns.CANDIDATES_PER_BEAM])[:, None]
    )

    # 3. The best that don't end go on; those that end count only if they rank among the live width.
    at_limit = lengths >= integers[:, columns.MAX_NEW_TOKENS, None]
    kinds = _endings(state.ending_ids[slots], batch, sources, tokens, at_limit)
    goes_on = valid & (kinds == Ending.NONE)
    survivors = (~goes_on).to(torch.int8).argsort(dim=1, stable=True)[:, :width]  # [batch, width]
    alive = goes_on.gather(1, survivors) & (beams < live_widths[:, None])
    new_tokens, new_sources = (values.gather(1, survivors) * alive for values in (tokens, sources))
    new_scores = scores.gather(1, survivors).masked_fill(~alive, -torch.inf)
    ended = (valid & ~goes_on)[:, :width] & (beams < live_widths[:, None])

    # 4. Update the pool, and see whether a live beam could still enter it.
    penalised = scores[:, :width] / lengths ** floats[:, columns.LENGTH_PENALTY, None]
    pool = torch.cat((state.pool[slots, :width], penalised.masked_fill(~ended, -torch.inf)), dim=1)
    pool = pool.topk(width, dim=1).values
    worst_pooled = pool.gather(1, own_widths - 1)[:, 0]
    done = _is_done(new_scores.amax(dim=1), worst_pooled, lengths[:, 0], integers, floats) | not_a_number

    state.tokens[slots, :width] = new_tokens.int()
    state.scores[slots, :width] = new_scores
    state.pool[slots, :width] = pool
    state.advance_table(slots, new_sources, batch.most_steps)

    progress = (
        ended.any(dim=1) * int(Progress.SOME_ENDED)
        + done * int(Progress.DONE)
        + not_a_number * int(Progress.NOT_A_NUMBER)
    )
    fields = {
        news.TOKEN: new_tokens,
        news.SOURCE: new_sources,
        news.SCORE: new_scores.view(torch.int32),
        news.END_KIND: kinds[:, :width] * ended,
        news.END_TOKEN: tokens[:, :width] * ended,
        news.END_SOURCE: sources[:, :width] * ended,
        news.END_SCORE: scores.view(torch.int32)[:, :width] * ended,
        news.PROGRESS: progress[:, None].expand(-1, width),
    }
    return torch.stack([fields[index].int() for index in range(news.FIELDS)], dim=1)


def _continuations(
    logits: Tensor, beam_scores: Tensor, integers: Tensor, floats: Tensor
) -> tuple[Tensor, Tensor]:
    """Scores [batch, width, vocab], and which requests [batch] have NaN or +inf in a live beam's row."""
    logits = logits.float() * floats[:, columns.INVERSE_TEMPERATURE, None, None]
    maxima = logits.amax(dim=2)  # [batch, width]
    live = beam_scores > -torch.inf
    not_a_number = (live & ~(maxima < torch.inf)).any(dim=1)
    usable = live & maxima.isfinite() & ~not_a_number[:, None]
    log_probs = logits.log_softmax(dim=2).where(integers[:, columns.NORMALIZE, None, None].bool(), logits)
    return log_probs.add_(beam_scores[:, :, None]).masked_fill_(~usable[:, :, None], -torch.inf), not_a_number


def _stable_top(values: Tensor, count: int) -> Tensor:
    """Indices of each row's `count` highest values, the lower index first among equals.

    `topk` leaves ties open, and sorting whole rows is slow. The best `count` values lie in the `count`
    tiles with the highest maxima, so only those are sorted.
    """
    size = values.shape[1]
    tiles = torch.nn.functional.pad(values, (0, -size % _TILE), value=-torch.inf).unflatten(1, (-1, _TILE))
    best_tiles = _descending(tiles.amax(dim=2))[:, :count].sort(dim=1).values  # [batch, tiles]
    indices = (best_tiles[:, :, None] * _TILE + torch.arange(_TILE, device=values.device)).flatten(1)
    order = _descending(tiles.flatten(1).gather(1, indices))[:, : min(count, size)]
    return indices.gather(1, order)


def _descending(values: Tensor) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)


def _endings(
    ending_ids: Tensor, batch: StepBatch, sources: Tensor, tokens: Tensor, at_limit: Tensor
) -> Tensor:
    """Each candidate's `Ending`, [batch, candidates]."""
    kinds = (at_limit * int(Ending.LENGTH)).expand_as(tokens)
    if batch.endings is not None:
        masks = batch.endings.mask_of_beam.long().gather(1, sources)
        kinds = kinds.masked_fill((masks >= 0) & batch.endings.masks[masks, tokens], int(Ending.STRING))
    return kinds.masked_fill((tokens[:, :, None] == ending_ids[:, None, :]).any(dim=2), int(Ending.TOKEN))


def _is_done(
    best_live: Tensor, worst_pooled: Tensor, lengths: Tensor, integers: Tensor, floats: Tensor
) -> Tensor:
    mode, penalty = integers[:, columns.EARLY_STOPPING], floats[:, columns.LENGTH_PENALTY]
    gains_from_length = (mode == EarlyStopping.NEVER) & (penalty > 0)
    best_length = integers[:, columns.MAX_NEW_TOKENS].where(gains_from_length, lengths)
    can_improve = best_live / best_length**penalty > worst_pooled
    return ~can_improve | ((mode == EarlyStopping.WHEN_POOL_IS_FULL) & (worst_pooled > -torch.inf))
