"""The requests of the soak test, each with the way to its right answer."""

import functools
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tensorrt_llm_ext.processors import Ban, Bias, Prefix
from tensorrt_llm_ext.prompts import mixed_prompt
from tests.harness import brute_force, models
from tests.harness.requests import Output, Request

from . import embedding_prompts, processor_samples
from .test_isolation import KINDS as WAYS_TO_SAMPLE
from .test_isolation import SETTINGS, force_the_largest

_STOPS = ("e", "t", "he", "s ", " b", "o", "er", "n t", "a", "never")
#: Each pattern, with all of its texts. The tiny tokenizer has one way to spell each.
_GUIDES = {
    "[XZ][3-9]?": tuple(map("".join, itertools.product("XZ", ["", *"3456789"]))),
    "[3-9]{2}[a-c]": tuple(map("".join, itertools.product("3456789", "3456789", "abc"))),
    "~~(\\^|\\$)": ("~~^", "~~$"),  # fewer than most requests have beams
}
_PROMPT_LENGTHS = (2, 5, 9, 17, 31, 32, 33, 64, 65, 96, 97, 128)
#: Each costs seconds and a process, so they are rare.
_RUINOUS = (
    {"regex": "a?" * 40_000},
    {"grammar": "start: r0\n" + "".join(f'r{i}: "x" r{i + 1}\n' for i in range(20_000)) + 'r20000: "y"'},
)


@dataclass
class Case:
    kind: str
    request: Request
    #: Gives the right outputs. None for a request that has no one right answer.
    right: Callable[[], list[Output]] | None = None
    #: For a bad request, words of its error.
    error: str | None = None
    #: It is aborted once this many of the requests before it have been answered.
    aborted_after: int | None = None
    streams: bool = False


def cases(seed, count):
    rng = random.Random(seed)
    found = [_bad(rng) if rng.random() < 0.1 else _good(rng) for _ in range(count)]
    for index, case in enumerate(found):
        case.streams = rng.random() < 0.4
        if rng.random() < 0.1:
            case.aborted_after = max(0, index - rng.choice([0, 1, 2, 4, 30]))  # running, or still queued
    return found


def fail_at_once(req_id, logits, token_ids, stream_ptr, client_id):
    raise ValueError("a broken processor")


def _bad(rng):
    width, short = rng.choice([1, 3, 8]), models.prompt(0)
    if rng.random() < 0.01:
        return Case("ruinous", Request(short, width, guided_decoding=rng.choice(_RUINOUS)), error="limit")
    request, words = rng.choice(
        [
            (Request(models.prompt(0, 300), width), "max_seq_len"),
            (Request(short, 9), "max_beam_width"),
            (Request(short, 8, max_tokens=150), "KV cache"),
            (Request([1, models.VOCAB_SIZE + 5], width), "oken"),
            (Request(short, width, logits_processor=fail_at_once), "a broken processor"),
            (Request(short, width, logits_processor=Ban([10**6])), "vocabulary"),
            (Request(mixed_prompt(embedding_prompts.rows(0, 3)[:, :-1]), width), "63"),
            (Request(short, 3, length_penalty=float("nan")), "length_penalty"),
            (Request(short, width, stop=rng.choice([list, tuple])(["", "x"])), "empty string"),
            (Request(short, width, stop=["x"] * 1025), "1,024"),
            (Request(short, width, max_tokens="3"), "max_tokens"),
            (Request([], width), "empty"),
            (Request(short, n=3_000_000, temperature=1.0), "16,384"),
            (Request(short, width, guided_decoding={"regex": "(a"}), "does not compile"),
        ]
    )
    return Case("bad", request, error=words)


def _good(rng):
    width = rng.choice([1, 1, 1, 2, 3, 4, 5, 6, 7, 8])
    # A few seeds recur, so that prompts share blocks.
    prompt = models.prompt(rng.choice([0, 1, rng.randrange(10**6)]), rng.choice(_PROMPT_LENGTHS))
    kind = rng.choice(list(KINDS))
    request = Request(prompt, width, max_tokens=rng.choice([1, 2, 3, 5, 8, 13, 30]))
    return Case(kind, *KINDS[kind](rng, request, width))


def _with(request, **fields):
    return Request(request.prompt, **request.fields | fields)


def _as_transformers(draw, embeds=False):
    """`draw(rng, some token ids)` gives the request's fields, and what `transformers` needs to match them."""

    def kind(rng, request, width):
        fields, generate_kwargs = draw(rng, rng.sample(range(1, models.VOCAB_SIZE), 60))
        if width > 1:
            fields |= {"length_penalty": rng.choice([0.0, 1.0]), "early_stopping": rng.choice([0, 1])}
        request = _with(request, **fields)
        if embeds and rng.random() < 0.3:  # only where no processor of `transformers` reads the prompt
            request.prompt = embedding_prompts.spoken(
                rng.randrange(10**6), count=max(1, len(request.prompt) - 5)
            )
        return request, functools.partial(_generated, request, generate_kwargs)

    return kind


def _generated(request, generate_kwargs):
    possible = [token for token in request.fields.get("stop_token_ids", ()) if token < models.VOCAB_SIZE]
    # With an argument of its own, the oracle remembers no answer.
    return embedding_prompts.expected(
        "llama", _with(request, stop_token_ids=possible), use_cache=True, **generate_kwargs
    )


def _stop_tokens(rng, tokens):
    return {"stop_token_ids": rng.choice([tokens[:3], tokens[:12], [*tokens[:12], *range(400, 32_400)]])}, {}


def _ban(rng, tokens):
    return {"logits_processor": Ban(tokens)}, {"suppress_tokens": tokens, "renormalize_logits": True}


def _bias(rng, tokens):
    bias = {token: rng.uniform(1, 4) for token in tokens[:9]}

    def add(input_ids, scores):
        scores = scores.clone()
        scores[:, list(bias)] += scores.new_tensor(list(bias.values()))
        return scores

    return {"logits_processor": Bias(bias)}, {"logits_processor": [add], "renormalize_logits": True}


def _stateful(rng, tokens):
    return {"logits_processor": processor_samples.HistoryMask()}, processor_samples.HISTORY_MASK


def _searched(request, width, ends, allowed, renormalises):
    """`allowed(ids)` gives the tokens that may follow, or None for all."""
    next_logits = brute_force.next_logits("llama", request.prompt)

    def score_rows(histories):
        rows = next_logits(histories).log_softmax(dim=1)
        for row, tokens in zip(rows, map(allowed, histories), strict=True):
            if tokens is not None:
                row += torch.full_like(row, -math.inf).index_fill(0, torch.tensor(tokens), 0)
        return rows.log_softmax(dim=1) if renormalises else rows

    outputs = brute_force.search(score_rows, request.fields["max_tokens"], [width], ends=ends)
    for output in outputs:
        output.text = models.tokenizer("llama").decode(output.token_ids, skip_special_tokens=True)
        output.cumulative_logprob = output.cumulative_logprob if width > 1 else None
    return outputs


def _stop_strings(rng, request, width):
    stops, least = rng.sample(_STOPS, 6), min(rng.choice([0, 0, 3]), request.fields["max_tokens"])
    never = rng.choice([[], [], [f"never {number}" for number in range(500)], ["q" * 20_000]])
    decode, but_the_end = models.tokenizer("llama").decode, list(range(1, models.VOCAB_SIZE))

    def ends(ids):
        return ids[-1] == 0 or any(map(decode(ids[least:]).__contains__, stops))

    def allowed(ids):
        return but_the_end if len(ids) < least else None

    def right():
        outputs = _searched(request, width, ends, allowed, renormalises=False)
        for output in outputs:
            start = len(decode(output.token_ids[:least]))
            if found := [(at, stop) for stop in stops if (at := output.text.find(stop, start)) >= 0]:
                output.text = output.text[: min(found)[0] + len(min(found)[1])]
        return outputs

    fields = {"stop": stops + never, "include_stop_str_in_output": True, "min_tokens": least or None}
    return _with(request, **fields), right


@functools.cache
def _continuations(pattern):
    """For each start of one of its texts, the tokens that may follow."""
    decode = models.tokenizer("llama").decode
    pieces = [decode([token]) for token in range(models.VOCAB_SIZE)]  # the end token is 0
    starts = {text[:length] for text in _GUIDES[pattern] for length in range(len(text) + 1)}
    return {
        start: [token for token, piece in enumerate(pieces) if start + piece in starts]
        + [0] * (start in _GUIDES[pattern])
        for start in starts
    }


def _guide(rng, request, width):
    pattern = rng.choice(list(_GUIDES))
    request = _with(request, guided_decoding={"regex": pattern}, max_tokens=8)

    def allowed(ids):
        return _continuations(pattern)[models.tokenizer("llama").decode(ids)]

    return request, lambda: _searched(request, width, lambda ids: ids[-1] == 0, allowed, renormalises=True)


def _words(rng, request, width):
    """Which of a word's spellings is taken is the library's choice, so only the texts are judged."""
    return _with(request, guided_decoding={"regex": "(yes|no)"}, max_tokens=8), None


def _special_token(rng, request, width):
    """A skipped token holds no stop string, unless that spells it out."""
    ids = models.tokenizer("llama").encode("It was<|end|> the best")
    stop, text = rng.choice([("end", "It was the best"), ("<|end|>", "It was"), ("as th", "It w")])
    request = _with(request, max_tokens=len(ids), end_id=399, logits_processor=Prefix(ids), stop=[stop])
    return request, lambda: [Output(None, text, finish_reason="length" if stop == "end" else "stop")]


def _forced(rng, request, width):
    request = _with(request, temperature=0.7, logits_processor=force_the_largest, n=1)
    return request, lambda: [Output([5] * request.fields["max_tokens"], finish_reason="length")]


def _cold(rng, request, width):
    """Samples at the lowest temperature, which are all the greedy answer."""
    count, greedy = rng.choice([1, 2, 3]), Request(request.prompt, max_tokens=request.fields["max_tokens"])
    return _with(greedy, temperature=1e-38, n=count), lambda: _generated(greedy, {}) * count


def _odd(rng, request, width):
    fields = {"max_tokens": 3} | rng.choice(WAYS_TO_SAMPLE) | dict(rng.sample(SETTINGS, 2))
    return Request(request.prompt, **fields), None


KINDS = {
    "plain": _as_transformers(lambda *_: ({}, {}), embeds=True),
    "stop tokens": _as_transformers(_stop_tokens, embeds=True),
    "ban": _as_transformers(_ban, embeds=True),
    "bias": _as_transformers(_bias, embeds=True),
    "stateful": _as_transformers(_stateful),
    "penalty": _as_transformers(lambda *_: ({"repetition_penalty": 1.5}, {"repetition_penalty": 1.5})),
    "logprobs": _as_transformers(
        lambda rng, _: ({"prompt_logprobs": 1, "logprobs": rng.choice([2, 20])}, {})
    ),
    "stop strings": _stop_strings,
    "guide": _guide,
    "yes or no": _words,
    "special token": _special_token,
    "forced": _forced,
    "cold": _cold,
    "odd fields": _odd,
}
