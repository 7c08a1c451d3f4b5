from unittest import mock

import pytest
import torch


def test_each_refill_lies_between_a_wait_and_a_record(start, prompt, params, monkeypatch):
    monkeypatch.setenv("TLLM_WORKER_USE_SINGLE_PROCESS", "1")
    llm = start(cuda_graph_config=None)
    engine = llm._executor.engine.model_engine
    noted = mock.Mock(wraps=engine._inputs_sent)
    noted.attach_mock(mock.Mock(side_effect=engine._prepare_tp_inputs), "refill")
    monkeypatch.setattr(engine, "_inputs_sent", noted)
    monkeypatch.setattr(engine, "_prepare_tp_inputs", noted.refill)
    llm.generate(prompt(0), params())
    assert [name for name, *_ in noted.mock_calls[:9]] == ["synchronize", "refill", "record"] * 3


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs CUDA")
def test_a_lagging_gpu_gets_each_pass_its_own_inputs(start, prompt, params, check, monkeypatch):
    monkeypatch.setenv("TLLM_WORKER_USE_SINGLE_PROCESS", "1")
    llm = start(max_batch_size=2)
    engine = llm._executor.engine.model_engine
    prepare = engine._prepare_inputs

    def held_up(*args, **kwargs):
        torch.cuda._sleep(100_000_000)
        return prepare(*args, **kwargs)

    monkeypatch.setattr(engine, "_prepare_inputs", held_up)
    requests = [(prompt(seed, 3 + 5 * seed), 3 + seed) for seed in range(4)]
    results = [llm.generate_async(token_ids, params(1, count)) for token_ids, count in requests]
    for result, (token_ids, count) in zip(results, requests, strict=True):
        check(result, token_ids, 1, count)
