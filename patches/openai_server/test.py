import pytest
from fastapi.testclient import TestClient
from tensorrt_llm.serve.openai_protocol import CompletionRequest
from tensorrt_llm.serve.openai_server import OpenAIServer


@pytest.mark.parametrize("prompt", ["a", ["a", "b"]])
def test_a_stream_that_the_worker_refuses_is_a_400(start, model_dir, prompt):
    server = OpenAIServer(start(), model_dir, None, None, None)
    request = {"model": model_dir, "prompt": prompt, "stream": True, "use_beam_search": True, "n": 2}
    response = TestClient(server.app).post("/v1/completions", json=request)
    assert response.status_code == 400
    assert "max_beam_width" in response.text


def test_the_schema_is_taken_out_of_its_wrapper():
    schema = {"type": "integer"}
    wrapped = {"type": "json_schema", "json_schema": {"name": "count", "schema": schema}}
    request = CompletionRequest(model="any", prompt="a", response_format=wrapped)
    assert request.to_sampling_params().guided_decoding.json == schema
