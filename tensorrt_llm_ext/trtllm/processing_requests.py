"""A request's way from the client's `SamplingParams` to the `Plan` that every rank receives."""

from __future__ import annotations

import contextlib
import copy
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorrt_llm.executor.utils import RequestError

from ..beams.options import beam_width
from ..processors import penalties
from ..processors.callables import UpstreamCallable
from ..processors.grammars import check_guide, guide
from ..processors.plan import Plan, as_recipe, endings, in_order, listed, pickled
from ..processors.protocol import Processor
from ..processors.rule import Context, Recipe, Rule, RuleError
from ..telemetry import counts
from . import envelope
from .sampler import sampler_of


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


@dataclass
class _Penalties:
    recipes: list[Recipe]


@dataclass
class _Guide:
    recipe: Recipe


# In the client.


def with_packed_processors(params: Any, llm: Any) -> Any:
    """`params`, or a copy whose processors are checked, tokenized and safe to send."""
    entries = listed(params.logits_processor)
    if not entries:
        return params
    with _refusing():
        if llm.args.backend != "pytorch":
            for entry in entries:
                if isinstance(entry, (Processor, Recipe)):
                    raise _not_served(as_recipe(entry))
            return params
        recipes = [as_recipe(entry).tokenized(_tokenizer(llm)) for entry in entries]
        params = copy.copy(params)
        params.logits_processor = [
            Parcel(recipe) if recipe.runs_user_code and not isinstance(recipe, Parcel) else recipe
            for recipe in recipes
        ]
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


# In the worker that receives the request. Each returns the `GenerationRequest` to enqueue in its place.


def with_penalties(request: Any) -> Any:
    """Moves the penalty fields into the envelope, so that upstream's sampler doesn't apply them again."""
    params = request.sampling_params
    if all(getattr(params, name) is None for name in penalties.FIELDS):
        return request
    with _refusing():
        recipes = penalties.penalties(params, params._get_bad_words())
    if not recipes:
        return request
    return envelope.enclose(request, _Penalties(recipes), **dict.fromkeys(penalties.FIELDS))


def with_guide(request: Any, backend: str | None) -> Any:
    """Moves a guide into the envelope, unless upstream's own decoder can serve it."""
    params = request.sampling_params
    if params.guided_decoding is None:
        return request
    with _refusing():
        if backend and beam_width(params) == 1:
            check_guide(params.guided_decoding)
            return request
        recipe = guide(params.guided_decoding, backend)
    return envelope.enclose(request, _Guide(recipe), guided_decoding=None) if recipe else request


def with_plan(request: Any, executor: Any) -> Any:
    """Makes one `Plan` of the request's processors and of what the two functions above enclosed."""
    params = request.sampling_params
    if params.logits_processor is None:
        return request
    own: list[Recipe] = []
    fields: list[Recipe] = []
    guided, others = None, []
    entries = listed(params.logits_processor)
    sampler = sampler_of(executor)
    with _refusing():
        if sampler is None:
            return _for_upstream(request, entries)
        for entry in entries:
            if isinstance(entry, _Penalties):
                fields = entry.recipes
            elif isinstance(entry, _Guide):
                guided = entry.recipe
            elif callable(entry) or isinstance(entry, (Processor, Recipe)):
                own.append(as_recipe(entry).tokenized(sampler.vocabulary and sampler.vocabulary.tokenizer))
            else:
                others.append(entry)
        recipes = in_order(own, fields, guided)
        if not recipes:
            return request
        return envelope.enclose(request, Plan(recipes, *endings(params)), logits_processor=others)


def _for_upstream(request: Any, entries: list[Any]) -> Any:
    """Hands callables back to an engine that keeps upstream's sampler."""
    for entry in entries:
        if isinstance(entry, (Processor, Recipe)) and not getattr(entry, "holds_callable", False):
            raise _not_served(as_recipe(entry))
    if not any(isinstance(entry, Parcel) for entry in entries):
        return request
    request = copy.copy(request)
    params = request.sampling_params = copy.copy(request.sampling_params)
    params.logits_processor = [e.open().function if isinstance(e, Parcel) else e for e in entries]
    return request


def _not_served(recipe: Recipe) -> ValueError:
    return ValueError(
        f"{recipe.name} can't run on this engine, which takes only plain callables as logits processors. "
        "It needs the PyTorch backend without speculative decoding, attention data parallelism, context "
        'parallelism, disaggregated serving or sampler_type="TRTLLMSampler".'
    )


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    """Any other exception in a worker would shut the engine down."""
    try:
        yield
    except Exception as error:
        counts["refusals"] += 1
        raise RequestError(str(error)) from error
