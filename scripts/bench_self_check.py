#!/usr/bin/env python3
"""The start-up check in bfloat16: its time, how near a sound engine comes to failing it, and a broken one.

It runs TensorRT-LLM's source over the stand-in. The default model has seeded weights in Qwen3-1.7B's shape.
"""

import argparse
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


def save_random_model(folder: str, layers: int) -> None:
    import torch
    import transformers

    on_gpu = torch.cuda.is_available()
    sizes = (151936, 2048, 6144) if on_gpu else (500, 64, 64)
    shape = dict(zip(("vocab_size", "hidden_size", "intermediate_size"), sizes, strict=True))
    config = transformers.Qwen3Config(
        num_hidden_layers=layers, num_attention_heads=16, num_key_value_heads=8, head_dim=128, **shape
    )
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.lm_head.weight *= 3  # so that the logits spread about as a trained model's do
    model.save_pretrained(folder)


def measure(model: str, options: argparse.Namespace) -> None:
    os.environ.update(TLLM_EXT_SELF_CHECK="1", TLLM_EXT_STRICT="1", TLLM_WORKER_USE_SINGLE_PROCESS="1")
    import tests.standin

    tests.standin.activate()
    from tensorrt_llm import LLM
    from tensorrt_llm.executor.utils import RequestError

    from tensorrt_llm_ext.patches.self_check import check

    logging.getLogger("tensorrt_llm_ext").setLevel(logging.INFO)
    sizes = {"max_beam_width": 4, "max_batch_size": 6, "max_seq_len": 64, "max_num_tokens": 256}
    graphs = {"cuda_graph_config": None} if options.eager else {}
    cache = {"max_tokens": 4096, "dtype": options.cache}

    def one_round(label: str, seed: int) -> None:
        try:
            gap, tolerance = check.Round(llm, seed).run()
            print(f"RESULT {label} round {seed}: largest gap {gap:.3f}, of {tolerance:.3f} allowed")
        except (check.Mismatch, RequestError) as fault:  # a wrong history may hold the stand-in's NaN
            print(f"RESULT {label} round {seed} fails: {fault}")

    for index in range(options.starts):
        began = time.perf_counter()
        llm = LLM(model, dtype="bfloat16", skip_tokenizer_init=True, kv_cache_config=cache, **sizes, **graphs)
        print(f"RESULT start {index} passed, and took {time.perf_counter() - began:.1f} s in all")
        for seed in range(2 + index * options.rounds, 2 + (index + 1) * options.rounds):
            one_round("sound", seed)
        if index == options.starts - 1:
            llm._executor.engine.ext.inheritance = lambda *_: None  # a beam keeps its lane's old history
            for seed in range(options.rounds):
                one_round("broken", seed)
        llm.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder with a Hugging Face model")
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--starts", type=int, default=5)
    parser.add_argument(
        "--rounds", type=int, default=5, help="further rounds on each engine, with new prompts"
    )
    parser.add_argument("--cache", default="auto", help="the KV cache's dtype, such as fp8")
    parser.add_argument("--eager", action="store_true", help="capture no graphs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not options.model:
            save_random_model(folder, options.layers)
        measure(options.model or folder, options)


if __name__ == "__main__":
    main()
