import torch


def test_only_a_16_bit_model_on_a_gpu_takes_the_kernels(start, prompt, params, check, monkeypatch):
    monkeypatch.setenv("TLLM_WORKER_USE_SINGLE_PROCESS", "1")
    llm = start(max_beam_width=8, sampler_type="TorchSampler")
    check(llm.generate_async(prompt(0, 100), params(8)), prompt(0, 100), 8)
    assert llm._executor.engine.ext.sharing is None
    if torch.cuda.is_available():
        llm = start(max_beam_width=8, sampler_type="TorchSampler", dtype="bfloat16")
        llm.generate([prompt(seed, 100) for seed in range(8)], params(8))
        assert llm._executor.engine.ext.counts["steps.shared_prompt"]
