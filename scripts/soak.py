"""Random widths, lengths, processors, guides, stops, streams and embeddings, with aborts and bad inputs.

    python scripts/soak.py [--host source] [--requests 2000] [--seed 0] [--tp 2] [--pp 2]

It fails unless every request gets one answer, every good one equals `transformers`, and no block, slot,
search or processor state is left after any round. It prints the memory after each round, and at the end the
time per token with a short queue and with one ten times as long.
"""

import argparse
import contextlib
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.harness import hosts
from tests.harness.engines import EnginePool
from tests.integration import soak

ROUND = 200
SHORT_QUEUE = 40
HOUR = 3600


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--host", choices=hosts.HOSTS, default="source")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    args = parser.parse_args()
    if reason := hosts.why_absent(args.host):
        parser.error(reason)

    outcomes = Counter()
    with contextlib.closing(EnginePool()) as engines:
        ranks = {"tensor_parallel_size": args.tp, "pipeline_parallel_size": args.pp}
        engine = engines.get(args.host, **soak.ENGINE, **(ranks if args.tp * args.pp > 1 else {}))
        for done in range(0, args.requests, ROUND):
            count = min(ROUND, args.requests - done)
            outcomes += soak.run_round(engine, f"{args.seed}/{done}", count, HOUR)
            resident, objects = engine.call(soak.memory)
            print(f"{done + count:5} requests: {resident / 2**20:7.1f} MiB, {objects} objects", flush=True)
        for outcome, count in sorted(outcomes.items()):
            print(f"{count:5} {outcome}")
        for length in (SHORT_QUEUE, 10 * SHORT_QUEUE):
            seconds = engine.call(soak.seconds_per_token, length, deadline=HOUR)
            print(f"{length:5} queued: {seconds * 1000:.2f} ms of processor time per token")


if __name__ == "__main__":
    main()
