"""Requests and answers as plain data, which read the same on every host and cross process borders."""

import sys
from dataclasses import dataclass, field
from typing import Any

#: By client id, the prompt tokens that came from the cache. Filled only where results don't say.
REUSED = {}


class Request:
    """A prompt and `SamplingParams` fields. `width=W` stands for beam search with W beams, all returned."""

    def __init__(self, prompt, width=1, **fields):
        self.prompt = prompt
        self.fields = (
            {"use_beam_search": True, "n": width, "best_of": width, **fields} if width > 1 else fields
        )

    def __repr__(self):
        return f"Request({self.prompt!r}, {self.fields})"


@dataclass
class Output:
    token_ids: list[int]
    text: str = ""
    cumulative_logprob: float | None = None
    #: Per position, {token: log-probability}.
    logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    generation_logits: Any = None
    prompt_logprobs: list[dict[int, float]] = field(default_factory=list)


@dataclass
class Answer:
    outputs: list[Output] = field(default_factory=list)
    #: The message, if the request was refused at submit or failed later.
    error: str | None = None
    context_logits: Any = None
    cached_tokens: int = 0

    @property
    def tokens(self):
        """Each output's token ids."""
        assert self.error is None, self.error
        return [output.token_ids for output in self.outputs]


def sampling_params(llm, **fields):
    """The `SamplingParams` of `llm`'s host. `guided_decoding` may be a dict."""
    embedded = type(llm).__module__.startswith("tensorrt_llm_ext")
    api = sys.modules["tensorrt_llm_ext.embedded" if embedded else "tensorrt_llm.sampling_params"]
    if isinstance(fields.get("guided_decoding"), dict):
        fields["guided_decoding"] = api.GuidedDecodingParams(**fields["guided_decoding"])
    return api.SamplingParams(**fields)


def generate(llm, requests):
    """Submits all the requests at once, and waits for each."""
    futures = []
    for request in requests:
        try:
            futures.append(llm.generate_async(request.prompt, sampling_params(llm, **request.fields)))
        except Exception as error:
            futures.append(error)
    return [answer_of(future) for future in futures]


def answer_of(future):
    """Waits for a result of `generate_async`."""
    try:
        if isinstance(future, Exception):
            raise future
        future.result()
    except Exception as error:
        return Answer(error=f"{type(error).__name__}: {error}")
    outputs = [
        Output(
            list(output.token_ids),
            output.text,
            output.cumulative_logprob,
            plain_logprobs(output.logprobs),
            output.finish_reason,
            output.stop_reason,
            _on_host(output.generation_logits),
            plain_logprobs(output.prompt_logprobs),
        )
        for output in future.outputs
    ]
    cached = REUSED.get(future.id, 0) if REUSED else getattr(future, "cached_tokens", 0)
    return Answer(outputs, None, _on_host(future.context_logits), cached)


def plain_logprobs(positions):
    return [{token: entry.logprob for token, entry in entries.items()} for entries in positions or []]


def _on_host(tensor):
    return None if tensor is None else tensor.detach().cpu().clone()
