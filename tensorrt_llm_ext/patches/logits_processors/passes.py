"""Runs the processors of a forward pass just before sampling, when every history is up to date."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from ...processors import step
from ...processors.chain import Chain
from ...processors.edits import row_index
from ...processors.plan import Plan
from ...seams import envelope, names, sample, schedule, shapes
from ...seams.requests import first_rows, gets_token
from ...seams.scopes import NOTHING, Scope
from ...transfer import to_host
from . import PATCH

if TYPE_CHECKING:
    from ...seams.engine import Batch, Communicator, Executor, Request


@PATCH.on(schedule.VALIDATED)
def start_chain(executor: Executor, request: Request) -> None:
    state = executor.ext
    if state.served and (plan := envelope.take(request, Plan)) and executor.dist.mapping.is_last_pp_rank():
        chain = Chain(
            plan, request.get_tokens(0), request.py_request_id, state.vocabulary, request.ext.search
        )
        chain.beams_first, request.ext.chain = shapes.shows_beams_first(), chain
        state.chains.watch(chain)


@PATCH.on(sample.SAMPLING)
def process(executor: Executor, batch: Batch, outputs: dict[str, torch.Tensor]) -> Scope:
    state = executor.ext
    if state.chains or (
        state.served and any(request.py_return_context_logits for request in batch.context_requests)
    ):
        return _processed(executor, batch, outputs)
    return NOTHING


@contextlib.contextmanager
def _processed(executor: Executor, batch: Batch, outputs: dict[str, torch.Tensor]) -> Iterator[None]:
    logits = outputs["logits"] = _without_unwanted_context_rows(batch, outputs["logits"])
    rows = first_rows(batch)
    prompt_ends = [
        (request, logits[row].clone())
        for request, row in rows[: len(batch.context_requests)]
        if request.py_return_context_logits and gets_token(request)
    ]
    _edit(executor, logits, rows)
    yield
    # A prompt's last row is also the first generated token's. As context logits it stays unedited.
    with torch.inference_mode():
        for request, raw in prompt_ends:
            stored = request.py_result._context_logits
            if stored._logits_indices:
                stored._storage[stored._logits_indices[-1][1] - 1, 0].copy_(raw, non_blocking=True)


def _edit(executor: Executor, logits: torch.Tensor, rows: list[tuple[Request, int]]) -> None:
    """Failures join the pass's results."""
    jobs: list[step.Job] = []
    request_ids, masked = [], set()
    for request, row in rows:
        if (chain := request.ext.chain) is not None and gets_token(request):
            if chain.search is None:
                for position in range(request.py_orig_prompt_len + chain.length, request.get_num_tokens(0)):
                    chain.append(request.get_token(0, position))
            if executor.guided_decoder is not None and request.guided_decoding_params is not None:
                masked.add(len(jobs))
            request_ids.append(request.py_request_id)
            jobs.append((chain, row))
    if not jobs:
        return
    failures = step.run(logits, jobs)
    if executor.dist.mapping.tp_size > 1 and any(chain.may_fail_alone for chain, _ in jobs):
        failures = _agree_with_other_ranks(executor.dist, logits, jobs, failures)
    for index, message in failures.items():
        executor.ext.next_results().failures[request_ids[index]] = message
    suspects, flags = step.check(logits, jobs, masked)
    if flags is not None:
        ids, messages = [request_ids[index] for index, _ in suspects], [text for _, text in suspects]
        executor.ext.next_results().suspects.append((ids, to_host(flags), messages))


def _agree_with_other_ranks(
    dist: Communicator, logits: torch.Tensor, jobs: list[step.Job], failures: dict[int, str]
) -> dict[int, str]:
    """Each tensor-parallel rank ran the processors. Any rank's failure counts, and rank 0's edits hold."""
    if spans := [range(row, row + chain.width_now) for chain, row in jobs if chain.runs_user_code]:
        with torch.inference_mode():
            index = row_index(spans, logits.device)
            logits[index] = names.allgather(logits[index], dist.mapping, dim=0)[: len(index)]
    agreed: dict[int, str] = {}
    for of_rank in reversed(dist.tp_allgather(failures)):
        agreed |= of_rank
    return agreed


def _without_unwanted_context_rows(batch: Batch, logits: torch.Tensor) -> torch.Tensor:
    """Leaves one row for a prompt that returns no context logits, which is what sampling counts on.

    Once any prompt asks for context logits, the model returns a row for every token of every prompt.
    """
    contexts = batch.context_requests
    if not any(request.py_return_context_logits for request in contexts):
        return logits
    spans, end = [], 0
    for request in contexts:
        end += request.context_chunk_size
        spans.append(
            range(end - (request.context_chunk_size if request.py_return_context_logits else 1), end)
        )
    generation_rows = sum(request.ext.width for request in batch.generation_requests)
    if sum(map(len, spans)) == end or len(logits) < end + generation_rows:
        return logits
    return logits[row_index([*spans, range(end, len(logits))], logits.device)]
