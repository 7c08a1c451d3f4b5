"""The search state on the device, indexed by slot, and one step's description."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..transfer import to_device
from .options import SearchOptions

# Columns of `BeamState.integers`.
INTEGERS = 7
STEP, PROMPT_LEN, MAX_NEW_TOKENS, EARLY_STOPPING, CANDIDATES_PER_BEAM, NORMALIZE, WIDTH = range(INTEGERS)
# Columns of `BeamState.floats`.
FLOATS = 3
LENGTH_PENALTY, DIVERSITY_RATE, INVERSE_TEMPERATURE = range(FLOATS)


@dataclass
class StringEndings:
    """The tokens that would complete a stop string, per beam."""

    masks: torch.Tensor  # bool [masks, vocab]
    mask_of_beam: torch.Tensor  # int32 [batch, width]; -1 for none


@dataclass
class StepBatch:
    """Requests that take a step together. A narrower one is padded with dead beams, which have no rows."""

    #: Of the widest request.
    width: int
    #: int32 [3, batch]: each request's slot, its first row in the logits, and its live width after this
    #: step. A request has one row on its first step and a row per beam later.
    layout: torch.Tensor
    #: Bounds over the batch, known on the host: steps already taken, and candidates to select.
    most_steps: int
    most_candidates: int
    endings: StringEndings | None = None
    #: Whether `endings` holds the requests' ending tokens too, since they are too many to list.
    has_many_endings: bool = False


class BeamState:
    def __init__(self, slots: int, max_width: int, max_len: int, device: torch.device) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self.device = device
        self.slots, self.max_width, self.max_len = slots, max_width, max_len
        #: [slots, max_width]: each beam's newest token.
        self.tokens = zeros(slots, max_width)
        #: [slots, max_width]: the sum of each beam's log-probabilities; -inf when it is dead.
        self.scores = zeros(slots, max_width, dtype=torch.float32)
        #: [slots, max_width]: the finished hypotheses' length-penalised scores, best first; -inf for none.
        self.pool = zeros(slots, max_width, dtype=torch.float32)
        #: [slots, max_width, max_len]: the beam whose cache holds each position; 0 within the prompt.
        self.table = zeros(slots, max_width, max_len)
        self.integers = zeros(slots, INTEGERS)
        self.floats = zeros(slots, FLOATS, dtype=torch.float32)
        #: [slots, capacity], padded with -1. It grows for a request with more stop tokens.
        self.ending_ids = zeros(slots, 4) - 1

    def reset(self, requests: list[tuple[int, SearchOptions, int, int]]) -> None:
        """Starts searches, each given as (slot, options, prompt length, most new tokens)."""
        capacity = self.ending_ids.shape[1]
        if (needed := max(len(options.listed_ending_ids) for _, options, _, _ in requests)) > capacity:
            self.ending_ids = torch.nn.functional.pad(self.ending_ids, (0, needed - capacity), value=-1)
            capacity = needed
        integers, floats = [], []
        for slot, options, prompt_len, max_new_tokens in requests:
            settings = [options.early_stopping, options.candidates_per_beam, options.normalize, options.width]
            ending_ids = [*options.listed_ending_ids, *[-1] * (capacity - len(options.listed_ending_ids))]
            integers.append([slot, 0, prompt_len, max_new_tokens, *map(int, settings), *ending_ids])
            floats.append([options.length_penalty, options.diversity_rate, 1 / options.temperature])
        packed = to_device(integers, torch.int32, self.device)  # [requests, 1 + INTEGERS + capacity]
        slots = packed[:, 0].long()
        self.integers[slots] = packed[:, 1 : 1 + INTEGERS]
        self.ending_ids[slots] = packed[:, 1 + INTEGERS :]
        self.floats[slots] = to_device(floats, torch.float32, self.device)
        self.table.index_fill_(0, slots, 0)
        self.pool.index_fill_(0, slots, -torch.inf)
        self.scores.index_fill_(0, slots, -torch.inf)
        self.scores[:, 0].index_fill_(0, slots, 0)

    def advance_table(self, slots: torch.Tensor, sources: torch.Tensor, most_steps: int) -> None:
        """Gives each beam its source's generated positions and its own newest one, and counts the step.

        slots: int64 [batch]; sources: int64 [batch, width].
        """
        steps, prompt_lens = self.integers[slots, STEP], self.integers[slots, PROMPT_LEN]
        steps = steps[:, None, None]  # [batch, 1, 1]
        # Shorter requests repeat their newest position, and write the same value there each time.
        offsets = torch.arange(most_steps + 1, device=self.device).minimum(steps)  # [batch, 1, positions]
        positions = prompt_lens[:, None, None] + offsets
        beams = torch.arange(sources.shape[1], device=self.device)[None, :, None]
        inherited = self.table[slots[:, None, None], sources[:, :, None], positions]
        self.table[slots[:, None, None], beams, positions] = inherited.where(offsets < steps, beams.int())
        self.integers[slots, STEP] = steps.flatten() + 1
