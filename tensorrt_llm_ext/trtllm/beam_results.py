"""The client's side of a beam request."""

from __future__ import annotations

from typing import Any


def hypotheses_in(result: Any, response: Any) -> Any:
    """The response's payload if it holds the hypotheses of our search, else None."""
    if not result.sampling_params.use_beam_search:
        return None
    payload = getattr(response, "result", None)
    return payload if getattr(payload, "holds_hypotheses", False) else None


def before_reading(result: Any, payload: Any) -> None:
    result.use_trtllm_sampler = True  # to upstream: each response holds all log-probabilities so far
    if payload.is_final:
        del result._outputs[len(payload.output_token_ids) :]  # fewer sequences may exist than were asked for


def after_reading(result: Any, payload: Any) -> None:
    if payload.is_final:
        return
    # The search ends hypotheses on stop strings itself. Upstream has just ended the whole request on one.
    result._done = False
    for output in result.outputs:
        output.finish_reason = output.stop_reason = None
        output.text = output.text.rstrip("\ufffd")  # the next token may complete the character
