"""The embedded host's API: inputs, refusals, threads and shutdown."""

import ast
import asyncio
import copy
import dataclasses
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tensorrt_llm_ext import counters, telemetry
from tensorrt_llm_ext.embedded import GuidedDecodingParams, RequestError, SamplingParams
from tensorrt_llm_ext.embedded import llm as llm_module
from tensorrt_llm_ext.processors import Allow, Ban
from tensorrt_llm_ext.prompts import mixed_prompt
from tests.harness import hosts, oracle
from tests.harness.models import prompt
from tests.harness.requests import Request, answer_of, generate

from .embedded_engines import WIDTHS, params, start, tokens


def test_refused_and_failed_requests_are_counted_once_each(llm):
    stuck = {"logits_processor": [Allow([5]), Ban([5])]}
    requests = [Request(prompt(0), 3, **stuck), Request(prompt(0), n=2, temperature=1, **stuck)]
    before = counters(llm)
    answers = generate(llm, [*requests, Request([]), Request(prompt(0), max_tokens=2)])
    assert [bool(answer.error) for answer in answers] == [True, True, True, False]
    counted = counters(llm) - before
    assert (counted["failed_requests"], counted["refusals"]) == (2, 1)


def test_every_form_of_input(llm):
    ids = llm.tokenizer.encode("The quick brown")
    forms = [
        "The quick brown",
        ids,
        {"prompt": "The quick brown"},
        {"prompt_token_ids": ids},
        torch.tensor(ids),
    ]
    expected = oracle.expected_tokens("llama", Request(ids))
    assert [tokens(result) for result in llm.generate(forms)] == [expected] * 5
    assert [tokens(llm.generate(form)) for form in forms] == [expected] * 5
    assert llm.generate([]) == []
    result = llm.generate("The quick brown", SamplingParams(truncate_prompt_tokens=2, max_tokens=3))
    assert (result.prompt, result.prompt_token_ids, result.finished) == ("The quick brown", ids[:2], True)
    assert result.outputs[0].text == llm.tokenizer.decode(result.outputs[0].token_ids)
    with pytest.raises(ValueError, match="1 sampling_params for 2 prompts"):
        llm.generate(["a", "b"], [params()])


def test_the_callers_params_are_left_alone(llm):
    given = params(2, max_tokens=2, stop="zz", stop_token_ids=[5], bad="fox")
    before = copy.deepcopy(given)
    llm.generate("The", given)
    assert given == before


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (Request([1], 9), "width 9 is above max_beam_width 8"),
        (Request(""), "empty"),
        (Request([1, 400]), "token id 400"),
        (Request([1.5]), "integer token ids"),
        (Request({"multi_modal_data": 1, "prompt": "a"}), "multi_modal_data"),
        (Request([1], max_tokens=0), "max_tokens"),
        (Request([1], stop=""), "empty string"),
        (Request([1], 2, length_penalty=float("nan")), "length_penalty"),
        (Request(prompt(0, 600)), "600 tokens, which leaves none to generate within max_seq_len 512"),
        (Request(mixed_prompt(torch.zeros(2, 5))), "hidden size 5"),
        (Request([1], logits_processor=lambda *_: 1 / 0), "ZeroDivisionError"),
        (Request([1], 3, logits_processor=lambda _, logits, *__: logits.fill_(torch.nan)), "NaN"),
        (Request([1], logits_processor=[Allow([3]), Ban([3])]), "no legal token"),
        (Request([1], 3, guided_decoding={"regex": "("}), "egex"),
    ],
)
def test_a_bad_request_ends_alone(llm, bad, cause):
    good = [Request(prompt(1), max_tokens=5), Request(prompt(2), 3, max_tokens=5)]
    first, failed, last = generate(llm, [good[0], bad, good[1]])
    assert failed.error.startswith("RequestError") and cause in failed.error
    oracle.assert_matches("llama", good, [first, last])


def test_generate_leaves_nothing_queued_when_it_raises(llm):
    with pytest.raises(RequestError):
        llm.generate([[1], [2]], [params(), params(9)])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 2}, "Greedy"),
        ({"n": 3, "best_of": 2, "use_beam_search": True}, "best_of"),
        ({"top_p": 1.5}, "top_p"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": -1}, "top_k"),
        ({"logprobs_mode": "other"}, "logprobs_mode"),
    ],
)
def test_bad_sampling_params_are_refused(fields, cause):
    with pytest.raises(ValueError, match=cause):
        SamplingParams(**fields)


def test_a_request_takes_one_guide():
    with pytest.raises(ValueError, match="regex and json_object"):
        GuidedDecodingParams(regex="a", json_object=True)


@pytest.mark.skipif(hosts.why_absent("source") is not None, reason="needs upstream's source")
@pytest.mark.parametrize("ours", [SamplingParams, GuidedDecodingParams])
def test_fields_and_defaults_are_upstreams(ours):
    module = ast.parse((hosts.source_root() / "tensorrt_llm/sampling_params.py").read_text())
    theirs = next(node for node in module.body if getattr(node, "name", None) == ours.__name__)
    defaults = {
        node.target.id: "raw"
        if ast.unparse(node.value) == "LogprobMode.RAW"
        else ast.literal_eval(node.value)
        for node in theirs.body
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_")
    }
    assert {field.name: field.default for field in dataclasses.fields(ours)} == defaults


def test_callers_may_switch_inference_mode_on_and_off():
    llm = start()
    with torch.inference_mode():
        inside = llm.generate([1], params(2, max_tokens=3))
    assert tokens(llm.generate([1], params(2, max_tokens=3))) == tokens(inside)


def test_a_field_without_effect_warns_once(llm, caplog):
    telemetry.warn_once.cache_clear()
    llm.generate([[1], [2]], params(max_tokens=1, length_penalty=1.0, top_p_decay=0.5))
    assert [message.split()[0] for message in caplog.messages] == ["top_p_decay", "length_penalty"]


@WIDTHS
def test_abort_keeps_what_was_found_and_frees_the_rest(llm, width):
    running = llm.generate_async(prompt(1), params(width, ignore_eos=True), streaming=True)
    for _ in range(3):
        next(running)
    waiting = llm.generate_async(prompt(2), params(width))
    for result, length in ((running, 3), (waiting, 0)):
        result.abort()
        assert result.aborted()
        assert [(o.length, o.finish_reason) for o in result.result().outputs] == [
            (length, "cancelled")
        ] * width


def test_threads_and_coroutines_share_the_engine(llm):
    requests = [Request(prompt(width), width, max_tokens=8) for width in (1, 2, 3, 4)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda request: generate(llm, [request])[0], requests))
    oracle.assert_matches("llama", requests, answers)

    async def stream(request):
        settings = SamplingParams(**request.fields)
        return [item async for item in llm.generate_async(request.prompt, settings, streaming=True)][-1]

    async def main():
        return await asyncio.gather(
            llm.generate_async(prompt(1), params(max_tokens=8)), *map(stream, requests[1:])
        )

    oracle.assert_matches("llama", requests, [answer_of(result) for result in asyncio.run(main())])


def test_a_timeout_leaves_the_request_running(llm):
    result = llm.generate_async(prompt(1), params(max_tokens=5))
    with pytest.raises(TimeoutError):
        result.result(timeout=0)
    assert result.result().outputs[0].length == 5


def test_shutdown_frees_the_model_though_results_are_kept():
    with start() as llm:
        done, unfinished = llm.generate([1], params(2, max_tokens=2)), llm.generate_async([1])
        model = weakref.ref(llm._engine._model.module)
    assert unfinished.result().outputs[0].finish_reason == "cancelled" and done.finished
    gc.collect()
    assert model() is None
    with pytest.raises(RuntimeError, match="shut down"):
        llm.generate([1])


def test_the_progress_bar_shows_only_on_long_work(llm, capsys, monkeypatch):
    monkeypatch.setattr(llm_module, "_BAR_DELAY_S", 3600)
    llm.generate([1])
    monkeypatch.setattr(llm_module, "_BAR_DELAY_S", 0)
    llm.generate([1], use_tqdm=False)
    assert not capsys.readouterr().err
    llm.generate([[1], [2]])
    assert "2.0/2" in capsys.readouterr().err
