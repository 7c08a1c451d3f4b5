"""One forward pass has one beam width, so the widths take turns."""

from collections.abc import Collection

from ..telemetry import counts


class WidthRotation:
    """Gives width 1 every second pass while it has work, and the rest to the width that waited longest.

    The choice depends on the calls alone, so ranks that see the same requests choose alike.
    """

    def __init__(self) -> None:
        self._passes = 0
        self._last_served: dict[int, int] = {}

    def choose(self, ready: Collection[int]) -> int:
        """Takes the next turn among the distinct widths in `ready`, which is not empty."""
        wide = [width for width in ready if width > 1]
        if not wide or (1 in ready and self._last_served.get(1) != self._passes):
            chosen = 1
        else:
            chosen = min(wide, key=lambda width: (self._last_served.get(width, 0), width))
        self._passes += 1
        self._last_served[chosen] = self._passes
        counts[f"steps.width_{chosen}"] += 1
        counts["waits"] += len(ready) - 1
        return chosen
