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
        check_width(width, executor.sampler.max_beam_width)
        options = search_options(params)
    return envelope.enclose(request, options, best_of=width, **dict.fromkeys(_NOT_NATIVE))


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
