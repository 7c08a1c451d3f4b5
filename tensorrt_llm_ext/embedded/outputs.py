"""One output of a request, with its text, as TensorRT-LLM reports it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from ..beams.growing_text import GrowingText
from ..beams.news import Ending
from ..beams.search import BeamOutput, Position
from ..beams.stop_strings import cut_at_stop
from .jobs import Job
from .params import is_scored, stop_strings

_FINISH_REASONS = {
    Ending.TOKEN: "stop",
    Ending.STRING: "stop",
    Ending.LENGTH: "length",
    Ending.NONE: "cancelled",
}


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str = ""
    #: With the end token, but without a stop token or the tokens that spell exactly a stop string.
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    #: One entry for each generated token, those cut from `token_ids` included.
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    #: Per prompt position, the likeliest tokens to follow it.
    prompt_logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    #: [generated tokens, vocab]
    generation_logits: torch.Tensor | None = None
    #: The lengths of text, token_ids and logprobs at the stream's previous item.
    _seen: tuple[int, int, int] = field(default=(0, 0, 0), repr=False, compare=False)
    _growing: GrowingText = field(default_factory=GrowingText, repr=False, compare=False)

    @property
    def length(self) -> int:
        return len(self.token_ids)

    @property
    def text_diff(self) -> str:
        return self.text[self._seen[0] :]

    @property
    def token_ids_diff(self) -> list[int]:
        return self.token_ids[self._seen[1] :]

    @property
    def logprobs_diff(self) -> list[dict[int, Logprob]]:
        return self.logprobs[self._seen[2] :]


def as_logprobs(positions: list[Position]) -> list[dict[int, Logprob]]:
    return [{token: Logprob(*entry) for token, entry in position.items()} for position in positions]


def fill(output: CompletionOutput, found: BeamOutput, job: Job, tokenizer: Any, vocab_size: int) -> None:
    """Brings `output` up to date with what `job` has found."""
    params = job.request.params
    output._seen = (len(output.text), len(output.token_ids), len(output.logprobs))
    output.token_ids = list(found.token_ids)
    output.cumulative_logprob = found.cumulative_logprob if is_scored(params) else None
    output.logprobs = output.logprobs + as_logprobs((found.logprobs or [])[len(output.logprobs) :])
    if job.finished:
        output.finish_reason = _FINISH_REASONS[found.ending]
        _cut_tokens(output, found.ending, job, tokenizer)
        if job.step_logits and found.sources:
            rows = [logits[source] for logits, source in zip(job.step_logits, found.sources, strict=False)]
            output.generation_logits = torch.stack(rows)
    prompt = [] if params.exclude_input_from_output else job.request.prompt
    if tokenizer is not None and params.detokenize:
        if job.finished:
            words = [token for token in prompt if token < vocab_size]  # an embedded position has no text
            output.text = _decode(words + output.token_ids, job, tokenizer)
            kept = words + output.token_ids[: max(0, params.min_tokens or 0)]
            _cut_text(output, job, len(_decode(kept, job, tokenizer)))
        else:  # a stream, which has no prompt
            output.text = output._growing.of(output.token_ids, lambda ids: _decode(ids, job, tokenizer))
    output.token_ids = prompt + output.token_ids


def _decode(tokens: list[int], job: Job, tokenizer: Any) -> str:
    params = job.request.params
    return tokenizer.decode(
        tokens,
        skip_special_tokens=params.skip_special_tokens,
        spaces_between_special_tokens=params.spaces_between_special_tokens,
    )


def _cut_tokens(output: CompletionOutput, ending: Ending, job: Job, tokenizer: Any) -> None:
    params = job.request.params
    stops: dict[Any, list[int]] = {}
    if ending == Ending.TOKEN and output.token_ids[-1] != params.end_id:
        stops = {output.token_ids[-1]: output.token_ids[-1:]}
    elif ending == Ending.STRING:
        whole = tokenizer.decode(output.token_ids, clean_up_tokenization_spaces=False)
        present = (text for text in stop_strings(params) if text in whole)
        stops = {text: tokenizer.encode(text, add_special_tokens=False) for text in present}
    for reason, tokens in stops.items():
        if tokens and output.token_ids[-len(tokens) :] == tokens:
            output.stop_reason = reason
            if not params.include_stop_str_in_output:
                del output.token_ids[-len(tokens) :]
            return


def _cut_text(output: CompletionOutput, job: Job, start: int) -> None:
    params = job.request.params
    output.text, string = cut_at_stop(
        output.text, stop_strings(params), start, params.include_stop_str_in_output
    )
    if string is not None:
        output.finish_reason, output.stop_reason = "stop", string
