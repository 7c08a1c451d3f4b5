"""Streamed beam requests, and aborts."""

import time

import pytest

from tests.harness import Request, answer_of, models, oracle, sampling_params
from tests.harness.requests import plain_logprobs

from .test_beam_search import likely_tokens, straddling_stop_string


def stream(llm, request):
    """Each output's deltas added up, and how many responses came."""
    result = llm.generate_async(request.prompt, sampling_params(llm, **request.fields), streaming=True)
    totals, responses = {}, 0
    for partial in result:
        responses += 1
        for output in partial.outputs:
            total = totals.setdefault(output.index, {"token_ids": [], "text": "", "logprobs": []})
            total["token_ids"] += output.token_ids_diff
            total["text"] += output.text_diff
            total["logprobs"] += plain_logprobs(output.logprobs_diff)
            total["finish_reason"] = output.finish_reason
    return list(totals.values()), responses


CASES = {
    "to_length": lambda: {"ignore_eos": True},
    "fewer_returned": lambda: {"ignore_eos": True, "n": 2},
    "end_token": lambda: {"end_id": likely_tokens(1)[8], "length_penalty": 1.0, "early_stopping": 2},
    "stop_string": lambda: {"stop": straddling_stop_string(models.prompt(1))},
}


@pytest.mark.parametrize("case", CASES)
def test_deltas_add_up_to_the_unstreamed_answer(host, engines, case):
    engine, request = (
        engines.get(host),
        Request(models.prompt(1), 4, max_tokens=40, logprobs=0, **CASES[case]()),
    )
    (whole,) = engine.generate([request])
    totals, responses = engine.call(stream, request)
    assert responses > 1
    for total, output in zip(totals, whole.outputs, strict=True):
        for name in ("token_ids", "text", "finish_reason"):
            assert total[name] == getattr(output, name)
        assert total["logprobs"] == [pytest.approx(entries, abs=1e-4) for entries in output.logprobs]


def abort_midway(llm, aborted, beside):
    victim, other = (
        llm.generate_async(request.prompt, sampling_params(llm, **request.fields), streaming=streaming)
        for request, streaming in ((aborted, True), (beside, False))
    )
    streamed = list(next(iter(victim)).outputs[0].token_ids)
    victim.abort()
    return streamed, answer_of(victim), answer_of(other)


def test_an_aborted_request_ends_alone(host, engines):
    aborted = Request(models.prompt(1), 4, max_tokens=150, ignore_eos=True)
    beside = Request(models.prompt(2), 4, max_tokens=30, ignore_eos=True)
    streamed, victim, other = engines.get(host).call(abort_midway, aborted, beside)
    assert [output.finish_reason for output in victim.outputs] == ["cancelled"] * 4
    assert all(tokens[: len(streamed)] == streamed and len(tokens) < 150 for tokens in victim.tokens)
    oracle.assert_matches("llama", [beside], [other])


def held_resources(llm):
    executor = llm._executor.engine
    slots = next(
        m for m in executor.resource_manager.resource_managers.values() if hasattr(m, "slot_manager")
    )
    for _ in range(100):  # the answer is sent just before its resources are freed
        if not slots.slot_manager.slot_mapping:
            break
        time.sleep(0.05)
    time.sleep(0.1)
    return len(slots.slot_manager.slot_mapping), executor.kv_cache_manager.get_num_free_blocks()


def test_an_aborted_request_frees_its_slot_and_cache(trtllm_host, engines):
    engine = engines.get(trtllm_host)
    before = engine.call(held_resources)
    request = Request(models.prompt(1, 40), 8, max_tokens=110, ignore_eos=True)
    _, victim, _ = engine.call(abort_midway, request, Request([1], max_tokens=1))
    assert victim.outputs[0].finish_reason == "cancelled"
    assert engine.call(held_resources) == before
    assert before[0] == 0
