"""Lets an engine with a wide `max_beam_width` start on a small cache."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from .sampler_choice import takes_over
from .swap import Swapped

_mixes_widths = ContextVar("mixes_widths", default=False)


@contextlib.contextmanager
def creating_cache(creator: Any) -> Iterator[None]:
    """Round the construction of a `KvCacheCreator`'s cache."""
    token = _mixes_widths.set(takes_over(creator._model_engine, creator._llm_args, creator._mapping))
    try:
        yield
    finally:
        _mixes_widths.reset(token)


def width_for_window(max_beam_width: int) -> int:
    """The width for which the longest sequence must fit. Admission counts a wider one's blocks itself."""
    return 1 if _mixes_widths.get() else max_beam_width


def warm_up_length(cache: Any, batch_size: int, width: int) -> int:
    """The `max_seq_len` for a graph's warm-up: its longest request takes all the blocks that are left.

    Each beam of each request has a block of its own, and the beams of the longest share the rest.
    """
    blocks = cache.get_num_free_blocks() - batch_size * width + 1
    return blocks * cache.tokens_per_block + 1


def could_be_outgrown(engine: Any, cache: Any, batch_size: int, length: int) -> bool:
    """Whether a graph warmed up at `length` could be replayed for a longer request.

    Attention sizes its launch by the length at capture. A full batch leaves no room for a longer request,
    but a smaller batch that is padded up to this graph does.
    """
    if not hasattr(engine, "memory_is_measured"):  # these graphs are only weighed, on a smaller cache
        return False
    longest = min(engine.max_seq_len, cache.max_seq_len)
    return engine.cuda_graph_runner.config.cuda_graph_padding_enabled and batch_size > 1 and length < longest


def fit_estimation_requests(creator: Any, executor: Any) -> None:
    """Narrows the requests that measure memory, if at `max_beam_width` they would wait for ever."""
    executor.model_engine.memory_is_measured = True
    longest = max(len(request.input_token_ids) for request in creator._dummy_reqs)
    width = executor.capacity.widest(longest, 1)
    if width < creator._max_beam_width:
        with Swapped(creator, _max_beam_width=width):
            creator._dummy_reqs = creator._create_dummy_context_requests(longest)
