"""`python server.py FOLDER` forks once for each interpreter that `tests/standin/handover.py` sends it."""

import contextlib
import ctypes
import faulthandler
import fcntl
import gc
import importlib
import json
import os
import runpy
import selectors
import signal
import socket
import sys
from pathlib import Path

import psutil

PR_SET_PDEATHSIG = 1
#: Libraries alone: nothing here may start MPI, a thread, or a part of what is tested.
PRELOADED = """torch torch._dynamo transformers.modeling_utils torch._inductor.compile_fx
    transformers.processing_utils transformers.models.llama.modeling_llama
    transformers.models.auto.tokenization_auto aiohttp fastapi openai.types.chat
    openai.types.responses""".split()  # noqa: SIM905


def serve(folder):
    """Returns in a fork only, with its job and its files."""
    listener, selector = socket.socket(socket.AF_UNIX), selectors.PollSelector()
    listener.bind(str(folder / "socket"))
    listener.listen()
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    print("listening", flush=True)
    selector.register(listener, selectors.EVENT_READ)
    selector.register(sys.stdin, selectors.EVENT_READ)
    running = {}  # by the fork's process id: its connection, and the file that tells of it
    while True:
        for key, _ in selector.select(0.05):
            if key.fileobj is sys.stdin:
                for pid in running:
                    kill(pid)
                os._exit(0)
            if key.fileobj is not listener:  # the interpreter was killed
                selector.unregister(key.fileobj)
                kill(key.data)
                continue
            connection = listener.accept()[0]
            size, files, _, _ = socket.recv_fds(connection, 8, 250)
            if not size:
                continue
            job = json.loads(connection.recv(int(size), socket.MSG_WAITALL))
            if not (pid := os.fork()):
                for each in (listener, connection, *(other for other, _ in running.values())):
                    each.close()
                return job, files
            for file in files:
                os.close(file)
            running[pid] = connection, folder / str(job["pid"])
            running[pid][1].write_text(str(pid))
            selector.register(connection, selectors.EVENT_READ, pid)
            tell(connection, pid)
        while running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            connection, note = running.pop(ended[0])
            note.unlink(missing_ok=True)  # the folder goes first when its owner exits
            with contextlib.suppress(KeyError):
                selector.unregister(connection)
            with connection:
                tell(connection, os.waitstatus_to_exitcode(ended[1]))


def tell(connection, number):
    with contextlib.suppress(OSError):
        connection.sendall(b"%d\n" % number)


def kill(pid):
    for member in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()


def take_the_place_of(job, files):
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    network, *files = files
    if os.fstat(network).st_ino != os.stat("/proc/self/ns/net").st_ino and libc.setns(network, 0):
        sys.exit("can't enter the interpreter's network namespace")
    os.close(network)
    # Out of the way first: one file may have the number that another needs.
    moved = [fcntl.fcntl(file, fcntl.F_DUPFD, max(job["files"] + files) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(moved, job["files"], strict=True):
        os.dup2(file, number)
        os.close(file)
    os.chdir(job["folder"])
    os.environ.clear()
    os.environ.update(job["environment"])
    sys.path[:] = job["path"]
    faulthandler.enable()


def run(first, *rest):
    sys.is_warm = True
    sys.modules.pop("sitecustomize", None)
    importlib.import_module("sitecustomize")
    main = sys.modules["__main__"] = type(sys)("__main__")
    if first == "-c":
        sys.argv, sys.path[:0] = [first, *rest[1:]], [""]
        exec(rest[0], vars(main))
    elif first == "-m":
        sys.argv, sys.path[:0] = [first, *rest[1:]], [os.getcwd()]
        runpy._run_module_as_main(rest[0])
    else:
        sys.argv, sys.path[:0] = [first, *rest], [str(Path(first).resolve().parent)]
        main.__file__ = first
        exec(compile(Path(first).read_bytes(), first, "exec"), vars(main))


if __name__ == "__main__":
    this_module = sys.modules["__main__"]  # keeps these functions alive once `run` has replaced it
    job, files = serve(Path(sys.argv[1]))
    take_the_place_of(job, files)
    run(*job["arguments"])
