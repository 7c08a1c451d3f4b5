"""Starts the overlay in the processes that upstream runs its executor in, and checks that they agree."""

from __future__ import annotations

import functools
import importlib
import operator
import pickle
import socket
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import settings
from ..seams import names, workers
from ..telemetry import logger
from .record import Patch
from .trial import Ask, Failed, Skipped, Trial

if TYPE_CHECKING:
    from ..seams.api import LlmArgs, Session, Worker

PATCH = Patch(
    name="worker_startup",
    fault="The executor runs in other processes, which never run the user's import.",
    report="none: only an overlay needs this",
    remove_when="the other patches are gone",
    requires=(),
    can_change_tokens=False,
    overlay_only=True,
)

#: Each process is asked through the package's public functions, as a user would ask it.
_PACKAGE = __name__.partition(".")[0]


class Report(NamedTuple):
    rank: int
    node: str
    #: Why the overlay did not start there.
    error: str | None
    version: str = ""
    #: By patch: its state, and the reason.
    states: dict[str, tuple[str, str]] | None = None


@PATCH.on(workers.STARTING)
def announce(llm_args: LlmArgs | None) -> None:
    package = sys.modules[_PACKAGE]
    # As a warning: Python hides anything milder from a user who has not set up logging.
    logger.warning("%s %s; %s", _PACKAGE, package.__version__, package.status().in_brief(llm_args))


@PATCH.on(workers.RANKS_READY)
def call_the_roll(session: Session) -> None:
    """Raises unless every rank ends up as this process is."""
    # A rank that lacks the overlay could not unpickle a function of ours, so the first round has none.
    importing = _Call(
        operator.methodcaller("submit", importlib.import_module, _PACKAGE), _Call(ThreadPoolExecutor)
    )
    failure = _Call(repr, _Call(operator.methodcaller("exception"), importing))
    found = _on_every_rank(session, _Call(names.mpi_rank), _Call(socket.gethostname), failure)
    reports = [Report(rank, node, error) for rank, node, error in found if error != repr(None)]
    if not reports:
        reports = [report for (report,) in _on_every_rank(session, _Call(start_here, settings.variables()))]
    own = _report()
    if faults := [
        f"\n  rank {report.rank} on {report.node}: {difference}"
        for report in sorted(reports)
        for difference in _differences(own, report)
    ]:
        raise RuntimeError(
            f"{_PACKAGE} must be the same on every rank as in this process, but:{''.join(faults)}\n"
            f"Install the same {_PACKAGE} and TensorRT-LLM on every node, and set TLLM_EXT_DISABLE before "
            "importing them."
        )


@PATCH.on(workers.ASKED)
def counts_of(worker: Worker) -> Counter[str]:
    state = getattr(worker.engine, "ext", None)  # the C++ executor has none
    return state.counts.copy() if state else Counter()


def start_here(wanted: dict[str, str]) -> Report:
    """On a rank: starts the overlay with the caller's variables. Never raises."""
    package = sys.modules[_PACKAGE]
    try:
        # MPI hands its workers the environment as it was when MPI started, not as it is in the caller now.
        if settings.variables() != wanted:
            settings.adopt(wanted)
            package.uninstall()
        package.install()
        return _report()
    except Exception as error:
        logger.exception("%s did not start on this rank", _PACKAGE)
        return Report(names.mpi_rank(), socket.gethostname(), repr(error))


class _Call:
    """Unpickles as the value of `function(*args)`."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._call


def _on_every_rank(session: Session, *calls: _Call) -> list[Any]:
    # Without the barrier, a quick rank would take a slow one's copy of this task too.
    found: Any = session.submit_sync(
        functools.partial(pickle.loads, pickle.dumps((_Call(names.mpi_barrier), calls)))
    )
    if isinstance(found, BaseException):  # the launcher's session returns errors rather than raise them
        raise found
    return [values for _, values in found]


def _report() -> Report:
    package = sys.modules[_PACKAGE]
    states = {name: (finding.state.value, finding.reason) for name, finding in package.status().items()}
    return Report(names.mpi_rank(), socket.gethostname(), None, package.__version__, states)


def _differences(own: Report, other: Report) -> list[str]:
    if other.error:
        return [f"it did not start ({other.error})"]
    if other.version != own.version:
        return [f"its version is {other.version}, not {own.version}"]
    ours, theirs, differences = own.states or {}, other.states or {}, []
    for name in ours | theirs:
        (here, _), (there, reason) = (side.get(name, ("missing", "")) for side in (ours, theirs))
        if there != here:
            differences.append(f"{name} is {there}{f' ({reason})' if reason else ''}, not {here}")
    return differences


@PATCH.verified_on()
def case(trial: Trial) -> str:
    trial.serve([Ask(trial.prompt(0))])
    if not trial.has_workers():
        raise Skipped("the executor runs in the caller's process")
    if not trial.count("steps.width_1"):
        raise Failed("the worker served a request without the overlay's scheduler")
    return "the overlay runs in the workers"
