"""Starts child processes for a TensorRT-LLM host, gives them deadlines, and ends them with their ranks."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import psutil

from . import fork, warm
from .hosts import ROOT
from .ranks import whereabouts

#: Seconds for one call, start-up included.
DEADLINE = float(os.environ.get("TLLM_EXT_TEST_DEADLINE", 240))


class EngineError(Exception):
    """A call in the engine's process raised; the message is its traceback."""


class EngineLost(EngineError):
    """The engine's process died or missed its deadline; the message ends with its log."""


def launch_line(host, argv, ranks=None, spawns=False):
    """The command and environment that run `argv` on a TensorRT-LLM host; under mpirun given `ranks`."""
    if host == "wheel":
        command = ["mpirun", "--allow-run-as-root", "-n", str(ranks), *argv] if ranks else list(argv)
        env = dict(os.environ)
    else:
        from tests.standin import launch

        command, env = launch.command(argv, ranks=ranks, spawns=spawns), launch.environment()
        env |= warm.environment()
        if host == "fork":
            env = fork.environment(env)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(ROOT)]))
    return command, {**env, "TLLM_EXT_CHECK": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}


def run_python(host, arguments, ranks=None, spawns=False, env=None, deadline=DEADLINE):
    """Runs `python ARGUMENTS` on a TensorRT-LLM host. Returns its exit code and its output."""
    return run(host, [sys.executable, *arguments], ranks, spawns, env, deadline)


def run(host, argv, ranks=None, spawns=False, env=None, deadline=DEADLINE):
    """As `run_python`, for any program."""
    command, base_env = launch_line(host, argv, ranks, spawns)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, env=base_env | (env or {}), cwd=ROOT, stdout=log, stderr=log)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(deadline)
        late = process.poll() is None
        end(process)
        log.seek(0)
        if late:
            raise EngineLost(f"no end after {deadline:g} s:\n{log.read()[-6000:]}")
        return process.returncode, log.read()


def end(process):
    """Kills a process and all that it started. mpirun puts its ranks in process groups of their own."""
    if process.poll() is None:
        _send(reversed(warm.family(process.pid)), signal.SIGKILL)
    process.wait()


def _send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Child:
    """A running `tests.harness.child`."""

    def __init__(self, host, overlay, ranks, spawns):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address := f"{self._folder.name}/socket")
        self._listener.listen()
        self._listener.settimeout(0.2)
        self._connection = None
        self._paused = []
        self._ranks = ranks or 1
        argv = [sys.executable, "-m", "tests.harness.child", address, "overlay" if overlay else "plain"]
        if ranks:
            argv.insert(0, "--tag-output")  # mpirun starts each line with its rank
        command, env = launch_line(host, argv, ranks, spawns)
        if not ranks and not spawns:
            env["TLLM_WORKER_USE_SINGLE_PROCESS"] = "1"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, env=env, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    @property
    def alive(self):
        return self._process.poll() is None

    def pause(self):
        """Stops it and its ranks until the next call."""
        if self.alive and not self._paused:
            self._paused = warm.family(self._process.pid)
            _send(self._paused, signal.SIGSTOP)

    def call(self, spec, function, args, deadline=DEADLINE):
        _send(reversed(self._paused), signal.SIGCONT)
        self._paused = []
        message, limit = cloudpickle.dumps((spec, function, args)), time.monotonic() + deadline
        log_start = self._log.stat().st_size
        try:
            while self._connection is None:
                self._check(limit)
                with contextlib.suppress(TimeoutError):
                    self._connection = Connection(self._listener.accept()[0].detach())
            self._connection.send_bytes(message)
            while not self._connection.poll(0.2):
                self._check(limit)
            succeeded, value = cloudpickle.loads(self._connection.recv_bytes())
        except BaseException as error:
            if not isinstance(error, (OSError, EOFError)):
                end(self._process)
                raise
            stacks = whereabouts(self._folder.name, self._ranks)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0 if isinstance(error, TimeoutError) else 5)  # mpirun names a dead rank
            end(self._process)
            raise EngineLost(f"{error!r}\n{stacks}\n{self._read_log(log_start)}") from None
        finally:
            print(self._read_log(log_start), end="")  # pytest shows it when the test fails
        if not succeeded:
            raise EngineError(value)
        return value

    def close(self):
        end(self._process)
        self._listener.close()
        self._folder.cleanup()

    def _check(self, limit):
        if not self.alive:
            raise ChildProcessError(f"the engine's process ended with code {self._process.returncode}")
        if time.monotonic() > limit:
            raise TimeoutError("the engine missed its deadline")

    def _read_log(self, start):
        return self._log.read_bytes()[start:].decode(errors="replace")[-8000:]
