"""From a request's `SamplingParams`, of either host, to the processors that it runs."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .callables import UpstreamCallable
from .grammars import guide
from .penalties import penalties
from .protocol import Processor, UserProcessor
from .rule import Recipe, Scores
from .sharing import Shared


@dataclass(frozen=True)
class Plan:
    """It pickles, and every sequence of a request can share it."""

    recipes: tuple[Recipe, ...]
    #: As in `Context`.
    end_id: int | None
    ending_ids: tuple[int, ...]

    def __deepcopy__(self, memo: object) -> Plan:  # upstream makes one for each sample, in its loop
        return self


def make_plan(params: Any, tokenizer: Any) -> Plan | None:
    """All that `params` ask for, or None. Raises `ValueError` or `TypeError` for what can't be served."""
    own = [as_recipe(entry).tokenized(tokenizer) for entry in listed(params.logits_processor)]
    for recipe in own:
        if isinstance(recipe, UserProcessor):
            pickled(recipe, _WithoutShared)  # so that what runs here runs on TensorRT-LLM too
    fields = [recipe.tokenized(tokenizer) for recipe in penalties(params)]
    return assemble(params, tokenizer, own, fields, guide(params.guided_decoding))


def assemble(
    params: Any, tokenizer: Any, own: Sequence[Recipe], fields: Sequence[Recipe], guided: Recipe | None
) -> Plan | None:
    """Call it off the engine's loop: it loads the constraints."""
    shows_special_tokens = not (params.skip_special_tokens and params.detokenize)
    ordered = _in_order(own, fields, guided)
    last = max((index for index, recipe in enumerate(ordered) if not recipe.is_mild), default=0)
    recipes = tuple(
        recipe.loaded(tokenizer, shows_special_tokens, index == last) for index, recipe in enumerate(ordered)
    )
    return Plan(recipes, *_endings(params)) if recipes else None


def listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]


def _in_order(own: Sequence[Recipe], fields: Sequence[Recipe], guided: Recipe | None) -> tuple[Recipe, ...]:
    """The user's processors get raw logits and the guide has the last word, as upstream has it.

    The penalty fields come between them, but ahead of processors from `transformers`, as they do there.
    `min_tokens` comes after whatever can finish a text, which wins.
    """
    adapted = (index for index, recipe in enumerate(own) if recipe.scores is Scores.LOG_PROBS)
    cut = next(adapted, len(own))
    recipes = (*own[:cut], *fields, *own[cut:], *([guided] if guided else []))
    if not any(recipe.can_finish for recipe in recipes):
        return recipes
    last = [recipe.giving_way() for recipe in recipes]
    return (*(recipe for recipe, moved in zip(recipes, last, strict=True) if not moved), *filter(None, last))


def _endings(params: Any) -> tuple[int | None, tuple[int, ...]]:
    """`Plan.end_id` and `Plan.ending_ids`."""
    has_end = params.end_id is not None and params.end_id >= 0
    tokens = [*([params.end_id] if has_end else []), *(params.stop_token_ids or [])]
    ids = tuple(token for token in dict.fromkeys(tokens) if token >= 0)
    return ids[0] if ids else None, () if params.ignore_eos else ids


class _WithoutShared(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        return (Shared, (None,)) if isinstance(value, Shared) else NotImplemented


def pickled(recipe: Recipe, pickler: type[pickle.Pickler] = pickle.Pickler) -> bytes:
    try:
        pickler(file := io.BytesIO()).dump(recipe)
        return file.getvalue()
    except Exception as error:
        raise ValueError(
            f"logits processor {recipe.name} can't be pickled, which it must be to reach the workers: {error}"
        ) from error


def as_recipe(entry: Any) -> Recipe:
    if isinstance(entry, Recipe):
        return entry
    return UserProcessor(entry) if isinstance(entry, Processor) else UpstreamCallable(entry)
