"""The sampler: requests of width 1 go to upstream's TorchSampler, and beam requests to the core's search."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from ...beams.search import Search
from ...beams.searcher import BeamSearcher, Entry, StepNews
from ...seams import names, shapes
from ...seams.requests import first_rows, gets_token, has_beams, is_complete, is_plain
from ...seams.sampler import SamplerInFront
from ...seams.state import StepResults, Stops
from ...transfer import to_device
from .responses import finish

if TYPE_CHECKING:
    from ...seams.engine import Batch, ModelEngine, Request, Sampler, SampleState


class MixedWidthSampler(SamplerInFront):
    def __init__(self, plain: Sampler, engine: ModelEngine) -> None:
        super().__init__(plain)
        self._state, self._samples_here = engine.ext, engine.mapping.is_last_pp_rank()
        if (width := engine.llm_args.max_beam_width) == 1:
            return
        slots, device = plain.max_num_sequences, engine.input_ids_cuda.device
        max_len = engine.max_seq_len + (not engine.llm_args.disable_overlap_scheduler)
        self._searcher = self._state.searcher = BeamSearcher(slots, width, max_len, device)
        # Under the overlap scheduler the next pass reads all of this pass's tokens from one tensor.
        tokens = torch.zeros(slots * (1 + width), dtype=torch.int32, device=device)
        self._plain_tokens, self._searcher.state.tokens = tokens[:slots], tokens[slots:].view(slots, width)
        new_tokens = tokens[None, :, None] if self._state.has_rows else self._searcher.state.tokens[None]
        self._on_device = names.SampleStateTensors(new_tokens=new_tokens)
        if self._samples_here:
            self._searcher.warm_up(torch.float32)  # upstream's models return float32 logits

    def setup_sampler_step(self, batch: Batch) -> None:
        self.plain.setup_sampler_step(_plain_part(batch) if self._holds_beams(batch) else batch)

    def sample_async(
        self,
        batch: Batch,
        outputs: dict[str, torch.Tensor],
        context_ends: list[int],
        resources: object = None,
    ) -> SampleState:
        if self._holds_beams(batch):
            state = self._sample_mixed(batch, outputs, resources)
        else:
            state = self.plain.sample_async(batch, outputs, context_ends, resources)
        if (results := self._state.results) is not None:
            self._state.results, results.plain, state.host = None, state.host, results
        return state

    def update_requests(self, state: SampleState, resources: object = None) -> None:
        results = state.host
        if not isinstance(results, StepResults):
            self._update_plain(state, resources)
            return
        if state.sampler_event:
            state.sampler_event.synchronize()
        requests = {request.py_request_id: request for request in shapes.sampled_requests(state)}
        for request_id, message in _failures(results).items():
            # Under pipeline parallelism an unfinished context chunk has been dropped from the batch.
            if (request := requests.get(request_id)) is not None and not is_complete(request):
                self._end_with_error(request, message)
        for request_id, logits in results.context_logits.items():
            if not self._samples_here and not is_complete(requests[request_id]):
                _replace_context_logits(requests[request_id], logits)
        if results.beams is not None:
            self._update_beams([requests[request_id] for request_id in results.beam_ids], results.beams)
        if results.plain is not None:
            self._update_plain(shapes.part_of_state(state, is_plain, results.plain), resources)

    def beam_width(self, requests: Sequence[Request]) -> int:
        """The greatest width in the pass."""
        return max([request.ext.width for request in requests], default=1) if self._state.searches else 1

    def get_cache_indirection(self) -> torch.Tensor | None:
        """An engine of width 1 ignores it."""
        return self._state.searcher.state.table if self._state.searcher else None

    def _update_plain(self, state: SampleState, resources: object) -> None:
        self.plain.update_requests(state, resources)
        for request in shapes.sampled_requests(state) if self._state.stops else ():
            if (stops := request.ext.stops) is not None and not is_complete(request):
                _end_if_stopped(request, stops)

    def _holds_beams(self, batch: Batch) -> bool:
        return bool(self._state.searches) and any(map(has_beams, batch.all_requests()))

    def _sample_mixed(self, batch: Batch, outputs: dict[str, torch.Tensor], resources: object) -> SampleState:
        results, plain_rows, entries = self._state.next_results(), [], []
        for request, row in first_rows(batch):
            if (search := request.ext.search) is None:
                plain_rows.append(row)
            elif gets_token(request):
                results.beam_ids.append(request.py_request_id)
                entries.append(Entry(search, request.py_seq_slot, row))
        with torch.inference_mode():
            if entries:
                results.beams = self._searcher.step(outputs["logits"], entries)
            if plain_rows:
                state = self._sample_plain_part(_plain_part(batch), outputs, plain_rows, resources)
                host, event = state.host, state.sampler_event
            else:
                host, event = None, self.record_event()
        return shapes.new_sample_state(
            self.SampleState, batch, device=self._on_device, host=host, sampler_event=event
        )

    def _sample_plain_part(
        self, part: Batch, outputs: dict[str, torch.Tensor], rows: list[int], resources: object
    ) -> SampleState:
        logits, in_one_piece = outputs["logits"], rows[-1] - rows[0] == len(rows) - 1
        index = slice(rows[0], rows[-1] + 1) if in_one_piece else to_device(rows, torch.int64, logits.device)
        one_row_each = list(range(len(part.context_requests) + 1))
        state = self.plain.sample_async(part, {**outputs, "logits": logits[index]}, one_row_each, resources)
        self._plain_tokens.copy_(state.device.new_tokens[0, :, 0])
        return state

    def _update_beams(self, requests: list[Request], step: StepNews) -> None:
        # A request that was aborted or failed meanwhile may have given its slot to another.
        searches = [None if is_complete(request) else request.ext.search for request in requests]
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
                finish(request, search)

    def _follow(self, requests: list[Request], searches: list[Search | None], step: StepNews) -> None:
        if live := {index: search for index, search in enumerate(searches) if search is not None}:
            entries = [Entry(search, requests[index].py_seq_slot, 0) for index, search in live.items()]
            sources = step.sources()
            with torch.inference_mode():
                self._searcher.follow(entries, [sources[index] for index in live])

    def _end_with_error(self, request: Request, message: str) -> None:
        request.state = names.LlmRequestState.GENERATION_COMPLETE
        self._state.failed.append((request, message))


def _end_if_stopped(request: Request, stops: Stops) -> None:
    for position in range(request.py_orig_prompt_len + stops.seen, request.get_num_tokens(0)):
        token, stops.seen = request.get_token(0, position), stops.seen + 1
        if token in stops.token_ids or (stops.text is not None and stops.text.append(token)):
            request.set_finished_reason(names.FinishReason.STOP_WORDS, 0)
            request.state = names.LlmRequestState.GENERATION_COMPLETE


def _replace_context_logits(request: Request, logits: torch.Tensor) -> None:
    if stored := request.py_result._context_logits:
        stored._storage, stored._logits_indices = logits[:, None], [(0, len(logits))]


def _plain_part(batch: Batch) -> Batch:
    return shapes.fill_batch(type(batch)(), batch, is_plain)


def _failures(results: StepResults) -> dict[int, str]:
    confirmed = {
        request_id: message
        for request_ids, flags, messages in results.suspects
        for request_id, flag, message in zip(request_ids, flags.tolist(), messages, strict=True)
        if flag
    }
    return confirmed | results.failures
