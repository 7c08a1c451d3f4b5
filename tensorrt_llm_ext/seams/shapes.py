"""The interfaces that differ between versions, behind one face each.

Each picks its own body, by what the source has and never by a version's number: a release that we have not
seen is a mixture of the shapes before and after it. The bodies know what the Protocols leave out.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from . import names
from .hooks import shape
from .scopes import NOTHING, Scope, Swapped, shadowed
from .source import CACHE, DECODER_RUNNER, ENGINE, EXECUTOR, PYEXECUTOR, REQUEST, SAMPLER, Site

if TYPE_CHECKING:
    from .engine import Batch, Cache, Executor, GraphRunner, ModelEngine, Request, SampleState

    Keep = Callable[[Request], bool]
    Requests = Sequence[Request]

_STATE_HOLDS_BATCH = (
    Site(f"{SAMPLER}:SampleState.scheduled_requests"),
    Site(f"{EXECUTOR}._forward_step_inter_pp", mentions=("SampleState", "scheduled_requests")),
)
_STATE_HOLDS_REQUESTS = (
    Site(f"{SAMPLER}:SampleState.requests"),
    Site(f"{EXECUTOR}._forward_step_inter_pp", mentions=("requests", "context_requests_last_chunk")),
)
_CONTEXTS_IN_TWO_LISTS = Site(
    f"{PYEXECUTOR}.scheduler:ScheduledRequests", mentions=("context_requests_chunking",)
)
_RUNNER = f"{PYEXECUTOR}.cuda_graph_runner:CUDAGraphRunner"
_SECOND_CACHE = f"{CACHE}V2"


def _untyped(value: object) -> Any:
    """Lets a body use the names of its own shape."""
    return value


@shape(*_STATE_HOLDS_BATCH)
def new_sample_state(kind: Callable[..., SampleState], batch: Batch, **fields: object) -> SampleState:
    return kind(scheduled_requests=batch, **fields)


@new_sample_state.otherwise(*_STATE_HOLDS_REQUESTS)
def _with_requests(kind: Callable[..., SampleState], batch: Batch, **fields: object) -> SampleState:
    return kind(requests=_untyped(batch).context_requests_last_chunk + batch.generation_requests, **fields)


@shape(*_STATE_HOLDS_BATCH)
def sampled_requests(state: SampleState) -> list[Request]:
    """Unfinished context chunks may be among them, or not."""
    return _untyped(state).scheduled_requests.all_requests()


@sampled_requests.otherwise(*_STATE_HOLDS_REQUESTS)
def _listed_requests(state: SampleState) -> list[Request]:
    return _untyped(state).requests


@shape(_CONTEXTS_IN_TWO_LISTS)
def fill_batch(part: Batch, batch: Batch, keep: Keep) -> Batch:
    """Gives `part`, which may be `batch` itself, those of its requests that `keep` accepts."""
    for name in ("context_requests_chunking", "context_requests_last_chunk", "generation_requests"):
        setattr(part, name, list(filter(keep, getattr(batch, name))))
    return part


@fill_batch.otherwise(Site(f"{PYEXECUTOR}.scheduler:ScheduledRequests", mentions=("context_requests",)))
def _fill_two_lists(part: Batch, batch: Batch, keep: Keep) -> Batch:
    part.context_requests = list(filter(keep, batch.context_requests))
    part.generation_requests = list(filter(keep, batch.generation_requests))
    return part


@shape(*_STATE_HOLDS_BATCH)
def part_of_state(state: SampleState, keep: Keep, host: object) -> SampleState:
    """A sample state of the same class for some of the requests, in their order."""
    batch = _untyped(state).scheduled_requests
    return _untyped(type(state))(scheduled_requests=fill_batch(type(batch)(), batch, keep), host=host)


@part_of_state.otherwise(*_STATE_HOLDS_REQUESTS)
def _part_of_list(state: SampleState, keep: Keep, host: object) -> SampleState:
    return _untyped(type(state))(requests=list(filter(keep, _untyped(state).requests)), host=host)


@shape(Site(f"{PYEXECUTOR}.py_executor:BatchState.all_requests"))
def previous_requests(executor: Executor) -> list[Request]:
    """Those of `previous_batch`, under the overlap scheduler."""
    return _untyped(executor.previous_batch).all_requests


@previous_requests.otherwise(Site(f"{PYEXECUTOR}.py_executor:BatchState.scheduled_requests"))
def _of_previous_batch(executor: Executor) -> list[Request]:
    return _untyped(executor.previous_batch).scheduled_requests.all_requests()


@previous_requests.otherwise(Site(f"{PYEXECUTOR}.py_executor:BatchState.sample_state"), _STATE_HOLDS_BATCH[0])
def _of_previous_state(executor: Executor) -> list[Request]:
    return _untyped(executor.previous_batch).sample_state.scheduled_requests.all_requests()


@shape(Site(f"{REQUEST}:LlmRequest.set_exclude_last_generation_logits"))
def leave_out_newest_logits(request: Request, leave_out: bool) -> None:
    _untyped(request).set_exclude_last_generation_logits(leave_out)


@leave_out_newest_logits.otherwise(Site(f"{REQUEST}:LogitsStorage.set_exclude_last"))
def _on_the_storage(request: Request, leave_out: bool) -> None:
    _untyped(request.py_result._generation_logits).set_exclude_last(leave_out)


@shape(Site(f"{PYEXECUTOR}.py_executor_creator:create_py_executor", mentions=("ContextChunkingConfig",)))
def chunk_unit(config: object) -> int:
    """The step by which prompts are cut into chunks."""
    return _untyped(config).chunk_unit_size


@chunk_unit.otherwise(
    Site(f"{PYEXECUTOR}.py_executor_creator:create_py_executor", mentions=("chunk_unit_size",))
)
def _of_a_pair(config: object) -> int:
    return _untyped(config)[1]


@shape(Site(f"{CACHE}.copy_batch_block_offsets", mentions=("host_kv_cache_block_offsets",)))
def block_table_rows(executor: Executor) -> int:
    return _untyped(executor.kv_cache_manager).host_kv_cache_block_offsets.shape[1]


@block_table_rows.otherwise()
def _rows_of_attention(executor: Executor) -> int:
    return executor.model_engine.batch_size  # the table is attention's own, and made for that many


@shape(Site(f"{EXECUTOR}._handle_errors", ("error_msg", "requests", "charge_budget"), ("active_requests",)))
def answer_with_error(executor: Executor, request: Request, message: str) -> None:
    # Requests' own faults would use the error budget up, and shut the engine down.
    executor._handle_errors(message, requests=[request], charge_budget=False)


@answer_with_error.otherwise(
    Site(f"{EXECUTOR}._handle_errors", ("error_msg", "requests"), ("active_requests",))
)
def _without_budget(executor: Executor, request: Request, message: str) -> None:
    executor._handle_errors(message, requests=[request])


@shape(Site(f"{_RUNNER}._get_padded_batch", mentions=("padding_dummy_request", "is_cuda_graph_dummy")))
def pad_with(runner: GraphRunner, cache: Cache, request: Request | None) -> None:
    _untyped(runner).padding_dummy_request = request


@pad_with.otherwise(Site(f"{_RUNNER}._get_or_create_padding_dummy", mentions=("padding_dummy_requests",)))
def _by_draft_length(runner: GraphRunner, cache: Cache, request: Request | None) -> None:
    held = _untyped(runner).padding_dummy_requests.get(0)
    if held is not None and held.py_request_id == names.CUDA_GRAPH_DUMMY_REQUEST_ID:  # made at warm-up
        cache.free_resources(held)
    _untyped(runner).padding_dummy_requests = {} if request is None else {0: request}


@shape(_CONTEXTS_IN_TWO_LISTS)
def may_prefill_in_graphs() -> bool:
    """Later versions turn a last chunk of one token into a generation row, and give that to a graph."""
    return True


@may_prefill_in_graphs.otherwise()
def _never_prefills_in_graphs() -> bool:
    return False


def prefill_outside_graphs(engine: ModelEngine) -> Scope:
    """Round a pass with context requests."""
    return Swapped(engine.cuda_graph_runner, enabled=False) if may_prefill_in_graphs() else NOTHING


@shape(Site(f"{PYEXECUTOR}.scheduler:BindMicroBatchScheduler.schedule", mentions=("encoder_requests",)))
def micro_batch(contexts: Requests, generating: Requests) -> tuple[Requests, ...]:
    """What a micro-batch scheduler returns. These two come last."""
    return [], contexts, generating


@micro_batch.otherwise()
def _without_encoders(contexts: Requests, generating: Requests) -> tuple[Requests, ...]:
    return contexts, generating


@shape(Site(f"{_SECOND_CACHE}._augment_tokens_for_block_reuse"))
def second_cache_sees_hashes() -> bool:
    """Whether `KVCacheManagerV2` tells prompts apart by their multimodal hashes too."""
    return True


@second_cache_sees_hashes.otherwise(Site(_SECOND_CACHE, mentions=("prepare_resources",)))
def _sees_token_ids_alone() -> bool:
    return False


@second_cache_sees_hashes.otherwise()
def _has_moved_out_since() -> bool:
    return True


@shape(Site(f"{ENGINE}._apply_logits_processors"))
def shows_beams_first() -> bool:
    """Whether upstream gives a callable processor [beams, 1, vocab] rather than [1, beams, vocab]."""
    return True


@shows_beams_first.otherwise(Site(f"{DECODER_RUNNER}._apply_logits_processors"))
def _in_the_runner() -> bool:
    return True


@shows_beams_first.otherwise()
def _one_first() -> bool:
    return False


@shape(Site(f"{EXECUTOR}._validate_request", mentions=("check_token_id_range",)))
def with_range_check(request: Request, check: Callable[[int], bool]) -> Scope:
    """Round validation, which then asks `check(vocab_size)` whether the prompt's ids are in range."""
    return shadowed(request, check_token_id_range=check)


@with_range_check.otherwise(Site(f"{EXECUTOR}._validate_token_id_range", mentions=("check_token_id_range",)))
def _in_a_helper(request: Request, check: Callable[[int], bool]) -> Scope:
    return shadowed(request, check_token_id_range=check)


@shape(Site("inputs.prompt_embeds:build_prompt_embeds"))
def takes_embeddings() -> bool:
    """Whether upstream serves a prompt with the key `prompt_embeds` by itself."""
    return True


@takes_embeddings.otherwise()
def _ignores_embeddings() -> bool:
    return False


@shape(Site("plugin.plugin:force_all_reduce_deterministic"))
def reduces_deterministically() -> bool:
    # It lies beside the helper, which has moved.
    return _untyped(inspect.getmodule(names.CustomAllReduceHelper)).force_all_reduce_deterministic()
