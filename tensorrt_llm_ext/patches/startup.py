from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Patch, Seam

_CREATOR = "_torch.pyexecutor._util:KvCacheCreator"
_CACHE = "_torch.pyexecutor.resource_manager:KVCacheManager"

PATCH = Patch(
    name="startup",
    fault=(
        "With a wide max_beam_width on a small cache, warm-up runs out of blocks, and every request's length "
        "is cut to what that many unshared beams could hold."
    ),
    report="none known",
    remove_when="the attention window, the warm-up and the memory estimate are sized by what really fits",
    requires=("mixed_widths", "admission"),
    relies_on=(
        Seam(f"{_CREATOR}.__init__", mentions=("_model_engine", "_llm_args", "_mapping", "_max_beam_width")),
        Seam(f"{_CREATOR}._create_dummy_context_requests", ("input_seq_len",), ("_max_beam_width",)),
        Seam(f"{_CREATOR}._get_token_num_for_estimation", mentions=("input_token_ids",)),
        Seam(f"{_CACHE}._validate_and_adjust_attention_windows", mentions=("max_beam_width",)),
        Seam(f"{_CACHE}.get_num_free_blocks"),
    ),
    modules=("beam_support", "startup"),
)


@PATCH.wraps(f"{_CREATOR}._create_kv_cache_manager")
def create_cache(original: Callable[..., Any], creator: Any, *args: Any, **kwargs: Any) -> Any:
    with trtllm.startup.creating_cache(creator):
        return original(creator, *args, **kwargs)


@PATCH.wraps(
    f"{_CACHE}.get_max_atten_window_upper_bound",
    ("blocks_in_primary_pool", "tokens_per_block", "max_beam_width"),
)
def longest_window(
    original: Callable[..., Any],
    cache: Any,
    blocks_in_primary_pool: int,
    tokens_per_block: int,
    max_beam_width: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    width = trtllm.startup.width_for_window(max_beam_width)
    return original(cache, blocks_in_primary_pool, tokens_per_block, width, *args, **kwargs)


@PATCH.wraps(
    "_torch.pyexecutor.model_engine:PyTorchModelEngine._create_cuda_graph_warmup_request",
    ("resource_manager", "batch_size", "draft_len", "max_seq_len"),
    ("kv_cache_manager_key",),
)
def create_warm_up_requests(
    original: Callable[..., Any],
    engine: Any,
    resource_manager: Any,
    batch_size: int,
    draft_len: int,
    max_seq_len: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if (passes := getattr(engine, "width_passes", None)) and passes.warm_up_width > 1:
        cache = resource_manager.get_resource_manager(engine.kv_cache_manager_key)
        if trtllm.beam_support.what_bars_beams(engine, cache):
            return None  # as when the cache is too small: the graph is skipped
        fitting = trtllm.startup.warm_up_length(cache, batch_size, passes.warm_up_width)
        if trtllm.startup.could_be_outgrown(engine, cache, batch_size, fitting):
            return None
        max_seq_len = min(fitting, max_seq_len or engine.max_seq_len)
    return original(engine, resource_manager, batch_size, draft_len, max_seq_len, *args, **kwargs)


@PATCH.wraps(f"{_CREATOR}.configure_kv_cache_capacity", ("py_executor",), ("_dummy_reqs",))
def estimate_memory(original: Callable[..., Any], creator: Any, py_executor: Any = None) -> Any:
    if hasattr(py_executor, "capacity"):
        trtllm.startup.fit_estimation_requests(creator, py_executor)
    return original(creator, py_executor)
