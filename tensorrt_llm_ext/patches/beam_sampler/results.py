"""The caller's side of a beam request's responses."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from ...beams.growing_text import GrowingText
from ...seams import names, respond
from ...seams.scopes import NOTHING, Scope, Swapped
from ...seams.texts import decode, prepend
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
    if payload.is_final:
        yield
        for output in result.outputs if payload.ext_prompt else ():
            prepend(payload.ext_prompt, output, result)
        return
    # Upstream would decode each whole text again, and end the whole request on a stop string.
    with Swapped(result, tokenizer=None):
        yield
    if result.sampling_params.detokenize and result.tokenizer is not None:
        for streamed in cast("list[respond.StreamedOutput]", result.outputs):
            text = streamed._incremental_states = cast(
                "GrowingText", streamed._incremental_states or GrowingText()
            )
            streamed._last_text_len = len(streamed.text)
            streamed.text = text.of(streamed.token_ids, lambda token_ids: decode(token_ids, result))
