"""Runs the processors of a forward pass just before sampling, when every history is up to date."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from tensorrt_llm._torch.distributed import allgather

from ..processors import step
from ..processors.chain import Chain
from ..processors.edits import row_index
from ..processors.plan import Plan
from ..versions import adapters
from . import envelope
from .processing_guide import DeferredGuide
from .processing_rows import drop_unwanted_context_rows, gets_token, request_rows
from .sampler import MixedWidthSampler

#: While there are none, a pass need not be searched for them.
_chains: weakref.WeakSet[Chain] = weakref.WeakSet()


def admit(executor: Any, request: Any) -> None:
    """Gives a request with processors its `py_chain`, on the ranks that sample. It follows `py_search`."""
    plan = envelope.take(request, Plan)
    if plan is not None and executor.dist.mapping.is_last_pp_rank():
        search, vocabulary = getattr(request, "py_search", None), executor.sampler.vocabulary
        request.py_chain = Chain(plan, request.get_tokens(0), request.py_request_id, vocabulary, search)
        request.py_chain.beams_first = adapters.shows_beams_first(executor.model_engine)
        _chains.add(request.py_chain)


def is_needed(executor: Any, batch: Any) -> bool:
    return (
        bool(_chains)
        or isinstance(executor.guided_decoder, DeferredGuide)
        or any(request.py_return_context_logits for request in batch.context_requests)
    )


@contextlib.contextmanager
def processed(executor: Any, batch: Any, outputs: dict[str, Any]) -> Iterator[None]:
    """Edits `outputs["logits"]` for the sampling that it encloses, and tells the sampler of failures."""
    logits = outputs["logits"] = drop_unwanted_context_rows(batch, outputs["logits"])
    rows = request_rows(batch)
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


def _edit(executor: Any, logits: torch.Tensor, rows: list[tuple[Any, int]]) -> None:
    sampler: MixedWidthSampler = executor.sampler
    requests, jobs = [], []
    for request, row in rows:
        if (chain := getattr(request, "py_chain", None)) is not None and gets_token(request):
            if chain.search is None:
                for position in range(request.py_orig_prompt_len + chain.length, request.get_num_tokens(0)):
                    chain.append(request.get_token(0, position))
            requests.append(request)
            jobs.append((chain, row))

    failures = step.run(logits, jobs) if jobs else {}
    if executor.dist.mapping.tp_size > 1 and any(chain.runs_user_code for chain, _ in jobs):
        failures = _agree_with_other_ranks(executor.dist, logits, jobs, failures)
    for index, message in failures.items():
        sampler.fail(requests[index], message)

    masked: set[int] = set()
    if isinstance(executor.guided_decoder, DeferredGuide):
        for request, message in executor.guided_decoder.mask(logits, rows):
            sampler.fail(request, message)
        masked = {i for i, request in enumerate(requests) if request.guided_decoding_params is not None}

    suspects, flags = step.check(logits, jobs, masked)
    if flags is not None:
        sampler.fail_if([requests[index] for index, _ in suspects], flags, [text for _, text in suspects])


def _agree_with_other_ranks(
    dist: Any, logits: torch.Tensor, jobs: list[step.Job], failures: dict[int, str]
) -> dict[int, str]:
    """Each tensor-parallel rank ran the user's code. Any rank's failure counts, and rank 0's edits hold."""
    spans = [range(row, row + chain.width_now) for chain, row in jobs if chain.runs_user_code]
    with torch.inference_mode():
        index = row_index(spans, logits.device)
        logits[index] = allgather(logits[index], dist.mapping, dim=0)[: len(index)]
    agreed: dict[int, str] = {}
    for of_rank in reversed(dist.tp_allgather(failures)):
        agreed |= of_rank
    return agreed
