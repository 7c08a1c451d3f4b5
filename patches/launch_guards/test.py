import pytest


def test_a_bad_table_ends_only_the_requests_that_would_read_it(start, prompt, params, check, monkeypatch):
    monkeypatch.setenv("TLLM_WORKER_USE_SINGLE_PROCESS", "1")
    llm = start(max_beam_width=4, sampler_type="TorchSampler")
    tables = llm._executor.engine.model_engine.width_passes.tables
    tables[2] = tables[4][:, :2]  # the right shape, but not packed
    neighbour = llm.generate_async(prompt(0), params(4))
    with pytest.raises(Exception, match="indirection table must be packed"):
        llm.generate_async(prompt(1), params(2)).result(timeout=120)
    check(neighbour, prompt(0), 4)
