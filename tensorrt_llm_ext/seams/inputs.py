"""A pass's inputs, where the model engine is given one row to stand for several."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from .scopes import Swapped, shadowed
from .source import ENGINE, Site, SourceTree

if TYPE_CHECKING:
    import torch

    from .attention import Metadata
    from .engine import Batch, DeviceTensors, ModelEngine, Request

Value = TypeVar("Value")
#: The model's keyword arguments, and the rows of logits that speculative decoding keeps.
Filled = tuple[dict[str, Any], object]

FILL = Site(f"{ENGINE}._prepare_tp_inputs", mentions=("spec_config",))
_FILL_IN_FULL = Site(
    FILL.target,
    ("scheduled_requests", "kv_cache_manager", "attn_metadata", "spec_metadata", "new_tensors_device"),
    ("input_ids", "position_ids", "num_cached_tokens_per_seq", "num_generation_tokens", "prepare"),
)
#: All that it may set, but on the metadata of speculative decoding. Anything else might be for each row.
_KNOWN_TO_BE_SET = {
    *("seq_lens", "prompt_lens", "request_ids", "kv_cache_params", "kv_cache_manager", "beam_width"),
    *("num_contexts", "num_chunked_ctx_requests", "padded_num_tokens", "all_rank_num_tokens"),
    *("cached_tokens", "py_batch_idx", "py_multimodal_data", "has_previous_device_draft"),
    *("previous_request_ids", "previous_kv_lens_offsets_cuda", "previous_pos_id_offsets_cuda"),
}


def are_filled_as_known(tree: SourceTree) -> bool:
    if (function := tree.find(FILL.target)) is None or not tree.has(_FILL_IN_FULL):
        return False
    return all(
        node.attr in _KNOWN_TO_BE_SET or ast.unparse(node.value) == "spec_metadata"
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    )


class Filling(NamedTuple):
    """One call for a pass's inputs."""

    fill: Callable[[], Filled]
    #: With the rows that pad it to a graph.
    batch: Batch
    metadata: Metadata
    #: What the pass before has sampled, under the overlap scheduler.
    sampled: DeviceTensors | None


def holds_only_tokens(engine: ModelEngine, requests: Iterable[Request]) -> bool:
    """Adapters, images and the padding of `torch.compile` are all worked out from the rows that are read."""
    args = engine.llm_args
    if engine.use_mrope or args.lora_config or args.torch_compile_config:
        return False
    return not any(request.py_multimodal_data for request in requests)


def fill_for_heads(
    engine: ModelEngine, filling: Filling, heads: list[Request], counts: list[int]
) -> tuple[torch.Tensor, torch.Tensor, dict[str, object]]:
    """Each head stands for so many generation rows. The metadata gets them all, and is left unprepared.

    Gives the tokens [prompts' tokens + heads], their positions [1, the same] and the model's other arguments.
    """
    import torch

    metadata = filling.metadata
    with Swapped(filling.batch, generation_requests=heads), shadowed(metadata, prepare=lambda: None):
        others, _ = filling.fill()
    each, past = [1] * metadata.num_contexts + counts, metadata.kv_cache_params
    metadata.request_ids = repeated(metadata.request_ids, each)
    metadata.prompt_lens = repeated(metadata.prompt_lens, each)
    past.num_cached_tokens_per_seq = repeated(past.num_cached_tokens_per_seq, each)
    if not metadata.is_cuda_graph:  # a graph's were set when it was captured
        metadata.seq_lens = metadata.seq_lens.repeat_interleave(torch.tensor(each))
    vars(engine)["iter_states"]["num_generation_tokens"] += sum(counts) - len(heads)
    del others["attn_metadata"]  # it holds the cache, which must be free to go
    return others.pop("input_ids"), others.pop("position_ids"), others


def prepared(
    metadata: Metadata, tokens: torch.Tensor, positions: torch.Tensor, others: dict[str, object]
) -> Filled:
    metadata.prepare()
    return {"attn_metadata": metadata, "input_ids": tokens, "position_ids": positions, **others}, None


def repeated(values: Sequence[Value], counts: Sequence[int]) -> list[Value]:
    return list(itertools.chain.from_iterable(map(itertools.repeat, values, counts)))
