"""Embedding prompts in the caller's process: what is refused, and what goes to the worker."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeGuard, cast

import torch

from ...prompts.forms import MixedPrompt, is_embedding_prompt
from ...prompts.identity import span_hash
from ...prompts.resolve import ModelInput, resolve_prompt
from ...prompts.rows import Rows
from ...seams import names, shapes, submit
from . import NATIVE_NGRAM_BAN, PATCH, ROWS_KEY

if TYPE_CHECKING:
    from ...seams.api import Llm, Params, Result, Tokenizer


class TokensWithRows(list[int]):
    """Prompt ids that take their rows through `LLM.generate_async`, which passes on nothing else."""

    def __init__(self, token_ids: list[int], attached: object) -> None:
        super().__init__(token_ids)
        self.attached = attached


class TextOnlyTokenizer:
    """Decodes without the placeholders, for which a tokenizer may raise or have a token of its own."""

    def __init__(self, tokenizer: Tokenizer, placeholder: int) -> None:
        self._tokenizer = tokenizer
        self._placeholder = placeholder

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        member = getattr(self._tokenizer, name)
        if name not in ("decode", "decode_incrementally"):
            return member
        return lambda token_ids, *args, **kwargs: member(
            [token_id for token_id in token_ids if token_id != self._placeholder], *args, **kwargs
        )


def is_ours(prompt: object) -> TypeGuard[MixedPrompt | dict[str, Any]]:
    """Where upstream takes `prompt_embeds` itself, only a mixed prompt is ours."""
    return isinstance(prompt, MixedPrompt) if shapes.takes_embeddings() else is_embedding_prompt(prompt)


@PATCH.on(submit.IS_OUR_PROMPT)
def has_embeddings(prompt: object) -> bool:
    return is_ours(prompt)


@PATCH.on(submit.PROMPT)
def as_tokens(llm: Llm, prompt: object, params: Params | None, disaggregated: bool) -> object:
    if not is_ours(prompt):
        return prompt
    if obstacle := obstacle_to_embeddings(llm, params, disaggregated):
        raise ValueError(f"Embedding prompts are not supported with {obstacle}")
    add_special_tokens = getattr(params, "add_special_tokens", True)
    token_ids, rows = resolve_prompt(prompt, _model_input(llm), llm.tokenizer, add_special_tokens)
    if rows is None:
        return {"prompt_token_ids": token_ids}
    attached = names.MultimodalParams(
        multimodal_input=_cache_keys(rows) if llm.args.kv_cache_config.enable_block_reuse else None,
        multimodal_data={ROWS_KEY: rows},
    )
    return {"prompt_token_ids": TokensWithRows(token_ids, attached)}


@PATCH.on(submit.ATTACHMENT)
def attached_to(token_ids: list[int]) -> object:
    return token_ids.attached if isinstance(token_ids, TokensWithRows) else None


@PATCH.on(submit.SUBMITTED)
def hide_placeholders(llm: Llm, prompt: object, result: Result) -> None:
    """Keeps placeholders out of the text of a result whose tokens start with the prompt."""
    echoes = is_ours(prompt) and not result.sampling_params.exclude_input_from_output
    if echoes and result.tokenizer is not None:
        result.tokenizer = cast(
            "Tokenizer", TextOnlyTokenizer(result.tokenizer, _model_input(llm).vocab_size)
        )


def _cache_keys(rows: Rows) -> object:
    spans = rows.spans()
    return names.MultimodalInput(
        multimodal_hashes=[span_hash(span) for span in spans],
        multimodal_positions=[span.start for span in spans],
        multimodal_lengths=[len(span.values) for span in spans],
    )


def obstacle_to_embeddings(llm: Llm, params: Params | None, disaggregated: bool) -> str | None:
    args = llm.args
    if args.backend != "pytorch":
        return f"the {args.backend or 'TensorRT'} backend: they need the PyTorch backend"
    if args.orchestrator_type == "ray":
        return "the Ray orchestrator: the overlay does not reach its workers"
    if args.speculative_config is not None:
        return "speculative decoding: a drafter would read the placeholder ids"
    if not isinstance(llm.input_processor, names.DefaultInputProcessor):
        return "a multimodal model: it takes its own multi_modal_data and multi_modal_embeddings"
    if args.torch_compile_config is not None:
        return "torch_compile_config: the compiled graph includes the token lookup"
    if getattr(getattr(args, "prefill_cuda_graph_backend", None), "name", "DISABLED") != "DISABLED":
        return "prefill_cuda_graph_backend: the captured graph includes the token lookup"
    if args.parallel_config.enable_attention_dp and args.cuda_graph_config and shapes.may_prefill_in_graphs():
        return "attention data parallelism under CUDA graphs: the ranks must agree on whether to use one"
    if args.parallel_config.cp_size > 1:
        return "context parallelism"
    if disaggregated:
        return "disaggregated serving"
    if args.kv_connector_config is not None:
        return "a KV cache connector: it tells prompts apart by token ids alone"
    cache = args.kv_cache_config
    is_blind = getattr(cache, "use_kv_cache_manager_v2", False) and not shapes.second_cache_sees_hashes()
    if cache.enable_block_reuse and is_blind:
        return "block reuse in use_kv_cache_manager_v2: it tells prompts apart by token ids alone"
    if args.sampler_type == "TRTLLMSampler" and getattr(params, "no_repeat_ngram_size", None):
        return NATIVE_NGRAM_BAN
    if args.num_postprocess_workers and not getattr(params, "exclude_input_from_output", True):
        return "exclude_input_from_output=False under num_postprocess_workers: they would decode placeholders"
    return None


def _model_input(llm: Llm) -> ModelInput:
    config = llm._hf_model_config
    overrides = getattr(llm.args, "model_kwargs", None) or {}
    vocab_size, hidden_size = (
        overrides.get(name, getattr(config, name, None)) for name in ("vocab_size", "hidden_size")
    )
    if vocab_size is None or hidden_size is None:
        raise ValueError("Embedding prompts need vocab_size and hidden_size in the model's config.json")
    dtype = overrides.get("dtype", overrides.get("torch_dtype", getattr(config, "dtype", None)))
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype, None)
    # Left unset, the limit is worked out in the worker, which then applies it.
    max_seq_len = llm.args.max_seq_len
    return ModelInput(vocab_size, hidden_size, dtype or torch.float32, max_seq_len and max_seq_len - 1)
