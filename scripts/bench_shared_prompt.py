"""A whole engine on wide beams, beside itself without shared-prompt attention, and without `beam_inputs`.

    STANDIN_POISON=0 STANDIN_MEMORY_GIB=70 python scripts/bench_shared_prompt.py [steps] [retrieval]

One engine serves all in turns, on a seeded random bfloat16 model of Qwen3-1.7B's shape. It runs in the
caller's process, so the caller's Python and the engine's take turns too. Figures are of the median run.
It takes about 70 GiB.
"""

import argparse
import collections
import contextlib
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import torch

from scripts.bench_traffic import MODELS, UNCHECKED, save_model
from tests.harness import hosts, models
from tests.harness.engines import EnginePool
from tests.harness.requests import Request, generate, sampling_params

#: (requests, width, prompt)
STEPS = [(16, 4, 512), (16, 8, 2048), (8, 32, 1024), (4, 128, 4096)]
NEW_TOKENS, STEP_RUNS, RUNS = 32, 7, 3
#: Retrieval: a million ids of four tokens, each from a codebook of its own.
ITEMS, CODES, ID_TOKENS, PROMPT, AT_A_TIME = 1_000_000, 256, 4, 1024, 16
#: By width, how many requests are timed.
RETRIEVALS = {128: 96, 512: 48}
LIMITS = {
    "max_batch_size": 16,
    "max_beam_width": 512,
    "max_num_tokens": 16384,
    "max_seq_len": 4160,
    "cuda_graph_config": {"batch_sizes": [8]},
    "kv_cache_config": {"enable_block_reuse": False, "max_tokens": 290_000},
}
KINDS = ("without shared_prompt", "whole", "without beam_inputs")
ARRIVALS = {"in waves": True, "one for each answer": False}


def serving(llm, kind):
    from tensorrt_llm_ext.seams.forward import FILLING_INPUTS

    state = llm._executor.engine.ext
    assert state.sharing, "this engine has no shared-prompt attention"
    return {
        "without shared_prompt": mock.patch.object(state, "sharing", None),
        "whole": contextlib.nullcontext(),
        "without beam_inputs": mock.patch.object(FILLING_INPUTS, "handlers", ()),
    }[kind]


@contextlib.contextmanager
def timing(parts, clock):
    """Gives the seconds spent in each of these (label, owner, method), less those in the others."""
    seconds, inner = collections.Counter(), [0.0]

    def timed(label, function):
        def call(*args, **kwargs):
            inner.append(0.0)
            began = clock()
            try:
                return function(*args, **kwargs)
            finally:
                spent = clock() - began
                seconds[label] += spent - inner.pop()
                inner[-1] += spent

        return call

    with contextlib.ExitStack() as stack:
        for label, owner, name in parts:
            stack.enter_context(mock.patch.object(owner, name, timed(label, getattr(owner, name))))
        yield seconds


def step_ms(llm, requests, width, prompt):
    """The median step with all requests generating, and the host's wait for the device in it."""
    fields = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "detokenize": False, "n": 1}
    batch = [Request(models.prompt(seed, prompt), width, **fields) for seed in range(requests)]
    executor, ends = llm._executor.engine, []
    update = executor._update_requests

    def note(state, *args):
        update(state, *args)
        ends.append((time.perf_counter(), seconds["wait"], len(state.scheduled_requests.generation_requests)))

    with (
        timing([("wait", torch.cuda.Event, "synchronize")], time.perf_counter) as seconds,
        mock.patch.object(executor, "_update_requests", note),
    ):
        answers = generate(llm, batch)
    assert all(len(answer.tokens[0]) == NEW_TOKENS for answer in answers)
    ends = np.array(ends)
    return 1e3 * np.median(np.diff(ends[:, :2], axis=0)[ends[1:, 2] == requests], axis=0)


def steps(llm):
    yield f"| ms of a step (and of the CPU in it) | {' | '.join(KINDS)} | Speed-up by shared_prompt |"
    for shape in STEPS:
        runs = collections.defaultdict(list)
        for kind in KINDS * STEP_RUNS:
            with serving(llm, kind):
                runs[kind].append(step_ms(llm, *shape))
        medians = [np.median(each, axis=0) for each in runs.values()]
        name = " × ".join(f"{size:,}" for size in shape)
        cells = " | ".join(f"{step:.2f} ({step - wait:.2f})" for step, wait in medians)
        yield f"| {name} | {cells} | {medians[0][0] / medians[1][0]:.2f}× |"


def retrieve(llm, params, count, in_waves=True):
    """Sends more when all are answered, or else when the oldest is. Gives latencies, and the last answer."""
    prompts = [models.prompt(seed, PROMPT) for seed in range(count)]
    waiting, latencies = collections.deque(), []
    while prompts or waiting:
        room = 0 if in_waves and waiting else AT_A_TIME - len(waiting)
        for _ in range(min(room, len(prompts))):
            waiting.append((time.perf_counter(), llm.generate_async(prompts.pop(), params)))
        sent, future = waiting.popleft()
        future.result()
        latencies.append(time.perf_counter() - sent)
    return latencies, [output.token_ids for output in future.outputs]


def retrieval(llm):
    from tensorrt_llm_ext.processors import Choice

    codes = np.random.default_rng(0).integers(CODES, size=(ITEMS, ID_TOKENS))
    items, executor = codes + 1 + CODES * np.arange(ID_TOKENS), llm._executor.engine
    choice = Choice(items.tolist(), renormalize=False)
    parts = [
        ("admit", executor, "_fetch_and_activate_new_requests"),
        ("cache", executor.resource_manager, "prepare_resources"),
        ("cache", executor.resource_manager, "free_resources"),
        ("inputs", executor.model_engine, "_prepare_inputs"),
        ("forward", executor, "_forward_step"),
        ("sample", executor, "_sample_async"),
        ("update", executor, "_update_requests"),
        ("respond", executor, "_handle_responses"),
        ("waiting", torch.cuda.Event, "synchronize"),
    ]
    for width, count in RETRIEVALS.items():
        fields = Request([], width, max_tokens=ID_TOKENS, detokenize=False, logits_processor=choice).fields
        params = sampling_params(llm, **fields)
        with syncs() as places:
            _, found = retrieve(llm, params, AT_A_TIME)
        assert len(set(map(tuple, found))) == width and (items == found[-1]).all(axis=1).any()
        yield f"\nwidth {width}; operations that wait for the device: {sorted(places) or 'none'}"
        for kind in KINDS[:2]:
            with serving(llm, kind):
                with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                    retrieve(llm, params, AT_A_TIME)
                kernels = sum(event.device_time_total for event in profile.key_averages()) / 1e3 / AT_A_TIME
                yield f"{kind}: {kernels:.1f} ms of kernels for each request"
        for arrival, in_waves in ARRIVALS.items():
            runs = collections.defaultdict(list)
            for kind in KINDS * RUNS:
                with serving(llm, kind), timing(parts, time.thread_time) as seconds:
                    began, working = time.perf_counter(), time.thread_time()
                    latencies, _ = retrieve(llm, params, count, in_waves)
                    total, seconds["caller"] = time.perf_counter() - began, time.thread_time() - working
                runs[kind].append(
                    (count / total, 1e3 * np.percentile(latencies, 99), sorted(seconds.items()))
                )
            for kind, found in runs.items():
                rate, p99, seconds = sorted(found)[RUNS // 2]
                yield (
                    f"{arrival}, {kind}: {rate:.1f} requests/s, p99 {p99:.0f} ms; CPU ms for each request: "
                    + ", ".join(f"{label} {1e3 * each / count:.1f}" for label, each in seconds)
                )


@contextlib.contextmanager
def syncs():
    """Afterwards it holds each line whose torch operation waited for the device."""
    places = set()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        yield places
        torch.cuda.set_sync_debug_mode("default")
    places |= {
        f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)
    }


def main():
    parts = {"steps": steps, "retrieval": retrieval}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default="steps", choices=parts)
    parser.add_argument("--host", choices=hosts.TRTLLM_HOSTS, default="source")
    args = parser.parse_args()
    if reason := hosts.why_absent(args.host) or (not torch.cuda.is_available() and "this needs a CUDA GPU"):
        parser.error(reason)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(EnginePool()) as pool:
        save_model(folder, MODELS["qwen3-1.7b"].config)
        engine = pool.get(args.host, folder, **LIMITS | UNCHECKED)
        for part in np.atleast_1d(args.parts):
            print(
                *engine.call(lambda llm, run: list(run(llm)), parts[part], deadline=600), sep="\n", flush=True
            )


if __name__ == "__main__":
    main()
