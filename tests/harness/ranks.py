"""Looks inside each rank of an engine under mpirun, through a thread that waits on a socket there."""

import os
import sys
import threading
import traceback
from multiprocessing.connection import Client, Listener
from pathlib import Path

import cloudpickle

_folder = None
#: By size, the MPI sessions that must last as long as their ranks.
sessions = {}


def number():
    return int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))


def listen(folder):
    """Call once in each rank."""
    global _folder
    _folder = folder
    listener = Listener(str(Path(folder, f"rank{number()}")))
    threading.Thread(target=_serve, args=(listener,), daemon=True).start()


def on_every_rank(function, *args):
    """Inside `Engine.call`: the value of `function(*args)` in each rank's process, in rank order."""
    size = int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))
    return [_ask(_folder, rank, function, args, seconds=60) for rank in range(size)]


def whereabouts(folder, size):
    """From outside: what each rank is doing, for the report of an engine that was lost."""
    lines = []
    for rank in range(size):
        try:
            lines.append(f"rank {rank}:\n{_ask(folder, rank, _stacks, (), seconds=3)}")
        except (OSError, EOFError) as error:
            lines.append(f"rank {rank} is dead or does not answer ({error!r})")
    return "\n".join(lines)


def _ask(folder, rank, function, args, seconds):
    with Client(str(Path(folder, f"rank{rank}"))) as connection:
        connection.send_bytes(cloudpickle.dumps((function, args)))
        if not connection.poll(seconds):
            raise TimeoutError(f"no answer from rank {rank} in {seconds} s")
        succeeded, value = cloudpickle.loads(connection.recv_bytes())
    if not succeeded:
        raise RuntimeError(f"on rank {rank}: {value}")
    return value


def _serve(listener):
    while True:
        with listener.accept() as connection:
            try:
                function, args = cloudpickle.loads(connection.recv_bytes())
                reply = cloudpickle.dumps((True, function(*args)))
            except Exception:
                reply = cloudpickle.dumps((False, traceback.format_exc()))
            connection.send_bytes(reply)


def _stacks():
    """The innermost calls of each thread that is in TensorRT-LLM, the executor's loop first."""
    stacks = [
        [frame for frame in traceback.extract_stack(top) if "tensorrt_llm" in frame.filename]
        for top in sys._current_frames().values()
    ]
    loops = [stack for stack in stacks if any(frame.name == "_event_loop_wrapper" for frame in stack)]
    lines = [
        "  " + " > ".join(f"{Path(frame.filename).name}:{frame.lineno} {frame.name}" for frame in stack[-5:])
        for stack in sorted(filter(None, stacks), key=lambda stack: stack not in loops)
    ]
    return "\n".join(lines if loops else ["  its executor loop is not running", *lines])
