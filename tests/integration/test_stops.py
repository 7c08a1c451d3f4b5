"""Stop strings and stop tokens on whole requests."""

import pytest

from tensorrt_llm_ext.processors import Prefix
from tests.harness import brute_force, models, oracle
from tests.harness.requests import Request

PROMPT = models.prompt(1)


def forced(engine, width, text, **fields):
    """The best output of a request that must spell `text`. The special token doesn't end it."""
    ids = models.tokenizer("llama").encode(text)
    request = Request(
        PROMPT, width, max_tokens=len(ids) + 1, end_id=399, logits_processor=Prefix(ids), **fields
    )
    (answer,) = engine.generate([request])
    assert answer.error is None
    return answer.outputs[0]


@pytest.mark.parametrize("width", [1, 3])
def test_a_stop_string_is_judged_on_the_text_that_the_user_is_given(engines, host, width):
    def text(stop, **fields):
        output = forced(engines.get(host), width, "It was<|end|> the best of times", stop=stop, **fields)
        assert output.finish_reason == "stop"
        return output.text

    assert text(["end", " of"]) == "It was the best"
    assert text(["end", " of"], skip_special_tokens=False) == "It was<|"
    assert text(["as th"]) == "It w"
    assert text(["<|end|>"]) == "It was"


@pytest.mark.parametrize("width", [1, 3])
def test_no_stop_string_ends_a_text_before_min_tokens(engines, host, width):
    first = len(models.tokenizer("llama").encode("the sea,"))
    for min_tokens, right in ((first - 1, "the sea"), (first, "the sea, the dog")):
        output = forced(engines.get(host), width, "the sea, the dog, the", stop=",", min_tokens=min_tokens)
        assert (output.text, output.finish_reason, output.stop_reason) == (right, "stop", ",")


def test_hundreds_of_stop_strings_equal_a_brute_force_search(engines, host):
    tokenizer = models.tokenizer("llama")
    strings = [a + b for a in "etaoins rh" for b in "abcdefghijklmnopqrstuvwxyz "] + ["q" * 20_000]
    strings += [f"never {number}" for number in range(500 - len(strings))]
    right = brute_force.search(
        lambda histories: brute_force.next_logits("llama", PROMPT)(histories).log_softmax(dim=1),
        16,
        [4],
        ends=lambda ids: ids[-1] == 0 or any(map(tokenizer.decode(ids).__contains__, strings)),
    )
    request = Request(PROMPT, 4, max_tokens=16, stop=strings, include_stop_str_in_output=True)
    oracle.assert_same(engines.get(host).generate([request])[0], right)
    assert "stop" in [output.finish_reason for output in right]


def test_32_000_stop_tokens_equal_transformers_beside_another_search(engines, host):
    stops = list(range(5, 400, 3))
    fields = {"max_tokens": 10, "length_penalty": 1.0, "early_stopping": 2}
    many, few = (
        Request(PROMPT, 4, stop_token_ids=ids, **fields) for ids in ([*stops, *range(400, 32_268)], stops)
    )
    beside = Request(models.prompt(2), 4, max_tokens=10)
    answers = engines.get(host).generate([many, beside])
    oracle.assert_matches("llama", [few, beside], answers)
    assert {output.stop_reason for output in answers[0].outputs} & set(stops)


@pytest.mark.parametrize(("stop", "cause"), [(("", "x"), "empty string"), (["x"] * 1025, "1,024")])
@pytest.mark.parametrize("width", [1, 2])
def test_a_refused_stop_ends_its_request_alone(engines, host, width, stop, cause):
    beside = Request(PROMPT, 2, max_tokens=3)
    refused, answer = engines.get(host).generate([Request(PROMPT, width, stop=stop), beside])
    assert cause in refused.error
    oracle.assert_matches("llama", [beside], [answer])
