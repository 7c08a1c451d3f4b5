"""Turns the penalty fields of `SamplingParams` into processors, at every width."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from ..seams import envelope, features, serve, submit
from .record import Patch
from .trial import Ask, Trial

if TYPE_CHECKING:
    from ..seams.api import HttpRequest, Llm, Params, Submission
    from ..seams.engine import Executor

PATCH = Patch(
    name="penalties",
    fault=(
        "TorchSampler ignores the repetition, presence and frequency penalties, no_repeat_ngram_size, bad "
        "and bad_token_ids, counts the prompt towards min_tokens, and can fail a batch that only partly has "
        "embedding_bias."
    ),
    report="none: found by reading TorchSampler",
    remove_when="upstream's sampler honours all of these fields at every width",
    requires=("logits_processors",),
)


class _Unsent(int):
    """A `prompt_ignore_length` of ours, where the client sent none."""


@PATCH.on(serve.PARAMS_READ)
def count_only_the_answer(request: HttpRequest, params: Params) -> None:
    """As OpenAI's clients expect. The server can't tell an unsent `prompt_ignore_length` from 0."""
    from ..processors.penalties import ignored_prompt_length

    if params.presence_penalty or params.frequency_penalty:
        was_sent = "prompt_ignore_length" in request.model_fields_set
        length = ignored_prompt_length(request.prompt_ignore_length if was_sent else None)
        params.prompt_ignore_length = length if was_sent else _Unsent(length)


@PATCH.on(submit.PARAMS)
def with_the_engines_default(llm: Llm, params: Params) -> Params:
    """An engine that keeps its own sampler gets the 0 that the server would have given it."""
    if isinstance(length := params.prompt_ignore_length, _Unsent):
        params = copy.copy(params)
        params.prompt_ignore_length = int(length) if features.samples_our_way(llm.args) else 0
    return params


@PATCH.on(submit.PARAMS)
def with_bad_word_ids(llm: Llm, params: Params) -> Params:
    """Upstream tokenizes `bad` only while it fills in a missing `end_id`: never for reused params."""
    if params.bad is None or llm.tokenizer is None:
        return params
    texts, params = [params.bad] if isinstance(params.bad, str) else params.bad, copy.copy(params)
    params._bad_word_ids = [llm.tokenizer.encode(text, add_special_tokens=False) for text in texts]
    return params


@PATCH.on(submit.ENQUEUE)
def with_penalties(executor: Executor, request: Submission) -> Submission:
    """Moves the fields into the envelope, so that upstream's sampler doesn't apply them again."""
    from ..processors import penalties
    from .logits_processors.requests import Penalties

    params = request.sampling_params
    if not executor.ext.served or all(getattr(params, name) is None for name in penalties.FIELDS):
        return request
    if params.bad is not None and params._bad_word_ids is None:
        raise ValueError("bad needs a tokenizer, and the engine has none; use bad_token_ids")
    if not (recipes := penalties.penalties(params, None if params.bad is None else params._bad_word_ids)):
        return request
    moved = (name for name in penalties.FIELDS if name != "min_tokens")
    return envelope.enclose(request, Penalties(recipes), **dict.fromkeys(moved))


@PATCH.on(submit.HANDING_OVER)
def without_min_tokens(executor: Executor, request: Submission) -> Submission:
    """It goes last, since it also says where stop strings begin to count."""
    is_set = executor.ext.served and cast("submit.AllParams", request.sampling_params).min_tokens is not None
    return envelope.changed(request, min_tokens=None) if is_set else request


@PATCH.verified_on()
def case(trial: Trial) -> str:
    plain = Ask(trial.prompt(2), max_tokens=12)
    favourite = trial.expected_tokens(plain)[0]
    trial.serve([replace(plain, width=w, repetition_penalty=1.5, bad_token_ids=[favourite]) for w in (1, 4)])
    return "repetition_penalty and bad_token_ids"
