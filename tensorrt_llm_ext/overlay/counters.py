"""Brings a worker's event counts to the user's process, when asked and not before."""

from __future__ import annotations

import os
import socket
from collections import Counter
from typing import Any

from .. import telemetry

_RPC_NAME = "tensorrt_llm_ext_counts"
_TIMEOUT_SECONDS = 30


def counters(llm: Any) -> Counter[str]:
    """Event counts by name, over this process and the first rank of `llm`, since those processes started."""
    process, own = _snapshot()
    total = Counter(own)
    if not hasattr(llm, "_executor"):  # the embedded host
        return total
    if llm._executor is None:
        raise RuntimeError("The engine has been shut down, and its counters went with it.")
    if (client := getattr(llm._executor, "rpc_client", None)) is not None:
        worker, theirs = getattr(client, _RPC_NAME)().remote(timeout=_TIMEOUT_SECONDS)
        if worker != process:  # under mpirun, the first rank may be a thread of this process
            total.update(theirs)
    return total


def offer_counts(rpc_server: Any) -> None:
    """In a worker: answers `counters` on the server that upstream runs for its own statistics."""
    rpc_server.register_function(_snapshot, _RPC_NAME)


def _snapshot() -> tuple[tuple[str, int], dict[str, int]]:
    return (socket.gethostname(), os.getpid()), dict(telemetry.counts)
