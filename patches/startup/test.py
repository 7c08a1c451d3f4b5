def test_a_wide_engine_starts_on_a_small_cache_and_keeps_its_length(start, prompt, params, check):
    llm = start(max_beam_width=4, sampler_type="TorchSampler", kv_cache_config={"max_tokens": 512})
    check(llm.generate_async(prompt(0), params(4)), prompt(0), 4)
    check(llm.generate_async(prompt(1, 120), params()), prompt(1, 120))
