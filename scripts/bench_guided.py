"""Milliseconds that a constraint adds to the step of a whole engine, beside the same search without one.

    python scripts/bench_guided.py [--host source] [--width 32] [--requests 1] [--layers 28]

The model has Qwen3-1.7B's shape and random bfloat16 weights. Its tokenizer is a smaller one, grown to 151,936
tokens by joining its tokens at random. With such weights, beams stay outside strings where a schema lets
them, so a second schema keeps them inside one. The cases take turns, and figures are medians over the runs.
"""

import argparse
import contextlib
import json
import random
import re
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import tokenizers
import transformers

from scripts.bench_constraints import EBNF, LARK, SCHEMA
from tensorrt_llm_ext.processors import Grammar, JsonSchema, Regex, step
from tests.harness import hosts, models
from tests.harness.engines import EnginePool
from tests.harness.requests import Request, generate

VOCAB_SIZE = 151_936
CASES = {
    "None": None,
    "None again": None,
    "`([a-z]+ )*[a-z]+`": Regex("([a-z]+ )*[a-z]+"),
    "`[a-z ]{1,2000}`": Regex("[a-z ]{1,2000}"),
    "JSON schema, outside strings": JsonSchema(SCHEMA),
    "JSON schema, inside a string": JsonSchema({"type": "string"}),
    "EBNF": Grammar(EBNF),
    "Lark": Grammar(LARK),
}


def grown_tokenizer(name):
    """Letters are joined to letters, white space to white space, and punctuation to punctuation."""
    small, chance = transformers.AutoTokenizer.from_pretrained(name), random.Random(0)
    settings = json.loads(small.backend_tokenizer.to_str())
    ids, merges = settings["model"]["vocab"], settings["model"]["merges"]

    def kind(token):
        text = small.backend_tokenizer.decoder.decode([token])
        return text.isspace(), text.lstrip(" ").isalpha(), text.isascii()

    kinds = {token: kind(token) for token in ids if token not in small.all_special_tokens}
    firsts, seconds = list(kinds), {}
    for token, found in kinds.items():
        if len(token) <= 3 and not re.search("[A-Z]", token) and (found[0] or token[0] != "Ġ"):
            seconds.setdefault(found, []).append(token)
    while len(ids) < VOCAB_SIZE:
        first = chance.choice(firsts)
        if first + (second := chance.choice(seconds[kinds[first]])) not in ids:
            ids[first + second] = len(ids)
            merges.append([first, second])
    backend = tokenizers.Tokenizer.from_str(json.dumps(settings))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=small.eos_token)


def serve(llm, requests):
    """The median step, the median time that its thread spends on processors, and the number of steps."""
    executor, ends, spent = llm._executor.engine, [], []
    update, run = executor._update_requests, step.run

    def timed_update(*args):
        update(*args)
        ends.append(time.perf_counter())

    def timed_run(*args):
        start = time.perf_counter()
        failures = run(*args)
        spent.append(time.perf_counter() - start)
        return failures

    with (
        mock.patch.object(executor, "_update_requests", timed_update),
        mock.patch.object(step, "run", timed_run),
    ):
        assert all(answer.tokens for answer in generate(llm, requests))
    return 1e3 * np.median(np.diff(ends)), 1e3 * np.median(spent or [0]), len(ends)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--host", choices=hosts.TRTLLM_HOSTS, default="source")
    parser.add_argument("--tokenizer", default=models.SMOLLM2)
    for name, default in {"width": 32, "requests": 1, "layers": 28, "tokens": 48, "runs": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(EnginePool()) as pool:
        tokenizer = grown_tokenizer(args.tokenizer)
        tokenizer.save_pretrained(folder)
        transformers.Qwen3Config(
            vocab_size=VOCAB_SIZE,
            hidden_size=2048,
            intermediate_size=6144,
            num_hidden_layers=args.layers,
            num_attention_heads=16,
            num_key_value_heads=8,
            architectures=["Qwen3ForCausalLM"],
            tie_word_embeddings=True,
            dtype="bfloat16",
            eos_token_id=tokenizer.eos_token_id,
        ).save_pretrained(folder)
        engine = pool.get(
            *(args.host, folder),
            env={"TLLM_EXT_CHECK": "0"},
            load_format="dummy",
            max_beam_width=args.width,
            max_batch_size=args.requests,
            max_num_tokens=2048,
            max_seq_len=640,
        )
        found = {name: [] for name in CASES}
        for run in range(1 + args.runs):
            for name, constraint in CASES.items():
                fields = {"max_tokens": args.tokens, "detokenize": False, "logits_processor": constraint}
                prompts = [models.prompt(run * args.requests + i, 512) for i in range(args.requests)]
                found[name].append(engine.call(serve, [Request(p, args.width, **fields) for p in prompts]))
    print("| Constraint | Step | Added | In processors | Steps |\n|---|--:|--:|--:|--:|")
    medians = {name: np.median(results[1:], axis=0) for name, results in found.items()}
    for name, (whole, own, steps) in medians.items():
        print(f"| {name} | {whole:.2f} | {whole - medians['None'][0]:.2f} | {own:.2f} | {steps:.0f} |")


if __name__ == "__main__":
    main()
