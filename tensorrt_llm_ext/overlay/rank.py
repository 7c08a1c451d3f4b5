"""What a rank runs before an engine starts on it.

This file travels as text, since the rank may lack the overlay, and could then not unpickle a function of
ours. So it has no relative import, and only plain data goes in and comes out.
"""

import importlib
import os
import socket
import sys
from typing import Any

PREFIX = "TLLM_EXT_"


def settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(PREFIX)}


def describe(overlay: Any) -> dict[str, Any]:
    """What must be the same in every process of an engine."""
    states = {name: (finding.state.value, finding.reason) for name, finding in overlay.status().items()}
    return {"version": overlay.__version__, "states": states}


def answer_roll_call(package: str, wanted: dict[str, str]) -> dict[str, Any]:
    """Starts the overlay with the `wanted` settings, and says how that went. Never raises."""
    try:
        report = describe(_start(package, wanted))
    except Exception as error:
        report = {"error": f"{type(error).__name__}: {error}"}
    utilities = sys.modules.get("tensorrt_llm._utils")
    world = utilities.mpi_comm() if utilities else importlib.import_module("mpi4py.MPI").COMM_WORLD
    world.barrier()  # or a quick rank would take a slow one's copy of this task too
    return {"rank": world.Get_rank(), "node": socket.gethostname(), **report}


def _start(package: str, wanted: dict[str, str]) -> Any:
    # MPI hands its workers the environment as it was when MPI started, not as it is in the caller now.
    if settings() != wanted:
        for name in settings():
            del os.environ[name]
        os.environ.update(wanted)
        if package in sys.modules:
            sys.modules[package].uninstall()
    importlib.import_module("tensorrt_llm")
    overlay = importlib.import_module(package)
    overlay.install()
    return overlay
