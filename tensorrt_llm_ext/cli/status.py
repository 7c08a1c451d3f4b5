"""Show each patch's state on the installed TensorRT-LLM."""

import argparse
import importlib
import importlib.util

from ..overlay import State, status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    del parser


def run(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("tensorrt_llm") is None:
        print("tensorrt_llm is not installed, so no patch applies. The embedded host works without it.")
    else:
        importlib.import_module("tensorrt_llm")
    print(found := status())
    return 1 if found.named(State.UNSUPPORTED) else 0
