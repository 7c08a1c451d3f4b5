"""The caller's side of a beam request's responses."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...seams import names, respond
from ...seams.scopes import NOTHING, Scope
from ...seams.texts import prepend
from . import PATCH

if TYPE_CHECKING:
    from ...seams.api import Payload, Result


@PATCH.on(respond.READING)
def read_hypotheses(result: Result, response: object) -> Scope:
    payload = getattr(response, "result", None) if result.sampling_params.use_beam_search else None
    is_ours = isinstance(payload, names.LlmResult) and "ext_prompt" in vars(payload)
    return _reading(result, payload) if payload and is_ours else NOTHING


@contextlib.contextmanager
def _reading(result: Result, payload: Payload) -> Iterator[None]:
    result.use_trtllm_sampler = False  # to upstream: a response holds only the new log-probabilities
    if payload.is_final:
        del result._outputs[len(payload.output_token_ids) :]  # fewer sequences may exist than were asked for
    if start := len(payload.ext_prompt):
        # Upstream would find stop strings in the prompt, and count it against logprobs and logits.
        payload.output_token_ids = [tokens[start:] for tokens in payload.output_token_ids]
    yield
    if payload.ext_prompt:
        for output in result.outputs:
            prepend(payload.ext_prompt, output, result)
    if payload.is_final:
        return
    # The search ends hypotheses on stop strings itself. Upstream has just ended the whole request on one.
    result._done = False
    for output in result.outputs:
        output.finish_reason = output.stop_reason = None
        output.text = output.text.rstrip("\ufffd")  # the next token may complete the character
