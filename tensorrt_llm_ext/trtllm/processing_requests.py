"""Makes the `Plan` that every rank receives, in the worker that a request comes to.

Each function returns the `GenerationRequest` to enqueue in place of the one that it is given.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..processors import penalties
from ..processors.grammars import guide
from ..processors.plan import as_recipe, assemble, listed
from ..processors.protocol import Processor
from ..processors.rule import Recipe
from . import envelope
from .processing_submit import Parcel, not_served
from .refusals import refusing
from .sampler import sampler_of


@dataclass
class _Penalties:
    recipes: list[Recipe]


@dataclass
class _Guide:
    recipe: Recipe


def with_penalties(request: Any) -> Any:
    """Moves the penalty fields into the envelope, so that upstream's sampler doesn't apply them again."""
    params = request.sampling_params
    if all(getattr(params, name) is None for name in penalties.FIELDS):
        return request
    with refusing():
        recipes = penalties.penalties(params, params._get_bad_words())
    if not recipes:
        return request
    return envelope.enclose(request, _Penalties(recipes), **dict.fromkeys(penalties.FIELDS))


def with_guide(request: Any, backend: str | None) -> Any:
    """Moves a guide into the envelope. Upstream's decoder, which compiles in the loop, gets none."""
    params = request.sampling_params
    if params.guided_decoding is None:
        return request
    with refusing():
        recipe = getattr(params.guided_decoding, "compiled", None) or guide(params.guided_decoding, backend)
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
    with refusing():
        if sampler is None:
            return _for_upstream(request, entries)
        tokenizer = sampler.vocabulary and sampler.vocabulary.tokenizer
        for entry in entries:
            if isinstance(entry, _Penalties):
                fields = entry.recipes
            elif isinstance(entry, _Guide):
                guided = entry.recipe
            elif callable(entry) or isinstance(entry, (Processor, Recipe)):
                own.append(as_recipe(entry).tokenized(tokenizer))
            else:
                others.append(entry)
        plan = assemble(params, tokenizer, own, fields, guided)
        return envelope.enclose(request, plan, logits_processor=others) if plan else request


def _for_upstream(request: Any, entries: list[Any]) -> Any:
    """Hands callables back to an engine that keeps upstream's sampler."""
    for entry in entries:
        if isinstance(entry, (Processor, Recipe)) and not getattr(entry, "holds_callable", False):
            raise not_served(as_recipe(entry))
    if not any(isinstance(entry, Parcel) for entry in entries):
        return request
    opened = [entry.open().function if isinstance(entry, Parcel) else entry for entry in entries]
    return envelope.changed(request, logits_processor=opened)
