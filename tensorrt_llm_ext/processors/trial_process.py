"""The program that compiles constraints for `trial.py`, under limits that end only this process."""

from __future__ import annotations

import importlib
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

_STACK_IF_UNLIMITED = 2 << 20  # what glibc then gives a thread


def serve(connection: Connection) -> None:
    import resource

    sys.path[:], memory, fields = connection.recv()
    # This program stands for its folder's package, whose own `__init__` would import torch.
    globals()["__path__"] = [os.path.dirname(__file__)]
    libraries = importlib.import_module(f"{__name__}.libraries")
    # A process inherits which signals are ignored or blocked.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    # Half of the stack that the engine's threads have, so that what passes here has room there.
    stack = resource.getrlimit(resource.RLIMIT_STACK)[0]
    threading.stack_size((_STACK_IF_UNLIMITED if stack == resource.RLIM_INFINITY else stack) // 2)
    thread, lexicon = ThreadPoolExecutor(1), libraries.Lexicon(*fields)
    while True:
        source, seconds = connection.recv()
        try:
            lexicon.prepare(source[0])
            signal.setitimer(signal.ITIMER_REAL, seconds)  # which ends the process, whatever it is doing
            outcome = tuple(thread.submit(lexicon.compile, libraries.Source(*source)).result())
        except MemoryError:
            signal.raise_signal(signal.SIGABRT)  # as Rust does
        except BaseException as error:  # a panic in llguidance is no `Exception`
            outcome = libraries.brief(str(error))
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send(outcome)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
