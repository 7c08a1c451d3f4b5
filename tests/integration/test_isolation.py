"""Every field of `SamplingParams`, alone and in pairs, beside a neighbour whose tokens must be right."""

import dataclasses
import math

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies

from tensorrt_llm_ext.embedded import SamplingParams
from tensorrt_llm_ext.processors import Ban
from tests.harness import Request, answer_of, models, oracle, sampling_params, tree

from .engine_state import assert_idle, loop_error

PROMPT = models.prompt(1)
NEIGHBOURS = [Request(models.prompt(7), width, max_tokens=6) for width in (1, 3)]


def force_the_largest(req_id, logits, token_ids, stream_ptr, client_id):
    logits[..., 5] = torch.finfo(logits.dtype).max


def fill_with_the_smallest(req_id, logits, token_ids, stream_ptr, client_id):
    logits.fill_(torch.finfo(logits.dtype).min)


def write_nan(req_id, logits, token_ids, stream_ptr, client_id):
    logits[..., 5] = math.nan


INTEGERS = [0, 2, -1, 400, 2**31, 2**64, 1.5, "3"]
NUMBERS = [0.0, 0.7, 1 - 1e-7, 1e-38, 1e-50, -1.0, 1e38, math.inf, math.nan, "1"]
TEXTS = ["e", ["", "x"], ("th", "é"), [], [5], "\ud800"]
IDS = [[2], (3, 4), np.array([2, 3]), [], [-1], [10**6], [2**31], ["a"], 7]
OWN_VALUES = {
    "stop": TEXTS,
    "bad": TEXTS,
    "stop_token_ids": [*IDS, list(range(1, 300))],
    "bad_token_ids": [*IDS, list(range(400))],
    "beam_width_array": IDS,
    "embedding_bias": [[1.0] * 400, [1.0], [math.nan] * 400, [-math.inf] * 400, [3e38] * 400],
    "logits_processor": [force_the_largest, fill_with_the_smallest, write_nan, Ban([5]), 5, []],
    "guided_decoding": [{"regex": "a|b"}, {"regex": "("}, {}],
    "additional_model_outputs": [["logits"], ["nothing"], [], [5]],
    "n": [0, 2, 9, -1, 2**31, 1.5],
    "best_of": [0, 2, 9, 2**31, 2.5],
    "max_tokens": [0, 1, -1, 1.5, "3"],
    "logprobs_mode": ["processed"],
    "lookahead_config": [5],
}
BY_TYPE = {"bool": [True, False, None], "float": NUMBERS, "int": INTEGERS}
VALUES = {
    field.name: OWN_VALUES.get(field.name) or BY_TYPE[field.type.split()[0]]
    for field in dataclasses.fields(SamplingParams)
}
SETTINGS = [(name, value) for name, values in VALUES.items() for value in values]
KINDS = [{}, {"temperature": 0.7}, {"temperature": 0.7, "n": 2}, {"use_beam_search": True, "n": 2}]


def serve_beside_neighbours(llm, odd):
    """`odd` holds fields, and whether to stream. Fields that `SamplingParams` itself refuses are left out."""
    futures = []
    for fields, streaming in odd:
        try:
            params = sampling_params(llm, **{"max_tokens": 3} | fields)
        except (ValueError, TypeError):
            continue
        try:
            futures.append((fields, llm.generate_async(PROMPT, params, streaming=streaming)))
        except Exception as error:
            futures.append((fields, error))
        if len(futures) == 1:
            near = [llm.generate_async(r.prompt, sampling_params(llm, **r.fields)) for r in NEIGHBOURS]
    return [(repr(fields), answer_of(future)) for fields, future in futures], list(map(answer_of, near))


def assert_isolated(engine, odd):
    answers, neighbours = engine.call(serve_beside_neighbours, [({}, False), *odd])
    oracle.assert_matches("llama", NEIGHBOURS, neighbours)
    faults = [
        (fields, answer.error)
        for fields, answer in answers
        if not (is_clear(answer.error) if answer.error else all(o.finish_reason for o in answer.outputs))
    ]
    assert not faults, "\n".join(f"{fields:.150}: {error!s:.200}" for fields, error in faults)


def is_clear(error):
    return error.startswith("RequestError") and "Internal error" not in error and "has stopped" not in error


def drive_alone(engine, settings):
    odd = [(KINDS[index % 4] | {name: value}, index % 3 == 0) for index, (name, value) in enumerate(settings)]
    for start in range(0, len(odd), 100):
        assert_isolated(engine, odd[start : start + 100])
    assert_idle(engine)


def drive_pairs(engine, examples):
    setting = strategies.sampled_from(SETTINGS)
    request = strategies.tuples(strategies.sampled_from(KINDS), setting, setting, strategies.booleans())

    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        derandomize=True,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategies.lists(request, min_size=12, max_size=12))
    def drive(batch):
        assert_isolated(engine, [(kind | dict(pair), streams) for kind, *pair, streams in batch])

    drive()
    assert_idle(engine)


def test_every_field_alone_and_in_pairs(host, engines):
    drive_alone(engines.get(host), SETTINGS)
    drive_pairs(engines.get(host), 8)


@pytest.mark.covers("request_checks")
def test_fields_on_several_ranks(trtllm_host, engines, ranks):
    engine = engines.get(trtllm_host, **ranks)
    drive_alone(engine, SETTINGS[:: 1 if "pipeline_parallel_size" in ranks else 7])
    drive_pairs(engine, 4)


@pytest.mark.parametrize("width", [1, 3])
def test_extreme_temperatures_and_logits_give_the_right_tokens(host, engines, width):
    cold, forced, hot = engines.get(host).generate(
        [
            Request(PROMPT, width, max_tokens=4, temperature=1e-38),
            Request(PROMPT, width, max_tokens=4, temperature=0.7, logits_processor=force_the_largest),
            Request(
                PROMPT, width, max_tokens=4, temperature=1e300 if width == 1 else 1e29, bad_token_ids=[0]
            ),
        ]
    )
    assert cold.tokens[0] == oracle.expected_tokens("llama", Request(PROMPT, max_tokens=4))[0]
    assert forced.tokens[0] == [5] * 4
    assert len(hot.tokens[0]) == 4


def test_errors_name_the_cause(host, engines):
    causes = [
        (Request([]), "prompt is empty"),
        (Request(""), "prompt is empty"),
        (Request({"prompt_token_ids": []}), "prompt is empty"),
        (Request({"prompt_token_ids": np.array([], int)}), "prompt is empty"),
        (Request([1, "a"]), "The prompt"),
        (Request({"prompt": 5}), "The prompt"),
        (Request({"text": "a"}), "prompt_token_ids"),
        (Request("a\ud800"), "valid Unicode"),
        (Request(PROMPT, max_tokens="3"), "max_tokens must be an integer"),
        (Request(PROMPT, n=3_000_000, temperature=1.0), "16,384"),
        (Request(PROMPT, stop="x" * 65_537), "65,536"),
        (Request(PROMPT, stop_token_ids=[1] * 262_145), "262,144"),
    ]
    answers = engines.get(host).generate([request for request, _ in causes])
    for (_, cause), answer in zip(causes, answers, strict=True):
        assert cause in answer.error and is_clear(answer.error)


def test_a_prompts_ids_may_come_in_any_sequence(host, engines):
    requests = [Request({"prompt_token_ids": kind(PROMPT)}, max_tokens=3) for kind in (tuple, np.array)]
    oracle.assert_matches("llama", [Request(PROMPT, max_tokens=3)] * 2, engines.get(host).generate(requests))


def abort_in_the_queue(llm, request):
    params = sampling_params(llm, max_tokens=20, ignore_eos=True)
    crowd = [llm.generate_async(PROMPT, params) for _ in range(9)]
    victim = llm.generate_async(request.prompt, sampling_params(llm, **request.fields))
    victim.abort()
    return answer_of(victim), [len(result.result().outputs[0].token_ids) for result in crowd]


def test_an_invalid_request_that_is_aborted_in_the_queue_gets_its_own_error(trtllm_host, engines):
    answer, lengths = engines.get(trtllm_host).call(abort_in_the_queue, Request([1, 500], 3))
    assert "out of range" in answer.error
    assert lengths == [20] * 9


def loop_errors_of_a_new_engine(llm, request):
    limits = {"max_batch_size": 2, "max_num_tokens": 64, "max_seq_len": 64, "cuda_graph_config": None}
    with type(llm)(models.path("llama"), kv_cache_config={"max_tokens": 256}, **limits) as doomed:
        return loop_error(doomed, [request])


@pytest.mark.parametrize("fields", [{"stop": ["", "x"]}, {"temperature": 1e-38}], ids=str)
def test_without_the_patch_one_request_ends_the_loop(trtllm_host, engines, fields):
    if "temperature" in fields:  # the other samplers keep it above 1e-5
        tree.require(trtllm_host, "_torch.pyexecutor.sampling_utils_flashinfer:_StrategyImpls")
    upstream = engines.get(trtllm_host, overlay=False, max_beam_width=1)
    assert upstream.call(loop_errors_of_a_new_engine, Request(PROMPT, **fields))
