"""From a pass's logits to its tokens. Only the last pipeline stage samples, but every rank updates."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from .hooks import Hook, tell, within, wraps
from .scopes import Scope
from .source import EXECUTOR, PYEXECUTOR, REQUEST, SAMPLER, Site, SourceTree

if TYPE_CHECKING:
    from torch import Tensor

    from .engine import Batch, Executor, Request, Sampler, SampleState

    Requests = list[Request]
    #: Contexts, generation requests, their logits, one width, and where each context's rows end.
    Logits = tuple[Requests, Requests, Tensor, int, list[int]]
    #: Contexts, generation requests, the model's outputs by name, one width, and the contexts' tokens.
    Outputs = tuple[Requests, Requests, dict[str, Tensor], int, int]

#: Each tells how to read a step's host tensors.
LAYOUT_FLAGS = ("single_step_greedy", "use_host_stop_criteria")
#: A field of later sample states: for each request, a function that gives its finished beams, or None.
HISTORY_BUILDERS = "beam_history_builders"

#: Round the storing of a pass's outputs, and its sampling. Every request's history is up to date by then.
SAMPLING: Hook[Callable[[Executor, Batch, dict[str, Tensor]], Scope]] = Hook(
    *("whole_answers", "logits_processors", "request_checks"),
    needs=(Site(f"{REQUEST}:LogitsStorage.append", mentions=("_storage", "_logits_indices")),),
)
#: The calls to make in place of one that stores the logits, or the extra outputs, that requests asked for.
LOGITS_CALLS: Hook[Callable[[Logits], Iterable[Logits]]] = Hook()
OUTPUTS_CALLS: Hook[Callable[[Outputs], Iterable[Outputs]]] = Hook()
#: After and before upstream's `TorchSampler`. In between, `state.host` goes round the pipeline ring.
SAMPLED: Hook[Callable[[Sampler, SampleState], None]] = Hook()
UPDATING: Hook[Callable[[Sampler, SampleState], None]] = Hook()


def flags_on(tree: SourceTree, host: bool) -> set[str]:
    """The `LAYOUT_FLAGS` that are fields of the host tensors, or else of the state round them."""
    owner = "SampleStateTensorsHostTorch" if host else "SampleStateTorch"
    return {flag for flag in LAYOUT_FLAGS if tree.find(f"{SAMPLER}:{owner}.{flag}")}


@wraps(
    Site(f"{EXECUTOR}._sample_async", ("scheduled_batch", "batch_outputs"), ("context_chunk_size", "logits")),
    SAMPLING,
)
def _sample(
    sample: Callable[..., object],
    executor: Executor,
    scheduled_batch: Batch,
    batch_outputs: dict[str, Tensor] | None,
) -> object:
    if batch_outputs is None:
        return sample(scheduled_batch, batch_outputs)
    with within(SAMPLING, executor, scheduled_batch, batch_outputs):
        return sample(scheduled_batch, batch_outputs)


_REQUESTS = ("context_requests", "generation_requests")


@wraps(
    Site(
        f"{PYEXECUTOR}.handle_logits:HandleLogits.__call__",
        (*_REQUESTS, "logits", "beam_width", "num_context_logits_prefix_sum"),
    ),
    LOGITS_CALLS,
)
def _store_logits(
    store: Callable[..., None],
    _: object,
    context_requests: Requests,
    generation_requests: Requests,
    logits: Tensor,
    beam_width: int,
    num_context_logits_prefix_sum: list[int],
    *args: object,
    **kwargs: object,
) -> None:
    parts = [(context_requests, generation_requests, logits, beam_width, num_context_logits_prefix_sum)]
    for split in LOGITS_CALLS.handlers:
        parts = [part for whole in parts for part in split(whole)]
    for part in parts:
        store(*part, *args, **kwargs)


@wraps(
    Site(
        f"{PYEXECUTOR}.handle_additional_outputs:HandleAdditionalOutputs.__call__",
        (*_REQUESTS, "outputs", "beam_width", "num_context_tokens"),
    ),
    OUTPUTS_CALLS,
)
def _store_outputs(
    store: Callable[..., None],
    _: object,
    context_requests: Requests,
    generation_requests: Requests,
    outputs: dict[str, Tensor],
    beam_width: int,
    num_context_tokens: int,
    *args: object,
    **kwargs: object,
) -> None:
    parts = [(context_requests, generation_requests, outputs, beam_width, num_context_tokens)]
    for split in OUTPUTS_CALLS.handlers:
        parts = [part for whole in parts for part in split(whole)]
    for part in parts:
        store(*part, *args, **kwargs)


@wraps(Site(f"{SAMPLER}:TorchSampler.sample_async", mentions=("host",)), SAMPLED)
def _sample_plain(
    sample: Callable[..., SampleState], sampler: Sampler, *args: object, **kwargs: object
) -> SampleState:
    state = sample(*args, **kwargs)
    tell(SAMPLED, sampler, state)
    return state


@wraps(Site(f"{SAMPLER}:TorchSampler.update_requests", ("state",), ("host",)), UPDATING)
def _update_plain(
    update: Callable[..., None], sampler: Sampler, state: SampleState, *args: object, **kwargs: object
) -> None:
    tell(UPDATING, sampler, state)
    update(state, *args, **kwargs)
