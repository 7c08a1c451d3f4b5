"""Whole engines under mixed traffic, beside upstream alone.

    python scripts/bench_traffic.py [--host source] [--layers 8] [--requests 80] [--plain-only]

The model is a Llama with seeded random weights. All requests are submitted at once, with 32 prompt tokens and
32 new ones each, so a latency includes the wait in the queue. Figures are medians over several runs,
after a warm-up.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import torch
import transformers

from tensorrt_llm_ext.scheduling import rotation
from tests.harness import hosts, models
from tests.harness.engines import Engine, EnginePool
from tests.harness.requests import Request, generate

LIMITS = {
    "max_batch_size": 16,
    "max_num_tokens": 512,
    "max_seq_len": 96,
    "kv_cache_config": {"enable_block_reuse": False},
    "cuda_graph_config": {"batch_sizes": [1, 2, 4, 8, 16], "enable_padding": True},
}
UNCHECKED = {"TLLM_EXT_CHECK": "0"}
ENGINES = {
    # Without FlashInfer, TorchSampler batches its beam requests, and is several times faster.
    "upstream, width 8": {
        "overlay": False,
        "sampler_type": "TorchSampler",
        "disable_flashinfer_sampling": True,
    },
    "upstream, width 1": {"overlay": False, "max_beam_width": 1},
    "upstream again": {"overlay": False, "max_beam_width": 1},
    "ours": {"env": UNCHECKED},
    "ours, max_beam_width=1": {"env": UNCHECKED, "max_beam_width": 1},
    "ours, graphs at all widths": {"env": UNCHECKED | {"TLLM_EXT_GRAPH_WIDTHS": "1,2,3,4,5,6,7,8"}},
    "ours, riding in width 8": {"env": UNCHECKED | {"TLLM_EXT_RIDE_WIDTHS": "8"}},
}
PLAIN = ("upstream, width 1", "upstream again", "ours, max_beam_width=1", "ours")


def save_model(folder, layers):
    shape = {
        "hidden_size": 1024,
        "intermediate_size": 2816,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    }
    config = transformers.LlamaConfig(vocab_size=32000, num_hidden_layers=layers, eos_token_id=0, **shape)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    models.tokenizer("llama").save_pretrained(folder)


def traffic(widths, run_as):
    """Requests that want these widths, each run as `run_as(width)` spells it, and which of them are plain."""
    fields = {"max_tokens": 32, "ignore_eos": True, "detokenize": False}
    requests = [
        Request(models.prompt(seed, 32), **run_as(width), **fields) for seed, width in enumerate(widths)
    ]
    return requests, {tuple(r.prompt) for r, width in zip(requests, widths, strict=True) if width == 1}


def own_width(width):
    return {"width": width}


def at_width_8(width):
    return {"width": 8, "n": width}


def serve(llm, requests, plain_prompts, most_plain_passes):
    """Requests per second. In ms: the wide and the plain ones' median latency, and the plain ones' median and
    p99 gap between tokens."""
    executor, times = llm._executor.engine, {}
    update = executor._update_requests

    def timed_update(state, *args):
        update(state, *args)
        now = time.perf_counter()
        for request in state.scheduled_requests.all_requests():
            times.setdefault(request, []).append(now)

    with (
        mock.patch.object(executor, "_update_requests", timed_update),
        mock.patch("tensorrt_llm_ext.scheduling.rotation.MOST_PLAIN_PASSES", most_plain_passes),
    ):
        start = time.perf_counter()
        answers = generate(llm, requests)
        seconds = time.perf_counter() - start
    assert all(len(answer.tokens[0]) == 32 for answer in answers)
    plain, wide = [], []
    for request, seen in times.items():
        (plain if tuple(request.get_tokens(0)[:32]) in plain_prompts else wide).append(seen)
    gaps = np.concatenate([np.diff(seen) for seen in plain]) * 1e3
    latencies = [
        statistics.median([seen[-1] - start for seen in kind] or [0]) * 1e3 for kind in (wide, plain)
    ]
    return len(requests) / seconds, *latencies, *np.percentile(gaps, [50, 99])


def reserved_mib(llm):
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() / 2**20


def start_engines(stack, host, folder, names):
    """Each engine gets a process, in which a tiny one has paid for the imports and compiled the kernels."""
    pools = {name: stack.enter_context(contextlib.closing(EnginePool())) for name in names}
    with ThreadPoolExecutor(len(names)) as threads:
        before = list(
            threads.map(lambda name: pools[name].get(host, **ENGINES[name]).call(reserved_mib), names)
        )
    engines = {name: pools[name].get(host, folder, **LIMITS, **ENGINES[name]) for name in names}
    print(f"{'engine':28}{'start-up s':>12}{'device MiB':>12}")
    for (name, engine), baseline in zip(engines.items(), before, strict=True):
        start = time.perf_counter()
        memory = engine.call(reserved_mib) - baseline
        print(f"{name:28}{time.perf_counter() - start:12.2f}{memory:12.0f}")
    return engines


class Row(NamedTuple):
    engine: Engine
    #: Spells a width as the fields of a request.
    run_as: Callable = own_width
    most_plain_passes: int = rotation.MOST_PLAIN_PASSES


def compare(title, widths, rows, runs):
    """`rows` maps labels to `Row`s. They take turns, run by run."""
    found = {label: [] for label in rows}
    for _ in range(1 + runs):
        for label, row in rows.items():
            found[label].append(row.engine.call(serve, *traffic(widths, row.run_as), row.most_plain_passes))
    print(f"\n{title:32}{'requests/s':>12}{'wide ms':>9}{'plain ms':>10}{'gap ms':>9}{'p99 gap':>9}")
    for label, results in found.items():
        rate, wide, plain, gap, worst = np.median(results[1:], axis=0)
        print(f"{label:32}{rate:12.1f}{wide:9.0f}{plain:10.0f}{gap:9.1f}{worst:9.1f}", flush=True)


def compare_mixed(engines, requests):
    rows = {
        "upstream, width 8": Row(engines["upstream, width 8"], at_width_8),
        "ours": Row(engines["ours"]),
    }
    alternating = {"ours, strictly alternating": Row(engines["ours"], most_plain_passes=1)}
    compare("80% plain, 20% width 8", [1, 1, 1, 1, 8] * (requests // 5), rows | alternating, 9)
    rows |= {name: Row(engines[name]) for name in ("ours, graphs at all widths", "ours, riding in width 8")}
    compare("widths 1 to 8 in equal parts", list(range(1, 9)) * (requests // 16), rows, 3)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--host", choices=hosts.TRTLLM_HOSTS, default="source")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--requests", type=int, default=80)
    parser.add_argument("--plain-only", action="store_true", help="skip the mixed traffic")
    args = parser.parse_args()
    if reason := hosts.why_absent(args.host):
        parser.error(reason)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        save_model(folder, args.layers)
        engines = start_engines(stack, args.host, folder, PLAIN if args.plain_only else list(ENGINES))
        if not args.plain_only:
            compare_mixed(engines, args.requests)
        compare("plain only", [1] * args.requests, {name: Row(engines[name]) for name in PLAIN}, 31)


if __name__ == "__main__":
    main()
