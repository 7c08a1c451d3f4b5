"""What large stop settings and a stream cost one beam search, beside a search without them.

    python scripts/bench_stops.py [--device cuda] [--steps 32] [--stream-steps 500 2000]

The logits are random, and the time is the search's alone. An engine's first stop string also indexes its
vocabulary, which has a row of its own.
"""

import argparse
import statistics
import time

import torch
import transformers

from tensorrt_llm_ext.beams.options import SearchOptions
from tensorrt_llm_ext.beams.search import Search
from tensorrt_llm_ext.beams.searcher import BeamSearcher, Entry
from tensorrt_llm_ext.vocabulary import Vocabulary

WIDTH = 8
CASES = {
    "Nothing": {},
    "An engine's first stop string": {"stop_strings": ("\n\n\n",)},
    "Another": {"stop_strings": ("\n\nUser:",)},
    "500 stop strings": {"stop_strings": tuple(f" speaker {number}:" for number in range(500))},
    "One of 65,536 bytes": {"stop_strings": ("e " * 32_768,)},
    "32,000 stop tokens": {"stop_token_ids": tuple(range(1000, 33_000))},
}


def milliseconds(fields, steps, vocabulary, size, device, streams=False):
    """Per step. The first includes starting the search."""
    torch.manual_seed(0)
    searcher, times = BeamSearcher(1, WIDTH, steps + 2, device, vocabulary), []
    searcher.warm_up(torch.float32)
    for step in range(steps):
        logits = 4 * torch.randn(WIDTH, size, device=device)
        logits[:, list(fields.get("stop_token_ids", ()))] -= 100
        start = time.perf_counter()
        if step == 0:
            search = Search(SearchOptions(WIDTH, WIDTH, **fields), 1, steps + 1, vocabulary)
        news = searcher.step(logits, [Entry(search, 0, 0)])
        if device.type == "cuda":
            torch.cuda.synchronize()
        news.deliver([search])
        if streams:
            start = time.perf_counter()
            search.prefix(search.settled_length())
        times.append((time.perf_counter() - start) * 1e3)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--stream-steps", type=int, nargs="+", default=[500, 2000])
    options = parser.parse_args()
    vocabulary = Vocabulary(transformers.AutoTokenizer.from_pretrained(options.tokenizer))

    print("| Request | Median step, ms | Longest step, ms |\n|---|--:|--:|")
    for name, fields in CASES.items():
        times = milliseconds(fields, options.steps, vocabulary, len(vocabulary.tokenizer), options.device)
        print(f"| {name} | {statistics.median(times):,.1f} | {max(times):,.1f} |", flush=True)
    for steps in options.stream_steps:
        times = milliseconds({"logprobs": 20}, steps, None, 100, options.device, streams=True)
        print(f"Reading a stream of {steps:,} steps with logprobs=20: {sum(times):,.0f} ms in all")


if __name__ == "__main__":
    main()
