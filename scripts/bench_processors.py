"""Microseconds per step of each built-in processor, beside its equivalent in `transformers`.

    python scripts/bench_processors.py [--device cuda] [--requests 1] [--lengths 16 1024] [--only Ban Bias]

Our time covers all that a host does for a step: following the beams, editing, and checking the rows. Under
beams the penalties act on log-probabilities, so both sides' times then include one log-softmax. The peer
is not charged for keeping `input_ids` in order. The history is a 32-token prompt and that many generated
tokens; for Choice, whose entries are short, the prompt is the long part.
"""

import argparse
import itertools
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import transformers

from tensorrt_llm_ext import processors as built_in
from tensorrt_llm_ext.beams import news
from tensorrt_llm_ext.beams.options import SearchOptions
from tensorrt_llm_ext.beams.search import Search
from tensorrt_llm_ext.processors import penalties, step
from tensorrt_llm_ext.processors.chain import Chain
from tensorrt_llm_ext.processors.plan import Plan
from tensorrt_llm_ext.processors.rule import Recipe, Scores
from tensorrt_llm_ext.vocabulary import Vocabulary

WIDTHS = (1, 8, 32)
PROMPT_LENGTH = 32
TIMED_STEPS = 10
CATALOGUE_SIZE = 100_000


@dataclass
class Case:
    ours: Recipe
    #: Tokens that it allows, in order.
    script: list[int]
    #: Makes the equivalent from the prompt's length and the width.
    peer: Callable | None = None
    long_prompt: bool = False


def make_cases(tokenizer, longest, device):
    random = np.random.default_rng(0)
    size, end = len(tokenizer), tokenizer.eos_token_id
    length = longest + TIMED_STEPS + 2
    free = random.integers(1000, 3000, length).tolist()
    few = list(range(100, 200))
    pairs = random.integers(1000, 3000, (20, 2)).tolist()
    allowed = list(range(1000, 3000))
    table = {
        state: dict.fromkeys(range(1000 + 20 * state, 1020 + 20 * state), (state + 1) % 50)
        for state in range(50)
    }
    catalogue = random.integers(1000, 1030, (CATALOGUE_SIZE, TIMED_STEPS + 2)).tolist()
    trie = {}
    for entry in catalogue:
        node = trie
        for token in entry:
            node = node.setdefault(token, {})

    def constrained(allowed_after):
        """`allowed_after(generated ids)` as a `prefix_allowed_tokens_fn`."""
        return lambda prompt, width: transformers.PrefixConstrainedLogitsProcessor(
            lambda _, ids: allowed_after(ids[prompt:]), width
        )

    def children(ids):
        node = trie
        for token in ids.tolist():
            node = node[token]
        return list(node)

    return {
        "Ban (100 tokens)": Case(
            built_in.Ban(few), free, lambda *_: transformers.SuppressTokensLogitsProcessor(few, device)
        ),
        "Ban (20 pairs)": Case(
            built_in.Ban(pairs), free, lambda *_: transformers.NoBadWordsLogitsProcessor(pairs)
        ),
        "Bias (100 tokens)": Case(
            built_in.Bias(dict.fromkeys(few, 1.0)),
            free,
            lambda *_: transformers.SequenceBiasLogitsProcessor([[[token], 1.0] for token in few]),
        ),
        "Allow (2,000 tokens)": Case(built_in.Allow(allowed), free, constrained(lambda _: allowed)),
        "Prefix": Case(built_in.Prefix(free), free, constrained(lambda ids: [free[len(ids)]])),
        "StateMachine": Case(
            built_in.StateMachine(table),
            [1000 + 20 * (index % 50) for index in range(length)],
            constrained(lambda ids: list(table[len(ids) % 50])),
        ),
        "Choice (100,000)": Case(
            built_in.Choice(catalogue), catalogue[0], constrained(children), long_prompt=True
        ),
        "Choice (without 1,000)": Case(
            built_in.Choice(catalogue).without(catalogue[-1000:]), catalogue[0], long_prompt=True
        ),
        "Boost (1,000 phrases)": Case(built_in.Boost(random.integers(1000, 3000, (1000, 3))), free),
        "repetition_penalty": Case(
            penalties.Repetition(1.3), free, lambda *_: transformers.RepetitionPenaltyLogitsProcessor(1.3)
        ),
        "presence, frequency": Case(penalties.Occurrence(0.5, 0.5, 0), free),
        "no_repeat_ngram_size": Case(
            penalties.NoRepeatNgram(3), free, lambda *_: transformers.NoRepeatNGramLogitsProcessor(3)
        ),
        "min_tokens": Case(
            penalties.MinTokens(length),
            free,
            lambda prompt, _: transformers.MinNewTokensLengthLogitsProcessor(prompt, length, end, device),
        ),
        "embedding_bias": Case(
            penalties.EmbeddingBias(torch.zeros(size).index_fill(0, torch.tensor(few), 1.0)),
            free,
            lambda *_: transformers.SequenceBiasLogitsProcessor([[[token], 1.0] for token in few]),
        ),
    }


def take_step(chain, token, random):
    """Every beam takes `token`. The better beams have more heirs, as in a real search."""
    if chain.search is None:
        chain.append(token)
        return
    width = chain.search.options.width
    block = np.zeros((news.FIELDS, width), dtype=np.int32)
    block[news.TOKEN] = token
    if chain.search.trellis.steps:
        block[news.SOURCE] = random.random(width) ** 2 * width
    chain.search.record(block, 0)


def microseconds(function, device):
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    function()
    wait()
    return (time.perf_counter() - start) * 1e6


def measure(case, width, length, requests, vocabulary, device):
    """Our median, and the peer's or None. The two take turns, on the same history and logits."""
    random, end = np.random.default_rng(0), vocabulary.tokenizer.eos_token_id
    generated = 1 if case.long_prompt else length
    prompt = random.integers(1000, 3000, PROMPT_LENGTH + length - generated).tolist()
    jobs = []
    for index in range(requests):
        search = Search(SearchOptions(width, width, end), len(prompt), 1 << 20) if width > 1 else None
        jobs.append(
            (Chain(Plan((case.ours,), end, (end,)), prompt, index, vocabulary, search), index * width)
        )
    raw = torch.randn(requests * width, len(vocabulary.tokenizer), device=device)
    logits = raw.clone()
    peer = case.peer and case.peer(len(prompt), width)
    on_log_probs = width > 1 and case.ours.scores is not Scores.LOGITS

    def ours():
        if failures := step.run(logits, jobs):
            raise RuntimeError(failures)
        step.check(logits, jobs)

    def theirs():
        peer(input_ids, logits.log_softmax(dim=1) if on_log_probs else logits)

    all_ids = torch.tensor(prompt + case.script, device=device).repeat(len(logits), 1)
    times = {ours: [], theirs: []} if peer else {ours: []}
    for count, token in enumerate(case.script[: generated + TIMED_STEPS], 1):
        for chain, _ in jobs:
            take_step(chain, token, random)
        if count >= generated:
            input_ids = all_ids[:, : len(prompt) + count]
            for function in list(times)[:: (-1) ** count]:
                logits.copy_(raw)
                times[function].append(microseconds(function, device))
    return [statistics.median(times[f][1:]) if f in times else None for f in (ours, theirs)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--requests", type=int, default=1, help="in the pass, each with the processor")
    parser.add_argument("--lengths", type=int, nargs="+", default=[16, 1024])
    parser.add_argument("--only", nargs="+", default=[""], help="the starts of the rows' names")
    options = parser.parse_args()
    vocabulary = Vocabulary(transformers.AutoTokenizer.from_pretrained(options.tokenizer))
    device = options.device

    name = torch.cuda.get_device_name() if device.type == "cuda" else f"{platform.machine()} CPU"
    print(f"{name}, {len(vocabulary.tokenizer):,} tokens, {options.requests} request(s)")
    print(f"Microseconds per step, median of {TIMED_STEPS}: ours / transformers {transformers.__version__}\n")
    columns = list(itertools.product(WIDTHS, options.lengths))
    print("| | " + " | ".join(f"Width {width}, {length} tokens" for width, length in columns) + " |")
    print("|---" * (1 + len(columns)) + "|")
    for name, case in make_cases(vocabulary.tokenizer, max(options.lengths), device).items():
        if name.startswith(tuple(options.only)):
            with torch.inference_mode():
                cells = [measure(case, *column, options.requests, vocabulary, device) for column in columns]
            texts = [" / ".join(f"{value:,.0f}" for value in cell if value is not None) for cell in cells]
            print(f"| {name} | " + " | ".join(texts) + " |", flush=True)


if __name__ == "__main__":
    main()
