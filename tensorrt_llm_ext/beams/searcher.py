"""Runs beam steps for all of an engine's requests."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from ..telemetry import warn_once
from ..transfer import to_device, to_host, upload
from ..vocabulary import Vocabulary
from . import news
from .search import Search
from .state import BeamState, StepBatch, StringEndings
from .stop_strings import EndingMasks, MaskKey
from .torch_step import torch_step

if TYPE_CHECKING:
    from ..kernels.beam_step import TritonStep


class Entry(NamedTuple):
    """A request's place in one step."""

    search: Search
    slot: int
    #: Its first row in the logits. It has one row on its first step, and a row per beam later.
    row: int


@dataclass
class StepNews:
    """What a step found. Readable once the stream that ran the step has been waited for."""

    #: On the host, for each group of similar widths: int32 [requests, FIELDS, the group's width].
    groups: list[Any]
    #: For each entry of the step: its group, its index in that, and its own width.
    places: list[tuple[int, int, int]]
    #: By entry, for requests with `logprobs` above 1: tokens and log-probabilities.
    alternatives: dict[int, tuple[Any, Any]]
    #: False while the values lie where the device writes them.
    settled: bool = True

    def settle(self) -> StepNews:
        """Moves the values out of pinned memory into NumPy arrays, which also pickle far faster."""
        if not self.settled:
            self.settled = True
            self.groups = [np.asarray(blocks).copy() for blocks in self.groups]
            self.alternatives = {
                index: (tokens.numpy().copy(), log_probs.numpy().copy())
                for index, (tokens, log_probs) in self.alternatives.items()
            }
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return StepNews, (self.settle().groups, self.places, self.alternatives)

    def deliver(self, searches: Sequence[Search | None]) -> None:
        """Records the news with each entry's search. None skips an entry."""
        groups = self.settle().groups
        for entry, (search, (group, index, width)) in enumerate(zip(searches, self.places, strict=True)):
            if search is not None:
                block = groups[group][index, :, :width]
                search.record(block, block.item(news.PROGRESS, 0), self.alternatives.get(entry))

    def tokens(self) -> list[list[int]]:
        """Each entry's newest token per beam."""
        return self._per_beam(news.TOKEN)

    def sources(self) -> list[list[int]]:
        """For each entry, the beam that each of its beams extends."""
        return self._per_beam(news.SOURCE)

    def _per_beam(self, field: int) -> list[list[int]]:
        values = [blocks[:, field].tolist() for blocks in self.settle().groups]
        return [values[group][index][:width] for group, index, width in self.places]


class _Group(NamedTuple):
    """Entries of similar widths, which share one set of launches."""

    members: list[int]
    width: int
    layout: torch.Tensor
    most_candidates: int
    needs_masks: bool
    has_many_endings: bool


class _Plan(NamedTuple):
    """What follows from a step's entries. It holds for as long as the same requests keep their places."""

    slots: tuple[int, ...]
    rows: tuple[int, ...]
    rows_needed: int
    groups: list[_Group]
    places: list[tuple[int, int, int]]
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
        self._masks = EndingMasks(device)
        self._plans: dict[int, _Plan] = {}  # by the first entry's width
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
        """Advances requests of any widths by a token, without waiting for the device.

        logits: [rows, vocab]. Each request's previous news must have been delivered, and its search must
        not be done. Afterwards `state.tokens` and `state.table` hold what the next forward pass reads.
        """
        searches, slots, rows = zip(*entries, strict=True)
        steps = [len(search.trellis.steps) for search in searches]
        row_count, vocab_size = logits.shape
        plan = self._plans.get(searches[0].options.width)
        if plan is None or plan.slots != slots or plan.rows != rows or 0 in steps:
            plan = self._plan(entries, steps)
        if plan.rows_needed > row_count:
            raise ValueError(f"the beams need {plan.rows_needed} rows of logits, and there are {row_count}")

        self.warm_up(logits.dtype)
        triton_step = self._triton_steps[logits.dtype]
        found: list[Any] = []
        for group in plan.groups:
            batch = StepBatch(group.width, group.layout, max(steps), group.most_candidates)
            if group.needs_masks:
                members = [searches[index] for index in group.members]
                batch.endings = self._string_endings(members, group.width, vocab_size)
                batch.has_many_endings = group.has_many_endings
            if triton_step is not None and not group.has_many_endings and triton_step.takes(logits, batch):
                found.append(triton_step(self.state, logits, batch))
            else:
                found.append(to_host(torch_step(self.state, logits, batch)))
        alternatives = {index: _alternatives(logits, entries[index]) for index in plan.with_alternatives}
        return StepNews(found, plan.places, alternatives, settled=False)

    def follow(self, entries: Sequence[Entry], sources: Sequence[Sequence[int]]) -> None:
        """Updates the table for a step that another rank took, before its news is delivered.

        sources: for each entry, what `StepNews.sources` gives.
        """
        self._start_new(entries)
        device = self.state.device
        widths = [len(each) for each in sources]
        for members in _similar_widths(widths):
            width = max(widths[index] for index in members)
            self.state.advance_table(
                to_device([entries[index].slot for index in members], torch.int64, device),
                to_device([_padded(sources[index], width, 0) for index in members], torch.int64, device),
                max(len(entries[index].search.trellis.steps) for index in members),
            )

    def _plan(self, entries: Sequence[Entry], steps: list[int]) -> _Plan:
        searches, slots, rows = zip(*entries, strict=True)
        options = [search.options for search in searches]
        state, widths = self.state, [each.width for each in options]
        # The kernels check no index.
        if max(widths) > state.max_width or min(slots + rows) < 0 or max(slots) >= state.slots:
            raise ValueError(
                f"width {max(widths)} at slots {slots} and rows {rows} doesn't fit a search state of "
                f"{state.slots} slots and width {state.max_width}"
            )
        live_widths = [each.live_width(step) for each, step in zip(options, steps, strict=True)]
        groups: list[_Group] = []
        places = [(0, 0, 0)] * len(entries)
        many_endings = [bool(search.masked_endings) for search in searches]
        for members in _similar_widths(widths, apart=many_endings):
            for place, index in enumerate(members):
                places[index] = (len(groups), place, widths[index])
            layout = [[column[index] for index in members] for column in (slots, rows, live_widths)]
            group = _Group(
                members,
                width=max(widths[index] for index in members),
                layout=upload(np.array(layout, dtype=np.int32), state.device),
                most_candidates=max(widths[index] * searches[index].candidates_per_beam for index in members),
                needs_masks=any(searches[index].needs_masks for index in members),
                has_many_endings=many_endings[members[0]],
            )
            groups.append(group)
        ends = (row + (width if step else 1) for row, width, step in zip(rows, widths, steps, strict=True))
        with_alternatives = [index for index, each in enumerate(options) if (each.logprobs or 0) > 1]
        plan = _Plan(slots, rows, max(ends), groups, places, with_alternatives)
        if 0 in steps:
            self._start_new(entries)
        elif all(step + 1 >= len(each.width_schedule) for each, step in zip(options, steps, strict=True)):
            self._plans[widths[0]] = plan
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

    def _string_endings(self, searches: Sequence[Search], width: int, vocab_size: int) -> StringEndings:
        indices: dict[MaskKey, int] = {}
        keys = (search.mask_keys() if search.needs_masks else [] for search in searches)
        mask_of_beam = [
            _padded([indices.setdefault(key, len(indices)) for key in each], width, -1) for each in keys
        ]
        device = self.state.device
        masks = [self._masks.get(self.vocabulary, key, vocab_size) for key in indices]
        return StringEndings(torch.stack(masks), to_device(mask_of_beam, torch.int32, device))


def _similar_widths(widths: Sequence[int], apart: Sequence[bool] = ()) -> Iterable[list[int]]:
    """Indices, in groups of widths up to 8, 32, 128 and so on, so that padding at most quadruples one.

    Those that `apart` flags share no group with the others.
    """
    groups: dict[tuple[int, bool], list[int]] = {}
    for index, width in enumerate(widths):
        size = ((width - 1) | 7).bit_length() // 2
        groups.setdefault((size, bool(apart) and apart[index]), []).append(index)
    return groups.values()


def _padded(values: Sequence[int], width: int, filler: int) -> list[int]:
    return [*values, *[filler] * (width - len(values))]


def _alternatives(logits: torch.Tensor, entry: Entry) -> tuple[torch.Tensor, torch.Tensor]:
    options = entry.search.options
    rows = logits[entry.row : entry.row + (options.width if entry.search.trellis.steps else 1)].float()
    rows = rows / options.temperature
    log_probs = rows.log_softmax(dim=1) if options.normalize else rows
    best = log_probs.topk(min(options.logprobs or 0, rows.shape[1]), dim=1)
    return to_host(best.indices), to_host(best.values)
