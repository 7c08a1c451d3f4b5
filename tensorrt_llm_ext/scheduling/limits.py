"""The sizes of the buffers that a pass indexes."""

from dataclasses import dataclass
from typing import NamedTuple


class Limit(NamedTuple):
    size: int
    buffer: str

    def exceeded_by(self, needed: int, unit: str) -> str | None:
        if needed <= self.size:
            return None
        return f"it needs {needed} {unit} in the {self.buffer}, which has room for {self.size}"


@dataclass
class LaunchLimits:
    """Each is the smallest of its kind. They are read once, since graphs hold the buffers' addresses."""

    slots: Limit
    beams: Limit
    rows: Limit
    tokens: Limit
    positions: Limit
    workspace_address: int
    #: Whether the buffers' values are checked too.
    checks_values: bool
