"""Runs TensorRT-LLM in a child process, under deadlines, and ends that process with all its ranks."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import psutil

Value = TypeVar("Value")

_LOG_TAIL_BYTES = 8000


@dataclass(frozen=True)
class Setup:
    model: str
    tp: int
    pp: int
    #: Seconds for one case.
    deadline: float

    @property
    def start_deadline(self) -> float:
        return 5 * self.deadline


class EngineError(Exception):
    """A call raised, crashed the engine's process or missed its deadline. That process has been ended."""

    def __init__(self, message: str, log: str) -> None:
        super().__init__(message)
        self.log = log


class EngineProcess:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - it lasts as long as the process
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-X",
                    "faulthandler",
                    "-m",
                    f"{__package__}.child",
                    str(theirs.fileno()),
                ],
                env={**os.environ, "TLLM_EXT_CHECK": "1"},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        # MPI gives ranks process groups of their own, and a crash orphans them: so note them while they live.
        self._family = {psutil.Process(self._process.pid)}

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, seconds: float, function: Callable[..., Value], *args: object) -> Value:
        """`function(*args)`, run in the child. Raises `EngineError`."""
        limit = time.monotonic() + seconds
        try:
            self._connection.send_bytes(pickle.dumps((function, args)))  # `send` would share tensors
            while not self._connection.poll(0.25):
                self._note_family()
                if time.monotonic() > limit:
                    raise self._lost("no answer by the deadline")
            succeeded, value = self._connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            raise self._lost(f"the engine's process ended with status {self._process.returncode}") from None
        self._note_family()
        if not succeeded:
            raise self._lost(value)
        return value

    def log(self) -> str:
        """The end of what the child and its ranks have printed."""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        return self._log.read().decode(errors="replace")

    def close(self) -> None:
        self._note_family()
        while self._family:
            with contextlib.suppress(psutil.Error):
                self._family.pop().kill()
        self._process.wait()
        self._connection.close()
        self._log.close()

    def _lost(self, message: str) -> EngineError:
        error = EngineError(message, self.log())
        self.close()
        return error

    def _note_family(self) -> None:
        for member in list(self._family):
            with contextlib.suppress(psutil.Error):
                if member.pid == self._process.pid or not self.alive:
                    self._family.update(member.children(recursive=True))
