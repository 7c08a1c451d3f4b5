"""The command line. A command is a module with a docstring, `add_arguments(parser)` and `run(args)`.

A command imports torch and the like only inside `run`, so that `--help` is quick and needs no extra.
`run` returns the exit status, and reports the user's mistakes as `ValueError` or `OSError`.
A module that sets `TAKES_REST = True` finds its undeclared arguments, `--help` too, in `args.rest`.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from .. import __version__, extras
from . import generate, serve, status, verify

_PROGRAM = "tensorrt_llm_ext"
_COMMANDS = {"generate": generate, "serve": serve, "status": status, "verify": verify}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{_PROGRAM}: error: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    command, args = _parse(sys.argv[1:] if argv is None else argv)
    try:
        exit_status = command.run(args)
        sys.stdout.flush()
        return exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except ImportError as error:
        return _fail(extras.explain(error))
    except (ValueError, OSError) as error:
        return _fail(str(error))


def _parse(argv: Sequence[str]) -> tuple[ModuleType, argparse.Namespace]:
    parser = _Parser(prog=f"python -m {_PROGRAM}", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        description = (module.__doc__ or "").strip()
        subparser = subparsers.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            add_help=not getattr(module, "TAKES_REST", False),
        )
        module.add_arguments(subparser)
    args, rest = parser.parse_known_args(argv)
    if args.command is None:
        parser.error(f"give a command: {', '.join(_COMMANDS)}")
    if getattr(_COMMANDS[args.command], "TAKES_REST", False):
        args.rest = rest
    elif rest:  # an unknown flag, or positional arguments on both sides of a flag
        own = [*argv]
        own.remove(args.command)
        args = subparsers.choices[args.command].parse_intermixed_args(
            own, argparse.Namespace(command=args.command)
        )
    return _COMMANDS[args.command], args


def _fail(message: str) -> int:
    print(f"{_PROGRAM}: error: {' '.join(message.split())}", file=sys.stderr)
    return 1
