"""Runs the processors of a whole forward pass on its logits, without waiting for the device."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from .chain import Chain
from .edits import Edits, adjoining, row_index

#: A chain, and its first row in the logits.
Job = tuple[Chain, int]


def run(logits: torch.Tensor, jobs: Sequence[Job]) -> dict[int, str]:
    """Edits logits [rows, vocab] in place. Returns why jobs failed, by index; their rows are left usable.

    The requests' first processors run together, then their second ones, and so on.
    """
    if not torch.is_inference_mode_enabled():  # the logits may have been made in that mode
        with torch.inference_mode():
            return run(logits, jobs)
    edits = Edits(logits.contiguous(), len(jobs))
    work, stages = [], 0
    for chain, row in jobs:
        if chain.failure is None:
            chain.catch_up(edits)
        work.append((chain, range(row, row + chain.live_beams)))
        stages = max(stages, len(chain.plan.recipes))
    normalizers = _normalizers(edits, work)
    for index in range(stages):
        for view, temperature, normalizer in normalizers.get(index, ()):
            (view if temperature == 1 else view.div_(temperature)).sub_(normalizer)
        for chain, rows in work:
            if index < len(chain.plan.recipes) and chain.failure is None:
                chain.edit(index, edits, rows)
        edits.flush()

    failures = {}
    for index, (chain, rows) in enumerate(work):
        if chain.failure is not None:
            failures[index] = chain.failure
            edits.view(rows).zero_()
        elif chain.runs_user_code:
            _settle_forced_tokens(edits.view(rows))
    if edits.logits is not logits:
        logits.copy_(edits.logits)
    return failures


def check(
    logits: torch.Tensor, jobs: Sequence[Job], also_masked: Collection[int] = ()
) -> tuple[list[tuple[int, str]], torch.Tensor | None]:
    """Finds rows of width 1 that no token can be drawn from, and zeroes them. The beam step finds its own.

    Returns possible failures, as (job index, message), and on the device which of them hold, bool [failures].
    `also_masked` lists the jobs whose rows something else has banned tokens in.
    """
    doubtful = [
        index
        for index, (chain, _) in enumerate(jobs)
        if chain.search is None
        and chain.failure is None
        and (chain.most_banned() >= logits.shape[1] or index in also_masked)
    ]
    if not doubtful:
        return [], None
    spans = [range(jobs[index][1], jobs[index][1] + 1) for index in doubtful]
    with torch.inference_mode():
        span = adjoining(spans)
        picked = slice(span.start, span.stop) if span else row_index(spans, logits.device)
        rows = logits[picked]  # [doubtful, vocab]
        maxima = rows.amax(dim=1)
        not_a_number, empty = ~(maxima < torch.inf), maxima == -torch.inf
        rows.masked_fill_((not_a_number | empty)[:, None], 0)
        if not span:
            logits[picked] = rows
        flags = torch.cat((not_a_number, empty))
    suspects = [
        (index, f"{fault} at generated token {jobs[index][0].length + 1}, after {jobs[index][0].names()}")
        for fault in ("the logits hold NaN", "no legal token is left")
        for index in doubtful
    ]
    return suspects, flags


def _normalizers(
    edits: Edits, work: list[tuple[Chain, range]]
) -> dict[int, list[tuple[torch.Tensor, float, torch.Tensor]]]:
    """Prepares the turn from logits to the model's own log-probabilities, for the chains that take it.

    Where that comes first it is made at once. Otherwise the normaliser of the unedited rows is kept, under
    the index of the processor that needs it, with those rows and their temperature.
    """
    groups: list[tuple[int, float, range]] = []
    for chain, rows in work:
        if chain.log_probs_from is not None:
            key = (chain.log_probs_from, chain.temperature)
            if groups and groups[-1][:2] == key and groups[-1][2].stop == rows.start:
                rows = range(groups.pop()[2].start, rows.stop)
            groups.append((*key, rows))
    later: dict[int, list[tuple[torch.Tensor, float, torch.Tensor]]] = {}
    for index, temperature, rows in groups:
        view = edits.logits if len(rows) == edits.logits.shape[0] else edits.view(rows)
        scaled = view if temperature == 1 else view / temperature
        if index == 0:
            torch.log_softmax(scaled, dim=1, out=view)
        else:
            later.setdefault(index, []).append((view, temperature, scaled.logsumexp(dim=1, keepdim=True)))
    return later


def _settle_forced_tokens(rows: torch.Tensor) -> None:
    """Writing +inf is a common way to force a token. A softmax would make NaN of it."""
    forced = rows.amax(dim=1, keepdim=True) == torch.inf  # not where the row holds NaN
    if rows.is_cpu and not forced.any():
        return
    chosen = (rows == torch.inf) & forced
    rows.masked_fill_(forced, -torch.inf).masked_fill_(chosen, 0)
