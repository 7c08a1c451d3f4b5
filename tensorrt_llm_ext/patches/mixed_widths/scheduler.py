"""Lets generation requests of every width into one pass. The micro-batch scheduler keeps only one width."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import TYPE_CHECKING

from ...scheduling.rows import RowBudget
from ...seams import names, shapes
from ...seams.requests import has_beams
from ...seams.scopes import InFront, Swapped

if TYPE_CHECKING:
    from ...seams.engine import MicroBatchScheduler, Request
    from ...seams.state import EngineState


class RowScheduler(InFront["MicroBatchScheduler"]):
    """Picks the generation requests itself, and leaves the prompts and the rest of the pass to `inner`."""

    def __init__(self, inner: MicroBatchScheduler, state: EngineState, chunk_unit: int | None) -> None:
        self.inner, self._state, self._chunk_unit = inner, state, chunk_unit
        self.max_num_tokens, self.max_batch_size = inner.max_num_tokens, inner.max_batch_size
        self._budget = RowBudget(inner.max_num_tokens, inner.max_batch_size)

    def schedule(
        self, active_requests: list[Request], inflight_request_ids: Container[int]
    ) -> tuple[Sequence[Request], ...]:
        budget, counts = self._budget, self._state.counts
        if not (self._state.searches and any(map(has_beams, active_requests))):
            budget.owes_prompt = False
            scheduled = self.inner.schedule(active_requests, inflight_request_ids)
            counts["steps.width_1"] += bool(scheduled[-1])
            return scheduled
        prompts, ready = [], {}
        for request in active_requests:
            if request.py_request_id not in inflight_request_ids:
                if (state := request.state) == names.LlmRequestState.GENERATION_IN_PROGRESS:
                    ready[request.py_request_id] = request
                elif state == names.LlmRequestState.CONTEXT_INIT:
                    prompts.append(request)
        widths = {request_id: request.ext.width for request_id, request in ready.items()}
        chosen = budget.choose(widths, self._least_rows(prompts[0]) if prompts else 0)
        chosen.sort(key=widths.__getitem__)  # plain requests' logits are then one slice
        rows = self.max_num_tokens - sum(map(widths.__getitem__, chosen))
        seats = self.max_batch_size - len(chosen)
        contexts: Sequence[Request] = []
        if prompts and rows and seats:
            with Swapped(self.inner, max_num_tokens=rows, max_batch_size=seats):
                *_, contexts, _ = self.inner.schedule(prompts, inflight_request_ids)
        budget.owes_prompt = bool(prompts) and not contexts
        counts.update({f"steps.width_{widths[request_id]}" for request_id in chosen})
        counts["waits"] += len(budget.waiting)
        return shapes.micro_batch(contexts, [ready[request_id] for request_id in chosen])

    def _least_rows(self, prompt: Request) -> int:
        return min(prompt.context_remaining_length, self._chunk_unit or prompt.prompt_len)
