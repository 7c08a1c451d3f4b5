"""Builds the model engine at width 1, with a row for each beam. The executor goes on counting requests."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ...beams.inheritance import Inheritance
from ...scheduling.rows import graph_rows
from ...seams import features, pools, schedule, startup
from ...seams.scopes import NOTHING, Scope, Swapped
from . import PATCH
from .outputs import RowGuide
from .rows import captured_length
from .scheduler import RowScheduler

if TYPE_CHECKING:
    from ...seams.api import LlmArgs
    from ...seams.engine import Cache, Executor, ModelEngine, Request
    from ...seams.state import EngineState


@PATCH.on(startup.ENGINE_ARGUMENTS)
def counting_rows(llm_args: LlmArgs) -> LlmArgs:
    requests, width = llm_args.max_batch_size, llm_args.max_beam_width
    if width == 1 or not features.takes_our_sampler(llm_args):
        return llm_args
    rows = min(requests * width, llm_args.max_num_tokens or requests * width)
    changes: dict[str, object] = {"max_beam_width": 1, "max_batch_size": rows}
    if (graphs := llm_args.cuda_graph_config) is not None:
        # Widths add up to any number, so without padding few passes would have a graph.
        sizes = graph_rows(graphs.batch_sizes, requests, width, rows)
        changes["cuda_graph_config"] = graphs.model_copy(
            update={"batch_sizes": sizes, "max_batch_size": sizes[-1], "enable_padding": True}
        )
    return llm_args.model_copy(update=changes)


@PATCH.on(startup.ENGINE_BUILT)
def count_requests_again(engine: ModelEngine, llm_args: LlmArgs) -> None:
    if engine.max_beam_width == llm_args.max_beam_width:
        return
    requests = llm_args.max_batch_size
    slots = requests * engine.mapping.pp_size
    engine.llm_args, engine.get_max_num_sequences = llm_args, lambda: slots  # the executor reads these
    # The engine cuts max_num_tokens to what its batch can hold, and would count a full prompt for each row.
    engine.max_num_tokens = min(engine.max_num_tokens, max(engine.batch_size, requests * engine.max_seq_len))
    engine.ext.has_rows = engine.ext.served


@PATCH.on(startup.EXECUTOR_BUILT)
def take_rows(executor: Executor, chunk_unit: int | None) -> None:
    state, engine, cache = executor.ext, executor.model_engine, executor.kv_cache_manager
    if not (state.has_rows and state.searcher):
        return
    scheduler = executor.scheduler
    scheduler.micro_batch_scheduler = RowScheduler(scheduler.micro_batch_scheduler, state, chunk_unit)
    if executor.guided_decoder is not None:
        executor.guided_decoder = RowGuide(executor.guided_decoder)
    blocks = cache.get_num_free_blocks()
    too_few = captured_length(blocks, engine.batch_size, cache.tokens_per_block) < cache.max_seq_len
    state.graph_blocks = blocks if too_few else None
    if not features.what_bars_beams(engine, cache):  # else admission lets none in
        state.inheritance = Inheritance(state.searcher.state, _pools(cache))
        pools.holds_views(state, cache)


@PATCH.on(pools.FREEING)
def drop_views(state: EngineState) -> None:
    """The state outlives the cache that memory is measured with."""
    state.inheritance = None


@PATCH.on(schedule.VALIDATING)
def allow_narrower(executor: Executor, request: Request) -> Scope:
    """Upstream's other checks follow its width check, so that one has to pass rather than be caught."""
    if not executor.ext.has_rows:
        return NOTHING
    return Swapped(executor, max_beam_width=min(request.sampling_config.beam_width, executor.max_beam_width))


def _pools(cache: Cache) -> list[torch.Tensor]:
    """Each pool, as [blocks, layers, key or value, heads, tokens, head size]."""
    pool_of_layer = cache.kv_cache_pool_mapping[:, 0].tolist()
    views = []
    for pool in range(cache.num_pools):
        layer = pool_of_layer.index(pool)
        shape = (2, cache.num_kv_heads_per_layer[layer], cache.tokens_per_block, cache.head_dim)
        if 0 in shape:  # of layers without attention; its place in the list is still its index
            views.append(torch.empty(0, 0, *shape, dtype=torch.int64))
            continue
        first = cache.impl.get_primary_pool_data(layer)  # [blocks, key or value, values]
        whole = first.as_strided((len(first), first.stride(0)), (first.stride(0), 1))
        views.append(whole.view(len(first), pool_of_layer.count(pool), *shape))
    return views
