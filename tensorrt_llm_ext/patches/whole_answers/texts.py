"""Cuts a text at its stop string in the caller's process, and keeps a request's samples apart and whole."""

from __future__ import annotations

import bisect
import contextlib
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from ...beams.fields import NO_STOPS, as_strings
from ...beams.stop_strings import cut_at_stop
from ...seams import names, respond
from ...seams.scopes import NOTHING, Scope, Swapped
from ...seams.texts import decode, prepend
from . import PATCH

if TYPE_CHECKING:
    from ...seams.api import Payload, Response
    from ...seams.respond import Reader, StreamedOutput
    from ...seams.submit import AllParams


@PATCH.on(respond.COLLECTED)
def put_ends_last(responses: list[Response | None]) -> None:
    """They come sample by sample. One that follows its request's end would end the thread that reads it."""
    responses.sort(key=lambda each: each is not None and (each.error_msg is not None or each.result.is_final))


@PATCH.on(respond.READING)
def keep_samples_apart(result: Reader, response: object) -> Scope:
    params = result.sampling_params
    return _with_siblings(result) if (params.best_of or 1) > 1 and not params.use_beam_search else NOTHING


@contextlib.contextmanager
def _with_siblings(result: Reader) -> Iterator[None]:
    outputs, context_logits = _outputs(result), result._context_logits
    for output in outputs:  # a response is for one of them, and the others' last tokens would be added again
        output._last_token_ids_len, output._last_logprobs_len = len(output.token_ids), len(output.logprobs)
    yield
    # The first sample computes the whole prompt, and the others reuse its blocks.
    longest = max((output.prompt_logprobs for output in outputs), key=len)
    for output in outputs:
        output.prompt_logprobs = longest
    newest = result._context_logits
    if context_logits is not None and newest is not None and len(context_logits) > len(newest):
        result._context_logits = context_logits


@PATCH.on(respond.READING)
def cut_texts(result: Reader, response: object) -> Scope:
    payload = getattr(response, "result", None)
    prompt = vars(payload).get("ext_before_text") if isinstance(payload, names.LlmResult) else None
    return NOTHING if prompt is None else _cutting(result, prompt, cast("Payload", payload))


@PATCH.on(respond.TAKING)
def with_stops(result: Reader) -> Scope:
    """Upstream still names the stop that an output's last tokens spell, and cuts those."""
    return NOTHING if (params := result.ext.params) is None else Swapped(result, sampling_params=params)


@contextlib.contextmanager
def _cutting(result: Reader, prompt: list[int], payload: Payload) -> Iterator[None]:
    state, params, outputs = result.ext, cast("AllParams", result.sampling_params), _outputs(result)
    if state.without_stops is None:
        state.params, state.without_stops = params, copy.copy(params)
        state.stop_strings = tuple(sorted(as_strings(params.stop, "stop")))
        for name in NO_STOPS:
            setattr(state.without_stops, name, None)
    if params.use_beam_search and params.stop_token_ids and payload.is_final:
        # Upstream goes through every stop token for each beam.
        last_tokens = {token for tokens in payload.output_token_ids for token in tokens[-1:]}
        state.params = narrowed = copy.copy(params)
        narrowed.stop_token_ids = list(last_tokens.intersection(params.stop_token_ids))
    before = [(output.text, output.finish_reason) for output in outputs]
    for index, held in state.held.items():
        outputs[index].text += held
    with Swapped(result, sampling_params=state.without_stops):
        yield
    has_text = state.stop_strings and params.detokenize and result.tokenizer is not None
    grows = result._streaming and not params.use_beam_search  # any other text is decoded anew each time
    for index, (output, (given, had_ended)) in enumerate(
        zip(outputs, before, strict=True) if has_text else ()
    ):
        if not grows:
            if result._done:
                _cut(output, result, params)
            continue
        output._last_text_len = len(given)
        state.held.pop(index, None)
        if had_ended:
            output.text = given
        elif output.finish_reason:
            # The start of a stop string may have been decoded before its tokens were cut.
            if (whole := decode(output.token_ids, result)).startswith(given):
                output.text = whole
            _cut(output, result, params)
        else:
            end = _decided(output, result, params)
            output.text, state.held[index] = output.text[:end], output.text[end:]
    for output in outputs if prompt and result._done else ():
        prepend(prompt, output, result)


def _cut(output: StreamedOutput, result: Reader, params: AllParams) -> None:
    if output.finish_reason in ("stop", "length"):
        start, keeps_it = _protected(output, result, params), params.include_stop_str_in_output
        output.text, string = cut_at_stop(output.text, result.ext.stop_strings, start, keeps_it)
        if string is not None:
            output.finish_reason, output.stop_reason = "stop", string


def _protected(output: StreamedOutput, result: Reader, params: AllParams) -> int:
    """The length of the text of the first `min_tokens` tokens."""
    return len(decode(output.token_ids[: max(0, params.min_tokens or 0)], result))


def _decided(output: StreamedOutput, result: Reader, params: AllParams) -> int:
    """How much of a growing text no stop string can cut any more."""
    text, strings, start = output.text, result.ext.stop_strings, output._last_text_len
    if len(output.token_ids) <= (min_tokens := params.min_tokens or 0):
        return len(text)
    if min_tokens and output._last_token_ids_len <= min_tokens:
        start = max(start, _protected(output, result, params))
    for position in range(start, len(text)):
        index = bisect.bisect_left(strings, rest := text[position:])
        if rest.startswith(strings) or (index < len(strings) and strings[index].startswith(rest)):
            return position
    return len(text)


def _outputs(result: Reader) -> list[StreamedOutput]:
    return cast("list[StreamedOutput]", list(result._outputs))
