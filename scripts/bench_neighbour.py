"""The longest gap between a plain stream's tokens, beside the worst legal request of each kind.

    python scripts/bench_neighbour.py [--host source] [--without-overlay]

The model is the tests' tiny one, so that a pass hides as little as possible. Each request is submitted once
the plain stream has begun, and the stream runs until that request has been answered.
"""

import argparse
import contextlib
import sys
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np

from tests.harness import Request, hosts, models, sampling_params
from tests.harness.engines import EnginePool

STEPS = 24
KINDS = {
    "Nothing unusual": {},
    "1,024 stop strings": {"stop": [f"{number:063} " for number in range(1024)]},
    "A stop string of 65,536 bytes": {"stop": "e " * 32_768},
    "262,144 stop tokens": {"stop_token_ids": list(range(1000, 263_144))},
    "262,144 banned tokens": {"bad_token_ids": [*range(1, 257)] * 1024},
    "16,384 banned strings": {"bad": [f"{number:016}" for number in range(16_384)]},
    "`logprobs` of the whole vocabulary": {"logprobs": models.VOCAB_SIZE},
    "A stream with `logprobs=20`": {"logprobs": 20},
}


def gaps_beside(llm, request):
    """In milliseconds: on the clock, and in processor time, which other programs disturb less."""

    def serve():
        params = sampling_params(llm, **request.fields)
        llm.generate_async(request.prompt, params, streaming=True).result()

    other, times = threading.Thread(target=serve), []
    while len(times) <= STEPS or other.is_alive():  # one stream may end before a large request is checked
        plain = llm.generate_async(
            [1, 2], sampling_params(llm, max_tokens=150, ignore_eos=True), streaming=True
        )
        for _ in plain:
            times.append((time.perf_counter(), time.process_time()))
            if len(times) == 2:
                other.start()
            elif len(times) > STEPS and not other.is_alive() and not plain.finished:
                plain.abort()
    other.join()
    return (np.diff(times[1:], axis=0) * 1e3).T


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--host", choices=hosts.TRTLLM_HOSTS, default="source")
    parser.add_argument("--without-overlay", action="store_true", help="also upstream alone, where it ends")
    options = parser.parse_args()
    print("| Beside | Engine | Width | Median gap, ms | Longest | Median, processor time | Longest |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with contextlib.closing(EnginePool()) as engines:
        runs = [("overlay", engines.get(options.host), width, list(KINDS)) for width in (1, 8)]
        if options.without_overlay:
            upstream = engines.get(options.host, overlay=False, max_beam_width=1)
            runs.append(("upstream", upstream, 1, list(KINDS)[:2]))
        for label, engine, width, names in runs:
            engine.call(gaps_beside, Request(models.prompt(0), width, max_tokens=STEPS, stop="warm up"))
            for name in names:
                gaps = engine.call(
                    gaps_beside, Request(models.prompt(1), width, max_tokens=STEPS, **KINDS[name])
                )
                cells = (f"{pick(each):,.0f}" for each in gaps for pick in (np.median, np.max))
                print(f"| {name} | {label} | {width} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
