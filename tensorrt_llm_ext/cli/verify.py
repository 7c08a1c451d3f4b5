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
    if importlib.util.find_spec("tensorrt_llm") is None:
        raise ModuleNotFoundError("No module named 'tensorrt_llm'", name="tensorrt_llm")
    if args.json:
        args.json.open("a").close()  # a bad path should not cost a whole run

    from ..verify import report
    from ..verify.engine import Setup
    from ..verify.reference import Reference
    from ..verify.session import Session

    for ending in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that the ranks are ended
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    reference = Reference(args.model)
    with contextlib.closing(
        Session(Setup(args.model, args.tp, args.pp, args.deadline), reference)
    ) as session:
        print(report.heading(session), flush=True)
        results = []
        for result in session.results():
            results.append(result)
            print(report.row(result), flush=True)
    print(report.ending(results))
    if args.json:
        args.json.write_text(json.dumps(report.as_data(session, results), indent=2) + "\n", "utf-8")
    return 0 if report.succeeded(results) else 1
