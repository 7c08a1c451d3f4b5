"""Processors on their way in: the caller checks and packs them, and the worker makes one `Plan` of them."""

from __future__ import annotations

import copy
import pickle
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch

from ...processors import sharing
from ...processors.callables import UpstreamCallable
from ...processors.courier import Courier, Ranks
from ...processors.plan import as_recipe, assemble, listed, pickled
from ...processors.protocol import Processor
from ...processors.rule import Context, Recipe, Rule, RuleError
from ...seams import envelope, features, lifetime, names, startup, submit, workers
from . import PATCH

if TYPE_CHECKING:
    from ...seams.api import Llm, Params, Session, Submission
    from ...seams.engine import Executor
    from ...seams.state import EngineState

#: Those whose first rank can map this process's files.
_near_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
#: On the first of an engine's several ranks.
_couriers: weakref.WeakKeyDictionary[EngineState, Courier] = weakref.WeakKeyDictionary()


@dataclass
class Penalties:
    """What `penalties` encloses for the plan."""

    recipes: list[Recipe]


@dataclass
class Guided:
    """What `guided_decoding` encloses for the plan."""

    recipe: Recipe


class Parcel(Recipe):
    """The user's code, pickled by the client and opened only where it runs.

    Sent as an object, one that can't be unpickled would end the worker instead of its own request.
    """

    runs_user_code = True

    def __init__(self, recipe: Recipe, by_reference: bool) -> None:
        with sharing.referring(by_reference) as self.references:
            self._name, self._pickled = recipe.name, pickled(recipe)
        self.scores = recipe.scores
        self.holds_callable = isinstance(recipe, UpstreamCallable)

    @property
    def name(self) -> str:
        return self._name

    def open(self) -> Recipe:
        try:
            return pickle.loads(self._pickled)
        except Exception as error:
            raise RuleError(
                f"a worker can't unpickle it; define its class in a module that workers can import: {error}"
            ) from error

    def bind(self, context: Context) -> Rule:
        return self.open().bind(context)


@PATCH.on(submit.PARAMS)
def with_packed_processors(llm: Llm, params: Params) -> Params:
    if not (entries := listed(params.logits_processor)):
        return params
    if not features.reaches_workers(llm.args):
        _as_callables(entries)
        return params
    params = copy.copy(params)
    params.logits_processor = packed(llm, entries)
    return params


def packed(llm: Llm, entries: Sequence[object]) -> list[Recipe]:
    """Ready to cross to the worker. Packing them again costs next to nothing."""
    session, recipes = workers.session_of(llm), []
    is_near = session is None or session in _near_sessions
    for entry in entries:
        recipe = as_recipe(entry).tokenized(features.inner_tokenizer(llm.tokenizer))
        if recipe.runs_user_code and not isinstance(recipe, Parcel):
            recipe = Parcel(recipe, is_near)
        recipes.append(recipe.by_reference() if is_near else recipe)
    return recipes


@PATCH.on(workers.RANKS_READY)
def see_if_first_rank_is_near(session: Session) -> None:
    """One in another container gets large objects with each request."""
    if (probe := sharing.publish(None)) and workers.holds_on_every_rank(session, _first_can_map, probe):
        _near_sessions.add(session)
    else:
        _near_sessions.discard(session)


def _first_can_map(probe: sharing.Reference[None]) -> bool:
    try:
        return names.mpi_rank() > 0 or bool(probe.contents())
    except OSError:
        return False


@PATCH.on(startup.READY)
def start_courier(executor: Executor, tokenizer: object) -> None:
    mapping = executor.dist.mapping
    if mapping.world_size == 1 or (ranks := names.mpi_comm()).size == 1:
        return
    last_stage = range(mapping.world_size)[-mapping.world_size // mapping.pp_size :]
    courier = Courier(cast("Ranks", ranks), last_stage, lifetime.ended(executor))

    def receive(device: int) -> None:
        torch.cuda.set_device(device)  # each thread has its own, and a second model may ask for it
        courier.receive()

    if ranks.rank == 0:
        _couriers[executor.ext] = courier
    elif ranks.rank in last_stage:
        device = torch.cuda.current_device()
        threading.Thread(target=receive, args=(device,), name="courier", daemon=True).start()


@PATCH.on(submit.ENQUEUE)
def with_plan(executor: Executor, request: Submission) -> Submission:
    params, state = request.sampling_params, executor.ext
    if not (entries := listed(params.logits_processor)):
        return request
    _load_ahead(executor, entries)
    if not state.served:
        has_parcels = any(isinstance(entry, Parcel) for entry in entries)
        callables = _as_callables(entries)
        return envelope.changed(request, logits_processor=callables) if has_parcels else request
    own: list[Recipe] = []
    fields: list[Recipe] = []
    guided, others, tokenizer = None, [], state.vocabulary and state.vocabulary.tokenizer
    for entry in entries:
        if isinstance(entry, Penalties):
            fields = entry.recipes
        elif isinstance(entry, Guided):
            guided = entry.recipe
        elif callable(entry) or isinstance(entry, (Processor, Recipe)):
            own.append(as_recipe(entry).tokenized(tokenizer))
        else:
            others.append(entry)
    plan = assemble(params, tokenizer, own, fields, guided)
    return envelope.enclose(request, plan, logits_processor=others) if plan else request


def _load_ahead(executor: Executor, entries: list[object]) -> None:
    """Has the ranks that sample load shared objects now, rather than in the engine's loop."""
    for entry in entries:
        for reference in getattr(entry, "references", ()):
            if courier := _couriers.get(executor.ext):
                courier.deliver(reference, loads_slowly=isinstance(entry, Parcel))
            try:
                if executor.dist.mapping.is_last_pp_rank():
                    reference.contents().value()
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise ValueError(f"Rank 0 can't load a shared object: {cause}") from error


def _as_callables(entries: list[object]) -> list[object]:
    """For an engine that keeps upstream's sampler."""
    callables = []
    for entry in entries:
        if (
            isinstance(entry, Parcel)
            and entry.holds_callable
            and isinstance(held := entry.open(), UpstreamCallable)
        ):
            entry = held.function
        elif isinstance(entry, (Processor, Recipe)):
            raise ValueError(
                f"{as_recipe(entry).name} can't run on this engine, which takes only plain callables as "
                "logits processors. It needs the PyTorch backend without speculative decoding, attention "
                "data parallelism, context parallelism, disaggregated serving, Ray or "
                'sampler_type="TRTLLMSampler".'
            )
        callables.append(entry)
    return callables
