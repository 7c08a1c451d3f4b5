"""What it costs on a GPU to give each beam its parent's cache, beside a step of a model of Llama-8B's shape.

    python scripts/bench_inheritance.py

The step is the model's matrix products alone, in a CUDA graph, so a real step takes longer. The beams come
from a search on random logits, over two blocks. Times are in µs, with the launches queued ahead.
"""

import time

import numpy as np
import torch

from tensorrt_llm_ext.beams.inheritance import Inheritance, Place
from tensorrt_llm_ext.beams.options import SearchOptions
from tensorrt_llm_ext.beams.search import Search
from tensorrt_llm_ext.beams.searcher import BeamSearcher, Entry

LAYERS, KV_HEADS, HEAD_SIZE, BLOCK_SIZE, VOCABULARY = 32, 8, 128, 32, 128256
PRODUCTS = [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)] * LAYERS + [(4096, VOCABULARY)]
PROMPT_LEN, STEPS, COLUMNS = 17, 64, 3
DEVICE = torch.device("cuda", 0)


def timed(function, *args):
    """The device's time and the host's."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(2_000_000)
    start.record()
    began = time.perf_counter()
    function(*args)
    host = time.perf_counter() - began
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3, host * 1e6


def matrix_products(weights, rows):
    inputs = {size: torch.randn(rows, size, dtype=torch.bfloat16, device=DEVICE) for size, _ in set(PRODUCTS)}

    def run():
        for weight in weights:
            torch.nn.functional.linear(inputs[weight.shape[1]], weight)

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return np.median([timed(graph.replay)[0] for _ in range(9)])


def inheriting(requests, width):
    """[steps, device or host]"""
    rows, shape = requests * width, (LAYERS, 2, KV_HEADS, BLOCK_SIZE, HEAD_SIZE)
    pool = torch.randn(rows * COLUMNS, *shape, dtype=torch.bfloat16, device=DEVICE)
    blocks = torch.randperm(rows * COLUMNS, device=DEVICE).view(1, rows, 1, COLUMNS)
    offsets = (blocks * LAYERS * 2 + torch.arange(2, device=DEVICE)[:, None]).int()
    searcher = BeamSearcher(requests, width, COLUMNS * BLOCK_SIZE, DEVICE)
    inheritance = Inheritance(searcher.state, [pool])
    searches = [Search(SearchOptions(width, width), PROMPT_LEN, STEPS + 1) for _ in range(requests)]
    entries = [Entry(search, slot, slot * width) for slot, search in enumerate(searches)]
    places, times = tuple(Place(slot, row, width) for _, slot, row in entries), []
    for _ in range(STEPS):
        news = searcher.step(3 * torch.randn(rows, VOCABULARY, device=DEVICE), entries)
        times.append(timed(inheritance, offsets.clone(), places))
        news.deliver(searches)
    return np.array(times)


def main():
    torch.manual_seed(0)
    weights = [torch.randn(out, size, dtype=torch.bfloat16, device=DEVICE) / 64 for size, out in PRODUCTS]
    print("requests width  products  inheritance: mean  share  worst  share  host")
    for requests, width in [(64, 2), (16, 8), (1, 128), (4, 128)]:
        step, (device, host) = matrix_products(weights, requests * width), inheriting(requests, width).T
        mean, worst = device.mean(), device.max()
        figures = f"{mean:18.0f} {mean / step:6.1%} {worst:6.0f} {worst / step:6.1%} {np.median(host):5.0f}"
        print(f"{requests:8} {width:5} {step:9.0f} {figures}")


if __name__ == "__main__":
    main()
