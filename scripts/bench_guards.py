"""What the launch guards add to a step, beside the step itself.

    python scripts/bench_guards.py [--host source] [--model llama] [--batch 8]

On the `source` host a step is CPU work, so a second peer is shown that is the same on any device: the time
that upstream's Python takes to build the same pass's inputs. Times are medians over full generation passes.
"""

import argparse
import contextlib
import itertools
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.harness import hosts, models
from tests.harness.engines import EnginePool
from tests.harness.requests import Request, generate
from tests.integration.engine_state import executor_of

NEW_TOKENS = 24


def measure(llm, batch_size, width, checks_values):
    """Microseconds: the guard, the building of inputs, and the whole step."""
    from tensorrt_llm_ext.seams.schedule import LAUNCHING  # the engine's, not a pickled copy

    executor = executor_of(llm)
    engine, spans = executor.model_engine, ([], [])

    def timing(function, batch_index, found):
        def timed(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            if len(args[batch_index].generation_requests) >= batch_size:
                found.append((start, time.perf_counter() - start))
            return result

        return timed

    requests = [
        Request(models.prompt(seed), width, max_tokens=NEW_TOKENS, ignore_eos=True)
        for seed in range(batch_size)
    ]
    with (
        mock.patch.object(executor.ext.limits, "checks_values", checks_values),
        mock.patch.object(LAUNCHING, "handlers", [timing(*LAUNCHING.handlers, 1, spans[0])]),
        mock.patch.object(engine, "_prepare_tp_inputs", timing(engine._prepare_tp_inputs, 0, spans[1])),
    ):
        generate(llm, requests)
    starts = [start for start, _ in spans[0]]
    steps = [later - earlier for earlier, later in itertools.pairwise(starts)]
    durations = [[duration for _, duration in found] for found in spans]
    return [statistics.median(seconds) * 1e6 for seconds in (*durations, steps)]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--host", choices=hosts.TRTLLM_HOSTS, default="source")
    parser.add_argument("--model", default="llama", help='"llama" (tiny), "smollm2", or a folder')
    parser.add_argument("--batch", type=int, default=8)
    args = parser.parse_args()
    if reason := hosts.why_absent(args.host):
        parser.error(reason)

    print("requests width  checks  guard (us)  inputs (us)  step (us)  guard/step")
    with contextlib.closing(EnginePool()) as engines:
        sizes = {"max_batch_size": args.batch, "max_num_tokens": max(256, 16 * args.batch), "max_seq_len": 64}
        engine = engines.get(args.host, args.model, kv_cache_config={"max_tokens": 512 * args.batch}, **sizes)
        for size, width, values in [(1, 8, False), (args.batch, 8, False), (args.batch, 8, True)]:
            guard, inputs, step = engine.call(measure, size, width, values)
            checks = "values" if values else "shapes"
            print(
                f"{size:8} {width:5}  {checks} {guard:11.1f} {inputs:12.0f} {step:10.0f} {guard / step:11.2%}"
            )


if __name__ == "__main__":
    main()
