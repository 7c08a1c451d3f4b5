"""What a beam request's fields do, on every host."""

import collections
import functools
import itertools

import pytest
import torch

from tests.harness import Request, brute_force, models, oracle


@functools.cache
def likely_tokens(seed):
    """Tokens that the search from this prompt meets after its first steps, commonest first."""
    outputs = oracle.expected_tokens("llama", Request(models.prompt(seed), 8, max_tokens=16, ignore_eos=True))
    return [
        token for token, _ in collections.Counter(t for tokens in outputs for t in tokens[2:]).most_common()
    ]


def ending_requests():
    modes = itertools.product((0.0, 1.0, 2.0), (0, 1, 2))
    return [
        Request(
            models.prompt(seed),
            width,
            max_tokens=24,
            end_id=likely_tokens(seed)[0],
            stop_token_ids=likely_tokens(seed)[1:12],
            length_penalty=penalty,
            early_stopping=mode,
        )
        for penalty, mode in modes
        for seed, width in enumerate((2, 4))
    ]


def test_length_penalty_and_early_stopping(host, engines):
    requests = ending_requests()
    answers = engines.get(host).generate(requests)
    oracle.assert_matches("llama", requests, answers)
    assert {output.finish_reason for answer in answers for output in answer.outputs} == {"stop", "length"}
    assert len({str(answer.tokens) for answer in answers}) > 4  # the settings do matter on these prompts


def test_upstreams_torch_sampler_differs_from_transformers_on_them(trtllm_host, engines):
    requests = [request for request in ending_requests() if request.fields["n"] == 4]
    for request in requests:
        del request.fields[
            "stop_token_ids"
        ]  # with these its beams run on past max_tokens, and end the engine
    engine = engines.get(trtllm_host, overlay=False, sampler_type="TorchSampler", max_beam_width=4)
    answers = engine.generate(requests)
    assert len({str(answer.tokens) for answer in answers}) == 1  # it ignores both settings
    assert any(a.tokens != oracle.expected_tokens("llama", r) for r, a in zip(requests, answers, strict=True))


def test_n_below_best_of_and_ignore_eos(host, engines):
    end_id = oracle.expected_tokens("llama", Request(models.prompt(3), 6, max_tokens=16))[0][5]
    requests = [
        Request(models.prompt(3), 6, n=n, max_tokens=16, end_id=end_id, ignore_eos=ignore)
        for n, ignore in itertools.product((1, 3), (False, True))
    ]
    answers = engines.get(host).generate(requests)
    oracle.assert_matches("llama", requests, answers)
    assert answers[0].tokens != answers[1].tokens


@pytest.mark.parametrize("included", [False, True])
def test_three_stop_tokens_that_all_rank_at_the_top(host, engines, included):
    prompt = models.prompt(4)
    top = brute_force.next_logits("llama", prompt)([[]])[0].topk(3).indices.tolist()
    fields = {"stop_token_ids": top, "include_stop_str_in_output": included, "length_penalty": 2.0}
    request = Request(prompt, 2, max_tokens=12, early_stopping=2, **fields)
    (answer,) = engines.get(host).generate([request])
    oracle.assert_matches("llama", [request], [answer])
    assert [len(tokens) for tokens in answer.tokens] == [12, 12]  # a full set of beams went on past them


def test_a_stop_token_is_reported_as_the_reason(host, engines):
    request = Request(models.prompt(5), 3, max_tokens=16, stop_token_ids=likely_tokens(5)[:3])
    (answer,) = engines.get(host).generate([request])
    reasons = [output.stop_reason for output in oracle.expected("llama", request)]
    assert any(reasons)
    assert [output.stop_reason for output in answer.outputs] == reasons


def log_probs_after(prompt, temperature=1.0):
    return lambda histories: (brute_force.next_logits("llama", prompt)(histories) / temperature).log_softmax(
        1
    )


def straddling_stop_string(prompt):
    """Text that the best beam spells across two tokens, and that is tokenised otherwise by itself."""
    tokenizer = models.tokenizer("llama")
    best = oracle.expected_tokens("llama", Request(prompt, 4, max_tokens=14, ignore_eos=True))[0]
    for pair in itertools.pairwise(best[3:]):
        left, right = (tokenizer.decode([token]) for token in pair)
        if len(left) > 1 and (left + right).isascii():
            return left[-1] + right
    pytest.fail("choose another prompt")


def test_a_stop_string_ends_its_hypothesis_alone(host, engines):
    prompt, decode = models.prompt(1), models.tokenizer("llama").decode
    stop = straddling_stop_string(prompt)
    (answer,) = engines.get(host).generate([Request(prompt, 4, max_tokens=14, stop=[stop, "never seen"])])
    right = brute_force.search(
        log_probs_after(prompt), 14, [4], ends=lambda tokens: tokens[-1] == 0 or stop in decode(tokens)
    )
    assert {output.finish_reason for output in right} == {"stop", "length"}
    oracle.assert_same(answer, right)
    for output in answer.outputs:
        assert output.text == decode(output.token_ids).partition(stop)[0]
        assert output.stop_reason == (stop if output.finish_reason == "stop" else None)


def assert_equals_brute_force(engine, width, widths, **fields):
    prompt = models.prompt(6)
    request = Request(prompt, width, max_tokens=6, ignore_eos=True, **fields)
    score = log_probs_after(prompt, fields.get("temperature", 1.0))
    right = brute_force.search(score, 6, widths, diversity_rate=fields.get("beam_search_diversity_rate", 0))
    for answer in engine.generate([request] * 4):
        oracle.assert_same(answer, right[:width])
    return right


@pytest.mark.parametrize(("width", "widths"), [(8, [2, 4, 8]), (2, [6, 3, 2]), (3, [1, 3])])
def test_beam_width_array(host, engines, width, widths):
    assert_equals_brute_force(engines.get(host), width, widths, beam_width_array=widths)


def test_beam_width_array_is_budgeted_at_its_full_width(trtllm_host, engines):
    engine = engines.get(trtllm_host, max_num_tokens=8, max_seq_len=256)
    assert_equals_brute_force(engine, 8, [2, 4, 8], beam_width_array=[2, 4, 8])


def test_widths_of_a_hundred_and_more(host, engines):
    engine = engines.get(host, max_beam_width=128, max_batch_size=2, cuda_graph_config=None)
    assert_equals_brute_force(engine, 100, [20, 128, 100], beam_width_array=[20, 128, 100])


@pytest.mark.parametrize("fields", [{"beam_search_diversity_rate": 1.5}, {"temperature": 2.5}], ids=str)
def test_diversity_rate_and_temperature(host, engines, fields):
    right = assert_equals_brute_force(engines.get(host), 4, [4], **fields)
    assert right != brute_force.search(log_probs_after(models.prompt(6)), 6, [4])


def test_neutral_values_count_as_unset(host, engines):
    neutral = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "temperature": 0.0, "repetition_penalty": 1.0}
    requests = [Request(models.prompt(7), 3, max_tokens=8, **neutral)]
    oracle.assert_matches("llama", requests, engines.get(host).generate(requests))


@torch.inference_mode()
def logits_along(prompt, tokens):
    return models.model("llama")(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]


@pytest.mark.parametrize("count", [0, 1, 3])
def test_logprobs_follow_their_beams(host, engines, count):
    request = Request(models.prompt(8), 4, max_tokens=12, end_id=likely_tokens(8)[0], logprobs=count)
    (answer,) = engines.get(host).generate([request])
    oracle.assert_matches("llama", [request], [answer])
    for output in answer.outputs:
        rows = logits_along(request.prompt, output.token_ids).log_softmax(1)
        for row, token, entries in zip(rows, output.token_ids, output.logprobs, strict=True):
            listed = {token, *(row.topk(count).indices.tolist() if count > 1 else ())}
            assert entries == pytest.approx({other: row[other].item() for other in listed}, abs=1e-3)


def test_returned_logits_follow_their_beams_beside_other_widths(host, engines):
    # More requests than slots, so that prompts of one width join passes of another.
    wanted = {"return_generation_logits": True, "ignore_eos": True}
    requests = [
        Request(
            models.prompt(200 + seed),
            width,
            max_tokens=4 + seed,
            return_context_logits=seed % 3 == 0,
            **wanted,
        )
        for seed, width in enumerate([4, 1, 2, 8, 1, 3] * 2)
    ]
    answers = engines.get(host).generate(requests)
    oracle.assert_matches("llama", requests, answers)
    for request, answer in zip(requests, answers, strict=True):
        for output in answer.outputs:
            right = logits_along(request.prompt, output.token_ids)
            torch.testing.assert_close(output.generation_logits, right, atol=1e-3, rtol=0)


def test_the_prompt_can_be_kept_in_the_output(host, engines):
    request = Request(models.prompt(9), 2, max_tokens=5, exclude_input_from_output=False)
    (answer,) = engines.get(host).generate([request])
    assert answer.tokens == [request.prompt + tokens for tokens in oracle.expected_tokens("llama", request)]


@pytest.mark.parametrize(
    "bad",
    [
        {"length_penalty": float("nan")},
        {"beam_width_array": [2, 0]},
        {"stop_token_ids": [-3]},
        {"stop": [""]},
    ],
    ids=lambda bad: next(iter(bad)),
)
def test_a_bad_field_is_named_and_ends_its_request_alone(host, engines, bad):
    good = Request(models.prompt(7), 3, max_tokens=8)
    refused, beside = engines.get(host).generate([Request([1, 2], 2, **bad), good])
    assert next(iter(bad)) in refused.error
    oracle.assert_matches("llama", [good], [beside])
