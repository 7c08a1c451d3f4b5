"""Starts the overlay in the processes that upstream runs its executor in, and checks that they agree."""

from __future__ import annotations

import functools
import importlib.resources
import sys
from typing import Any

from ..telemetry import logger
from ..trtllm.swap import Swapped
from . import installer, rank

_PACKAGE = __name__.partition(".")[0]


def announce() -> None:
    # As a warning: Python hides anything milder from a user who has not set up logging.
    logger.warning("%s %s; %s", _PACKAGE, sys.modules[_PACKAGE].__version__, installer.status().summary())


def call_the_roll(session: Any) -> None:
    """Starts the overlay on each rank of an `MpiSession`. Raises unless all end up as this process is."""
    # The launcher's session would sleep for 8 s between looks at its socket.
    pace = {"SYNC_IDLE_INTERVAL": 0.05} if hasattr(session, "SYNC_IDLE_INTERVAL") else {}
    with Swapped(session, **pace):
        reports = session.submit_sync(roll_call_task())
    if isinstance(reports, BaseException):  # that session also returns errors rather than raise them
        raise reports
    check_agreement(rank.describe(sys.modules[_PACKAGE]), reports)


def roll_call_task() -> functools.partial[dict[str, Any]]:
    """`rank.answer_roll_call`, in a form that any Python can unpickle."""
    source = importlib.resources.files(f"{_PACKAGE}.overlay").joinpath("rank.py").read_text("utf-8")
    call = f"scope['{rank.answer_roll_call.__name__}']({_PACKAGE!r}, {rank.settings()!r})"
    return functools.partial(eval, f"(lambda scope: exec({source!r}, scope) or {call})({{}})")


def check_agreement(own: dict[str, Any], reports: list[dict[str, Any]]) -> None:
    faults = [
        f"\n  rank {report['rank']} on {report['node']}: {difference}"
        for report in sorted(reports, key=lambda report: report["rank"])
        for difference in _differences(own, report)
    ]
    if faults:
        raise RuntimeError(
            f"{_PACKAGE} must be the same on every rank as in this process, but:{''.join(faults)}\n"
            f"Install the same {_PACKAGE} and TensorRT-LLM on every node, and set TLLM_EXT_DISABLE before "
            "importing them."
        )


def _differences(own: dict[str, Any], other: dict[str, Any]) -> list[str]:
    if "error" in other:
        return [f"it did not start ({other['error']})"]
    if other["version"] != own["version"]:
        return [f"its version is {other['version']}, not {own['version']}"]
    differences = []
    for name in own["states"] | other["states"]:
        (here, _), (there, reason) = (side["states"].get(name, ("missing", "")) for side in (own, other))
        if there != here:
            differences.append(f"{name} is {there}{f' ({reason})' if reason else ''}, not {here}")
    return differences
