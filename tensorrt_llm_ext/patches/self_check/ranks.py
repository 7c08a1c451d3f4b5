"""On the ranks: after a patch has thrown or hung they can start again, and the check leaves no trace."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import signal
import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ... import settings
from ...beams.options import beam_width
from ...seams import attempt, lifetime, names, startup, submit, workers
from ...seams.scopes import Swapped
from . import PATCH
from .check import RULED_OUT

if TYPE_CHECKING:
    from ...seams.api import LlmArgs, Submission, Worker
    from ...seams.engine import Executor

_HERE = Path(__file__).parent
_OURS = str(_HERE.parents[1] / "_")[:-1]
#: Through these, our code hands over to upstream, which may load and warm up for any time.
_HANDING_OVER = (str(_HERE), f"{_OURS}seams", f"{_OURS}overlay")

#: Of the engine that this thread is building.
_executors: ContextVar[weakref.WeakSet[Any]] = ContextVar("executors")


class PatchHangs(Exception):
    def __str__(self) -> str:
        return "a patch has not returned within TLLM_EXT_START_SECONDS"


@PATCH.on(attempt.SETTING_UP)
@contextlib.contextmanager
def guard_start(llm_args: LlmArgs | None) -> Iterator[None]:
    built: weakref.WeakSet[Any] = weakref.WeakSet()
    _executors.set(built)
    with contextlib.ExitStack() as scopes:
        scopes.enter_context(_interrupting_hangs(built, settings.read().start_seconds))
        if llm_args is not None and llm_args.parallel_config.world_size > 1:
            for hook in (startup.ENGINE_BUILT, startup.SAMPLER_BUILT, startup.EXECUTOR_BUILT, startup.READY):
                together = tuple(functools.partial(_together, handler) for handler in hook.handlers)
                scopes.enter_context(Swapped(hook, handlers=together))
        try:
            yield
        except Exception:
            for executor in built:  # a loop that runs on would keep the model in memory
                if executor.worker_started:
                    (ending := threading.Thread(target=executor.shutdown, daemon=True)).start()
                    ending.join(5)
            raise


@PATCH.on(startup.EXECUTOR_BUILT)
def note_executor(executor: Executor, chunk_unit: int | None) -> None:
    _executors.get(weakref.WeakSet()).add(executor)


def _together(handler: Callable[..., object], *args: object) -> object:
    """If it raises on one rank it raises on all, or the others would wait for that one for ever."""
    ranks: Any = names.mpi_comm()
    try:
        value = handler(*args)
    except Exception as error:
        ranks.allgather(f"on rank {ranks.rank}, {type(error).__name__}: {error}")
        raise
    for failure in filter(None, ranks.allgather(None)):
        raise RuntimeError(failure)
    return value


@contextlib.contextmanager
def _interrupting_hangs(executors: weakref.WeakSet[Any], seconds: float) -> Iterator[None]:
    """Loading may take any time, so the limit is on one call of our own code."""
    builder, done = threading.current_thread(), threading.Event()

    def watch() -> None:
        since: dict[tuple[threading.Thread, int], float] = {}
        while not done.wait(seconds / 100):
            threads = [builder, *filter(None, [getattr(each, "worker_thread", None) for each in executors])]
            now = time.monotonic()
            since = {call: since.get(call, now) for thread in threads for call in _our_calls(thread)}
            for thread in {thread for (thread, _), began in since.items() if now - began > seconds}:
                _interrupt(thread)
                since = {}

    with contextlib.ExitStack() as scopes:
        if builder is threading.main_thread():  # a signal ends a sleep, or a wait for a lock
            scopes.callback(signal.signal, signal.SIGURG, signal.signal(signal.SIGURG, lambda *_: None))
        scopes.callback(done.set)
        threading.Thread(target=watch, name="self_check", daemon=True).start()
        yield


def _our_calls(thread: threading.Thread) -> list[tuple[threading.Thread, int]]:
    """Since the last handing over. A command, or a patch round the warm-up, only waits for upstream."""
    top = sys._current_frames().get(thread.ident or 0)
    stack = [(id(frame), frame.f_code.co_filename) for frame, _ in traceback.walk_stack(top)] if top else []
    inner = itertools.takewhile(lambda call: not call[1].startswith(_HANDING_OVER), stack)
    return [(thread, key) for key, file in inner if file.startswith(_OURS)]


def _interrupt(thread: threading.Thread) -> None:
    """It raises `PatchHangs` as soon as it next runs Python."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(PatchHangs)
    )
    if thread is threading.main_thread():
        signal.pthread_kill(thread.ident or 0, signal.SIGURG)


@PATCH.on(submit.ENQUEUE)
def hide_the_check(executor: Executor, request: Submission) -> Submission:
    """The first rank learns from the requests' ids when the check begins, and that it has ended."""
    state = executor.ext
    if request.id not in attempt.UNSEEN_IDS:
        _end_check(executor)
        return request
    if state.checking is None:
        state.checking = contextlib.ExitStack()
        state.checking.enter_context(attempt.unseen_by_executor(executor))
        deadline = threading.Timer(settings.read().start_seconds, _end_hung_loop, [weakref.ref(executor)])
        deadline.daemon = True
        deadline.start()
        state.checking.callback(deadline.cancel)
    params = request.sampling_params
    shape = len(request.prompt_token_ids), params.max_tokens, beam_width(params)
    try:
        if state.capacity and state.capacity.max_new_tokens(*shape) != params.max_tokens:
            raise ValueError("It would be cut short.")
    except ValueError as error:
        raise ValueError(f"{RULED_OUT}, which is no fault. {error}") from None
    return request


@PATCH.on(workers.ASKED)
def end_before_counting(worker: Worker) -> Counter[str]:
    if hasattr(executor := worker.engine, "ext"):
        _end_check(executor)
    return Counter()


def _end_check(executor: Any) -> None:
    if (checking := executor.ext.checking) is not None:
        executor.ext.checking = None
        time.sleep(0.05)  # the loop records a pass after it has answered
        checking.close()


def _end_hung_loop(reference: weakref.ref[Any]) -> None:
    if (executor := reference()) is not None and executor.active_requests and not executor.ext.death:
        for announce in lifetime.LOOP_FAILED.handlers:
            announce(executor, PatchHangs())
        _interrupt(executor.worker_thread)
        lifetime.abandon_loop(executor)
