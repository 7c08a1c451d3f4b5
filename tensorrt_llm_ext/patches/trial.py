"""What a patch's case for `verify` is written in. Requests and answers cross to the engine's process."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch

WIDTH, BATCH, LENGTH = 8, 4, 384
NARROW = {"max_batch_size": BATCH, "max_seq_len": LENGTH, "max_num_tokens": LENGTH, "max_beam_width": 1}
WIDE = NARROW | {"max_beam_width": WIDTH}
#: Not all beams fit in one pass, and prompts go in chunks.
TIGHT = WIDE | {"max_batch_size": 6, "max_num_tokens": 32, "enable_chunked_prefill": True}
#: In the refusals of what a model's architecture, or the server before 1.3, rules out.
_RULED_OUT = ("can't be served with", "are not supported with", "Multiple response is not supported")


@dataclass(frozen=True)
class Case:
    #: Raises `Failed` or `Skipped`, or returns what it showed.
    run: Callable[[Trial], str]
    #: Arguments of `LLM(...)`, or None for no engine.
    engine: Mapping[str, object] | None
    #: Other patches that the case itself relies on.
    needs: tuple[str, ...]
    #: "tp" or "pp", if the fault shows only on several ranks of that kind.
    parallel: str | None


class Failed(Exception):
    """The case found a fault."""


class Skipped(Exception):
    """The case can't apply to this setup, or could not have shown its fault."""


def problem(error: str) -> Failed | Skipped:
    """What it means for a case that a sound request got this error."""
    return (Skipped if any(words in error for words in _RULED_OUT) else Failed)(error)


@dataclass
class Ask:
    """A request."""

    prompt: list[int]
    width: int = 1
    max_tokens: int = 8
    #: None generates `max_tokens` tokens.
    end_id: int | None = None
    length_penalty: float = 0.0
    repetition_penalty: float | None = None
    bad_token_ids: list[int] | None = None
    stop: str | None = None
    processor: Callable[..., None] | None = None
    regex: str | None = None
    #: [rows, hidden], which follow the prompt's tokens.
    rows: torch.Tensor | None = None


@dataclass
class Output:
    token_ids: list[int]
    #: The sum of the tokens' log-probabilities. Only beams have it.
    score: float | None = None
    text: str = ""
    finish_reason: str | None = None


@dataclass
class Answer:
    outputs: list[Output] = field(default_factory=list)
    error: str | None = None

    def sound_outputs(self) -> list[Output]:
        if self.error is not None:
            raise problem(self.error)
        return self.outputs


class Trial(Protocol):
    """The engine, under the case's deadline, and `transformers`."""

    pipeline_stages: int
    #: Whether block reuse and chunked prefill are on.
    prefills_in_parts: bool

    def prompt(self, seed: int, length: int = ...) -> list[int]: ...
    def expected_tokens(self, request: Ask) -> list[int]:
        """Those of the best output of `transformers`."""

    def embed(self, token_ids: list[int]) -> torch.Tensor: ...
    def serve(self, requests: list[Ask], beside: Ask | None = None, fails_with: str = "") -> None:
        """Holds the answers to `transformers`. `beside` is sent first, and must fail with those words."""

    def generate(self, requests: list[Ask], abort_last: bool = False) -> list[Answer]: ...
    def complete(self, bodies: list[dict[str, object]]) -> list[tuple[int, str]]:
        """The status and body that the OpenAI server gives each completion request."""

    def get(self, path: str) -> tuple[int, str]:
        """The same for one of its pages."""

    def all_reduce(self, shapes: list[tuple[int, ...]]) -> list[list[bool]]:
        """For each tensor-parallel rank and shape, whether the sum is right under the custom kernel."""

    def check_itself(self) -> str | None:
        """What the start-up check finds wrong with the engine."""

    def count(self, event: str) -> int: ...
    def overlaps(self) -> bool: ...
    def has_workers(self) -> bool: ...
