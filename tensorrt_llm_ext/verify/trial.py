"""What a case works with: the engine, under the case's deadline, and `transformers`."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from . import in_engine
from .engine import EngineProcess, Setup
from .judge import Agreement, Failed, Skipped, judge, problem
from .reference import Reference
from .request import Request


class Trial:
    def __init__(self, setup: Setup, reference: Reference, process: EngineProcess) -> None:
        self.setup, self.reference, self.prompt = setup, reference, reference.prompt
        self.agreements: list[Agreement] = []
        self._process = process
        self._seconds_left = setup.deadline  # time spent in transformers doesn't count

    def call(self, function: Callable[..., Any], *args: Any, starts_ranks: bool = False) -> Any:
        """Runs a function of `in_engine`."""
        self._seconds_left += self.setup.start_deadline if starts_ranks else 0
        began = time.monotonic()
        value = self._process.call(self._seconds_left, function, *args)
        self._seconds_left -= time.monotonic() - began
        return value

    def count(self, event: str) -> int:
        return self.call(in_engine.counts)[0][event]

    def serve(self, requests: list[Request], beside: Request | None = None, fails_with: str = "") -> None:
        """Holds the answers to `transformers`. `beside` is sent first, and must fail with those words."""
        answers = self.call(in_engine.generate, [beside, *requests] if beside else requests)
        if beside and fails_with not in (error := answers.pop(0).error or ""):
            if isinstance(reason := problem(error), Skipped):
                raise reason
            raise Failed(f"a bad request got {error or 'no error'}, rather than {fails_with!r}")
        for request, answer in zip(requests, answers, strict=True):
            self.agreements.append(judge(self.reference, request, answer))
