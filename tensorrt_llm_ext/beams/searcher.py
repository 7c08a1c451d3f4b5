"""Runs beam steps for all of an engine's requests."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from ..telemetry import warn_once
from ..transfer import to_device, to_host
from ..vocabulary import Vocabulary
from . import news
from .search import Search
from .state import BeamState, StepBatch, StringEndings
from .stop_strings import MaskKey, ending_mask
from .torch_step import torch_step

if TYPE_CHECKING:
    from ..kernels.beam_step import TritonStep


class Entry(NamedTuple):
    """A request's place in one step."""

    search: Search
    slot: int
    #: Its first row in the logits. It has one row on its first step, and `width` rows later.
    row: int


@dataclass
class StepNews:
    """What a step of one width found. Readable once the stream that ran the step has been waited for."""

    #: On the host, int32 [batch, FIELDS, width].
    blocks: Any
    #: By index in the batch, for requests with `logprobs` above 1: tokens and log-probabilities.
    alternatives: dict[int, tuple[Any, Any]]
    #: False while the values lie where the device writes them.
    settled: bool = True

    def settle(self) -> StepNews:
        """Moves the values out of pinned memory into NumPy arrays, which also pickle far faster."""
        if not self.settled:
            self.settled = True
            self.blocks = np.asarray(self.blocks).copy()
            self.alternatives = {
                index: (tokens.numpy().copy(), log_probs.numpy().copy())
                for index, (tokens, log_probs) in self.alternatives.items()
            }
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return StepNews, (self.settle().blocks, self.alternatives)

    def deliver(self, searches: Sequence[Search | None]) -> None:
        """Records the news with each request's search, in batch order. None skips a request."""
        blocks = self.settle().blocks
        progress = blocks[:, news.PROGRESS, 0].tolist()
        for index, search in enumerate(searches):
            if search is not None:
                search.record(blocks[index], progress[index], self.alternatives.get(index))

    def tokens(self) -> list[list[int]]:
        """Each request's newest token per beam."""
        return self.settle().blocks[:, news.TOKEN].tolist()


class _Plan(NamedTuple):
    """What follows from a batch's entries. It holds for as long as the same requests keep their places."""

    slots: tuple[int, ...]
    rows: tuple[int, ...]
    layout: torch.Tensor
    rows_needed: int
    most_candidates: int
    has_stop_strings: bool
    #: The entries that ask for more than the chosen token's log-probability.
    with_alternatives: list[int]


class BeamSearcher:
    def __init__(
        self,
        slots: int,
        max_width: int,
        max_len: int,
        device: torch.device,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self.state = BeamState(slots, max_width, max_len, device)
        self.vocabulary = vocabulary
        self._plans: dict[int, _Plan] = {}  # by width
        self._triton_steps: dict[torch.dtype, TritonStep | None] = {}

    def warm_up(self, dtype: torch.dtype) -> None:
        """Compiles and checks the kernels for logits of this dtype, which the first step does otherwise.

        They serve every batch size, width and vocabulary, so nothing is compiled later.
        """
        if dtype in self._triton_steps:
            return
        self._triton_steps[dtype] = None
        if self.state.device.type != "cuda":
            return
        try:
            from ..kernels.beam_step import TritonStep

            triton_step = TritonStep(self.state.max_width, dtype, self.state.device)
            triton_step.check()
        except Exception as error:  # Triton's compiler, its C compiler and its driver each raise their own
            warn_once(f"Beam search uses its slower torch step, because the Triton step failed: {error!r}")
        else:
            self._triton_steps[dtype] = triton_step

    def step(self, logits: torch.Tensor, entries: Sequence[Entry]) -> StepNews:
        """Advances requests of one width by a token, without waiting for the device.

        logits: [rows, vocab]. Each request's previous news must have been delivered, and its search must
        not be done. Afterwards `state.tokens` and `state.table` hold what the next forward pass reads.
        """
        searches, slots, rows = zip(*entries, strict=True)
        steps = [len(search.trellis.steps) for search in searches]
        width, (row_count, vocab_size) = searches[0].options.width, logits.shape
        plan = self._plans.get(width)
        if plan is None or plan.slots != slots or plan.rows != rows or 0 in steps:
            plan = self._plan(entries, steps)
        if plan.rows_needed > row_count:
            raise ValueError(f"the beams need {plan.rows_needed} rows of logits, and there are {row_count}")
        endings = self._string_endings(entries, width, vocab_size) if plan.has_stop_strings else None
        batch = StepBatch(width, plan.layout, max(steps), plan.most_candidates, endings)

        self.warm_up(logits.dtype)
        triton_step = self._triton_steps[logits.dtype]
        blocks: Any
        if triton_step is not None and triton_step.takes(logits, batch):
            blocks = triton_step(self.state, logits, batch)
        else:
            blocks = to_host(torch_step(self.state, logits, batch))
        alternatives = {index: _alternatives(logits, entries[index]) for index in plan.with_alternatives}
        return StepNews(blocks, alternatives, settled=False)

    def follow(self, entries: Sequence[Entry], sources: np.ndarray) -> None:
        """Updates the table for a step that another rank took, before its news is delivered.

        sources: [entries, width].
        """
        self._start_new(entries)
        device = self.state.device
        self.state.advance_table(
            to_device([entry.slot for entry in entries], torch.int64, device),
            to_device(sources.tolist(), torch.int64, device),
            max(len(entry.search.trellis.steps) for entry in entries),
        )

    def _plan(self, entries: Sequence[Entry], steps: list[int]) -> _Plan:
        searches, slots, rows = zip(*entries, strict=True)
        options = [search.options for search in searches]
        state, width = self.state, options[0].width
        # The kernels check no index.
        if width > state.max_width or min(slots + rows) < 0 or max(slots) >= state.slots:
            raise ValueError(
                f"width {width} at slots {slots} and rows {rows} doesn't fit a search state of "
                f"{state.slots} slots and width {state.max_width}"
            )
        live_widths = [each.live_width(step) for each, step in zip(options, steps, strict=True)]
        plan = _Plan(
            slots,
            rows,
            layout=to_device([slots, rows, live_widths], torch.int32, state.device),
            rows_needed=max(row + (width if step else 1) for row, step in zip(rows, steps, strict=True)),
            most_candidates=width * max(search.candidates_per_beam for search in searches),
            has_stop_strings=any(search.stop_strings for search in searches),
            with_alternatives=[index for index, each in enumerate(options) if (each.logprobs or 0) > 1],
        )
        if 0 in steps:
            self._start_new(entries)
        elif all(step + 1 >= len(each.width_schedule) for each, step in zip(options, steps, strict=True)):
            self._plans[width] = plan
        return plan

    def _start_new(self, entries: Sequence[Entry]) -> None:
        new = [
            (slot, search.options, search.prompt_len, search.max_new_tokens)
            for search, slot, _ in entries
            if not search.trellis.steps
        ]
        if new:
            self.state.reset(new)
            # A kept plan must not outlive a slot's request.
            taken = {slot for slot, *_ in new}
            self._plans = {width: plan for width, plan in self._plans.items() if taken.isdisjoint(plan.slots)}

    def _string_endings(self, entries: Sequence[Entry], width: int, vocab_size: int) -> StringEndings:
        indices: dict[MaskKey, int] = {}
        mask_of_beam = [
            [indices.setdefault(key, len(indices)) for key in search.stop_strings.mask_keys()]
            if search.stop_strings
            else [-1] * width
            for search, _, _ in entries
        ]
        device = self.state.device
        masks = [ending_mask(self.vocabulary, key, vocab_size, device) for key in indices]
        return StringEndings(torch.stack(masks), to_device(mask_of_beam, torch.int32, device))


def _alternatives(logits: torch.Tensor, entry: Entry) -> tuple[torch.Tensor, torch.Tensor]:
    options = entry.search.options
    rows = logits[entry.row : entry.row + (options.width if entry.search.trellis.steps else 1)].float()
    rows = rows / options.temperature
    log_probs = rows.log_softmax(dim=1) if options.normalize else rows
    best = log_probs.topk(min(options.logprobs or 0, rows.shape[1]), dim=1)
    return to_host(best.indices), to_host(best.values)
