"""Times one whole beam step on a GPU, beside upstream's `beam_search_sampling_batch`.

    python scripts/bench_beam_step.py [--generated 16]

Ours is `BeamSearcher.step`, with its Python and its news on the host. Each figure is the median wall time
from an idle GPU to an idle GPU, over inputs that rotate through several times the L2 cache.
"""

import argparse
import itertools
import statistics
import sys
import time
from pathlib import Path

import torch

import tensorrt_llm_ext
from tensorrt_llm_ext.beams.options import SearchOptions
from tensorrt_llm_ext.beams.search import Search
from tensorrt_llm_ext.beams.searcher import BeamSearcher, Entry

#: (batch, width, vocabulary)
SHAPES = [(1, 4, 32_000), (8, 8, 128_256), (64, 8, 128_256), (32, 32, 151_808), (4, 128, 151_808)]
WIDE_SHAPES = [(8, 512, 8_192), (2, 1024, 151_936), (1, 2048, 32_768)]
MAX_SEQ_LEN, PROMPT_LEN, END_ID, REPEATS = 4096, 64, 2, 60


def use_upstream():
    """Makes `tensorrt_llm` importable: the wheel, or else upstream's source over the stand-in."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tests import standin
    from tests.harness import hosts

    tensorrt_llm_ext.uninstall()  # the peer is upstream as it ships
    if hosts.why_absent("wheel"):
        standin.activate()


def rotating_logits(rows, vocab, skew=0.0):
    """Endless float32 [rows, vocab]. With `skew` the best tokens crowd at low ids, as a real model's do."""
    count = max(3, -(-4 * torch.cuda.get_device_properties(0).L2_cache_size // (rows * vocab * 4)))
    generator = torch.Generator("cuda").manual_seed(0)
    logits = torch.randn(count, rows, vocab, device="cuda", generator=generator).mul_(3)
    logits -= skew * torch.arange(1, vocab + 1, device="cuda").log()
    logits[:, :, END_ID] = -100  # so that no search ends
    return itertools.cycle(logits.unbind())


def wall_us(call, after=lambda result: None):
    times = []
    for _ in range(5 + REPEATS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        after(result)
    return statistics.median(times[5:]) * 1e6


def read_bandwidth():
    """Bytes per µs that a large copy moves, reads and writes together."""
    source = torch.randn(2**29, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / wall_us(lambda: target.copy_(source))


def time_ours(batch, width, inputs, generated, changing=False):
    """With `changing` no step has the same batch as the one before."""
    searcher = BeamSearcher(batch, width, MAX_SEQ_LEN, torch.device("cuda"))
    options = SearchOptions(width, width, END_ID)
    searches = [Search(options, PROMPT_LEN, MAX_SEQ_LEN - PROMPT_LEN) for _ in range(batch)]
    entries = [Entry(search, slot, slot * width) for slot, search in enumerate(searches)]

    def step():
        return searcher.step(next(inputs), entries)

    def deliver(news):
        news.deliver(searches)
        if changing:
            searcher._plans.clear()

    for _ in range(generated):
        news = step()
        torch.cuda.synchronize()
        deliver(news)
    result = wall_us(step, deliver)
    assert not any(search.done for search in searches)
    assert all(searcher._triton_steps.values()), "the Triton step did not run"
    return result


def time_upstream(batch, width, inputs, generated):
    from tensorrt_llm._torch.pyexecutor.sampling_utils import BeamSearchMetadata, beam_search_sampling_batch

    def zeros(*shape, dtype=torch.int32):
        return torch.zeros(batch, *shape, dtype=dtype, device="cuda")

    metadata = BeamSearchMetadata(
        cache_indirection=zeros(width, MAX_SEQ_LEN),
        cache_indirection_buffer=zeros(width, MAX_SEQ_LEN),
        cum_log_probs=zeros(width, dtype=torch.float32),
        new_log_probs=zeros(width, dtype=torch.float32),
        seq_slots=torch.arange(batch, device="cuda"),
        seq_lens=zeros() + PROMPT_LEN + generated,
        finished_beams=zeros(width),
        predecessor_beams=zeros(width),
        end_ids=zeros() + END_ID,
    )
    # Its cheapest form: no temperature, and no probabilities returned.
    settings = {"beam_width_in": width, "beam_width_out": width, "temperature": None, "return_probs": False}
    return wall_us(lambda: beam_search_sampling_batch(next(inputs), beam_search_args=metadata, **settings))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--generated", type=int, default=16, help="tokens before the first timed step")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU.")
    use_upstream()
    bandwidth = read_bandwidth()
    print(f"{torch.cuda.get_device_name()}, {bandwidth / 1e6:.2f} TB/s, {args.generated} tokens")
    print("| shape | upstream, µs | ours | speed-up | floor | ours / floor | skewed logits | changed batch |")
    with torch.inference_mode():
        for batch, width, vocab in SHAPES + WIDE_SHAPES:
            inputs = rotating_logits(batch * width, vocab)
            upstream = time_upstream(batch, width, inputs, args.generated)
            ours = time_ours(batch, width, inputs, args.generated)
            changing = time_ours(batch, width, inputs, args.generated, changing=True)
            skewed = time_ours(batch, width, rotating_logits(batch * width, vocab, skew=2.0), args.generated)
            floor = batch * width * vocab * 4 / bandwidth
            name = f"{batch} × {width:,} × {vocab:,}"
            print(
                f"| {name} | {upstream:,.0f} | {ours:.0f} | {upstream / ours:.1f}× | {floor:.1f} "
                f"| {ours / floor:.2f} | {skewed:.0f} | {changing:.0f} |"
            )


if __name__ == "__main__":
    main()
