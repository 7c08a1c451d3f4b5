"""Random requests, good and bad, on a small cache. scripts/soak.py and test_soak.py run it."""

import contextlib
import gc
import os
import time
from collections import Counter, defaultdict

import psutil
import pytest
import torch

from tensorrt_llm_ext.beams.search import Search
from tensorrt_llm_ext.processors.chain import Chain
from tests.harness import models, oracle, ranks
from tests.harness.requests import Answer, Request, answer_of, generate, sampling_params

from .engine_state import held, held_by
from .soak_cases import cases
from .test_isolation import is_clear

#: 32 blocks: the widest and longest requests below need most of them.
ENGINE = {
    "max_num_tokens": 96,
    "enable_chunked_prefill": True,
    "kv_cache_config": {"max_tokens": 1024},
    "cuda_graph_config": {"batch_sizes": [1, 4, 8], "enable_padding": True},
}
#: Batching changes a float32 logit of the tiny model by about this much.
_ROUNDING = 2e-5


def run_round(engine, seed, count, deadline):
    """Returns the outcomes, counted, and a line for each request or leak that was not as it should be."""
    batch, states_before = cases(seed, count), engine.call(_left_on_every_rank)
    jobs = [(case.request, case.streams, case.aborted_after) for case in batch]
    answers, extra_responses = engine.call(_serve, jobs, deadline=deadline)
    outcomes, faults = Counter(), []
    for index, (case, answer) in enumerate(zip(batch, answers, strict=True)):
        try:
            outcomes[_judge(case, answer)] += 1
        except AssertionError as error:
            is_tie = case.right is not None and _is_right_within_rounding(case, answer)
            outcomes["right: a tie within rounding" if is_tie else "WRONG"] += 1
            if not is_tie:
                faults.append(f"request {index}: {error!s:.1500}\n  {case!r:.1500}\n  {answer!r:.1500}")
    left = engine.call(_left_on_every_rank) - states_before
    left += Counter(engine.call(held), responses=extra_responses)
    return outcomes, faults + [f"left over: {dict(left)}"] * bool(left)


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


def _serve(llm, jobs):
    futures, answers = [_submit(llm, request, streams) for request, streams, _ in jobs], []
    for index, (future, (_, streams, _)) in enumerate(zip(futures, jobs, strict=True)):
        waiting = zip(futures, jobs, strict=True)
        victims = [each for each, (*_, after) in waiting if after == index and not isinstance(each, Answer)]
        if streams and not isinstance(future, Answer):
            answers.append(_streamed(future, victims))
            continue
        for victim in victims:
            victim.abort()
        answers.append(future if isinstance(future, Answer) else answer_of(future))
    generate(llm, [Request([1], max_tokens=2)])  # a second answer to any of them would arrive before this one
    return answers, sum(future.queue.qsize() for future in futures if hasattr(future, "queue"))


def _submit(llm, request, streams):
    try:
        params = sampling_params(llm, **request.fields)
    except (ValueError, TypeError) as error:
        return Answer(error=f"RequestError from SamplingParams: {error}")
    try:
        return llm.generate_async(request.prompt, params, streaming=streams)
    except Exception as error:
        return answer_of(error)


def _streamed(future, victims):
    """The answer, or an error if its deltas don't add up to it. Its first response aborts `victims`."""
    texts = defaultdict(str)
    try:
        for partial in future:
            while victims:
                victims.pop().abort()
            for output in partial.outputs:
                texts[output.index] += output.text_diff
    except Exception as error:
        return answer_of(error)
    answer = answer_of(future)
    for index, output in enumerate(answer.outputs):
        if output.finish_reason != "cancelled" and texts[index] != output.text:
            answer.error = f"the deltas add up to {texts[index]!r}, not to {output.text!r}"
    return answer


def _judge(case, answer):
    if answer.error:
        is_meant = case.error in answer.error if case.error else case.kind == "odd fields"
        assert is_meant and is_clear(answer.error), answer.error
        return "refused or failed"
    reasons = {output.finish_reason for output in answer.outputs}
    if case.aborted_after is not None and "cancelled" in reasons:
        return "aborted under way" if any(answer.tokens) else "aborted while waiting"
    assert case.error is None, "it was served"
    assert reasons and reasons <= {"stop", "length"}, reasons
    if case.kind == "yes or no":
        texts, fields = [output.text for output in answer.outputs], case.request.fields
        assert set(texts) <= {"yes", "no"} and (case.streams or len(set(texts)) == len(texts)), fields
    if case.right is None:
        return f"served: {case.kind}"
    _compare(case, answer)
    if case.kind == "logprobs":
        _compare_logprobs(case.request, answer)
    return f"right: {'embeddings' if hasattr(case.request.prompt, 'parts') else case.kind}"


def _compare(case, answer):
    right, fields = case.right(), case.request.fields
    if case.streams:  # it has begun every output, and so ends each
        right += right[-1:] * (fields.get("n", 1) - len(right))
    assert len(answer.outputs) == len(right), right
    for got, output in zip(answer.outputs, right, strict=True):
        if output.token_ids is None:
            output.token_ids = got.token_ids
        is_plain = not fields.get("use_beam_search")
        stops_at_the_limit = (
            output.stop_reason is not None and len(output.token_ids) + 1 == fields["max_tokens"]
        )
        if is_plain and stops_at_the_limit and got.finish_reason == "length":
            # Upstream's sampler puts the length before a stop token, and so keeps that token.
            output.token_ids, output.finish_reason = [*output.token_ids, output.stop_reason], "length"
        text = output.text or models.tokenizer("llama").decode(output.token_ids, skip_special_tokens=True)
        # Upstream's stream never gives the bytes at its end that make no character.
        unfinished = "\ufffd" if is_plain and case.streams else ""
        assert (got.token_ids, got.text.rstrip(unfinished)) == (output.token_ids, text.rstrip(unfinished)), (
            right
        )
    oracle.assert_same(answer, right, right)


@torch.inference_mode()
def _compare_logprobs(request, answer):
    start, count = len(request.prompt), request.fields["logprobs"]
    for output in answer.outputs:
        ids = torch.tensor([request.prompt + output.token_ids])
        rows = models.model("llama")(ids).logits[0].log_softmax(dim=1)  # [position, vocab]
        positions = [
            *zip(output.prompt_logprobs, rows[:start], [1] * start, strict=False),
            *zip(output.logprobs, rows[start - 1 : -1], [count] * len(rows), strict=False),
        ]
        assert (len(output.prompt_logprobs), len(output.logprobs)) == (start, len(output.token_ids))
        for entries, row, size in positions:
            values = list(entries.values())
            assert values == pytest.approx(row[list(entries)].tolist(), abs=1e-3)
            assert sorted(values)[-size:] == pytest.approx(row.topk(size).values.tolist()[::-1], abs=1e-3)


def _is_right_within_rounding(case, answer):
    """Whether `transformers` gives this very answer once its logits are off by as much as rounding."""
    noise = torch.Generator().manual_seed(0)

    def disturb(module, inputs, logits):
        return logits + _ROUNDING * torch.randn(logits.shape, generator=noise)

    with models.model("llama").lm_head.register_forward_hook(disturb):
        for _ in range(30):
            with contextlib.suppress(AssertionError):
                return bool(_judge(case, answer))
    return False


def _left_on_every_rank(llm):
    held(llm)  # waits until it is idle
    on_ranks = "OMPI_COMM_WORLD_SIZE" in os.environ
    return sum(ranks.on_every_rank(_left_here), Counter()) if on_ranks else _left_here()


def _left_here():
    """Searches and processor chains that are still reachable, and what this rank's executors hold."""
    for _ in range(10):  # a later stage frees a request a little after the first
        gc.collect()
        objects = gc.get_objects()
        left = Counter(type(item).__name__ for item in objects if type(item) in (Search, Chain))
        for item in objects:
            if type(item).__name__ == "PyExecutor" and item.worker_started and not item.is_shutdown:
                left += Counter(held_by(item))
        if not left:
            break
        time.sleep(0.1)
    return left
