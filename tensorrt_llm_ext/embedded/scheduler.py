"""Which jobs have cache, and which of those join the next forward pass."""

from __future__ import annotations

from collections import OrderedDict

from .cache import KvCache
from .jobs import Job


class Scheduler:
    """Admits in order of arrival, with all the cache that a job may need, so none is ever evicted."""

    def __init__(
        self, cache: KvCache, max_batch_size: int, max_num_tokens: int, chunked_prefill: bool
    ) -> None:
        self._cache = cache
        self._max_num_tokens = max_num_tokens
        self._chunked_prefill = chunked_prefill
        self.free_slots = list(reversed(range(max_batch_size)))
        self.waiting: OrderedDict[Job, None] = OrderedDict()
        #: The job that has waited longest for a pass comes first.
        self.running: OrderedDict[Job, None] = OrderedDict()

    def add(self, job: Job) -> None:
        self.waiting[job] = None

    def remove(self, job: Job) -> None:
        self.waiting.pop(job, None)
        if job in self.running:
            del self.running[job]
            self.free_slots.append(job.slot)
            self._cache.give_back(job.cells)

    def next_pass(self) -> list[tuple[Job, int]]:
        """Jobs of any width, each with the number of tokens that it feeds."""
        self._admit()
        chosen, budget = [], self._max_num_tokens
        for job in list(self.running):
            count = job.prompt_left or job.width
            if job.prompt_left and self._chunked_prefill:
                count = min(count, budget)
            if 0 < count <= budget:
                chosen.append((job, count))
                budget -= count
                self.running.move_to_end(job)
        return chosen

    def _admit(self) -> None:
        while self.waiting and self.free_slots:
            job = next(iter(self.waiting))
            if job.cells_needed > self._cache.free:
                return
            job.cells, job.slot = self._cache.take(job.cells_needed), self.free_slots.pop()
            self.running[job] = self.waiting.pop(job)
