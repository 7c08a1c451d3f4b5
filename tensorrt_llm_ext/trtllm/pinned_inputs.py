"""Keeps the host from refilling a pinned buffer that the GPU has yet to read.

Block offsets and prompt lengths are sent from buffers that every pass reuses. Under the overlap scheduler the
host prepares a pass while the one before may not have begun, so that one could get this one's inputs.
"""

from __future__ import annotations

from typing import Any

import torch


def wait_for_last_inputs(engine: Any) -> None:
    """Call before preparing inputs. The copies are long over, unless something has held the GPU up."""
    if (sent := getattr(engine, "inputs_sent", None)) is not None:
        sent.synchronize()


def note_inputs_sent(engine: Any) -> None:
    # A drafter queues several passes ahead on purpose, and waiting would stall it.
    if engine.spec_config is None:
        if not hasattr(engine, "inputs_sent"):
            engine.inputs_sent = torch.cuda.Event()
        engine.inputs_sent.record()
