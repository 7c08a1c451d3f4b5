"""The embedded host's front door: checks a request, and hands it to the engine."""

from __future__ import annotations

import itertools
import numbers
import os
import time
from collections.abc import Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from ..beams.fields import as_strings, check_integer, check_logprob_total
from ..beams.options import beam_width, check_logprob_counts
from ..processors.plan import make_plan
from ..prompts import checks
from ..prompts.forms import is_embedding_prompt
from ..prompts.resolve import ModelInput, ResolvedPrompt, resolve_prompt
from ..telemetry import warn_once
from ..vocabulary import Vocabulary
from . import checkpoint
from .engine import Engine
from .jobs import BeamJob, Job, Request, samples
from .limits import Limits, cache_tokens
from .model import Model
from .params import KvCacheConfig, SamplingParams, for_request
from .results import RequestError, RequestOutput

#: TensorRT-LLM's settings that choose among implementations, of which this host has one.
_TUNING = (
    "attn_backend",
    "cuda_graph_config",
    "disable_overlap_scheduler",
    "guided_decoding_backend",
    "sampler_type",
)
_BAR_DELAY_S = 2
_BAR_INTERVAL_S = 0.2


class LLM:
    """A Hugging Face decoder model, by name or folder. The arguments are TensorRT-LLM's, plus `device`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        tokenizer: Any = None,
        *,
        max_beam_width: int | None = None,
        max_batch_size: int | None = None,
        max_num_tokens: int | None = None,
        max_seq_len: int | None = None,
        enable_chunked_prefill: bool = False,
        kv_cache_config: KvCacheConfig | dict[str, Any] | None = None,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device | None = None,
        skip_tokenizer_init: bool = False,
        revision: str | None = None,
        trust_remote_code: bool = False,
        **tuning: Any,
    ) -> None:
        for setting in tuning:
            if setting not in _TUNING:
                raise TypeError(f"The embedded host's LLM has no setting '{setting}'")
            warn_once(f"{setting} has no effect on the embedded host")
        check_integer("max_beam_width", max_beam_width, 1)
        check_integer("max_batch_size", max_batch_size, 1)
        check_integer("max_num_tokens", max_num_tokens, 1)
        check_integer("max_seq_len", max_seq_len, 1)
        if kv_cache_config is None or isinstance(kv_cache_config, dict):
            kv_cache_config = KvCacheConfig(**kv_cache_config or {})
        self.device = checkpoint.choose_device(device)

        name = os.fspath(model)
        source = {"revision": revision, "trust_remote_code": trust_remote_code}
        config = checkpoint.load_config(name, **source)
        max_seq_len = checkpoint.sequence_limit(config, max_seq_len)
        if skip_tokenizer_init:
            tokenizer = None
        elif tokenizer is None:
            tokenizer = checkpoint.load_tokenizer(name, **source)
        elif isinstance(tokenizer, (str, os.PathLike)):
            tokenizer = checkpoint.load_tokenizer(os.fspath(tokenizer), trust_remote_code=trust_remote_code)
        self.tokenizer = tokenizer
        loaded = Model(checkpoint.load_weights(name, config, dtype, self.device, **source))

        self._limits = Limits(
            max_beam_width=max_beam_width or 1,
            max_batch_size=max_batch_size or 64,
            max_num_tokens=max_num_tokens or 8192,
            max_seq_len=max_seq_len,
            enable_chunked_prefill=enable_chunked_prefill,
            cache_tokens=cache_tokens(loaded, kv_cache_config),
        )
        self._input = ModelInput(loaded.vocab_size, loaded.hidden_size, loaded.module.dtype)
        self._end_ids = checkpoint.end_ids(loaded.module, tokenizer)
        self._vocabulary = None if tokenizer is None else Vocabulary(tokenizer)
        self._request_ids = itertools.count(1)
        self._engine: Engine | None = Engine(loaded, self._limits, self._vocabulary)
        self.counts = loaded.counts

    def generate(
        self,
        inputs: Any,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
    ) -> Any:
        """A `RequestOutput` for one prompt, or a list of them for a list of prompts.

        A prompt is text, token ids, `mixed_prompt(...)`, or a dict with `prompt`, `prompt_token_ids` or
        `prompt_embeds`. Raises `RequestError` if any request fails; `generate_async` gives each its own.
        """
        batched = isinstance(inputs, list) and not (inputs and isinstance(inputs[0], numbers.Number))
        prompts = inputs if batched else [inputs]
        params: Any = sampling_params
        if not isinstance(params, (list, tuple)):
            params = [params] * len(prompts)
        if len(params) != len(prompts):
            raise ValueError(
                f"Got {len(params)} sampling_params for {len(prompts)} prompts: give one, or one each"
            )
        results: list[RequestOutput] = []
        try:
            results.extend(map(self.generate_async, prompts, params))
            _wait_for(results, use_tqdm)
        except BaseException:
            for result in results:  # nobody is left to read them
                result.abort()
            raise
        return results if batched else results[0]

    def generate_async(
        self, inputs: Any, sampling_params: SamplingParams | None = None, *, streaming: bool = False
    ) -> RequestOutput:
        """Queues one request. Raises `RequestError` for one that could never be served."""
        engine = self._engine
        if engine is None:
            raise RuntimeError("This LLM has been shut down")
        try:
            params = for_request(sampling_params or SamplingParams(), self._end_ids)
            params.exclude_input_from_output |= streaming  # a stream never repeats the prompt
            jobs = self._jobs(inputs, params)
        except (ValueError, TypeError) as error:
            self.counts["refusals"] += 1
            raise RequestError(str(error)) from error
        engine.submit(jobs)
        text = inputs.get("prompt") if isinstance(inputs, dict) else inputs
        return RequestOutput(engine, jobs, text if isinstance(text, str) else None, self.tokenizer, streaming)

    def shutdown(self) -> None:
        """Aborts what is unfinished, and lets go of the model."""
        engine, self._engine = self._engine, None
        if engine:
            engine.close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _jobs(self, inputs: Any, params: SamplingParams) -> list[Job]:
        prompt, rows = self._resolve(inputs, params)
        check_logprob_counts(params, self._input.vocab_size)
        if params.stop and self.tokenizer is None:
            raise ValueError("stop strings need a tokenizer, and this LLM has none; use stop_token_ids")
        max_new_tokens = self._limits.max_new_tokens(len(prompt), params)
        check_logprob_total(params, len(prompt), max_new_tokens)
        request = Request(
            next(self._request_ids), prompt, params, max_new_tokens, make_plan(params, self.tokenizer)
        )
        if beam_width(params) > 1:
            return [BeamJob(request, rows, self._vocabulary)]
        return samples(request, rows, self._vocabulary)

    def _resolve(self, prompt: Any, params: SamplingParams) -> ResolvedPrompt:
        if is_embedding_prompt(prompt):
            return resolve_prompt(prompt, self._input, self.tokenizer, params.add_special_tokens, self.device)
        if isinstance(prompt, dict):
            given = [key for key, value in prompt.items() if value is not None]
            if not given or not set(given) <= {"prompt", "prompt_token_ids"}:
                raise ValueError(
                    f"A prompt dict takes prompt, prompt_token_ids or prompt_embeds, got {given}"
                )
            prompt = prompt["prompt_token_ids" if "prompt_token_ids" in given else "prompt"]
        if isinstance(prompt, str):
            if self.tokenizer is None:
                raise ValueError("The prompt is text, but this LLM has no tokenizer: give token ids")
            as_strings(prompt, "The prompt")
            limit = params.truncate_prompt_tokens
            prompt = self.tokenizer.encode(
                prompt, add_special_tokens=params.add_special_tokens, truncation=bool(limit), max_length=limit
            )
        token_ids = checks.as_token_ids(
            checks.as_list(prompt, "The prompt"), "The prompt", self._input.vocab_size
        )
        if not token_ids:
            raise ValueError("The prompt is empty: it needs at least one token")
        return ResolvedPrompt(token_ids, None)


def _wait_for(results: list[RequestOutput], show_bar: bool) -> None:
    """The bar counts parts of requests, so that it moves during a single long one too."""
    layout = "{l_bar}{bar}| {n:.1f}/{total} [{elapsed}<{remaining}]"
    with tqdm(
        desc="Requests", total=len(results), bar_format=layout, delay=_BAR_DELAY_S, disable=not show_bar
    ) as bar:
        shown = time.monotonic()
        for result in results:
            while not result._advance(streaming=False):
                if show_bar and time.monotonic() - shown > _BAR_INTERVAL_S:
                    bar.update(sum(other._progress for other in results) - bar.n)
                    shown = time.monotonic()
        bar.n = len(results)
