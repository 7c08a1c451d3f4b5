"""Who runs in a pass, when each beam takes a row and not all rows fit."""

from __future__ import annotations

from collections.abc import Iterable, Mapping


class RowBudget:
    """Serves first whoever has waited longest. It goes by its calls alone, so all ranks choose alike."""

    def __init__(self, max_rows: int, max_requests: int) -> None:
        self._max_rows, self._max_requests = max_rows, max_requests
        #: The requests that sat out the last pass, the longest-waiting first.
        self.waiting: list[int] = []
        #: Set it when a pass had no room for any of the prompts that waited. The next one makes room.
        self.owes_prompt = False

    def choose(self, widths: Mapping[int, int], prompt_rows: int) -> list[int]:
        """Of the generating requests, given as widths by id, those that run next.

        `prompt_rows` is the least with which the next prompt can go on, or 0 if there is none.
        """
        rows, seats = self._max_rows, self._max_requests
        if self.owes_prompt and prompt_rows:
            rows, seats = rows - prompt_rows, seats - 1
        chosen: list[int] = []
        left_out = []
        for request in dict.fromkeys([*(each for each in self.waiting if each in widths), *widths]):
            if widths[request] <= rows and len(chosen) < seats:
                rows -= widths[request]
                chosen.append(request)
            else:
                left_out.append(request)
        self.waiting = left_out
        return chosen


def graph_rows(batch_sizes: Iterable[int], max_requests: int, max_width: int, max_rows: int) -> list[int]:
    """The row counts that get CUDA graphs, for batch sizes that count requests.

    A batch of one of those sizes needs no padding at width 1 or at `max_width`. Any other mix is padded by
    under 8 rows or a quarter.
    """
    sizes = {
        min(size * width, max_requests * width, max_rows) for size in batch_sizes for width in (1, max_width)
    }
    rung, top = 8, max(sizes, default=0)
    while rung < top:
        sizes.add(rung)
        rung += max(8, 2 ** (rung.bit_length() - 3))
    return sorted(sizes)
