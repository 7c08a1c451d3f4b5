"""Where a rank builds its engine, in this order: model engine, sampler, cache, executor.

The cache and the executor are built twice: once to measure memory, and once to serve.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import shapes
from .hooks import Hook, tell, wraps
from .scopes import Swapped
from .source import CACHE, ENGINE, EXECUTOR, PYEXECUTOR, SAMPLER, Site
from .state import EngineState, current

if TYPE_CHECKING:
    from .api import LlmArgs
    from .engine import Cache, Executor, ModelEngine, Sampler

_CREATOR = f"{PYEXECUTOR}.py_executor_creator"
_CACHE_CREATOR = f"{PYEXECUTOR}._util:KvCacheCreator"
_BUILD_SAMPLER = Site(
    f"{PYEXECUTOR}._util:instantiate_sampler", ("engine", "llm_args", "mapping"), ("max_beam_width",)
)

NEEDS = (shapes.chunk_unit,)

#: First of all, while the arguments still say "auto" where the user has left a choice to the model.
CREATING: Hook[Callable[[LlmArgs], None]] = Hook()
#: The arguments to build the model engine from.
ENGINE_ARGUMENTS: Hook[Callable[[LlmArgs], LlmArgs]] = Hook()
#: With the user's own arguments.
ENGINE_BUILT: Hook[Callable[[ModelEngine, LlmArgs], None]] = Hook("beam_sampler", "mixed_widths")
#: The arguments and the width to build upstream's sampler from.
SAMPLER_ARGUMENTS: Hook[Callable[[ModelEngine, LlmArgs, int], tuple[LlmArgs, int]]] = Hook(
    needs=(_BUILD_SAMPLER,)
)
#: The sampler to use in its place.
SAMPLER_BUILT: Hook[Callable[[ModelEngine, Sampler], Sampler]] = Hook(
    needs=(
        Site(f"{SAMPLER}:SampleState", mentions=("device", "host", "sampler_event")),
        Site(f"{SAMPLER}:SampleStateTensors.new_tokens"),
        Site(
            f"{SAMPLER}:TorchSampler.sample_async",
            ("scheduled_requests", "model_outputs", "num_context_logits_prefix_sum", "resource_manager"),
        ),
        Site(f"{SAMPLER}:TorchSampler.update_requests", ("state", "resource_manager")),
        Site(f"{SAMPLER}:AsyncWorkerMixin._record_sampler_event"),
        Site(f"{EXECUTOR}._forward_step", mentions=("get_cache_indirection",)),
    )
)
#: In the place of `max_beam_width`: the width at which the longest sequence must fit and memory is measured.
CACHE_WIDTH: Hook[Callable[[EngineState, int], int]] = Hook(
    needs=(
        Site(f"{CACHE}._validate_and_adjust_attention_windows", mentions=("max_beam_width",)),
        Site(f"{_CACHE_CREATOR}._get_token_num_for_estimation", mentions=("batch_size",)),
    )
)
#: It is warmed up. The second argument is the step by which prompts are cut into chunks, or None.
EXECUTOR_BUILT: Hook[Callable[[Executor, int | None], None]] = Hook(
    *("mixed_widths", "admission", "launch_guards"),
    needs=(
        Site(f"{PYEXECUTOR}._util:create_py_executor_instance", mentions=("ctx_chunk_config",)),
        Site(
            f"{PYEXECUTOR}.scheduler:SimpleScheduler.schedule_request",
            mentions=("capacity_scheduler", "micro_batch_scheduler"),
        ),
        Site(
            f"{PYEXECUTOR}.scheduler:BindMicroBatchScheduler.schedule",
            ("active_requests", "inflight_request_ids"),
            ("max_batch_size", "max_num_tokens"),
        ),
    ),
)
#: Before its first request, with upstream's tokenizer, or None.
READY: Hook[Callable[[Executor, object], None]] = Hook("beam_sampler", "guided_decoding")


@wraps(
    Site(f"{ENGINE}.__init__", mentions=("llm_args", "batch_size", "cuda_graph_config")),
    ENGINE_ARGUMENTS,
    ENGINE_BUILT,
)
def build_engine(
    init: Callable[..., None], engine: ModelEngine, *, llm_args: LlmArgs, **kwargs: object
) -> None:
    given = llm_args
    for change in ENGINE_ARGUMENTS.handlers:
        llm_args = change(llm_args)
    init(llm_args=llm_args, **kwargs)
    tell(ENGINE_BUILT, engine, given)
    if llm_args is not given:  # later versions make this many slots, which the engine has counted in rows
        vars(engine)["max_num_seq_slots"] = engine.get_max_num_sequences()


@wraps(Site(f"{_CREATOR}:instantiate_sampler"), SAMPLER_ARGUMENTS, SAMPLER_BUILT)
def build_sampler(
    build: Callable[..., Sampler],
    _: None,
    engine: ModelEngine,
    llm_args: LlmArgs,
    *args: object,
    max_beam_width: int,
    **kwargs: object,
) -> Sampler:
    for change in SAMPLER_ARGUMENTS.handlers:
        llm_args, max_beam_width = change(engine, llm_args, max_beam_width)
    sampler = build(engine, llm_args, *args, max_beam_width=max_beam_width, **kwargs)
    for replace in SAMPLER_BUILT.handlers:
        sampler = replace(engine, sampler)
    return sampler


@wraps(Site(f"{_CACHE_CREATOR}._create_kv_cache_manager", ("model_engine",)), CACHE_WIDTH)
def _build_cache(
    build: Callable[..., Cache], _: object, model_engine: ModelEngine, *args: object, **kwargs: object
) -> Cache:
    token = current.set(model_engine.ext)
    try:
        return build(model_engine, *args, **kwargs)
    finally:
        current.reset(token)


@wraps(
    Site(
        f"{CACHE}.get_max_atten_window_upper_bound",
        ("blocks_in_primary_pool", "tokens_per_block", "max_beam_width"),
    ),
    CACHE_WIDTH,
)
def _longest_window(
    longest: Callable[..., int],
    _: Cache,
    blocks_in_primary_pool: int,
    tokens_per_block: int,
    max_beam_width: int,
    *args: object,
    **kwargs: object,
) -> int:
    width = _cache_width(current.get(), max_beam_width)
    return longest(blocks_in_primary_pool, tokens_per_block, width, *args, **kwargs)


@wraps(
    Site(f"{_CACHE_CREATOR}._create_dummy_context_requests", (), ("_max_beam_width", "_model_engine")),
    CACHE_WIDTH,
)
def estimate(make: Callable[..., object], creator: Any, *args: object, **kwargs: object) -> object:
    with Swapped(creator, _max_beam_width=_cache_width(creator._model_engine.ext, creator._max_beam_width)):
        return make(*args, **kwargs)


def _cache_width(state: EngineState | None, width: int) -> int:
    for change in CACHE_WIDTH.handlers:
        width = change(state, width) if state else width
    return width


@wraps(Site(f"{_CREATOR}:create_py_executor_instance"), EXECUTOR_BUILT)
def _build_executor(
    build: Callable[..., Executor], _: None, *, ctx_chunk_config: object, **kwargs: object
) -> Executor:
    executor = build(ctx_chunk_config=ctx_chunk_config, **kwargs)
    chunk_unit = shapes.chunk_unit(ctx_chunk_config) if ctx_chunk_config else None
    tell(EXECUTOR_BUILT, executor, chunk_unit)
    return executor


def prefer_first_cache(llm_args: LlmArgs) -> None:
    """Keeps a model from choosing `KVCacheManagerV2`, which has a scheduler and pools of another kind."""
    if (settings := vars(llm_args.kv_cache_config)).get("use_kv_cache_manager_v2") == "auto":
        settings["use_kv_cache_manager_v2"] = False


@wraps(Site(f"{_CREATOR}:create_py_executor", ("llm_args", "checkpoint_dir", "tokenizer")), CREATING, READY)
def start(create: Callable[..., Executor], _: None, *args: Any, **kwargs: Any) -> Executor:
    tell(CREATING, args[0] if args else kwargs["llm_args"])
    executor = create(*args, **kwargs)
    tell(READY, executor, args[2] if len(args) > 2 else kwargs.get("tokenizer"))
    return executor
