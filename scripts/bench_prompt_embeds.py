"""Time to the first token of an embedding prompt, beside a token prompt of the same length.

    python scripts/bench_prompt_embeds.py [--tensorrt-llm] [--model NAME] [--length 100]

It measures at --length and at ten times that. The time runs from submit, so it includes checking, hashing and
copying the rows. No two prompts are equal, so the prefix cache serves none of them.
"""

import argparse
import platform
import statistics
import time

import torch
from transformers import AutoConfig

import tensorrt_llm_ext  # noqa: F401
from tensorrt_llm_ext.prompts import mixed_prompt

TOKENS_EACH_SIDE = 4


def token_prompt(length, config):
    return torch.randint(config.vocab_size, (length,)).tolist()


def embedding_prompt(length, config):
    rows = torch.randn(length - 2 * TOKENS_EACH_SIDE, config.hidden_size) / 10
    return mixed_prompt(token_prompt(TOKENS_EACH_SIDE, config), rows, token_prompt(TOKENS_EACH_SIDE, config))


def first_token_ms(llm, params, prompt):
    start = time.perf_counter()
    llm.generate_async(prompt, params).result()
    return (time.perf_counter() - start) * 1000


def measure(llm, params, config, length, repeats):
    """The two kinds take turns at going first, so that drift falls on both. The first round is a warm-up."""
    times = {token_prompt: [], embedding_prompt: []}
    for repeat in range(repeats + 1):
        for make in list(times)[:: (-1) ** repeat]:
            times[make].append(first_token_ms(llm, params, make(length, config)))
    return times[token_prompt][1:], times[embedding_prompt][1:]


def summary(times):
    return f"{statistics.median(times):.1f} ({min(times):.1f}–{max(times):.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tensorrt-llm", action="store_true", help="default: the embedded host")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if options.length <= 2 * TOKENS_EACH_SIDE or options.repeats < 1:
        parser.error(f"--length must be above {2 * TOKENS_EACH_SIDE}, and --repeats at least 1")
    if options.tensorrt_llm:
        from tensorrt_llm import LLM, SamplingParams
    else:
        from tensorrt_llm_ext.embedded import LLM, SamplingParams

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(options.model)
    lengths = (options.length, 10 * options.length)
    room = lengths[-1] + 64
    cache = {"max_tokens": 4 * room}
    with LLM(
        options.model, max_batch_size=1, max_seq_len=room, max_num_tokens=room, kv_cache_config=cache
    ) as llm:
        params = SamplingParams(max_tokens=1)
        results = [measure(llm, params, config, length, options.repeats) for length in lengths]

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{platform.machine()} CPU"
    print(f"{options.model}, {'TensorRT-LLM' if options.tensorrt_llm else 'embedded host'}, {device}")
    print(f"Milliseconds to the first token: median (range) of {options.repeats}\n")
    print("| Positions | Tokens | Embeddings | Embeddings / tokens |\n|---|---|---|---|")
    medians = [[statistics.median(times) for times in pair] for pair in results]
    for length, (tokens, rows), (token_ms, row_ms) in zip(lengths, results, medians, strict=True):
        print(f"| {length} | {summary(tokens)} | {summary(rows)} | {row_ms / token_ms:.3f} |")
    token_growth, row_growth = (long / short for short, long in zip(*medians, strict=True))
    print(f"| Growth | {token_growth:.2f}× | {row_growth:.2f}× | {row_growth / token_growth:.3f} |")


if __name__ == "__main__":
    main()
