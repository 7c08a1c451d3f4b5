"""Random widths, lengths, processors, guides, stops, streams and embeddings, with aborts and bad inputs.

    python scripts/soak.py [--host source] [--requests 2000] [--seed 0] [--tp 2] [--pp 2]

It fails unless every request gets one answer, every good one equals `transformers`, and no block, slot,
search or processor state is left on any rank after any round. It prints each fault with the command that
replays its round, the memory after each round, and at the end the time per token with a short queue and with
one ten times as long.
"""

import argparse
import contextlib
import io
import json
import shlex
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch

from tests.harness import hosts
from tests.harness.engines import EnginePool
from tests.harness.processes import EngineError
from tests.integration import soak

ROUND = 200
SHORT_QUEUE = 40
#: Seconds. A round that takes longer is taken for a hang, and each rank's stack is printed.
DEADLINE = 900


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--host", choices=hosts.HOSTS, default="source")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    parser.add_argument("--start", type=int, default=0, help="skip this many requests")
    parser.add_argument("--engine", type=json.loads, default={}, help="more arguments of LLM, as JSON")
    args = parser.parse_args()
    if reason := hosts.why_absent(args.host):
        parser.error(reason)

    torch.set_num_threads(1)  # more only slow the tiny model down
    arguments = soak.ENGINE | args.engine
    if args.tp * args.pp > 1:
        arguments |= {"tensor_parallel_size": args.tp, "pipeline_parallel_size": args.pp}
    outcomes, is_sound, end = Counter(), True, args.start + args.requests
    with contextlib.closing(EnginePool()) as engines:
        engine = engines.get(args.host, **arguments)
        for done in range(args.start, end, ROUND):
            count, began = min(ROUND, end - done), time.monotonic()
            replay = shlex.join([*sys.argv, "--start", str(done), "--requests", str(count)])
            try:
                with contextlib.redirect_stdout(io.StringIO()):  # the engine logs each bad request
                    found, faults = soak.run_round(engine, f"{args.seed}/{done}", count, DEADLINE)
            except EngineError as error:
                sys.exit(f"{error}\nReplay: python {replay}")
            outcomes += found
            if faults:
                is_sound = False
                print(*faults, f"Replay: python {replay}", sep="\n")
            resident, objects = engine.call(soak.memory)
            seconds = time.monotonic() - began
            print(
                f"{done + count:5} requests: {resident / 2**20:7.1f} MiB, {objects} objects, {seconds:.0f} s"
            )
            sys.stdout.flush()
        for outcome, count in sorted(outcomes.items()):
            print(f"{count:5} {outcome}")
        for length in (SHORT_QUEUE, 10 * SHORT_QUEUE) if is_sound and not args.start else ():
            seconds = engine.call(soak.seconds_per_token, length, deadline=DEADLINE)
            print(f"{length:5} queued: {seconds * 1000:.2f} ms of processor time per token")
    sys.exit(0 if is_sound else "Some requests were wrong, or left something behind.")


if __name__ == "__main__":
    main()
