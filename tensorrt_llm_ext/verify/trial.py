"""What a case works with: the engine, under the case's deadline, and `transformers`."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from ..patches.trial import Answer, Ask, Failed, Skipped, problem
from . import in_engine
from .engine import EngineProcess, Setup
from .judge import Agreement, judge
from .reference import Reference

Value = TypeVar("Value")


class LiveTrial:
    def __init__(self, setup: Setup, reference: Reference, process: EngineProcess) -> None:
        self._setup, self._reference, self.pipeline_stages = setup, reference, setup.pp
        self.prompt, self.embed = reference.prompt, reference.embed
        self.prefills_in_parts = reference.prefills_in_parts
        self.agreements: list[Agreement] = []
        self._process = process
        self._seconds_left = setup.deadline  # time spent in transformers doesn't count

    def expected_tokens(self, request: Ask) -> list[int]:
        return self._reference.expected(request).outputs[0].token_ids

    def generate(self, requests: list[Ask], abort_last: bool = False) -> list[Answer]:
        return self._call(in_engine.generate, requests, abort_last)

    def complete(self, bodies: list[dict[str, object]]) -> list[tuple[int, str]]:
        return self._call(in_engine.complete, bodies)

    def get(self, path: str) -> tuple[int, str]:
        return self._call(in_engine.get, path)

    def all_reduce(self, shapes: list[tuple[int, ...]]) -> list[list[bool]]:
        self._seconds_left += self._setup.start_deadline  # it starts ranks of its own
        return self._call(in_engine.all_reduce, self._setup.tp, shapes)

    def check_itself(self) -> str | None:
        return self._call(in_engine.check_itself)

    def count(self, event: str) -> int:
        return self._call(in_engine.counts)[event]

    def overlaps(self) -> bool:
        return self._call(in_engine.overlaps)

    def has_workers(self) -> bool:
        return self._call(in_engine.has_workers)

    def serve(self, requests: list[Ask], beside: Ask | None = None, fails_with: str = "") -> None:
        answers = self.generate([beside, *requests] if beside else requests)
        if beside and fails_with not in (error := answers.pop(0).error or ""):
            if isinstance(reason := problem(error), Skipped):
                raise reason
            raise Failed(f"a bad request got {error or 'no error'}, rather than {fails_with!r}")
        for request, answer in zip(requests, answers, strict=True):
            self.agreements.append(judge(self._reference, request, answer))

    def _call(self, function: Callable[..., Value], *args: object) -> Value:
        began = time.monotonic()
        value = self._process.call(self._seconds_left, function, *args)
        self._seconds_left -= time.monotonic() - began
        return value
