"""Whole engines under mixed traffic, beside upstream alone.

    python scripts/bench_traffic.py [--host source] [--model small] [mixed] [steps] [plain] [start-up]

The models have seeded random bfloat16 weights. All requests are submitted at once, so a latency includes the
wait in the queue. The engines take turns, and figures are medians over the runs after a warm-up.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import torch
import transformers

from tests.harness import hosts, models
from tests.harness.engines import EnginePool
from tests.harness.requests import Request, generate

NEW_TOKENS = 32
UNCHECKED = {"env": {"TLLM_EXT_CHECK": "0"}}
EVERY_WIDTH = list(range(1, 9))


class Model(NamedTuple):
    config: transformers.PretrainedConfig
    prompt_len: int
    limits: dict


def shape(layers, hidden, intermediate, heads, kv_heads, vocabulary):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "vocab_size": vocabulary}
    counts = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return sizes | counts | {"eos_token_id": 0}


MODELS = {
    "small": Model(
        transformers.LlamaConfig(**shape(4, 1024, 2816, 16, 4, 32000)),
        32,
        {
            "max_num_tokens": 512,
            "max_seq_len": 96,
            "kv_cache_config": {"enable_block_reuse": False},
            "cuda_graph_config": {"batch_sizes": [1, 2, 4, 8, 16], "enable_padding": True},
        },
    ),
    "qwen3-1.7b": Model(
        transformers.Qwen3Config(**shape(28, 2048, 6144, 16, 8, 151936), tie_word_embeddings=True),
        512,
        {
            "max_num_tokens": 8192,
            "max_seq_len": 640,
            "kv_cache_config": {"enable_block_reuse": False, "max_tokens": 49152},
        },
    ),
}
ENGINES = {
    # Without FlashInfer, TorchSampler batches its beam requests, and is several times faster.
    "upstream, width 8": {
        "overlay": False,
        "sampler_type": "TorchSampler",
        "disable_flashinfer_sampling": True,
    },
    "upstream": {"overlay": False, "max_beam_width": 1},
    "upstream again": {"overlay": False, "max_beam_width": 1},
    "upstream, 72 requests": {
        "overlay": False,
        "max_beam_width": 1,
        "max_batch_size": 72,
        "cuda_graph_config": {"enable_padding": True},
    },
    "ours": UNCHECKED,
    "ours, without shared_prompt": UNCHECKED | {"disable": ["shared_prompt"]},
    "ours, max_beam_width=1": UNCHECKED | {"max_beam_width": 1},
    "ours, max_beam_width=512": UNCHECKED | {"max_beam_width": 512},
}


def save_model(folder, config):
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    models.tokenizer("llama").save_pretrained(folder)
    torch.cuda.empty_cache()


def serve(llm, requests):
    """Requests per second. In ms: the median latency, the median step with all requests generating, and the
    median and p99 gap between the tokens of requests that return one sequence."""
    executor, times, steps = llm._executor.engine, {}, []
    update = executor._update_requests

    def timed_update(state, *args):
        update(state, *args)
        now = time.perf_counter()
        steps.append((now, len(state.scheduled_requests.generation_requests)))
        for request in state.scheduled_requests.all_requests():
            times.setdefault(request, []).append(now)

    with mock.patch.object(executor, "_update_requests", timed_update):
        start = time.perf_counter()
        answers = generate(llm, requests)
        seconds = time.perf_counter() - start
    assert all(len(answer.tokens[0]) == NEW_TOKENS for answer in answers)
    plain = {tuple(request.prompt) for request in requests if request.fields.get("n", 1) == 1}
    gaps = [
        np.diff(seen) for one, seen in times.items() if tuple(one.get_tokens(0)[: one.prompt_len]) in plain
    ]
    ends, sizes = np.array(steps).T
    step = np.median(np.diff(ends)[sizes[1:] == sizes.max()])
    latency = statistics.median(seen[-1] - start for seen in times.values())
    return len(requests) / seconds, *1e3 * np.array(
        [latency, step, *np.percentile(np.concatenate(gaps), [50, 99])]
    )


def reserved_mib(llm):
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() / 2**20


class Bench:
    def __init__(self, stack, host, model, names):
        """Each engine gets a process, in which a tiny one pays for the imports and compiles the kernels."""
        self._model, folder = model, stack.enter_context(tempfile.TemporaryDirectory())
        pools = {name: stack.enter_context(contextlib.closing(EnginePool())) for name in names}
        with ThreadPoolExecutor(len(names) + 1) as threads:
            models.path("llama")
            saved = threads.submit(save_model, folder, model.config)
            tiny = {"cuda_graph_config": None, "max_batch_size": 1}
            before = threads.map(
                lambda name: pools[name].get(host, **ENGINES[name] | tiny).call(reserved_mib), names
            )
            self._baselines = dict(zip(names, before, strict=True))
            saved.result()
        limits = {"max_batch_size": 16} | model.limits
        self._engines = {name: pools[name].get(host, folder, **limits | ENGINES[name]) for name in names}

    def start(self, one_by_one):
        def start(name):
            began = time.perf_counter()
            memory = self._engines[name].call(reserved_mib) - self._baselines[name]
            return f"{name:32}{time.perf_counter() - began:12.2f}{memory:12.0f}"

        with ThreadPoolExecutor(1 if one_by_one else len(self._engines)) as threads:
            lines = list(threads.map(start, self._engines))
        if one_by_one:
            print(f"{'engine':32}{'start-up s':>12}{'device MiB':>12}", *lines, sep="\n", flush=True)

    def requests(self, widths, all_at=None):
        """With `all_at`, each is searched at that width, and returns as many sequences as it asked for."""
        fields = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "detokenize": False}
        return [
            Request(models.prompt(seed, self._model.prompt_len), all_at or width, n=width, **fields)
            for seed, width in enumerate(widths)
        ]

    def compare(self, title, rows, runs):
        """`rows` maps labels to an engine's name and its requests."""
        rows = {label: row for label, row in rows.items() if row[0] in self._engines}
        found = {label: [] for label in rows}
        for _ in range(1 + runs):
            for label, (name, requests) in rows.items():
                found[label].append(self._engines[name].call(serve, requests))
        print(
            f"\n{title:32}{'requests/s':>12}{'latency ms':>12}{'step ms':>9}{'plain gap':>11}{'p99 gap':>9}"
        )
        for label, results in found.items():
            rate, latency, step, gap, worst = np.median(results[1:], axis=0)
            print(f"{label:32}{rate:12.1f}{latency:12.0f}{step:9.2f}{gap:11.2f}{worst:9.1f}", flush=True)


def mixed(bench, count):
    for title, widths in (
        ("widths 1 to 8", np.resize(EVERY_WIDTH, count or 24).tolist()),
        ("80% plain, 20% width 8", np.resize([1, 1, 1, 1, 8], count or 45).tolist()),
    ):
        rows = {
            "upstream, all at width 8": ("upstream, width 8", bench.requests(widths, all_at=8)),
            "ours, all at width 8": ("ours", bench.requests(widths, all_at=8)),
            "ours": ("ours", bench.requests(widths)),
        }
        bench.compare(title, rows, 5)


def steps(bench, _):
    rows = {
        "upstream, 72 plain requests": ("upstream, 72 requests", bench.requests([1] * 72)),
        "ours, widths 1 to 8 twice": ("ours", bench.requests(EVERY_WIDTH * 2)),
    }
    bench.compare("72 rows", rows, 5)


def plain(bench, count):
    requests = bench.requests([1] * (count or 16))
    bench.compare("plain only", {name: (name, requests) for name in NEEDS["plain"]}, 31)


NEEDS = {
    "mixed": ("upstream, width 8", "ours"),
    "steps": ("upstream, 72 requests", "ours"),
    "plain": ("upstream", "upstream again", "ours, max_beam_width=1", "ours, without shared_prompt", "ours"),
    "start-up": ("ours", "ours, max_beam_width=512"),
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default="mixed", choices=NEEDS)
    parser.add_argument("--host", choices=hosts.TRTLLM_HOSTS, default="source")
    parser.add_argument("--model", choices=MODELS, default="small")
    parser.add_argument("--layers", type=int, help="in the place of the model's own number")
    parser.add_argument("--requests", type=int, help="in each run of `mixed` and `plain`")
    parser.add_argument("--plain-only", action="store_true", help="the same as the part `plain`")
    args = parser.parse_args()
    if reason := hosts.why_absent(args.host):
        parser.error(reason)
    parts = ["plain"] if args.plain_only else np.atleast_1d(args.parts).tolist()
    model = MODELS[args.model]
    if args.layers:
        settings = model.config.to_dict() | {"num_hidden_layers": args.layers}
        settings.pop("layer_types", None)
        model = model._replace(config=type(model.config)(**settings))
    names = list(dict.fromkeys(name for part in parts for name in NEEDS[part]))
    if args.host != "wheel" and args.model != "small" and "upstream, width 8" in names:
        names.remove("upstream, width 8")  # the stand-in has no fast attention for native beams
    with contextlib.ExitStack() as stack:
        bench = Bench(stack, args.host, model, names)
        bench.start(one_by_one="start-up" in parts)
        for part in (mixed, steps, plain):
            if part.__name__ in parts:
                part(bench, args.requests)


if __name__ == "__main__":
    main()
