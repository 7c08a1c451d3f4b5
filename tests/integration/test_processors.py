"""Logits processors on whole requests."""

import math
import pickle
import threading

import pytest
import torch
import transformers

from tensorrt_llm_ext.processors import Allow, Ban, Bias, Choice, FromTransformers, Prefix, StateMachine
from tests.harness import brute_force, models, oracle, tree
from tests.harness.requests import Request, generate, sampling_params

from . import processor_samples as samples
from .processor_samples import END, HISTORY_MASK

WIDTHS = (1, 3, 8)


@pytest.fixture(params=["overlap", "serial"])
def engine(request, engines, host):
    if request.param == "overlap":
        return engines.get(host)
    if host == "embedded":
        pytest.skip("the embedded host has one scheduler")
    return engines.get(host, disable_overlap_scheduler=True)


def at_each_width(seed=0, max_tokens=8, **fields):
    return [Request(models.prompt(seed + w), w, max_tokens=max_tokens, **fields) for w in WIDTHS]


def raw_logits(history):
    return brute_force.next_logits("llama", history)([[]])[0]


@pytest.mark.parametrize("width", [1, 4])
def test_a_callable_gets_each_beams_history_and_raw_logits_once_per_token(engine, tmp_path, width):
    recorder = samples.Recorder(tmp_path / "calls")
    fields = {"max_tokens": 5, "ignore_eos": True}
    requests = [
        Request(models.prompt(1), 3, **fields),
        Request(models.prompt(2), width, logits_processor=recorder, **fields),
    ]
    oracle.assert_matches("llama", requests, engine.generate(requests))
    calls = recorder.calls()
    assert [call["shape"] for call in calls] == [[1, width, models.VOCAB_SIZE]] * 5
    assert calls[0]["token_ids"] == [models.prompt(2)] * width
    for step, call in enumerate(calls):
        assert len({tuple(history) for history in call["token_ids"]}) == (width if step else 1)
        for history, logits in zip(call["token_ids"], call["logits"], strict=True):
            assert len(history) == 7 + step
            assert logits == pytest.approx(raw_logits(history)[:8].tolist(), abs=1e-3)


def test_a_callable_is_not_called_for_unfinished_prefill_chunks(engines, host, tmp_path):
    engine = engines.get(host, enable_chunked_prefill=True, max_num_tokens=64)
    recorders = [samples.Recorder(tmp_path / str(width)) for width in (1, 2)]
    requests = [
        Request(
            models.prompt(90 + width, 140), width, max_tokens=3, ignore_eos=True, logits_processor=recorder
        )
        for width, recorder in enumerate(recorders, 1)
    ]
    oracle.assert_matches("llama", requests, engine.generate(requests))
    for recorder in recorders:
        assert [len(call["token_ids"][0]) for call in recorder.calls()] == [140, 141, 142]


@pytest.mark.parametrize(
    "processor", [samples.history_mask, samples.HistoryMask()], ids=["callable", "class"]
)
def test_a_mask_equals_transformers_and_leaves_other_requests_alone(engine, processor):
    masked, plain = at_each_width(logits_processor=processor), at_each_width(10)
    answers = engine.generate([request for pair in zip(plain, masked, strict=True) for request in pair])
    oracle.assert_matches("llama", plain, answers[::2])
    oracle.assert_matches("llama", masked, answers[1::2], **HISTORY_MASK)


def test_rows_are_right_beside_a_request_that_returns_context_logits(engine):
    masked = at_each_width(20, logits_processor=samples.history_mask)
    asking = Request(
        models.prompt(31), max_tokens=8, return_context_logits=True, logits_processor=samples.history_mask
    )
    requests = [masked[0], asking, *masked[1:]]
    answers = engine.call(samples.generate_in_one_pass, requests)
    oracle.assert_matches("llama", requests, answers, **HISTORY_MASK)
    with torch.inference_mode():
        unedited = models.model("llama")(torch.tensor([asking.prompt])).logits[0]
    torch.testing.assert_close(answers[1].context_logits, unedited, atol=1e-3, rtol=1e-3)


def test_sampled_siblings_each_have_their_own_state(engine):
    prompt = models.prompt(4)
    request = Request(prompt, n=3, temperature=2.0, max_tokens=8, logits_processor=samples.HistoryMask())
    outputs = engine.generate([request])[0].tokens
    assert len(set(map(tuple, outputs))) == 3
    for tokens in outputs:
        for index, token in enumerate(tokens):
            assert token in samples.unlike_the_last_two(prompt + tokens[:index])


def test_logprobs_are_those_of_the_edited_logits(engine, host):
    requests = at_each_width(
        logits_processor=Allow(range(50, 60)), logprobs=tree.fewest_logprobs(host), max_tokens=3
    )
    for request, answer in zip(requests, engine.generate(requests), strict=True):
        output = answer.outputs[-1]
        for index, token in enumerate(output.token_ids):
            right = raw_logits(request.prompt + output.token_ids[:index])[50:60].log_softmax(0)[token - 50]
            assert output.logprobs[index][token] == pytest.approx(right.item(), abs=1e-3)


def test_generation_logits_show_the_edits(engines, host):
    request = Request(
        models.prompt(1), max_tokens=3, return_generation_logits=True, logits_processor=Ban([9])
    )
    logits = engines.get(host).generate([request])[0].outputs[0].generation_logits
    assert logits.isinf().nonzero().tolist() == [[0, 9], [1, 9], [2, 9]]


def test_a_paused_request_keeps_its_state(engines, trtllm_host):
    engine = engines.get(
        trtllm_host,
        max_beam_width=1,
        scheduler_config={"capacity_scheduler_policy": "MAX_UTILIZATION"},
        kv_cache_config={"max_tokens": 192, "enable_block_reuse": False},
    )
    fields = {"max_tokens": 45, "ignore_eos": True, "logits_processor": samples.HistoryMask()}
    requests = [Request(models.prompt(seed, 28), **fields) for seed in range(4)]  # 12 blocks, in a pool of 6
    oracle.assert_matches("llama", requests, engine.generate(requests), **HISTORY_MASK)


def test_built_ins_compose_and_equal_transformers(engine):
    banned, allowed = list(range(100, 200)), list(range(50, 350))
    processors = [Prefix([60, 61]), Ban(banned), Bias({70: 4.0, 300: 3.0}), Allow(allowed)]
    requests = at_each_width(logits_processor=processors)
    oracle.assert_matches(
        "llama",
        requests,
        engine.generate(requests),
        suppress_tokens=banned,
        sequence_bias=[[[70], 4.0], [[300], 3.0]],
        prefix_allowed_tokens_fn=lambda _, ids: [[60], [61], allowed][min(len(ids) - 7, 2)],
        renormalize_logits=True,
    )


def test_a_state_machine_equals_a_brute_force_search(engine):
    table = {"low": dict.fromkeys(range(10, 30), "high"), "high": dict.fromkeys(range(200, 203), "low")}
    request = Request(
        models.prompt(3), 4, max_tokens=7, logits_processor=StateMachine(table, accept=["high"])
    )

    def score_rows(histories):
        logits = brute_force.next_logits("llama", request.prompt)(histories)
        mask = torch.full_like(logits, -math.inf)
        mask[:, [*table["high"], END] if len(histories[0]) % 2 else list(table["low"])] = 0
        return (logits + mask).log_softmax(dim=1)

    right = brute_force.search(score_rows, 7, [4], ends=lambda tokens: tokens[-1] == END)
    oracle.assert_same(engine.generate([request])[0], right)


@pytest.mark.parametrize("renormalize", [True, False])
def test_a_choice_equals_transformers_and_gives_no_filler(engine, renormalize):
    texts = ["the sea", "the sea shore", "quick fox", "quick brown fox", "dog"]
    entries = [[*models.tokenizer("llama").encode(text), END] for text in texts]

    def allowed(_, ids):
        so_far = ids[7:].tolist()
        return [e[len(so_far)] for e in entries if e[: len(so_far)] == so_far and e != so_far] or [END]

    # With early stopping, transformers would count its own filler as finished, and stop short.
    choice = Choice(texts, renormalize=renormalize)
    requests = at_each_width(max_tokens=20, early_stopping=2, logits_processor=choice)
    answers = engine.generate(requests)
    oracle.assert_matches(
        "llama", requests[:2], answers[:2], prefix_allowed_tokens_fn=allowed, renormalize_logits=renormalize
    )
    assert sorted(output.text for output in answers[2].outputs) == sorted(texts)


def test_the_adapter_equals_transformers_at_its_defaults(engine):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(1.7),
        transformers.SequenceBiasLogitsProcessor([[[30], 5.0], [[30, 31], 9.0]]),
    ]
    requests = at_each_width(
        logits_processor=FromTransformers(*processors), presence_penalty=0.0, min_tokens=3
    )
    answers = engine.generate(requests)
    oracle.assert_matches(
        "llama",
        requests,
        answers,
        logits_processor=transformers.LogitsProcessorList(processors),
        min_new_tokens=3,
    )


def test_the_zoos_processors_work_unchanged(engines, trtllm_host):
    pytest.importorskip("logits_processor_zoo")

    def with_the_zoo(llm):
        from logits_processor_zoo import trtllm as zoo

        tokenizer = llm.tokenizer.tokenizer
        # One object on all the requests, though it keeps the first prompt that it sees.
        cite = zoo.CiteFromPromptLogitsProcessor(tokenizer, boost_factor=4.0, boost_eos=False)
        choose = zoo.MultipleChoiceLogitsProcessor(tokenizer, choices=list("12345678"))
        return [
            generate(llm, at_each_width(logits_processor=cite)),
            generate(llm, at_each_width(logits_processor=choose, max_tokens=1)),
        ]

    cited, chosen = engines.get(trtllm_host).call(with_the_zoo)
    for request, answer in zip(at_each_width(), cited, strict=True):
        bias = [[[token], 4.0] for token in set(request.prompt)]
        oracle.assert_matches("llama", [request], [answer], sequence_bias=bias, renormalize_logits=True)
    assert sorted(output.text for output in chosen[2].outputs) == list("12345678")


def test_the_adapter_takes_the_zoos_stateful_processors(engines, host):
    zoo = pytest.importorskip("logits_processor_zoo.transformers")

    def cite():
        return zoo.CiteFromPromptLogitsProcessor(models.tokenizer("llama"), boost_factor=4.0)

    requests = at_each_width(logits_processor=FromTransformers(cite()))
    for request, answer in zip(requests, engines.get(host).generate(requests), strict=True):
        oracle.assert_matches("llama", [request], [answer], logits_processor=[cite()])


FAULTS = {
    "raises": (samples.Raises(), "Raises raised KeyError at generated token 3: 'no such rhyme'"),
    "callable raises": (samples.raising_callable, "raising_callable raised KeyError"),
    "writes NaN": (samples.Overwrite(math.nan), "NaN"),
    "bans all": (samples.Overwrite(-math.inf), "no legal token"),
    "built-ins conflict": ([Allow([5]), Ban([5])], "no legal token"),
    "outside the vocabulary": (Ban([400]), "token id 400 is outside the vocabulary of 400"),
    "wrong signature": (transformers.RepetitionPenaltyLogitsProcessor(1.5), "FromTransformers"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_ends_its_own_request_alone(engine, fault):
    processor, cause = FAULTS[fault]
    sampled = Request(models.prompt(5), n=2, temperature=1.0, ignore_eos=True, logits_processor=processor)
    broken = [*at_each_width(logits_processor=processor, ignore_eos=True)[:2], sampled]
    good = at_each_width(logits_processor=samples.history_mask)
    answers = engine.generate([request for pair in zip(broken, good, strict=True) for request in pair])
    for answer in answers[::2]:
        assert cause in answer.error
    oracle.assert_matches("llama", good, answers[1::2], **HISTORY_MASK)
    oracle.assert_matches("llama", at_each_width()[:1], engine.generate(at_each_width()[:1]))


def test_a_processor_that_does_not_pickle_is_refused_at_submit(engines, host):
    def submit(llm):
        processor = samples.HistoryMask()
        processor.lock = threading.Lock()
        with pytest.raises(Exception, match=r"HistoryMask can't be pickled.*_thread\.lock"):
            llm.generate_async([1, 2], sampling_params(llm, logits_processor=processor))
        return generate(llm, at_each_width())

    oracle.assert_matches("llama", at_each_width(), engines.get(host).call(submit))


def test_a_lambda_is_refused_even_by_a_worker_in_the_same_process(engines, trtllm_host):
    """Upstream's loop pickles requests for its broadcast even on one rank, and dies if it can't."""

    def submit(llm):
        return generate(llm, [Request([1, 2], logits_processor=lambda *args: None), *at_each_width()])

    refused, *others = engines.get(trtllm_host).call(submit)
    assert "<lambda> can't be pickled" in refused.error
    oracle.assert_matches("llama", at_each_width(), others)


def test_a_processor_that_a_worker_cannot_unpickle_fails_alone(engines, trtllm_host):
    def submit(llm):
        return generate(llm, [Request([1, 2], logits_processor=samples.LostInTransit()), *at_each_width()])

    lost, *others = engines.get(trtllm_host).call(submit)
    assert "can't unpickle" in lost.error and "a_module_that_workers_lack" in lost.error
    oracle.assert_matches("llama", at_each_width(), others)


def test_the_callers_params_serve_again(engines, host):
    def twice(llm):
        processors = [samples.HistoryMask(), Ban(["the"])]
        params = sampling_params(
            llm, max_tokens=4, end_id=END, logits_processor=processors, bad="dog", repetition_penalty=1.5
        )
        before = pickle.dumps((params.logits_processor, params.bad, params.repetition_penalty))
        tokens = [
            llm.generate(models.prompt(1), params, use_tqdm=False).outputs[0].token_ids for _ in range(2)
        ]
        return tokens, pickle.dumps(
            (params.logits_processor, params.bad, params.repetition_penalty)
        ) == before

    (first, second), unchanged = engines.get(host).call(twice)
    assert first == second and unchanged


def test_an_engine_with_upstreams_sampler_runs_callables_and_refuses_our_objects(engines, trtllm_host):
    engine = engines.get(trtllm_host, max_beam_width=1, enable_attention_dp=True)
    forced, refused = engine.generate(
        [
            Request([1, 2], max_tokens=1, logits_processor=processor)
            for processor in (samples.Force(9), Ban([9]))
        ]
    )
    assert forced.tokens == [[9]]
    assert "Ban can't run on this engine" in refused.error


# Without the patch.


def test_upstream_shows_a_callable_one_beam_and_a_token_late(engines, trtllm_host, tmp_path):
    engine = engines.get(trtllm_host, overlay=False, max_beam_width=2, sampler_type="TorchSampler")
    recorder = samples.Recorder(tmp_path / "calls")
    engine.generate([Request(models.prompt(2), 2, max_tokens=4, ignore_eos=True, logits_processor=recorder)])
    calls = recorder.calls()
    assert calls[1]["shape"] == [1, 1, models.VOCAB_SIZE]
    assert [len(call["token_ids"][0]) for call in calls[:3]] == [7, 7, 8]


def test_upstream_lets_a_callable_edit_another_requests_row(engines, trtllm_host):
    requests = [
        Request(models.prompt(41), max_tokens=1, return_context_logits=True),
        Request(
            models.prompt(42), max_tokens=1, return_context_logits=True, logits_processor=samples.Force(9)
        ),
    ]
    first, second = engines.get(trtllm_host, overlay=False, max_beam_width=1).call(
        samples.generate_in_one_pass, requests
    )
    assert first.context_logits[1].isinf().any() and second.tokens != [[9]]
    first, second = engines.get(trtllm_host).call(samples.generate_in_one_pass, requests)
    assert first.context_logits.isfinite().all() and second.tokens == [[9]]
