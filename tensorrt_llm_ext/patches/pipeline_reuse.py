"""Keeps the pipeline loop's list of last context chunks true.

The loop makes that list, and later updates only the prompts on it. But block reuse comes in between, and can
move a prompt so far on that the chunk in this pass is its last.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ..seams import forward, schedule
from ..seams.scopes import NOTHING, Scope
from .record import Finding, Patch, State
from .trial import TIGHT, Ask, Skipped, Trial

if TYPE_CHECKING:
    from ..seams.engine import Batch, Executor, ModelEngine, Request

PATCH = Patch(
    name="pipeline_reuse",
    fault=(
        "Under pipeline parallelism with chunked prefill, a prompt that block reuse shortens to one chunk "
        "loses its first step: a plain request takes it again, and a beam request can't."
    ),
    report="none known",
    remove_when="the pipeline loop looks for last chunks after it has prepared the batch's resources",
    probe=lambda tree: (
        None
        if schedule.lists_last_chunks(tree)
        else Finding(State.NOT_NEEDED, "the pipeline loop keeps no list of last chunks")
    ),
)


@PATCH.on(schedule.LAST_CHUNKS_LISTED)
def remember(executor: Executor, last_chunks: list[Request], make_list: Callable[[], list[Request]]) -> None:
    def list_again() -> None:
        last_chunks[:] = make_list()

    executor.ext.list_last_chunks = list_again


@PATCH.on(forward.FORWARD)
def once_resources_are_prepared(engine: ModelEngine, batch: Batch) -> Scope:
    if list_again := engine.ext.list_last_chunks:
        engine.ext.list_last_chunks = None
        list_again()
    return NOTHING


@PATCH.verified_on(TIGHT, parallel="pp")
def case(trial: Trial) -> str:
    if not trial.prefills_in_parts:
        raise Skipped("it needs block reuse and chunks, which float32 rules out: use a 16-bit model")
    for _ in range(2):
        trial.serve([Ask(trial.prompt(0, 80), 2)])
    return "a prompt of several chunks, then again from the cache"
