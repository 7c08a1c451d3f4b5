"""One step for all running jobs: forward pass, processors, then the next tokens."""

from __future__ import annotations

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from ..beams.fields import within_range
from ..beams.searcher import BeamSearcher, Entry
from ..processors import step as processing
from ..telemetry import logger
from ..vocabulary import Vocabulary
from .attention import Span
from .cache import KvCache
from .jobs import BeamJob, Job, SingleJob
from .limits import Limits
from .model import Model
from .scheduler import Scheduler

_SHORTEST_TABLE = 512


class Engine:
    """It has no thread of its own: whoever waits for a result takes steps, for all requests."""

    def __init__(self, model: Model, limits: Limits, vocabulary: Vocabulary | None) -> None:
        self._model = model
        self.vocab_size, self.counts = model.vocab_size, model.counts
        self._limits = limits
        self._vocabulary = vocabulary
        self.cache = KvCache(limits.cache_tokens)
        self.scheduler = Scheduler(
            self.cache, limits.max_batch_size, limits.max_num_tokens, limits.enable_chunked_prefill
        )
        #: By table length. One table of `max_seq_len` for every slot could be larger than the model.
        self._searchers: dict[int, BeamSearcher] = {}
        self.lock = threading.RLock()

    def submit(self, jobs: Iterable[Job]) -> None:
        with self.lock:
            for job in jobs:
                self.scheduler.add(job)

    def finish(self, jobs: Iterable[Job]) -> None:
        """Frees what the jobs hold, whether they are done or not."""
        with self.lock:
            for job in jobs:
                self.scheduler.remove(job)
                job.finished, job.rows, job.chain = True, None, None

    def close(self) -> None:
        with self.lock:
            self.finish([*self.scheduler.waiting, *self.scheduler.running])

    def step(self) -> None:
        device = self._model.device  # Triton launches on the current device
        with (
            self.lock,
            torch.inference_mode(),
            torch.cuda.device(device.index if device.type == "cuda" else -1),
        ):
            batch = self.scheduler.next_pass()
            try:
                if batch:
                    self._run(batch)
            except BaseException as error:
                # Their state is half updated. Jobs outside this pass, and later ones, are still served.
                for job, _ in batch:
                    job.failure = f"the step failed with {error!r}"
                if not isinstance(error, Exception):
                    raise
                logger.exception("A step of %d requests failed", len(batch))
            finally:
                self.finish([job for job, _ in batch if job.failure or job.done])

    def _run(self, batch: list[tuple[Job, int]]) -> None:
        spans = {job: job.prompt_span(count) if job.prompt_left else job.beam_span() for job, count in batch}
        spans = dict(sorted(spans.items(), key=lambda item: item[1].group))
        logits = self._model.forward(list(spans.values()), self.cache).contiguous()
        first_rows = _hand_out(logits, spans)
        _run_processors(logits, first_rows)

        singles: dict[SingleJob, int] = {}
        searches: dict[int, dict[BeamJob, int]] = defaultdict(dict)
        for job, row in first_rows.items():
            if job.request.params.return_generation_logits:  # with the processors' edits, as upstream's are
                job.step_logits.append(logits[row : row + job.logit_rows].to("cpu", copy=True))
            if isinstance(job, SingleJob) and not job.failure:
                singles[job] = row
            elif isinstance(job, BeamJob) and not job.failure:
                searches[_table_length(job)][job] = row
        self._step_singles(logits, singles)
        for length, group in searches.items():
            self._step_beams(logits, group, self._searcher(length))
        self.counts.update(f"steps.width_{width}" for width in {job.width for job in first_rows})

    def _step_singles(self, logits: Tensor, rows: dict[SingleJob, int]) -> None:
        if rows:
            best = logits[list(rows.values())].max(dim=1)
            maxima, tokens = best.values.tolist(), best.indices.tolist()
            for (job, row), highest, likeliest in zip(rows.items(), maxima, tokens, strict=True):
                job.step(logits[row], highest, likeliest)

    def _step_beams(self, logits: Tensor, rows: dict[BeamJob, int], searcher: BeamSearcher) -> None:
        for job, row in rows.items():
            options = job.search.options
            if job.chain and job.chain.runs_user_code and options.normalize and options.temperature < 1:
                own = logits[row : row + job.logit_rows]
                own.copy_(within_range(own))
        news = searcher.step(logits, [Entry(job.search, job.slot, row) for job, row in rows.items()])
        if logits.is_cuda:
            torch.cuda.current_stream(logits.device).synchronize()
        news.deliver([job.search for job in rows])
        for job in rows:
            start = len(job.request.prompt)
            job.table = searcher.state.table[job.slot, : job.width, start : start + job.steps].cpu().numpy()
            job.failure = job.search.failure

    def _searcher(self, length: int) -> BeamSearcher:
        if length not in self._searchers:
            limits = self._limits
            self._searchers[length] = BeamSearcher(
                limits.max_batch_size, limits.max_beam_width, length, self._model.device, self._vocabulary
            )
        return self._searchers[length]


def _hand_out(logits: Tensor, spans: dict[Job, Span]) -> dict[Job, int]:
    """Records the pass with its jobs. Returns the first row of each that is to take a token now."""
    first_rows, end = {}, 0
    for job, span in spans.items():
        begin, end = end, end + span.logits
        if job.prompt_left:
            job.prefilled += len(span.tokens)
            if job.keeps_context_logits:
                job.context_logits.append(logits[begin:end].to("cpu", copy=True))
            if job.prompt_left:
                continue
            job.rows, begin = None, end - 1
        first_rows[job] = begin
    return first_rows


def _run_processors(logits: Tensor, first_rows: dict[Job, int]) -> None:
    work = {job: (job.chain, row) for job, row in first_rows.items() if job.chain}
    if not work:
        return
    jobs, chains = list(work), list(work.values())
    failures = processing.run(logits, chains)
    suspects, flags = processing.check(logits, chains)
    if flags is not None:
        failures.update(itertools.compress(suspects, flags.tolist()))
    for index, failure in failures.items():
        jobs[index].failure = failure


def _table_length(job: Job) -> int:
    return max(_SHORTEST_TABLE, 1 << (len(job.request.prompt) + job.request.max_new_tokens).bit_length())
