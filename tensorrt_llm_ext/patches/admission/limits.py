"""Refuses, in the worker that receives it, a request that could never run.

No other rank sees such a request, so the ranks can't disagree about it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...beams.options import beam_width
from ...scheduling.admission import Capacity, Pool, prompt_too_long
from ...seams import envelope, features, names, startup, submit
from . import PATCH
from .reservations import reserve_blocks

if TYPE_CHECKING:
    from ...seams.api import Llm, Submission
    from ...seams.engine import Cache, Executor


@PATCH.on(startup.EXECUTOR_BUILT)
def measure(executor: Executor, chunk_unit: int | None) -> None:
    if not executor.ext.served:
        return
    engine, cache = executor.model_engine, executor.kv_cache_manager
    pools = _pools(cache) if type(cache) is names.KVCacheManager else ()
    executor.ext.capacity = Capacity(
        max_beam_width=executor.max_beam_width,
        max_num_tokens=engine.max_num_tokens,
        max_seq_len=engine.max_seq_len,
        max_length=executor.max_seq_len,
        max_sequences=executor.max_num_active_requests,
        chunk_unit=chunk_unit,
        pools=pools,
        sliding_window=min((pool.window for pool in pools if pool.window < cache.max_seq_len), default=None),
        bars_beams=features.what_bars_beams(engine, cache),
    )
    if pools:
        reserve_blocks(executor, pools)


@PATCH.on(submit.ENQUEUE)
def admitted(executor: Executor, request: Submission) -> Submission:
    if (capacity := executor.ext.capacity) is None:
        return request
    params = request.sampling_params
    sequences = 1 if params.use_beam_search else params.best_of or params.n
    count = capacity.max_new_tokens(
        len(request.prompt_token_ids), params.max_tokens, beam_width(params), sequences
    )
    return envelope.changed(request, max_tokens=count) if params.max_tokens is None else request


@PATCH.on(submit.CHECK_FAILED)
def explain_long_prompt(llm: Llm, error: Exception, prompt_len: int) -> None:
    """Follows `LLM`'s refusal of a prompt over `max_num_tokens`, where raising that would not be enough."""
    if isinstance(error, names.RequestError):
        llm.ext.counts["refusals"] += 1
        if (max_seq_len := llm.args.max_seq_len) and prompt_len > max_seq_len:
            raise names.RequestError(f"{prompt_too_long(prompt_len, max_seq_len)} {error}.") from None


def _pools(cache: Cache) -> tuple[Pool, ...]:
    return tuple(
        Pool(
            blocks=count,
            block_size=cache.tokens_per_block,
            window=window,
            reach=window + max(0, min(cache.max_num_tokens, cache.max_seq_len - 1 - window)),
            reuses_blocks=cache.enable_block_reuse,
        )
        for window, count in sorted(cache.impl.get_kv_cache_stats().num_free_blocks_per_window_size.items())
    )
