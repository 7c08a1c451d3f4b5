"""Times `sample_async` plus `update_requests` on a GPU, beside upstream's TorchSampler.

    python scripts/bench_sampler.py

Both samplers are driven without an engine, on the same kind of requests and on rotating logits. Without the
`tensorrt_llm` wheel the requests are the stand-in's, whose Python methods are slower than the native ones.
"""

import statistics
import sys
import time
import warnings
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch
from bench_beam_step import END_ID, MAX_SEQ_LEN, PROMPT_LEN, SHAPES, rotating_logits, use_upstream
from torch.profiler import ProfilerActivity, profile

from tensorrt_llm_ext.beams.options import SearchOptions
from tensorrt_llm_ext.beams.search import Search
from tensorrt_llm_ext.overlay.needs import needs_of
from tensorrt_llm_ext.seams.source import SourceTree
from tensorrt_llm_ext.seams.state import EngineState, RequestState

LENGTHS = (16, 1000)
PLAIN_SHAPES = [(1, 32_000), (64, 128_256)]
DEVICE = "cuda"


def torch_sampler(slots, width, **settings):
    from tensorrt_llm._torch.pyexecutor.sampler import TorchSampler

    sizes = {"max_seq_len": MAX_SEQ_LEN, "max_num_sequences": slots, "max_beam_width": width}
    return TorchSampler(TorchSampler.Args(max_draft_len=0, max_total_draft_tokens=0, **sizes, **settings))


def without_flashinfer(slots, width):
    """TorchSampler's faster way with beams: by default it samples each beam request on its own."""
    return torch_sampler(slots, width, disable_flashinfer_sampling=True)


def our_sampler(slots, width):
    import tensorrt_llm
    from tensorrt_llm.mapping import Mapping

    from tensorrt_llm_ext.patches.beam_sampler.sampler import MixedWidthSampler

    for function in needs_of("beam_sampler").shaped:
        function.pick(SourceTree(Path(tensorrt_llm.__path__[0])))
    engine = SimpleNamespace(
        ext=EngineState(served=True, has_rows=True),
        llm_args=SimpleNamespace(max_beam_width=width, disable_overlap_scheduler=True),
        max_seq_len=MAX_SEQ_LEN,
        mapping=Mapping(),
        input_ids_cuda=torch.empty(0, device=DEVICE),
    )
    return MixedWidthSampler(torch_sampler(slots, 1), engine)


class Run:
    """A batch of requests of one width on a sampler, past their first token."""

    def __init__(self, sampler, batch, width, inputs):
        from tensorrt_llm import SamplingParams
        from tensorrt_llm._torch.pyexecutor.llm_request import LlmRequest, LlmRequestState, SamplingConfig
        from tensorrt_llm._torch.pyexecutor.scheduler import ScheduledRequests

        self.sampler, self.width, self.inputs = sampler, width, inputs
        params = SamplingParams(n=width, best_of=width, use_beam_search=width > 1)
        self.requests = [
            LlmRequest(
                request_id=slot,
                seq_slot=slot,
                max_new_tokens=MAX_SEQ_LEN - PROMPT_LEN,
                input_tokens=[1] * PROMPT_LEN,
                sampling_config=SamplingConfig(params._get_sampling_config()),
                is_streaming=False,
                end_id=END_ID,
            )
            for slot in range(batch)
        ]
        for request in self.requests:
            request.ext = RequestState(width)
            if hasattr(sampler, "plain") and width > 1:
                request.ext.search = Search(
                    SearchOptions(width, width, END_ID), PROMPT_LEN, request.py_max_new_tokens
                )
                sampler._state.searches.watch(request.ext.search)
        context, self.batch = ScheduledRequests(), ScheduledRequests()
        context.context_requests = self.batch.generation_requests = self.requests
        state = sampler.sample_async(context, {"logits": next(inputs)[:batch]}, list(range(batch + 1)))
        for request in self.requests:
            request.move_to_next_context_chunk()
            request.state = LlmRequestState.GENERATION_IN_PROGRESS
        sampler.update_requests(state)

    def sample(self):
        return self.sampler.sample_async(self.batch, {"logits": next(self.inputs)}, [0])

    def step_us(self):
        torch.cuda.synchronize()
        start = time.perf_counter()
        self.sampler.update_requests(self.sample())
        return (time.perf_counter() - start) * 1e6

    def grow_to(self, length):
        """TorchSampler takes its lengths from the requests, so its slow steps needn't all be run."""
        while (request := self.requests[0]).py_decoding_iter < length:
            if request.ext.search:
                self.step_us()
                continue
            for request in self.requests:
                request.add_new_tokens([3] * self.width)
                request.py_decoding_iter += 1
        assert not any(request.is_finished for request in self.requests)

    def copies_and_syncs(self):
        """Of one `sample_async`: copies from the device to the host, and waits for the device."""
        with (
            profile(activities=[ProfilerActivity.CUDA]) as trace,
            warnings.catch_warnings(record=True) as seen,
        ):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            state = self.sample()
            torch.cuda.set_sync_debug_mode("default")
        self.sampler.update_requests(state)
        events = Counter(event.name for event in trace.events())
        copies = sum(count for name, count in events.items() if "Memcpy DtoH" in name)
        return f"{copies}, {sum('called a synchronizing' in str(warning.message) for warning in seen)}"


def medians(runs, repeats):
    """The runs take turns, so that they meet the same drift."""
    times = [[run.step_us() for run in runs] for _ in range(3 + repeats)]
    return [statistics.median(column) for column in zip(*times[3:], strict=True)]


def beams():
    print(
        "| shape | tokens | TorchSampler, µs | without FlashInfer | ours | speed-up | copies, syncs of each |"
    )
    for batch, width, vocab in SHAPES:
        inputs = rotating_logits(batch * width, vocab)
        makers = (torch_sampler, without_flashinfer, our_sampler)
        runs = [Run(make(batch, width), batch, width, inputs) for make in makers]
        for length in LENGTHS:
            for run in runs:
                run.grow_to(length)
            default, faster, ours = (medians([run], 20)[0] for run in runs)
            print(
                f"| {batch} × {width} × {vocab:,} | {length:,} | {default:,.0f} | {faster:,.0f} |",
                f"{ours:,.0f} | {min(default, faster) / ours:.1f}× |",
                *(f"{run.copies_and_syncs()} |" for run in runs),
            )


def plain():
    print("| width 1 | TorchSampler, µs | another | ours, max_beam_width=1 | ours, max_beam_width=8 |")
    for batch, vocab in PLAIN_SHAPES:
        inputs = rotating_logits(batch, vocab)
        makers = [(torch_sampler, 1), (torch_sampler, 1), (our_sampler, 1), (our_sampler, 8)]
        base, *others = medians([Run(make(batch, limit), batch, 1, inputs) for make, limit in makers], 300)
        print(f"| {batch} × {vocab:,} | {base:,.0f} |", *(f"{us / base - 1:+.1%} |" for us in others))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU.")
    use_upstream()
    print(torch.cuda.get_device_name())
    beams()
    plain()
