"""Compiles a constraint in another process, where a crash or a limit costs only its own request."""

from __future__ import annotations

import dataclasses
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Sequence

from .. import settings
from . import trial_process
from .libraries import Lexicon, Program, Source
from .unused import torch, transformers

#: What a second library gets when the first has used the time up.
_LAST_CHANCE_S = 0.5
MAX_MEMORY = 2 << 30
#: Every request carries its program to every rank.
MAX_PROGRAM_BYTES = 16 << 20
_MOST_PROCESSES = 4
#: Idle threads and their heaps would count against the memory.
_LEAN = {"MALLOC_ARENA_MAX": "4", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


class Trials:
    """One tokenizer's processes. They start when needed, and serve until a constraint ends them."""

    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon = lexicon
        self._idle: list[_Process] = []
        self._turns = threading.Semaphore(_MOST_PROCESSES)

    def first_that_compiles(self, sources: Sequence[Source]) -> tuple[Source, Program]:
        """They share one limit on time. Raises `ValueError` with the first one's reason if none does."""
        seconds, reasons = settings.read().compile_seconds, []
        with self._turns:
            deadline = time.monotonic() + seconds
            for index, source in enumerate(sources):
                left = max(deadline - time.monotonic(), _LAST_CHANCE_S) if index else seconds
                outcome = self._try(source, left, seconds)
                if isinstance(outcome, Program):
                    return source, outcome
                reasons.append(outcome)
                if "Unsatisfiable schema" in outcome:  # the next library could only overlook that
                    break
        raise ValueError(reasons[0])

    def _try(self, source: Source, left: float, seconds: float) -> Program | str:
        try:
            process = self._idle.pop()
        except IndexError:
            process = None
        if process is None or process.popen.poll() is not None:  # as it also seems to a fork of this process
            process = _Process(self._lexicon)
        try:
            process.connection.send((tuple(source), left))
            outcome = process.connection.recv()
        except (EOFError, ConnectionError):
            status = process.popen.wait()
            causes: dict[int, str] = {
                signal.SIGALRM: f"takes over {seconds:g} s, the limit ({settings.COMPILE_SECONDS})",
                signal.SIGABRT: f"needs over {MAX_MEMORY / 2**30:g} GiB of memory, the limit",
                signal.SIGSEGV: "crashes, most likely at the limit of its stack: it is too large or too deep",
            }
            return f"{source.library} {causes.get(-status, f'ended with status {status}')}"
        self._idle.append(process)
        if isinstance(outcome, str):
            return outcome
        if len((program := Program(*outcome)).code) > MAX_PROGRAM_BYTES:
            return f"{source.library} makes over {MAX_PROGRAM_BYTES >> 20} MiB of it, the limit"
        return program


class _Process:
    def __init__(self, lexicon: Lexicon) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.popen = subprocess.Popen(
                [sys.executable, "-I", trial_process.__file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _LEAN,
                start_new_session=True,
            )
        weakref.finalize(self, _end, self.popen)
        fields = [getattr(lexicon, field.name) for field in dataclasses.fields(lexicon)]
        unused = {os.path.dirname(str(module.__file__)) for module in (torch, transformers)}
        self.connection.send(([*unused, *sys.path], MAX_MEMORY, fields))


def _end(popen: subprocess.Popen[bytes]) -> None:
    popen.kill()
    popen.wait()
