"""Stops at width 1, streamed samples, and the prompt's log-probabilities."""

import functools
import time
from unittest import mock

import pytest
import torch

from tensorrt_llm_ext.processors import Prefix
from tests.harness import Request, answer_of, models, oracle, sampling_params, tree

from .engine_state import assert_idle
from .test_streaming import stream

PROMPT = models.prompt(1)
TEXT = "It was the best of times, it was the worst"


def spelling(text=TEXT, width=1, **fields):
    ids = models.tokenizer("llama").encode(text)
    return Request(PROMPT, width, max_tokens=len(ids), logits_processor=Prefix(ids), **fields)


def assert_stops_alike(engine):
    for fields, right in (
        ({"stop": ["worst", "as the b"]}, "It w"),  # the first in the text, and across tokens
        ({"stop": " best of"}, "It was the"),
        ({"stop": " best of", "include_stop_str_in_output": True}, "It was the best of"),
        ({"stop": "the best of all"}, TEXT),
        ({"stop": " was", "min_tokens": 4}, "It was the best of times, it"),
        ({"stop": "f tim", "n": 2, "temperature": 1.0}, "It was the best o"),
    ):
        (whole,) = engine.generate([request := spelling(**fields)])
        totals, _ = engine.call(stream, request)
        count = fields.get("n", 1)
        assert [output.text for output in whole.outputs] == [right] * count, fields
        assert [total["text"] for total in totals] == [right] * count, fields
        assert (len(whole.tokens[0]) < request.fields["max_tokens"]) == (right != TEXT)


def test_a_stream_and_a_whole_answer_stop_alike(host, engines):
    assert_stops_alike(engines.get(host))


def test_many_stop_tokens_at_width_one(host, engines):
    stops = list(range(5, 400, 3))
    many, few = (
        Request(PROMPT, max_tokens=20, stop_token_ids=ids) for ids in ([*stops, *range(400, 32_000)], stops)
    )
    (answer,) = engines.get(host).generate([many])
    oracle.assert_matches("llama", [few], [answer])
    assert answer.outputs[0].stop_reason in stops


def test_a_prompt_in_the_output_holds_no_stop_string(host, engines):
    request = spelling(
        stop=["fox", " best"], logprobs=tree.fewest_logprobs(host), exclude_input_from_output=False
    )
    request.prompt = models.tokenizer("llama").encode("the quick fox")
    (output,) = engines.get(host).generate([request])[0].outputs
    assert output.text == "the quick foxIt was the"
    assert output.token_ids[: len(request.prompt)] == request.prompt


def test_each_output_of_a_stream_ends_where_fewer_texts_exist(host, engines):
    request = Request(PROMPT, 3, max_tokens=8, guided_decoding={"regex": "~~(\\^|\\$)"})
    totals, _ = engines.get(host).call(stream, request)
    assert [total["finish_reason"] for total in totals] == ["stop"] * 3
    assert {total["text"] for total in totals} == {"~~^", "~~$"}


_calls = []


def end_the_second_sample_early(fails, request_id, logits, *_):
    _calls.append(request_id)
    if is_last := request_id != _calls[0] and _calls.count(request_id) == 2:
        assert not fails, "that is enough"
    logits.fill_(-torch.inf)
    logits[..., 7 if is_last else 5] = 0


def stream_two_samples_to_a_slow_reader(llm, fails):
    """All the responses of both are collected at once."""
    _calls.clear()
    executor, force = llm._executor.engine, functools.partial(end_the_second_sample_early, fails)
    collect = executor.await_responses

    def late(*args, **kwargs):
        time.sleep(1)
        executor._enqueue_responses([(0, None)])  # as disaggregated serving does
        return collect(*args, **kwargs)

    with mock.patch.object(executor, "await_responses", late):
        time.sleep(0.3)  # for the call that is under way
        params = sampling_params(llm, n=2, temperature=1.0, max_tokens=4, end_id=7, logits_processor=force)
        return answer_of(llm.generate_async(PROMPT, params, streaming=True))


@pytest.mark.parametrize("fails", [False, True])
def test_a_slow_reader_gets_a_requests_last_response_last(trtllm_host, engines, fails):
    engine, after = engines.get(trtllm_host), [Request(PROMPT, max_tokens=2)]
    answer = engine.call(stream_two_samples_to_a_slow_reader, fails)
    if fails:
        assert "that is enough" in answer.error
    else:
        assert [output.finish_reason for output in answer.outputs] == ["length", "stop"]
    oracle.assert_matches("llama", after, engine.generate(after))


def test_without_the_patch_a_slow_reader_loses_a_sample(trtllm_host, engines):
    engine = engines.get(trtllm_host, disable=["whole_answers"])
    assert engine.call(stream_two_samples_to_a_slow_reader, False).outputs[1].token_ids == []
    engine.discard()


def prompt_logprobs_twice(llm, prompt, **fields):
    params = sampling_params(llm, max_tokens=3, **fields)
    llm.generate_async(prompt, sampling_params(llm, max_tokens=1)).result()
    return [answer_of(llm.generate_async(prompt, params, streaming=streams)) for streams in (False, True)]


def assert_whole_prompt_logprobs(engine):
    prompt = models.prompt(16, 100)
    right = models.model("llama")(torch.tensor([prompt])).logits[0].log_softmax(dim=1).max(dim=1)
    right = [
        {token: pytest.approx(value, abs=1e-3)}
        for value, token in zip(*(x.tolist() for x in right), strict=True)
    ]
    for fields in ({}, {"n": 2, "temperature": 1.0}, {"n": 2, "use_beam_search": True}):
        answers = engine.call(
            lambda llm, f=fields: prompt_logprobs_twice(llm, prompt, prompt_logprobs=1, **f)
        )
        for answer in answers:
            assert [output.prompt_logprobs for output in answer.outputs] == [right] * fields.get("n", 1)


def test_prompt_logprobs_are_whole_with_block_reuse(host, engines):
    assert_whole_prompt_logprobs(engines.get(host))


def test_without_the_patch_block_reuse_drops_prompt_logprobs(trtllm_host, engines):
    upstream = engines.get(trtllm_host, overlay=False, max_beam_width=1)
    answer, _ = upstream.call(
        lambda llm: prompt_logprobs_twice(llm, models.prompt(16, 100), prompt_logprobs=1)
    )
    assert len(answer.outputs[0].prompt_logprobs) < 100


def abort_a_stream(llm):
    params = sampling_params(llm, max_tokens=100, ignore_eos=True, prompt_logprobs=1)
    result = next(iter(llm.generate_async(PROMPT, params, streaming=True)))
    result.abort()
    return answer_of(result).outputs[0]


@pytest.mark.covers("whole_answers")
def test_on_several_ranks(trtllm_host, engines, ranks):
    engine = engines.get(trtllm_host, **ranks)
    assert_stops_alike(engine)
    assert_whole_prompt_logprobs(engine)
    aborted = engine.call(abort_a_stream)
    assert (aborted.finish_reason, len(aborted.prompt_logprobs)) == ("cancelled", len(PROMPT))
    assert_idle(engine)
