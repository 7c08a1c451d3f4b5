#!/usr/bin/env python3
"""Times the embedded host beside `transformers.generate`, in one run, and checks that the tokens agree.

Mixed widths are compared with one `generate` call per request, since a call has one width.
Equal widths are compared with one batched call.
"""

import argparse
import os
import statistics
import time

import torch
import transformers

from tensorrt_llm_ext.embedded import LLM, SamplingParams

PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a land far away, there",
    "def fibonacci(n):",
    "The three laws of motion say that",
    "Translate to German: Where is the train station?",
    "A good recipe for pancakes starts with",
]
CASES = {"mixed": [1, 4, 1, 2, 1, 4], "plain": [1] * 6, "beams": [4] * 6}


def ours(llm, widths, tokens):
    params = [SamplingParams(max_tokens=tokens, ignore_eos=True, use_beam_search=True, n=w) for w in widths]
    results = llm.generate(PROMPTS, params, use_tqdm=False)
    return [output.token_ids for result in results for output in result.outputs]


def peer(model, tokenizer, widths, tokens):
    def generate(prompts, width):
        inputs = tokenizer(prompts, return_tensors="pt", padding=True).to(model.device)
        search = {"num_beams": width, "num_return_sequences": width, "length_penalty": 0.0}
        with torch.inference_mode():
            sequences = model.generate(
                **inputs,
                **search if width > 1 else {},
                max_new_tokens=tokens,
                do_sample=False,
                eos_token_id=None,
            )
        return sequences[:, inputs.input_ids.shape[1] :].tolist()

    if len(set(widths)) == 1:
        return generate(PROMPTS, widths[0])
    return [row for prompt, width in zip(PROMPTS, widths, strict=True) for row in generate([prompt], width)]


def timed(function, *arguments):
    start = time.perf_counter()
    tokens = function(*arguments)  # a list, so the device has finished
    return time.perf_counter() - start, tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()

    transformers.logging.set_verbosity_error()
    llm = LLM(args.model, max_beam_width=4, dtype="float32", device=args.device)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    print(f"{args.model}, float32, {args.tokens} tokens, median of {args.repeats}")
    print(f"{args.device}, {torch.get_num_threads()} threads, load average {os.getloadavg()[0]:.1f}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| widths | transformers runs | transformers (s) | embedded (s) | speed-up | same tokens |")
    print("|---|---|---|---|---|---|")
    for widths in (CASES[case] for case in args.cases):
        ours(llm, widths, 2), peer(model, tokenizer, widths, 2)  # warm-up
        runs = [
            (*timed(peer, model, tokenizer, widths, args.tokens), *timed(ours, llm, widths, args.tokens))
            for _ in range(args.repeats)
        ]
        peer_times, peer_tokens, our_times, our_tokens = zip(*runs, strict=True)
        peer_s, our_s = statistics.median(peer_times), statistics.median(our_times)
        manner = "in one batch" if len(set(widths)) == 1 else "one at a time"
        same = "yes" if peer_tokens == our_tokens else "NO"
        print(f"| {widths} | {manner} | {peer_s:.2f} | {our_s:.2f} | {peer_s / our_s:.2f}× | {same} |")


if __name__ == "__main__":
    main()
