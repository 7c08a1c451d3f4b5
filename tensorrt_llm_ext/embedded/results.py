"""The caller's handle on a request."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Generator
from typing import Any

import torch

from ..beams.search import BeamOutput
from . import sampling
from .engine import Engine
from .jobs import Job
from .outputs import CompletionOutput, as_logprobs, fill


class RequestError(RuntimeError):
    """A request was refused, or has failed. Other requests go on."""


class RequestOutput:
    """Waiting for it, by `result()`, iteration or `await`, is what makes the engine run."""

    def __init__(
        self, engine: Engine, jobs: list[Job], prompt: str | None, tokenizer: Any, streaming: bool
    ) -> None:
        request = jobs[0].request
        self.request_id = request.id
        self.prompt = prompt
        self.prompt_token_ids = request.prompt
        self.sampling_params = request.params
        #: Best first. Beam search gives fewer than `n` where fewer sequences exist.
        self.outputs = [CompletionOutput(index) for index in range(request.params.n)]
        #: [prompt tokens, vocab]
        self.context_logits: torch.Tensor | None = None
        self.finished = False
        self._engine: Engine | None = engine
        self._jobs = jobs
        self._tokenizer = tokenizer
        self._vocab_size = engine.vocab_size
        # Which of `best_of` samples are returned is known only at the end.
        self._streaming = streaming and len(jobs) <= request.params.n
        self._steps_reported = 0
        self._failure: str | None = None
        self._aborted = False

    def result(self, timeout: float | None = None) -> RequestOutput:
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._advance(False):
            if deadline is not None and time.monotonic() > deadline:
                raise TimeoutError(f"Request {self.request_id} did not finish within {timeout} s")
        return self

    async def aresult(self) -> RequestOutput:
        while not await asyncio.to_thread(self._advance, False):
            pass
        return self

    def abort(self) -> None:
        """Frees the request's slot and cache. Its result is then the best that it had."""
        self._aborted = True
        if engine := self._engine:
            engine.finish(self._jobs)

    def aborted(self) -> bool:
        return self._aborted

    def __iter__(self) -> RequestOutput:
        return self

    def __next__(self) -> RequestOutput:
        if self.finished:
            raise StopIteration
        while not self._advance(self._streaming):
            pass
        return self

    def __aiter__(self) -> RequestOutput:
        return self

    async def __anext__(self) -> RequestOutput:
        if self.finished:
            raise StopAsyncIteration
        while not await asyncio.to_thread(self._advance, self._streaming):
            pass
        return self

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        return self.aresult().__await__()

    def __repr__(self) -> str:
        names = ("request_id", "prompt", "prompt_token_ids", "outputs", "finished")
        return f"RequestOutput({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def _advance(self, streaming: bool) -> bool:
        """Reports what is new and returns True, or takes one step and returns False."""
        if engine := self._engine:
            with engine.lock:
                steps = sum(job.steps for job in self._jobs)
                if self.finished:
                    pass  # by another thread, while this one waited for the lock
                elif all(job.finished for job in self._jobs) or any(job.failure for job in self._jobs):
                    engine.finish(self._jobs)
                    self._report_end(engine)
                elif streaming and steps > self._steps_reported:
                    self._steps_reported = steps
                    self._report()
                else:
                    engine.step()
                    return False
        if self._failure:
            raise RequestError(f"Request {self.request_id} failed: {self._failure}")
        return True

    def _report(self) -> list[tuple[Job, BeamOutput]]:
        found = [
            (job, one) for job in self._jobs for one in (job.outputs() if job.finished else job.settled())
        ]
        if len(found) > len(self.outputs):
            found.sort(key=lambda pair: -pair[1].cumulative_logprob)
        if self._streaming:  # it has begun every output, and so must end each
            found += found[-1:] * (len(self.outputs) - len(found))
        for output, (job, one) in zip(self.outputs, found, strict=False):
            fill(output, one, job, self._tokenizer, self._vocab_size)
        return found

    def _report_end(self, engine: Engine) -> None:
        self._failure = next((job.failure for job in self._jobs if job.failure), None)
        if self._failure:
            engine.counts["failed_requests"] += 1
        else:
            if found := self._report():
                del self.outputs[len(found) :]
            for output in self.outputs:
                output.finish_reason = output.finish_reason or "cancelled"  # aborted before its first token
            if pieces := self._jobs[0].context_logits:
                self._report_prompt(torch.cat(pieces))
        # A result that is kept must not keep the model and its cache.
        self.finished, self._engine, self._jobs = True, None, []

    def _report_prompt(self, logits: torch.Tensor) -> None:
        params = self.sampling_params
        if params.return_context_logits:
            self.context_logits = logits
        if params.prompt_logprobs:
            positions = [sampling.position(row, None, params.prompt_logprobs) for row in logits]
            for output in self.outputs:
                output.prompt_logprobs = as_logprobs(positions)

    @property
    def _progress(self) -> float:
        """From 0 to 1, were it to run to `max_tokens`."""
        shares = [1 if job.finished else job.steps / job.request.max_new_tokens for job in self._jobs]
        return min(shares, default=1)
