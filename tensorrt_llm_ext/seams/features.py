"""What an engine's arguments, model and cache allow."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from . import names

if TYPE_CHECKING:
    from .api import LlmArgs
    from .engine import Cache, Embedding, Model, ModelEngine

_ASIDE = "ext_aside"


def reaches_workers(llm_args: LlmArgs) -> bool:
    """False where the overlay runs in the caller's process alone, and must leave requests as they are."""
    return llm_args.backend == "pytorch" and llm_args.orchestrator_type != "ray" and not why_aside(llm_args)


def set_aside(llm_args: LlmArgs, reason: str) -> None:
    """Has the patches leave this engine alone. Pydantic copies and pickles the mark, and never shows it."""
    cast("Any", llm_args).__pydantic_private__[_ASIDE] = reason


def why_aside(llm_args: LlmArgs) -> str | None:
    return (getattr(llm_args, "__pydantic_private__", None) or {}).get(_ASIDE)


def takes_our_sampler(llm_args: LlmArgs) -> bool:
    """False where the engine samples as it would without the overlay."""
    asks_for_another = llm_args.sampler_type == "TRTLLMSampler" or llm_args.mm_encoder_only
    only_encodes = getattr(llm_args, "encode_only", False)
    return not (asks_for_another or only_encodes or unserved_feature(llm_args) or why_aside(llm_args))


def samples_our_way(llm_args: LlmArgs) -> bool:
    """For the caller's process, whose arguments may be those of another backend."""
    return reaches_workers(llm_args) and takes_our_sampler(llm_args)


def unserved_feature(llm_args: LlmArgs) -> str | None:
    transceiver, parallel = llm_args.cache_transceiver_config, llm_args.parallel_config
    features = {
        "the Ray orchestrator": llm_args.orchestrator_type == "ray",  # its actors never run the import
        # Draft tokens add rows that the search knows nothing of.
        "speculative decoding": llm_args.speculative_config is not None,
        # The ranks hold different requests, but send their errors in one collective.
        "attention data parallelism": parallel.enable_attention_dp,
        # The first step's scores and sources stay behind on the context server.
        "disaggregated serving": transceiver is not None and transceiver.backend is not None,
        "context parallelism": parallel.cp_size > 1 or "cp_type" in (parallel.cp_config or {}),
    }
    return next((name for name, used in features.items() if used), None)


def what_bars_beams(engine: ModelEngine, cache: Cache) -> str | None:
    """Names the part of the engine in which a beam could not inherit its parent's history."""
    if getattr(engine.model.model_config, "is_encoder_decoder", False):
        return "an encoder-decoder model"
    # The other backends' tables are on the host.
    if engine.attn_backend.Metadata is not names.TrtllmAttentionMetadata:
        return f"the attention backend {engine.attn_backend.__name__}"
    if type(cache) is not names.KVCacheManager:  # recurrent states and sparse indices are kept per request
        return f"the cache of a recurrent, hybrid or sparse model ({type(cache).__name__})"
    if names.is_mla(engine.model.model_config.pretrained_config):  # FlashMLA has a table of its own
        return "multi-head latent attention (MLA)"
    if cache.kv_cache_pool_pointers.ndim > 2:  # its scales lie in pools that Python can't reach
        return "an FP4 KV cache"
    if engine.llm_args.kv_connector_config is not None:  # it is given one list of blocks for each request
        return "a KV cache connector"
    return None


def vocab_size_of(model: Model) -> int | None:
    head = getattr(getattr(model, "llm", model), "lm_head", None)  # a vision model holds its decoder
    return getattr(head, "num_embeddings", None)


def embedding_of(model: Model) -> Embedding | None:
    """The decoder's table of token embeddings, if it has just one."""
    decoder = getattr(model, "model", None)
    children = decoder.children() if decoder is not None and hasattr(decoder, "children") else ()
    tables = [child for child in children if isinstance(child, names.Embedding)]
    return cast("Embedding", tables[0]) if len(tables) == 1 else None


def inner_tokenizer(tokenizer: object) -> object:
    """The Hugging Face tokenizer in upstream's wrapper. None if there is none."""
    inner = getattr(tokenizer, "tokenizer", tokenizer)
    return inner if hasattr(inner, "get_vocab") else None
