"""Refuses, in the worker that receives it, a request that could never run.

No other rank sees such a request, so the ranks can't disagree about it.
"""

from __future__ import annotations

from typing import Any

from tensorrt_llm._torch.pyexecutor.resource_manager import KVCacheManager
from tensorrt_llm.executor.utils import RequestError

from ..beams.options import beam_width
from ..scheduling.admission import Capacity, Pool, prompt_too_long
from ..telemetry import counts
from . import beam_support, envelope
from .padding_loan import PaddingLoan
from .refusals import refusing
from .reservations import ReservingScheduler


def attach(executor: Any, chunking: tuple[Any, int] | None) -> None:
    """Gives a warmed-up executor its `capacity` and `padding_loan`. `chunking` is (policy, unit)."""
    engine, cache = executor.model_engine, executor.kv_cache_manager
    pools = _pools(cache) if type(cache) is KVCacheManager else ()
    executor.capacity = Capacity(
        max_beam_width=executor.max_beam_width,
        max_num_tokens=engine.max_num_tokens,
        max_seq_len=engine.max_seq_len,
        max_length=executor.max_seq_len,
        max_sequences=executor.max_num_active_requests,
        chunk_unit=chunking[1] if chunking else None,
        pools=pools,
        sliding_window=beam_support.sliding_window(cache),
        bars_beams=beam_support.what_bars_beams(engine, cache),
    )
    runner, scheduler = engine.cuda_graph_runner, executor.scheduler
    if pools and runner.enabled and engine._cuda_graph_padding_enabled:
        executor.padding_loan = PaddingLoan(engine, cache, pools)
    if pools and executor.max_beam_width > 1:
        scheduler.capacity_scheduler = ReservingScheduler(scheduler.capacity_scheduler, cache, pools)


def admitted(request: Any, capacity: Capacity) -> Any:
    """The `GenerationRequest` to enqueue in place of `request`. Raises `RequestError` if it can't run."""
    params = request.sampling_params
    with refusing():
        sequences = 1 if params.use_beam_search else params.best_of or params.n
        count = capacity.max_new_tokens(
            len(request.prompt_token_ids), params.max_tokens, beam_width(params), sequences
        )
    return envelope.changed(request, max_tokens=count) if params.max_tokens is None else request


def explain_long_prompt(error: Exception, prompt_len: int, max_seq_len: int | None) -> None:
    """Follows `LLM`'s refusal of a prompt over `max_num_tokens`, where raising that would not be enough."""
    if isinstance(error, RequestError):
        counts["refusals"] += 1
        if max_seq_len and prompt_len > max_seq_len:
            raise RequestError(f"{prompt_too_long(prompt_len, max_seq_len)} {error}.") from None


def _pools(cache: KVCacheManager) -> tuple[Pool, ...]:
    free = cache.impl.get_kv_cache_stats().num_free_blocks_per_window_size
    return tuple(
        Pool(
            blocks=count,
            block_size=cache.tokens_per_block,
            window=window,
            reach=window + max(0, min(cache.max_num_tokens, cache.max_seq_len - 1 - window)),
            reuses_blocks=cache.enable_block_reuse,
        )
        for window, count in sorted(free.items())
    )
