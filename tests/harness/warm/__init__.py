"""Spares the stand-in's interpreters the import of torch and transformers, which takes most of their time.

A server imports those libraries once. A new interpreter, an MPI rank too, sends it its arguments, environment
and open files, and waits while a fork of the server runs in its place. TensorRT-LLM, MPI, the stand-in and
the overlay are still imported by each process for itself.
"""

import functools
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from tests.standin import launch
from tests.standin.handover import SERVER

from ..hosts import ROOT, gpu_count

_STARTING = threading.Lock()  # benchmarks start their engines from several threads


def environment():
    """What to add to an interpreter's environment. Nothing on a GPU, whose driver doesn't survive a fork."""
    with _STARTING:
        return {} if gpu_count() else {SERVER: f"{_server()[0].name}/socket"}


def family(pid):
    """A process, all that it has started, and the forks that run in their places."""
    members = [psutil.Process(pid)]
    members += members[0].children(recursive=True)
    for member in list(members) if _server.cache_info().currsize else ():
        try:
            members += family(int(Path(_server()[0].name, str(member.pid)).read_text()))
        except (OSError, ValueError, psutil.NoSuchProcess):
            continue
    return members


@functools.cache
def _server():
    """It ends when this process does, and so closes its standard input."""
    folder = tempfile.TemporaryDirectory()
    env = launch.environment() | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    command = [sys.executable, "-u", Path(__file__).with_name("server.py"), folder.name]
    process = subprocess.Popen(command, env=env, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline(), "the server of warm interpreters did not start"
    return folder, process
