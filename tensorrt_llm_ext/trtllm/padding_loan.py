"""The cache blocks of the requests that pad CUDA graphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest

from ..scheduling.admission import Pool
from ..versions import adapters
from .reservations import blocks_needed, unpromised_blocks, waits
from .width_passes import add_padding_request


class PaddingLoan:
    """Lends the blocks of the graphs' padding requests to a request that needs nearly the whole cache."""

    def __init__(self, engine: Any, cache: Any, pools: Sequence[Pool]) -> None:
        self._engine, self._cache, self._pools = engine, cache, pools
        passes = getattr(engine, "width_passes", None)
        self._requests: dict[int, LlmRequest] = passes.padding_requests if passes else {}
        self._widths = list(self._requests) if passes else [1]
        if not passes:  # made on first use, it could take a block that is promised to another request
            self._hold()

    def update(self, new_requests: list[LlmRequest], active_requests: list[LlmRequest]) -> None:
        """Call when requests have been activated, which all ranks do alike, and before scheduling."""
        if self._requests:
            if any(map(self._needs_loan, new_requests)):
                self._release()
        elif self._widths and not any(map(self._needs_loan, active_requests)):
            started = [request for request in active_requests if not waits(request)]
            if min(unpromised_blocks(self._cache, self._pools, started)) >= sum(self._widths):
                self._hold()

    def _needs_loan(self, request: LlmRequest) -> bool:
        return any(blocks_needed(request, pool) > pool.blocks - sum(self._widths) for pool in self._pools)

    def _hold(self) -> None:
        for width in self._widths:
            self._requests[width] = add_padding_request(self._engine, self._cache, width)
        self._tell_runner()

    def _release(self) -> None:
        while self._requests:
            self._cache.free_resources(self._requests.popitem()[1])
        self._tell_runner()

    def _tell_runner(self) -> None:
        if not hasattr(self._engine, "width_passes"):  # which tells it before each pass
            runner = self._engine.cuda_graph_runner
            vars(runner).update(adapters.padding_fields(runner, self._requests.get(1)))
            runner.padding_enabled = bool(self._requests)
