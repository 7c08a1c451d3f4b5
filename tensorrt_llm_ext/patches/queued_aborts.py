"""Aborts that come before a request generates: in the queue, or between the chunks of its prefill."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..seams import names, schedule
from ..seams.requests import end_with_error, family_id
from .record import Patch
from .trial import BATCH, Ask, Failed, Skipped, Trial

if TYPE_CHECKING:
    from ..seams.engine import Executor, PretrainedConfig, Request

PATCH = Patch(
    name="queued_aborts",
    fault=(
        "A request that is aborted in the queue is never answered, and one aborted between prefill chunks "
        "leaves blocks that were never computed for other prompts to reuse."
    ),
    report="none known",
    remove_when="the executor answers what it cancels in its queue, and stores only computed blocks",
    requires=("beam_sampler",),
)


@PATCH.on(schedule.CANCELLING)
def activate_aborted(executor: Executor) -> None:
    """As active requests they are then answered, and never scheduled."""
    if not executor.ext.served:
        return
    aborted = set(executor.canceled_req_ids)
    items = [item for item in executor.waiting_queue if item.id in aborted]
    requests = names.merge_requests_to_llm_requests(items, executor._should_exclude_last_generation_logits())
    executor.active_requests.extend(requests)
    for request in requests:
        try:
            executor._validate_request(request)  # which sets up what its answer is made from
        except Exception as error:
            end_with_error(executor, request, str(error))
    for request in executor.active_requests:
        if family_id(request) in aborted:
            _fill_in_results(request, executor.model_engine.model.config)


@PATCH.on(schedule.MAY_CANCEL)
def owes_no_blocks(executor: Executor, request: Request) -> bool:
    """The cache offers all of a prompt's blocks for reuse after its first chunk, so the rest must follow."""
    between_chunks = request.is_context_init_state and not request.is_first_context_chunk
    return not (executor.ext.served and executor.enable_kv_cache_reuse and between_chunks)


def _fill_in_results(request: Request, config: PretrainedConfig) -> None:
    """The threads that read an answer raise if what the request asked for is absent, rather than empty."""
    import torch

    result = request.py_result
    if request.py_return_log_probs and not result.log_probs:
        result.set_log_probs([[]], [0.0])
    # A stream's storage is dropped once its prompt_logprobs have been worked out.
    if result._context_logits and result.context_logits is None:
        result._context_logits.seq_length = 0  # or room would be made for the whole prompt
        result.append_context_logits(torch.empty(0, config.get_text_config().vocab_size))


@PATCH.verified_on()
def case(trial: Trial) -> str:
    crowd = [Ask(trial.prompt(0), max_tokens=20)] * (2 * BATCH * trial.pipeline_stages + 1)
    (aborted,) = trial.generate(crowd, abort_last=True)[-1].sound_outputs()
    if aborted.token_ids:
        raise Skipped("the request had left the queue before the abort reached it")
    if aborted.finish_reason != "cancelled":
        raise Failed(f"an aborted request ended with the reason {aborted.finish_reason!r}")
    return "a request aborted in the queue is answered"
