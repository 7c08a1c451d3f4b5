"""All that we keep on upstream's objects: one object per request, result and engine, each named `ext`."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .source import ENGINE, EXECUTOR, REQUEST, Site

if TYPE_CHECKING:
    import torch

    from ..beams.inheritance import Inheritance, Place
    from ..beams.search import Search
    from ..beams.searcher import BeamSearcher, StepNews
    from ..beams.stop_strings import Text
    from ..processors.chain import Chain
    from ..prompts.rows import Rows
    from ..scheduling.admission import Capacity
    from ..scheduling.limits import LaunchLimits
    from ..vocabulary import Vocabulary
    from .api import Params
    from .attention import Sharing
    from .engine import Executor, Request


@dataclass(eq=False)
class Stops:
    """What ends a request of width 1, where upstream's sampler isn't told of it."""

    token_ids: frozenset[int]
    text: Text | None
    #: How many generated tokens have been looked at.
    seen: int = 0


@dataclass(slots=True)
class RequestState:
    #: Its beams. Quicker than asking the native request.
    width: int = 1
    #: None at width 1.
    search: Search | None = None
    #: Its beams, as the model engine sees them.
    rows: Sequence[Request] = ()
    #: How many of its tokens a stream has been sent.
    streamed_length: int = 0
    stops: Stops | None = None
    #: Whether the caller's side cuts its text, and whether that side puts the prompt before it.
    is_cut_by_us: bool = False
    owes_prompt: bool = False
    #: Its processors, on the ranks that sample.
    chain: Chain | None = None
    #: Its prompt's embeddings, for as long as it may be prefilled.
    embeddings: Rows | None = None


@dataclass
class StepResults:
    """`state.host` of a pass with beams or failures. Nothing else crosses the pipeline ring."""

    #: What upstream's sampler put in its own `state.host`, if the pass had requests of width 1.
    plain: object = None
    #: The beam requests' ids, and their news.
    beam_ids: list[int] = field(default_factory=list)
    beams: StepNews | None = None
    #: Messages by request id. Each ends its request on every rank alike.
    failures: dict[int, str] = field(default_factory=dict)
    #: Failures that the device decides: request ids, a flag for each on the host, and their messages.
    suspects: list[tuple[list[int], torch.Tensor, list[str]]] = field(default_factory=list)
    #: By request id, for a stream's first response: [prompt tokens, vocab], on the host.
    context_logits: dict[int, torch.Tensor] = field(default_factory=dict)


@dataclass(slots=True)
class ResultState:
    """In the caller's process, or in a postprocess worker."""

    #: The request's own params, and a copy with no stops.
    params: Params | None = None
    without_stops: Params | None = None
    #: Sorted.
    stop_strings: tuple[str, ...] = ()
    #: By output: streamed text that may be the start of a stop string.
    held: dict[int, str] = field(default_factory=dict)


class Living(set[weakref.ref[object]]):
    """True while something else holds one of its items. A `WeakSet` would run Python to say so."""

    def watch(self, item: object) -> None:
        self.add(weakref.ref(item, self.discard))


@dataclass(eq=False)
class EngineState:
    """Shared by an executor and its model engine, and holds neither. An `LLM` and its proxy have theirs."""

    counts: Counter[str] = field(default_factory=Counter)
    #: Whether our sampler serves this engine, and whether its model engine takes beams as rows.
    served: bool = False
    has_rows: bool = False
    #: Why it serves no more requests, and whether the caller has been told.
    death: str | None = None
    death_is_told: bool = False
    #: On the first rank, until the first request after the start-up check: what keeps that out of sight.
    checking: ExitStack | None = None
    #: None without a tokenizer.
    vocabulary: Vocabulary | None = None
    #: None when `max_beam_width` is 1.
    searcher: BeamSearcher | None = None
    #: Of the requests that are still held. While these are empty, a pass skips all work for them.
    searches: Living = field(default_factory=Living)
    chains: Living = field(default_factory=Living)
    stops: Living = field(default_factory=Living)
    #: Of the pass that is about to be sampled.
    results: StepResults | None = None
    #: Requests that have failed and are yet to be answered, with their messages.
    failed: list[tuple[Request, str]] = field(default_factory=list)
    #: None where the cache rules beams out.
    inheritance: Inheritance | None = None
    #: None where beams stay on the engine's own attention.
    sharing: Sharing | None = None
    #: Where the beam requests are in the pass that is being prepared.
    places: tuple[Place, ...] = ()
    #: How many passes with beams there have been, and what the next may take of the last one's inputs.
    beam_passes: int = 0
    last_inputs: object = None
    #: The cache's blocks, if they were too few to capture every graph at the full length.
    graph_blocks: int | None = None
    capacity: Capacity | None = None
    #: Whether we keep the request that pads graphs, and that request while it has its blocks.
    keeps_padding: bool = False
    padding: Request | None = None
    limits: LaunchLimits | None = None
    #: Recorded once a pass's pinned inputs are on their way.
    inputs_sent: torch.cuda.Event | None = None
    #: Makes the pipeline loop's list of last chunks again.
    list_last_chunks: Callable[[], None] | None = None

    def next_results(self) -> StepResults:
        if self.results is None:
            self.results = StepResults()
        return self.results


#: Of the engine that this thread is building or running, for upstream's objects that don't know theirs.
current: ContextVar[EngineState | None] = ContextVar("current_engine", default=None)


def of_executor(executor: Executor) -> EngineState:
    # AutoDeploy has a model engine of its own.
    return getattr(executor.model_engine, "ext", None) or EngineState()


#: Makes `ext` for an instance of each of these classes, when it is first read.
MAKERS: dict[Site, Callable[..., object]] = {
    Site(f"{REQUEST}:LlmRequest"): lambda _: RequestState(),
    Site(ENGINE): lambda _: EngineState(),
    Site(EXECUTOR): of_executor,
    Site("llmapi.llm:BaseLLM"): lambda _: EngineState(),
    Site("executor.executor:GenerationExecutor"): lambda _: EngineState(),
    Site("executor.result:GenerationResultBase"): lambda _: ResultState(),
}
