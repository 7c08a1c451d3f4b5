"""The sampler: requests of width 1 go to upstream's TorchSampler, and beam requests to the core's search."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest, LlmRequestState
from tensorrt_llm._torch.pyexecutor.sampler import AsyncWorkerMixin, Sampler, SampleStateTensors, TorchSampler
from tensorrt_llm._torch.pyexecutor.scheduler import ScheduledRequests

from ..beams.options import SearchOptions
from ..beams.search import Search
from ..beams.searcher import BeamSearcher, Entry, StepNews
from ..transfer import to_device, to_host
from ..versions import adapters
from ..vocabulary import Vocabulary
from . import envelope
from .beam_responses import finish
from .requests import has_beams, is_plain, rows_of

_COMPLETE = LlmRequestState.GENERATION_COMPLETE


@dataclass
class StepResults:
    """`state.host` of a pass with beams or failures. Nothing else crosses the pipeline ring."""

    #: What TorchSampler put in its own `state.host`, if the pass had requests of width 1.
    plain: Any = None
    #: The beam requests' ids, and their news.
    beam_ids: list[int] = field(default_factory=list)
    beams: StepNews | None = None
    #: Messages by request id.
    failures: dict[int, str] = field(default_factory=dict)
    #: Failures that the device decides: request ids, a flag for each, and their messages.
    suspects: list[tuple[list[int], torch.Tensor, Sequence[str]]] = field(default_factory=list)

    def all_failures(self) -> dict[int, str]:
        confirmed = {
            request_id: message
            for request_ids, flags, messages in self.suspects
            for request_id, flag, message in zip(request_ids, flags.tolist(), messages, strict=True)
            if flag
        }
        return confirmed | self.failures


class MixedWidthSampler(Sampler, AsyncWorkerMixin):
    def __init__(self, plain: TorchSampler, engine: Any, max_beam_width: int) -> None:
        """`plain` was built for width 1; `engine` is the `PyTorchModelEngine`."""
        self.plain = plain
        self.SampleState = plain.SampleState
        self.max_beam_width = max_beam_width
        self.max_seq_len: int = engine.max_seq_len
        #: None when the engine has no tokenizer.
        self.vocabulary: Vocabulary | None = None
        #: None when `max_beam_width` is 1.
        self.searcher: BeamSearcher | None = None
        #: Requests that have failed and are yet to be answered, with their messages.
        self.failed: list[tuple[LlmRequest, str]] = []
        #: Of the requests that are still held. While there are none, plain traffic skips all work for beams.
        self.searches: weakref.WeakSet[Search] = weakref.WeakSet()
        self._samples_here: bool = engine.mapping.is_last_pp_rank()
        self._next_results: StepResults | None = None
        if self.max_beam_width > 1:
            slots, device = plain.max_num_sequences, engine.input_ids_cuda.device
            max_len = engine.max_seq_len + (not engine.llm_args.disable_overlap_scheduler)
            self.searcher = BeamSearcher(slots, max_beam_width, max_len, device)
            # Under the overlap scheduler the next pass reads all of this pass's tokens from one tensor.
            tokens = torch.zeros(slots * (1 + max_beam_width), dtype=torch.int32, device=device)
            self._plain_tokens, beam_tokens = tokens[:slots], tokens[slots:].view(slots, max_beam_width)
            self.searcher.state.tokens = beam_tokens
            as_rows = engine.max_beam_width == 1
            self._device_state = SampleStateTensors(
                new_tokens=tokens[None, :, None] if as_rows else beam_tokens[None]
            )
            if self._samples_here:
                self.searcher.warm_up(torch.float32)  # upstream's models return float32 logits

    def first_token_slot(self, slot: int) -> int:
        """Where an engine of width 1 finds the newest token of beam 0 of the request in that slot."""
        return self.plain.max_num_sequences + slot * self.max_beam_width

    def use_tokenizer(self, tokenizer: Any) -> None:
        """Takes upstream's wrapper round a Hugging Face tokenizer, or None."""
        inner = getattr(tokenizer, "tokenizer", tokenizer)
        self.vocabulary = Vocabulary(inner) if hasattr(inner, "get_vocab") else None
        if self.searcher:
            self.searcher.vocabulary = self.vocabulary

    def admit(self, request: LlmRequest) -> None:
        """Gives a beam request its `py_search`. Raises `ValueError` if it can't be served."""
        options = envelope.take(request, SearchOptions)
        config = request.sampling_config
        if options is None and config.beam_width > 1:  # enqueued on the executor itself, as at start-up
            end_id = request.py_end_id if request.py_end_id is not None and request.py_end_id >= 0 else None
            options = SearchOptions(config.beam_width, config.beam_width, end_id)
        if options is not None:
            room = max(1, self.max_seq_len - request.py_prompt_len)
            max_new_tokens = min(request.py_max_new_tokens, room)
            request.py_search = Search(options, request.py_prompt_len, max_new_tokens, self.vocabulary)
            self.searches.add(request.py_search)

    def validate_request(self, request: LlmRequest) -> None:
        """Called only by versions whose samplers have this method."""
        if request.sampling_config.beam_width == 1:
            self.plain.validate_request(request)

    def fail(self, request: LlmRequest, message: str) -> None:
        """Ends a request of the pass that is about to be sampled, on every rank alike."""
        self._results().failures.setdefault(request.py_request_id, message)

    def fail_if(self, requests: Sequence[LlmRequest], flags: torch.Tensor, messages: Sequence[str]) -> None:
        """As `fail`, for the requests whose flag is set. `flags` is bool [requests], on the device."""
        request_ids = [request.py_request_id for request in requests]
        self._results().suspects.append((request_ids, to_host(flags), messages))

    def sample_async(
        self,
        scheduled_requests: ScheduledRequests,
        model_outputs: dict[str, Any],
        num_context_logits_prefix_sum: list[int],
        resource_manager: Any = None,
    ) -> Any:
        if self.searches and _holds_beams(scheduled_requests):
            state = self._sample_mixed(
                scheduled_requests, model_outputs, num_context_logits_prefix_sum, resource_manager
            )
        else:
            state = self.plain.sample_async(
                scheduled_requests, model_outputs, num_context_logits_prefix_sum, resource_manager
            )
        if self._next_results is not None:
            results, self._next_results = self._next_results, None
            results.plain, state.host = state.host, results
        return state

    def update_requests(self, state: Any, resource_manager: Any = None) -> None:
        results = state.host
        if not isinstance(results, StepResults):
            self.plain.update_requests(state, resource_manager)
            return
        if state.sampler_event:
            state.sampler_event.synchronize()
        requests = {request.py_request_id: request for request in adapters.sampled_requests(state)}
        for request_id, message in results.all_failures().items():
            # Under pipeline parallelism an unfinished context chunk has been dropped from the batch.
            if (request := requests.get(request_id)) is not None and request.state != _COMPLETE:
                self._end_with_error(request, message)
        if results.beams is not None:
            self._update_beams([requests[request_id] for request_id in results.beam_ids], results.beams)
        if results.plain is not None:
            plain_state = adapters.part_of_state(state, is_plain, results.plain)
            self.plain.update_requests(plain_state, resource_manager)

    def _sample_mixed(
        self,
        batch: ScheduledRequests,
        outputs: dict[str, Any],
        context_ends: list[int],
        resource_manager: Any,
    ) -> Any:
        assert self.searcher is not None
        logits, results = outputs["logits"], self._results()
        plain_rows: list[int] = []
        entries: list[Entry] = []
        for request, row, gets_token in _rows(batch, context_ends):
            search = getattr(request, "py_search", None)
            if search is None:
                plain_rows.append(row)
            elif gets_token:
                results.beam_ids.append(request.py_request_id)
                entries.append(Entry(search, request.py_seq_slot, row))
        with torch.inference_mode():
            if entries:
                results.beams = self.searcher.step(logits, entries)
            if plain_rows:
                state = self._sample_plain_part(_plain_part(batch), outputs, plain_rows, resource_manager)
                host, event = state.host, state.sampler_event
            else:
                host, event = None, self.plain._record_sampler_event()
        return adapters.new_sample_state(
            self.SampleState, batch, device=self._device_state, host=host, sampler_event=event
        )

    def _sample_plain_part(
        self, part: ScheduledRequests, outputs: dict[str, Any], rows: list[int], resource_manager: Any
    ) -> Any:
        logits = outputs["logits"]
        in_one_piece = rows[-1] - rows[0] == len(rows) - 1
        index = slice(rows[0], rows[-1] + 1) if in_one_piece else to_device(rows, torch.int64, logits.device)
        one_row_each = list(range(len(part.context_requests) + 1))
        state = self.plain.sample_async(
            part, {**outputs, "logits": logits[index]}, one_row_each, resource_manager
        )
        self._plain_tokens.copy_(state.device.new_tokens[0, :, 0])
        return state

    def _update_beams(self, requests: list[LlmRequest], step: StepNews) -> None:
        # A request that was aborted or failed meanwhile may have given its slot to another.
        searches = [None if request.state == _COMPLETE else request.py_search for request in requests]
        if not self._samples_here:
            self._follow(requests, searches, step)
        step.deliver(searches)
        for request, search, tokens in zip(requests, searches, step.tokens(), strict=True):
            if search is None:
                continue
            request.add_new_tokens(tokens)
            request.py_decoding_iter += 1
            if search.failure:
                self._end_with_error(request, f"Request {request.py_request_id} failed: {search.failure}")
            elif search.done:
                finish(request)

    def _follow(self, requests: list[LlmRequest], searches: list[Search | None], step: StepNews) -> None:
        assert self.searcher is not None
        live = {index: search for index, search in enumerate(searches) if search is not None}
        if live:
            entries = [Entry(search, requests[index].py_seq_slot, 0) for index, search in live.items()]
            sources = step.sources()
            with torch.inference_mode():
                self.searcher.follow(entries, [sources[index] for index in live])

    def _end_with_error(self, request: LlmRequest, message: str) -> None:
        request.state = _COMPLETE
        self.failed.append((request, message))

    def _results(self) -> StepResults:
        if self._next_results is None:
            self._next_results = StepResults()
        return self._next_results

    def beam_width(self, scheduled_requests: Sequence[LlmRequest]) -> int:
        """The greatest width in the pass."""
        return max(map(rows_of, scheduled_requests), default=1) if self.searches else 1

    def get_cache_indirection(self) -> torch.Tensor | None:
        return self.searcher.state.table if self.searcher else None

    def is_generation_model(self) -> bool:
        return True

    def setup_sampler_step(self, scheduled_requests: ScheduledRequests) -> None:
        mixed = self.searches and _holds_beams(scheduled_requests)
        self.plain.setup_sampler_step(_plain_part(scheduled_requests) if mixed else scheduled_requests)

    def async_worker_enabled(self) -> bool:
        return self.plain.async_worker_enabled()

    def async_worker_start(self) -> None:
        self.plain.async_worker_start()

    def async_worker_stop(self) -> None:
        self.plain.async_worker_stop()


def sampler_of(executor: Any) -> MixedWidthSampler | None:
    """Our sampler, if the executor has it. Anything else, such as the C++ executor, is left alone."""
    sampler = getattr(executor, "sampler", None)
    return sampler if isinstance(sampler, MixedWidthSampler) else None


def _holds_beams(batch: ScheduledRequests) -> bool:
    return any(map(has_beams, batch.all_requests()))


def _rows(batch: ScheduledRequests, context_ends: list[int]) -> list[tuple[LlmRequest, int, bool]]:
    """Each request, its first row in the logits, and whether this pass gives it a token."""
    rows = [
        (request, end - 1, request.state != _COMPLETE and request.is_last_context_chunk)
        for request, end in zip(batch.context_requests, context_ends[1:], strict=True)
    ]
    # Under the overlap scheduler a batch can hold requests that have just finished. They still have rows.
    row = context_ends[-1]
    for request in batch.generation_requests:
        rows.append((request, row, request.state != _COMPLETE))
        row += rows_of(request)
    return rows


def _plain_part(batch: ScheduledRequests) -> ScheduledRequests:
    return adapters.part_of_batch(batch, is_plain)
