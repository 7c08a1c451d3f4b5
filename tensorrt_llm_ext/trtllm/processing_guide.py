"""Upstream's guided decoder, which goes on serving requests of width 1."""

from __future__ import annotations

from typing import Any

import torch

from ..processors.edits import row_index


class DeferredGuide:
    """Takes the `GuidedDecoder`'s place and runs it later, so that its mask still follows the processors."""

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder, name)

    def execute(self, logits: torch.Tensor) -> list[tuple[int, str]]:
        return []

    def mask(self, logits: torch.Tensor, rows: list[tuple[Any, int]]) -> list[tuple[Any, str]]:
        """Masks the rows of the batch that was added last. Returns the requests that failed, and why."""
        if rows[-1][1] == len(rows) - 1 or not any(request.guided_decoding_params for request, _ in rows):
            failures = self._decoder.execute(logits)
        else:  # the decoder counts one row per request
            with torch.inference_mode():
                index = row_index([range(row, row + 1) for _, row in rows], logits.device)
                one_row_each = logits[index]
                failures = self._decoder.execute(one_row_each)
                logits[index] = one_row_each
        messages = dict(failures or ())
        return (
            [(r, messages[r.py_request_id]) for r, _ in rows if r.py_request_id in messages]
            if messages
            else []
        )
