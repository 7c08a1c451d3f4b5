"""Where another kernel can take the generation rows from the attention op, in eager passes and in graphs.

Nothing stays in the way of a pass that keeps the op: layers and graphs are diverted for one pass at a time.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from .hooks import Hook, shape, wraps
from .scopes import Swapped
from .source import CACHE, ENGINE, PYEXECUTOR, Site

if TYPE_CHECKING:
    import torch

    from .engine import Cache, Communicator, ModelEngine, Request
    from .scopes import Scope

    class Sharing(Protocol):
        """What an engine keeps if it uses shared-prompt attention."""

        def takes(self, requests: list[Request], beside_prompts: bool) -> bool: ...
        def round_pass(self, engine: ModelEngine) -> Scope: ...

    class Rotation(Protocol):
        """`RopeParams`."""

        dim: int
        scale_type: int

    class Settings(Protocol):
        """`TrtllmAttentionWrapper`, or later the layer itself."""

        q_scaling: float
        attention_chunk_size: int | None
        position_embedding_type: int
        rope_params: Rotation
        rotary_cos_sin: torch.Tensor | None

    class Past(Protocol):
        """`KVCacheParams`."""

        num_cached_tokens_per_seq: list[int]

    class Metadata(Protocol):
        """`TrtllmAttentionMetadata`."""

        kv_cache_manager: Cache
        kv_cache_params: Past
        kv_cache_block_offsets: torch.Tensor  # [pools, sequences, key or value, columns]
        kv_lens_cuda_runtime: torch.Tensor  # [sequences]
        workspace: torch.Tensor
        seq_lens: torch.Tensor
        prompt_lens: list[int]
        request_ids: list[int]
        num_contexts: int
        num_ctx_tokens: int
        max_seq_len: int
        is_cuda_graph: bool

        def prepare(self) -> None: ...

    class Layer(Protocol):
        """`TrtllmAttention`."""

        num_heads: int
        num_kv_heads: int
        head_dim: int
        kv_scale_quant_orig: torch.Tensor
        #: Takes q, k, v, the metadata and options.
        forward: Callable[..., torch.Tensor]

        def get_local_layer_idx(self, metadata: Metadata) -> int: ...


_BACKEND = "_torch.attention_backend.trtllm:TrtllmAttention"
_RUNNER = f"{PYEXECUTOR}.cuda_graph_runner:CUDAGraphRunner"
# Not the module's `NEEDS`, which would bind every patch that names the engine's state.
_LAYERS = (
    Site(
        f"{_BACKEND}.forward",
        ("q", "k", "v", "metadata"),
        ("attention_input_type", "get_local_layer_idx", "kv_lens_cuda_runtime", "kv_scale_quant_orig"),
    ),
    Site(f"{_BACKEND}Metadata.prepare", (), ("num_cached_tokens_per_seq", "prompt_lens", "request_ids")),
    Site(f"{_RUNNER}.maybe_get_cuda_graph", mentions=("get_graph_key",)),
    Site(f"{CACHE}.add_dummy_requests", ("request_ids",)),
)
_SETTINGS = ("attention_chunk_size", "position_embedding_type", "q_scaling", "rope_params", "rotary_cos_sin")

#: The option with which the op leaves the generation rows alone: `AttentionInputType.context_only`.
CONTEXTS_ONLY = {"attention_input_type": 1}
#: By `PositionEmbeddingType`: whether the op rotates as GPT-NeoX does, or None if it doesn't rotate.
ROTATES_AS_NEOX = {0: None, 1: False, 2: True, 8: True}
#: The `RotaryScalingType`s whose angles are those of the table at any length: none, linear, Llama 3 and YaRN.
_FIXED_ANGLES = (0, 1, 4, 5)
#: These matter only where the output is quantised.
_OUTPUT_SCALES = ("out_scale", "out_scale_sf")

#: Stands for the engine's warm-up, which it is given, and may run more than once.
WARMING_UP: Hook[Callable[[ModelEngine, Callable[[], None]], None]] = Hook(needs=_LAYERS)


@wraps(Site(f"{ENGINE}.warmup", ("resource_manager",)), WARMING_UP)
def _warm_up(warm_up: Callable[..., None], engine: ModelEngine, *args: object, **kwargs: object) -> None:
    (handler,) = WARMING_UP.handlers
    handler(engine, lambda: warm_up(*args, **kwargs))


@shape(Site(f"{_BACKEND}Wrapper.__init__", mentions=_SETTINGS))
def settings_of(layer: Any) -> Settings:
    return layer.wrapper


@settings_of.otherwise(Site(f"{_BACKEND}.__init__", mentions=_SETTINGS))
def _on_the_layer(layer: Any) -> Settings:
    return layer


def spelled_out(options: dict[str, Any]) -> dict[str, object]:
    """Later models put a call's options in one object, which the call changes. Keywords still work."""
    if (given := options.get("forward_args")) is None:
        return options
    kind: type = type(given)
    values = ((name, getattr(given, name), usual) for name, usual in _defaults(kind))
    return {name: value for name, value, usual in values if type(value) is not type(usual) or value != usual}


@functools.cache
def _defaults(kind: type) -> list[tuple[str, object]]:
    usual = kind()
    return [(field.name, getattr(usual, field.name)) for field in dataclasses.fields(usual)]


def layers_of(engine: ModelEngine) -> list[Layer]:
    found = (getattr(module, "attn", None) for module in vars(engine)["model"].modules())
    return [each for each in found if each is not None and type(each) is vars(engine)["attn_backend"]]


def ranks_of(engine: ModelEngine) -> Communicator:
    return vars(engine)["dist"]


def is_compiled(engine: ModelEngine) -> bool:
    return getattr(engine.llm_args, "torch_compile_config", None) is not None


def unusual_setting(layer: Layer, metadata: Metadata) -> str | None:
    """What makes this layer more than causal attention with a fixed table of rotations."""
    settings = settings_of(layer)
    rotation, table = settings.rope_params, settings.rotary_cos_sin
    sparse = getattr(layer, "sparse_attention_config", None) or getattr(layer, "sparse_params", None)
    if settings.attention_chunk_size or sparse:
        return "chunked or sparse attention"
    if settings.position_embedding_type not in ROTATES_AS_NEOX:
        return f"position embeddings of type {settings.position_embedding_type}"
    if ROTATES_AS_NEOX[settings.position_embedding_type] is not None and (
        rotation.scale_type not in _FIXED_ANGLES
        or table is None
        or table.numel() < metadata.max_seq_len * rotation.dim
    ):
        return "rotary angles that depend on the length"
    return None


def unusual_option(options: Mapping[str, object], metadata: Metadata, fp8_cache: bool) -> str | None:
    """The same for one call. An option that we don't know is unusual unless it is None."""
    for name, value in options.items():
        if value is None or name == "enable_attn_nvfp4_output" or (name in _OUTPUT_SCALES and not fp8_cache):
            continue
        if name == "attention_mask" and value == "causal":
            continue
        if not (name == "attention_window_size" and isinstance(value, int) and value >= metadata.max_seq_len):
            return name
    return None


class Diverted:
    """Within it, each of these layers calls its own function in the place of `forward`."""

    def __init__(self, functions: list[tuple[Layer, Callable[..., torch.Tensor]]]) -> None:
        self._functions = functions

    def __enter__(self) -> None:
        for layer, function in self._functions:
            layer.forward = function

    def __exit__(self, *_: object) -> None:
        for layer, _function in self._functions:
            del layer.forward


@contextlib.contextmanager
def in_graphs_of_their_own(engine: ModelEngine, layers: Diverted) -> Iterator[None]:
    """Upstream keeps, pads, replays and frees these graphs as it does its others, under other keys."""
    runner: Any = engine.cuda_graph_runner
    key_of = runner.get_graph_key
    runner.get_graph_key = lambda *args, **kwargs: _marked(key_of(*args, **kwargs))
    try:
        with layers:
            yield
    finally:
        del runner.get_graph_key


def _marked(key: tuple[object, ...]) -> tuple[object, ...]:
    """A later key is a named tuple, and can't grow. None means what False does, but makes another key."""
    return getattr(key, "_make", tuple)(None if part is False else part for part in key)


@contextlib.contextmanager
def staged(metadata: Metadata, past: Past, prompt: int, rows: int, length: int) -> Iterator[None]:
    """Prepares an idle engine's metadata for a prompt of so many tokens, if any, and generation rows.

    The block offsets are left to the caller.
    """
    import torch

    cache, contexts = metadata.kv_cache_manager, [prompt] if prompt else []
    (request,) = cache.add_dummy_requests([0], is_gen=True, use_mrope=False, max_beam_width=1)
    try:
        metadata.seq_lens = torch.tensor(contexts + [1] * rows, dtype=torch.int32)
        metadata.num_contexts, metadata.request_ids = len(contexts), [0] * (len(contexts) + rows)
        metadata.prompt_lens, metadata.kv_cache_params = contexts + [length - 1] * rows, copy.copy(past)
        metadata.kv_cache_params.num_cached_tokens_per_seq = [0] * len(contexts) + [length - 1] * rows
        metadata.prepare()
        # Before 1.3 the graphs share the workspace, which moves when it grows.
        with Swapped(metadata, workspace=metadata.workspace.new_empty(0)):
            yield
    finally:
        torch.cuda.synchronize()
        cache.free_resources(request)
