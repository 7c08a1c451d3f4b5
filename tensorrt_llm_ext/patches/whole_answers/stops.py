"""Takes stop strings, and long lists of stop tokens, away from upstream's sampler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from ...beams.fields import NO_STOPS, checked_stop_strings
from ...beams.options import beam_width
from ...beams.stop_strings import StopStrings, Text
from ...beams.token_texts import token_texts
from ...seams import envelope, respond, schedule, submit
from ...seams.state import Stops
from . import PATCH

if TYPE_CHECKING:
    from ...seams.api import Response, Submission
    from ...seams.engine import Executor, Request

#: Upstream launches kernels for each stop token at each step. A model's few end tokens stay with it.
_MOST_NATIVE_STOPS = 8


@dataclass
class _Asked:
    token_ids: frozenset[int]
    strings: tuple[str, ...]
    skip_special_tokens: bool
    min_tokens: int
    owes_prompt: bool
    #: Made on each rank, for all the request's samples.
    stop_strings: StopStrings | None = None

    def __deepcopy__(self, memo: object) -> _Asked:  # upstream makes one for each sample
        return self


@PATCH.on(submit.HANDING_OVER)
def with_our_stops(executor: Executor, request: submit.WholeSubmission) -> Submission:
    state, params = executor.ext, cast("submit.AllParams", request.sampling_params)
    if not state.served or beam_width(params) > 1:
        return request
    token_ids = params.stop_token_ids or []
    has_stops = bool(params.stop) or len(token_ids) > _MOST_NATIVE_STOPS
    if params.stop and state.vocabulary is not None:
        token_texts(state.vocabulary)  # built here once, rather than in the loop
    # Upstream would find stop strings in the prompt, and count it against the log-probabilities.
    echoes = not params.exclude_input_from_output and not request.streaming
    owes_prompt = echoes and (has_stops or params.logprobs is not None)
    if not (has_stops or owes_prompt) or (params.stop and state.vocabulary is None):
        return request
    asked = _Asked(
        frozenset(() if params.ignore_eos else token_ids),
        checked_stop_strings(params.stop),
        bool(params.skip_special_tokens),
        max(0, params.min_tokens or 0),
        owes_prompt,
    )
    return envelope.enclose(request, asked, exclude_input_from_output=True, **NO_STOPS)


@PATCH.on(schedule.VALIDATED)
def watch_for_stops(executor: Executor, request: Request) -> None:
    state = executor.ext
    if not state.served or (asked := envelope.take(request, _Asked)) is None:
        return
    request.ext.is_cut_by_us, request.ext.owes_prompt, text = True, asked.owes_prompt, None
    if asked.strings and state.vocabulary is not None:
        asked.stop_strings = asked.stop_strings or StopStrings(
            asked.strings, state.vocabulary, asked.skip_special_tokens, asked.min_tokens
        )
        text = Text(asked.stop_strings)
    if text is not None or asked.token_ids:
        request.ext.stops = Stops(asked.token_ids, text)
        state.stops.watch(request.ext.stops)


@PATCH.on(respond.RESPONSE)
def marked(request: Request, response: Response) -> Response | None:
    """Tells the caller's side to cut the text, and what to put before it."""
    search = request.ext.search
    if request.ext.is_cut_by_us or (search and (search.options.stop_strings or search.masked_endings)):
        prompt = request.get_tokens(0)[: request.py_orig_prompt_len] if request.ext.owes_prompt else []
        vars(response.result)["ext_before_text"] = prompt
    return response
