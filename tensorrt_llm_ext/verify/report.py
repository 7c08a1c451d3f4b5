"""The results as a table, and as data for a bug report."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import platform
import textwrap
from collections import Counter

from .. import __version__, settings
from .engine import Setup
from .session import Result, Session, cases

_PACKAGES = ("torch", "transformers", "triton", "llguidance", "xgrammar", "mpi4py")
_NAME_WIDTH = max(map(len, cases()))


def succeeded(results: list[Result]) -> bool:
    outcomes = {result.outcome for result in results}
    return "passed" in outcomes and "FAILED" not in outcomes


def heading(session: Session) -> str:
    setup, reference = session.setup, session.reference
    return (
        f"tensorrt_llm_ext {__version__} on TensorRT-LLM {session.host['tensorrt_llm']}, "
        f"TP {setup.tp}, PP {setup.pp}\n"
        f"{setup.model}, {_dtype(session)}: scores may differ by {reference.tolerance:.3f} a token\n\n"
        + _line("patch", "result", "same tokens", "detail")
    )


def row(result: Result) -> str:
    same = f"{sum(agreement.identical for agreement in result.agreements)} of {len(result.agreements)}"
    detail = textwrap.shorten(result.detail, 300, placeholder=" ...")
    return _line(result.patch, result.outcome, same if result.agreements else "-", detail)


def ending(results: list[Result]) -> str:
    counts = Counter(result.outcome for result in results)
    lines = ["", f"{counts['passed']} passed, {counts['FAILED']} failed, {counts['skipped']} skipped"]
    if not all(agreement.identical for result in results for agreement in result.agreements):
        lines.append("Where a case passed with other tokens, a near tie fell the other way.")
    if counts["FAILED"]:
        lines.append("The report of --json FILE holds the engine's log for each failure.")
    elif not counts["passed"]:
        lines.append("No case could run, so nothing is verified.")
    return "\n".join(lines)


def as_data(session: Session, results: list[Result]) -> dict[str, object]:
    host, reference = dict(session.host), session.reference
    return {
        "succeeded": succeeded(results),
        "setup": {
            **dataclasses.asdict(session.setup),
            "architecture": reference.architecture,
            "dtype": _dtype(session),
            "tolerance": reference.tolerance,
            "gpus": host.pop("gpus"),
            **_surroundings(),
        },
        "versions": _versions(host),
        "patches": {
            name: {"state": finding.state.value, "reason": finding.reason}
            for name, finding in session.states.items()
        },
        "cases": [{**dataclasses.asdict(result), "outcome": result.outcome.lower()} for result in results],
    }


def error_as_data(setup: Setup, error: BaseException) -> dict[str, object]:
    """For a run that did not reach its end, as when TensorRT-LLM won't load."""
    return {
        "succeeded": False,
        "error": f"{type(error).__name__}: {error}",
        "log": getattr(error.__cause__, "log", ""),
        "setup": {**dataclasses.asdict(setup), **_surroundings()},
        "versions": _versions({"tensorrt_llm": _version("tensorrt_llm")}),
        "patches": {},
        "cases": [],
    }


def _surroundings() -> dict[str, object]:
    return {"platform": platform.platform(), "environment": settings.variables()}


def _versions(host: dict[str, object]) -> dict[str, object]:
    return {
        "tensorrt_llm_ext": __version__,
        **host,
        "python": platform.python_version(),
        **{package: _version(package) for package in _PACKAGES},
    }


def _line(patch: str, outcome: str, same: str, detail: str) -> str:
    return f"{patch:{_NAME_WIDTH}}  {outcome:7}  {same:11}  {detail}"


def _dtype(session: Session) -> str:
    return str(session.reference.dtype).removeprefix("torch.")


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
