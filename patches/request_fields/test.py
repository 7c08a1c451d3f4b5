from fastapi.testclient import TestClient
from tensorrt_llm.serve.openai_server import OpenAIServer


def test_a_client_names_a_processor_and_gets_the_beams_scores(start, model_dir):
    client = TestClient(OpenAIServer(start(max_beam_width=2), model_dir, None, None, None).app)

    def post(name):
        named = [{"name": name, "args": {"choices": ["yes", "no"], "renormalize": False}}]
        beams = {"use_beam_search": True, "n": 2, "max_tokens": 8, "length_penalty": 0}
        request = {"model": model_dir, "prompt": "a", "logits_processors": named, **beams}
        return client.post("/v1/completions", json=request)

    best, second = post("Choice").json()["choices"]
    assert {best["text"], second["text"]} == {"yes", "no"}
    assert 0 > best["cumulative_logprob"] > second["cumulative_logprob"]
    refusal = post("unknown")
    assert refusal.status_code == 400
    assert "Choice(choices" in refusal.text
