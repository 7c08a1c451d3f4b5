"""A pass's inputs, where the model engine is given one row to stand for several."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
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
#: All that it may set, use of the attention metadata, or give the model. Anything else might be for each row.
_KNOWN = {
    *("seq_lens", "prompt_lens", "request_ids", "kv_cache_params", "kv_cache_manager", "beam_width"),
    *("num_contexts", "num_chunked_ctx_requests", "padded_num_tokens", "all_rank_num_tokens"),
    *("is_cuda_graph", "prepare", "update_helix_param"),
    *("cached_tokens", "py_batch_idx", "py_multimodal_data", "has_previous_device_draft"),
    *("previous_request_ids", "previous_kv_lens_offsets_cuda", "previous_pos_id_offsets_cuda"),
    *("attn_metadata", "input_ids", "position_ids", "inputs_embeds", "multimodal_params", "lora_params"),
    *("spec_metadata", "mm_token_indices", "text_token_indices"),
}


def are_filled_as_known(tree: SourceTree) -> bool:
    function = tree.find(FILL.target)
    return function is not None and tree.has(_FILL_IN_FULL) and _KNOWN.issuperset(_effects(function))


def _effects(function: ast.AST) -> Iterator[object]:
    for node in ast.walk(function):
        match node:
            case ast.Attribute(ast.Name("spec_metadata")):  # an engine with beams has none
                pass
            case ast.Attribute(ast.Name("attn_metadata"), name) | ast.Attribute(_, name, ast.Store()):
                yield name
            case ast.Subscript(ast.Name("inputs"), key):
                yield getattr(key, "value", None)
            case ast.Dict(keys):
                yield from (getattr(key, "value", None) for key in keys)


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
    All of a request's rows then have its own id.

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
    if not metadata.is_cuda_graph:  # a graph's are set already; `repeat_interleave` would wake threads
        metadata.seq_lens = torch.from_numpy(metadata.seq_lens.numpy().repeat(each))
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
