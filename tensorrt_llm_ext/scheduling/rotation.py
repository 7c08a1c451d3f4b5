"""One forward pass has one beam width, so the widths take turns."""

from collections import Counter
from collections.abc import Collection

from ..telemetry import counts

#: However many plain requests there are, a wide pass follows this many of theirs.
MOST_PLAIN_PASSES = 3


class WidthRotation:
    """Gives width 1 at least every second pass while it has work, and the rest to the longest-waiting.

    Where plain requests outnumber the others by two or three to one, they get as many passes in a row.
    The choice depends on the calls alone, so ranks that see the same requests choose alike.
    """

    def __init__(self) -> None:
        self._passes = 0
        self._plain_in_a_row = 0
        self._last_served: dict[int, int] = {}

    def choose(self, ready: Collection[int]) -> int:
        """Takes the next turn. `ready` holds the width of each request that could run, and is not empty."""
        requests = Counter(ready)
        wide, plain = [width for width in requests if width > 1], requests[1]
        if not wide or (plain and self._plain_in_a_row < _plain_passes(plain, len(ready) - plain)):
            chosen = 1
        else:
            chosen = min(wide, key=lambda width: (self._last_served.get(width, 0), width))
        self._passes += 1
        self._plain_in_a_row = self._plain_in_a_row + 1 if chosen == 1 else 0
        self._last_served[chosen] = self._passes
        counts[f"steps.width_{chosen}"] += 1
        counts["waits"] += len(requests) - 1
        return chosen


def _plain_passes(plain_requests: int, wide_requests: int) -> int:
    return max(1, min(plain_requests // wide_requests, MOST_PLAIN_PASSES))
