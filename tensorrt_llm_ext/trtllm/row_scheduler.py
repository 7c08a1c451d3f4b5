"""Lets generation requests of every width into one pass. The micro-batch scheduler keeps only one width."""

from __future__ import annotations

from typing import Any

from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest, LlmRequestState

from ..scheduling.rows import RowBudget
from ..telemetry import counts
from .requests import has_beams, rows_of
from .swap import Swapped


class RowScheduler:
    """Picks the generation requests itself, and leaves the prompts and the rest of the pass to `inner`."""

    def __init__(self, inner: Any, sampler: Any, chunk_unit: int | None) -> None:
        self._inner, self._sampler, self._chunk_unit = inner, sampler, chunk_unit
        self._budget = RowBudget(inner.max_num_tokens, inner.max_batch_size)

    def schedule(self, active_requests: list[LlmRequest], inflight_request_ids: Any) -> Any:
        inner, budget = self._inner, self._budget
        if not (self._sampler.searches and any(map(has_beams, active_requests))):
            budget.owes_prompt = False
            contexts, generating = inner.schedule(active_requests, inflight_request_ids)
            counts["steps.width_1"] += bool(generating)
            return contexts, generating
        prompts, ready = [], {}
        for request in active_requests:
            if request.py_request_id not in inflight_request_ids:
                if (state := request.state) == LlmRequestState.GENERATION_IN_PROGRESS:
                    ready[request.py_request_id] = request
                elif state == LlmRequestState.CONTEXT_INIT:
                    prompts.append(request)
        widths = {request_id: rows_of(request) for request_id, request in ready.items()}
        chosen = budget.choose(widths, self._least_rows(prompts[0]) if prompts else 0)
        chosen.sort(key=widths.__getitem__)  # plain requests' logits are then one slice
        rows = inner.max_num_tokens - sum(map(widths.__getitem__, chosen))
        seats, contexts = inner.max_batch_size - len(chosen), []
        if prompts and rows and seats:
            with Swapped(inner, max_num_tokens=rows, max_batch_size=seats):
                contexts, _ = inner.schedule(prompts, inflight_request_ids)
        budget.owes_prompt = bool(prompts) and not contexts
        counts.update({f"steps.width_{widths[request_id]}" for request_id in chosen})
        counts["waits"] += len(budget.waiting)
        return contexts, [ready[request_id] for request_id in chosen]

    def _least_rows(self, prompt: LlmRequest) -> int:
        return min(prompt.context_remaining_length, self._chunk_unit or prompt.prompt_len)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)
