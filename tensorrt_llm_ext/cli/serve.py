"""Run trtllm-serve under the overlay. Every argument but its own few goes to it unchanged."""

from __future__ import annotations

import argparse
import importlib
import os
import sys

TAKES_REST = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--processors",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this module, which calls processors.register; may be repeated",
    )
    parser.add_argument(
        "--catalogue",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="items that a request can choose from: text with one a line, .json, .jsonl or .npy, or "
        "FILE:FIELD for .csv, .tsv and JSON objects; may be repeated",
    )
    parser.add_argument(
        "--allow_catalogue_changes",
        action="store_true",
        help="let any client add and remove the items of those catalogues",
    )


def run(args: argparse.Namespace) -> int:
    if args.rest[:1] == ["disaggregated_mpi_worker"]:
        raise ValueError(
            "disaggregated_mpi_worker starts its server in a process that the overlay does not reach: "
            "run it with trtllm-serve"
        )
    if wants_help := not args.rest or "-h" in args.rest[:1] or "--help" in args.rest:
        add_arguments(own := argparse.ArgumentParser(usage=argparse.SUPPRESS, add_help=False))
        print(f"Beside those of trtllm-serve, it takes these {own.format_help()}")
    else:
        _register(args)
    server = importlib.import_module("tensorrt_llm.commands.serve")
    # As any click command, it ends by raising SystemExit.
    command, rest = (
        (server.serve, ["--help"]) if wants_help and not args.rest[1:] else (server.main, args.rest)
    )
    return command(rest, prog_name="python -m tensorrt_llm_ext serve")


def _register(args: argparse.Namespace) -> None:
    if args.processors and os.getcwd() not in sys.path:  # as under `python -m`
        sys.path.append(os.getcwd())
    for module in args.processors:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise ValueError(
                f"--processors takes a module's name, and can't import {module}: {error}"
            ) from None
    for given in args.catalogue:
        from ..processors import Choice, register
        from .catalogues import read_catalogue

        name, _, source = given.partition("=")
        if not (name and source):
            raise ValueError(f"--catalogue takes NAME=FILE, got {given!r}")
        items = Choice(read_catalogue(os.path.expanduser(source)), renormalize=False)
        register(name, items, changeable=args.allow_catalogue_changes)
