"""Puts a search's hypotheses into the responses that the executor sends.

The native request holds each beam's picks step by step, which spell no hypothesis. Attributes set on the
Python result take precedence over the native result's, so the client reads ours in their place.
"""

from __future__ import annotations

from typing import Any

import torch
from tensorrt_llm._torch.pyexecutor.llm_request import FinishReason, LlmRequest, LlmRequestState
from tensorrt_llm.executor.result import Logprob

from ..beams.news import Ending
from ..beams.search import BeamOutput, Search


def finish(request: LlmRequest) -> None:
    """Completes a request whose search is done."""
    search = request.py_search
    pool = search.trellis.pool
    for beam in range(request.sampling_config.beam_width):
        hypothesis = pool[min(beam, len(pool) - 1)]
        request.set_finished_reason(_reason(search, hypothesis.ending, hypothesis.last_token), beam)
    request.state = LlmRequestState.GENERATION_COMPLETE


def with_hypotheses(request: LlmRequest, response: Any) -> Any:
    """Fills in a beam request's response. Returns None when a stream has nothing new."""
    search: Search = request.py_search
    result, count = response.result, search.options.returned
    result.generation_logits = None
    if result.is_final:
        unstarted = BeamOutput([], [], 0.0, None if search.options.logprobs is None else [], Ending.NONE)
        outputs = search.outputs() or [unstarted] * count
        result.finish_reasons = [
            _reason(search, output.ending, output.token_ids[-1] if output.token_ids else None)
            for output in outputs
        ]
        if request.py_return_generation_logits:
            result.generation_logits = _logits_along(request, outputs)
    else:
        length = search.settled_length()
        if length <= getattr(request, "py_streamed_length", 0):
            return None
        request.py_streamed_length = length
        outputs = [search.prefix(length)] * count
        result.finish_reasons = [FinishReason.NOT_FINISHED] * count

    with_prompt = search.options.include_prompt and not request.streaming
    prompt = request.get_tokens(0)[: search.prompt_len] if with_prompt else []
    result.output_token_ids = [prompt + output.token_ids for output in outputs]
    result.cum_log_probs = [output.cumulative_logprob for output in outputs]
    result.log_probs = None if search.options.logprobs is None else [_logprobs(output) for output in outputs]
    result.holds_hypotheses, result.included_prompt = True, prompt
    return response


def _reason(search: Search, ending: Ending, last_token: int | None) -> Any:
    if ending is Ending.TOKEN and last_token == search.options.end_id:
        return FinishReason.END_ID
    if ending is Ending.NONE:
        return FinishReason.CANCELLED
    return FinishReason.LENGTH if ending is Ending.LENGTH else FinishReason.STOP_WORDS


def _logprobs(output: BeamOutput) -> list[dict[int, Logprob]]:
    return [{token: Logprob(*entry) for token, entry in entries.items()} for entries in output.logprobs or []]


def _logits_along(request: LlmRequest, outputs: list[BeamOutput]) -> torch.Tensor | None:
    """[outputs, tokens, vocab]: the row that each token was chosen from."""
    stored = request.py_result._generation_logits.get(
        all_logits=True, exclude_last=False
    )  # [steps, width, vocab]
    if stored is None:
        return None
    rows = [stored[range(len(output.sources)), output.sources] for output in outputs]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
