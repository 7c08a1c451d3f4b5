"""Width 8 at every output length from 1 to --longest, with graphs and overlap on and off.

    python scripts/sweep_lengths.py [--host source] [--longest 300]

Each answer is compared with `transformers`. On the `source` host any bad index raises.
"""

import argparse
import contextlib
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.harness import hosts
from tests.harness.engines import EnginePool
from tests.integration import length_sweep

HOUR = 3600


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--host", choices=hosts.TRTLLM_HOSTS, default="source")
    parser.add_argument("--longest", type=int, default=300)
    args = parser.parse_args()
    if reason := hosts.why_absent(args.host):
        parser.error(reason)

    shapes = length_sweep.shapes(range(1, args.longest + 1))
    # The longest prompt and the longest answer fill the window to its last position.
    max_seq_len = max(length_sweep.PROMPT_LENGTHS) + max(args.longest, 60)
    shapes.append((max(length_sweep.PROMPT_LENGTHS), args.longest))
    cache = {"max_tokens": 8 * length_sweep.WIDTH * max_seq_len}
    failed = False
    with contextlib.closing(EnginePool()) as engines:
        for name, setting in length_sweep.SETTINGS.items():
            engine = engines.get(args.host, max_seq_len=max_seq_len, kv_cache_config=cache, **setting)
            wrong = length_sweep.wrong_shapes(engine, shapes, HOUR)
            print(
                f"{name}: {len(shapes) - len(wrong)} of {len(shapes)} right", *wrong, sep="\n  ", flush=True
            )
            failed |= bool(wrong)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
