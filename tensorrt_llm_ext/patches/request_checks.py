"""Refuses a request by name, or makes it safe, where it would end the engine or raise a bare error."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..seams import names, sample, submit
from ..seams.requests import first_rows, gets_token
from ..seams.scopes import NOTHING, Scope
from .record import Patch
from .trial import Ask, Trial

if TYPE_CHECKING:
    from torch import Tensor

    from ..seams.api import Llm, Params, Submission, Worker
    from ..seams.engine import Batch, Executor, Request
    from ..seams.submit import AllParams

PATCH = Patch(
    name="request_checks",
    fault=(
        "An empty stop string, a tiny temperature, a huge logit, an unknown additional output or an adapter "
        "that can't be read ends the engine; a huge n fills memory; and a wrong type gives a bare error."
    ),
    report="none known",
    remove_when="the LLM API checks every field, and no logits can make the sampler raise",
    requires=("logits_processors",),
)

_INT32 = 2**31 - 1
#: What the native request takes. Its own refusals name no limit, and often no field.
_RANGES = {
    "max_tokens": (1, math.inf),
    "end_id": (-_INT32 - 1, _INT32),
    "pad_id": (-_INT32 - 1, _INT32),
    "prompt_ignore_length": (0, _INT32),
    "early_stopping": (0, _INT32),
    "temperature": (0, math.inf),
}
_RANGES_WITHOUT_BEAMS = {"top_k": (0, _INT32), "top_p_reset_ids": (0, _INT32), "seed": (0, 2**64 - 1)}
_IDS = "prompt_token_ids"
_EMPTY = "The prompt is empty: it needs at least one token"


@PATCH.on(submit.GIVEN_PARAMS)
def checked(llm: Llm, given: AllParams) -> AllParams:
    from ..beams import fields

    if llm.args.backend != "pytorch" or not isinstance(given, names.SamplingParams):  # type: ignore[arg-type]
        return given
    changes: dict[str, object] = {}
    if isinstance(given.max_tokens, float) and given.max_tokens >= 1e3:  # upstream cuts it to the window
        changes["max_tokens"] = int(min(given.max_tokens, _INT32))
    fields.check_fields(params := _with(given, changes))
    for name, (low, high) in (_RANGES | ({} if params.use_beam_search else _RANGES_WITHOUT_BEAMS)).items():
        if (value := getattr(params, name, None)) is not None and not low <= value <= high:
            limits = f"from {low} to {high}".replace(str(_INT32), "2**31 - 1")
            raise ValueError(
                f"{name} must be {limits if high < math.inf else f'at least {low}'}, got {value}"
            )
    for name in ("stop", "bad", *fields.LISTS_OF_INTEGERS):
        if not isinstance(value := getattr(params, name), (list, str, type(None))):
            changes[name] = list(value)
    if (params.logprobs or 0) < 0 and not params.use_beam_search:  # 1.3 serves it so, and 1.2 fails the batch
        changes["logprobs"] = 0
    if not isinstance(params.skip_special_tokens, bool):  # the tokenizer takes nothing else
        changes["skip_special_tokens"] = bool(params.skip_special_tokens)
    if params.temperature and (usable := fields.usable_temperature(params.temperature)) != params.temperature:
        changes["temperature"] = usable
    return _with(given, changes)


def _with(params: AllParams, changes: dict[str, object]) -> AllParams:
    params = copy.copy(params) if changes else params
    for name, value in changes.items():
        setattr(params, name, value)
    return params


@PATCH.on(submit.PROMPT)
def checked_prompt(llm: Llm, prompt: object, params: Params | None, disaggregated: bool) -> object:
    from ..beams.fields import as_int32, as_strings

    if type(prompt) is not list and not isinstance(prompt, (str, dict)):
        return prompt
    given = prompt if isinstance(prompt, dict) else {"prompt" if isinstance(prompt, str) else _IDS: prompt}
    if (token_ids := given.get(_IDS)) is None:
        if given.get("prompt") is None and given.get("prompt_embeds") is None:
            raise ValueError(f"A prompt dict needs prompt, {_IDS} or prompt_embeds, and has {list(given)}")
        as_strings(given.get("prompt"), "The prompt")
        return prompt
    if isinstance(token_ids, list) and type(token_ids) is not list:  # ours, with embeddings
        return prompt
    if not (checked_ids := as_int32(token_ids, "The prompt")):
        raise ValueError(_EMPTY)
    is_plain = isinstance(token_ids, list) and isinstance(token_ids[0], int)
    return prompt if is_plain else given | {_IDS: checked_ids.tolist()}


@PATCH.on(submit.TOKENIZED)
def has_tokens(llm: Llm, prompt_len: int) -> None:
    if not prompt_len:
        raise ValueError(_EMPTY)


@PATCH.on(submit.ENQUEUE)
def with_few_enough_logprobs(executor: Executor, request: Submission) -> Submission:
    from ..beams.fields import check_logprob_total

    params, prompt_len = request.sampling_params, len(request.prompt_token_ids)
    room = executor.max_seq_len - prompt_len
    check_logprob_total(params, prompt_len, min(params.max_tokens or room, room))
    return request


@PATCH.on(submit.HANDOVER_FAILED)
def spare_the_worker(worker: Worker, error: Exception) -> None:
    """A worker in a process of its own ends on any other error, such as that of an adapter's files."""
    is_apart = worker.result_queue is not None or worker.postproc_queues is not None
    if is_apart and not isinstance(error, names.RequestError):
        raise names.RequestError(f"{type(error).__name__}: {error}") from error


@PATCH.on(sample.SAMPLING)
def guard_sampling(executor: Executor, batch: Batch, outputs: dict[str, Tensor]) -> Scope:
    state = executor.ext
    for request in batch.context_requests if state.served else ():
        unknown = [name for name in request.py_additional_outputs or () if name not in outputs]
        if unknown and gets_token(request):
            message = f"additional_model_outputs names {unknown}, but the model has only {list(outputs)}"
            state.next_results().failures[request.py_request_id] = message
    if state.chains and any(map(_may_overflow, batch.all_requests())):
        return _within_range(batch, outputs)
    return NOTHING


def _may_overflow(request: Request) -> bool:
    """The stock processors keep to limits. A user's code may write the largest number that there is."""
    chain, search = request.ext.chain, request.ext.search
    if chain is None or not chain.runs_user_code or not gets_token(request):
        return False
    if search is not None:
        return search.options.normalize and search.options.temperature < 1
    return 0 < (request.sampling_config.temperature or [1])[0] < 1


@contextlib.contextmanager
def _within_range(batch: Batch, outputs: dict[str, Tensor]) -> Iterator[None]:
    """A scope, so that it runs after the processors."""
    import torch

    from ..beams.fields import within_range
    from ..processors.edits import row_index

    logits, prompts = outputs["logits"], len(batch.context_requests)
    spans = [
        range(row, row + (1 if place < prompts else request.ext.width))
        for place, (request, row) in enumerate(first_rows(batch))
        if _may_overflow(request)
    ]
    with torch.inference_mode():
        index = row_index(spans, logits.device)
        logits[index] = within_range(logits[index])
    yield


@PATCH.verified_on()
def case(trial: Trial) -> str:
    trial.serve([Ask(trial.prompt(1))], beside=Ask([]), fails_with="The prompt is empty")
    return "an empty prompt is refused by name"
