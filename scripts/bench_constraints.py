"""Microseconds that a constraint adds to a step, with beams that take different tokens.

    python scripts/bench_constraints.py [--device cuda] [--widths 1 8 32]

Each beam extends a random one by a random legal token. "Host" is all but the masking of the logits, which a
GPU does apart. The peer is llguidance alone, with a copy, a token and a mask for each beam in turn.
"""

import argparse
import json
import statistics
import time
from unittest import mock

import llguidance
import llguidance.hf
import numpy as np
import torch
import transformers

from tensorrt_llm_ext.beams import news
from tensorrt_llm_ext.beams.options import SearchOptions
from tensorrt_llm_ext.beams.search import Search
from tensorrt_llm_ext.processors import Grammar, JsonSchema, Regex, step
from tensorrt_llm_ext.processors.chain import Chain
from tensorrt_llm_ext.processors.edits import Edits
from tensorrt_llm_ext.processors.plan import Plan
from tensorrt_llm_ext.vocabulary import Vocabulary

STEPS = 24
RECORD = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
SCHEMA = json.dumps({"type": "array", "items": RECORD | {"additionalProperties": False}, "minItems": 9})
LARK = 'start: word (" " word)* "."\nword: /[a-z]+/ | "(" start ")"'
EBNF = 'root ::= word (" " word)* "."\nword ::= [a-z]+ | "(" root ")"'
#: Each with its definition for the peer.
CASES = {
    **{
        f"`{pattern}`": (Regex(pattern), llguidance.LLMatcher.grammar_from_regex(pattern))
        for pattern in ("([a-z]+ )*[a-z]+", "[a-z ]{1,400}", "(?i)([a-z]+ )*[a-z]+")
    },
    "JSON schema": (JsonSchema(SCHEMA), llguidance.LLMatcher.grammar_from_json_schema(SCHEMA)),
    "Lark": (Grammar(LARK), LARK),
    "EBNF": (Grammar(EBNF), LARK),
}


def measure(recipe, peers, width, vocabulary, device, seed):
    """The medians of the host's time, the whole time, and the peer's."""
    random, end = np.random.default_rng(seed), vocabulary.tokenizer.eos_token_id
    search = Search(SearchOptions(width, width, end), 1, 1 << 20) if width > 1 else None
    chain = Chain(Plan((recipe,), end, (end,)), [1], 0, vocabulary, search)
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    flush, flushes, times = Edits.flush, [], []
    # `len` copies the vocabulary, and the next allocations pay for freeing that.
    size = len(vocabulary.tokenizer)

    def timed_flush(edits):
        flushes.append(time.perf_counter())
        flush(edits)

    for count in range(STEPS):
        logits = torch.zeros(width, size, device=device)
        with mock.patch.object(Edits, "flush", timed_flush):
            wait()
            start = time.perf_counter()
            failures = step.run(logits, [(chain, 0)])
            wait()
            stop = time.perf_counter()
        if failures:
            raise RuntimeError(failures)
        legal = logits[: chain.live_beams].isfinite().cpu().numpy()
        legal[:, end] = False
        sources = random.choice(np.flatnonzero(legal.any(axis=1)), width)
        tokens = [int(random.choice(np.flatnonzero(legal[source]))) for source in sources]

        peer_start = time.perf_counter()
        peers = [peers[source].deep_copy() for source in sources]
        for peer, token in zip(peers, tokens, strict=True):
            peer.consume_token(token)
            peer.compute_bitmask()
        times.append((flushes[-1] - start, stop - start, time.perf_counter() - peer_start))

        if search is None:
            chain.append(tokens[0])
        else:
            block = np.zeros((news.FIELDS, width), dtype=np.int32)
            block[news.TOKEN], block[news.SOURCE] = tokens, sources
            block[news.SCORE].view(np.float32)[:] = -count - np.arange(width) / width
            search.record(block, 0)
    return [statistics.median(column) * 1e6 for column in zip(*times[1:], strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--widths", type=int, nargs="+", default=[1, 8, 32])
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
    vocabulary, for_peer = Vocabulary(tokenizer), llguidance.hf.from_tokenizer(tokenizer)

    print(f"{options.device}, {len(tokenizer):,} tokens. Microseconds: host / whole / llguidance alone\n")
    print("| | " + " | ".join(f"Width {width}" for width in options.widths) + " |")
    print("|---" * (1 + len(options.widths)) + "|")
    for name, (recipe, definition) in CASES.items():
        compiled, cells = recipe.tokenized(tokenizer), []
        for seed, width in enumerate(options.widths):
            peer = llguidance.LLMatcher(for_peer, definition, log_level=0)
            figures = measure(compiled, [peer], width, vocabulary, options.device, seed)
            cells.append(" / ".join(f"{figure:,.0f}" for figure in figures))
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
