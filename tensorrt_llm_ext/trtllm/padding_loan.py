"""The cache block of the request that pads CUDA graphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorrt_llm._torch.pyexecutor.cuda_graph_runner import CUDA_GRAPH_DUMMY_REQUEST_ID
from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest

from ..scheduling.admission import Pool
from ..versions import adapters
from .reservations import blocks_needed, unpromised_blocks, waits


class PaddingLoan:
    """Lends the blocks of the graphs' padding request to a request that needs the whole cache."""

    def __init__(self, engine: Any, cache: Any, pools: Sequence[Pool]) -> None:
        self._engine, self._cache, self._pools = engine, cache, pools
        self._blocks: int = engine.max_beam_width
        self.request: LlmRequest | None = None
        self._hold()  # made on first use, it could take a block that is promised to another request

    def update(self, new_requests: list[LlmRequest], active_requests: list[LlmRequest]) -> None:
        """Call when requests have been activated, which all ranks do alike, and before scheduling."""
        if self.request is not None:
            if any(map(self._needs_loan, new_requests)):
                self._cache.free_resources(self.request)
                self._pad_with(None)
        elif not any(map(self._needs_loan, active_requests)):
            started = [request for request in active_requests if not waits(request)]
            if min(unpromised_blocks(self._cache, self._pools, started)) >= self._blocks:
                self._hold()

    def _needs_loan(self, request: LlmRequest) -> bool:
        return any(blocks_needed(request, pool) > pool.blocks - self._blocks for pool in self._pools)

    def _hold(self) -> None:
        engine = self._engine
        (request,) = self._cache.add_dummy_requests(
            [CUDA_GRAPH_DUMMY_REQUEST_ID - 1],  # a later version makes a request of its own at start-up
            is_gen=True,
            use_mrope=engine.use_mrope,
            max_beam_width=engine.max_beam_width,
        )
        request.is_cuda_graph_dummy = True
        self._pad_with(request)

    def _pad_with(self, request: LlmRequest | None) -> None:
        self.request, runner = request, self._engine.cuda_graph_runner
        vars(runner).update(adapters.padding_fields(runner, request))
        runner.padding_enabled = request is not None
