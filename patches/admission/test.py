import pytest

SMALL = {"max_beam_width": 8, "max_seq_len": 64, "cuda_graph_config": None, "sampler_type": "TorchSampler"}


def test_beams_that_do_not_fit_together_take_turns(start, prompt, params, check):
    llm = start(**SMALL, kv_cache_config={"max_tokens": 768})
    results = [llm.generate_async(prompt(seed, 32), params(8, 5)) for seed in range(2)]
    for seed, result in enumerate(results):
        check(result, prompt(seed, 32), 8, 5)


def test_a_prompt_that_can_never_fit_is_refused_by_name(start, prompt, params, check):
    llm = start(**SMALL)
    with pytest.raises(Exception, match=r"100 tokens.*max_seq_len"):
        llm.generate_async(prompt(0, 100), params(8)).result(timeout=120)
    check(llm.generate_async(prompt(1), params(8)), prompt(1), 8)
