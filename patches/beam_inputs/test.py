def test_beams_are_right_when_inputs_are_filled_by_request(start, prompt, params, check, monkeypatch):
    monkeypatch.setenv("TLLM_WORKER_USE_SINGLE_PROCESS", "1")
    llm = start(max_beam_width=8, sampler_type="TorchSampler")
    sizes = {8: 12, 1: 9, 3: 16}
    results = [llm.generate_async(prompt(width), params(width, tokens)) for width, tokens in sizes.items()]
    for result, (width, tokens) in zip(results, sizes.items(), strict=True):
        check(result, prompt(width), width, tokens)
    assert llm._executor.engine.ext.counts["steps.beam_inputs"]
