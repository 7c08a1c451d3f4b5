"""Random requests, good and bad, on a small cache. scripts/soak.py and test_soak.py run it."""

import gc
import random
import re
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import psutil

from tensorrt_llm_ext.beams.search import Search
from tensorrt_llm_ext.processors import Ban, Bias
from tensorrt_llm_ext.processors.chain import Chain
from tensorrt_llm_ext.prompts import mixed_prompt
from tests.harness import brute_force, models, oracle
from tests.harness.requests import Request, answer_of, generate, sampling_params

from . import embedding_prompts, processor_samples
from .engine_state import assert_idle

#: 32 blocks: the widest and longest requests below need most of them.
ENGINE = {
    "max_num_tokens": 96,
    "enable_chunked_prefill": True,
    "kv_cache_config": {"max_tokens": 1024},
    "cuda_graph_config": {"batch_sizes": [1, 4, 8], "enable_padding": True},
}
_STOPS = ("e", "t", "he", "s ", " b", "o", "er", "n t", "a", "never")
_GUIDES = ("(yes|no)", "[0-9]{2}[a-c]")
_PROMPT_LENGTHS = (2, 5, 9, 17, 31, 32, 33, 64, 65, 96, 97, 128)


@dataclass
class Case:
    kind: str
    request: Request
    #: What `transformers` needs to give the same answer.
    generate_kwargs: dict = field(default_factory=dict)
    #: For a bad request, words of its error.
    error: str | None = None
    #: It is aborted once this many of the requests before it have been answered.
    aborted_after: int | None = None
    streams: bool = False


def fail_at_once(req_id, logits, token_ids, stream_ptr, client_id):
    raise ValueError("a broken processor")


def cases(seed, count):
    rng = random.Random(seed)
    found = [_bad(rng) if rng.random() < 0.1 else _good(rng) for _ in range(count)]
    for index, case in enumerate(found):
        case.streams = rng.random() < 0.3
        if case.error is None and rng.random() < 0.1:
            case.aborted_after = max(0, index - rng.choice([0, 1, 2, 4, 30]))  # running, or still queued
    return found


def run_round(engine, seed, count, deadline):
    """Asserts that every answer is right and nothing is left. Returns the outcomes, counted."""
    batch, states_before = cases(seed, count), engine.call(_live_states)
    answers, extra_responses = engine.call(_serve, batch, deadline=deadline)
    assert extra_responses == 0
    outcomes = Counter(_judge(case, answer) for case, answer in zip(batch, answers, strict=True))
    assert_idle(engine)
    left = engine.call(_live_states) - states_before
    assert not left, left
    return outcomes


def memory(llm):
    """Resident bytes, and the objects that Python tracks."""
    gc.collect()
    return psutil.Process().memory_info().rss, len(gc.get_objects())


def seconds_per_token(llm, queue_length):
    """Processor time, with that many requests submitted at once."""
    widths = [1 + index % 4 for index in range(queue_length)]
    requests = [Request([1 + width, 2, 3], width, max_tokens=16, ignore_eos=True) for width in widths]
    start = time.process_time()
    answers = generate(llm, requests)
    return (time.process_time() - start) / sum(len(answer.tokens[0]) for answer in answers)


def _good(rng):
    width, seed = rng.choice([1, 1, 1, 2, 3, 4, 5, 6, 7, 8]), rng.randrange(10**6)
    # A few seeds recur, so that prompts share blocks.
    prompt = models.prompt(rng.choice([0, 1, seed]), rng.choice(_PROMPT_LENGTHS))
    fields = {"max_tokens": rng.choice([1, 2, 3, 5, 8, 13, 30])}
    if width > 1:
        fields |= {"length_penalty": rng.choice([0.0, 1.0]), "early_stopping": rng.choice([0, 1])}
    tokens = rng.sample(range(1, models.VOCAB_SIZE), 60)
    bias = {token: rng.uniform(1, 4) for token in tokens[:9]}
    renormalised = {"renormalize_logits": True}
    kinds = {
        "plain": ({}, {}),
        "stop": ({"stop_token_ids": tokens[:12]}, {}),
        "ban": ({"logits_processor": Ban(tokens)}, {"suppress_tokens": tokens, **renormalised}),
        "bias": ({"logits_processor": Bias(bias)}, {"logits_processor": [_adding(bias)], **renormalised}),
        "stateful": ({"logits_processor": processor_samples.HistoryMask()}, processor_samples.HISTORY_MASK),
        "penalty": ({"repetition_penalty": 1.5}, {"repetition_penalty": 1.5}),
        "stop string": ({"stop": rng.sample(_STOPS, 6), "include_stop_str_in_output": True}, {}),
        "guide": ({"guided_decoding": {"regex": rng.choice(_GUIDES)}, "max_tokens": 8}, {}),
        "prompt logprobs": ({"prompt_logprobs": 1, "logprobs": 2}, {}),
    }
    kind = rng.choice(list(kinds))
    own_fields, generate_kwargs = kinds[kind]
    if kind == "stop string":
        fields = {"max_tokens": fields["max_tokens"]}  # the brute-force search has the default ranking
    # `transformers` shows its processors no prompt for embeddings, so those that read it are left out.
    if kind in ("plain", "stop", "ban", "bias") and rng.random() < 0.3:
        prompt, kind = embedding_prompts.spoken(seed, count=max(1, len(prompt) - 5)), "embedding"
    return Case(kind, Request(prompt, width, **fields | own_fields), generate_kwargs)


def _adding(bias):
    def add(input_ids, scores):
        scores = scores.clone()
        scores[:, list(bias)] += scores.new_tensor(list(bias.values()))
        return scores

    return add


def _bad(rng):
    width, short = rng.choice([1, 3, 8]), models.prompt(0)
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
            (Request(short, width, stop=["", "x"]), "empty string"),
            (Request(short, width, max_tokens="3"), "max_tokens"),
            (Request([], width), "empty"),
            (Request(short, n=3_000_000, temperature=1.0), "16,384"),
            (Request(short, width, guided_decoding={"regex": "(a"}), "regex"),
        ]
    )
    return Case("bad", request, error=words)


def _serve(llm, batch):
    futures = []
    for case in batch:
        try:
            params = sampling_params(llm, **case.request.fields)
            futures.append(llm.generate_async(case.request.prompt, params, streaming=case.streams))
        except Exception as error:
            futures.append(error)
    answers = []
    for index, future in enumerate(futures):
        for case, victim in zip(batch, futures, strict=True):
            if case.aborted_after == index:
                victim.abort()
        answers.append(_streamed(future) if batch[index].streams else answer_of(future))
    generate(llm, [Request([1], max_tokens=2)])  # a second answer to any of them would arrive before this one
    return answers, sum(future.queue.qsize() for future in futures if hasattr(future, "queue"))


def _streamed(future):
    """The answer, with the texts that its deltas add up to."""
    texts = defaultdict(str)
    try:
        for partial in () if isinstance(future, Exception) else future:
            for output in partial.outputs:
                texts[output.index] += output.text_diff
    except Exception as error:
        future = error
    answer = answer_of(future)
    for index, output in enumerate(answer.outputs):
        if output.finish_reason != "cancelled" and texts[index] != output.text:
            answer.error = f"the deltas add up to {texts[index]!r}, not to {output.text!r}"
    return answer


def _judge_text(case, answer):
    prompt, fields = case.request.prompt, case.request.fields
    if case.kind == "guide":
        pattern = fields["guided_decoding"]["regex"]
        assert all(re.fullmatch(pattern, output.text) for output in answer.outputs), (case, answer)
        return
    tokenizer, stops = models.tokenizer("llama"), fields["stop"]

    def ends(ids):
        return ids[-1] == 0 or any(map(tokenizer.decode(ids).__contains__, stops))

    if "n" in fields:
        logits = brute_force.next_logits("llama", prompt)
        found = brute_force.search(
            lambda h: logits(h).log_softmax(dim=1), fields["max_tokens"], [fields["n"]], ends=ends
        )
        right = [output.token_ids for output in found]
    else:
        (ids,) = oracle.expected_tokens("llama", Request(prompt, max_tokens=fields["max_tokens"]))
        right = [next((ids[:count] for count in range(1, len(ids)) if ends(ids[:count])), ids)]
    assert answer.tokens == right, case


def _judge(case, answer):
    if case.error:
        assert case.error in (answer.error or ""), (case, answer)
        return "refused or failed"
    assert answer.error is None, (case, answer)
    if case.aborted_after is not None and "cancelled" in {output.finish_reason for output in answer.outputs}:
        return "aborted under way" if any(answer.tokens) else "aborted while waiting"
    if case.kind in ("guide", "stop string"):
        _judge_text(case, answer)
        return f"right: {case.kind}"
    if case.kind == "prompt logprobs":
        assert len(answer.outputs[0].prompt_logprobs) == len(case.request.prompt), case
    expected = embedding_prompts.expected("llama", case.request, **case.generate_kwargs)
    best, fields = expected[0], case.request.fields
    stops_at_the_limit = best.stop_reason is not None and len(best.token_ids) + 1 == fields["max_tokens"]
    if stops_at_the_limit and "n" not in fields and answer.outputs[0].finish_reason == "length":
        # Upstream's sampler puts the length before a stop token, and so keeps that token.
        best.token_ids, best.finish_reason = [*best.token_ids, best.stop_reason], "length"
    oracle.assert_same(answer, expected, case)
    return f"right: {case.kind}"


def _live_states(llm):
    """Searches and processor chains that are still reachable."""
    gc.collect()
    return Counter(type(item).__name__ for item in gc.get_objects() if type(item) in (Search, Chain))
