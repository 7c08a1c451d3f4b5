"""Runs beam steps for all of an engine's requests."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ..transfer import to_device, to_host
from ..vocabulary import Vocabulary
from . import news
from .search import Search
from .state import BeamState, StepBatch, StringEndings
from .stop_strings import MaskKey, ending_mask
from .torch_step import torch_step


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

    def settle(self) -> StepNews:
        """Moves the values out of pinned memory into NumPy arrays, which also pickle far faster."""
        if isinstance(self.blocks, torch.Tensor):
            self.blocks = self.blocks.numpy().copy()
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

    def step(self, logits: torch.Tensor, entries: Sequence[Entry]) -> StepNews:
        """Advances requests of one width by a token, without waiting for the device.

        logits: [rows, vocab]. Each request's previous news must have been delivered, and its search must
        not be done. Afterwards `state.tokens` and `state.table` hold what the next forward pass reads.
        """
        self._start_new(entries)
        width = entries[0].search.options.width
        steps = [len(entry.search.trellis.steps) for entry in entries]
        live_widths = [
            entry.search.options.live_width(step) for entry, step in zip(entries, steps, strict=True)
        ]
        layout = [[entry.slot for entry in entries], [entry.row for entry in entries], live_widths]
        batch = StepBatch(
            width,
            to_device(layout, torch.int32, self.state.device),
            most_steps=max(steps),
            most_candidates=width * max(entry.search.candidates_per_beam for entry in entries),
            endings=self._string_endings(entries, width, logits.shape[1]),
        )
        alternatives = {
            index: _alternatives(logits, entry)
            for index, entry in enumerate(entries)
            if (entry.search.options.logprobs or 0) > 1
        }
        return StepNews(to_host(torch_step(self.state, logits, batch)), alternatives)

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

    def _start_new(self, entries: Sequence[Entry]) -> None:
        new = [
            (slot, search.options, search.prompt_len, search.max_new_tokens)
            for search, slot, _ in entries
            if not search.trellis.steps
        ]
        if new:
            self.state.reset(new)

    def _string_endings(self, entries: Sequence[Entry], width: int, vocab_size: int) -> StringEndings | None:
        if not any(entry.search.stop_strings for entry in entries):
            return None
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
