"""Puts a search's hypotheses into the responses that the executor sends.

The native request holds the token that each beam took at each step, which spell no hypothesis. What is set on
the Python result takes precedence over the native result, so the client reads ours in their place.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ...beams.news import Ending
from ...beams.search import BeamOutput, Search
from ...seams import names, respond
from ...seams.requests import end_with_error
from . import PATCH

if TYPE_CHECKING:
    from ...seams.api import Response
    from ...seams.engine import Executor, Request


def finish(request: Request, search: Search) -> None:
    """Completes a request whose search is done."""
    pool = search.trellis.pool
    for beam in range(request.ext.width):
        hypothesis = pool[min(beam, len(pool) - 1)]
        request.set_finished_reason(_reason(search, hypothesis.ending, hypothesis.last_token), beam)
    request.state = names.LlmRequestState.GENERATION_COMPLETE


@PATCH.on(respond.RESPONDING)
def answer_failed(executor: Executor) -> None:
    while executor.ext.failed:
        end_with_error(executor, *executor.ext.failed.pop(0))


@PATCH.on(respond.RESPONSE)
def with_hypotheses(request: Request, response: Response) -> Response | None:
    """None when a stream has nothing new."""
    if (search := request.ext.search) is None:
        return response
    result, count = response.result, search.options.returned
    wants_logprobs = search.options.logprobs is not None
    result.generation_logits, sent = None, request.ext.streamed_length
    if result.is_final:
        unstarted = BeamOutput([], [], 0.0, [] if wants_logprobs else None, Ending.NONE)
        outputs = search.outputs() or [unstarted] * count
        if request.streaming:  # it has begun every output, and so must end each
            outputs += outputs[-1:] * (count - len(outputs))
        logprobs = [_logprobs(output, sent) for output in outputs] if wants_logprobs else None
        result.finish_reasons = [
            _reason(search, output.ending, output.token_ids[-1] if output.token_ids else None)
            for output in outputs
        ]
        if request.py_return_generation_logits:
            result.generation_logits = _logits_along(request, outputs)
    else:
        length = search.settled_length()
        if length <= sent:
            return None
        request.ext.streamed_length = length
        outputs = [search.prefix(length)] * count
        logprobs = [_logprobs(outputs[0], sent)] * count if wants_logprobs else None
        result.finish_reasons = [names.FinishReason.NOT_FINISHED] * count

    with_prompt = search.options.include_prompt and not request.streaming
    prompt = result.ext_prompt = request.get_tokens(0)[: search.prompt_len] if with_prompt else []
    result.output_token_ids = [prompt + output.token_ids for output in outputs]
    result.cum_log_probs = [output.cumulative_logprob for output in outputs]
    result.log_probs = logprobs
    return response


def _reason(search: Search, ending: Ending, last_token: int | None) -> object:
    if ending is Ending.TOKEN and last_token == search.options.end_id:
        return names.FinishReason.END_ID
    if ending is Ending.NONE:
        return names.FinishReason.CANCELLED
    return names.FinishReason.LENGTH if ending is Ending.LENGTH else names.FinishReason.STOP_WORDS


def _logprobs(output: BeamOutput, sent: int) -> list[dict[int, object]]:
    """Only those that a stream has yet to be sent."""
    return [
        {token: names.Logprob(*entry) for token, entry in entries.items()}
        for entries in (output.logprobs or [])[sent:]
    ]


def _logits_along(request: Request, outputs: list[BeamOutput]) -> torch.Tensor | None:
    """[outputs, tokens, vocab]: the row that each token was chosen from."""
    # [steps, width, vocab]
    stored = request.py_result._generation_logits.get(all_logits=True, exclude_last=False)
    if stored is None:
        return None
    rows = [stored[range(len(output.sources)), output.sources] for output in outputs]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
