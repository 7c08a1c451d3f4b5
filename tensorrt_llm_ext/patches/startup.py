from collections.abc import Callable
from typing import Any

from .. import trtllm
from ..overlay.patch import Patch, Seam

_CREATOR = "_torch.pyexecutor._util:KvCacheCreator"
_CACHE = "_torch.pyexecutor.resource_manager:KVCacheManager"

PATCH = Patch(
    name="startup",
    fault=(
        "With a wide max_beam_width on a small cache, the engine fails to start, or every request's length "
        "is cut to what that many unshared beams could hold."
    ),
    report="none known",
    remove_when="the attention window and the memory estimate are sized by what really fits",
    requires=("mixed_widths", "admission"),
    relies_on=(
        Seam(f"{_CREATOR}.__init__", mentions=("_model_engine", "_llm_args", "_mapping", "_max_beam_width")),
        Seam(f"{_CREATOR}._get_token_num_for_estimation", mentions=("input_token_ids",)),
        Seam(f"{_CACHE}._validate_and_adjust_attention_windows", mentions=("max_beam_width",)),
    ),
    modules=("startup",),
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


@PATCH.wraps(f"{_CREATOR}._create_dummy_context_requests", ("input_seq_len",), ("_max_beam_width",))
def create_estimation_requests(original: Callable[..., Any], creator: Any, *args: Any, **kwargs: Any) -> Any:
    with trtllm.startup.estimating_by_rows(creator):
        return original(creator, *args, **kwargs)
