"""In the caller's process: builds the engine, checks it, and if need be builds it without the patches."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeVar

from ... import settings
from ...seams import attempt, features
from ...settings import Withdrawal
from ...telemetry import logger
from . import PATCH
from .check import find_fault, why_unchecked

if TYPE_CHECKING:
    from ...seams.api import Llm

Value = TypeVar("Value")

_PACKAGE = __name__.partition(".")[0]
_SECONDS_TO_END = 60

#: Those that have the patches, or are starting with them, and whether they have started.
_engines: weakref.WeakKeyDictionary[Llm, bool] = weakref.WeakKeyDictionary()


@PATCH.on(attempt.BUILDING)
def build_and_check(llm: Llm, build: Callable[[], None]) -> None:
    wanted = settings.read()
    if wanted.withdrawal or not features.reaches_workers(llm.args) or attempt.starts_no_loop(llm):
        return build()
    _engines[llm] = False
    with attempt.Attempt(llm) as first:
        try:
            failure = _failure_of(llm, build, wanted.start_seconds)
        finally:
            del _engines[llm]
        if failure is None:
            _engines[llm] = True
            return None
        try:
            _within(_SECONDS_TO_END, first.undo)
        except TimeoutError:
            message = (
                f"{_PACKAGE} can't start the engine again without its patches, since a rank is stuck: "
                f"{failure.reason}. Start it with TLLM_EXT_DISABLE=worker_startup, which switches them off."
            )
            logger.error(message)
            first.abort()
            raise RuntimeError(message) from None
    if wanted.strict:
        raise RuntimeError(f"{_PACKAGE}: {failure.reason}, and TLLM_EXT_STRICT=1 forbids going on")
    return _build_without_patches(llm, build, failure)


def _failure_of(llm: Llm, build: Callable[[], None], seconds: float) -> Withdrawal | None:
    """It keeps no exception, whose traceback would hold the engine's memory."""
    stage = "start"
    try:
        build()
        stage = "start-up check"
        if not (features.takes_our_sampler(llm.args) and attempt.generates(llm)):
            return None
        if reason := why_unchecked(llm):
            logger.warning("%s leaves out its start-up check, which can't run with %s.", _PACKAGE, reason)
            return None
        # The first rank's own deadline comes first, and ends its loop.
        fault = _within(seconds + 10, lambda: find_fault(llm))
        return Withdrawal(f"the engine's {stage} failed: {fault}", whole=False) if fault else None
    except Exception as error:
        cause = error.__cause__ or error  # upstream's own error says only that a worker has one
        words = " ".join(str(cause).split())[:300]
        return Withdrawal(f"the engine's {stage} failed with {type(cause).__name__}: {words}", whole=True)


def _build_without_patches(llm: Llm, build: Callable[[], None], failure: Withdrawal) -> None:
    # The patches are the whole process's. Where another engine needs them, they step aside for this one.
    is_alone = not any(not started or other._executor is not None for other, started in _engines.items())
    if is_alone:
        _reinstall(failure)
    else:
        features.set_aside(llm.args, failure.reason)
    try:
        build()
    except Exception:  # so the patches may not be to blame
        if is_alone:
            _reinstall(None)
        logger.error("The engine fails without %s's patches too. With them, %s", _PACKAGE, failure.reason)
        raise
    logger.warning(
        f"{_PACKAGE} has started this engine again without its features, since {failure.reason}. It serves "
        "as TensorRT-LLM does alone: one beam width, no processors or prompts of ours, and no "
        "guided_decoding without a guided_decoding_backend. Please report it, with the output of "
        f"`python -m {_PACKAGE} verify --model NAME_OR_DIR --json FILE`."
    )


def _reinstall(failure: Withdrawal | None) -> None:
    package = sys.modules[_PACKAGE]
    settings.withdraw(failure)
    package.uninstall()
    package.install()


def _within(seconds: float, function: Callable[[], Value]) -> Value:
    """In a thread that is left behind if it hangs, which a pool's would not be at exit."""
    outcome: Future[Value] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    (thread := threading.Thread(target=run, name="self_check", daemon=True)).start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer within {seconds:g} s")
    return outcome.result()
