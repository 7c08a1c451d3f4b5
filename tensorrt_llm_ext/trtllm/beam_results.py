"""The client's side of a beam request."""

from __future__ import annotations

import copy
from typing import Any

from ..beams.options import beam_width
from .sampler_choice import reaches_workers


def readable_params(params: Any, llm: Any) -> Any:
    """`params`, or a copy with which the request's result reads its responses rightly."""
    if not reaches_workers(llm.args):
        return params
    # Upstream tokenizes `stop` only while it fills in a missing `end_id`, and refuses a request without that.
    if params.stop and llm.tokenizer is not None and (params.use_beam_search or not params._stop_word_ids):
        params = copy.copy(params)
        texts = [params.stop] if isinstance(params.stop, str) else params.stop
        params._stop_word_ids = [llm.tokenizer.encode(text, add_special_tokens=False) for text in texts]
    # One beam is streamed as deltas, and under this flag the result would take each for the whole output.
    if params.use_beam_search and beam_width(params) == 1:
        params = copy.copy(params)
        params.use_beam_search = False
    return params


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
    if start := len(payload.included_prompt):
        # Upstream would find stop strings in the prompt, and count it against logprobs and logits.
        payload.output_token_ids = [tokens[start:] for tokens in payload.output_token_ids]


def after_reading(result: Any, payload: Any) -> None:
    if payload.included_prompt:
        for output in result.outputs:
            _prepend(payload.included_prompt, output, result)
    if payload.is_final:
        return
    # The search ends hypotheses on stop strings itself. Upstream has just ended the whole request on one.
    result._done = False
    for output in result.outputs:
        output.finish_reason = output.stop_reason = None
        output.text = output.text.rstrip("\ufffd")  # the next token may complete the character


def _prepend(prompt: list[int], output: Any, result: Any) -> None:
    params, generated = result.sampling_params, output.token_ids
    output.token_ids = prompt + generated
    if params.detokenize and result.tokenizer is not None:
        style = {
            name: getattr(params, name) for name in ("skip_special_tokens", "spaces_between_special_tokens")
        }
        cut = len(result.tokenizer.decode(generated, **style)) - len(output.text)  # from a stop string on
        text = result.tokenizer.decode(output.token_ids, **style)
        output.text = text[: len(text) - cut]
