"""Builds the model engine at width 1, with a row for each beam. It never hears of beams."""

from __future__ import annotations

from typing import Any

from ..scheduling.rows import graph_rows


def counting_rows(llm_args: Any) -> Any:
    """A copy of the arguments for the model engine alone, whose sizes count rows rather than requests."""
    requests, width = llm_args.max_batch_size, llm_args.max_beam_width
    rows = min(requests * width, llm_args.max_num_tokens or requests * width)
    changes = {"max_beam_width": 1, "max_batch_size": rows}
    if (graphs := llm_args.cuda_graph_config) is not None:
        # Widths add up to any number, so without padding few passes would have a graph.
        sizes = graph_rows(graphs.batch_sizes, requests, width, rows)
        changes["cuda_graph_config"] = graphs.model_copy(
            update={"batch_sizes": sizes, "max_batch_size": sizes[-1], "enable_padding": True}
        )
    return llm_args.model_copy(update=changes)


def count_requests_again(engine: Any, llm_args: Any) -> None:
    """Call once the engine is built. The executor reads these, and goes on counting requests."""
    requests = llm_args.max_batch_size
    slots = requests * engine.mapping.pp_size
    engine.llm_args, engine.get_max_num_sequences = llm_args, lambda: slots
    # The engine cuts max_num_tokens to what its batch can hold, and would count a full prompt for each row.
    engine.max_num_tokens = min(engine.max_num_tokens, max(engine.batch_size, requests * engine.max_seq_len))
    engine.has_rows = True
