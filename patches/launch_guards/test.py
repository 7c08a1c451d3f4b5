import pytest


def test_a_pass_that_would_overrun_a_buffer_ends_only_the_request_concerned(
    start, prompt, params, check, monkeypatch
):
    monkeypatch.setenv("TLLM_WORKER_USE_SINGLE_PROCESS", "1")
    llm = start(max_beam_width=4, sampler_type="TorchSampler")
    limits = llm._executor.engine.ext.limits
    limits.positions = type(limits.positions)(20, "table of block offsets")
    neighbour = llm.generate_async(prompt(0), params(4))
    with pytest.raises(Exception, match="needs 21 positions in the table of block offsets"):
        llm.generate_async(prompt(1), params(2, 30)).result(timeout=120)
    check(neighbour, prompt(0), 4)
