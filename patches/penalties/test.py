import pytest


@pytest.mark.parametrize("width", [1, 4])
def test_penalties_equal_transformers(start, prompt, params, check, width):
    llm = start(max_beam_width=width, sampler_type="TorchSampler")
    for rule in ({"repetition_penalty": 1.7}, {"no_repeat_ngram_size": 1}):
        check(llm.generate_async(prompt(0, 60), params(width, 30, **rule)), prompt(0, 60), width, 30, **rule)

    favourite = llm.generate(prompt(1), params(width)).outputs[0].token_ids[0]
    result = llm.generate_async(prompt(1), params(width, bad_token_ids=[favourite]))
    check(result, prompt(1), width, bad_words_ids=[[favourite]])
