"""Run trtllm-serve under the overlay. Every argument goes to it unchanged."""

from __future__ import annotations

import argparse
import importlib

TAKES_REST = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(args: argparse.Namespace) -> int:
    if args.rest[:1] == ["disaggregated_mpi_worker"]:
        raise ValueError(
            "disaggregated_mpi_worker starts its server in a process that the overlay does not reach: "
            "run it with trtllm-serve"
        )
    wants_help = args.rest in ([], ["-h"], ["--help"])
    server = importlib.import_module("tensorrt_llm.commands.serve")
    command = server.serve if wants_help else server.main
    # As any click command, it ends by raising SystemExit.
    return command(["--help"] if wants_help else args.rest, prog_name="python -m tensorrt_llm_ext serve")
