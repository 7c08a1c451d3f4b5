"""What a client can make large costs no more than it must. Work is counted here, never timed."""

import tracemalloc
from unittest import mock

import pytest

from tests.harness import Request, answer_of, models, sampling_params
from tests.harness.requests import generate

from .test_isolation import is_clear
from .test_streaming import stream

PROMPT = models.prompt(1)


def tokens_decoded(llm, request):
    tokenizer = getattr(llm.tokenizer, "tokenizer", llm.tokenizer)
    with mock.patch.object(tokenizer, "decode", wraps=tokenizer.decode) as decode:
        totals, responses = stream(llm, request)
    return totals, responses, sum(len(call.args[0]) for call in decode.call_args_list)


def test_a_stream_of_beams_decodes_each_token_a_few_times(host, engines):
    request = Request(PROMPT, 2, max_tokens=120, ignore_eos=True)
    totals, responses, decoded = engines.get(host).call(tokens_decoded, request)
    decode = models.tokenizer("llama").decode
    assert [each["text"] for each in totals] == [decode(each["token_ids"], True) for each in totals]
    assert responses > 25 and 2 * 120 <= decoded < 2 * 120 * 8


def responses_with_prompt_logprobs(llm):
    params = sampling_params(llm, max_tokens=6, ignore_eos=True, prompt_logprobs=2)
    result = llm.generate_async(PROMPT, params, streaming=True)
    with mock.patch.object(result, "_handle_response", wraps=result._handle_response) as read:
        lengths = [len(partial.outputs[0].prompt_logprobs) for partial in result]
    return lengths, [bool(getattr(call.args[0], "logprobs", None)) for call in read.call_args_list]


def test_a_stream_is_sent_its_prompt_logprobs_once(trtllm_host, engines):
    lengths, were_sent = engines.get(trtllm_host).call(responses_with_prompt_logprobs)
    assert (lengths, were_sent) == ([len(PROMPT)] * 6, [True] + [False] * 5)


def stops_gone_through(llm, request):
    params = sampling_params(llm, **request.fields)
    kind, sizes = type(params), []
    listing = kind._get_stop_reasons_and_words

    def counted(self):
        sizes.append(len(found := listing(self)))
        return found

    with mock.patch.object(kind, "_get_stop_reasons_and_words", counted):
        return answer_of(llm.generate_async(request.prompt, params)), sum(sizes)


def test_the_caller_does_not_go_through_the_stop_tokens_for_each_beam(trtllm_host, engines):
    request = Request(PROMPT, 8, max_tokens=4, stop_token_ids=list(range(1, 32_000)))
    answer, count = engines.get(trtllm_host).call(stops_gone_through, request)
    assert len({output.stop_reason for output in answer.outputs} - {None}) >= 7
    assert 0 < count <= 8 * 8


def test_samples_share_their_stops(engines):
    def bytes_held(llm):
        stops = {"stop_token_ids": list(range(400, 16_400)), "stop": [f"{n:064}" for n in range(1024)]}
        llm.generate(PROMPT, sampling_params(llm, max_tokens=1, stop="warm up"))
        tracemalloc.start()
        result = llm.generate_async(PROMPT, sampling_params(llm, n=64, temperature=1.0, **stops))
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        result.abort()
        return held

    assert engines.get("embedded").call(bytes_held) < 4 << 20  # a copy for each sample takes 40 MB


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"n": 8, "temperature": 1.0, "stop_token_ids": [1] * 131_073}, "1,048,576"),
        ({"bad": ["x"] * 16_385}, "16,384"),
        ({"bad": "x" * 262_145}, "262,144"),
    ],
    ids=["stop tokens", "bad strings", "bad bytes"],
)
def test_a_limit_is_named(host, engines, fields, limit):
    (answer,) = engines.get(host).generate([Request(PROMPT, **fields)])
    assert is_clear(answer.error) and limit in answer.error


def under_a_low_limit(llm, requests):
    with mock.patch("tensorrt_llm_ext.beams.fields.MAX_LOGPROBS", 2000):
        return [answer.error for answer in generate(llm, requests)]


def test_many_logprobs_are_limited_by_their_total(host, engines):
    within = [
        Request(PROMPT, 2, max_tokens=2, logprobs=400),
        Request(PROMPT, max_tokens=21, logprobs=100),
        Request(models.prompt(1, 158), max_tokens=1000, logprobs=400),  # the window ends it
    ]
    beyond = [
        Request(PROMPT, 2, max_tokens=3, logprobs=400),
        Request(PROMPT, max_tokens=None, logprobs=101),
        Request(PROMPT, max_tokens=1, prompt_logprobs=400),
    ]
    errors = engines.get(host).call(under_a_low_limit, within + beyond)
    assert errors[:3] == [None] * 3
    assert all(is_clear(error) and "the limit is 2,000" in error for error in errors[3:])
