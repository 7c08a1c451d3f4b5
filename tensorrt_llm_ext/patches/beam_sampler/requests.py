"""A beam request's way in: the worker reads its settings, most of which the native request drops."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

from ...beams.fields import NO_STOPS
from ...beams.options import (
    IGNORED_WITH_BEAMS,
    SearchOptions,
    beam_width,
    check_logprob_counts,
    check_width,
    search_options,
)
from ...beams.search import Search
from ...beams.token_texts import token_texts
from ...seams import envelope, features, names, schedule, submit
from ...seams.refusals import forget_refused
from . import PATCH

if TYPE_CHECKING:
    from ...seams.api import Llm, Params, Submission, Worker
    from ...seams.engine import Executor, Request

#: Kept from the native request. It refuses values that the search takes, such as a negative length penalty;
#: and given a width per step, the scheduler would budget for that while the pass runs the full width.
_NOT_NATIVE = (*IGNORED_WITH_BEAMS, "length_penalty", "beam_search_diversity_rate", "beam_width_array")


@PATCH.on(submit.PARAMS)
def readable_params(llm: Llm, params: Params) -> Params:
    """`params`, or a copy with which the request's result reads its responses rightly."""
    if not features.reaches_workers(llm.args):
        return params
    # Upstream tokenizes `stop` only while it fills in a missing `end_id`, and refuses a request without that.
    if params.stop and llm.tokenizer is not None and (params.use_beam_search or not params._stop_word_ids):
        texts, params = [params.stop] if isinstance(params.stop, str) else params.stop, copy.copy(params)
        params._stop_word_ids = [llm.tokenizer.encode(text, add_special_tokens=False) for text in texts]
    # One beam is streamed as deltas, and under this flag the result would take each for the whole output.
    if params.use_beam_search and beam_width(params) == 1:
        params = copy.copy(params)
        params.use_beam_search = False
    return params


@PATCH.on(submit.ENQUEUE)
def with_search_options(executor: Executor, request: Submission) -> Submission:
    if not executor.ext.served:
        return request
    params = request.sampling_params
    if (vocab_size := features.vocab_size_of(executor.model_engine.model)) is not None:
        _check_against_vocabulary(request, vocab_size)
    if (width := beam_width(params)) == 1:
        # The native request would take its width from the array, and the scheduler read past its end.
        return (
            request if params.beam_width_array is None else envelope.changed(request, beam_width_array=None)
        )
    check_width(width, executor.llm_args.max_beam_width)
    options = search_options(params)
    if options.stop_strings and executor.ext.vocabulary is not None:
        token_texts(executor.ext.vocabulary)  # built here once, rather than in the loop
    return envelope.enclose(request, options, best_of=width, **dict.fromkeys(_NOT_NATIVE), **NO_STOPS)


@PATCH.on(submit.NOT_ENQUEUED)
def forget(worker: Worker, request: Submission, error: Exception) -> None:
    if isinstance(error, names.RequestError):
        forget_refused(worker, request, str(error))


@PATCH.on(schedule.VALIDATED)
def start_search(executor: Executor, request: Request) -> None:
    state = executor.ext
    if not state.served:
        return
    options, width = envelope.take(request, SearchOptions), request.sampling_config.beam_width
    if options is None and width > 1:  # enqueued on the executor itself, as at start-up
        end_id = request.py_end_id if request.py_end_id is not None and request.py_end_id >= 0 else None
        options = SearchOptions(width, width, end_id)
    if options is not None:
        room = max(1, min(executor.max_seq_len, executor.model_engine.max_seq_len) - request.py_prompt_len)
        search = Search(
            options, request.py_prompt_len, min(request.py_max_new_tokens, room), state.vocabulary
        )
        request.ext.search, request.ext.width = search, options.width
        state.searches.watch(search)


def _check_against_vocabulary(request: Submission, vocab_size: int) -> None:
    """Refuses what would end the event loop, or a thread that reads its responses."""
    params, token_ids = request.sampling_params, request.prompt_token_ids
    check_logprob_counts(params, vocab_size)
    # The executor would send this error once per sample, and the second finds the request forgotten.
    has_siblings = (params.best_of or 1) > 1 and not params.use_beam_search
    is_text = request.multimodal_params is None
    if has_siblings and is_text and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
        raise ValueError(f"The prompt holds a token id out of range for a vocabulary of {vocab_size}")
