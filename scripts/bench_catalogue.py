"""Milliseconds to change a large `Choice`, beside building it anew.

python scripts/bench_catalogue.py [--items 1000000] [--changes 20000]
"""

import argparse
import statistics
import time

import numpy as np

from tensorrt_llm_ext.processors import Choice


def timed(function, *arguments):
    start = time.process_time()
    result = function(*arguments)
    return result, (time.process_time() - start) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--items", type=int, default=1_000_000, help="of four tokens each")
    parser.add_argument("--changes", type=int, default=20_000, help="each removes 10 items or adds 10")
    options = parser.parse_args()
    random = np.random.default_rng(0)
    items = random.integers(0, 256, (options.items, 4)).tolist()
    choice, building = timed(Choice, items)
    print(f"Building from {options.items:,} items: {building:,.0f}")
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
