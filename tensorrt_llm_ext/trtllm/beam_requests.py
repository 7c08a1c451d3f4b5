"""Reads a beam request's settings in the worker, before the native request drops most of them."""

from __future__ import annotations

from typing import Any

from ..beams.options import IGNORED_WITH_BEAMS, beam_width, check_logprob_counts, check_width, search_options
from . import envelope
from .refusals import refusing

#: Kept from the native request. It refuses values that the search takes, such as a negative length penalty;
#: and given a width per step, the scheduler would budget for that while the pass runs the full width.
_NOT_NATIVE = (*IGNORED_WITH_BEAMS, "length_penalty", "beam_search_diversity_rate", "beam_width_array")


def with_search_options(request: Any, executor: Any) -> Any:
    """The `GenerationRequest` to enqueue in place of `request`. Raises `RequestError` for a bad one."""
    params = request.sampling_params
    with refusing():
        _check_against_vocabulary(request, executor.model_engine.model)
        width = beam_width(params)
        if width == 1:
            # The native request would take its width from the array, and the scheduler read past its end.
            has_array = params.beam_width_array is not None
            return envelope.changed(request, beam_width_array=None) if has_array else request
        check_width(width, executor.sampler.max_beam_width)  # the engine's own changes with each pass
        options = search_options(params)
    rows = _rows_in_a_pass(request, width, executor)
    return envelope.enclose(request, options, best_of=rows, **dict.fromkeys(_NOT_NATIVE))


def _rows_in_a_pass(request: Any, width: int, executor: Any) -> int:
    """The width of the passes that a search of this width runs in. Nothing reads its spare rows."""
    passes = getattr(executor.model_engine, "width_passes", None)
    wider = next((rows for rows in passes.ride_widths if rows >= width), width) if passes else width
    params, capacity = request.sampling_params, getattr(executor, "capacity", None)
    if wider == width or capacity is None or params.additional_model_outputs:  # these have a column per row
        return width
    return (
        wider if capacity.has_room_to_ride(len(request.prompt_token_ids), params.max_tokens, wider) else width
    )


def _check_against_vocabulary(request: Any, model: Any) -> None:
    """Refuses what would end the event loop, or a thread that reads its responses."""
    head = getattr(getattr(model, "llm", model), "lm_head", None)  # a vision model holds its decoder
    if (vocab_size := getattr(head, "num_embeddings", None)) is None:
        return
    params, token_ids = request.sampling_params, request.prompt_token_ids
    check_logprob_counts(params, vocab_size)
    # The executor would send this error once per sample, and the second finds the request forgotten.
    has_siblings = (params.best_of or 1) > 1 and not params.use_beam_search
    is_text = request.multimodal_params is None
    if has_siblings and is_text and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
        raise ValueError(f"The prompt holds a token id out of range for a vocabulary of {vocab_size}")
