"""Runs the cases in turn. One that leaves the engine in doubt has a new engine follow it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ..overlay.plan import all_patches
from ..patches.record import State
from ..patches.trial import Case, Failed, Skipped
from . import in_engine
from .engine import EngineError, EngineProcess, Setup
from .judge import Agreement
from .reference import Reference
from .trial import LiveTrial

#: Small enough that upstream would cut every request to 256 tokens, and that one of the widest can't fit.
_SMALL_CACHE = 2048


def cases() -> dict[str, Case]:
    """By patch, in the order in which they run, which keeps those of one engine together."""
    found = {patch.name: patch.case for patch in all_patches() if patch.case}
    engines = [case.engine for case in found.values()]
    return dict(
        sorted(found.items(), key=lambda item: (-engines.count(item[1].engine), repr(item[1].engine)))
    )


@dataclass
class Result:
    patch: str
    outcome: Literal["passed", "FAILED", "skipped"]
    detail: str
    #: One for each answer that was held to `transformers`.
    agreements: list[Agreement] = field(default_factory=list)
    seconds: float = 0.0
    #: After a failure, the end of the engine's output.
    log: str = ""


class Session:
    def __init__(self, setup: Setup, reference: Reference) -> None:
        self.setup, self.reference = setup, reference
        self._process = EngineProcess()
        self._engine: Mapping[str, object] | None = None
        self._failed_starts: dict[str, str] = {}
        try:
            self.states, self.host = self._process.call(setup.start_deadline, in_engine.describe)
        except EngineError as error:
            raise OSError(f"tensorrt_llm can't be loaded: {error}") from error
        except BaseException:
            self.close()
            raise

    def results(self) -> Iterator[Result]:
        for name, case in cases().items():
            began = time.monotonic()
            result = self._without_running(name, case) or self._run(name, case)
            result.seconds = round(time.monotonic() - began, 1)
            yield result
        if self._process.alive:
            with contextlib.suppress(EngineError):  # a kill would leave MPI's files behind
                self._process.call(self.setup.deadline, in_engine.start, self.setup.model, None)

    def close(self) -> None:
        self._process.close()

    def _without_running(self, name: str, case: Case) -> Result | None:
        finding = self.states[name]
        if finding.state not in (State.APPLIED, State.ALREADY_UPSTREAM):
            detail = f"{finding.state.value}: {finding.reason}"
            return Result(name, "FAILED" if finding.state is State.UNSUPPORTED else "skipped", detail)
        for other in case.needs:
            if not (state := self.states[other].state).fault_is_gone:
                return Result(name, "skipped", f"its case needs {other}, which is {state.value}")
        if case.parallel and getattr(self.setup, case.parallel) == 1:
            return Result(name, "skipped", f"needs --{case.parallel} 2 or more")
        if reason := self._failed_starts.get(repr(case.engine)):
            return Result(name, "FAILED", reason)
        return None

    def _run(self, name: str, case: Case) -> Result:
        try:
            self._start(case.engine)
        except EngineError as error:
            reason = self._failed_starts[repr(case.engine)] = f"the engine did not start: {error}"
            return Result(name, "FAILED", reason, log=error.log)
        trial = LiveTrial(self.setup, self.reference, self._process)
        try:
            return Result(name, "passed", case.run(trial), trial.agreements)
        except Skipped as reason:
            return Result(name, "skipped", str(reason))
        except Failed as fault:
            return Result(name, "FAILED", str(fault), log=self._process.log())
        except EngineError as error:
            return Result(name, "FAILED", str(error), log=error.log)

    def _start(self, engine: Mapping[str, object] | None) -> None:
        if not self._process.alive:
            self._process.close()
            self._process, self._engine = EngineProcess(), None
        if engine == self._engine:
            return
        setup = self.setup
        cache = _SMALL_CACHE if self.states["startup"].state.fault_is_gone else 8 * _SMALL_CACHE
        ranks = {"tensor_parallel_size": setup.tp, "pipeline_parallel_size": setup.pp}
        cache_config = {"max_tokens": cache, "enable_block_reuse": self.reference.prefills_in_parts}
        arguments = {**engine, **ranks, "kv_cache_config": cache_config} if engine else None
        if arguments and not self.reference.prefills_in_parts:
            arguments["enable_chunked_prefill"] = False
        if arguments and arguments.get("num_postprocess_workers"):
            arguments["postprocess_tokenizer_dir"] = setup.model  # or each asks the Hub for a model "None"
        self._process.call(setup.start_deadline, in_engine.start, setup.model, arguments)
        self._engine = engine
