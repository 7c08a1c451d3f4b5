"""Milliseconds to change a large `Choice`, beside building it anew.

python scripts/bench_catalogue.py [--items 1000000] [--changes 20000] [--model DIR]

With --model it times requests on TensorRT-LLM instead: with that `Choice`, with a small one, and with none.
"""

import argparse
import statistics
import time
from unittest import mock

import numpy as np

from tensorrt_llm_ext.processors import Choice


def timed(function, *arguments):
    start = time.process_time()
    result = function(*arguments)
    return result, (time.process_time() - start) * 1e3


def time_requests(model, choice, items):
    from tensorrt_llm import LLM, SamplingParams

    def request(processor):
        params = SamplingParams(max_tokens=1, logits_processor=processor)
        start = time.perf_counter()
        result = llm.generate_async([1, 2, 3], params)
        submitted = time.perf_counter()
        result.result()
        return (submitted - start) * 1e3, (time.perf_counter() - start) * 1e3

    def sent_whole(processor):
        with mock.patch.object(Choice, "by_reference", lambda self: self):
            return request(processor)

    small, pruned = Choice(items[:10]), choice.without(items[:100])
    cases = {
        "no processor": lambda: request(None),
        "10 items": lambda: request(small),
        "all items": lambda: request(choice),
        "all but 100": lambda: request(pruned),
        "all items, sent whole": lambda: sent_whole(choice),
    }
    sizes = {"max_batch_size": 2, "max_num_tokens": 64, "max_seq_len": 64, "cuda_graph_config": None}
    with LLM(model, kv_cache_config={"max_tokens": 1024}, **sizes) as llm:
        request(small)
        print("The first request with all items: submit {:.2f}, answer {:.2f}".format(*request(choice)))
        rounds = [[case() for case in cases.values()] for _ in range(21)]
    for name, (submit, answer) in zip(cases, np.median(rounds, axis=0), strict=True):
        print(f"{name}: submit {submit:.2f}, answer {answer:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--items", type=int, default=1_000_000, help="of four tokens each")
    parser.add_argument("--changes", type=int, default=20_000, help="each removes 10 items or adds 10")
    parser.add_argument("--model", help="a checkpoint with at least 256 tokens")
    options = parser.parse_args()
    random = np.random.default_rng(0)
    items = random.integers(0, 256, (options.items, 4)).tolist()
    choice, building = timed(Choice, items)
    print(f"Building from {options.items:,} items: {building:,.0f}")
    if options.model:
        return time_requests(options.model, choice, items)
    for count in (10, 1000):
        times = [timed(choice.without, items[start : start + count])[1] for start in range(11)]
        print(f"Without {count:,}: {statistics.median(times):.2f}")

    times = []
    for index in range(options.changes):
        if index % 2:
            choice, spent = timed(choice.including, random.integers(0, 256, (10, 4)).tolist())
        else:
            choice, spent = timed(choice.without, items[5 * index : 5 * index + 10])
        times.append(spent)
    mean, longest = statistics.mean(times), max(times)
    print(f"{options.changes:,} changes of 10 items: mean {mean:.2f}, longest {longest:,.0f}")


if __name__ == "__main__":
    main()
