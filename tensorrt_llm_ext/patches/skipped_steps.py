"""Keeps a request right when it sits out a pass under the overlap scheduler."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..seams import names, schedule, shapes
from .record import Patch
from .trial import TIGHT, WIDTH, Ask, Skipped, Trial

if TYPE_CHECKING:
    from ..seams.engine import Batch, Executor

PATCH = Patch(
    name="skipped_steps",
    fault="Under the overlap scheduler, a request that sits out a pass resumes one position too far on.",
    report="none known",
    remove_when="the executor clears py_batch_idx for a request that it leaves out of a pass",
)


@PATCH.on(schedule.SCHEDULED)
def note_skipped_steps(executor: Executor, batch: Batch) -> None:
    if executor.previous_batch is None or executor.dist.mapping.pp_size > 1:
        return
    # Drafters, and attention data parallelism with its put-off updates, use the index in their own ways.
    if executor.model_engine.spec_config is not None or executor.enable_attention_dp:
        return
    runs = set(map(id, batch.generation_requests))
    for request in shapes.previous_requests(executor):
        if not (runs_again := id(request) in runs):
            # The engine takes an index to mean that the request's newest token has yet to reach the host.
            request.py_batch_idx = None
        if (
            request.py_return_generation_logits
            and request.state == names.LlmRequestState.GENERATION_IN_PROGRESS
        ):
            # A result leaves out the newest logits, taking them to belong to the pass that is under way.
            shapes.leave_out_newest_logits(request, runs_again)


@PATCH.verified_on(TIGHT)
def case(trial: Trial) -> str:
    if not trial.overlaps():
        raise Skipped("this engine runs without the overlap scheduler")
    before = trial.count("waits")
    trial.serve([Ask(trial.prompt(seed, 4), WIDTH, max_tokens=16) for seed in range(5)])
    if trial.count("waits") == before:
        raise Skipped("no request happened to sit out a pass")
    return "requests sit out passes"
