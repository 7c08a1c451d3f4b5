"""Gets a request's error, or all of its outputs, through a postprocess worker."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, cast

from ..seams import names, respond
from ..seams.source import SourceTree
from ..telemetry import logger
from .record import Finding, Patch, State
from .trial import WIDE, WIDTH, Ask, Trial

if TYPE_CHECKING:
    from ..seams.api import Output, Postprocessed, Response, Result
    from ..seams.respond import Batches, Outcome


def probe(tree: SourceTree) -> Finding | None:
    # Such a loop puts errors among its outputs and reads its records, and our handlers would trip over both.
    if respond.postprocessor_passes_errors_on(tree):
        reason = (
            "in part: errors are passed on, but the LLM API may still return only a request's first output"
        )
        return Finding(State.ALREADY_UPSTREAM, reason)
    return None


PATCH = Patch(
    name="postprocess_workers",
    fault=(
        "One failed request kills its postprocess worker, after which the requests sent there hang; and "
        "through the LLM API a stream kills it too, and only a request's first output comes back."
    ),
    report="none known",
    remove_when="a postprocess worker passes errors on, and returns every output",
    can_change_tokens=False,
    probe=probe,
)


class _Outputs(list["Output"]):
    """Every output of a request, in the place of its first."""


@PATCH.on(respond.POSTPROCESS)
async def outcome(
    records: dict[int, object], response: Response, handle: Callable[[], Awaitable[Outcome]]
) -> Outcome:
    """What `handle` makes of a response. A failed request's error takes the place of its record."""
    client_id = response.client_id
    if isinstance(response, names.ErrorResponse):
        records[client_id] = response
    if not isinstance(records.get(client_id), names.ErrorResponse):
        try:
            made = await handle()
        except Exception as error:
            logger.exception("Postprocessing failed for request %s", client_id)
            records[client_id] = names.ErrorResponse(client_id, f"Postprocessing failed: {error}", client_id)
        else:
            record = cast("Result", records[client_id])
            if not isinstance(made[0], names.CompletionOutput):
                return made
            return (_Outputs(map(_snapshot, record._outputs)), *made[1:])
    return records[client_id], None, None, None


def _snapshot(output: Output) -> Output:
    """Later responses change the output before it is sent, and a stream's decoder can't be pickled."""
    sent = cast("respond.StreamedOutput", copy.copy(output))
    sent.token_ids, sent.logprobs, sent._incremental_states = sent.token_ids[:], sent.logprobs[:], None
    return sent


@PATCH.on(respond.POSTPROCESSED)
async def with_errors(batches: Batches) -> Batches:
    """Sends an error as it is sent without these workers, and last: the client forgets the request then."""
    async for batch in batches:
        yield batch and [
            output.res if isinstance(output.res, names.ErrorResponse) else output
            for output in cast("list[Postprocessed]", batch)
            if output.is_final or not isinstance(output.res, names.ErrorResponse)
        ]


@PATCH.on(respond.RECEIVED)
def take_outputs(result: Result, response: object) -> object:
    """In the client: gives `result` all the outputs that came, and leaves the first for upstream to read."""
    if not (isinstance(response, names.PostprocOutput) and isinstance(response.res, _Outputs)):
        return response
    result._outputs[:] = response.res
    return response._replace(res=response.res[0])


@PATCH.verified_on({**WIDE, "num_postprocess_workers": 1, "cuda_graph_config": None})
def case(trial: Trial) -> str:
    trial.serve(
        [Ask(trial.prompt(1), 4)], beside=Ask(trial.prompt(0), WIDTH + 1), fails_with="max_beam_width"
    )
    return "a refusal and every beam come through"
