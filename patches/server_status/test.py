from fastapi.testclient import TestClient
from tensorrt_llm import __version__
from tensorrt_llm.serve.openai_server import OpenAIServer


def test_the_server_reports_its_version(start, model_dir):
    server = OpenAIServer(start(), model_dir, None, None, None)
    assert TestClient(server.app).get("/version").json() == {"version": __version__}
