"""Show which features work on the installed TensorRT-LLM, or on a source tree, and each patch's state.

The exit status is 1 if a patch is unsupported, and else 0. Run it with --source before an upgrade.
"""

import argparse
import importlib
import importlib.util
from pathlib import Path

from .. import settings
from ..overlay import status
from ..overlay.plan import Plan, all_patches
from ..patches.record import State
from ..seams.source import SourceTree


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--source",
        type=Path,
        metavar="DIR",
        help="a checkout, an unpacked wheel or a tensorrt_llm/ folder; it is read, never imported",
    )
    parser.add_argument("--verbose", action="store_true", help="name what this version lacks, for each patch")


def run(args: argparse.Namespace) -> int:
    if args.source is not None:
        found = Plan(_tree(args.source.expanduser()), all_patches(), settings.read()).status()
    else:
        if importlib.util.find_spec("tensorrt_llm") is None:
            print("tensorrt_llm is not installed, so no patch applies. The embedded host works without it.")
        else:
            importlib.import_module("tensorrt_llm")
        found = status()
    sections = [] if found.named(State.PENDING) else [found.features()]
    sections += [str(found), found.details()] if args.verbose else [str(found.without_seams())]
    print("\n\n".join(filter(None, sections)))
    return 1 if found.named(State.UNSUPPORTED) else 0


def _tree(folder: Path) -> SourceTree:
    for package in (folder / "tensorrt_llm", folder):
        if (package / "_torch" / "pyexecutor").is_dir():
            return SourceTree(package)
    raise ValueError(f"{folder} is not TensorRT-LLM's source: it has no tensorrt_llm/_torch/pyexecutor/")
