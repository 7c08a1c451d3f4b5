"""Processors in the caller's process: checked, tokenized, and made safe to send."""

from __future__ import annotations

import copy
import dataclasses
import pickle
from typing import Any

from tensorrt_llm.sampling_params import GuidedDecodingParams

from ..processors.callables import UpstreamCallable
from ..processors.grammars import Constraint, guide
from ..processors.plan import as_recipe, listed, pickled
from ..processors.protocol import Processor
from ..processors.rule import Context, Recipe, Rule, RuleError
from .refusals import refusing
from .sampler_choice import reaches_workers


class Parcel(Recipe):
    """The user's code, pickled by the client and opened only where it runs.

    Sent as an object, one that can't be unpickled would end the worker instead of its own request.
    """

    runs_user_code = True

    def __init__(self, recipe: Recipe) -> None:
        self._name, self._pickled = recipe.name, pickled(recipe)
        self.scores = recipe.scores
        self.holds_callable = isinstance(recipe, UpstreamCallable)

    @property
    def name(self) -> str:
        return self._name

    def open(self) -> Any:
        try:
            return pickle.loads(self._pickled)
        except Exception as error:
            raise RuleError(
                f"a worker can't unpickle it; define its class in a module that workers can import: {error}"
            ) from error

    def bind(self, context: Context) -> Rule:
        return self.open().bind(context)


def with_packed_processors(params: Any, llm: Any) -> Any:
    """`params`, or a copy whose processors are checked, tokenized and safe to send."""
    entries = listed(params.logits_processor)
    if not entries:
        return params
    with refusing():
        if not reaches_workers(llm.args):
            for entry in entries:
                if isinstance(entry, (Processor, Recipe)):
                    raise not_served(as_recipe(entry))
            return params
        recipes = [as_recipe(entry).tokenized(_tokenizer(llm)) for entry in entries]
        params = copy.copy(params)
        params.logits_processor = [
            Parcel(recipe) if recipe.runs_user_code and not isinstance(recipe, Parcel) else recipe
            for recipe in recipes
        ]
    return params


class CompiledGuide(GuidedDecodingParams):
    """Still a plain guide to an engine that keeps upstream's sampler."""

    compiled: Constraint | None


def compile_guide(guided: Any, llm: Any) -> Constraint | None:
    """Blocks its caller for a new guide's trial. Without a tokenizer here, that is left to the worker."""
    tokenizer = _tokenizer(llm)
    if llm.args.backend != "pytorch" or not hasattr(tokenizer, "get_vocab"):
        return None
    constraint = guide(guided, llm.args.guided_decoding_backend)
    return constraint and constraint.tokenized(tokenizer)


def with_compiled_guide(params: Any, llm: Any) -> Any:
    if (guided := params.guided_decoding) is None:
        return params
    params = copy.copy(params)
    with refusing():
        names = [field.name for field in dataclasses.fields(GuidedDecodingParams)]
        params.guided_decoding = CompiledGuide(**{name: getattr(guided, name) for name in names})
        params.guided_decoding.compiled = compile_guide(guided, llm)
    return params


def with_bad_word_ids(params: Any, llm: Any) -> Any:
    """Upstream tokenizes `bad` only while it fills in a missing `end_id`: never for reused params."""
    if params.bad is None or llm.tokenizer is None:
        return params
    params = copy.copy(params)
    texts = [params.bad] if isinstance(params.bad, str) else params.bad
    params._bad_word_ids = [llm.tokenizer.encode(text, add_special_tokens=False) for text in texts]
    return params


def _tokenizer(llm: Any) -> Any:
    return getattr(llm.tokenizer, "tokenizer", llm.tokenizer)


def not_served(recipe: Recipe) -> ValueError:
    return ValueError(
        f"{recipe.name} can't run on this engine, which takes only plain callables as logits processors. "
        "It needs the PyTorch backend without speculative decoding, attention data parallelism, context "
        'parallelism, disaggregated serving, Ray or sampler_type="TRTLLMSampler".'
    )
