"""Check each patch on the installed TensorRT-LLM against transformers.

The exit status is 1 if a case fails, or if none could run. The model also runs on the CPU in float32, so
choose a small one.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import signal
import sys
from pathlib import Path

from .generate import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="NAME_OR_DIR", help="a Hugging Face text model, not quantized")
    add("--tp", type=positive, default=1, metavar="N", help="tensor parallel size (default: 1)")
    add("--pp", type=positive, default=1, metavar="N", help="pipeline parallel size (default: 1)")
    add("--json", type=Path, metavar="FILE", help="write a report, with versions and patch states")
    add(
        "--deadline",
        type=positive,
        default=120,
        metavar="SECONDS",
        help="for each case (default: 120); an engine gets five times as long to start",
    )


def run(args: argparse.Namespace) -> int:
    if not args.json:
        _require_tensorrt_llm()  # before the slow imports, when there is no report to write
    else:
        args.json.open("a").close()  # a bad path should not cost a whole run

    from ..verify import report
    from ..verify.engine import Setup
    from ..verify.reference import Reference
    from ..verify.session import Session

    setup = Setup(args.model, args.tp, args.pp, args.deadline)
    try:
        _require_tensorrt_llm()
        for ending in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that the ranks are ended
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
        with contextlib.closing(Session(setup, Reference(args.model))) as session:
            print(report.heading(session), flush=True)
            results = []
            for result in session.results():
                results.append(result)
                print(report.row(result), flush=True)
    except BaseException as error:  # an earlier run's report must not pass for this one's
        _write(args.json, report.error_as_data(setup, error))
        raise
    _write(args.json, report.as_data(session, results))
    print(report.ending(results))
    return 0 if report.succeeded(results) else 1


def _require_tensorrt_llm() -> None:
    if importlib.util.find_spec("tensorrt_llm") is None:
        raise ModuleNotFoundError("No module named 'tensorrt_llm'", name="tensorrt_llm")


def _write(file: Path | None, data: dict[str, object]) -> None:
    if file:
        file.write_text(json.dumps(data, indent=2) + "\n", "utf-8")
